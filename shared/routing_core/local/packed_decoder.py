"""A request's sequences as segments, for the scheduler to pack with those of other requests."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from routing_core.local.arena import SHARED, Arena, Prefixes
from routing_core.local.decoder import Alter, Decoder, Step, Steps
from routing_core.local.packed import Feed, Segment

# Attention scores each slot of an arena for each of its paths, and a mask then drops other paths' slots.
# Past this many paths, that waste costs more than another copy of the prompt.
PATHS_PER_ARENA = 8


class PackedDecoder(Decoder):
    def __init__(self, network: Any, prefixes: Prefixes) -> None:
        super().__init__(network)
        self._prefixes = prefixes
        self._lanes = [(Arena(), [SHARED])]
        """Each arena, with the owner of each row in it."""
        self._position = 0

    def read(self, ids: list[int]) -> Steps[list[int]]:
        end, prefixes = self._whole_chunks(ids), self._prefixes
        while end and prefixes.reading:
            yield None
        known, source = prefixes.longest(ids[:end], self._chunk)
        arena = source.branch(known, len(ids))
        del source
        self._lanes, self._position = [(arena, [SHARED])], known
        if known < end:
            prefixes.reading = True
            try:
                for start in range(known, end, self._chunk):
                    inputs = self.embed(ids[start : start + self._chunk])[None]
                    yield Feed(self._segments(inputs, wanted=False))
            finally:
                prefixes.reading = False
        if end:
            prefixes.add(ids[:end], arena)
        return ids[end:]

    def fork(self, rows: int) -> None:
        [(arena, _)] = self._lanes
        first, *rest = np.array_split(np.arange(rows), -(-rows // PATHS_PER_ARENA))
        copies = [(arena.branch(len(arena), len(arena)), owners.tolist()) for owners in rest]
        self._lanes = [(arena, first.tolist()), *copies]

    def keep(self, rows: Sequence[int]) -> None:
        everyone = [owner for _, owners in self._lanes for owner in owners]
        kept = {everyone[row] for row in rows}
        lanes = [(arena, [owner for owner in owners if owner in kept]) for arena, owners in self._lanes]
        self._lanes = [(arena, owners) for arena, owners in lanes if owners]

    def feed(self, inputs: Tensor, *, layer: int | None = None, alter: Alter | None = None) -> Steps[Step]:
        inputs = inputs if inputs.is_floating_point() else self.embed(inputs)
        step: Step = yield Feed(self._segments(inputs, wanted=True), layer, alter)
        return step

    def _segments(self, inputs: Tensor, *, wanted: bool) -> list[Segment]:
        length = inputs.shape[1]
        steps = np.arange(self._position, self._position + length)
        self._position += length
        segments = []
        parts = inputs.split([len(owners) for _, owners in self._lanes])
        for (arena, owners), rows in zip(self._lanes, parts, strict=True):
            positions = np.tile(steps, len(owners))
            slots = arena.claim(np.repeat(owners, length), positions)
            outputs = range(length - 1, len(slots) if wanted else 0, length)
            segments.append(Segment(arena, rows.flatten(0, 1), slots, positions, outputs))
        return segments
