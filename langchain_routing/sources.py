"""A Runnable with its input, as a source of samples for the core."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.documents import Document
from langchain_core.language_models import BaseChatModel, BaseLanguageModel
from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages, message_chunk_to_message
from langchain_core.outputs import ChatGeneration
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableConfig
from pydantic_core import to_jsonable_python

from langchain_routing.independence import Witness, independent
from langchain_routing.isolation import Progress, isolated
from langchain_routing.messages import to_sample
from langchain_routing.parts import model_name, models_in, unbound
from routing_core.collecting import collecting
from routing_core.conversation import last_question
from routing_core.fanout import Source, in_thread
from routing_core.independence import applied, changes_for
from routing_core.options import RoutingOptions
from routing_core.sample import Sample, finish_reason
from routing_core.verdict import Verdict

ANSWER_KEYS = ("answer", "output", "result")
_QUESTION_KEYS = ("question", "input", "query")
_RETRIEVAL_INPUTS = {*_QUESTION_KEYS, "context", "chat_history"}


def question_in(value: Any) -> str | None:
    if isinstance(value, Mapping):
        texts = [item for item in value.values() if isinstance(item, str)]
        named = next((value[key] for key in (*_QUESTION_KEYS, "messages") if key in value), None)
        return question_in(named or (texts[0] if len(texts) == 1 else None))
    if isinstance(value, PromptValue | list):
        try:
            messages = value.to_messages() if isinstance(value, PromptValue) else convert_to_messages(value)
        except (ValueError, NotImplementedError):
            return None
        return last_question([(getattr(m, "role", m.type), str(m.text)) for m in messages])
    return value if isinstance(value, str) else None


class Sampler:
    """`as_model` says that the caller is a model's run, which reports the summed usage itself."""

    def __init__(
        self,
        runnable: Runnable[Any, Any],
        value: Any,
        options: RoutingOptions,
        arguments: dict[str, Any],
        run: BaseRunManager | None,
        config: RunnableConfig | None = None,
        *,
        as_model: bool,
    ) -> None:
        self._runnable = independent(runnable, options)
        self._arguments = applied(arguments, changes_for(arguments, options))
        self._arguments |= {"stop": options.stop} if options.stop else {}
        self._value, self._options, self._run, self._config = value, options, run, config
        self._as_model = as_model
        self._progress = Progress(run, options.k)
        self._base, self._bound = unbound(self._runnable)

    def source(self, *, try_n: bool = False, on_n_failed: Callable[[], None] = lambda: None) -> Source:
        temperatures = [getattr(model, "temperature", None) for model in models_in(self._runnable)]
        temperature = self._bound.get("temperature", temperatures[-1] if temperatures else None)
        # OpenAI's client parses only the first of several structured replies.
        plain = "response_format" not in {**self._bound, **self._arguments}
        has_n = isinstance(self._base, BaseChatModel) and "n" in type(self._base).model_fields
        takes_n = try_n and has_n and plain and not getattr(self._base, "use_responses_api", False)
        settings = {"model": model_name(self._runnable), "temperature": temperature}
        return Source(self._draw, self._adraw, question_in(self._value), settings, takes_n, on_n_failed)

    def _draw(self, n: int) -> list[Sample]:
        witness = self._witness()
        with self._isolated(witness) as config, collecting() as verdicts:
            output = self._runnable.invoke(self._value, config, **self._call_arguments(n))
        samples = _samples(output, witness, n, verdicts)
        self._progress.advance(len(samples))
        return samples

    async def _adraw(self, n: int) -> list[Sample]:
        witness = self._witness()
        try:
            with self._isolated(witness) as config, collecting() as verdicts:
                output = await self._runnable.ainvoke(self._value, config, **self._call_arguments(n))
        except NotImplementedError:  # ChatHuggingFace has no async call for a local pipeline.
            return await in_thread(self._draw, n)
        samples = _samples(output, witness, n, verdicts)
        await self._progress.aadvance(len(samples))
        return samples

    def _witness(self) -> Witness:
        return Witness(self._options, reached=isinstance(self._base, BaseLanguageModel))

    def _isolated(self, witness: Witness) -> Any:
        return isolated(self._run, self._config, count_usage=not self._as_model, handlers=[witness])

    def _call_arguments(self, n: int) -> dict[str, Any]:
        return {**self._arguments, "n": n} if n > 1 else self._arguments


def _samples(output: Any, witness: Witness, n: int, verdicts: list[Verdict]) -> list[Sample]:
    witness.require_a_call()
    results, abstained = witness.results, any(verdict.abstained for verdict in verdicts[-1:])
    last = results[-1].generations[0] if results and results[-1].generations else []
    if n > 1 and len(last) > 1:
        shared = results[-1].llm_output or {}
        messages = [generation.message for generation in last if isinstance(generation, ChatGeneration)]
        # Each reply of the call reports the usage of them all.
        updates: list[dict[str, Any]] = [
            {"response_metadata": {**shared, **message.response_metadata}} for message in messages
        ]
        updates[1:] = [{**update, "usage_metadata": None} for update in updates[1:]]
        return [
            sample_of(message.model_copy(update=update))
            for message, update in zip(messages, updates, strict=True)
        ]
    sample = sample_of(output)
    if not isinstance(output, BaseMessage) and last:
        # A parser has dropped how the reply ended, and what it cost.
        calls = [
            g.message
            for r in results
            for gs in r.generations
            for g in gs[:1]
            if isinstance(g, ChatGeneration)
        ]
        heard = [sample_of(message) for message in calls]
        sample = dataclasses.replace(
            sample,
            finish_reason=heard[-1].finish_reason if heard else finish_reason(last[0].generation_info or {}),
            input_tokens=sum(call.input_tokens for call in heard),
            output_tokens=sum(call.output_tokens for call in heard),
        )
    return [dataclasses.replace(sample, finish_reason="refusal") if abstained else sample]


def sample_of(output: Any) -> Sample:
    if isinstance(output, BaseMessage):
        whole = message_chunk_to_message(output)
        return to_sample(whole if isinstance(whole, AIMessage) else AIMessage(whole.content))
    if isinstance(output, str) or output is None:
        return Sample(str(output or ""), raw=output)
    answer = answer_key(output)
    if answer is not None:
        return dataclasses.replace(sample_of(output[answer]), raw=output)
    if (
        isinstance(output, Mapping)
        and (messages := output.get("messages"))
        and isinstance(messages[-1], AIMessage)
    ):
        return dataclasses.replace(sample_of(messages[-1]), raw=output)
    return Sample(json.dumps(to_jsonable_python(output, fallback=_whole), ensure_ascii=False), raw=output)


def _whole(value: Any) -> Any:
    """The repr of an array or a table leaves out its middle, where two may differ."""
    convert = getattr(value, "tolist", None) or getattr(value, "to_dict", None)
    return convert() if convert else repr(value)


def answer_key(output: Any) -> str | None:
    """Where the reply lies in the dict of a retrieval chain, or of structured output with its raw message."""
    if not isinstance(output, Mapping):
        return None
    if isinstance(output.get("raw"), AIMessage):
        return "raw"
    has_documents = any(
        isinstance(item, list) and item and isinstance(item[0], Document) for item in output.values()
    )
    # With any other field, the whole dict is what paths must agree on.
    adds_one_field = len(output.keys() - _RETRIEVAL_INPUTS) == 1
    is_retrieval = has_documents or ("context" in output and len(output) > 2 and adds_one_field)
    keys = [key for key in ANSWER_KEYS if key in output]
    return next((key for key in keys if is_retrieval or isinstance(output[key], AIMessage)), None)
