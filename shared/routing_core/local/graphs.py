"""Replaying a decoding step as one CUDA graph, in place of a thousand kernel launches."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from routing_core.local.decoder import Step
from routing_core.local.packed import Feed, PackedNetwork, Pass, has_experts

Replay = Callable[[], list[Step]]

# A capture costs about two plain steps, so it waits for a shape that lasts.
_REPEATS = 3


def can_graph(network: Any) -> bool:
    """Experts, offloading and quantised kernels read values back to the host, which a graph cannot."""
    devices = {parameter.device for parameter in network.parameters()}
    quantised = getattr(network, "is_quantized", False)
    return len(devices) == 1 and devices.pop().type == "cuda" and not (has_experts(network) or quantised)


def record(step: Pass) -> Replay:
    graph, device = torch.cuda.CUDAGraph(), step.tensors[0].device
    with torch.cuda.device(device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = step.run()

    def replay() -> list[Step]:
        graph.replay()
        # The next replay overwrites its outputs.
        return [Step(output.logits.clone(), output.state.clone()) for output in outputs]

    return replay


class GraphedNetwork(PackedNetwork):
    """Keeps the graph of the current batch, until a path ends, a request joins or an arena grows."""

    def __init__(self, network: Any, recorder: Callable[[Pass], Replay] = record) -> None:
        super().__init__(network)
        self._recorder: Callable[[Pass], Replay] | None = recorder
        self._shape: Hashable = None
        self._repeats = 0
        self._recorded: tuple[Pass, Replay] | None = None

    def run(self, feeds: Sequence[Feed]) -> list[Step]:
        segments = [segment for feed in feeds for segment in feed.segments]
        decoding = all(len(segment.outputs) == len(segment.slots) for segment in segments)
        decoding = decoding and not any(feed.alter or feed.layer is not None for feed in feeds)
        shape = tuple((s.arena, s.arena.capacity, len(s.slots)) for s in segments) if decoding else None
        if shape is None or shape != self._shape:
            self._shape, self._repeats, self._recorded = shape, 0, None
        self._repeats += 1
        if self._repeats < _REPEATS or not self._recorder:
            return super().run(feeds)
        step = Pass(self, feeds, whole=True)
        if self._recorded:
            recorded, replay = self._recorded
            for fixed, new in zip(recorded.tensors, step.tensors, strict=True):
                fixed.copy_(new)
            return replay()
        # A pass writes the same slots however often it runs, so the graph can be checked against it.
        expected = step.run()
        try:
            replay = self._recorder(step)
            for got, wanted in zip(replay(), expected, strict=True):
                torch.testing.assert_close(got.logits, wanted.logits, atol=0.25, rtol=0.05)
        except (RuntimeError, AssertionError) as error:
            warnings.warn(f"Decoding without CUDA graphs, which failed here: {error}", stacklevel=1)
            self._recorder = None
            return step.run()
        self._recorded = step, replay
        return expected
