"""Making the K calls to someone else's model at once."""

import asyncio
import contextvars
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from routing_core.errors import DependentSamplesError
from routing_core.options import RoutingOptions
from routing_core.poll import Outcome, Poll
from routing_core.sample import Sample


@dataclass
class Source:
    """A model with its prompt. Each function takes a number of replies, which is 1 unless `takes_n`."""

    draw: Callable[[int], list[Sample]]
    adraw: Callable[[int], Awaitable[list[Sample]]]
    question: str | None
    settings: dict[str, Any]
    takes_n: bool = False
    """One call can give several replies, so that the prompt is paid for once."""
    on_n_failed: Callable[[], None] = field(default=lambda: None)


class _Round:
    """The calls that a poll still needs. The threaded and the async driver share it."""

    def __init__(self, source: Source, options: RoutingOptions) -> None:
        settings = {**source.settings, "max_new_tokens": options.tokens_per_path}
        self.poll = Poll(options, source.question, "routing", settings)
        self._source, self._timeout = source, options.timeout
        # Replies to one call arrive together, so none could be stopped early.
        self._together = source.takes_n and not options.early_stop
        self._owed: list[int] = []

    def next_calls(self) -> list[list[int]]:
        """The paths that each call is to fill."""
        paths, self._owed = self._owed or list(self.poll.next_paths()), []
        return [paths] if paths and self._together else [[index] for index in paths]

    def deadline(self) -> float | None:
        return None if self._timeout is None else time.monotonic() + self._timeout

    def record(self, paths: list[int], result: list[Sample] | BaseException) -> None:
        if isinstance(result, BaseException):
            if isinstance(result, DependentSamplesError) or not isinstance(result, Exception):
                raise result
            rejected = getattr(result, "status_code", 400) in (400, 422)
            result = [Sample(finish_reason="error", error=result)] if len(paths) == 1 else []
        else:
            rejected = True
        for index, sample in zip(paths, result, strict=False):
            self.poll.add(index, sample)
        if len(paths) > max(len(result), 1):
            # The backend ignored n, or failed. Separate calls make up the rest.
            self._owed, self._together = paths[len(result) :], False
            if rejected:
                self._source.on_n_failed()
        elif not result:
            self.poll.add(paths[0], Sample())


def _remaining(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)


def sample(source: Source, options: RoutingOptions) -> Outcome:
    state = _Round(source, options)
    while calls := state.next_calls():
        deadline = state.deadline()
        for paths, result in _in_threads(source, list(calls), deadline):
            calls.remove(paths)
            state.record(paths, result)
            if state.poll.settled():
                return state.poll.close()
        if calls:
            state.poll.expire()
    return state.poll.close()


def _in_threads(
    source: Source, calls: list[list[int]], deadline: float | None
) -> Iterator[tuple[list[int], list[Sample] | BaseException]]:
    """A blocking call cannot be interrupted. Its thread is a daemon, so one that hangs holds nothing up."""
    finished: queue.SimpleQueue[tuple[list[int], list[Sample] | BaseException]] = queue.SimpleQueue()

    def call(paths: list[int]) -> None:
        try:
            finished.put((paths, source.draw(len(paths))))
        except BaseException as error:
            finished.put((paths, error))

    for paths in calls:
        threading.Thread(target=contextvars.copy_context().run, args=(call, paths), daemon=True).start()
    for _ in calls:
        try:
            yield finished.get(timeout=_remaining(deadline))
        except queue.Empty:
            return


async def in_thread(draw: Callable[[int], list[Sample]], n: int) -> list[Sample]:
    """For a model with no true async call. The loop's own executor is too small to run K calls at once."""
    pool = ThreadPoolExecutor(max_workers=1)
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, contextvars.copy_context().run, draw, n)
    finally:
        pool.shutdown(wait=False)


async def asample(source: Source, options: RoutingOptions) -> Outcome:
    state = _Round(source, options)
    # Counting can run an entailment or embedding model, which must not block the loop.
    while calls := await asyncio.to_thread(state.next_calls) if options.adaptive else state.next_calls():
        deadline = state.deadline()
        running = {asyncio.ensure_future(source.adraw(len(paths))): paths for paths in calls}
        try:
            while running:
                done, _ = await asyncio.wait(
                    running, timeout=_remaining(deadline), return_when="FIRST_COMPLETED"
                )
                for task in done:
                    state.record(running.pop(task), task.exception() or task.result())
                if not done:
                    state.poll.expire()
                if not done or (options.early_stop and await asyncio.to_thread(state.poll.settled)):
                    break
        finally:
            for task in running:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return await asyncio.to_thread(state.poll.close)
