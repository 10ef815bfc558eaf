"""Watching a chain run, since most drop their documents and a parser drops the verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import ensure_config

from langchain_routing.messages import find_verdict, get_verdict
from langchain_routing.sources import ANSWER_KEYS, answer_key, sample_of
from routing_core import Verdict
from routing_core.collecting import shown_in, weakest

Branches = dict[UUID | None, str]
"""For each parallel step around a run, the key of the branch that it is in."""

_BRANCH_TAG = "map:key:"


@dataclass(frozen=True)
class _Call:
    verdict: Verdict | None
    branches: Branches

    def is_beside(self, other: "_Call") -> bool:
        return any(other.branches.get(step, key) != key for step, key in self.branches.items())


class Watcher(BaseCallbackHandler):
    run_inline = True

    def __init__(self) -> None:
        self.passages: list[str] | None = None
        self._calls: list[_Call] = []
        self._branches: dict[UUID | None, Branches] = {}

    def _within(self, parent: UUID | None, tags: Sequence[str] | None) -> Branches:
        keys = [tag.removeprefix(_BRANCH_TAG) for tag in tags or () if tag.startswith(_BRANCH_TAG)]
        return self._branches.get(parent, {}) | ({parent: keys[0]} if keys else {})

    def on_chain_start(self, *_: Any, **run: Any) -> None:
        self._branches[run["run_id"]] = self._within(run["parent_run_id"], run["tags"])

    on_llm_start = on_chat_model_start = on_chain_start

    def on_llm_end(self, response: LLMResult, **run: Any) -> None:
        if find_verdict(response) is None:
            self._calls.append(_Call(None, self._branches.get(run["run_id"], {})))

    def on_retriever_end(self, documents: Sequence[Document], **run: Any) -> None:
        self.passages = list(
            dict.fromkeys([*(self.passages or ()), *(each.page_content for each in documents)])
        )

    def on_verdict(self, verdict: Verdict) -> None:
        """Called by the step that reached it, whose config says where in the chain that is."""
        manager = ensure_config().get("callbacks")
        where = self._within(getattr(manager, "parent_run_id", None), getattr(manager, "tags", None))
        self._calls.append(_Call(verdict, where))

    def verdict_of(self, output: Any) -> Verdict:
        """That of the call that wrote the answer, or the weakest of several that did."""
        if Verdict.find(output) or not any(call.verdict for call in self._calls):
            return get_verdict(output)
        named = [key for key in ANSWER_KEYS if isinstance(output, Mapping) and key in output]
        key = answer_key(output) or next(iter(named), None)
        reply = output[key] if key else output
        is_one_reply = not isinstance(reply, Mapping | list | tuple) or "messages" in reply
        if is_one_reply and (own := find_verdict(reply)):
            return own
        calls = [call for call in self._calls if key in call.branches.values()] or self._calls
        last = [c.verdict for i, c in enumerate(calls) if all(map(c.is_beside, calls[i + 1 :]))]
        verdicts = [verdict for verdict in last if verdict]
        if len(verdicts) < len(last):
            raise ValueError(
                "The model call that wrote this output gave no verdict. Use ChatRouting or ChatNoisyCoconut."
            )
        earlier = [call.verdict for call in calls if call.verdict]
        verdicts += shown_in(sample_of(reply).text, earlier, verdicts)
        # Sources must support all of a joined answer.
        joined = {"text": reply} if len(verdicts) > 1 and isinstance(reply, str) else {}
        return weakest(verdicts).model_copy(update=joined)
