"""Linear layers that have the same input, multiplied from one float16 copy of their weights where that is lossless.

On a CPU, a product with few tokens takes as long as reading the weight. A float32 weight that was published in bfloat16
has the same digits in float16 once it is scaled by a power of two, and FBGEMM multiplies and sums it in float32.
"""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ctx_to_lora.model.linear import FrozenLinear

FLOAT16_MAX_TOKENS = 32  # with more, arithmetic takes longer than reading the weights, and oneDNN is faster
FLOAT16_MAX_ERROR = 2.0**-30  # of a row's largest weight: far below float32's rounding, so only underflow passes

Packed = tuple[Any, Tensor]  # FBGEMM's weight and bias, and the factor of their output

# By a group's first layer, so that all the runners of a base share one copy.
_packed_groups: WeakKeyDictionary[FrozenLinear, Packed | None] = WeakKeyDictionary()


class LinearGroup:
    def __init__(self, *linears: FrozenLinear) -> None:
        self.names = [linear.name for linear in linears]
        self.packed = _packed_groups.get(linears[0])
        self._linears = linears
        self._output_sizes = [linear.out_features for linear in linears]

    def compute_outputs(self, x: Tensor) -> Sequence[Tensor]:
        """Return each layer's output for `x` [tokens, in], without adapters or gradients."""
        if self.packed is None or x.shape[0] > FLOAT16_MAX_TOKENS:
            return [linear.multiply(x) for linear in self._linears]
        weight, scale = self.packed
        y = torch.ops.quantized.linear_dynamic_fp16.op(x, weight).mul_(scale)  # `op` skips the checks for tracing
        return y.split_with_sizes(self._output_sizes, 1) if len(self._linears) > 1 else [y]

    def pack_weights(self) -> None:
        """Make the float16 copy, if it is lossless and the base is small enough to have copies of its weights."""
        first = self._linears[0]
        has_fbgemm = first.use_onednn and first.weight.is_cpu and torch.backends.quantized.engine in ("x86", "fbgemm")
        if first not in _packed_groups and has_fbgemm and first.prepack and first.weight.dtype == torch.float32:
            _packed_groups[first] = _pack_float16(self._linears)
        self.packed = _packed_groups.get(first)


def _pack_float16(linears: Sequence[FrozenLinear]) -> Packed | None:
    weight = torch.cat([linear.weight for linear in linears])
    row_maxima = weight.abs().amax(1)
    scale = 2.0 ** (15 - math.frexp(row_maxima.max())[1])
    errors = weight.mul_(scale).half().float().sub_(weight).abs_().amax(1)
    if not (errors <= FLOAT16_MAX_ERROR * scale * row_maxima).all():
        return None
    bias = None if linears[0].bias is None else scale * torch.cat([linear.bias for linear in linears])
    return torch.ops.quantized.linear_prepack_fp16(weight, bias), torch.tensor(1 / scale)
