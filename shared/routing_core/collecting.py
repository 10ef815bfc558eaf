"""Getting verdicts out of framework code that keeps only a model's text."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

from routing_core.answers.words import words
from routing_core.verdict import Verdict

T = TypeVar("T")

# Copies of the context, in threads and tasks, report to the same listener.
_listener: ContextVar[Callable[[Verdict], None] | None] = ContextVar("routing_listener", default=None)


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def reporting_to(listener: Callable[[Verdict], None]) -> contextlib.AbstractContextManager[None]:
    """It hears of the verdicts reached inside the block, and of no other caller's."""
    return setting(_listener, listener)


@contextlib.contextmanager
def collecting() -> Iterator[list[Verdict]]:
    verdicts: list[Verdict] = []
    with reporting_to(verdicts.append):
        yield verdicts


def report(verdict: Verdict) -> None:
    if listener := _listener.get():
        listener(verdict)


def shown_in(output: str, earlier: Sequence[Verdict], last: Sequence[Verdict]) -> list[Verdict]:
    """The earlier replies that are part of an output, or all of it, and that the last did not repeat."""
    shown, repeated = set(words(output)), set(words(" ".join(verdict.text for verdict in last)))
    replies = [(verdict, set(words(verdict.text))) for verdict in earlier]
    return [v for v, said in replies if (said <= shown or shown <= said) and (said & shown) - repeated]


def weakest(verdicts: Sequence[Verdict]) -> Verdict:
    return min(verdicts, key=lambda verdict: (not verdict.abstained, verdict.agreement))
