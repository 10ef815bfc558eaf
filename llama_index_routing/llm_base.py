"""What both LLMs share: one decided reply, delivered through each of LlamaIndex's interfaces."""

import abc
import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from typing import Any

from llama_index.core.async_utils import asyncio_run
from llama_index.core.llms import ChatMessage, ChatResponse, CompletionResponse
from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection
from pydantic import BaseModel, Field

from llama_index_routing.instrumentation import install
from llama_index_routing.prompts import Prompt, keeps_memory, without_abstention, without_verdicts
from llama_index_routing.responses import find_verdict, saying, text_of, with_verdict
from routing_core import AbstentionError, Verdict
from routing_core.collecting import report
from routing_core.conversation import require_text
from routing_core.gate import explain_doubt, guard_tools, warn_of_unknown_tools
from routing_core.options import SUMMARISING, AbstainOptions, PathOptions, ToolOptions
from routing_core.poll import Outcome
from routing_core.synthesis import current_chain, current_rewrite

Decision = tuple[Any, Outcome]


class VerdictLLM(FunctionCallingLLM, PathOptions, ToolOptions, AbstainOptions):
    approve: Callable[[Verdict], Any] | None = Field(default=None, exclude=True)
    """Asked about a doubted tool call, which runs if it returns True. It may be async."""

    def model_post_init(self, context: Any) -> None:
        install()

    # LlamaIndex's own pair deletes whatever cannot be pickled from the live object.
    __getstate__ = BaseModel.__getstate__
    __setstate__ = BaseModel.__setstate__

    @abc.abstractmethod
    def _decide(self, prompt: Prompt, call: dict[str, Any]) -> Decision:
        """The chosen response and how it was chosen. `prompt` is a string for a completion."""

    @abc.abstractmethod
    async def _adecide(self, prompt: Prompt, call: dict[str, Any]) -> Decision: ...

    @abc.abstractmethod
    def _tool_calls(self, response: ChatResponse, **kwargs: Any) -> list[ToolSelection]: ...

    async def averdict(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Verdict:
        """For an evaluation: OpenAI-style messages, and no callbacks."""
        return (await self._adecide([ChatMessage(**message) for message in messages], options))[1].verdict

    def _reply(self, prompt: str | Sequence[ChatMessage], arguments: dict[str, Any]) -> Any:
        step = _Step(self, prompt, arguments)
        step.judge(*self._decide(step.prompt, step.call))
        if self.approve and step.needs_approval:
            answer = self.approve(step.verdict)
            step.approved = (asyncio_run(answer) if inspect.iscoroutine(answer) else answer) is True
        return step.response()

    async def _areply(self, prompt: str | Sequence[ChatMessage], arguments: dict[str, Any]) -> Any:
        step = _Step(self, prompt, arguments)
        step.judge(*await self._adecide(step.prompt, step.call))
        if self.approve and step.needs_approval:
            answer = await asyncio.to_thread(self.approve, step.verdict)
            step.approved = (await answer if inspect.isawaitable(answer) else answer) is True
        return step.response()

    @llm_chat_callback()
    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        response: ChatResponse = self._reply(messages, kwargs)
        return response

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        response: ChatResponse = await self._areply(messages, kwargs)
        return response

    @llm_chat_callback()
    def stream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> Generator[ChatResponse, None, None]:
        return _streamed(self._reply(messages, kwargs))

    @llm_chat_callback()
    async def astream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> AsyncGenerator[ChatResponse, None]:
        return _astreamed(await self._areply(messages, kwargs))

    @llm_completion_callback()
    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        response: CompletionResponse = self._reply(prompt, {**kwargs, "formatted": formatted})
        return response

    @llm_completion_callback()
    async def acomplete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        response: CompletionResponse = await self._areply(prompt, {**kwargs, "formatted": formatted})
        return response

    @llm_completion_callback()
    def stream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> Generator[CompletionResponse, None, None]:
        return _streamed(self._reply(prompt, {**kwargs, "formatted": formatted}))

    @llm_completion_callback()
    async def astream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> AsyncGenerator[CompletionResponse, None]:
        return _astreamed(await self._areply(prompt, {**kwargs, "formatted": formatted}))

    def _prepare_chat_with_tools_compat(
        self, tools: Sequence[Any], *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        if "output_cls" not in kwargs:
            warn_of_unknown_tools(self, [tool.metadata.name for tool in tools])
        return super()._prepare_chat_with_tools_compat(tools, *args, **kwargs)

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True, **kwargs: Any
    ) -> list[ToolSelection]:
        calls = self._tool_calls(response, **kwargs)
        if not calls and error_on_no_tool_call:
            verdict = find_verdict(response)
            if verdict and verdict.abstained:
                raise AbstentionError(verdict)
            raise ValueError("Expected at least one tool call, but the reply has none.")
        return calls

    def structured_predict(
        self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any
    ) -> Any:
        return super().structured_predict(output_cls, prompt, _for(output_cls, llm_kwargs), **prompt_args)

    async def astructured_predict(
        self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any
    ) -> Any:
        return await super().astructured_predict(
            output_cls, prompt, _for(output_cls, llm_kwargs), **prompt_args
        )

    def stream_structured_predict(self, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        yield self.structured_predict(*args, **kwargs)

    async def astream_structured_predict(self, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        async def whole() -> AsyncGenerator[Any, None]:
            yield await self.astructured_predict(*args, **kwargs)

        return whole()


def _for(output_cls: type[BaseModel], llm_kwargs: dict[str, Any] | None) -> dict[str, Any]:
    return {**(llm_kwargs or {}), "output_cls": output_cls}


class _Step:
    """One call, on its way from a decision to a response."""

    def __init__(
        self, llm: VerdictLLM, prompt: str | Sequence[ChatMessage], arguments: dict[str, Any]
    ) -> None:
        self.prompt: Prompt = prompt if isinstance(prompt, str) else without_verdicts(prompt)
        require_text([prompt] if isinstance(prompt, str) else [m.content or _media(m) for m in prompt])
        # A user can write such a prompt too, so it never lowers the bar for a tool.
        lowered = SUMMARISING if keeps_memory(self.prompt) else {}
        self._handling, self.call = llm.for_call(AbstainOptions, {**arguments, **lowered})
        self._guard = llm.as_options(
            ToolOptions, **{n: v for n, v in arguments.items() if n in ToolOptions.model_fields}
        )
        self.call.pop("tool_confidence", None)
        self._structured = "output_cls" in arguments
        self._chain = current_chain()
        if self._chain and self._chain.passes_on_abstention:
            self.prompt = without_abstention(self.prompt, self._handling.abstain_message)
        self.approved = False

    def judge(self, chosen: Any, outcome: Outcome) -> None:
        self._chosen, self.verdict = chosen, outcome.verdict
        calls = outcome.verdict.tool_calls
        self._acts = bool(calls) and not self._structured
        if self._acts:
            self.verdict = guard_tools(self.verdict, self._guard, [call["name"] for call in calls])

    @property
    def needs_approval(self) -> bool:
        return self._acts and self.verdict.abstained and self.verdict.answer is not None

    def response(self) -> Any:
        if (rewrite := current_rewrite()) and not (self._acts or self._structured):
            return with_verdict(saying(rewrite.query(self.verdict), self._chosen), self.verdict)
        chain = self._chain
        verdict = chain.add(self.verdict) if chain else self.verdict
        standing = chain.standing if chain else None
        report(standing or verdict)
        if not verdict.abstained or self.approved:
            return with_verdict(self._chosen, verdict)
        if chain and (standing or chain.options) and not self._structured:
            return with_verdict(saying(standing.text if standing else "", self._chosen), verdict)
        if self._structured or self._handling.on_abstain == "raise":
            raise AbstentionError(verdict)
        return with_verdict(saying(explain_doubt(verdict, self._handling), self._chosen), verdict)


def _media(message: ChatMessage) -> list[Any]:
    return [block for block in message.blocks if block.block_type != "text"]


def _streamed(response: Any) -> Generator[Any, None, None]:
    """No token is known before the vote, so a stream is one chunk."""
    yield response.model_copy(update={"delta": text_of(response)})


async def _astreamed(response: Any) -> AsyncGenerator[Any, None]:
    yield next(_streamed(response))
