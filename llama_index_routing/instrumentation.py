"""Following LlamaIndex's spans and events, the only way into engines that keep nothing but a reply's text."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from typing import Any

from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.chat_engine import CondensePlusContextChatEngine, CondenseQuestionChatEngine
from llama_index.core.chat_engine.types import BaseChatEngine, StreamingAgentChatResponse
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.instrumentation.span_handlers import BaseSpanHandler
from llama_index.core.llms import callbacks
from llama_index.core.response_synthesizers import BaseSynthesizer, Refine
from llama_index_instrumentation import get_dispatcher

from routing_core import Verdict
from routing_core.collecting import collecting, report, setting
from routing_core.synthesis import Query, current_query, current_rewrite, rewriting, synthesizing, within

COLLECTED = "_routing_verdicts"
"""The attribute of an engine's response that lists the verdicts behind it."""

Resume = Callable[[], contextlib.AbstractContextManager[None]]

_silenced: ContextVar[bool] = ContextVar("routing_silenced", default=False)
_open: dict[str, tuple[contextlib.ExitStack, list[Verdict] | None]] = {}


@functools.cache
def install() -> None:
    """Done when the first of our LLMs is made, so that importing this package changes nothing."""
    get_dispatcher().add_span_handler(_EngineSpans())
    callbacks.dispatcher.add_event_handler(_Relay())
    callbacks.dispatcher.propagate = False


def silenced() -> contextlib.AbstractContextManager[None]:
    """The events of LLM calls in this block go nowhere, since the wrapper reports one call for them all."""
    return setting(_silenced, True)


class _Relay(BaseEventHandler):
    def handle(self, event: Any, **kwargs: Any) -> None:
        if not _silenced.get():
            callbacks.dispatcher.parent.event(event, **kwargs)


class _EngineSpans(BaseSpanHandler[Any]):
    def new_span(self, id_: str, bound_args: Any, instance: Any = None, *args: Any, **kwargs: Any) -> None:
        stack = contextlib.ExitStack()
        if isinstance(instance, CondensePlusContextChatEngine | CondenseQuestionChatEngine):
            if isinstance(message := bound_args.arguments.get("message"), str):
                stack.enter_context(rewriting(message))
        elif isinstance(instance, BaseRetriever | BaseQueryEngine | BaseSynthesizer) and (
            rewrite := current_rewrite()
        ):
            rewrite.searched = True
        if isinstance(instance, BaseChatEngine | BaseQueryEngine):
            if not ((query := current_query()) and query.options):
                stack.enter_context(within(Query(None)))
            _open[id_] = stack, stack.enter_context(collecting())
        elif isinstance(instance, BaseSynthesizer) and "get_response" in id_:
            stack.enter_context(synthesizing(refining=isinstance(instance, Refine)))
            _open[id_] = stack, None

    def prepare_to_exit_span(
        self, id_: str, bound_args: Any, instance: Any = None, result: Any = None, **kwargs: Any
    ) -> None:
        if id_ not in _open:
            return
        stack, verdicts = _open.pop(id_)
        query = current_query()
        stack.close()
        if verdicts is None or query is None:
            return
        for verdict in verdicts[-1:]:
            report(verdict)
        if hasattr(result, "source_nodes") and not hasattr(result, COLLECTED):
            setattr(result, COLLECTED, verdicts)
            _follow_stream(result, functools.partial(_resuming, query, verdicts))

    def prepare_to_drop_span(self, id_: str, bound_args: Any, *args: Any, **kwargs: Any) -> None:
        self.prepare_to_exit_span(id_, bound_args)


@contextlib.contextmanager
def _resuming(query: Query, verdicts: list[Verdict]) -> Iterator[None]:
    """An engine's span again, for a moment. The reader may be another engine."""
    with within(query), collecting() as new:
        yield
    verdicts += new
    for verdict in new[-1:]:
        report(verdict)


def _follow_stream(response: Any, resume: Resume) -> None:
    """A streaming engine calls its LLM only when the stream is read, which is after its span has ended."""
    is_chat = isinstance(response, StreamingAgentChatResponse)
    if is_chat and response.is_writing_to_memory:
        return  # Its own thread or task reads the stream, in a copy of the span's context.
    for name in ("chat_stream", "achat_stream") if is_chat else ("response_gen",):
        stream = vars(response).get(name)
        if isinstance(stream, Iterator):
            setattr(response, name, _collected(stream, resume))
        elif isinstance(stream, AsyncIterator):
            setattr(response, name, _acollected(stream, resume))


def _collected(stream: Iterator[Any], resume: Resume) -> Iterator[Any]:
    while True:
        with resume():
            item = next(stream, None)
        if item is None:
            return
        yield item


async def _acollected(stream: AsyncIterator[Any], resume: Resume) -> AsyncIterator[Any]:
    while True:
        with resume():
            item = await anext(stream, None)
        if item is None:
            return
        yield item
