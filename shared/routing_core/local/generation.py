"""One request to a local model, from its prompt to its verdict."""

import dataclasses
import math
import threading
import time
from concurrent.futures import CancelledError
from typing import Any

import numpy as np
import torch

from routing_core.conversation import Request
from routing_core.errors import ModelLoadError, PromptTooLongError
from routing_core.local import latent, tools
from routing_core.local.decoder import Decoder
from routing_core.local.grammar import Grammar
from routing_core.local.loading import load
from routing_core.local.paths import RunningPath, Writer
from routing_core.local.prompts import encode
from routing_core.noisy_coconut import Progress
from routing_core.options import DEFAULT_MAX_NEW_TOKENS, LocalOptions
from routing_core.poll import Outcome, Poll

# The options that change how often an answer is right, and so tie a calibrator to them.
_SETTINGS = {"method", "temperature", "top_p", "latent_steps", "placement", "markers", "feedback"}
_SETTINGS |= {"feedback_layer", "noise_scale", "noise_unit", "noise_schedule", "noise_decay", "noise_ewma"}


class Generation:
    def __init__(
        self, options: LocalOptions, request: Request, progress: Progress | None, cancelled: threading.Event
    ) -> None:
        self._model = model = load(options)
        self._options = options = _with_feedback_layer(options, model.config)
        self._request, self._progress, self._cancelled = request, progress, cancelled
        limit = options.tokens_per_path or DEFAULT_MAX_NEW_TOKENS
        settings = {"model": model.name, "max_new_tokens": limit}
        settings |= {name: getattr(options, name) for name in sorted(_SETTINGS)}
        majority = options.method == "noisy_coconut"
        self._poll = Poll(options, request.question, options.method, settings, majority=majority)
        self._prompt = encode(model.tokenizer, request, options.placement if options.latent_steps else None)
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
        self._deadline = math.inf
        self._paths: list[RunningPath] = []
        self._trajectories: list[torch.Tensor] = []

    def run(self) -> Outcome:
        while indices := self._poll.next_paths():
            with self._model.lock, torch.inference_mode():
                network = self._model.network()
                self._deadline = time.monotonic() + (self._options.timeout or math.inf)
                try:
                    self._decode(network, indices)
                except TimeoutError:
                    self._poll.expire()
        spread = latent.diversity(torch.cat(self._trajectories, dim=1)) if self._trajectories else None
        return self._poll.close(diversity=spread)

    def _decode(self, network: Any, indices: range) -> None:
        options, prompt = self._options, self._prompt
        paths = [RunningPath(index, np.random.default_rng([self._seed, index])) for index in indices]
        self._paths += paths
        decoder = Decoder(network, self._checkpoint)
        step, trajectory = latent.branch(decoder, prompt, options, [path.stream for path in paths])
        if trajectory is not None:
            self._trajectories.append(trajectory)
        writer = Writer(
            network, self._model.tokenizer, options, self._limit, [*prompt.stop, *(options.stop or ())]
        )
        if self._grammar:
            for path in paths:
                path.matcher = self._grammar.matcher(
                    self._model.tokenizer, step.logits.shape[-1], writer.ends
                )
        running = {path.index: path for path in paths}
        try:
            for path in writer.write(decoder, step, paths, self._report):
                self._record(writer, running.pop(path.index), first=path is paths[0])
                if self._poll.settled():
                    break
        finally:
            for path in running.values():
                self._record(writer, dataclasses.replace(path, finish_reason=None), first=path is paths[0])

    def _record(self, writer: Writer, path: RunningPath, *, first: bool) -> None:
        # The paths of one batch share one reading of the prompt.
        sample = writer.sample(path, len(self._prompt) if first else 0)
        self._poll.add(path.index, tools.with_tool_calls(sample, self._request))

    def _report(self) -> None:
        if self._progress:
            finished = sum(path.finish_reason is not None for path in self._paths)
            self._progress(finished, sum(len(path.tokens) for path in self._paths))

    def _checkpoint(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError
        if time.monotonic() > self._deadline:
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
