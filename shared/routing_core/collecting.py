"""Getting verdicts out of framework code that keeps only a model's text."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from routing_core.verdict import Verdict

# The list is mutable so that copies of the context, in threads and tasks, append to the same one.
_collected: ContextVar[list[Verdict] | None] = ContextVar("routing_verdicts", default=None)


@contextlib.contextmanager
def collecting(into: list[Verdict] | None = None) -> Iterator[list[Verdict]]:
    """The verdicts reported inside the block, and by no other caller."""
    verdicts = [] if into is None else into
    token = _collected.set(verdicts)
    try:
        yield verdicts
    finally:
        _collected.reset(token)


def report(verdict: Verdict) -> None:
    if (verdicts := _collected.get()) is not None:
        verdicts.append(verdict)
