"""Getting verdicts out of framework code that keeps only a model's text."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from routing_core.answers.words import words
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


def behind(text: str, verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Those whose reply is `text`; failing that, those that a parser could have taken it from."""
    said = words(text)
    replies = [
        words(" ".join([each.text, *(json.dumps(call, ensure_ascii=False) for call in each.tool_calls)]))
        for each in verdicts
    ]
    pairs = list(zip(verdicts, replies, strict=True)) if said else []
    same = [verdict for verdict, reply in pairs if reply == said]
    return same or [verdict for verdict, reply in pairs if set(said) <= set(reply)]


def weakest(verdicts: Sequence[Verdict]) -> Verdict:
    return min(verdicts, key=lambda verdict: (not verdict.abstained, verdict.agreement))
