"""Finding a model, checking that it can do the job, and sharing it within the process."""

import copy
import itertools
import threading
import weakref
from typing import Any

from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
)

from routing_core.errors import ModelLoadError
from routing_core.local.engine import Engine
from routing_core.local.hub import cache_only, explaining_failure, pick_device
from routing_core.local.scheduler import Scheduler
from routing_core.options import LocalOptions


class LocalModel:
    """A model with its tokenizer. The weights load last, so that a bad prompt fails before that wait."""

    def __init__(self, options: LocalOptions) -> None:
        self.name = options.model_name
        self._trust = options.trust_remote_code
        given = None if isinstance(options.model, str) else options.model
        self._device = options.device_map or pick_device(options.device)
        if given is not None and options.device_map:
            raise ModelLoadError("device_map places a model as it loads, and this one is loaded already.")
        if given is not None and options.device and pick_device(options.device).type != given.device.type:
            raise ModelLoadError(f"The loaded model is on {given.device}; move it, or leave device unset.")
        with explaining_failure(self.name):
            self.config = (
                given.config
                if given is not None
                else AutoConfig.from_pretrained(self.name, **self._access(self.name))
            )
            self._check_kind(given)
            self.tokenizer = self._load_tokenizer(options.tokenizer, given)
        self._scheduler = None if given is None else Scheduler(Engine(_sharing_weights(given)))
        self._loading = threading.Lock()
        self.encoding = threading.Lock()
        """Held to encode, which switches the tokenizer's treatment of control tokens."""

    @property
    def context_window(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def scheduler(self) -> Scheduler:
        """Loads in the caller's thread, where Ctrl-C can end a download."""
        with self._loading:
            self._scheduler = self._scheduler or Scheduler(Engine(self._load_network(), owns_weights=True))
            return self._scheduler

    def _load_network(self) -> Any:
        with explaining_failure(self.name):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype="auto",
                device_map=self._device,
                output_loading_info=True,
                **self._access(self.name),
            )
        network, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise ModelLoadError(f"{self.name!r} cannot generate text: it has no weights for {missing[0]}.")
        return network

    def _check_kind(self, given: PreTrainedModel | None) -> None:
        if self.config.is_encoder_decoder:
            kind = "an encoder-decoder model"
        elif type(self.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(self.config, "is_decoder", 0):
            kind = "an encoder"
        elif given is not None and given.get_output_embeddings() is None:
            kind = "loaded without its language-model head"
        else:
            return
        raise ModelLoadError(f"{self.name!r} is {kind}; a decoder-only (causal) language model is needed.")

    def _load_tokenizer(self, tokenizer: Any, given: PreTrainedModel | None) -> Any:
        if tokenizer is not None and not isinstance(tokenizer, str):
            # Encoding resets a fast tokenizer's truncation and padding, so the caller's is not used.
            return copy.deepcopy(tokenizer)
        if tokenizer is None and given is not None and not given.name_or_path:
            raise ModelLoadError("This model was not loaded by name, so pass its tokenizer= too.")
        return AutoTokenizer.from_pretrained(tokenizer or self.name, **self._access(tokenizer or self.name))

    def _access(self, name: str) -> dict[str, Any]:
        return {"trust_remote_code": self._trust, "local_files_only": cache_only(name)}


def _sharing_weights(model: PreTrainedModel) -> PreTrainedModel:
    """A copy to put hooks and kernels on, which costs no memory for weights."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})


_lock = threading.Lock()
_by_name: dict[tuple[Any, ...], LocalModel] = {}
_by_object: weakref.WeakKeyDictionary[Any, tuple[tuple[Any, ...], LocalModel]] = weakref.WeakKeyDictionary()


def load(options: LocalOptions) -> LocalModel:
    """The process's one copy of the model that `options` names."""
    key: tuple[Any, ...] = (
        options.tokenizer,
        options.device,
        str(options.device_map),
        options.trust_remote_code,
    )
    with _lock:
        if isinstance(options.model, str):
            key += (options.model_name,)
            if key not in _by_name:
                _by_name[key] = LocalModel(options)
            return _by_name[key]
        # Packed weights are a snapshot, which training or moving the caller's model makes stale.
        key += tuple((p.data_ptr(), p.is_inference() or p._version) for p in options.model.parameters())
        if options.model not in _by_object or _by_object[options.model][0] != key:
            _by_object[options.model] = key, LocalModel(options)
        return _by_object[options.model][1]
