"""A query engine whose responses carry a verdict."""

import asyncio
import re
from collections.abc import AsyncGenerator
from typing import Any

from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.response.schema import (
    RESPONSE_TYPE,
    AsyncStreamingResponse,
    Response,
    StreamingResponse,
)
from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle

from llama_index_routing.responses import find_verdict
from routing_core import AbstentionError, Verdict
from routing_core.collecting import collecting, report
from routing_core.gate import apply_thresholds, no_sources_verdict
from routing_core.options import GateOptions
from routing_core.synthesis import Query, querying
from routing_core.verdict import KEY

# Sub-question and multi-step engines list the model's own earlier answers among their sources.
_OWN_ANSWER = re.compile(r"Sub question: .*\nResponse: |\nQuestion: .*\nAnswer: ", re.DOTALL)


class ConfidenceQueryEngine(BaseQueryEngine):
    """Withholds an answer without a strict majority, or that the retrieved nodes do not support.

    The engine's LLM must be a RoutingLLM or a NoisyCoconutLLM. A withheld query goes to `fallback`, if given.
    """

    def __init__(
        self,
        query_engine: BaseQueryEngine,
        *,
        fallback: BaseQueryEngine | None = None,
        check_support: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(query_engine.callback_manager)
        self.query_engine, self.fallback, self.check_support = query_engine, fallback, check_support
        self.options = GateOptions(**options)

    def _get_prompt_modules(self) -> dict[str, Any]:
        return {"query_engine": self.query_engine}

    def retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return self.query_engine.retrieve(query_bundle)

    def _query(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        with querying(self.options) as query, collecting() as verdicts:
            try:
                given = self.query_engine.query(query_bundle)
                whole = given.get_response() if isinstance(given, StreamingResponse) else given
            except AbstentionError as error:
                given = whole = Response("", metadata={KEY: error.verdict})
        verdict = self._judge(whole, query, verdicts, query_bundle.query_str)
        if verdict.abstained and self.fallback:
            return self.fallback.query(query_bundle)
        return self._respond(given, whole, verdict)

    async def _aquery(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        with querying(self.options) as query, collecting() as verdicts:
            try:
                given = whole = await self.query_engine.aquery(query_bundle)
                if isinstance(given, AsyncStreamingResponse):
                    whole = await given.get_response()
                elif isinstance(given, StreamingResponse):
                    whole = await asyncio.to_thread(given.get_response)
            except AbstentionError as error:
                given = whole = Response("", metadata={KEY: error.verdict})
        verdict = await asyncio.to_thread(self._judge, whole, query, verdicts, query_bundle.query_str)
        if verdict.abstained and self.fallback:
            return await self.fallback.aquery(query_bundle)
        return self._respond(given, whole, verdict)

    def _judge(self, response: Any, query: Query, collected: list[Verdict], question: str) -> Verdict:
        verdict = Verdict.find(response.metadata) or query.verdict(str(response) if response.response else "")
        # Where a synthesis wrote the answer, any other call only served it, as a reranker does.
        if verdict is None and query.last is None:
            verdict = next(reversed(collected), None) or find_verdict(response)
        if not response.source_nodes and not query.answered and not (verdict and verdict.abstained):
            if self.check_support or verdict is None:
                return no_sources_verdict()
        elif verdict is None:
            raise ValueError(
                "The query engine's LLM gave no verdict. Use RoutingLLM or NoisyCoconutLLM in it."
            )
        assert verdict is not None
        sources = passages(response) if self.check_support else None
        return apply_thresholds(verdict, self.options, majority=True, sources=sources, question=question)

    def _respond(self, given: RESPONSE_TYPE, whole: Any, verdict: Verdict) -> RESPONSE_TYPE:
        report(verdict)
        if verdict.abstained and self.options.on_abstain == "raise":
            raise AbstentionError(verdict)
        metadata = {**(whole.metadata or {}), KEY: verdict.to_dict()}
        text = self.options.abstain_message if verdict.abstained else whole.response
        if isinstance(given, StreamingResponse):
            return StreamingResponse((part for part in [text]), whole.source_nodes, metadata)
        if isinstance(given, AsyncStreamingResponse):
            return AsyncStreamingResponse(_one_chunk(text), whole.source_nodes, metadata)
        kind = Response if verdict.abstained else type(whole)
        return kind(text, whole.source_nodes, metadata)


def passages(response: Any) -> list[str]:
    """The nodes as the LLM read them, in the order of `source_nodes`."""
    texts = [node.get_content(metadata_mode=MetadataMode.LLM) for node in response.source_nodes]
    return [
        "" if node.score is None and _OWN_ANSWER.match(text) else text
        for node, text in zip(response.source_nodes, texts, strict=True)
    ]


async def _one_chunk(text: str) -> AsyncGenerator[str, None]:
    yield text
