"""Routing-aware inference and NoisyCoconut for LlamaIndex."""

from routing_core import __version__
from routing_core.extras import require

require("llama_index.core", "llama-index")

from llama_index_routing.evaluator import ConfidenceEvaluator
from llama_index_routing.noisy_coconut_llm import NoisyCoconutLLM
from llama_index_routing.query_engine import ConfidenceQueryEngine
from llama_index_routing.responses import get_verdict
from llama_index_routing.routing_llm import RoutingLLM
from routing_core import AbstentionError

__all__ = [
    "AbstentionError",
    "ConfidenceEvaluator",
    "ConfidenceQueryEngine",
    "NoisyCoconutLLM",
    "RoutingLLM",
    "__version__",
    "get_verdict",
]
