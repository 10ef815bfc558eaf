"""Between LlamaIndex's responses and the core's samples and verdicts."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from llama_index.core.callbacks.token_counting import get_tokens_from_response
from llama_index.core.llms import ChatMessage, ChatResponse, CompletionResponse
from pydantic import BaseModel

from llama_index_routing.instrumentation import COLLECTED
from routing_core import Verdict
from routing_core.sample import Sample, ToolCall, finish_reason
from routing_core.verdict import KEY

Reply = TypeVar("Reply", ChatResponse, CompletionResponse)


def get_verdict(response: Any) -> Verdict:
    """The verdict of a chat, completion, query, chat-engine or agent response, or of a message."""
    verdict = find_verdict(response)
    if verdict is None:
        raise ValueError(
            f"This {type(response).__name__} carries no verdict. It must come from RoutingLLM or "
            "NoisyCoconutLLM, and a stream must have been read."
        )
    return verdict


def find_verdict(response: Any) -> Verdict | None:
    # An agent keeps the message and the raw reply, and drops the response.
    whole = [getattr(response, name, None) for name in ("additional_kwargs", "metadata", "raw")]
    brief = getattr(getattr(response, "response", None), "additional_kwargs", None)
    return Verdict.find(*whole, brief) or next(reversed(getattr(response, COLLECTED, ())), None)


def text_of(response: ChatResponse | CompletionResponse) -> str:
    return response.message.content or "" if isinstance(response, ChatResponse) else response.text


def to_sample(response: ChatResponse | CompletionResponse, calls: Sequence[ToolCall] = ()) -> Sample:
    raw = _as_dict(response.raw)
    choice = _as_dict(next(iter(raw.get("choices") or raw.get("candidates") or ()), None))
    ended = finish_reason({**response.additional_kwargs, **raw, **choice})
    inner = find_verdict(response)
    if _as_dict(choice.get("message")).get("refusal") or (inner and inner.abstained):
        ended = "refusal"
    tokens_in, tokens_out = get_tokens_from_response(response.model_copy(update={"raw": raw}))
    logprobs = [options[0].logprob for options in response.logprobs or () if options]
    return Sample(
        text=text_of(response),
        tool_calls=tuple(calls),
        finish_reason=ended,
        input_tokens=tokens_in or 0,
        output_tokens=tokens_out or 0,
        logprob=statistics.fmean(logprobs) if logprobs else None,
        raw=response,
    )


def _as_dict(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping | BaseModel) else {}


def saying(text: str, like: Reply) -> Reply:
    """A new response, since blocks, raw output and log-probabilities would each give a reply away."""
    if isinstance(like, ChatResponse):
        return ChatResponse(message=ChatMessage(role="assistant", content=text))
    return CompletionResponse(text=text)


def with_verdict(response: Reply, verdict: Verdict) -> Reply:
    """With the usage of all paths in place of its own."""
    stored, usage = {KEY: verdict.to_dict()}, verdict.usage
    counts = {"prompt_tokens": usage.input_tokens, "completion_tokens": usage.output_tokens}
    counts = {**counts, "total_tokens": usage.total_tokens} if usage.total_tokens else {}
    update: dict[str, Any] = {"additional_kwargs": {**response.additional_kwargs, **counts, **stored}}
    update["raw"] = _raw_with(response.raw, counts, stored)
    if isinstance(response, ChatResponse):
        # A memory counts a message's extra fields as tokens, and can put them in a later prompt.
        extra = {**response.message.additional_kwargs, KEY: verdict.in_brief()}
        update["message"] = response.message.model_copy(update={"additional_kwargs": extra})
    return response.model_copy(update=update)


def _raw_with(raw: Any, counts: dict[str, int], stored: dict[str, Any]) -> Any:
    """A provider's own type is kept where it can hold them."""
    own = _as_dict(raw).get("usage")
    if isinstance(raw, BaseModel) and isinstance(own, BaseModel) and hasattr(own, "prompt_tokens"):
        return raw.model_copy(update={"usage": own.model_copy(update=counts), **stored})
    if counts or isinstance(raw, Mapping | None):
        return {**_as_dict(raw), **({"usage": counts} if counts else {}), **stored}
    return raw
