"""A request's sequences advancing through a network. It knows nothing of noise, sampling or votes."""

import abc
import inspect
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from routing_core.local.cache import new_cache

T = TypeVar("T")
Steps = Generator[Any, Any, T]
"""Work that the scheduler drives. It yields whenever it needs the network, so that requests can share it."""
Alter = Callable[[Tensor], Tensor]

# More would spare more waits, and run further past the end of a reply.
_UNREAD_STEPS = {"cuda": 4}


@dataclass(frozen=True)
class Step:
    """What the network gives at the newest position, a row for each sequence."""

    logits: Tensor
    state: Tensor


class Decoder(abc.ABC):
    """Starts as one sequence, which `fork` makes several and `keep` fewer."""

    cheap_rows = 0
    """How many tokens a step can take in for little more than the time of one."""

    def __init__(self, network: Any) -> None:
        self._embedding = network.get_input_embeddings()
        self.table: Tensor = self._embedding.weight
        self.device = self.table.device
        # Bounds the memory of a long prompt's activations, and how long it holds up other requests.
        self._chunk = 128 if self.device.type == "cpu" else 1024
        self.unread_steps = _UNREAD_STEPS.get(self.device.type, 1)
        """How many steps to take before reading their tokens, for which the host must wait."""

    def embed(self, ids: Sequence[int] | Tensor) -> Tensor:
        vectors: Tensor = self._embedding(torch.as_tensor(ids, dtype=torch.long, device=self.device))
        return vectors

    def mean_embedding(self) -> Tensor:
        # Gemma scales inside its embedding module, which reading the table bypasses.
        mean = self.table.mean(0, keepdim=True, dtype=torch.float32)
        return mean * getattr(self._embedding, "embed_scale", 1.0)

    @abc.abstractmethod
    def read(self, ids: list[int]) -> Steps[list[int]]:
        """Take in a prompt's whole chunks. Returns the rest, at least one token, for the caller to feed."""

    @abc.abstractmethod
    def fork(self, rows: int) -> None: ...

    @abc.abstractmethod
    def keep(self, rows: Sequence[int]) -> None:
        """Carry on with these rows, given in rising order."""

    @abc.abstractmethod
    def feed(self, inputs: Tensor, *, layer: int | None = None, alter: Alter | None = None) -> Steps[Step]:
        """Append token ids `[rows, n]` or embeddings `[rows, n, width]`.

        The step's state is the last layer's, or that of `layer`. `alter` changes the last layer's state on
        its way to the output head, so its logits get whatever scaling or capping the architecture applies.
        """

    def extend(self, tokens: list[list[int]]) -> Steps[Step]:
        """Append a token to each row, or with `cheap_rows` several. The step has a row for every token."""
        return (yield from self.feed(torch.tensor(tokens)))

    def retract(self, row: int, count: int) -> None:
        """Take back a row's last tokens. Only a decoder with `cheap_rows` is asked to."""
        raise NotImplementedError


class PlainDecoder(Decoder):
    """For any architecture: transformers' own attention, and a cache with a row for each sequence."""

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self._network = network
        self._cache: Any = new_cache(network.config)
        # Models that bring their own code still use the older name.
        accepted = inspect.signature(network.forward).parameters
        self._cache_argument = "cache" if "cache" in accepted else "past_key_values"

    def read(self, ids: list[int]) -> Steps[list[int]]:
        end = max(len(ids) - 1, 0) // self._chunk * self._chunk
        for start in range(0, end, self._chunk):
            yield from self.feed(torch.tensor([ids[start : start + self._chunk]]))
        return ids[end:]

    def fork(self, rows: int) -> None:
        self.keep([0] * rows)

    def keep(self, rows: Sequence[int]) -> None:
        self._cache.reorder_cache(torch.tensor(rows, device=self.device))

    def feed(self, inputs: Tensor, *, layer: int | None = None, alter: Alter | None = None) -> Steps[Step]:
        yield None
        states = []

        def at_head(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            states.append(arguments[0][:, -1])
            return (alter(states[-1]) if alter else states[-1])[:, None]

        name = "inputs_embeds" if inputs.is_floating_point() else "input_ids"
        with self._network.get_output_embeddings().register_forward_pre_hook(at_head):
            output = self._network(
                use_cache=True,
                output_hidden_states=layer is not None,
                **{name: inputs.to(self.device), self._cache_argument: self._cache},
            )
        state = states[-1] if layer is None else output.hidden_states[layer][:, -1]
        return Step(output.logits[:, -1].float(), state)
