"""Prepacked CPU matrix products.

Decoding K paths multiplies a few rows by each weight matrix. `F.linear` repacks the matrix on every such
call; packing it once is several times faster. Both kernels sum in float32.
"""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

Product = Callable[[Tensor], Tensor]
Packer = Callable[[Tensor, Tensor | None], Product]

# Half the gap between float16's subnormals: all that a bfloat16 weight in range can lose.
_HALF_ROUNDING = 2.0**-25


class PackedLinear(nn.Module):
    def __init__(self, product: Product, like: nn.Linear) -> None:
        super().__init__()
        self.product = product
        self.in_features, self.out_features = like.in_features, like.out_features
        # Some architectures ask a layer's weight for its type and device.
        self.weight = torch.empty(0)

    def forward(self, rows: Tensor) -> Tensor:
        return self.product(rows)


def _pack_half(weight: Tensor, bias: Tensor | None) -> Product:
    with warnings.catch_warnings(action="ignore"):
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda rows: multiply(rows, packed)


def _pack_single(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 5)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda rows: multiply(rows, packed, bias, "none", [], "")


@functools.cache
def _works(pack: Packer) -> bool:
    """Neither kernel is in every build of torch or runs on every CPU."""
    weight, rows = torch.arange(128.0).reshape(8, 16), torch.ones(2, 1, 16)
    try:
        return torch.allclose(pack(weight, None)(rows), rows @ weight.T)
    except (AttributeError, RuntimeError):
        return False


def _packed(linear: nn.Linear) -> PackedLinear | None:
    weight = linear.weight.detach().float().contiguous()
    bias = None if linear.bias is None else linear.bias.detach().float()
    fits_half = weight.half().float().sub_(weight).abs_().max() <= _HALF_ROUNDING
    for pack in (_pack_half, _pack_single) if fits_half else (_pack_single,):
        if _works(pack):
            return PackedLinear(pack(weight, bias), linear)
    return None


def pack_for_cpu(network: nn.Module) -> None:
    """Make `network` compute in float32 on packed weights.

    Tensors are replaced, never written to, so a network that shares them is unaffected.
    """
    for module in list(network.modules()):
        # State-space mixers read their projections' weights directly.
        reads_weights = hasattr(module, "conv1d")
        for name, child in module.named_children():
            if type(child) is nn.Linear and not reads_weights and (packed := _packed(child)):
                setattr(module, name, packed)
    for module in network.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_floating_point():
                setattr(module, name, nn.Parameter(parameter.detach().float(), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_floating_point():
                setattr(module, name, buffer.float())
