"""Prepacked CPU matrix products.

Decoding K paths multiplies a few rows by each weight matrix. `F.linear` repacks the matrix on every such
call; packing it once is several times faster. Both kernels sum in float32.
"""

import functools
import warnings
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

Product = Callable[[Tensor], Tensor]
Packer = Callable[[Tensor, Tensor | None], Product]

# Half the gap between float16's subnormals: all that a bfloat16 weight in range can lose.
_HALF_ROUNDING = 2.0**-25
# Packing needs a float32 copy, so a larger matrix, such as the output head, is packed in pieces.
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


def _fits_half(weight: Tensor) -> bool:
    if weight.dtype in (torch.float16, torch.bfloat16):
        low, high = weight.aminmax()
        return max(-float(low), float(high)) <= torch.finfo(torch.float16).max
    # The first row settles it for weights that were trained in float32.
    return all((part.half() - part).abs_().max() <= _HALF_ROUNDING for part in (weight[:1], weight))


class _Packing:
    def __init__(self, together: Sequence[Sequence[str]], packed: Callable[[Tensor], None]) -> None:
        self._together, self._packed = together, packed
        # One buffer serves every matrix. Many would leave holes between the packed ones that are never freed.
        self._scratch = torch.empty(_PIECE)

    def pack_children(self, module: nn.Module) -> None:
        # State-space mixers read their projections' weights directly.
        if hasattr(module, "conv1d"):
            return
        left = {name: child for name, child in module.named_children() if type(child) is nn.Linear}
        for names in [*self._together, *([name] for name in left)]:
            if all(name in left for name in names) and len({left[name].bias is None for name in names}) == 1:
                linears = [left.pop(name) for name in names]
                for name, linear, product in zip(names, linears, self._products(linears), strict=True):
                    setattr(module, name, PackedLinear(product, linear))
                    self._packed(linear.weight)

    def _products(self, linears: list[nn.Linear]) -> list[Product]:
        """For layers that are called in order on one input. The first call makes the product of them all."""
        biases = [linear.bias.detach().float() for linear in linears if linear.bias is not None]
        multiply = self._product(
            [linear.weight.detach() for linear in linears], torch.cat(biases) if biases else None
        )
        if len(linears) == 1:
            return [multiply]
        sizes, parts = [linear.out_features for linear in linears], deque[Tensor](maxlen=len(linears))

        def first(rows: Tensor) -> Tensor:
            parts.extend(multiply(rows).split_with_sizes(sizes, -1))
            return parts.popleft()

        return [first, *[lambda _: parts.popleft()] * (len(linears) - 1)]

    def _product(self, weights: list[Tensor], bias: Tensor | None) -> Product:
        heights, width = [len(weight) for weight in weights], weights[0].shape[1]
        if sum(heights) * width > _PIECE:
            parts = [part for weight in weights for part in weight.split(_PIECE // width)]
            biases = [None] * len(parts) if bias is None else bias.split([len(part) for part in parts])
            pieces = [self._product([part], own) for part, own in zip(parts, biases, strict=True)]
            return lambda rows: torch.cat([piece(rows) for piece in pieces], -1)
        matrix = self._scratch[: sum(heights) * width].view(-1, width)
        for target, weight in zip(matrix.split(heights), weights, strict=True):
            target.copy_(weight)
        for pack in (_pack_half, _pack_single) if all(map(_fits_half, weights)) else (_pack_single,):
            if _works(pack):
                return pack(matrix, bias)
        return functools.partial(nn.functional.linear, weight=matrix.clone(), bias=bias)


def pack_for_cpu(
    network: nn.Module,
    together: Sequence[Sequence[str]] = (),
    packed: Callable[[Tensor], None] = lambda _: None,
) -> None:
    """Make `network` compute in float32 on packed weights.

    Siblings named in `together` share a product. `packed` gets each weight that has been replaced. None is
    written to, so a network that shares them is unaffected.
    """
    packing = _Packing(together, packed)
    for module in network.modules():
        packing.pack_children(module)
    for module in network.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_floating_point():
                setattr(module, name, nn.Parameter(parameter.detach().float(), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_floating_point():
                setattr(module, name, buffer.float())
