"""The guardrail for `create_agent`."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse, hook_config
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage, message_to_dict, messages_from_dict
from langgraph.runtime import Runtime
from langgraph.types import interrupt

from langchain_routing.chat_base import VerdictChatModel
from langchain_routing.chat_routing import ChatRouting
from langchain_routing.errors import ModelAbstentionError
from langchain_routing.messages import abstention, find_verdict, get_verdict
from langchain_routing.parts import models_in, replacing
from routing_core.gate import explain_doubt, warn_of_unknown_tools
from routing_core.options import AgentOptions, RoutingOptions

_AWAITING = "awaiting_approval"


class ConfidenceMiddleware(AgentMiddleware[AgentState[Any], Any, Any]):
    """Stops a tool call that the paths disagree on. List it last, so that it sees the model that is called.

    On doubt it tries `fallback`, under the same thresholds, and then does as `on_abstain` says. Options such
    as `k` apply when the agent's model gives no verdict, and is sampled here.
    """

    def __init__(self, *, fallback: BaseChatModel | None = None, **options: Any) -> None:
        super().__init__()
        self.fallback = fallback
        self.options = AgentOptions(**{n: v for n, v in options.items() if n in AgentOptions.model_fields})
        self._sampling = {
            n: v for n, v in options.items() if n not in AgentOptions.model_fields or n == "entailer"
        }
        RoutingOptions(**self._sampling)
        self._ignores_n: set[bool] = set()

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any] | AIMessage:
        for attempt in self._attempts(request):
            try:
                return _checked(handler(attempt))
            except ModelAbstentionError as error:
                doubt = error
        return self._on_doubt(doubt, request)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any] | AIMessage:
        for attempt in self._attempts(request):
            try:
                return _checked(await handler(attempt))
            except ModelAbstentionError as error:
                doubt = error
        return self._on_doubt(doubt, request)

    def _attempts(self, request: ModelRequest[Any]) -> Iterator[ModelRequest[Any]]:
        warn_of_unknown_tools(self.options, _tool_names(request))
        for model in (request.model, self.fallback) if self.fallback else (request.model,):
            # A vote among votes would make a narrow majority look unanimous.
            votes = any(isinstance(part, VerdictChatModel) for part in models_in(model))
            yield request.override(
                model=replacing(model, self._guard_model) if votes else self._guarded(model)
            )

    def _guard_model(self, part: Any) -> Any:
        return self._guarded(part) if isinstance(part, BaseChatModel) else part

    def _guarded(self, model: BaseChatModel) -> VerdictChatModel:
        if not isinstance(model, VerdictChatModel):
            model = ChatRouting(llm=model, **self._sampling)
            model._ignores_n = self._ignores_n
        return model.guarded(self.options)

    def _on_doubt(self, doubt: ModelAbstentionError, request: ModelRequest[Any]) -> AIMessage:
        if self.options.on_abstain == "raise":
            raise doubt
        withheld = doubt.withheld or AIMessage("")
        called = {call["name"] for call in withheld.tool_calls}
        # A cut-off call is no candidate, and the schema of a structured response is no tool.
        can_approve = doubt.verdict.answer is not None and bool(called) and called <= _tool_names(request)
        asks = self.options.on_abstain == "interrupt" and can_approve
        message = abstention(withheld, doubt.verdict, explain_doubt(doubt.verdict, self.options, asking=asks))
        if asks:
            # Resuming reruns a node, so the question is put in `after_model`, about a call that is stored.
            message.response_metadata[_AWAITING] = message_to_dict(withheld)
        return message

    @hook_config(can_jump_to=["end"])
    def after_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> dict[str, Any] | None:
        message = state["messages"][-1]
        if _AWAITING in message.response_metadata:
            return _ask(message)
        verdict = find_verdict(message)
        return {"jump_to": "end"} if verdict and verdict.abstained else None

    @hook_config(can_jump_to=["end"])
    async def aafter_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> dict[str, Any] | None:
        return self.after_model(state, runtime)


def _tool_names(request: ModelRequest[Any]) -> set[str]:
    return {
        tool.get("function", tool).get("name", "") if isinstance(tool, dict) else tool.name
        for tool in request.tools
    }


def _checked(response: ModelResponse[Any]) -> ModelResponse[Any]:
    if any(isinstance(m, AIMessage) and m.tool_calls and find_verdict(m) is None for m in response.result):
        raise RuntimeError(
            "A later middleware replaced the model, so this tool call was not checked. "
            "List ConfidenceMiddleware last."
        )
    return response


def _ask(placeholder: Any) -> dict[str, Any]:
    """The request and the decisions have the shapes of LangChain's HumanInTheLoopMiddleware."""
    [withheld] = messages_from_dict([placeholder.response_metadata[_AWAITING]])
    assert isinstance(withheld, AIMessage)
    calls, why = withheld.tool_calls, get_verdict(placeholder).explain()
    answer = interrupt(
        {
            "action_requests": [{"name": c["name"], "args": c["args"], "description": why} for c in calls],
            "review_configs": [
                {"action_name": c["name"], "allowed_decisions": ["approve", "reject"]} for c in calls
            ],
        }
    )
    decisions = answer.get("decisions", []) if isinstance(answer, dict) else []
    kinds = [decision.get("type") if isinstance(decision, dict) else None for decision in decisions]
    if len(kinds) != len(calls) or not set(kinds) <= {"approve", "reject"}:
        raise ValueError(
            f'Resume with {{"decisions": [{{"type": "approve" or "reject"}}]}}, for {len(calls)} calls.'
        )
    refusals = [
        ToolMessage(
            decision.get("message") or "A person rejected this call, so it did not run. Do not retry it.",
            tool_call_id=call["id"],
            name=call["name"],
            status="error",
        )
        for call, decision in zip(calls, decisions, strict=True)
        if decision["type"] == "reject"
    ]
    return {"messages": [withheld.model_copy(update={"id": placeholder.id}), *refusals]}
