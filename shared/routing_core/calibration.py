"""From a verdict's signals to a chance of being right, and a threshold with a guaranteed error rate."""

from __future__ import annotations

import json
import os
import pathlib
import warnings
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from routing_core.errors import CalibrationError
from routing_core.storing import differences, write_whole
from routing_core.verdict import Verdict

Signal = Literal["agreement", "margin", "logprob", "length", "copied", "support"]
Rate = Annotated[float, Field(ge=0, le=1)]
Floats = NDArray[np.float64]

_SIGNALS: tuple[Signal, ...] = ("agreement", "margin", "logprob", "length", "copied", "support")
# The score has a few weights to learn, while the guarantee needs every row it can get.
_FITTING_SHARE = 1 / 3


class Calibrator(BaseModel):
    """Accepts answers so that, with probability 1 - `delta`, at most `max_error` of them are wrong.

    That holds for questions drawn like those it was fitted on, under the same model and settings.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    version: Literal[1]
    settings: dict[str, Any]
    weights: dict[Signal, float]
    intercept: float
    min_agreement: Rate
    """The least agreement among the answers it was fitted on. It says nothing of weaker ones."""
    threshold: Rate | None
    """None if the target could not be certified."""
    max_error: Rate
    delta: Rate
    best_error: Rate
    """The lowest `max_error` that these rows can certify."""
    coverage: Rate
    """The share of the certifying rows that it accepts."""
    rows: int

    @property
    def certified(self) -> bool:
        return self.threshold is not None

    @classmethod
    def fit(
        cls, verdicts: Iterable[Verdict], correct: Iterable[bool], max_error: float = 0.05, delta: float = 0.1
    ) -> Calibrator:
        """Fit the score on a third of the rows, and certify its threshold on the rest (Learn-then-Test)."""
        rows, right = _checked(verdicts, correct, max_error, delta)
        answered = np.array([not row.abstained and row.answer is not None for row in rows])
        live = [row for row, kept in zip(rows, answered, strict=True) if kept]
        names, signals = _signals(rows, live)
        fitting = np.random.default_rng(0).permutation(len(rows)) < len(rows) * _FITTING_SHARE
        learn, test = fitting & answered, ~fitting & answered

        weights, intercept = _fit_score(signals[learn], right[learn])
        scores = _probability(signals, weights, intercept)
        sequence = _thresholds(scores[learn], right[learn], delta)
        bounds = _error_bound(*_accepted(scores[test], ~right[test], sequence), delta)
        # Testing in a fixed order, and stopping at the first failure, spends delta only once.
        passed = int(np.argmin(np.append(bounds <= max_error, False)))
        threshold = float(sequence[passed - 1]) if passed else None
        best = float(bounds[0]) if len(bounds) else 1.0
        if threshold is None:
            warnings.warn(
                f"{len(rows)} rows cannot certify an error rate of {max_error:.1%}; the best they can "
                f"certify is {best:.1%}. This calibrator accepts nothing: add rows, or raise max_error.",
                stacklevel=2,
            )
        return cls(
            version=1,
            settings=rows[0].settings,
            weights=dict(zip(names, weights.tolist(), strict=True)),
            intercept=intercept,
            min_agreement=min((row.agreement for row in live), default=1.0),
            threshold=threshold,
            max_error=max_error,
            delta=delta,
            best_error=best,
            coverage=0.0
            if threshold is None
            else float((scores[test] >= threshold).sum() / (~fitting).sum()),
            rows=len(rows),
        )

    def probability(self, verdict: Verdict) -> float:
        """The chance that the verdict's answer is right."""
        if verdict.answer is None:
            return 0.0
        self.check_settings(verdict.settings)
        signals = [getattr(verdict, name) for name in self.weights]
        if None in signals:
            missing = list(self.weights)[signals.index(None)]
            raise CalibrationError(f"This calibrator was fitted with {missing!r}, which this verdict lacks.")
        return float(_probability(np.array(signals), np.array(list(self.weights.values())), self.intercept))

    def accepts(self, verdict: Verdict) -> bool:
        if verdict.abstained or verdict.answer is None:
            return False
        chance = self.probability(verdict)
        return (
            self.threshold is not None
            and chance >= self.threshold
            and verdict.agreement >= self.min_agreement
        )

    def check_settings(self, settings: dict[str, Any]) -> None:
        if difference := _difference(self.settings, settings):
            raise CalibrationError(f"This calibrator was fitted with {difference}. Fit a new one.")

    def save(self, path: str | os.PathLike[str]) -> None:
        write_whole(pathlib.Path(path).expanduser(), [self.model_dump_json(indent=2), "\n"])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Calibrator:
        try:
            return cls.model_validate(json.loads(pathlib.Path(path).expanduser().read_bytes()))
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "contents"
            raise CalibrationError(
                f"{path} is not a version 1 calibrator: {where}: {problem['msg']}."
            ) from None
        except (OSError, ValueError) as error:
            raise CalibrationError(f"Cannot read the calibrator {path}: {error}") from error


def held_out_scores(verdicts: list[Verdict], right: NDArray[np.bool_], folds: int = 5) -> Floats:
    """Each answer's chance of being right, by a score that was fitted on the other folds."""
    _, signals = _signals(verdicts, verdicts)
    fold, scores = np.random.default_rng(0).permutation(len(right)) % folds, np.zeros(len(right))
    for held in (fold == index for index in range(folds)):
        scores[held] = _probability(signals[held], *_fit_score(signals[~held], right[~held]))
    return scores


def _signals(rows: list[Verdict], answered: list[Verdict]) -> tuple[list[Signal], Floats]:
    names = [name for name in _SIGNALS if all(getattr(row, name) is not None for row in answered)]
    return names, np.array([[getattr(row, name) or 0.0 for name in names] for row in rows])


def _difference(fitted: dict[str, Any], given: dict[str, Any]) -> str:
    # Both choose the largest group's answer; they differ only in which wording of it they return.
    fitted, given = (
        {**s, "select": "vote"} if s.get("select") == "consensus" else s for s in (fitted, given)
    )
    return differences(fitted, given, fitted)


def _checked(
    verdicts: Iterable[Verdict], correct: Iterable[bool], max_error: float, delta: float
) -> tuple[list[Verdict], NDArray[np.bool_]]:
    rows, labels = [Verdict.model_validate(verdict) for verdict in verdicts], list(correct)
    if not (0 < max_error < 1 and 0 < delta < 1):
        raise CalibrationError("max_error and delta must lie between 0 and 1.")
    if not rows or len(rows) != len(labels):
        raise CalibrationError(
            f"Each verdict needs a label; got {len(rows)} verdicts and {len(labels)} labels."
        )
    asked = [row for row in rows if row.settings] or rows
    for index, (row, label) in enumerate(zip(rows, labels, strict=True)):
        if label not in (True, False):
            raise CalibrationError(f"correct[{index}] is {label!r}, not True or False.")
        if row.calibrated:
            raise CalibrationError(
                f"Verdict {index} has been through a calibrator; collect verdicts without one."
            )
        if row.settings and (difference := _difference(asked[0].settings, row.settings)):
            raise CalibrationError(
                f"The verdicts mix settings: the first has {difference} as in verdict {index}."
            )
    # A query that retrieved nothing asked no model, but counts against coverage.
    rows = [row if row.settings else row.model_copy(update={"settings": asked[0].settings}) for row in rows]
    return rows, np.array(labels, dtype=bool)


def _fit_score(signals: Floats, right: NDArray[np.bool_]) -> tuple[Floats, float]:
    from sklearn.linear_model import LogisticRegression

    if not len(signals):
        return np.zeros(signals.shape[1]), 0.0
    # A wrong weakest row and a right strongest one let a sample with no mistakes be fitted.
    signals = np.vstack([signals, signals.min(axis=0), signals.max(axis=0)])
    mean, spread = signals.mean(axis=0), np.where(np.ptp(signals, axis=0) > 1e-9, signals.std(axis=0), np.inf)
    model = LogisticRegression().fit((signals - mean) / spread, np.append(right, [False, True]))
    weights = model.coef_[0] / spread
    return weights, float(model.intercept_[0] - weights @ mean)


def _probability(signals: Floats, weights: Floats, intercept: float) -> Floats:
    # Rounded, so that a verdict on the threshold falls on the same side alone as in a matrix.
    chances: Floats = (0.5 + 0.5 * np.tanh((signals @ weights + intercept) / 2)).round(9)
    return chances


def _accepted(scores: Floats, wrong: NDArray[Any], thresholds: Floats) -> tuple[Floats, Floats]:
    """How many rows each threshold accepts, and how many of them are wrong."""
    order = np.argsort(-scores)
    counts = np.searchsorted(-scores[order], -thresholds, side="right")
    return counts.astype(float), np.append(0.0, np.cumsum(wrong[order]))[counts]


def _error_bound(accepted: Floats, wrong: Floats, delta: float) -> Floats:
    """The Clopper-Pearson upper bound."""
    from scipy.stats import beta

    return np.where(accepted > wrong, beta.ppf(1 - delta, wrong + 1, np.maximum(accepted - wrong, 1e-9)), 1.0)


def _thresholds(scores: Floats, right: NDArray[np.bool_], delta: float) -> Floats:
    """Falling thresholds, from the one likeliest to pass. Stricter ones accept too few rows to prove it."""
    thresholds = np.unique(scores)[::-1]
    if not len(thresholds):
        return thresholds
    accepted, wrong = _accepted(scores, (~right + 1 - scores) / 2, thresholds)
    return thresholds[np.argmin(_error_bound(accepted, wrong, delta)) :]
