"""A local model as a LlamaIndex LLM."""

from collections.abc import Sequence
from typing import Any

from llama_index.core.base.llms.types import TextBlock, ThinkingBlock, ToolCallBlock
from llama_index.core.constants import DEFAULT_CONTEXT_WINDOW
from llama_index.core.llms import ChatMessage, ChatResponse, CompletionResponse, LLMMetadata
from llama_index.core.llms.llm import ToolSelection

from llama_index_routing.llm_base import Decision, VerdictLLM
from llama_index_routing.prompts import Prompt
from routing_core import noisy_coconut
from routing_core.conversation import Request
from routing_core.independence import sampling_options
from routing_core.options import DEFAULT_MAX_NEW_TOKENS, LocalOptions
from routing_core.poll import Outcome
from routing_core.sample import new_call_id


class NoisyCoconutLLM(LocalOptions, VerdictLLM):
    """NoisyCoconut on a local model. It abstains without a strict majority."""

    @classmethod
    def class_name(cls) -> str:
        return "NoisyCoconutLLM"

    @property
    def metadata(self) -> LLMMetadata:
        return LLMMetadata(
            context_window=noisy_coconut.context_window(self) or DEFAULT_CONTEXT_WINDOW,
            num_output=self.tokens_per_path or DEFAULT_MAX_NEW_TOKENS,
            is_chat_model=True,
            is_function_calling_model=noisy_coconut.calls_tools(self),
            model_name=self.model_name,
        )

    def to_payload(self) -> dict[str, Any]:
        # The default reads `metadata`, whose first use imports torch, on the event loop.
        return {"class_name": self.class_name(), "model_name": self.model_name}

    def _arguments(self, prompt: Prompt, call: dict[str, Any]) -> tuple[LocalOptions, Request]:
        call = dict(call)
        tools, output_cls = call.pop("tools", ()), call.pop("output_cls", None)
        request = Request.of(
            prompt if isinstance(prompt, str) else [_message(message) for message in prompt],
            verbatim=call.pop("formatted", False),
            tools=tools,
            tool_choice=call.pop("tool_choice", None),
            schema=output_cls.model_json_schema() if output_cls and not tools else None,
        )
        return sampling_options(self, call), request

    def _decide(self, prompt: Prompt, call: dict[str, Any]) -> Decision:
        return _chosen(noisy_coconut.run(*self._arguments(prompt, call)), prompt)

    async def _adecide(self, prompt: Prompt, call: dict[str, Any]) -> Decision:
        return _chosen(await noisy_coconut.arun(*self._arguments(prompt, call)), prompt)

    def _tool_calls(self, response: ChatResponse, **kwargs: Any) -> list[ToolSelection]:
        return [
            ToolSelection(
                tool_id=block.tool_call_id or "", tool_name=block.tool_name, tool_kwargs=block.tool_kwargs
            )
            for block in response.message.blocks
            if isinstance(block, ToolCallBlock)
        ]

    def _prepare_chat_with_tools(
        self,
        tools: Sequence[Any],
        user_msg: str | ChatMessage | None = None,
        chat_history: list[ChatMessage] | None = None,
        verbose: bool = False,
        allow_parallel_tool_calls: bool = False,
        tool_required: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        asked = ChatMessage(role="user", content=user_msg) if isinstance(user_msg, str) else user_msg
        return {
            "messages": [*(chat_history or []), *([asked] if asked else [])],
            "tools": [tool.metadata.to_openai_tool(skip_length_check=True) for tool in tools],
            "tool_choice": "any" if tool_required and tools else None,
            **kwargs,
        }

    def _validate_chat_with_tools_response(
        self,
        response: ChatResponse,
        tools: Sequence[Any],
        allow_parallel_tool_calls: bool = False,
        **kwargs: Any,
    ) -> ChatResponse:
        calls = [block for block in response.message.blocks if isinstance(block, ToolCallBlock)]
        if not allow_parallel_tool_calls:
            response.message.blocks = [block for block in response.message.blocks if block not in calls[1:]]
        return response


def _message(message: ChatMessage) -> dict[str, Any]:
    kept = [block for block in message.blocks if not isinstance(block, ThinkingBlock | ToolCallBlock)]
    calls = [
        {"id": block.tool_call_id, "function": {"name": block.tool_name, "arguments": block.tool_kwargs}}
        for block in message.blocks
        if isinstance(block, ToolCallBlock)
    ]
    roles = {"model": "assistant", "chatbot": "assistant", "function": "tool"}
    result = {
        "role": roles.get(message.role.value, message.role.value),
        "content": [block.text if isinstance(block, TextBlock) else block for block in kept],
        "tool_calls": calls,
        "tool_call_id": message.additional_kwargs.get("tool_call_id"),
    }
    return {name: value for name, value in result.items() if value}


def _chosen(outcome: Outcome, prompt: Prompt) -> Decision:
    sample = outcome.chosen
    raw = {"finish_reason": sample.finish_reason}
    if isinstance(prompt, str):
        return CompletionResponse(text=sample.text, raw=raw), outcome
    blocks: list[Any] = [TextBlock(text=sample.text)] if sample.text else []
    blocks += [
        ToolCallBlock(tool_call_id=new_call_id(), tool_name=call.name, tool_kwargs=call.arguments)
        for call in sample.tool_calls
    ]
    return ChatResponse(message=ChatMessage(role="assistant", blocks=blocks), raw=raw), outcome
