"""The core of langchain-routing. It imports no framework, and torch only when a model is first used."""

from importlib.metadata import version

from routing_core.calibration import Calibrator
from routing_core.errors import (
    AbstentionError,
    CalibrationError,
    DependentSamplesError,
    EvaluationError,
    ModelLoadError,
    PromptError,
    PromptTooLongError,
)
from routing_core.noisy_coconut import NoisyCoconut
from routing_core.replies import route, vote
from routing_core.verdict import Verdict

__version__ = version("langchain-routing")

__all__ = [
    "AbstentionError",
    "CalibrationError",
    "Calibrator",
    "DependentSamplesError",
    "EvaluationError",
    "ModelLoadError",
    "NoisyCoconut",
    "PromptError",
    "PromptTooLongError",
    "Verdict",
    "route",
    "vote",
]
