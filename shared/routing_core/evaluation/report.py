"""What a run shows. A row that failed counts as wrong and unanswered."""

import typing
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from routing_core.calibration import held_out_scores
from routing_core.evaluation import metrics
from routing_core.evaluation.metrics import Estimate, Floats, Sigmoid, resampled, share
from routing_core.evaluation.picks import sizes_up_to
from routing_core.evaluation.store import MAIN, Record
from routing_core.verdict import Level

REASONING, PLAIN, NOISE = "chain of thought", "plain sampling", "noise "
"""The names of the arms beside the main one."""

_SELECTORS = {
    "vote": "self-consistency",
    "cosine": "routing, cosine",
    "dot": "routing, dot product",
    "consensus": "routing, consensus",
}
_MISTAKES_SHOWN = 20
_ROWS_FOR_A_SCORE = 50

Choice = Callable[[Record], Sequence[int | None]]
"""The paths that a method picks among at random, which for most is one."""


class _Figures(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Method(_Figures):
    accuracy: Estimate | None
    gain: Estimate | None
    """Over a single pass, by the paired bootstrap."""
    gain_over_vote: Estimate | None
    exact_match: Estimate | None
    f1: Estimate | None
    variance_errors: Estimate | None
    """A path was right, and was not chosen."""
    systematic_errors: Estimate | None
    """No path was right."""
    tokens: float
    """Written for each question."""


class Slice(_Figures):
    rows: int
    coverage: Estimate | None
    accuracy: Estimate | None


class Score(_Figures):
    auroc: Estimate | None
    risk_coverage_area: Estimate | None
    calibration_error: Estimate | None
    risk_coverage: list[tuple[float, float]]
    reliability: list[tuple[float, float, int]]


class Variation(_Figures):
    path_accuracy: Estimate | None
    path_gain: Estimate | None
    """Over the main settings, by the paired bootstrap."""
    accuracy: Estimate | None
    gain: Estimate | None
    auroc: Estimate | None


class Report(_Figures):
    version: Literal[1] = 1
    settings: dict[str, Any]
    rows: int
    failed: int
    errors: dict[str, int]
    """How many rows of any arm failed with each error."""
    k: int
    methods: dict[str, Method]
    thresholds: dict[int, Slice]
    """The rows where at least this many paths agree. This is NoisyCoconut's rule."""
    levels: dict[str, Slice]
    scores: dict[str, Score]
    score_correlation: Estimate | None
    """Between a path's routing score and its being right."""
    truncated: Estimate | None
    """The share of paths that were cut off."""
    input_tokens: int
    output_tokens: int
    by_k: dict[int, dict[str, Estimate | None]]
    variations: dict[str, Variation]
    noise_fit: Sigmoid | None
    mistakes: list[Record]
    """The most confident of the wrong answers."""


def summarise(arms: Mapping[str, Sequence[Record]], settings: dict[str, Any]) -> Report:
    rows = arms[MAIN]
    verdicts = [row.verdict for row in rows if row.verdict]
    k = max((verdict.k for verdict in verdicts), default=1)
    right, agreement = _column(rows, lambda row: row.right), _agreement(rows)
    selectors = [name for name in _SELECTORS if any(name in row.picks for row in rows)]
    levels = np.array([row.verdict.level if row.verdict else "failed" for row in rows])
    varied = {arm: records for arm, records in arms.items() if arm != REASONING}
    noisy = {
        float(arm[len(NOISE) :]): _path_accuracy(arms[arm]).mean() for arm in arms if arm.startswith(NOISE)
    }
    if noisy:
        noisy.setdefault(settings["noise_scale"], _path_accuracy(rows).mean())
    errors = [row.error for records in arms.values() for row in records if row.error]
    wrong = [row for row in rows if row.verdict and row.verdict.answer and not row.right]
    return Report(
        settings=settings,
        rows=len(rows),
        failed=len(rows) - len(verdicts),
        errors=dict(Counter(errors).most_common(5)),
        k=k,
        methods=_methods(arms, selectors, k),
        thresholds={n: _slice(right, agreement >= n / k - 1e-9) for n in range(1, k + 1)},
        levels={
            name: _slice(right, levels == name)
            for name in (*typing.get_args(Level), "failed")
            if name in levels
        },
        scores=_scores(rows, right),
        score_correlation=_correlation(rows),
        truncated=share([np.mean([path.finish_reason == "length" for path in v.paths]) for v in verdicts]),
        input_tokens=sum(verdict.usage.input_tokens for verdict in verdicts),
        output_tokens=sum(verdict.usage.output_tokens for verdict in verdicts),
        by_k={
            size: {_SELECTORS[name]: share(_marks(rows, _picked(name, size))) for name in selectors}
            for size in sizes_up_to(k)
        },
        variations={arm: _variation(records, rows) for arm, records in varied.items() if len(varied) > 1},
        noise_fit=metrics.fit_sigmoid(np.array(list(noisy)), np.array(list(noisy.values()))),
        mistakes=sorted(wrong, key=lambda row: -(row.verdict.agreement if row.verdict else 0))[
            :_MISTAKES_SHOWN
        ],
    )


def _column(rows: Sequence[Record], value: Callable[[Any], Any]) -> Floats:
    return np.array([value(row) if row.verdict else 0.0 for row in rows], dtype=float)


def _agreement(rows: Sequence[Record]) -> Floats:
    return _column(rows, lambda row: row.verdict.agreement)


def _every_path(row: Record) -> Sequence[int | None]:
    return range(len(row.grades))


def _picked(name: str, size: int) -> Choice:
    # An adaptive run can have fewer paths on this row.
    return lambda row: [row.picks[name].get(size, row.picks[name].get(len(row.grades)))]


def _marks(rows: Sequence[Record], choice: Choice, measure: str = "right") -> Floats:
    def mark(row: Record) -> float:
        grades = [row.grade(index) for index in choice(row)]
        return sum(g.right if (value := getattr(g, measure)) is None else value for g in grades) / len(grades)

    return _column(rows, mark)


def _path_accuracy(rows: Sequence[Record]) -> Floats:
    return _marks(rows, _every_path)


def _methods(arms: Mapping[str, Sequence[Record]], selectors: list[str], k: int) -> dict[str, Method]:
    rows = arms[MAIN]
    single, voted = _marks(rows, lambda _: [0]), _marks(rows, _picked("vote", k))
    has_spans = any(grade.f1 is not None for row in rows for grade in row.grades)

    def method(rows: Sequence[Record], choice: Choice, *, one_path: bool = False) -> Method:
        right, possible = _marks(rows, choice), _column(rows, lambda row: any(g.right for g in row.grades))
        spent = _column(
            rows, lambda row: row.verdict.usage.output_tokens / (row.verdict.k if one_path else 1)
        )
        return Method(
            accuracy=share(right),
            gain=resampled(np.mean, right - single),
            gain_over_vote=resampled(np.mean, right - voted),
            exact_match=share(_marks(rows, choice, "exact")) if has_spans else None,
            f1=share(_marks(rows, choice, "f1")) if has_spans else None,
            variance_errors=None if one_path else share(possible - right),
            systematic_errors=None if one_path else share(1 - possible),
            tokens=spent.mean(),
        )

    methods = {"single pass": method(rows, lambda _: [0], one_path=True)}
    if REASONING in arms:
        methods[REASONING] = method(arms[REASONING], lambda _: [0], one_path=True)
    methods["random pick"] = method(rows, _every_path)
    methods |= {_SELECTORS[name]: method(rows, _picked(name, k)) for name in selectors}
    methods["as configured"] = method(rows, lambda row: [row.verdict.selected if row.verdict else None])
    return methods


def _slice(right: Floats, chosen: Any) -> Slice:
    return Slice(rows=chosen.sum(), coverage=share(chosen), accuracy=share(right[chosen]))


def _scores(rows: Sequence[Record], right: Floats) -> dict[str, Score]:
    scores = {"agreement": _agreement(rows)}
    answered = np.array([bool(row.verdict and row.verdict.answer is not None) for row in rows])
    if answered.sum() >= _ROWS_FOR_A_SCORE:
        verdicts = [row.verdict for row, kept in zip(rows, answered, strict=True) if kept and row.verdict]
        scores["calibrated"] = np.zeros(len(rows))
        scores["calibrated"][answered] = held_out_scores(verdicts, right[answered] > 0)
    if any(row.similarity for row in rows):
        scores["similarity"] = _column(rows, lambda row: row.similarity[row.verdict.selected or 0]).clip(0, 1)
    # Declining an unanswerable question is right, but it is no answer to be confident of.
    return {name: _score(right * answered, score) for name, score in scores.items()}


def _score(right: Floats, score: Floats) -> Score:
    risks = metrics.risks(right, score)
    shown = np.unique(np.linspace(0, len(risks) - 1, 100).astype(int))
    return Score(
        auroc=resampled(metrics.auroc, right, score),
        risk_coverage_area=resampled(metrics.risk_coverage_area, right, score),
        calibration_error=resampled(metrics.calibration_error, right, score),
        risk_coverage=[((n + 1) / len(risks), risks[n]) for n in shown],
        reliability=metrics.reliability(right, score),
    )


def _correlation(rows: Sequence[Record]) -> Estimate | None:
    pairs = [(np.array(r.similarity), np.array([g.right for g in r.grades])) for r in rows if r.similarity]
    sums = np.array([(len(x), x.sum(), y.sum(), x @ x, x @ y) for x, y in pairs])
    return resampled(metrics.correlation, *sums.T) if pairs else None


def _variation(rows: Sequence[Record], main: Sequence[Record]) -> Variation:
    right, base = (_column(records, lambda row: row.right) for records in (rows, main))
    agreement = _agreement(rows)
    return Variation(
        path_accuracy=share(_path_accuracy(rows)),
        path_gain=resampled(np.mean, _path_accuracy(rows) - _path_accuracy(main)),
        accuracy=share(right),
        gain=resampled(np.mean, right - base),
        auroc=resampled(metrics.auroc, right * (agreement > 0), agreement),
    )
