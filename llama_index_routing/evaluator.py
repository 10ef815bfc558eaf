"""Verdicts as LlamaIndex evaluations."""

import asyncio
from collections.abc import Sequence
from typing import Any

from llama_index.core.evaluation import BaseEvaluator, EvaluationResult

from llama_index_routing.query_engine import passages
from llama_index_routing.responses import find_verdict
from routing_core import Verdict, vote
from routing_core.gate import apply_thresholds
from routing_core.options import ThresholdOptions


class ConfidenceEvaluator(BaseEvaluator):
    """Passes a response that ConfidenceQueryEngine would let through. It calls no LLM.

    The score is the lower of confidence and support. A response with no verdict is judged on support alone.
    """

    def __init__(self, **options: Any) -> None:
        self.options = ThresholdOptions(**options)

    def _get_prompts(self) -> dict[str, Any]:
        return {}

    def _update_prompts(self, prompts_dict: dict[str, Any]) -> None:
        """It has none."""

    async def aevaluate(
        self,
        query: str | None = None,
        response: str | None = None,
        contexts: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> EvaluationResult:
        return await asyncio.to_thread(self._evaluate, query, response, contexts, None)

    def evaluate_response(
        self, query: str | None = None, response: Any = None, **kwargs: Any
    ) -> EvaluationResult:
        text = None if response is None else str(response)
        contexts = passages(response) if hasattr(response, "source_nodes") else None
        return self._evaluate(query, text, contexts, find_verdict(response))

    async def aevaluate_response(
        self, query: str | None = None, response: Any = None, **kwargs: Any
    ) -> EvaluationResult:
        return await asyncio.to_thread(self.evaluate_response, query, response)

    def _evaluate(
        self, query: str | None, text: str | None, contexts: Sequence[str] | None, given: Verdict | None
    ) -> EvaluationResult:
        result = EvaluationResult(query=query, response=text, contexts=contexts)
        if text is None or (given is None and contexts is None):
            result.invalid_result, result.invalid_reason = (
                True,
                "It needs a response with a verdict or contexts.",
            )
            return result
        verdict = given or vote([text], query)
        verdict = apply_thresholds(verdict, self.options, majority=True, sources=contexts, question=query)
        result.passing = not verdict.abstained
        nothing = verdict.reason == "no_sources"
        result.score = (
            0.0 if nothing else min(verdict.confidence, 1.0 if verdict.support is None else verdict.support)
        )
        result.feedback = (
            verdict.explain() if given or verdict.abstained else "The sources support the answer."
        )
        return result
