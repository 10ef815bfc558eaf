"""Routing around any LLM."""

import functools
from collections.abc import Sequence
from typing import Any

from llama_index.core.callbacks import CallbackManager
from llama_index.core.llms import LLM, ChatMessage, ChatResponse, CompletionResponse, CustomLLM, LLMMetadata
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection
from llama_index.core.llms.structured_llm import StructuredLLM
from pydantic import BaseModel, InstanceOf, PrivateAttr, model_validator

from llama_index_routing.instrumentation import silenced
from llama_index_routing.llm_base import Decision, VerdictLLM
from llama_index_routing.prompts import Prompt
from llama_index_routing.responses import to_sample
from routing_core import fanout
from routing_core.collecting import collecting
from routing_core.conversation import last_question
from routing_core.independence import applied, changes_for, settings_for
from routing_core.options import RoutingOptions
from routing_core.poll import Outcome
from routing_core.sample import Sample, ToolCall
from routing_core.synthesis import outside_query

# LlamaIndex applies these in `predict`, which the wrapper now runs.
_ADOPTED: tuple[str, ...] = ("system_prompt", "messages_to_prompt", "completion_to_prompt", "output_parser")
_ADOPTED += ("query_wrapper_prompt", "pydantic_program_mode", "callback_manager")


class RoutingLLM(VerdictLLM, RoutingOptions):
    """Samples `llm` k times and returns the reply that the others agree with, with its verdict."""

    llm: InstanceOf[LLM]

    _copy: tuple[Any, LLM] | None = PrivateAttr(default=None)

    @model_validator(mode="before")
    @classmethod
    def _adopt_settings(cls, values: Any) -> Any:
        inner = values.get("llm") if isinstance(values, dict) else None
        return (
            {**{name: getattr(inner, name) for name in _ADOPTED}, **values}
            if isinstance(inner, LLM)
            else values
        )

    @classmethod
    def class_name(cls) -> str:
        return "RoutingLLM"

    @property
    def model_name(self) -> str:
        return self.llm.metadata.model_name

    @property
    def metadata(self) -> LLMMetadata:
        limit = self.tokens_per_path
        return self.llm.metadata.model_copy(update={"num_output": limit}) if limit else self.llm.metadata

    def __getstate__(self) -> dict[str, Any]:
        # Pickling the wrapped LLM deletes its clients, so a copy of it is pickled.
        spare = self.model_copy(update={"llm": self.llm.model_copy()})
        spare._copy = None
        return BaseModel.__getstate__(spare)

    def _sampling_copy(self, changes: dict[str, Any]) -> LLM:
        """Kept between calls, because an LLM builds its HTTP client on first use."""
        fields = vars(self.llm) | vars(_innermost(self.llm))
        key = {name: value for name, value in fields.items() if name != "callback_manager"}, changes
        kept = self._copy
        if kept is None or kept[0] != key:
            self._copy = kept = key, _silent_copy(self.llm, changes)
        return kept[1]

    def _source(self, prompt: Prompt, call: dict[str, Any]) -> tuple[fanout.Source, RoutingOptions]:
        options, arguments = self.for_call(RoutingOptions, call)
        arguments.pop("output_cls", None)
        changes, added = settings_for(vars(_innermost(self.llm)), options)
        arguments = applied(arguments, changes_for(arguments, options)) | added
        arguments |= {"stop": options.stop} if options.stop else {}
        llm, method = self._sampling_copy(changes), "complete" if isinstance(prompt, str) else "chat"

        def draw(_: int) -> list[Sample]:
            with silenced(), collecting(), outside_query():
                return [self._sample(getattr(llm, method)(_own(prompt), **arguments))]

        async def adraw(_: int) -> list[Sample]:
            with silenced(), collecting(), outside_query():
                return [self._sample(await getattr(llm, f"a{method}")(_own(prompt), **arguments))]

        # CustomLLM's async methods call its blocking ones on the event loop.
        blocks = next(kind for kind in type(llm).__mro__ if f"a{method}" in vars(kind)) is CustomLLM
        turns = (
            [("user", prompt)]
            if isinstance(prompt, str)
            else [(m.role.value, m.content or "") for m in prompt]
        )
        temperature = getattr(_innermost(llm), "temperature", None)
        settings = {"model": llm.metadata.model_name, "temperature": temperature}
        threaded = functools.partial(fanout.in_thread, draw)
        return fanout.Source(draw, threaded if blocks else adraw, last_question(turns), settings), options

    def _sample(self, response: ChatResponse | CompletionResponse) -> Sample:
        calls = self._tool_calls(response) if isinstance(response, ChatResponse) else []
        return to_sample(response, [ToolCall(call.tool_name, call.tool_kwargs) for call in calls])

    def _decide(self, prompt: Prompt, call: dict[str, Any]) -> Decision:
        return _chosen(fanout.sample(*self._source(prompt, call)))

    async def _adecide(self, prompt: Prompt, call: dict[str, Any]) -> Decision:
        return _chosen(await fanout.asample(*self._source(prompt, call)))

    def _tool_calls(self, response: ChatResponse, **kwargs: Any) -> list[ToolSelection]:
        if not (isinstance(self.llm, FunctionCallingLLM) and self.llm.metadata.is_function_calling_model):
            return []
        return self.llm.get_tool_calls_from_response(response, error_on_no_tool_call=False, **kwargs)

    def _prepare_chat_with_tools(self, tools: Sequence[Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        if not isinstance(self.llm, FunctionCallingLLM):
            raise ValueError(f"{type(self.llm).__name__} cannot call tools.")
        ours = {
            name: kwargs.pop(name)
            for name in list(kwargs)
            if name in {*type(self).model_fields, "output_cls"}
        }
        return {
            **self.llm._prepare_chat_with_tools_compat(tools, *args, **kwargs),
            **ours,
        }

    def _validate_chat_with_tools_response(
        self, response: ChatResponse, *args: Any, **kwargs: Any
    ) -> ChatResponse:
        assert isinstance(self.llm, FunctionCallingLLM)
        return self.llm._validate_chat_with_tools_response(response, *args, **kwargs)


def _innermost(llm: LLM) -> LLM:
    return _innermost(llm.llm) if isinstance(llm, StructuredLLM) else llm


def _silent_copy(llm: LLM, changes: dict[str, Any]) -> LLM:
    silent = CallbackManager()
    silent.handlers = []
    changes = {"llm": _silent_copy(llm.llm, changes)} if isinstance(llm, StructuredLLM) else changes
    return llm.model_copy(update={**changes, "callback_manager": silent})


def _own(prompt: Prompt) -> str | list[ChatMessage]:
    """Some LLMs change the list that they are given."""
    return prompt if isinstance(prompt, str) else list(prompt)


def _chosen(outcome: Outcome) -> Decision:
    spare = next(sample.raw for sample in outcome.samples if sample.raw is not None)
    return outcome.chosen.raw or spare, outcome
