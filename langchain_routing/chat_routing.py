"""Routing around any chat model."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.language_models.model_profile import ModelProfile
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import (
    Runnable,
    RunnableBinding,
    RunnableConfig,
    RunnableParallel,
    RunnableSequence,
)
from langchain_core.runnables.config import ensure_config
from langchain_core.tools import BaseTool
from pydantic import InstanceOf, PrivateAttr

from langchain_routing.chat_base import Decision, VerdictChatModel, forces_tool
from langchain_routing.isolation import passing_on
from langchain_routing.messages import summed_usage
from langchain_routing.parts import model_name, models_in, unbound
from langchain_routing.sources import Sampler
from routing_core import fanout
from routing_core.options import RoutingOptions
from routing_core.poll import Outcome


class ChatRouting(VerdictChatModel, RoutingOptions):
    """Samples `llm` k times and returns the reply that the others agree with, with its verdict."""

    llm: InstanceOf[Runnable[Any, Any]]

    # A set, so that copies learn together.
    _ignores_n: set[bool] = PrivateAttr(default_factory=set)

    @property
    def _llm_type(self) -> str:
        return "routing"

    @property
    def model_name(self) -> str:
        return model_name(self.llm)

    @property
    def _identifying_params(self) -> dict[str, Any]:
        base, arguments = unbound(self.llm)
        if isinstance(base, BaseChatModel):
            identity = base._get_llm_string(**arguments)
        else:
            chosen = {
                n: v for n, v in ensure_config()["configurable"].items() if isinstance(v, str | int | float)
            }
            identity = repr([self.llm, chosen, *(model._identifying_params for model in models_in(self.llm))])
        return {**super()._identifying_params, "llm": identity}

    def _resolve_model_profile(self) -> ModelProfile | None:
        return getattr(unbound(self.llm)[0], "profile", None)

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        with passing_on(config):
            return super().invoke(input, config, **kwargs)

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        with passing_on(config):
            return await super().ainvoke(input, config, **kwargs)

    def _source(
        self, messages: list[BaseMessage], run: BaseRunManager | None, call: dict[str, Any]
    ) -> tuple[fanout.Source, RoutingOptions]:
        options, arguments = self.for_call(RoutingOptions, call)
        sampler = Sampler(self.llm, messages, options, arguments, run, as_model=True)
        return sampler.source(
            try_n=not self._ignores_n, on_n_failed=lambda: self._ignores_n.add(True)
        ), options

    def _decide(
        self, messages: list[BaseMessage], run: BaseRunManager | None, call: dict[str, Any]
    ) -> Decision:
        return self._chosen(fanout.sample(*self._source(messages, run, call)))

    async def _adecide(
        self, messages: list[BaseMessage], run: BaseRunManager | None, call: dict[str, Any]
    ) -> Decision:
        return self._chosen(await fanout.asample(*self._source(messages, run, call)))

    def _chosen(self, outcome: Outcome) -> Decision:
        message = outcome.chosen.raw or AIMessage("")
        if not isinstance(message, AIMessage):
            raise TypeError(f"llm gave a {type(message).__name__}, not a message. Use with_routing for it.")
        metadata = {"model_name": self.model_name, "finish_reason": outcome.chosen.finish_reason}
        update = {
            "response_metadata": metadata | message.response_metadata,
            "usage_metadata": summed_usage(outcome.samples),
        }
        return message.model_copy(update=update), outcome.verdict

    def get_num_tokens_from_messages(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> int:
        return next(models_in(self.llm)).get_num_tokens_from_messages(messages, *args, **kwargs)

    def get_token_ids(self, text: str) -> list[int]:
        return next(models_in(self.llm)).get_token_ids(text)

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: Any = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """The wrapped model formats the tools, as its provider needs them."""
        ours = RoutingOptions.take_from(kwargs)
        if tool_choice is not None:
            kwargs["tool_choice"] = tool_choice
        if forces_tool(tool_choice):
            ours["on_abstain"] = "raise"
        return self._around(self.llm.bind_tools(tools, **kwargs), **ours)  # type: ignore[attr-defined]

    def with_structured_output(
        self, schema: dict[str, Any] | type | None = None, *, include_raw: bool = False, **kwargs: Any
    ) -> Runnable[LanguageModelInput, Any]:
        """The wrapped model's own method and parser, with this model in its place."""
        chain = self.llm.with_structured_output(schema, include_raw=include_raw, **kwargs)  # type: ignore[attr-defined]
        if isinstance(chain, RunnableSequence) and not kwargs.get("tools"):
            first, *rest = chain.steps
            model = first.steps__.get("raw") if isinstance(first, RunnableParallel) else first
            if model and isinstance(unbound(model)[0], BaseChatModel):
                ours = self._around(model, on_abstain="raise")
                return RunnableSequence(ours if model is first else RunnableParallel(raw=ours), *rest)
        return super().with_structured_output(schema or {}, include_raw=include_raw, **kwargs)

    def _around(self, bound: Runnable[Any, Any], **options: Any) -> Runnable[LanguageModelInput, AIMessage]:
        if isinstance(bound, RunnableBinding) and bound.bound is unbound(self.llm)[0]:
            return self.bind(**{**bound.kwargs, **options})
        return self.model_copy(update={"llm": bound}).bind(**options)
