"""Deciding among replies that you already have."""

from collections.abc import Iterable, Sequence
from typing import Any

from routing_core.gate import apply_thresholds
from routing_core.options import DecisionOptions, PathOptions, Selector
from routing_core.poll import Poll
from routing_core.sample import Sample
from routing_core.verdict import Verdict


def vote(
    texts: Iterable[str], question: str | None = None, *, sources: Sequence[str] | None = None, **options: Any
) -> Verdict:
    """The answer that most replies give. It abstains without a strict majority, or below `min_confidence`."""
    # With no embedder of the caller's, the first of the agreeing replies serves, and no model loads.
    chosen = {"select": "consensus" if options.get("embedder") else "vote", **options}
    return _decide(texts, question, sources, "vote", DecisionOptions(**chosen))


def route(
    texts: Iterable[str],
    question: str | None = None,
    embedder: Any = None,
    select: Selector = "medoid",
    *,
    sources: Sequence[str] | None = None,
    **options: Any,
) -> Verdict:
    """The reply nearest the others. It answers unless given `min_confidence`, a calibrator or sources."""
    return _decide(
        texts, question, sources, "routing", DecisionOptions(embedder=embedder, select=select, **options)
    )


def _decide(
    texts: Iterable[str],
    question: str | None,
    sources: Sequence[str] | None,
    method: str,
    given: DecisionOptions,
) -> Verdict:
    replies = _strings(texts, "texts")
    if not replies:
        raise ValueError("texts is empty: there are no replies to decide among.")
    options = given.as_options(PathOptions, k=len(replies))
    poll = Poll(options, question, method, {})
    for index in poll.next_paths():
        poll.add(index, Sample(replies[index]))
    passages = None if sources is None else _strings(sources, "sources")
    return apply_thresholds(
        poll.tally(), options, majority=method == "vote", sources=passages, question=question
    )


def _strings(given: Iterable[str], name: str) -> list[str]:
    items = [] if isinstance(given, str) else list(given)
    if isinstance(given, str) or not all(isinstance(item, str) for item in items):
        raise TypeError(f"{name} must be a list of strings.")
    return items
