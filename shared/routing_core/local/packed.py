"""One pass of the network for the tokens of every running request, packed as a single sequence."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache

from routing_core.local.arena import Arena
from routing_core.local.decoder import Alter, Step

# Architectures whose tokens meet only in plain attention, at the positions they are given. Each is tested.
FAMILIES = frozenset(
    "gemma gemma3_text granite granitemoe granitemoehybrid llama mistral mixtral olmo2 phi3 qwen2 qwen2_moe "
    "qwen3 qwen3_moe smollm3".split()
)
_ATTENTION = "routing_packed"


def can_pack(network: Any) -> bool:
    config = network.config
    rope = str(getattr(config, "rope_parameters", ""))
    return (
        config.model_type in FAMILIES
        and type(network).__module__.startswith("transformers.models.")
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        # These change every position's angle with the longest sequence in the pass.
        and not ("dynamic" in rope or "longrope" in rope)
    )


def has_experts(network: Any) -> bool:
    return any(getattr(network.config, name, 0) for name in ("num_local_experts", "num_experts"))


@dataclass
class Segment:
    """The tokens that one arena takes in."""

    arena: Arena
    inputs: Tensor
    """`[tokens, width]`"""
    slots: NDArray[np.int64]
    positions: NDArray[np.int64]
    outputs: Sequence[int]
    """The tokens whose step is wanted."""
    span: int
    """How many of the arena's slots they may attend to."""


@dataclass
class Feed:
    """One request's part of a pass, which gives it one step."""

    segments: list[Segment]
    layer: int | None = None
    alter: Alter | None = None
    _altered: Tensor | None = None

    def for_head(self, state: Tensor) -> Tensor:
        # A pass that fails is run again, and must not draw new noise.
        if self.alter and self._altered is None:
            self._altered = self.alter(state)
        return state if self._altered is None else self._altered


class Pass:
    """The tensors of one pass. `whole` attends over each arena's full capacity, so that shapes repeat."""

    def __init__(self, network: "PackedNetwork", feeds: Sequence[Feed], *, whole: bool = False) -> None:
        self._network, self._feeds = network, feeds
        self._segments = segments = [segment for feed in feeds for segment in feed.segments]
        self._sizes = [len(segment.slots) for segment in segments]
        self._spans = [segment.arena.capacity if whole else segment.span for segment in segments]
        self._inputs = torch.cat([segment.inputs for segment in segments])[None]
        starts = itertools.accumulate(self._sizes, initial=0)
        wanted = [start + at for start, each in zip(starts, segments, strict=False) for at in each.outputs]
        self._wanted = self._tensor(np.array(wanted, dtype=np.int64))
        self._positions = self._tensor(np.concatenate([segment.positions for segment in segments]))[None]
        self._slots = [self._tensor(segment.slots) for segment in segments]
        self._visible = {
            (index, window): self._tensor(segment.arena.visible(segment.slots, window, self._spans[index]))
            for index, segment in enumerate(segments)
            for window in set(network.windows)
        }

    @property
    def tensors(self) -> list[Tensor]:
        """All that differs between two passes of one shape."""
        return [self._inputs, self._wanted, self._positions, *self._slots, *self._visible.values()]

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._inputs.device, non_blocking=True)

    def run(self) -> list[Step]:
        network, feeds = self._network.network, self._feeds
        counts = [sum(len(part.outputs) for part in feed.segments) for feed in feeds]
        states: list[Tensor] = []
        rows: list[int] = []

        def at_head(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            states.extend(arguments[0][0, self._wanted.to(arguments[0].device)].split(counts))
            fed = [each.for_head(state) for each, state in zip(feeds, states, strict=True)]
            rows.extend(map(len, fed))
            return torch.cat(fed)[None]

        self._mask = functools.cache(self._build_mask)
        try:
            with network.get_output_embeddings().register_forward_pre_hook(at_head):
                output = network(
                    inputs_embeds=self._inputs,
                    position_ids=self._positions,
                    use_cache=False,
                    output_hidden_states=any(feed.layer is not None for feed in feeds),
                    packed=self,
                )
        finally:
            del self._mask
        for index, feed in enumerate(feeds):
            if feed.layer is not None:
                states[index] = output.hidden_states[feed.layer][0, self._wanted].split(counts)[index]
        return [Step(*pair) for pair in zip(output.logits[0].float().split(rows), states, strict=True)]

    def _build_mask(self, index: int, window: int | None, copies: int, device: torch.device) -> Tensor:
        visible = self._visible[index, window].to(device)
        return torch.where(visible, 0.0, -torch.inf).to(self._inputs.dtype).repeat(copies, 1)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if len(self._sizes) == 1:
            return self._attend(0, layer, query, key, value, scale)
        parts = zip(*(states.split(self._sizes, 2) for states in (query, key, value)), strict=True)
        return torch.cat([self._attend(i, layer, q, k, v, scale) for i, (q, k, v) in enumerate(parts)], 1)

    def _attend(
        self, index: int, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        arena, span, slots = self._segments[index].arena, self._spans[index], self._slots[index]
        if layer == len(arena.layers):
            arena.layers.append((arena.store(key), arena.store(value)))
        keys, values = arena.layers[layer]
        _, heads, tokens, width = query.shape
        shared, device = keys.shape[1], keys.device
        slots = slots if slots.device == device else slots.to(device)
        keys.index_copy_(2, slots, key)
        values.index_copy_(2, slots, value)
        # Heads that share keys become more rows of one head, so that those keys are read once.
        attended = scaled_dot_product_attention(
            query.reshape(1, shared, -1, width),
            keys.narrow(2, 0, span),
            values.narrow(2, 0, span),
            self._mask(index, self._network.windows[layer], heads // shared, device),
            scale=scale,
        )
        return attended.reshape(1, heads, tokens, width).transpose(1, 2)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _: None, *, packed: Pass, **given: Any
) -> tuple[Tensor, None]:
    return packed.attend(module.layer_idx, query, key, value, given.get("scaling")), None


AttentionInterface.register(_ATTENTION, _attention)


class PackedNetwork:
    """A network with its attention replaced. transformers builds no mask for a kind that it does not know."""

    def __init__(self, network: Any) -> None:
        self.network = network
        layers = DynamicCache(config=network.config).layers
        self.windows: list[int | None] = [getattr(layer, "sliding_window", None) for layer in layers]
        network.set_attn_implementation(_ATTENTION)

    def run(self, feeds: Sequence[Feed]) -> list[Step]:
        return Pass(self, feeds).run()
