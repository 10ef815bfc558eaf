"""One reply, in the form that every source of paths hands to the core."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Providers' names for the ways a reply can end early, and ours for each.
_FINISH_REASONS = {
    **dict.fromkeys(
        ["length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"],
        "length",
    ),
    **dict.fromkeys(["incomplete", "pause_turn"], "length"),
    **dict.fromkeys(
        ["refusal", "content_filter", "content_filtered", "guardrail_intervened", "safety", "recitation"],
        "refusal",
    ),
    **dict.fromkeys(["error", "failed", "malformed_function_call"], "error"),
}


def finish_reason(metadata: dict[str, Any]) -> str:
    """How a provider's reply ended, from its metadata."""
    for key in ("finish_reason", "stop_reason", "stopReason", "done_reason", "status"):
        value = metadata.get(key)
        if reason := _FINISH_REASONS.get(str(getattr(value, "name", value)).lower()):
            return reason
    return "stop"


@dataclass(frozen=True)
class ToolCall:
    """A call without its id, which differs between paths that agree."""

    name: str
    arguments: Any


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


@dataclass(frozen=True)
class Sample:
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: str = "stop"
    """`stop` for a whole reply; else `length`, `loop`, `refusal`, `error` or `cancelled`."""
    input_tokens: int = 0
    output_tokens: int = 0
    logprob: float | None = None
    """Mean log-probability of the reply's tokens."""
    state: NDArray[np.float32] | None = field(default=None, compare=False)
    """A local model's last-layer state at the last token that is not special."""
    error: Exception | None = None
    raw: Any = None
    """The framework's own object, which an adapter returns if this path is chosen."""

    def as_text(self) -> str:
        """All that the reply says, tool calls included."""
        return "\n".join([self.text, *(f"{call.name} {call.arguments}" for call in self.tool_calls)])
