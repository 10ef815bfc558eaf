"""What a local model is asked, checked before any model loads."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from routing_core.errors import PromptError

Message = dict[str, Any]
"""A chat message in OpenAI's shape, with text content."""

_ANY_TOOL = ("any", "required")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Request:
    messages: Sequence[Message]
    text: str | None = None
    """The prompt, if it came as a string. A model with no chat template continues it."""
    verbatim: bool = False
    """`text` already holds the model's control tokens, so no template is applied."""
    tools: Sequence[dict[str, Any]] = ()
    tool_choice: str | None = None
    schema: dict[str, Any] | None = None

    @classmethod
    def of(cls, prompt: str | Sequence[Mapping[str, Any]], **fields: Any) -> "Request":
        if not isinstance(prompt, Sequence):
            raise PromptError(f"A prompt is a string or a list of messages, not {type(prompt).__name__}.")
        text = prompt if isinstance(prompt, str) else None
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = [_checked(message, index) for index, message in enumerate(given)]
        require_text([message["content"] for message in messages])
        return cls(messages, text, **fields)

    def __post_init__(self) -> None:
        names = [tool.get("function", tool).get("name") for tool in self.tools]
        if not all(names):
            raise PromptError("A local model's tools must be functions, each with a name.")
        if self.tool_choice not in (None, "auto", "none", *names, *(_ANY_TOOL if names else ())):
            raise PromptError(f"tool_choice={self.tool_choice!r} is not among the tools: {names}.")

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        """In OpenAI's shape, which chat templates expect."""
        wrapped = [{"type": "function", "function": tool.get("function", tool)} for tool in self.tools]
        return [] if self.tool_choice == "none" else wrapped

    @property
    def forced_tools(self) -> list[dict[str, Any]]:
        """The functions of which the reply must call one."""
        functions = [tool["function"] for tool in self.offered_tools]
        return [function for function in functions if self.tool_choice in (*_ANY_TOOL, function["name"])]

    @property
    def question(self) -> str | None:
        return last_question([(message["role"], message["content"]) for message in self.messages])


def tool_choice_of(choice: Any) -> str | None:
    """From any of the shapes that OpenAI and the frameworks allow."""
    if isinstance(choice, dict):
        return str(choice.get("function", choice).get("name") or choice.get("type"))
    return "any" if choice is True else choice or None


def schema_of(response_format: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """From OpenAI's `response_format`, or a bare JSON Schema."""
    if not response_format or response_format.get("type") == "text":
        return None
    if response_format.get("type") == "json_object":
        return {"type": "object"}
    return dict(response_format.get("json_schema", {}).get("schema", response_format))


def require_text(contents: Sequence[Any]) -> None:
    if not any(content.strip() if isinstance(content, str) else content for content in contents):
        raise PromptError("The prompt is empty.")


def last_question(turns: Sequence[tuple[str, str]]) -> str | None:
    """What the replies answer: the newest of the user's turns."""
    return next((text for role, text in reversed(turns) if role in ("user", "human")), None)


def _checked(message: Any, index: int) -> Message:
    if not isinstance(message, Mapping):
        raise PromptError(f"Message {index} must be a dict with 'role' and 'content'.")
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in _ROLES:
        raise PromptError(f"Message {index} has role {role!r}; the roles are {', '.join(_ROLES)}.")
    content = message.get("content") or ""
    if not isinstance(content, str):
        parts = content if isinstance(content, list) else [content]
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise PromptError(
                f"Message {index} holds something other than text, which is all this model reads."
            )
        content = "\n".join(map(str, texts))
    if half := _SURROGATE.search(content):
        raise PromptError(f"Message {index} has a lone surrogate, half of a character, at {half.start()}.")
    calls = (
        {"tool_calls": [_with_parsed_arguments(c) for c in made]}
        if (made := message.get("tool_calls"))
        else {}
    )
    return {**message, "role": role, "content": content, **calls}


def _with_parsed_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI sends arguments as JSON text, which chat templates would quote a second time."""
    function = {**call.get("function", call)}
    with contextlib.suppress(TypeError, ValueError):
        function["arguments"] = json.loads(function.get("arguments") or "{}")
    return {**call, "type": "function", "function": function}
