"""A step that lets an answer through, or withholds it."""

import asyncio
from collections.abc import Mapping
from typing import Any

from langchain_core.callbacks import (
    AsyncCallbackManagerForChainRun,
    CallbackManagerForChainRun,
)
from langchain_core.documents import Document
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.base import RunnableLike, coerce_to_runnable
from langchain_core.runnables.history import RunnableWithMessageHistory

from langchain_routing.isolation import isolated
from langchain_routing.outputs import delivered
from langchain_routing.parts import parts_of
from langchain_routing.sources import question_in
from langchain_routing.watching import Watcher
from routing_core import AbstentionError, Verdict
from routing_core.collecting import reporting_to
from routing_core.gate import apply_thresholds
from routing_core.options import GateOptions

_SOURCE_KEYS = ("context", "documents", "docs", "sources", "source_documents")


class ConfidenceGate(Runnable[Any, Any]):
    """Withholds an answer without a strict majority, or below `min_confidence`, or unsupported by documents.

    After a model (`model | ConfidenceGate()`) it judges the message. Around one (`ConfidenceGate(model)`) it
    also keeps a withheld answer out of token streams, and can hand the original input to `fallback`.
    """

    def __init__(
        self,
        runnable: RunnableLike[Any, Any] | None = None,
        *,
        fallback: RunnableLike[Any, Any] | None = None,
        check_support: bool = True,
        **options: Any,
    ) -> None:
        if fallback is not None and runnable is None:
            raise ValueError(
                "A fallback needs the original input: use ConfidenceGate(model, fallback=other)."
            )
        self.runnable: Runnable[Any, Any] | None = None if runnable is None else coerce_to_runnable(runnable)
        if any(_remembers(part) for part in parts_of(self.runnable) if isinstance(part, Runnable)):
            raise ValueError(
                "This chain would store an answer in its history before the gate withheld it. Put the gate "
                "inside the history wrapper, or give an agent ConfidenceMiddleware."
            )
        self.fallback: Runnable[Any, Any] | None = None if fallback is None else coerce_to_runnable(fallback)
        self.check_support, self.options = check_support, GateOptions(**options)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        def call(value: Any, run_manager: CallbackManagerForChainRun, config: RunnableConfig) -> Any:
            seen = Watcher()
            with (
                reporting_to(seen.on_verdict),
                isolated(run_manager, config, count_usage=True, handlers=[seen]) as inner,
            ):
                try:
                    output = self.runnable.invoke(value, inner, **kwargs) if self.runnable else value
                except AbstentionError as error:
                    output = self._caught(error)
            verdict = self._judge(value, output, seen)
            if verdict.abstained and self.fallback:
                return self.fallback.invoke(value, config, **kwargs)
            return delivered(output, verdict, self.options)

        return self._call_with_config(call, input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        async def call(
            value: Any, run_manager: AsyncCallbackManagerForChainRun, config: RunnableConfig
        ) -> Any:
            seen = Watcher()
            with (
                reporting_to(seen.on_verdict),
                isolated(run_manager, config, count_usage=True, handlers=[seen]) as inner,
            ):
                try:
                    output = await self.runnable.ainvoke(value, inner, **kwargs) if self.runnable else value
                except AbstentionError as error:
                    output = self._caught(error)
            verdict = await asyncio.to_thread(self._judge, value, output, seen)
            if verdict.abstained and self.fallback:
                return await self.fallback.ainvoke(value, config, **kwargs)
            return delivered(output, verdict, self.options)

        return await self._acall_with_config(call, input, config)

    def _caught(self, error: AbstentionError) -> Verdict:
        if self.fallback is None:
            raise error
        return error.verdict

    def _judge(self, value: Any, output: Any, seen: Watcher) -> Verdict:
        verdict = seen.verdict_of(output)
        found = (_sources(output), _sources(value), seen.passages) if self.check_support else ()
        sources = next((passages for passages in found if passages is not None), None)
        return apply_thresholds(
            verdict, self.options, majority=True, sources=sources, question=question_in(value)
        )


def _remembers(part: Any) -> bool:
    return isinstance(part, RunnableWithMessageHistory) or bool(vars(part).get("checkpointer"))


def _sources(value: Any) -> list[str] | None:
    if not isinstance(value, Mapping):
        return None
    for name, item in value.items():
        items = item if isinstance(item, list | tuple) else [item]
        is_documents = bool(items) and all(isinstance(each, Document) for each in items)
        if is_documents or (name in _SOURCE_KEYS and all(isinstance(each, str) for each in items)):
            return [each.page_content if isinstance(each, Document) else each for each in items]
    return None
