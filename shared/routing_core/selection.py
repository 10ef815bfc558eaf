"""Choosing one reply: Algorithm 1 of the routing paper, its ablations, and consensus."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from routing_core.embedding import embed
from routing_core.options import DecisionOptions
from routing_core.sample import Sample
from routing_core.verdict import Path

# Scores that differ only by rounding are ties, which the earliest path wins.
_DECIMALS = 9


def candidates_of(paths: Sequence[Path]) -> tuple[list[int], list[int]]:
    """The paths that can be chosen, and the leaders: the largest groups, or the refusals if they are more."""
    votes = Counter(path.group for path in paths if path.group is not None)
    most = max(votes.values(), default=0)
    declined = [index for index, path in enumerate(paths) if path.finish_reason == "refusal"]
    leaders = [
        index for index, path in enumerate(paths) if path.group is not None and votes[path.group] == most
    ]
    leaders = declined if len(declined) > most else leaders
    spoke = [index for index, path in enumerate(paths) if path.text.strip() or path.tool_calls]
    whole = [index for index in spoke if paths[index].finish_reason in ("stop", "refusal")]
    usable = sorted({*(whole or spoke), *leaders})
    return usable, leaders or usable


def select(
    samples: Sequence[Sample], usable: list[int], leaders: list[int], options: DecisionOptions
) -> tuple[int, dict[int, float]]:
    """The chosen index, and the routing score of each usable path if they were embedded."""
    if options.select == "random":
        return usable[np.random.default_rng(options.seed).integers(len(usable))], {}
    candidates = leaders if options.select in ("consensus", "vote") else usable
    texts = [samples[index].as_text() for index in usable]
    states = [state for index in usable if (state := samples[index].state) is not None]
    nothing_to_choose = len({samples[index].as_text() for index in candidates}) == 1
    if options.select == "vote":
        return candidates[0], {}
    if options.embedder is None and len(states) == len(usable):
        vectors = np.stack(states).astype(np.float64)
    elif options.embedder is None and len(set(texts)) == 1:
        vectors = np.ones((len(texts), 1))
    elif options.embedder is None and nothing_to_choose:
        return candidates[0], {}
    else:
        vectors = embed(texts, options.embedder)
    similarity = similarities(vectors, normalise=options.select != "dot")
    scores = dict(zip(usable, similarity.sum(axis=1).round(_DECIMALS).tolist(), strict=True))
    return usable[nearest(similarity, range(len(usable)), [usable.index(i) for i in candidates])], scores


def nearest(similarity: NDArray[np.float64], usable: Sequence[int], candidates: Sequence[int]) -> int:
    """The candidate most like the other candidates; of equals, the one most like all the usable rows."""

    def likeness(index: int) -> tuple[float, float]:
        row = similarity[index].tolist()
        within, overall = (
            round(sum(row[other] for other in group), _DECIMALS) for group in (candidates, usable)
        )
        return within, overall

    return max(candidates, key=likeness)


def similarities(vectors: NDArray[np.float64], *, normalise: bool) -> NDArray[np.float64]:
    """Between every two rows, with zero for a row and itself."""
    if normalise:
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-300)
    products = vectors @ vectors.T
    np.fill_diagonal(products, 0)
    return products
