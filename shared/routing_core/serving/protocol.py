"""Between OpenAI's chat completions and the core's requests and verdicts."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from routing_core.conversation import Request, schema_of, tool_choice_of
from routing_core.errors import ModelLoadError
from routing_core.independence import too_narrow
from routing_core.options import (
    DEFAULT_ABSTAIN_MESSAGE,
    DEFAULT_MAX_NEW_TOKENS,
    REQUEST_OPTIONS,
    LocalOptions,
    ServeOptions,
)
from routing_core.poll import Outcome
from routing_core.sample import new_call_id
from routing_core.verdict import KEY

_NO_EFFECT = {"user", "metadata", "store", "service_tier", "parallel_tool_calls", "safety_identifier"}
_NO_EFFECT |= {"prompt_cache_key"}
# Clients send these at their defaults unasked. Any other value would be ignored without a word.
_UNSUPPORTED = {"frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs"}
_RENAMED = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
_MOST_LATENT_STEPS = 64
_MOST_STOP_CHARACTERS = 1024


class ChatRequest(BaseModel):
    """Any other field must be one of REQUEST_OPTIONS."""

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    prompt_format: Literal["chat", "text", "verbatim"] = "chat"
    """Whether the one message was a string, and whether that holds the model's control tokens."""
    exact_sampling: bool = False
    """Keep a temperature or top_p so low that paths repeat each other."""

    def request(self) -> Request:
        try:
            is_text = self.prompt_format != "chat" and len(self.messages) == 1
            return Request.of(
                self.messages[0]["content"] if is_text else self.messages,
                verbatim=is_text and self.prompt_format == "verbatim",
                tools=self.tools or (),
                tool_choice=tool_choice_of(self.tool_choice),
                schema=schema_of(self.response_format),
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"The messages, tools or response_format are malformed: {error}") from None

    def options(self, served: LocalOptions, limits: ServeOptions) -> LocalOptions:
        if self.model and self.model != served.model_name:
            raise ModelLoadError(f"This server has one model, {served.model_name!r}.")
        given = {
            _RENAMED.get(name, name): value
            for name, value in (self.model_extra or {}).items()
            if value is not None and name not in _NO_EFFECT and (value or name not in _UNSUPPORTED)
        }
        if unknown := sorted(given.keys() - REQUEST_OPTIONS):
            raise ValueError(f"A request cannot set {unknown[0]!r}.")
        if not self.exact_sampling and given.get("k", served.k) != 1:
            for name in too_narrow(given):
                del given[name]
        return within(served.as_options(LocalOptions, **given), limits)


def within(options: LocalOptions, limits: ServeOptions) -> LocalOptions:
    if options.tokens_per_path is None and limits.limit_tokens < DEFAULT_MAX_NEW_TOKENS:
        options = options.as_options(LocalOptions, max_new_tokens=limits.limit_tokens)
    for name, value, most in (
        ("k", options.k, limits.limit_k),
        ("max_tokens", options.tokens_per_path or 0, limits.limit_tokens),
        ("latent_steps", options.latent_steps, _MOST_LATENT_STEPS),
        ("The length of stop", sum(map(len, options.stop or ())), _MOST_STOP_CHARACTERS),
    ):
        if value > most:
            raise ValueError(f"{name} is {value}, and this server allows at most {most}.")
    return options


def completion(outcome: Outcome, request: Request) -> dict[str, Any]:
    verdict, chosen = outcome.verdict, outcome.chosen
    message: dict[str, Any] = {"role": "assistant", "content": chosen.text, "refusal": None}
    ended = "length" if chosen.finish_reason in ("length", "loop") else "stop"
    if verdict.abstained:
        # A client would try to parse the sentence as the JSON that it asked for.
        text = DEFAULT_ABSTAIN_MESSAGE if request.schema is None else None
        message, ended = {**message, "content": text, "refusal": DEFAULT_ABSTAIN_MESSAGE}, "stop"
    elif chosen.tool_calls:
        functions = [
            {"name": call.name, "arguments": json.dumps(call.arguments)} for call in chosen.tool_calls
        ]
        calls = [{"id": new_call_id(), "type": "function", "function": f} for f in functions]
        message, ended = {**message, "content": chosen.text or None, "tool_calls": calls}, "tool_calls"
    usage = verdict.usage
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": verdict.settings["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": ended}],
        "usage": {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.total_tokens,
        },
        KEY: verdict.to_dict(),
    }


def events(whole: dict[str, Any], *, with_usage: bool) -> Iterator[str]:
    """No token is known before the vote, so the reply is one chunk. The one after it has the verdict."""
    [choice] = whole["choices"]
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}], KEY: whole[KEY]},
        *([{"choices": [], "usage": whole["usage"]}] if with_usage else []),
    ]
    shared = {name: whole[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    yield from (f"data: {json.dumps(shared | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
