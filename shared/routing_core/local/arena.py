"""Keys and values that hold a prompt once for all of its paths, and keep it for later calls."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

SHARED = -1
"""The owner of the slots that every path sees."""
_FREE = -2
_SPARE_SLOTS = 512


class Arena:
    """A slot for each token, the prompt's first. A path sees the shared slots and its own."""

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
        free = np.flatnonzero(self._owners == _FREE)[: len(owners)]
        slots = np.append(free, np.arange(len(self), len(self) + len(owners) - len(free)))
        self.expect(len(self) + len(owners) - len(free))
        self._owners = np.append(self._owners, owners[len(free) :])
        self._positions = np.append(self._positions, positions[len(free) :])
        self._owners[free], self._positions[free] = owners[: len(free)], positions[: len(free)]
        return slots

    def release(self, owner: int, position: int = 0) -> None:
        """Free a path's slots from this position on."""
        self._owners[(self._owners == owner) & (self._positions >= position)] = _FREE

    def visible(self, slots: NDArray[np.int64], window: int | None, span: int) -> NDArray[np.bool_]:
        """For each of these slots, which of the first `span` it attends to."""
        owners, positions = self._owners[slots, None], self._positions[slots, None]
        holders, held = self._owners[:span], self._positions[:span]
        seen = np.zeros((len(slots), span), dtype=bool)
        used = seen[:, : len(self)]
        used |= ((holders == SHARED) | (holders == owners)) & (held <= positions)
        if window:
            used &= held > positions - window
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
