"""A model behind `routing serve`, with the interface of one in this process."""

import contextlib
import functools
import os
import ssl
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from routing_core.answers.structured import written_tool_calls
from routing_core.conversation import Request
from routing_core.errors import CalibrationError, ModelLoadError, PromptError, PromptTooLongError
from routing_core.gate import apply_thresholds
from routing_core.options import API_KEY_VARIABLE, REQUEST_OPTIONS, LocalOptions
from routing_core.poll import Outcome
from routing_core.sample import Sample, ToolCall
from routing_core.verdict import KEY, Verdict

if TYPE_CHECKING:
    import openai

OWNER = "langchain-routing"
"""How a server's list of models shows that it is ours."""
ERRORS: dict[str, type[Exception]] = {
    "context_length_exceeded": PromptTooLongError,
    "invalid_prompt": PromptError,
    "model_not_found": ModelLoadError,
    "calibration_mismatch": CalibrationError,
    "timeout": TimeoutError,
    "invalid_request": ValueError,
}
"""The code under which each error crosses the wire, narrowest first."""

# Enough for a replica to be replaced, or a full queue to move.
_RETRIES = 5


def _settings(base_url: str, key: str | None) -> dict[str, Any]:
    # Always a key of our own, or the client would send the user's OpenAI key to this server.
    key = key or os.environ.get(API_KEY_VARIABLE) or "none"
    return {"base_url": base_url, "api_key": key, "max_retries": _RETRIES}


@functools.lru_cache(maxsize=16)
def _client(**settings: Any) -> "openai.OpenAI":
    import openai

    return openai.OpenAI(**settings)


@functools.cache
def _trust() -> ssl.SSLContext:
    return ssl.create_default_context()


def async_client(base_url: str, key: str | None) -> "openai.AsyncOpenAI":
    """One for each call, since connections belong to an event loop. Only certificates are slow to load."""
    import openai

    return openai.AsyncOpenAI(
        **_settings(base_url, key), http_client=openai.DefaultAsyncHttpxClient(verify=_trust())
    )


def _address(options: LocalOptions) -> tuple[str, str | None]:
    assert options.base_url
    return options.base_url, options.api_key.get_secret_value() if options.api_key else None


@contextlib.contextmanager
def _as_our_errors(base_url: str) -> Iterator[None]:
    import openai

    try:
        yield
    except openai.APIConnectionError as error:
        raise ConnectionError(f"Cannot reach {base_url}: {error.__cause__ or error}") from error
    except openai.APIStatusError as error:
        if error.status_code in (401, 403):
            raise PermissionError(f"{base_url} refused the API key. Set {API_KEY_VARIABLE}.") from error
        if error.code in ERRORS and isinstance(error.body, dict):
            raise ERRORS[error.code](error.body["message"]) from None
        if error.status_code == 404:
            raise ConnectionError(f"{base_url} has no such route. A base_url usually ends in /v1.") from error
        raise


def _body(options: LocalOptions, request: Request) -> dict[str, Any]:
    body = options.model_dump(include=options.model_fields_set & REQUEST_OPTIONS)
    if options.calibrator:
        body["min_confidence"] = 0
    if request.offered_tools:
        choice = request.tool_choice
        body |= {"tools": request.offered_tools, "tool_choice": "required" if choice == "any" else choice}
    if request.schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": request.schema}}
    kind = "chat" if request.text is None else "verbatim" if request.verbatim else "text"
    return {
        **body,
        "model": options.model,
        "messages": request.messages,
        "prompt_format": kind,
        "exact_sampling": True,
    }


def _outcome(reply: Any, options: LocalOptions) -> Outcome:
    verdict = Verdict.find(reply)
    if verdict is None:
        raise ModelLoadError(f"{options.base_url} gave no {KEY}. It must be a `routing serve` server.")
    if options.calibrator:
        options.calibrator.check_settings(verdict.settings)
        verdict = apply_thresholds(verdict, options)
    return Outcome(
        verdict,
        [
            # A call that is written in a reply's text stays text, as it does in this process.
            Sample(
                path.text,
                tuple(ToolCall(**call) for call in path.tool_calls if not written_tool_calls(path.text)),
                path.finish_reason,
            )
            for path in verdict.paths
        ],
    )


def run(options: LocalOptions, request: Request) -> Outcome:
    url, key = _address(options)
    with _as_our_errors(url):
        reply = _client(**_settings(url, key)).post(
            "/chat/completions", body=_body(options, request), cast_to=object
        )
    return _outcome(reply, options)


async def arun(options: LocalOptions, request: Request) -> Outcome:
    url, key = _address(options)
    with _as_our_errors(url):
        async with async_client(url, key) as client:
            reply = await client.post("/chat/completions", body=_body(options, request), cast_to=object)
    return _outcome(reply, options)


def token_ids(options: LocalOptions, text: str) -> list[int]:
    url, key = _address(options)
    with _as_our_errors(url):
        reply: Any = _client(**_settings(url, key)).post("/tokenize", body={"text": text}, cast_to=object)
    return list(reply["tokens"])


def describe(options: LocalOptions) -> dict[str, Any]:
    return _model_card(*_address(options))


@functools.lru_cache(maxsize=16)
def _model_card(base_url: str, key: str | None) -> dict[str, Any]:
    with _as_our_errors(base_url):
        models = _client(**_settings(base_url, key)).with_options(max_retries=1).models.list().data
    return models[0].to_dict() if models else {}


def is_our_server(base_url: str, key: str | None) -> bool:
    import openai

    try:
        return _model_card(base_url, key).get("owned_by") == OWNER
    except (ConnectionError, openai.APIError) as error:  # Not every server lists its models.
        if isinstance(error.__cause__, openai.APIConnectionError):
            raise
        return False
