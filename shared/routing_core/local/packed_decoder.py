"""A request's sequences as segments, for the scheduler to pack with those of other requests."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from routing_core.local.arena import SHARED, Arena, Prefixes
from routing_core.local.decoder import Alter, Decoder, Step, Steps
from routing_core.local.packed import Feed, Segment

# Attention scores each slot of an arena for each of its paths, and a mask then drops other paths' slots.
# Past this many paths, that waste costs more than another copy of the prompt.
PATHS_PER_ARENA = 8
# A prompt is reused in whole blocks. Each attends on its own, so it comes out the same in any pass.
_BLOCKS_PER_CHUNK = 4


@dataclass
class _Row:
    arena: Arena
    owner: int
    length: int


class PackedDecoder(Decoder):
    def __init__(self, network: Any, prefixes: Prefixes, cheap_rows: int) -> None:
        super().__init__(network)
        self._prefixes, self.cheap_rows = prefixes, cheap_rows
        self._rows = [_Row(Arena(), SHARED, 0)]

    def read(self, ids: list[int]) -> Steps[list[int]]:
        prefixes, block = self._prefixes, self._chunk // _BLOCKS_PER_CHUNK
        end = (len(ids) - 1) // block * block if len(ids) > self._chunk else 0
        while end and prefixes.reading:
            yield None
        known, source = prefixes.longest(ids[:end], block)
        arena = source.branch(known, len(ids))
        del source
        self._rows = [_Row(arena, SHARED, known)]
        if known < end:
            prefixes.reading = True
            try:
                for start in range(known, end, self._chunk):
                    blocks = self.embed(ids[start : min(start + self._chunk, end)]).split(block)
                    yield Feed([part for each in blocks for part in self._segments([each], slice(0))])
            finally:
                prefixes.reading = False
        if end:
            prefixes.add(ids[:end], arena)
        return ids[end:]

    def fork(self, rows: int) -> None:
        [prompt] = self._rows
        groups = np.array_split(np.arange(rows), -(-rows // PATHS_PER_ARENA))
        arenas = [prompt.arena, *(prompt.arena.branch(prompt.length, prompt.length) for _ in groups[1:])]
        self._rows = [
            _Row(arena, int(owner), prompt.length)
            for arena, owners in zip(arenas, groups, strict=True)
            for owner in owners
        ]

    def keep(self, rows: Sequence[int]) -> None:
        for index, row in enumerate(self._rows):
            if index not in rows:
                row.arena.release(row.owner)
        self._rows = [self._rows[index] for index in rows]

    def feed(self, inputs: Tensor, *, layer: int | None = None, alter: Alter | None = None) -> Steps[Step]:
        inputs = inputs if inputs.is_floating_point() else self.embed(inputs)
        step: Step = yield Feed(self._segments(inputs.unbind(), slice(-1, None)), layer, alter)
        return step

    def extend(self, tokens: list[list[int]]) -> Steps[Step]:
        inputs = self.embed([token for row in tokens for token in row]).split([len(row) for row in tokens])
        step: Step = yield Feed(self._segments(inputs, slice(None)))
        return step

    def retract(self, row: int, count: int) -> None:
        shortened = self._rows[row]
        shortened.length -= count
        shortened.arena.release(shortened.owner, shortened.length)

    def _segments(self, inputs: Sequence[Tensor], wanted: slice) -> list[Segment]:
        """`inputs` has `[tokens, width]` for each row, and `wanted` picks those of them that give a step."""
        segments = []
        for arena, pairs in itertools.groupby(
            zip(self._rows, inputs, strict=True), lambda pair: pair[0].arena
        ):
            owners: list[int] = []
            positions: list[int] = []
            outputs: list[int] = []
            parts = []
            for row, part in pairs:
                outputs += range(len(owners), len(owners) + len(part))[wanted]
                owners += [row.owner] * len(part)
                positions += range(row.length, row.length + len(part))
                row.length += len(part)
                parts.append(part)
            places = np.array(positions)
            slots = arena.claim(np.array(owners), places)
            segments.append(Segment(arena, torch.cat(parts), slots, places, outputs, len(arena)))
        return segments
