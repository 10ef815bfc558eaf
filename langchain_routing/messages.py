"""Between LangChain's messages and the core's samples and verdicts."""

import functools
import json
import statistics
import zlib
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGeneration, Generation, LLMResult

from routing_core import Verdict
from routing_core.sample import Sample, ToolCall, finish_reason
from routing_core.verdict import KEY

_MEDIA = ("image", "image_url", "audio", "video", "file")


def get_verdict(result: Any) -> Verdict:
    """The verdict of a message, a generation, an agent's state, or a chain's dict that holds one."""
    verdict = find_verdict(result)
    if verdict is None:
        raise ValueError(
            f"This {type(result).__name__} carries no verdict. ChatRouting and ChatNoisyCoconut put one on "
            "their message, which an output parser drops; with_routing takes include_verdict=True."
        )
    return verdict


def find_verdict(result: Any) -> Verdict | None:
    if isinstance(result, Verdict):
        return result
    if isinstance(result, BaseMessage):
        return Verdict.find(result.response_metadata)
    if isinstance(result, ChatGeneration):
        return find_verdict(result.message)
    if isinstance(result, Generation):
        return Verdict.find(result.generation_info)
    if isinstance(result, LLMResult):
        return find_verdict(result.generations[0][0]) if len(result.generations) == 1 else None
    if isinstance(result, Mapping):
        found = (
            find_verdict(value) for value in reversed(list(result.values())) if isinstance(value, AIMessage)
        )
        return Verdict.find(result) or find_verdict(result.get("messages")) or next(filter(None, found), None)
    if isinstance(result, list | tuple):
        return find_verdict(next((item for item in reversed(result) if isinstance(item, AIMessage)), None))
    return None


def to_sample(message: AIMessage) -> Sample:
    metadata = message.response_metadata
    ended = finish_reason(metadata)
    inner = find_verdict(message)
    blocks = [block for block in message.content if isinstance(block, dict)]
    refused = message.additional_kwargs.get("refusal") or any(b.get("type") == "refusal" for b in blocks)
    if refused or (inner and inner.abstained):
        ended = "refusal"
    elif message.invalid_tool_calls and ended == "stop":
        ended = "error"
    tokens = logprobs.get("content") if isinstance(logprobs := metadata.get("logprobs"), dict) else None
    return Sample(
        text="\n".join([message.text, *(_fingerprint(b) for b in blocks if b.get("type") in _MEDIA)]),
        tool_calls=tuple(ToolCall(call["name"], call["args"]) for call in message.tool_calls),
        finish_reason=ended,
        input_tokens=message.usage_metadata["input_tokens"] if message.usage_metadata else 0,
        output_tokens=message.usage_metadata["output_tokens"] if message.usage_metadata else 0,
        logprob=statistics.fmean(token["logprob"] for token in tokens) if tokens else None,
        raw=message,
    )


def _fingerprint(block: dict[str, Any]) -> str:
    """So that two pictures with one caption do not agree."""
    content = repr({name: value for name, value in block.items() if name not in ("id", "index")})
    return f"[{block['type']} {zlib.crc32(content.encode())}]"


def summed_usage(samples: list[Sample]) -> UsageMetadata | None:
    usages = [usage for sample in samples if (usage := getattr(sample.raw, "usage_metadata", None))]
    return functools.reduce(add_usage, usages) if usages else None


def with_verdict(message: AIMessage, verdict: Verdict, **changes: Any) -> AIMessage:
    # A provider's own counts are for one path only.
    kept = {k: v for k, v in message.response_metadata.items() if k not in ("token_usage", "usage")}
    return message.model_copy(update={"response_metadata": {**kept, KEY: verdict.to_dict()}, **changes})


def abstention(withheld: AIMessage, verdict: Verdict, text: str) -> AIMessage:
    """A new message, since blocks, arguments and log-probabilities would each give the reply away."""
    name = withheld.response_metadata.get("model_name") or verdict.settings.get("model")
    metadata = {"model_name": name, "finish_reason": "stop", KEY: verdict.to_dict()}
    return AIMessage(
        text, response_metadata=metadata, usage_metadata=withheld.usage_metadata, name=withheld.name
    )


def to_chunk(message: AIMessage) -> AIMessageChunk:
    calls: list[Any] = [{**call, "args": json.dumps(call["args"])} for call in message.tool_calls]
    chunks = [
        tool_call_chunk(name=call["name"], args=call["args"], id=call["id"], index=index)
        for index, call in enumerate([*calls, *message.invalid_tool_calls])
    ]
    return AIMessageChunk(
        content=message.content,
        additional_kwargs=message.additional_kwargs,
        response_metadata=message.response_metadata,
        usage_metadata=message.usage_metadata,
        id=message.id,
        name=message.name,
        tool_call_chunks=chunks,
        chunk_position="last",
    )
