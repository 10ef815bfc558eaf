"""What both chat models share: one decided reply, delivered through each of LangChain's interfaces."""

import abc
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, convert_to_messages
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableConfig

from langchain_routing.errors import ModelAbstentionError
from langchain_routing.messages import abstention, find_verdict, to_chunk, with_verdict
from routing_core import Verdict
from routing_core.collecting import report
from routing_core.conversation import require_text
from routing_core.gate import guard_tools
from routing_core.options import SUMMARISING, AbstainOptions, GateOptions, PathOptions, ToolOptions

if TYPE_CHECKING:
    from langchain_core.language_models.chat_models import _ChatModelBinding

Decision = tuple[AIMessage, Verdict]


class VerdictChatModel(BaseChatModel, PathOptions, AbstainOptions):
    _unused: ClassVar[frozenset[str]] = frozenset({"streaming", "max_retries", "api_key"})

    _guard: ToolOptions | None = None

    @abc.abstractmethod
    def _decide(
        self, messages: list[BaseMessage], run: BaseRunManager | None, call: dict[str, Any]
    ) -> Decision:
        """The chosen reply, with summed usage, and its verdict."""

    @abc.abstractmethod
    async def _adecide(
        self, messages: list[BaseMessage], run: BaseRunManager | None, call: dict[str, Any]
    ) -> Decision: ...

    async def averdict(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Verdict:
        """For an evaluation: OpenAI-style messages, and no cache."""
        return (await self._adecide(convert_to_messages(map(dict, messages)), None, options))[1]

    def guarded(self, guard: ToolOptions) -> Self:
        """A copy that raises on a step below an agent's thresholds, before any of it is streamed."""
        copy = self.model_copy()
        copy._guard = guard
        return copy

    def bind(self, **kwargs: Any) -> "_ChatModelBinding":
        """Thresholds go on a copy, since `bind_tools` and `with_structured_output` drop what was bound."""
        given = GateOptions(**GateOptions.take_from(kwargs))
        changes = {name: getattr(given, name) for name in given.model_fields_set}
        return BaseChatModel.bind(self.model_copy(update=changes) if changes else self, **kwargs)

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """The cache key, so it holds every option."""
        return {"routing": self.describe(), "guard": self._guard and self._guard.describe()}

    def _prepare(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None,
        run: BaseRunManager | None,
        arguments: dict[str, Any],
    ) -> tuple[AbstainOptions, dict[str, Any]]:
        require_text([message.content for message in messages])
        if run and run.metadata.get("lc_source") == "summarization":
            arguments = {**arguments, **SUMMARISING}
        handling, call = self.for_call(AbstainOptions, arguments)
        call.pop("stream", None)
        if "tool_confidence" in call:
            raise ValueError("tool_confidence is an option of ConfidenceMiddleware, not of a model.")
        # A parser would turn the sentence into None, and an agent would ask again for ever.
        if self._guard or call.get("response_format") or forces_tool(call.get("tool_choice")):
            handling.on_abstain = "raise"
        return handling, {**call, "stop": stop} if stop else call

    def _deliver(self, decision: Decision, handling: AbstainOptions, run: BaseRunManager | None) -> AIMessage:
        message, verdict = decision
        if self._guard:
            verdict = guard_tools(verdict, self._guard, [call["name"] for call in message.tool_calls])
        shown = (
            abstention(message, verdict, handling.abstain_message)
            if verdict.abstained
            else with_verdict(message, verdict)
        )
        if verdict.abstained and handling.on_abstain == "raise":
            raise ModelAbstentionError(verdict, shown, with_verdict(message, verdict))
        # The token event and the final message must share an id, or LangGraph streams both.
        shown.id = f"lc_run--{run.run_id}-0" if run and (shown.id or "lc_").startswith("lc_") else shown.id
        return shown

    def _reply(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None,
        run: BaseRunManager | None,
        arguments: dict[str, Any],
    ) -> AIMessage:
        handling, call = self._prepare(messages, stop, run, arguments)
        return self._deliver(self._decide(messages, run, call), handling, run)

    async def _areply(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None,
        run: BaseRunManager | None,
        arguments: dict[str, Any],
    ) -> AIMessage:
        handling, call = self._prepare(messages, stop, run, arguments)
        return self._deliver(await self._adecide(messages, run, call), handling, run)

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        message = self._reply(messages, stop, run_manager, kwargs)
        if run_manager and run_manager.handlers:
            run_manager.on_llm_new_token(
                str(message.text), chunk=ChatGenerationChunk(message=to_chunk(message))
            )
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        message = await self._areply(messages, stop, run_manager, kwargs)
        if run_manager and run_manager.handlers:
            chunk = ChatGenerationChunk(message=to_chunk(message))
            await run_manager.on_llm_new_token(str(message.text), chunk=chunk)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _generate_with_cache(self, *args: Any, **kwargs: Any) -> ChatResult:
        return _reported(super()._generate_with_cache(*args, **kwargs))

    async def _agenerate_with_cache(self, *args: Any, **kwargs: Any) -> ChatResult:
        return _reported(await super()._agenerate_with_cache(*args, **kwargs))

    def _should_stream(self, **kwargs: Any) -> bool:
        # LangChain's streaming path skips the cache and hides the run, which tracers and progress events
        # need. No token is known before the vote, so `_generate` sends the one chunk instead.
        return False

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        yield to_chunk(self.invoke(input, config, **kwargs))

    async def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        yield to_chunk(await self.ainvoke(input, config, **kwargs))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        """Version 3 of the event stream comes this way."""
        yield ChatGenerationChunk(message=to_chunk(self._reply(messages, stop, run_manager, kwargs)))

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        yield ChatGenerationChunk(message=to_chunk(await self._areply(messages, stop, run_manager, kwargs)))


def forces_tool(choice: Any) -> bool:
    kind = choice.get("type") if isinstance(choice, dict) else choice
    return kind not in (None, False, "auto", "none")


def _reported(result: ChatResult) -> ChatResult:
    """Reported here so that a verdict from the cache is too."""
    if verdict := find_verdict(result.generations[0]):
        report(verdict)
    return result
