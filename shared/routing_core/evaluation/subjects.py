"""What an evaluation can put its questions to."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable
from urllib.parse import urlsplit

from routing_core import fanout, remote
from routing_core.conversation import Request
from routing_core.errors import EvaluationError
from routing_core.independence import SAMPLING_TEMPERATURE, temperature_for
from routing_core.noisy_coconut import NoisyCoconut
from routing_core.options import LocalOptions, PathOptions, RoutingOptions, ThresholdOptions
from routing_core.sample import Sample, finish_reason
from routing_core.verdict import Verdict

# These do not change what is generated, or are recorded under another name.
_NOT_SETTINGS = {"model", "tokenizer", "device", "device_map", "trust_remote_code", "timeout"}
_NOT_SETTINGS |= {"base_url", "api_key", *ThresholdOptions.model_fields} - {"entailer"}


@runtime_checkable
class Subject(Protocol):
    """Each model class of the core and the adapters is one."""

    @property
    def model_name(self) -> str: ...

    async def averdict(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Verdict: ...


def options_of(subject: Subject) -> PathOptions:
    options: PathOptions = subject if isinstance(subject, PathOptions) else subject.options  # type: ignore[attr-defined]
    return options


def settings_of(subject: Subject) -> dict[str, Any]:
    options = options_of(subject)
    kind = LocalOptions if isinstance(options, LocalOptions) else RoutingOptions
    values = {name: getattr(options, name) for name in kind.model_fields if name not in _NOT_SETTINGS}
    return {"model": subject.model_name, **{name: named(value) for name, value in values.items()}}


def named(value: Any) -> Any:
    """A function or an embedding model by its name, which unlike its repr is the same in the next process."""
    if isinstance(value, str | int | float | list | None):
        return value
    return getattr(value, "model_name", None) or getattr(value, "__qualname__", type(value).__name__)


def subject_for(model: str | None, base_url: str | None, **options: Any) -> Subject:
    """A local model, one behind `routing serve`, or routing around any other OpenAI-compatible server."""
    key = options.pop("api_key", None)
    # OpenAI's key goes to OpenAI alone.
    if base_url and not key and _is_openai(base_url):
        key = os.environ.get("OPENAI_API_KEY")
    if base_url is None or remote.is_our_server(base_url, key):
        return NoisyCoconut(model, base_url=base_url, api_key=key, **options)
    if not model:
        raise EvaluationError(
            f"{base_url} is not the /v1 address of `routing serve`. Name the model to ask, with --model."
        )
    return Endpoint(model, base_url, key, **options)


def _is_openai(base_url: str) -> bool:
    return urlsplit(base_url).hostname == "api.openai.com"


class Endpoint:
    """Routing around an OpenAI-compatible server."""

    def __init__(self, model: str, base_url: str, api_key: str | None = None, **options: Any) -> None:
        if options.pop("method", "routing") != "routing":
            raise EvaluationError(f"NoisyCoconut needs hidden states, and {base_url} is not `routing serve`.")
        self.model_name, self.options = model, RoutingOptions(**options)
        self._base_url, self._key = base_url, api_key
        self._temperature: float | None = SAMPLING_TEMPERATURE

    async def averdict(self, messages: Sequence[Mapping[str, Any]], **changes: Any) -> Verdict:
        options = self.options.as_options(RoutingOptions, **changes)
        settings = {"model": self.model_name, "temperature": temperature_for(SAMPLING_TEMPERATURE, options)}
        adraw = functools.partial(self._draw, messages, options)
        source = fanout.Source(lambda _: [], adraw, Request.of(messages).question, settings)
        return (await fanout.asample(source, options)).verdict

    async def _draw(self, messages: Any, options: RoutingOptions, _: int) -> list[Sample]:
        import openai

        limit = "max_completion_tokens" if _is_openai(self._base_url) else "max_tokens"
        temperature = temperature_for(self._temperature, options)
        given: dict[str, Any] = {
            limit: options.tokens_per_path,
            "stop": options.stop,
            "temperature": temperature,
        }
        given = {name: value for name, value in given.items() if value is not None}
        async with remote.async_client(self._base_url, self._key) as client:
            try:
                reply = await client.chat.completions.create(
                    model=self.model_name, messages=messages, **given
                )
            except openai.BadRequestError as error:
                if "temperature" not in given or options.temperature or "temperature" not in str(error):
                    raise
                self._temperature = None  # Reasoning models take none.
                return await self._draw(messages, options, 1)
        choice, usage = reply.choices[0], reply.usage
        ended = (
            "refusal" if choice.message.refusal else finish_reason({"finish_reason": choice.finish_reason})
        )
        spent = (usage.prompt_tokens, usage.completion_tokens) if usage else (0, 0)
        return [Sample(choice.message.content or "", (), ended, *spent)]
