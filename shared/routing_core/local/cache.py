"""A key-value cache that appends in place."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

_SPARE_POSITIONS = 128


class AppendingLayer(DynamicLayer):
    """Keeps spare room, where transformers' own layer copies its whole history for every token."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stores: list[Tensor] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if not self._stores or end > self._stores[0].shape[-2]:
            self._stores = [_grown(self.keys, key_states, end), _grown(self.values, value_states, end)]
            self.is_initialized = True
        self._stores[0][:, :, start:end] = key_states
        self._stores[1][:, :, start:end] = value_states
        return self._show(end)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if length := self.get_seq_length():
            self._stores = [store.index_select(0, beam_idx.to(store.device)) for store in self._stores]
            self._show(length)

    def _show(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self._stores[0][:, :, :length], self._stores[1][:, :, :length]
        return self.keys, self.values


def _grown(old: Tensor | None, new: Tensor, length: int) -> Tensor:
    store = new.new_empty(*new.shape[:2], length + _SPARE_POSITIONS, new.shape[-1])
    if old is not None:
        store[:, :, : old.shape[-2]] = old
    return store


def new_cache(config: Any) -> DynamicCache:
    """Sliding-window and recurrent layers are bounded already, and stay as transformers makes them."""
    cache = DynamicCache(config=config)
    cache.layers = [AppendingLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache
