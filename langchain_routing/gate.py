"""A step that lets an answer through, or withholds it."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.callbacks import (
    AsyncCallbackManagerForChainRun,
    BaseCallbackHandler,
    CallbackManagerForChainRun,
)
from langchain_core.documents import Document
from langchain_core.outputs import LLMResult
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.base import RunnableLike, coerce_to_runnable
from langchain_core.runnables.history import RunnableWithMessageHistory

from langchain_routing.isolation import isolated
from langchain_routing.messages import find_verdict, get_verdict
from langchain_routing.outputs import delivered
from langchain_routing.parts import parts_of
from langchain_routing.sources import answer_key, question_in, sample_of
from routing_core import AbstentionError, Verdict
from routing_core.collecting import behind, collecting, weakest
from routing_core.gate import apply_thresholds
from routing_core.options import GateOptions

_SOURCE_KEYS = ("context", "documents", "docs", "sources", "source_documents")


class _Watcher(BaseCallbackHandler):
    """Most chains drop their documents, and a parser drops the verdict, so the gate watches them run."""

    run_inline = True

    def __init__(self) -> None:
        self.verdicts: list[Verdict] = []
        self.passages: list[str] | None = None
        self._before_plain_call: int | None = None

    @property
    def ends_unchecked(self) -> bool:
        return self._before_plain_call == len(self.verdicts)

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        if find_verdict(response) is None:
            self._before_plain_call = len(self.verdicts)

    def on_retriever_end(self, documents: Sequence[Document], **kwargs: Any) -> None:
        self.passages = list(
            dict.fromkeys([*(self.passages or ()), *(each.page_content for each in documents)])
        )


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
            seen = _Watcher()
            with (
                collecting(seen.verdicts),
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
            seen = _Watcher()
            with (
                collecting(seen.verdicts),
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

    def _judge(self, value: Any, output: Any, seen: _Watcher) -> Verdict:
        verdict = _verdict_of(output, value, seen) if seen.verdicts else get_verdict(output)
        found = (_sources(output), _sources(value), seen.passages) if self.check_support else ()
        sources = next((passages for passages in found if passages is not None), None)
        return apply_thresholds(
            verdict, self.options, majority=True, sources=sources, question=question_in(value)
        )


def _verdict_of(output: Any, given: Any, seen: _Watcher) -> Verdict:
    """A chain can make several calls, in turn or side by side. The output is as sure as its weakest part."""
    if isinstance(output, Verdict) or Verdict.find(output):
        return get_verdict(output)
    replies = [output]
    if key := answer_key(output):
        replies = [output[key]]
    elif isinstance(output, Mapping) and "messages" not in output:
        passed_through = given.values() if isinstance(given, Mapping) else [given]
        replies = [item for item in output.values() if not any(item is other for other in passed_through)]
    found: list[Verdict] = []
    for reply in replies:
        found += [own] if (own := find_verdict(reply)) else behind(sample_of(reply).text, seen.verdicts)
    if found:
        return weakest(found)
    if seen.ends_unchecked:
        raise ValueError(
            "The chain's last model call gave no verdict. Use ChatRouting or ChatNoisyCoconut for it."
        )
    return weakest(seen.verdicts) if isinstance(output, Mapping) else seen.verdicts[-1]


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
