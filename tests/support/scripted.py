"""Models that give scripted replies, for testing logic."""

import asyncio
import itertools
import threading
import time
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.llms import ChatMessage, ChatResponse, CompletionResponse, CustomLLM, LLMMetadata
from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection


class Script:
    """Hands out replies in turn, and records each call. Copies of a model share it.

    A reply is text, a `(tool, arguments)` pair, an exception, or `(seconds, reply)`. A function of the
    prompt can stand for the whole list.
    """

    def __init__(self, replies):
        self.calls, self.cancelled = [], 0
        self._replies = replies if callable(replies) else itertools.cycle(replies)
        self._lock = threading.Lock()

    def _next(self, call):
        with self._lock:
            self.calls.append(call)
            reply = self._replies(call["prompt"]) if callable(self._replies) else next(self._replies)
        return reply if isinstance(reply, tuple) and isinstance(reply[0], float) else (0.0, reply)

    def take(self, **call):
        seconds, reply = self._next(call)
        time.sleep(seconds)
        return _given(reply)

    async def atake(self, **call):
        seconds, reply = self._next(call)
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return _given(reply)


def _given(reply):
    if isinstance(reply, Exception):
        raise reply
    return reply


_ids = itertools.count()


def _message(reply):
    usage = {"input_tokens": 10, "output_tokens": 2, "total_tokens": 12}
    if isinstance(reply, AIMessage):
        return reply.model_copy(deep=True)
    calls = (
        [] if isinstance(reply, str) else [{"name": reply[0], "args": reply[1], "id": f"call{next(_ids)}"}]
    )
    metadata = {"model_name": "scripted"}
    return AIMessage(
        "" if calls else reply, tool_calls=calls, usage_metadata=usage, response_metadata=metadata
    )


class ScriptedChat(BaseChatModel):
    script: Any
    temperature: float | None = None
    seed: int | None = None
    max_tokens: int | None = None

    @property
    def _llm_type(self):
        return "scripted"

    @property
    def _identifying_params(self):
        return {"temperature": self.temperature, "seed": self.seed}

    def _call(self, messages, stop, kwargs):
        own = {"temperature": self.temperature, "seed": self.seed, "max_tokens": self.max_tokens}
        return {"prompt": messages[-1].text, "messages": messages, "stop": stop, **own, **kwargs}

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        reply = self.script.take(**self._call(messages, stop, kwargs))
        return ChatResult(generations=[ChatGeneration(message=_message(reply))])

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        reply = await self.script.atake(**self._call(messages, stop, kwargs))
        return ChatResult(generations=[ChatGeneration(message=_message(reply))])

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        message = _message(self.script.take(**self._call(messages, stop, kwargs)))
        yield ChatGenerationChunk(message=AIMessageChunk(message.content, tool_calls=message.tool_calls))

    def bind_tools(self, tools, **kwargs):
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **kwargs)


def chat(*replies, **fields):
    return ScriptedChat(script=Script(replies[0] if callable(replies[0]) else replies), **fields)


class ScriptedLLM(FunctionCallingLLM, CustomLLM):
    script: Any
    temperature: float = 0.1
    window: int = 4000

    @property
    def metadata(self):
        fixed = {"is_chat_model": True, "is_function_calling_model": True, "model_name": "scripted"}
        return LLMMetadata(context_window=self.window, num_output=16, **fixed)

    def _call(self, messages, kwargs):
        prompt = "\n".join(message.content or "" for message in messages)
        return {"prompt": prompt, "messages": messages, "temperature": self.temperature, **kwargs}

    def _response(self, reply):
        if isinstance(reply, str):
            message = ChatMessage(role="assistant", content=reply)
        else:
            block = ToolCallBlock(tool_call_id=f"call{next(_ids)}", tool_name=reply[0], tool_kwargs=reply[1])
            message = ChatMessage(role="assistant", blocks=[block])
        return ChatResponse(message=message, raw={"usage": {"prompt_tokens": 10, "completion_tokens": 2}})

    @llm_chat_callback()
    def chat(self, messages, **kwargs):
        return self._response(self.script.take(**self._call(messages, kwargs)))

    @llm_chat_callback()
    async def achat(self, messages, **kwargs):
        return self._response(await self.script.atake(**self._call(messages, kwargs)))

    @llm_completion_callback()
    def complete(self, prompt, formatted=False, **kwargs):
        response = self.chat([ChatMessage(content=prompt)], **kwargs)
        return CompletionResponse(text=response.message.content, raw=response.raw)

    def stream_complete(self, prompt, formatted=False, **kwargs):
        raise AssertionError("A wrapper never streams its paths.")

    def _prepare_chat_with_tools(
        self, tools, user_msg=None, chat_history=None, tool_required=False, **kwargs
    ):
        asked = (
            [ChatMessage(content=user_msg)] if isinstance(user_msg, str) else [user_msg] if user_msg else []
        )
        return {"messages": [*(chat_history or []), *asked], "tools": [tool.metadata.name for tool in tools]}

    def get_tool_calls_from_response(self, response, error_on_no_tool_call=True, **kwargs):
        blocks = [block for block in response.message.blocks if isinstance(block, ToolCallBlock)]
        return [
            ToolSelection(tool_id=b.tool_call_id, tool_name=b.tool_name, tool_kwargs=b.tool_kwargs)
            for b in blocks
        ]


def llm(*replies, **fields):
    return ScriptedLLM(script=Script(replies[0] if callable(replies[0]) else replies), **fields)


def containment(premise, claim):
    """An entailment model that believes a claim whose last word is in the premise."""
    return float(claim.split()[-1].strip(".").lower() in premise.lower()), 0.0


def no_model(premise, claim):
    raise AssertionError(f"An entailment model was asked about {premise!r} and {claim!r}.")


def by_length(texts):
    return [[len(text), 1.0] for text in texts]
