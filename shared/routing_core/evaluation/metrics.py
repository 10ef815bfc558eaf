"""Figures with 95% intervals."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel
from scipy import optimize, special, stats

Floats = NDArray[np.float64]
_RESAMPLES = 1000
_BINS = 10


class Estimate(BaseModel):
    value: float
    low: float
    high: float


class Sigmoid(BaseModel):
    top: float
    floor: float
    midpoint: float
    r_squared: float


def share(outcomes: ArrayLike) -> Estimate | None:
    """Wilson's interval for yes-or-no outcomes, and the bootstrap's for part marks."""
    values = np.asarray(outcomes, dtype=float)
    if not len(values):
        return None
    if not np.isin(values, (0, 1)).all():
        return resampled(np.mean, values)
    low, high = stats.binomtest(int(values.sum()), len(values)).proportion_ci(method="wilson")
    return Estimate(value=values.mean(), low=low, high=high)


def resampled(statistic: Callable[..., Any], *columns: Floats) -> Estimate | None:
    """The percentile bootstrap over questions, so a difference of two columns is paired."""
    with warnings.catch_warnings(action="ignore"):
        if len(columns[0]) < 2 or not np.isfinite(value := statistic(*columns)):
            return None
        settings: Any = {"paired": True, "vectorized": False, "method": "percentile", "batch": 50, "rng": 0}
        draws = stats.bootstrap(columns, statistic, n_resamples=_RESAMPLES, **settings).bootstrap_distribution
        # A resample with no mistakes has no AUROC.
        low, high = np.nanpercentile(draws, [2.5, 97.5])
    return Estimate(value=value, low=low, high=high)


def _by_score(right: Floats, score: Floats) -> tuple[Floats, Floats]:
    """The rows, and the right rows, at each score from the highest down."""
    _, level = np.unique(-score, return_inverse=True)
    return np.bincount(level).astype(float), np.bincount(level, right).astype(float)


def auroc(right: Floats, score: Floats) -> float:
    """The chance that a right answer outscores a wrong one, with a tie as half."""
    rows, hits = _by_score(right, score)
    pairs = hits.sum() * (rows - hits).sum()
    return float(((np.cumsum(hits) - hits / 2) * (rows - hits)).sum() / pairs) if pairs else np.nan


def risks(right: Floats, score: Floats) -> Floats:
    """The error among the n most confident rows, for each n. Tied rows are taken in random order."""
    rows, hits = _by_score(right, score)
    return np.cumsum(np.repeat(1 - hits / rows, rows.astype(int))) / np.arange(1, len(right) + 1)


def risk_coverage_area(right: Floats, score: Floats) -> float:
    return float(risks(right, score).mean())


def reliability(right: Floats, score: Floats) -> list[tuple[float, float, int]]:
    """The mean confidence, the accuracy and the number of rows in each tenth of confidence."""
    bins = np.minimum(score * _BINS + 1e-9, _BINS - 1).astype(int)
    sums = zip(np.bincount(bins, score), np.bincount(bins, right), np.bincount(bins), strict=True)
    return [(float(confidence / n), float(hits / n), int(n)) for confidence, hits, n in sums if n]


def calibration_error(right: Floats, score: Floats) -> float:
    return sum(abs(said - seen) * rows for said, seen, rows in reliability(right, score)) / len(right)


def correlation(n: Floats, x: Floats, y: Floats, xx: Floats, xy: Floats) -> float:
    """Between a score x and a 0 or 1 y, from each question's sums, since its paths are not independent."""
    count, sx, sy = n.sum(), x.sum(), y.sum()
    spread = (count * xx.sum() - sx * sx) * (count * sy - sy * sy)
    return float((count * xy.sum() - sx * sy) / np.sqrt(spread)) if spread > 1e-9 else np.nan


def fit_sigmoid(noise: Floats, accuracy: Floats) -> Sigmoid | None:
    """Against the logarithm of the noise. Four parameters need five points."""
    if len(noise) < 5 or not np.ptp(accuracy):
        return None

    def curve(scale: Floats, top: float, floor: float, middle: float, slope: float) -> Any:
        return floor + (top - floor) * special.expit(slope * (middle - np.log(np.maximum(scale, 1e-6))))

    start = accuracy.max(), accuracy.min(), np.log(np.median(noise[noise > 0])).clip(-9, 9), 1.0
    try:
        with warnings.catch_warnings(action="ignore"):
            best, _ = optimize.curve_fit(
                curve, noise, accuracy, start, bounds=([0, 0, -10, 0], [1, 1, 10, 20])
            )
    except RuntimeError:
        return None
    if best[2] > np.log(noise.max()):
        return None  # The fall that it describes was never seen.
    explained = 1 - np.mean((curve(noise, *best) - accuracy) ** 2) / np.var(accuracy)
    return Sigmoid(top=best[0], floor=best[1], midpoint=np.exp(best[2]), r_squared=explained)
