"""One request to a local model, from its prompt to its verdict."""

import dataclasses
import functools
import queue
import threading
import time
from concurrent.futures import CancelledError, Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routing_core.conversation import Request
from routing_core.errors import ModelLoadError, PromptTooLongError
from routing_core.independence import warn_of_repeats
from routing_core.local import latent, tools
from routing_core.local.decoder import Decoder, Steps
from routing_core.local.grammar import Grammar
from routing_core.local.loading import load
from routing_core.local.packed_decoder import PATHS_PER_ARENA
from routing_core.local.paths import RunningPath, Writer
from routing_core.local.prompts import encode
from routing_core.local.scheduler import Job
from routing_core.noisy_coconut import Progress
from routing_core.options import DEFAULT_MAX_NEW_TOKENS, LocalOptions
from routing_core.poll import Outcome, Poll

# The options that change how often an answer is right, and so tie a calibrator to them.
_SETTINGS = {"method", "temperature", "top_p", "latent_steps", "placement", "markers", "feedback"}
_SETTINGS |= {"feedback_layer", "noise_scale", "noise_unit", "noise_schedule", "noise_decay", "noise_ewma"}
_PROGRESS_SECONDS = 0.2


class Generation:
    def __init__(
        self, options: LocalOptions, request: Request, progress: Progress | None, cancelled: threading.Event
    ) -> None:
        self._model = model = load(options)
        self._options = options = _with_feedback_layer(options, model.config)
        warn_of_repeats(options)
        self._request, self._progress, self._cancelled = request, progress, cancelled
        limit = options.tokens_per_path or DEFAULT_MAX_NEW_TOKENS
        settings = {"model": model.name, "max_new_tokens": limit}
        settings |= {name: getattr(options, name) for name in sorted(_SETTINGS)}
        majority = options.method == "noisy_coconut"
        self._poll = Poll(options, request.question, options.method, settings, majority=majority)
        placement = options.placement if options.latent_steps else None
        with model.encoding:
            self._prompt = encode(model.tokenizer, request, placement)
        schema = tools.required_schema(request)
        self._grammar = None if schema is None else Grammar(schema)
        needed, window = len(self._prompt) + latent.positions_added(options), model.context_window
        if window and needed >= window:
            raise PromptTooLongError(
                f"The prompt takes {needed} tokens, which leaves no room for a reply in the {window}-token "
                f"context window of {model.name!r}. Shorten it."
            )
        self._limit = min(limit, window - needed) if window else limit
        self._seed: Any = np.random.SeedSequence(options.seed).entropy
        self._needed = needed
        self._deadline: float | None = None
        self._abandoned = False
        self._ended: queue.SimpleQueue[tuple[RunningPath, Future[bool]] | None] = queue.SimpleQueue()
        self._paths: list[RunningPath] = []
        self._trajectories: list[NDArray[np.float32]] = []

    def run(self) -> Outcome:
        try:
            while indices := self._poll.next_paths():
                self._run_round(indices)
        finally:
            self._abandoned = True
        spread = latent.diversity(np.concatenate(self._trajectories, axis=1)) if self._trajectories else None
        return self._poll.close(diversity=spread)

    def _run_round(self, indices: range) -> None:
        """Counting votes and calling back stay in the caller's thread, where they hold up no one else."""
        paths = [RunningPath(index, np.random.default_rng([self._seed, index])) for index in indices]
        self._paths += paths
        self._deadline = None
        slots = self._needed * -(-len(paths) // PATHS_PER_ARENA) + len(paths) * self._limit
        job = Job(functools.partial(self._decode, paths), len(paths), slots, self._check)
        done = self._model.scheduler().submit(job)
        done.add_done_callback(lambda _: self._ended.put(None))
        running = {path.index: path for path in paths}
        while ended := self._next_ended():
            path, stop = ended
            self._record(running.pop(path.index), first=path is paths[0])
            stop.set_result(self._poll.settled())
        for path in running.values():
            if path.tokens:
                self._record(dataclasses.replace(path, finish_reason=None), first=path is paths[0])
        try:
            done.result()
        except TimeoutError:
            self._poll.expire()

    def _next_ended(self) -> tuple[RunningPath, Future[bool]] | None:
        while True:
            try:
                return self._ended.get(timeout=_PROGRESS_SECONDS)
            except queue.Empty:
                pass
            finally:
                self._report()

    def _decode(self, paths: list[RunningPath], network: Any, decoder: Decoder) -> Steps[None]:
        """Runs in the scheduler's thread."""
        options, prompt, tokenizer = self._options, self._prompt, self._model.tokenizer
        self._deadline = options.timeout and time.monotonic() + options.timeout
        self._writer = Writer(network, tokenizer, options, self._limit, [*prompt.stop, *(options.stop or ())])
        step, trajectory = yield from latent.branch(decoder, prompt, options, [path.stream for path in paths])
        if trajectory is not None:
            self._trajectories.append(trajectory.numpy())
        if self._grammar:
            for path in paths:
                path.matcher = self._grammar.matcher(tokenizer, step.logits.shape[-1], self._writer.ends)
        yield from self._writer.write(decoder, step, paths, prompt.before, self._hand_over)

    def _hand_over(self, path: RunningPath) -> Steps[bool]:
        stop: Future[bool] = Future()
        self._ended.put((path, stop))
        if not self._options.early_stop:
            return False
        # Waiting for the count keeps a seeded verdict the same however the threads run.
        yield stop
        return stop.result()

    def _record(self, path: RunningPath, *, first: bool) -> None:
        # The paths of one batch share one reading of the prompt.
        sample = self._writer.sample(path, len(self._prompt) if first else 0)
        self._poll.add(path.index, tools.with_tool_calls(sample, self._request))

    def _report(self) -> None:
        if self._progress:
            finished = sum(path.finish_reason is not None for path in self._paths)
            self._progress(finished, sum(len(path.tokens) for path in self._paths))

    def _check(self) -> None:
        if self._abandoned or self._cancelled.is_set():
            raise CancelledError
        if self._deadline and time.monotonic() > self._deadline:
            raise TimeoutError


def _with_feedback_layer(options: LocalOptions, config: Any) -> LocalOptions:
    if options.feedback != "raw":
        return options
    layers, layer = config.get_text_config().num_hidden_layers, options.feedback_layer
    if layer is None:
        # The paper's authors found that gpt-oss cannot read its own last layer.
        layer = 1 if config.model_type == "gpt_oss" else -1
    if not -layers <= layer <= layers:
        raise ModelLoadError(f"feedback_layer={layer} is out of range: the model has {layers} layers.")
    return options.model_copy(update={"feedback_layer": layer})
