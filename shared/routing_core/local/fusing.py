"""Fewer calls for each layer of a known architecture, with the same arithmetic.

Streaming the weights empties the CPU's caches, so each small operator and each Python call runs cold.
"""

import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor, nn

SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""Sibling layers that are called one after another on one input."""


def trim_operators(network: Any) -> None:
    rotate = _Rotation()
    for module in network.modules():
        # accelerate replaces `forward` on modules that it moves between devices.
        if "forward" in vars(module) or not type(module).__module__.startswith("transformers.models."):
            continue
        if type(module).__name__.endswith("RMSNorm"):
            _fuse_norm(module)
        elif type(module).__name__.endswith(("Attention", "DecoderLayer")):
            module.forward = types.MethodType(_with_rotation(type(module).forward, rotate), module)
    for layer in network.base_model.layers:
        for module in layer.modules():
            # nn.Module looks a child up, and then its hooks, in Python on every call.
            for name, child in module.named_children():
                if not (child._forward_hooks or child._forward_pre_hooks or isinstance(child, nn.ModuleList)):
                    vars(module)[name] = child.forward


def _fuse_norm(module: nn.Module) -> None:
    weight: Any = module.weight
    if hasattr(module, "variance_epsilon"):
        epsilon: Any = module.variance_epsilon
    elif weight.dtype == torch.float32:
        weight, epsilon = 1 + weight, module.eps  # Gemma stores the difference from one.
    else:
        return
    if weight.device.type != "cpu" or weight.dtype != torch.float32:
        module.forward = functools.partial(
            torch.rms_norm, normalized_shape=weight.shape, weight=weight, eps=epsilon
        )
        return
    # On a CPU, torch's own takes six operators.
    width = len(weight)
    floor, scale = torch.tensor((width * epsilon) ** 0.5), weight.detach() * width**0.5
    norm = torch.linalg.vector_norm
    module.forward = lambda states: (states / norm(states, 2, -1, True).hypot_(floor)).mul_(scale)


class _Rotation:
    """Rotary position embedding, with what is the same in every layer worked out once."""

    def __init__(self) -> None:
        self._given: Tensor | None = None

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        half = query.shape[-1] // 2
        if sin is not self._given:
            self._given, self._signed = sin, torch.cat([-sin[..., :half], sin[..., half:]], -1)
        # The pass is one sequence, so the angles broadcast over the heads as they are.
        signed = self._signed
        return (query * cos).addcmul_(query.roll(half, -1), signed), (key * cos).addcmul_(
            key.roll(half, -1), signed
        )


def _with_rotation(forward: Any, rotate: _Rotation) -> Any:
    """The same code with `rotate` as its rotary function, leaving transformers' own for others."""
    code = inspect.unwrap(forward)
    names = code.__globals__
    # Phi-3 can rotate part of a head.
    if not names["__name__"].endswith("phi3"):
        names = {**names, "apply_rotary_pos_emb": rotate}
    copy = types.FunctionType(code.__code__, names, code.__name__, code.__defaults__, code.__closure__)
    copy.__kwdefaults__ = code.__kwdefaults__
    return copy
