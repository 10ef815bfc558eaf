"""Spotting a reply that has fallen into a loop."""

from collections.abc import Sequence

_LONGEST_PERIOD = 64
_REPEATS = 5
_SHORTEST_LOOP = 120


def ends_in_loop(items: Sequence[object]) -> bool:
    """Whether tokens or words end in one stretch, repeated for longer than a reply plausibly needs."""
    for period in range(1, _LONGEST_PERIOD + 1):
        span = max(period * _REPEATS, _SHORTEST_LOOP)
        if span > len(items):
            return False
        if items[-1] == items[-1 - period] and items[-span:-period] == items[period - span :]:
            return True
    return False
