"""What each selector would choose among a verdict's paths, and among the first few of them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from routing_core.selection import candidates_of, nearest, similarities
from routing_core.verdict import Verdict

Picks = dict[str, dict[int, int | None]]
"""For each selector and number of paths, the chosen index."""


def sizes_up_to(k: int) -> list[int]:
    return [size for size in (1, 2, 3, 4, 5, 7, 10, 15, 20, 32, 48) if size < k] + [k]


def spoken(verdict: Verdict) -> dict[int, str]:
    texts = (path.text.strip() or path.answer for path in verdict.paths)
    return {index: text for index, text in enumerate(texts) if text}


def pick(
    verdict: Verdict, vectors: Mapping[str, NDArray[np.float64]] | None
) -> tuple[Picks, list[float] | None]:
    """Also each path's mean cosine to the others. With no `vectors`, only the vote picks."""
    texts, paths = spoken(verdict), verdict.paths
    picks: Picks = {
        name: {} for name in (["vote"] if vectors is None else ["vote", "cosine", "dot", "consensus"])
    }
    cosines = dots = np.zeros((len(paths), len(paths)))
    if vectors is not None and texts:
        blank = np.zeros_like(vectors[next(iter(texts.values()))])
        matrix = np.stack([vectors[texts[i]] if i in texts else blank for i in range(len(paths))])
        cosines, dots = similarities(matrix, normalise=True), similarities(matrix, normalise=False)
    for k in sizes_up_to(len(paths)):
        usable, leaders = candidates_of(paths[:k])
        picks["vote"][k] = leaders[0] if leaders else None
        if vectors is not None:
            for name, products, among in (
                ("cosine", cosines, usable),
                ("dot", dots, usable),
                ("consensus", cosines, leaders),
            ):
                picks[name][k] = nearest(products, usable, among) if usable else None
    return picks, None if vectors is None else (cosines.sum(axis=1) / max(len(texts) - 1, 1)).round(
        6
    ).tolist()
