"""Routing-aware inference and NoisyCoconut for LangChain."""

from typing import TYPE_CHECKING, Any

from routing_core import __version__
from routing_core.extras import require

require("langchain_core", "langchain")

from langchain_routing.chat_noisy_coconut import ChatNoisyCoconut
from langchain_routing.chat_routing import ChatRouting
from langchain_routing.gate import ConfidenceGate
from langchain_routing.messages import get_verdict
from langchain_routing.noisy_coconut_llm import NoisyCoconutLLM
from langchain_routing.runnable import with_routing
from routing_core import AbstentionError

if TYPE_CHECKING:
    from langchain_routing.middleware import ConfidenceMiddleware

__all__ = [
    "AbstentionError",
    "ChatNoisyCoconut",
    "ChatRouting",
    "ConfidenceGate",
    "ConfidenceMiddleware",
    "NoisyCoconutLLM",
    "__version__",
    "get_verdict",
    "with_routing",
]


def __getattr__(name: str) -> Any:
    # Agents bring in LangGraph, which a chain neither needs nor should wait for.
    if name != "ConfidenceMiddleware":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("langchain.agents", "langchain")
    from langchain_routing.middleware import ConfidenceMiddleware

    return ConfidenceMiddleware
