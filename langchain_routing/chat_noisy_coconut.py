"""A local model as a chat model."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage, convert_to_openai_messages
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.runnables import Runnable, RunnableConfig, RunnableParallel, RunnablePassthrough
from langchain_core.runnables.config import get_config_list
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from langchain_core.utils.pydantic import is_basemodel_subclass

from langchain_routing.chat_base import Decision, VerdictChatModel
from langchain_routing.errors import as_langchain_errors
from langchain_routing.isolation import Progress
from routing_core import noisy_coconut
from routing_core.conversation import Request, schema_of, tool_choice_of
from routing_core.independence import sampling_options
from routing_core.options import LocalOptions
from routing_core.poll import Outcome
from routing_core.sample import new_call_id

# OpenAI's switches for what a grammar and a vote make so anyway.
_NO_EFFECT = ("strict", "parallel_tool_calls")


class ChatNoisyCoconut(LocalOptions, VerdictChatModel):
    """NoisyCoconut on a local model. It abstains without a strict majority."""

    @property
    def _llm_type(self) -> str:
        return "noisy-coconut"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {**super()._identifying_params, "model": self.model_identity}

    def get_token_ids(self, text: str) -> list[int]:
        return noisy_coconut.token_ids(self, text)

    def batch(
        self,
        inputs: list[LanguageModelInput],
        config: RunnableConfig | list[RunnableConfig] | None = None,
        **kwargs: Any,
    ) -> list[AIMessage]:
        """LangChain would size its pool by the cores, but these threads only wait for shared passes."""
        configs = get_config_list(config, len(inputs))
        for each in configs:
            each["max_concurrency"] = each.get("max_concurrency") or noisy_coconut.MOST_WAITING
        return super().batch(inputs, configs, **kwargs)

    def _arguments(
        self, messages: list[BaseMessage], run: BaseRunManager | None, call: dict[str, Any]
    ) -> tuple[LocalOptions, Request, noisy_coconut.Progress]:
        call = {name: value for name, value in call.items() if name not in _NO_EFFECT}
        shape = call.pop("response_format", None)
        request = Request.of(
            convert_to_openai_messages([_spoken(message) for message in messages]),
            tools=call.pop("tools", None) or (),
            tool_choice=tool_choice_of(call.pop("tool_choice", None)),
            schema=convert_to_json_schema(shape) if isinstance(shape, type) else schema_of(shape),
        )
        options = sampling_options(self, call)
        return options, request, Progress(run, options.k).reach

    def _decide(
        self, messages: list[BaseMessage], run: BaseRunManager | None, call: dict[str, Any]
    ) -> Decision:
        with as_langchain_errors():
            return _chosen(noisy_coconut.run(*self._arguments(messages, run, call)))

    async def _adecide(
        self, messages: list[BaseMessage], run: BaseRunManager | None, call: dict[str, Any]
    ) -> Decision:
        with as_langchain_errors():
            return _chosen(await noisy_coconut.arun(*self._arguments(messages, run, call)))

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: Any = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        return self.bind(
            tools=[convert_to_openai_tool(tool) for tool in tools], tool_choice=tool_choice, **kwargs
        )

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        include_raw: bool = False,
        method: str = "json_schema",
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Every method is valid by construction. `json_schema` also serves models that cannot call tools."""
        if method not in ("json_schema", "json_mode", "function_calling"):
            raise ValueError(f"method={method!r} is not json_schema, json_mode or function_calling.")
        if method == "function_calling":
            return super().with_structured_output(schema or {}, include_raw=include_raw, **kwargs)
        shape = convert_to_json_schema(schema) if schema else {"type": "object"}
        model = self.bind(
            response_format={"type": "json_schema", "json_schema": {"schema": shape}},
            ls_structured_output_format={"kwargs": {"method": method}, "schema": shape},
            **kwargs,
        )
        parser: Runnable[Any, Any] = JsonOutputParser()
        if isinstance(schema, type) and is_basemodel_subclass(schema):
            parser = PydanticOutputParser(pydantic_object=schema)
        if not include_raw:
            return model | parser
        parsed = RunnablePassthrough.assign(
            parsed=lambda x: parser.invoke(x["raw"]), parsing_error=lambda _: None
        )
        unparsed = RunnablePassthrough.assign(parsed=lambda _: None)
        return RunnableParallel(raw=model) | parsed.with_fallbacks([unparsed], exception_key="parsing_error")


def _spoken(message: BaseMessage) -> BaseMessage:
    """An earlier reply's blocks repeat its tool calls, and can hold reasoning, which templates leave out."""
    is_blocks = isinstance(message, AIMessage) and not isinstance(message.content, str)
    return message.model_copy(update={"content": str(message.text)}) if is_blocks else message


def _chosen(outcome: Outcome) -> Decision:
    verdict, sample = outcome.verdict, outcome.chosen
    calls = [{"name": c.name, "args": c.arguments, "id": new_call_id()} for c in sample.tool_calls]
    metadata = {
        "model_name": verdict.settings["model"],
        "finish_reason": "tool_calls" if calls else sample.finish_reason,
    }
    usage: Any = verdict.usage.model_dump()
    return AIMessage(sample.text, tool_calls=calls, response_metadata=metadata, usage_metadata=usage), verdict
