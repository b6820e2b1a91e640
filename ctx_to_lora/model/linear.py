"""The base's frozen linear layers, with a fast CPU path. They apply the adapters of the current scope."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctx_to_lora.model.lora import RoutedLora

ONEDNN_AVX2_MAX_TOKENS = 255


@dataclass
class Scope:
    """The LoRAs that one decoder layer's linear layers apply, and the inputs that they capture. It is thread-local.

    The keys are projections such as "down_proj", without the layer's index, so that layers share compiled graphs.
    """

    loras: dict[str, RoutedLora] = field(default_factory=dict)
    captured_inputs: dict[str, list[Tensor]] = field(default_factory=dict)  # these projections append their inputs

    @contextmanager
    def activate(self) -> Iterator[None]:
        previous = _thread_state.scope
        _thread_state.scope = self
        try:
            yield
        finally:
            _thread_state.scope = previous


class _ThreadState(threading.local):  # torch.compile cannot trace a ContextVar
    def __init__(self) -> None:
        self.scope: Scope | None = None


_thread_state = _ThreadState()


class FrozenLinear(nn.Linear):
    """Shares an `nn.Linear`'s weights, and behaves identically to it outside a `Scope`.

    Inside one, on an x86 CPU, it multiplies through oneDNN, which torch's own float32 `linear` does not use. With
    `prepack` it keeps copies of the weight in oneDNN's layout, which is faster but uses more memory.
    """

    def __init__(self, stock: nn.Linear, name: str, prepack: bool) -> None:
        super().__init__(stock.in_features, stock.out_features, bias=False, device="meta")
        self.weight = stock.weight
        self.bias = stock.bias
        self.name = name
        self.projection = name.rpartition(".")[2]
        self.prepack = prepack
        self.use_onednn = _has_onednn(stock.weight.dtype) and (prepack or stock.weight.dtype == torch.float32)
        # For one or two tokens, torch's own MKL is faster on a Xeon and slower on an EPYC.
        self.mkl_rows = 2 if stock.weight.dtype == torch.float32 and _is_intel() else 0
        # With AVX2 alone, MKL is about a tenth faster once a product is bound by arithmetic.
        is_avx2 = torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX2"
        self.onednn_max_rows = ONEDNN_AVX2_MAX_TOKENS if is_avx2 and stock.weight.dtype == torch.float32 else math.inf

    def forward(self, x: Tensor) -> Tensor:
        scope = _thread_state.scope
        if scope is None:
            return super().forward(x)
        if self.projection in scope.captured_inputs:
            scope.captured_inputs[self.projection].append(x)
        y = _OneDnnLinear.apply(x, self) if x.requires_grad and self._prefers_onednn(x) else self.multiply(x)
        if self.projection in scope.loras:
            y = y + scope.loras[self.projection].compute_update(x)
        return y

    def multiply(self, x: Tensor) -> Tensor:
        """Return the output for `x` [..., in] by the fastest kernel, without adapters. It may record no gradient."""
        if self._prefers_onednn(x):
            return _apply_onednn_linear(x, self.forward_weight, self.bias)
        return F.linear(x, self.weight, self.bias)

    def _prefers_onednn(self, x: Tensor) -> bool:
        is_eager_cpu = x.is_cpu and not torch.compiler.is_compiling()
        return (
            self.use_onednn and is_eager_cpu and self.mkl_rows < x.numel() // self.in_features <= self.onednn_max_rows
        )

    @cached_property
    def forward_weight(self) -> Tensor:
        return self._prepack_weight(self.weight)

    @cached_property
    def backward_weight(self) -> Tensor:
        return self._prepack_weight(self.weight.T)

    def _prepack_weight(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256) if self.prepack else weight


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        return _apply_onednn_linear(x, layer.forward_weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _apply_onednn_linear(grads[0], ctx.layer.backward_weight, None), None


def _apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _is_intel() -> bool:
    return any(word in str(torch.cpu.get_capabilities().get("cpu_name")) for word in ("Intel", "Xeon"))


def _has_onednn(dtype: torch.dtype) -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (dtype == torch.float32 or has_cpu_bfloat16())
    )


def has_cpu_bfloat16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
