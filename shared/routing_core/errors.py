"""The errors that callers may want to catch by name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from routing_core.verdict import Verdict


class AbstentionError(Exception):
    """The answer was withheld and `on_abstain="raise"` is set.

    It is no ValueError or TypeError because LlamaIndex's synthesizers swallow those.
    """

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(f"Abstained: {verdict.explain()}")
        self.verdict = verdict

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.verdict,)


class PromptError(ValueError):
    """The prompt cannot be put to the model."""


class PromptTooLongError(PromptError):
    """The prompt leaves no room for a reply in the model's context window."""


class ModelLoadError(ValueError):
    """The model cannot be found, or is not of a kind that can do the job."""


class CalibrationError(ValueError):
    """A calibrator cannot be fitted, read, or applied to these verdicts."""


class EvaluationError(ValueError):
    """The questions cannot be read, or the run cannot be made or carried on."""


class DependentSamplesError(RuntimeError):
    """The K samples would be copies of each other, so their agreement would mean nothing."""
