"""Either method on a model in this process, or behind `routing serve`."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from routing_core import remote
from routing_core.conversation import Request
from routing_core.native import release_idle_threads
from routing_core.options import LocalOptions
from routing_core.poll import Outcome
from routing_core.verdict import Verdict

Progress = Callable[[int, int], None]
"""Called with the number of paths finished and of tokens written."""

MOST_WAITING = 64
# Requests queue for the model here, and not in the loop's own executor, which they would starve.
_waiting = ThreadPoolExecutor(max_workers=MOST_WAITING, thread_name_prefix="routing")


class NoisyCoconut:
    """Branches k paths with noise in latent space, votes, and abstains without a strict majority.

    `options` are the fields of `LocalOptions`. The model loads on first use, once for the process.
    """

    def __init__(self, model: Any = None, k: int | None = None, **options: Any) -> None:
        self.options = LocalOptions(model=model, **({} if k is None else {"k": k}), **options)

    def generate(
        self, prompt: str | Sequence[Mapping[str, Any]], seed: int | None = None, **request: Any
    ) -> Verdict:
        """`request` may hold `tools` and `tool_choice` in OpenAI's shape, or a JSON `schema`."""
        return run(self._seeded(seed), Request.of(prompt, **request)).verdict

    async def agenerate(
        self, prompt: str | Sequence[Mapping[str, Any]], seed: int | None = None, **request: Any
    ) -> Verdict:
        return (await arun(self._seeded(seed), Request.of(prompt, **request))).verdict

    @property
    def model_name(self) -> str:
        return self.options.model_name

    async def averdict(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Verdict:
        """For an evaluation, which asks every model class in this way."""
        return (await arun(self.options.as_options(LocalOptions, **options), Request.of(messages))).verdict

    def _seeded(self, seed: int | None) -> LocalOptions:
        return self.options if seed is None else self.options.as_options(LocalOptions, seed=seed)


def run(
    options: LocalOptions,
    request: Request,
    progress: Progress | None = None,
    cancelled: threading.Event | None = None,
) -> Outcome:
    if options.base_url:
        return _reported(remote.run(options, request), progress)

    from routing_core.local.generation import Generation

    return Generation(options, request, progress, cancelled or threading.Event()).run()


async def arun(options: LocalOptions, request: Request, progress: Progress | None = None) -> Outcome:
    if options.base_url:
        return await asyncio.to_thread(_reported, await remote.arun(options, request), progress)
    cancelled = threading.Event()
    release_idle_threads()
    try:
        return await asyncio.get_running_loop().run_in_executor(
            _waiting, run, options, request, progress, cancelled
        )
    finally:
        cancelled.set()


def run_many(options: LocalOptions, requests: Sequence[Request]) -> list[Outcome]:
    """At once, so that they share the model's passes. If one fails, the rest are cancelled."""
    if len(requests) == 1:
        return [run(options, requests[0])]
    cancelled = threading.Event()
    try:
        return list(_waiting.map(lambda request: run(options, request, None, cancelled), requests))
    finally:
        cancelled.set()


async def arun_many(options: LocalOptions, requests: Sequence[Request]) -> list[Outcome]:
    tasks = [asyncio.create_task(arun(options, request)) for request in requests]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _reported(outcome: Outcome, progress: Progress | None) -> Outcome:
    if progress:
        progress(outcome.verdict.paths_run, outcome.verdict.usage.output_tokens)
    return outcome


def context_window(options: LocalOptions) -> int | None:
    """Loads the model's configuration, but not its weights."""
    if options.base_url:
        return remote.describe(options).get("context_window")

    from routing_core.local.loading import load

    return load(options).context_window


def token_ids(options: LocalOptions, text: str) -> list[int]:
    if options.base_url:
        return remote.token_ids(options, text)

    from routing_core.local.loading import load

    model = load(options)
    with model.encoding:
        return list(model.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def calls_tools(options: LocalOptions) -> bool:
    if options.base_url:
        return bool(remote.describe(options).get("calls_tools"))

    from routing_core.local.loading import load
    from routing_core.local.prompts import renders_tools

    model = load(options)
    with model.encoding:
        return renders_tools(model.tokenizer)
