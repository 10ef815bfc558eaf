"""Keys and values that hold a prompt once for all of its paths, and keep it for later calls."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

SHARED = -1
"""The owner of the slots that every path sees."""
_SPARE_SLOTS = 512


class Arena:
    """A slot for each token, in the order written. A path sees the shared slots and its own."""

    def __init__(self) -> None:
        self.layers: list[tuple[Tensor, Tensor]] = []
        """Keys and values, `[1, heads, capacity, width]`. The first pass adds each, on its device."""
        self.capacity = 0
        self._owners = self._positions = np.zeros(0, dtype=np.int64)

    def __len__(self) -> int:
        return len(self._owners)

    @property
    def bytes(self) -> int:
        return sum(store.nbytes for layer in self.layers for store in layer)

    def expect(self, slots: int) -> None:
        """Make room for this many slots in all."""
        if slots > self.capacity:
            self.capacity = slots + max(_SPARE_SLOTS, slots // 4)
            for index, (keys, values) in enumerate(self.layers):
                self.layers[index] = self.store(keys, len(self)), self.store(values, len(self))

    def store(self, like: Tensor, kept: int = 0) -> Tensor:
        # Zeros, because a mask does not hide a NaN.
        store = like.new_zeros(*like.shape[:2], self.capacity, like.shape[-1])
        store[:, :, :kept] = like[:, :, :kept]
        return store

    def branch(self, length: int, slots: int) -> "Arena":
        """A new arena that starts with this one's first `length` slots, and has room for `slots`."""
        other = Arena()
        other.layers = list(self.layers)
        other._owners, other._positions = self._owners[:length], self._positions[:length]
        other.expect(slots)
        return other

    def claim(self, owners: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
        start = len(self)
        self.expect(start + len(owners))
        self._owners = np.concatenate([self._owners, owners])
        self._positions = np.concatenate([self._positions, positions])
        return np.arange(start, len(self))

    def visible(self, slots: NDArray[np.int64], window: int | None, span: int) -> NDArray[np.bool_]:
        """For each of these slots, which of the first `span` it attends to."""
        owners, positions = self._owners[slots, None], self._positions[slots, None]
        seen = np.zeros((len(slots), span), dtype=bool)
        used = seen[:, : len(self)]
        used |= ((self._owners == SHARED) | (self._owners == owners)) & (self._positions <= positions)
        if window:
            used &= self._positions > positions - window
        return seen


@dataclass
class Prefixes:
    """The prompts read lately. Beyond the newest, they take at most `budget` bytes."""

    budget: int
    reading: bool = False
    """A prompt is being read. The next waits, since it may open in the same way."""
    _kept: list[tuple[list[int], Arena]] = field(default_factory=list)

    def longest(self, ids: list[int], chunk: int) -> tuple[int, Arena]:
        """How many of `ids` are known, in whole chunks, and the arena that holds them.

        A chunk is computed the same way whether or not it is reused, so a seed repeats a verdict exactly.
        """

        def known(other: list[int]) -> int:
            starts = range(0, len(ids), chunk)
            return next((at for at in starts if ids[at : at + chunk] != other[at : at + chunk]), len(ids))

        found = [(known(other), arena) for other, arena in self._kept]
        return max([(0, Arena()), *found], key=lambda pair: pair[0])

    def add(self, ids: list[int], arena: Arena) -> None:
        self._kept = [entry for entry in self._kept if entry[0] != ids[: len(entry[0])]] + [(ids, arena)]
        while sum(arena.bytes for _, arena in self._kept[:-1]) > self.budget:
            del self._kept[0]

    def clear(self) -> None:
        self._kept = []
