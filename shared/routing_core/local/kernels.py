"""Prepacked CPU matrix products.

Decoding K paths multiplies a few rows by each weight matrix. `F.linear` repacks the matrix on every such
call; packing it once is several times faster. Both kernels sum in float32.
"""

import functools
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

Product = Callable[[Tensor], Tensor]
Packer = Callable[[Tensor, Tensor | None], Product]

# Half the gap between float16's subnormals: all that a bfloat16 weight in range can lose.
_HALF_ROUNDING = 2.0**-25
# Packing takes several float32 copies, so a larger matrix, such as the output head, is packed in pieces.
_PIECE = 2**24


class PackedLinear(nn.Module):
    def __init__(self, product: Product, like: nn.Linear) -> None:
        super().__init__()
        self.forward = product
        self.in_features, self.out_features = like.in_features, like.out_features
        # Some architectures ask a layer's weight for its type and device.
        self.weight = torch.empty(0)


class StoredEmbedding(nn.Module):
    """Gives float32 rows of a table that stays in the type it was stored in."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight.detach()

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float()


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


def _product(weight: Tensor, bias: Tensor | None) -> Product:
    if weight.numel() > _PIECE:
        rows = _PIECE // weight.shape[1] // 64 * 64
        biases = itertools.repeat(None) if bias is None else bias.split(rows)
        pieces = [_product(*piece) for piece in zip(weight.split(rows), biases, strict=False)]
        return lambda rows: torch.cat([piece(rows) for piece in pieces], -1)
    weight, bias = weight.float().contiguous(), None if bias is None else bias.float()
    fits_half = weight.half().float().sub_(weight).abs_().max() <= _HALF_ROUNDING
    for pack in (_pack_half, _pack_single) if fits_half else (_pack_single,):
        if _works(pack):
            return pack(weight, bias)
    return lambda rows: nn.functional.linear(rows, weight, bias)


def _products(linears: list[nn.Linear]) -> list[Product]:
    """For layers that are called in order on one input. The first call makes the product of them all."""
    biases = [linear.bias.detach() for linear in linears if linear.bias is not None]
    if len(linears) == 1:
        return [_product(linears[0].weight.detach(), biases[0] if biases else None)]
    multiply = _product(torch.cat([each.weight.detach() for each in linears]), torch.cat(biases) if biases else None)
    sizes, parts = [linear.out_features for linear in linears], deque[Tensor](maxlen=len(linears))

    def first(rows: Tensor) -> Tensor:
        parts.extend(multiply(rows).split_with_sizes(sizes, -1))
        return parts.popleft()

    return [first, *[lambda _: parts.popleft()] * (len(linears) - 1)]


def _pack_children(module: nn.Module, together: Sequence[Sequence[str]]) -> None:
    # State-space mixers read their projections' weights directly.
    if hasattr(module, "conv1d"):
        return
    left = {name: child for name, child in module.named_children() if type(child) is nn.Linear}
    for names in [*together, *([name] for name in left)]:
        if all(name in left for name in names) and len({left[name].bias is None for name in names}) == 1:
            linears = [left.pop(name) for name in names]
            for name, linear, product in zip(names, linears, _products(linears), strict=True):
                setattr(module, name, PackedLinear(product, linear))


def pack_for_cpu(network: nn.Module, together: Sequence[Sequence[str]] = ()) -> None:
    """Make `network` compute in float32 on packed weights. Siblings named in `together` share a product.

    Tensors are replaced, never written to, so a network that shares them is unaffected.
    """
    for module in network.modules():
        _pack_children(module, together)
    for module in network.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_floating_point():
                setattr(module, name, nn.Parameter(parameter.detach().float(), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_floating_point():
                setattr(module, name, buffer.float())
