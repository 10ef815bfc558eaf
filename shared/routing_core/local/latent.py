"""NoisyCoconut's latent steps: Equations 1 to 5 of its paper."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.distance import pdist
from torch import Tensor

from routing_core.local.decoder import Decoder, Step, Steps
from routing_core.local.prompts import Prompt
from routing_core.options import LocalOptions


class Noise:
    """Perturbs each path's state, one step a call, and keeps the trajectory."""

    def __init__(self, options: LocalOptions, streams: Sequence[np.random.Generator]) -> None:
        self._options = options
        self._streams = streams
        self._mean_norm: Tensor | None = None
        self.trajectory: list[Tensor] = []

    def __call__(self, state: Tensor) -> Tensor:
        options, step = self._options, len(self.trajectory)
        noisy = state.float().expand(len(self._streams), -1)
        if step == 0 or options.noise_schedule != "first":
            norm = noisy.norm(dim=-1, keepdim=True)
            sigma = options.noise_scale * math.exp(-options.noise_decay * step) * torch.ones_like(norm)
            if options.noise_schedule == "adaptive":
                previous = norm if self._mean_norm is None else self._mean_norm
                self._mean_norm = options.noise_ewma * previous + (1 - options.noise_ewma) * norm
                sigma = sigma * norm / self._mean_norm
            draws = np.stack([stream.standard_normal(noisy.shape[-1]) for stream in self._streams])
            noise = torch.from_numpy(draws).float().to(noisy.device)
            if options.noise_unit == "relative":
                noise = noise / noise.norm(dim=-1, keepdim=True) * norm
            noisy = noisy + sigma * noise
        self.trajectory.append(noisy)
        return noisy.to(state.dtype)


def diversity(trajectories: NDArray[np.float32]) -> float:
    """The mean distance between two paths at the same step, for `[steps, paths, width]` (Eq. 5)."""
    if trajectories.shape[1] < 2:
        return 0.0
    return float(np.mean([pdist(states) for states in trajectories]))


def positions_added(options: LocalOptions) -> int:
    return options.latent_steps + (2 if options.latent_steps and options.markers else 0)


def branch(
    decoder: Decoder, prompt: Prompt, options: LocalOptions, streams: Sequence[np.random.Generator]
) -> Steps[tuple[Step, Tensor | None]]:
    """Read the prompt once and fork it into a path for each stream.

    Returns the step from which replies are sampled, and the latent trajectories if there are any.
    """
    paths = len(streams)
    if not options.latent_steps:
        rest = yield from decoder.read(prompt.before + prompt.after)
        step = yield from decoder.feed(torch.tensor([rest]))
        decoder.fork(paths)
        return Step(step.logits.expand(paths, -1), step.state.expand(paths, -1)), None

    rest = yield from decoder.read(prompt.before)
    inputs, after = decoder.embed(rest), decoder.embed(prompt.after)
    if options.markers:
        start, end = (marker.to(after) for marker in _markers(decoder, prompt.vocabulary))
        inputs, after = torch.cat([inputs, start]), torch.cat([end, after])
    inputs = inputs[None]
    noise = Noise(options, streams)
    fillers = prompt.fillers.to(decoder.device)
    table = decoder.embed(fillers)
    for index in range(options.latent_steps):
        if options.feedback == "soft":
            step = yield from decoder.feed(inputs, alter=noise)
            fed = step.logits[:, fillers.to(step.logits.device)].softmax(-1).to(table) @ table
        else:
            fed = noise((yield from decoder.feed(inputs, layer=options.feedback_layer)).state)
        if index == 0:
            decoder.fork(paths)
        inputs = fed[:, None].to(after)
    step = yield from decoder.feed(torch.cat([inputs, after.expand(paths, -1, -1)], dim=1))
    return step, torch.stack(noise.trajectory).cpu()


def _markers(decoder: Decoder, vocabulary: int) -> list[Tensor]:
    """The embeddings that the authors' start and end tokens get, without resizing anyone's model.

    They add three tokens and train none. Those land on spare rows where the table has them; otherwise
    transformers starts each new row at the table's mean.
    """
    rows = (vocabulary + 1, vocabulary + 2)
    return [decoder.embed([row]) if row < len(decoder.table) else decoder.mean_embedding() for row in rows]
