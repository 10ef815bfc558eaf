"""Every option, declared and validated once. The core, the adapters and the command inherit from here."""

from __future__ import annotations

import difflib
import functools
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator

from routing_core.calibration import Calibrator

AnswerKind = Literal["auto", "number", "choice", "yes_no", "math", "span", "code", "json", "text"]
Selector = Literal["consensus", "medoid", "dot", "random", "vote"]
Share = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1, strict=True)]
Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Sentence = Annotated[str, Field(pattern=r"\S")]

DEFAULT_ABSTAIN_MESSAGE = "I don't know."
DEFAULT_MAX_NEW_TOKENS = 512
DEFAULT_ENTAILER = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
API_KEY_VARIABLE = "ROUTING_API_KEY"

NO_THRESHOLD: dict[str, Any] = {"min_confidence": 0, "calibrator": None}
SUMMARISING = {**NO_THRESHOLD, "on_abstain": "raise"}
"""A summary replaces the history. Its wordings need not agree, and "I don't know" would erase it."""

OptionsT = TypeVar("OptionsT", bound="Options")


class Options(BaseModel):
    model_config = ConfigDict(
        arbitrary_types_allowed=True, protected_namespaces=(), use_attribute_docstrings=True
    )

    _aliases: ClassVar[dict[str, str]] = {}
    """Names that the frameworks use for an option of ours."""
    _unused: ClassVar[frozenset[str]] = frozenset()
    """Names that a framework passes to every model, and that have no meaning here."""

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, values: Any) -> Any:
        # The frameworks' models ignore unknown names, so a misspelt threshold would switch a guard off.
        if not isinstance(values, dict):
            return values
        values = {
            cls._aliases.get(name, name): value
            for name, value in values.items()
            if name in cls.model_fields or name not in cls._unused
        }
        for name in values.keys() - cls.model_fields.keys():
            close = difflib.get_close_matches(name, cls.model_fields, n=1)
            raise ValueError(f"Unknown option {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
        return values

    @classmethod
    def take_from(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Remove this class's options from `given`, and return them."""
        return {name: given.pop(name) for name in list(given) if name in cls.model_fields}

    def as_options(self, kind: type[OptionsT], **changes: Any) -> OptionsT:
        """The options set here that `kind` declares, with `changes`, validated together."""
        kept = {name: getattr(self, name) for name in self.model_fields_set & kind.model_fields.keys()}
        return kind(**{**kept, **{self._aliases.get(name, name): value for name, value in changes.items()}})

    def describe(self) -> dict[str, str]:
        """The options that were set, for a cache key."""
        declared = {
            n for kind in type(self).__mro__ if kind.__module__ == __name__ for n in kind.__annotations__
        }
        names = self.model_fields_set & declared - {"model", "tokenizer", "api_key"}
        return {name: repr(getattr(self, name)) for name in sorted(names)}

    def for_call(self, kind: type[OptionsT], arguments: Mapping[str, Any]) -> tuple[OptionsT, dict[str, Any]]:
        """These options with a call's own, and the call's other arguments."""
        ours = {name for name in arguments if self._aliases.get(name, name) in kind.model_fields}
        rest = {name: value for name, value in arguments.items() if name not in ours}
        for name in rest:
            _refuse_misspelt_guard(name)
        return self.as_options(kind, **{name: arguments[name] for name in ours}), rest


@functools.lru_cache(maxsize=256)
def _refuse_misspelt_guard(name: str) -> None:
    """A call's other arguments go to the wrapped model, which may ignore one that it does not know."""
    guards = [*ToolOptions.model_fields, *AbstainOptions.model_fields]
    if name not in guards and (close := difflib.get_close_matches(name, guards, n=1, cutoff=0.85)):
        raise ValueError(f"Unknown option {name!r}. Did you mean {close[0]!r}?")


class ThresholdOptions(Options):
    """When an answer is withheld."""

    min_confidence: Share | None = None
    """Abstain unless this share of the paths agree."""
    calibrator: Calibrator | None = None
    """A Calibrator, or the path of a saved one."""
    min_support: Share = 0.5
    """Given sources, abstain unless they entail each sentence with this probability."""
    entailer: str | Callable[[str, str], Any] = DEFAULT_ENTAILER
    """The entailment model for free text and sources."""

    @field_validator("calibrator", mode="before")
    @classmethod
    def _load_calibrator(cls, value: Any) -> Any:
        return Calibrator.load(value) if isinstance(value, str | os.PathLike) else value


class ToolOptions(ThresholdOptions):
    """When an agent's tool call is withheld."""

    tool_confidence: dict[str, Share] = {}
    """The confidence that each named tool needs. Others need min_confidence, or a strict majority."""


class AbstainOptions(Options):
    """What the caller gets in place of a withheld answer."""

    on_abstain: Literal["message", "raise"] = "message"
    """Show abstain_message, or raise AbstentionError."""
    abstain_message: Sentence = DEFAULT_ABSTAIN_MESSAGE
    """The sentence shown in place of a withheld answer."""


class GateOptions(ThresholdOptions, AbstainOptions):
    """A check on someone else's verdict."""


class DecisionOptions(ThresholdOptions):
    """How replies become a verdict."""

    answer: AnswerKind | Callable[[str], Any] = "auto"
    """The kind of answer to read from each reply."""
    select: Selector = "consensus"
    """How the reply is chosen."""
    embedder: Any = None
    """A sentence-transformers name, a framework's embedding model, or a function from texts to vectors."""
    seed: Annotated[int, Field(ge=0)] | None = None
    """Makes this package's own random draws repeatable."""

    @field_validator("embedder")
    @classmethod
    def _can_embed(cls, value: Any) -> Any:
        if value is None or isinstance(value, str) or callable(value) or hasattr(value, "embed_documents"):
            return value
        raise ValueError(
            f"expected a model name, an embedding model or a function, not {type(value).__name__}"
        )


class PathOptions(DecisionOptions):
    """How many paths run, and for how long."""

    _aliases: ClassVar[dict[str, str]] = {"max_tokens": "max_new_tokens"}

    k: Count = 3
    """The number of paths."""
    max_new_tokens: Count | None = None
    """The most tokens in one path."""
    token_budget: Count | None = None
    """The most tokens in all paths together, split evenly."""
    early_stop: bool = False
    """End the remaining paths once they cannot change the decision."""
    adaptive: bool = False
    """Start with three paths, and add more, up to k, while they disagree."""
    timeout: Annotated[float, Field(gt=0)] | None = None
    """Seconds after which a path that has not finished counts as failed."""

    stop: list[Annotated[str, Field(min_length=1)]] | None = None
    """Strings that end a path."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        if self.token_budget is not None and self.token_budget < self.k:
            raise ValueError(
                f"token_budget={self.token_budget} is less than one token for each of k={self.k}."
            )
        if (self.early_stop or self.adaptive) and self.select not in ("consensus", "vote"):
            raise ValueError(f"select={self.select!r} needs every path; early_stop and adaptive need a vote.")
        return self

    @property
    def tokens_per_path(self) -> int | None:
        share = self.token_budget and self.token_budget // self.k
        return min((limit for limit in (self.max_new_tokens, share) if limit), default=None)


class RoutingOptions(PathOptions):
    """Routing around someone else's model."""

    temperature: Size | None = None
    """The temperature to sample at. Unset, the model's own is kept unless it is too low to give variety."""


class AgentOptions(ToolOptions):
    """What an agent does about a step that it doubts."""

    on_abstain: Literal["message", "raise", "interrupt"] = "message"
    """End with an explanation, raise, or ask a person to approve the tool call."""
    abstain_message: Sentence = DEFAULT_ABSTAIN_MESSAGE


_SERVERS_OWN = {"tokenizer", "device", "device_map", "trust_remote_code", "embedder", "entailer"}
_PRESETS: dict[str, dict[str, Any]] = {
    "routing": {"k": 3, "latent_steps": 0},
    "paper": {"feedback": "raw", "placement": "assistant", "markers": True, "top_p": 0.9},
}


class LocalOptions(PathOptions):
    """Either method on a model in this process, or behind `routing serve`."""

    model: Any = None
    """A hub name, a folder, or a loaded transformers model."""
    base_url: Annotated[str, Field(pattern=r"^https?://")] | None = None
    """A server to use in place of this process, such as http://127.0.0.1:8000/v1."""
    api_key: SecretStr | None = Field(default=None, exclude=True)
    """That server's key. Unset, the ROUTING_API_KEY environment variable."""
    tokenizer: Any = None
    """A name or a loaded tokenizer, where the model's name does not lead to one."""
    device: str | None = None
    """cpu, cuda or mps. Unset, the fastest one present."""
    device_map: str | dict[str, Any] | None = None
    """Spreads the model over devices, as in transformers: auto, or a map from modules to devices."""
    trust_remote_code: bool = False
    """Run the Python code that the model's repository holds."""
    method: Literal["noisy_coconut", "routing"] = "noisy_coconut"
    """Noisy latent paths and a majority, or plain samples and the nearest of them."""
    preset: Literal["paper"] | None = None
    """NoisyCoconut exactly as published. It garbles small models."""
    k: Count = 5
    """The number of paths: 5, or 3 for routing."""
    temperature: Size = 0.7
    """The sampling temperature; 0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The probability mass to sample from."""
    latent_steps: Annotated[int, Field(ge=0)] = 8
    """Latent steps before the reply; 0 is plain self-consistency."""
    noise_scale: Size = 0.2
    """The size of the noise at the first step."""
    noise_unit: Literal["relative", "absolute"] = "relative"
    """Whether noise_scale is a share of the state's norm, or a deviation in each dimension."""
    noise_schedule: Literal["first", "decay", "adaptive"] = "first"
    """Noise at the first step only, decaying, or decaying and adapted to the state's norm."""
    noise_decay: Size = 0.5
    """The rate at which noise decays."""
    noise_ewma: Annotated[float, Field(gt=0, lt=1)] = 0.9
    """The weight of the past in the adaptive schedule's mean norm."""
    feedback: Literal["soft", "raw"] = "soft"
    """What a latent step feeds back: a mixture of filler tokens, or the hidden state."""
    feedback_layer: int | None = None
    """The layer of raw feedback: 1 is the first, -1 the last. Unset, the last, but the first on gpt-oss."""
    placement: Literal["user", "assistant"] = "user"
    """Whether latent steps end the user's turn or open the assistant's."""
    markers: bool = False
    """Put untrained start and end markers around the latent steps."""

    @model_validator(mode="before")
    @classmethod
    def _apply_presets(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        method, preset = (_PRESETS.get(str(values.get(name)), {}) for name in ("method", "preset"))
        return {**method, **preset, **values}

    @field_validator("model")
    @classmethod
    def _name_or_model(cls, value: Any) -> Any:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if value is not None and not (
            value.strip() if isinstance(value, str) else hasattr(value, "get_input_embeddings")
        ):
            raise ValueError("expected a hub name, a folder or a loaded transformers model")
        return os.path.expanduser(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if not self.base_url:
            if self.model is None:
                raise ValueError("Give a model, or the base_url of a server.")
            return self
        changed = {
            name for name in _SERVERS_OWN if getattr(self, name) != LocalOptions.model_fields[name].default
        }
        changed |= {name for name in ("model", "answer") if not isinstance(getattr(self, name), str | None)}
        if changed:
            raise ValueError(f"This {min(changed)} cannot be sent to a server; set it where the model runs.")
        return self

    @model_validator(mode="after")
    def _check_latents(self) -> Self:
        if self.method == "routing" and (self.latent_steps or self.preset):
            raise ValueError("method='routing' samples plainly; latent_steps and preset are NoisyCoconut's.")
        if self.device and self.device_map:
            raise ValueError("Give device or device_map, not both.")
        if self.feedback == "soft" and self.feedback_layer not in (None, -1):
            raise ValueError("Soft tokens come from the last layer; feedback_layer needs feedback='raw'.")
        if self.k > 1 and self.temperature == 0 and not (self.latent_steps and self.noise_scale):
            raise ValueError(
                "With temperature=0 and no latent noise all paths are the same, so their agreement would "
                "mean nothing. Raise temperature, or set k=1."
            )
        return self

    @property
    def model_identity(self) -> str:
        """Two loaded models can share a name and differ in their weights."""
        return (
            self.model_name
            if isinstance(self.model, str | None)
            else f"{self.model_name} at {id(self.model):#x}"
        )

    @property
    def model_name(self) -> str:
        if isinstance(self.model, str | None):
            return self.model or str(self.base_url)
        return str(self.model.name_or_path or type(self.model).__name__)


REQUEST_OPTIONS = {"k", "max_new_tokens", "token_budget", "early_stop", "adaptive", "timeout", "stop", "seed"}
"""What a request to a server may set. None of them names a model or a file."""
REQUEST_OPTIONS |= {"min_confidence", "answer", "select", "method", "preset", "temperature", "top_p"}
REQUEST_OPTIONS |= {"latent_steps", "feedback", "feedback_layer", "placement", "markers", "noise_scale"}
REQUEST_OPTIONS |= {"noise_unit", "noise_schedule", "noise_decay", "noise_ewma"}


class ServeOptions(Options):
    """Who may call a server, and for how much."""

    api_key: SecretStr | None = None
    """The key that clients must send. Unset, the ROUTING_API_KEY environment variable, which is safer."""
    limit_body: Count = 2**20
    """The most bytes in a request."""
    limit_k: Count = 16
    """The most paths in a request."""
    limit_tokens: Count = 2048
    """The most tokens in a path."""
    limit_queue: Count = 64
    """The most requests running or waiting."""


class EvalOptions(Options):
    """What an evaluation runs."""

    limit: Count | None = None
    """Use only the first N questions."""
    instruction: str = ""
    """Text to put after each question."""
    chain_of_thought: bool = True
    """Also ask for one step-by-step reply to each question, as a baseline."""
    plain: bool = False
    """Also sample k paths with no latent steps, to compare NoisyCoconut with."""
    noise_scales: list[Size] = []
    """Also run NoisyCoconut at each of these noise scales."""
    concurrency: Annotated[Count, Field(le=256)] = 8
    """How many questions are asked at once."""
