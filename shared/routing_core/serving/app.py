"""The HTTP application: who may call, how much, and what they get when it goes wrong."""

import asyncio
import ipaddress
import json
import logging
import os
import secrets
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException as RoutingException
from starlette.requests import ClientDisconnect

from routing_core import conversation, noisy_coconut
from routing_core.options import API_KEY_VARIABLE, LocalOptions, ServeOptions
from routing_core.remote import ERRORS, OWNER
from routing_core.serving.protocol import ChatRequest, completion, events, within

_log = logging.getLogger("routing_core.serving")
_STATUS = {"model_not_found": 404, "timeout": 504}
_HUNG_UP = 499


class _Text(BaseModel):
    text: str


def is_loopback(host: Any) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(str(host).removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def key_of(limits: ServeOptions) -> str:
    return limits.api_key.get_secret_value() if limits.api_key else os.environ.get(API_KEY_VARIABLE, "")


def create_app(options: LocalOptions, limits: ServeOptions) -> FastAPI:
    """Loads the model, so that a server that is up can answer."""
    server = _Server(within(options, limits), limits)
    app = FastAPI(openapi_url=None)
    app.add_route("/health", lambda _: _json({"status": "ok", "requests": server.requests}))
    app.add_route("/v1/models", server.guarded(server.models))
    app.add_route("/v1/tokenize", server.guarded(server.tokenize), ["POST"])
    app.add_route("/v1/chat/completions", server.guarded(server.chat), ["POST"])
    app.add_exception_handler(RoutingException, lambda _, error: _failure(error))
    return app


class _Server:
    def __init__(self, options: LocalOptions, limits: ServeOptions) -> None:
        self._options, self._limits, self._key = options, limits, key_of(limits)
        self.requests = 0
        trial = options.as_options(LocalOptions, max_new_tokens=1, calibrator=None, timeout=None)
        noisy_coconut.run(trial, conversation.Request.of("Hello"))
        self._card = {
            "id": options.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": OWNER,
        }
        self._card["context_window"] = noisy_coconut.context_window(options)
        self._card["calls_tools"] = noisy_coconut.calls_tools(options)

    def guarded(self, route: Callable[[Request], Awaitable[Response]]) -> Callable[[Request], Any]:
        async def handle(request: Request) -> Response:
            try:
                self._authorise(request)
                return await route(request)
            except ClientDisconnect:
                return Response(status_code=_HUNG_UP)
            except Exception as error:
                return _failure(error)

        return handle

    def _authorise(self, request: Request) -> None:
        if self._key:
            given = request.headers.get("authorization", "").partition(" ")[2]
            if not secrets.compare_digest(given.encode(), self._key.encode()):
                raise HTTPException(401, "The API key is missing or wrong.")
            return
        # The name matters too: a web page can point its own at this machine.
        forwarded = [host.strip() for host in request.headers.get("x-forwarded-for", "").split(",") if host]
        if not all(
            map(is_loopback, [request.client and request.client.host, request.url.hostname, *forwarded])
        ):
            raise HTTPException(403, f"Without {API_KEY_VARIABLE}, this server answers only on loopback.")

    async def _body(self, request: Request) -> bytes:
        # A web page can post any other type without asking first.
        if not request.headers.get("content-type", "").lower().startswith("application/json"):
            raise HTTPException(415, "Send Content-Type: application/json.")
        body, most = bytearray(), self._limits.limit_body
        async for part in request.stream():
            body += part
            if len(body) > most:
                raise HTTPException(413, f"The request is larger than this server's limit of {most} bytes.")
        return bytes(body)

    async def models(self, _: Request) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def tokenize(self, request: Request) -> Response:
        text = _Text.model_validate_json(await self._body(request)).text
        return _json({"tokens": await asyncio.to_thread(noisy_coconut.token_ids, self._options, text)})

    async def chat(self, request: Request) -> Response:
        body = ChatRequest.model_validate_json(await self._body(request))
        options, asked = body.options(self._options, self._limits), body.request()
        if self.requests >= self._limits.limit_queue:
            raise HTTPException(
                429, f"{self.requests} requests are in hand. Try again.", {"Retry-After": "1"}
            )
        self.requests += 1
        # With the body read, the only thing left to receive is that the client has gone.
        work, gone = (
            asyncio.create_task(noisy_coconut.arun(options, asked)),
            asyncio.ensure_future(request.receive()),
        )
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
        finally:
            self.requests -= 1
            work.cancel()
            gone.cancel()
        whole = completion(work.result(), asked)
        if not body.stream:
            return _json(whole)
        with_usage = bool((body.stream_options or {}).get("include_usage"))
        return Response("".join(events(whole, with_usage=with_usage)), media_type="text/event-stream")


def _json(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def _failure(error: Exception) -> Response:
    """In OpenAI's shape."""
    message, headers, parameter = str(error), None, None
    code = next((code for code, kind in ERRORS.items() if isinstance(error, kind)), None)
    if isinstance(error, RoutingException):
        status, message, headers = error.status_code, error.detail, error.headers
        code = {401: "invalid_api_key", 413: "invalid_prompt", 429: "rate_limit_exceeded"}.get(status)
    elif code:
        status, headers = _STATUS.get(code, 400), {"x-should-retry": "false"}
    else:
        # The error's own text is left out, since it may quote a prompt.
        _log.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        status, message = 500, f"The server failed with {type(error).__name__}."
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        parameter = str(problem["loc"][0]) if problem["loc"] else None
        message = ": ".join(filter(None, [parameter, problem["msg"].removeprefix("Value error, ")]))
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return _json(
        {"error": {"message": message, "type": kind, "param": parameter, "code": code}}, status, headers
    )
