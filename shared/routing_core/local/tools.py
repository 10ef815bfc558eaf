"""Tool calls as local models write them."""

import dataclasses
import json
import re
from typing import Any

from routing_core.answers.cues import without_reasoning
from routing_core.conversation import Request
from routing_core.sample import Sample, ToolCall

# Hermes (Qwen, Granite), older Granite, Llama, Mistral, and gpt-oss.
_OPENER = re.compile(
    r"<tool_call>|<\|tool_call\|>|<\|python_tag\|>|\[TOOL_CALLS\](?:([\w.-]+)\[ARGS\])?"
    r"|(?:<\|channel\|>commentary )?to=functions\.([\w.-]+)[^{]{0,60}<\|message\|>"
)


def required_schema(request: Request) -> dict[str, Any] | None:
    """The JSON Schema that the whole reply must meet, if any."""
    if not request.forced_tools:
        return request.schema
    calls: list[dict[str, Any]] = []
    for tool in request.forced_tools:
        # With an id of its own, a schema's references still resolve once it is nested.
        parameters = {"type": "object", "properties": {}, **(tool.get("parameters") or {})}
        arguments = {**parameters, "$id": f"urn:tool:{len(calls)}"}
        properties = {"name": {"const": tool["name"]}, "arguments": arguments}
        calls.append({"type": "object", "properties": properties, "required": ["name", "arguments"]})
    return {"anyOf": calls}


def with_tool_calls(sample: Sample, request: Request) -> Sample:
    """The sample with its calls read out of its text. One that is malformed spoils the path."""
    if not request.offered_tools or sample.finish_reason != "stop":
        return sample
    reply = without_reasoning(sample.text)
    if "to=functions." in sample.text:
        reply = sample.text[sample.text.rindex("to=functions.") :]
    if request.forced_tools or re.match(r'\{\s*"name"\s*:[^{]*"(?:parameters|arguments)"', reply):
        text, parts = "", [None, None, sample.text.strip() if request.forced_tools else reply]
    else:
        text, *parts = _OPENER.split(reply)
    if not parts:
        return sample
    try:
        calls = [
            call
            for name, other_name, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
            for call in _parse(name or other_name, body or "")
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        return dataclasses.replace(sample, finish_reason="error")
    return dataclasses.replace(sample, text=text.strip(), tool_calls=tuple(calls))


def _parse(name: str | None, body: str) -> list[ToolCall]:
    value, _ = json.JSONDecoder().raw_decode(body.strip())
    items = [{"name": name, "arguments": value}] if name else value if isinstance(value, list) else [value]
    calls = []
    for item in items:
        arguments = item.get("arguments", item.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        calls.append(ToolCall(item["name"].strip(), {**arguments}))
    return calls
