"""A batch of sequences advancing through a network. It knows nothing of noise, sampling or votes."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from routing_core.local.cache import new_cache

# Bounds the memory of a long prompt's activations, and the wait for a cancellation.
_PREFILL_CHUNK = 1024


@dataclass(frozen=True)
class Step:
    """What the network gives at the newest position, a row for each sequence."""

    logits: Tensor
    state: Tensor


class Decoder:
    """Starts as one sequence; `keep` forks and drops them. `checkpoint` runs before each pass."""

    def __init__(self, network: Any, checkpoint: Callable[[], None] = lambda: None) -> None:
        self._network = network
        self._checkpoint = checkpoint
        self._cache: Any = new_cache(network.config)
        # Models that bring their own code still use the older name.
        accepted = inspect.signature(network.forward).parameters
        self._cache_argument = "cache" if "cache" in accepted else "past_key_values"
        self.embedding = network.get_input_embeddings()
        self.device: torch.device = self.embedding.weight.device
        self.rows = 1

    def keep(self, rows: Sequence[int]) -> None:
        """Carry on with these rows, in this order. A row named several times is forked."""
        self._cache.reorder_cache(torch.tensor(rows, device=self.device))
        self.rows = len(rows)

    def embed(self, ids: Sequence[int]) -> Tensor:
        vectors: Tensor = self.embedding(torch.tensor(ids, dtype=torch.long, device=self.device))
        return vectors

    def feed(
        self, inputs: Tensor, *, layer: int | None = None, alter: Callable[[Tensor], Tensor] | None = None
    ) -> Step:
        """Append token ids `[rows, n]` or embeddings `[rows, n, width]`.

        The step's state is the last layer's, or that of `layer`. `alter` changes the last layer's state on
        its way to the output head, so its logits get whatever scaling or capping the architecture applies.
        """
        states = []

        def at_head(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            states.append(arguments[0][:, -1])
            return (alter(states[-1]) if alter and chunk is chunks[-1] else states[-1])[:, None]

        name = "inputs_embeds" if inputs.is_floating_point() else "input_ids"
        chunks = inputs.to(self.device).split(_PREFILL_CHUNK, dim=1)
        with self._network.get_output_embeddings().register_forward_pre_hook(at_head):
            for chunk in chunks:
                self._checkpoint()
                output = self._network(
                    **{name: chunk, self._cache_argument: self._cache},
                    use_cache=True,
                    output_hidden_states=layer is not None,
                )
        state = states[-1] if layer is None else output.hidden_states[layer][:, -1]
        return Step(output.logits[:, -1].float(), state)
