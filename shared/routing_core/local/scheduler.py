"""One thread for each model, which merges concurrent requests into shared passes."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from routing_core.local.decoder import Decoder, Step, Steps
from routing_core.local.engine import Engine
from routing_core.local.packed import Feed
from routing_core.native import release_idle_threads, return_free_memory

# Bounds the time of a pass, which every running request waits for.
_MOST_PATHS = 160
# The thread outlasts a pause between calls, so that they reuse the memory it has freed.
_IDLE_SECONDS = 10


@dataclass(eq=False)
class Job:
    work: Callable[[Any, Decoder], Steps[None]]
    """Takes the network and a new decoder. It may also yield a Future, to wait for that."""
    paths: int
    slots: int
    """The most tokens that it can come to hold."""
    check: Callable[[], None]
    """Raises to end the job, whether it is running or in the queue."""
    done: Future[None] = field(default_factory=Future)
    steps: Steps[None] | None = None
    waits_for: Any = None


class Scheduler:
    """Its thread ends when idle. A job that fails or is cancelled ends alone."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._queue: deque[Job] = deque()
        self._running: list[Job] = []
        self._lock, self._changed = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def submit(self, job: Job) -> Future[None]:
        release_idle_threads()
        with self._lock:
            # A forked process has the object, but not the thread.
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._serve, name="routing-scheduler", daemon=False)
                self._thread.start()
            self._queue.append(job)
        self._changed.set()
        return job.done

    def _serve(self) -> None:
        with torch.inference_mode():
            while self._serve_one_turn():
                pass
        return_free_memory()

    def _serve_one_turn(self) -> bool:
        """A call of its own, so that an idle thread holds on to no request."""
        if not (jobs := self._next_jobs()):
            return False
        try:
            self._turn(jobs)
        except BaseException as error:  # No caller may be left waiting.
            for job in jobs:
                self._end(job, error)
        return True

    def _next_jobs(self) -> list[Job]:
        """None once the thread has been idle for a while, or the program is ending."""
        deadline = time.monotonic() + _IDLE_SECONDS
        while True:
            self._changed.clear()
            with self._lock:
                if jobs := [*self._running, *self._queue]:
                    return jobs
                if time.monotonic() > deadline or not threading.main_thread().is_alive():
                    self._thread = None
                    return []
            release_idle_threads()
            self._changed.wait(0.1)

    def _turn(self, jobs: list[Job]) -> None:
        for job in jobs:
            try:
                job.check()
            except Exception as error:
                self._end(job, error)
        while self._queue and self._fits(self._queue[0]):
            with self._lock:
                job = self._queue.popleft()
                self._running.append(job)
            job.steps = job.work(self.engine.network, self.engine.decoder())
        ready = [
            job for job in self._running if not isinstance(job.waits_for, Future) or job.waits_for.done()
        ]
        for job in ready:
            if not isinstance(job.waits_for, Feed):
                self._advance(job, None)
        if feeding := [job for job in self._running if isinstance(job.waits_for, Feed)]:
            self._pass(feeding)
        if self._running and not ready:
            self._changed.wait(0.1)

    def _fits(self, job: Job) -> bool:
        together = [*self._running, job]
        # A plain decoder shares no pass, and holds the prompt for each path.
        slots = sum(each.slots * (1 if self.engine.packed else each.paths) for each in together)
        return not self._running or (
            slots <= self.engine.slots and sum(each.paths for each in together) <= _MOST_PATHS
        )

    def _pass(self, jobs: list[Job]) -> None:
        assert self.engine.packed
        steps: list[Step] = []
        try:
            steps = self.engine.packed.run([job.waits_for for job in jobs])
        except Exception as error:
            self.engine.prefixes.clear()
            if len(jobs) == 1:
                self._end(jobs[0], error)
                return
        for index, job in enumerate(jobs):
            if steps:
                self._advance(job, steps[index])
            else:
                # Running each alone shows whose fault it was, and needs less memory.
                self._pass([job])

    def _advance(self, job: Job, result: Step | None) -> None:
        assert job.steps
        try:
            job.waits_for = job.steps.send(result)
        except StopIteration:
            self._end(job, None)
        except Exception as error:
            self._end(job, error)
        if isinstance(job.waits_for, Future):
            job.waits_for.add_done_callback(lambda _: self._changed.set())

    def _end(self, job: Job, error: BaseException | None) -> None:
        if job.done.done():
            return
        with self._lock:
            (self._running if job in self._running else self._queue).remove(job)
        if job.steps:
            job.steps.close()
        job.steps = job.waits_for = None
        if error:
            job.done.set_exception(error)
        else:
            job.done.set_result(None)
