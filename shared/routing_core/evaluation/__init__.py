"""Whether the methods help a model on a set of questions, and where to set the threshold."""

from routing_core.evaluation.running import aevaluate, calibrate, evaluate

__all__ = ["aevaluate", "calibrate", "evaluate"]
