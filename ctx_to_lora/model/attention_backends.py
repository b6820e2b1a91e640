"""Selecting an attention backend: the fastest one that agrees with the portable one on this device."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.model.attention import KernelSpec, PackedAttention, PortableAttention, Settings
from ctx_to_lora.model.flash_attention import FlashAttention2, FlashAttention3, FlashAttention4
from ctx_to_lora.model.flex_attention import FlexAttention
from ctx_to_lora.model.layout import Layout

log = logging.getLogger(__name__)

Backend = type[PackedAttention]

MAX_RELATIVE_ERROR = 0.05  # bfloat16 rounding gives about 0.01; an ignored soft cap or window gives over 0.3
CHECK_WINDOW = 16


def list_backends(name: str, device: torch.device, dtype: torch.dtype) -> list[Backend]:
    """The backends that `model.attention=name` allows for a model on `device` in `dtype`, fastest first."""
    if name == "portable":
        return [PortableAttention]
    if name == "flex":
        require(device.type == "cuda", "model.attention=flex needs CUDA. Use model.attention=auto.")
        return [FlexAttention]
    is_cuda_bfloat16 = device.type == "cuda" and dtype == torch.bfloat16
    flash_backends: list[Backend] = [
        backend
        for backend in (FlashAttention4, FlashAttention3, FlashAttention2)
        if is_cuda_bfloat16
        and torch.cuda.get_device_capability(device)[0] in backend.compute_capabilities
        and backend.is_installed()
    ]
    if name == "flash":
        require(
            flash_backends,
            "model.attention=flash needs CUDA, bfloat16 and a flash-attn for this GPU. Use model.attention=auto.",
        )
        return flash_backends
    return [*flash_backends, FlexAttention, PortableAttention] if is_cuda_bfloat16 else [PortableAttention]


def select_backend(backends: Sequence[Backend], spec: KernelSpec, backward: bool) -> Backend:
    """The first of `backends` that runs and agrees with the portable backend. Each one that is skipped is logged.

    Args:
        backends: The candidates, in order of preference.
        spec: The model's attention shapes and settings.
        backward: Whether the gradients are checked too.
    """
    failure = None
    for backend in backends:
        if failure:
            log.warning("%s Falling back to %s.", failure, backend.__name__)
        if backend is PortableAttention:
            return backend
        try:
            error = measure_backend_error(backend, spec, backward)
        except Exception as exception:  # import, compilation and launch errors have no common type
            summary = str(exception).strip().partition("\n")[0]
            failure = f"{backend.__name__} failed on {spec.device} ({type(exception).__name__}: {summary})."
            continue
        if error <= MAX_RELATIVE_ERROR:
            return backend
        failure = f"{backend.__name__} differs from portable attention on {spec.device} (relative error {error:.2f})."
    raise CtxToLoraError(f"{failure} Use model.attention=auto.")


def measure_backend_error(backend: Backend, spec: KernelSpec, backward: bool) -> float:
    """The largest relative error of the output, and with `backward` of the gradients, from portable float32."""
    dtypes_by_backend: list[tuple[Backend, torch.dtype]] = [(backend, spec.dtype), (PortableAttention, torch.float32)]
    errors = []
    # torch compiles one kernel for the first length, and for the second the dynamic one that all later packs use.
    for length, window in [(150, None), (300, CHECK_WINDOW if spec.has_window else None)]:
        prefix = np.zeros(20)
        layout = Layout.from_groups([[np.r_[prefix, np.full(count, count)] for count in (1, 37)], [np.zeros(length)]])
        settings = Settings(0, spec.scale, spec.softcap, window)
        q, k, v, output_gradient = _create_random_inputs(spec, len(layout.ids))
        results = []
        for candidate, dtype in dtypes_by_backend:
            inputs = [x.to(dtype, copy=True).transpose(1, 2).requires_grad_(backward) for x in (q, k, v)]
            output = candidate(layout, spec.device)(inputs[0], inputs[1], inputs[2], settings)
            gradients = torch.autograd.grad(output, inputs, output_gradient.to(dtype)) if backward else ()
            results.append([output.detach(), *gradients])
        errors += [(actual - expected).norm() / expected.norm() for actual, expected in zip(*results, strict=True)]
    return float(torch.stack(errors).max())


def _create_random_inputs(spec: KernelSpec, token_count: int) -> list[Tensor]:
    """Queries, keys, values and an output gradient [1, tokens, heads, D], whose scores reach the soft cap."""
    generator = torch.Generator().manual_seed(0)  # the run's own random state is left unchanged
    score_std = spec.softcap / 3 if spec.softcap else 2.0
    std = (score_std / (spec.scale * spec.head_dim**0.5)) ** 0.5
    return [
        (std * torch.randn(1, token_count, count, spec.head_dim, generator=generator)).to(spec.device, spec.dtype)
        for count in (spec.head_count, spec.kv_head_count, spec.kv_head_count, spec.head_count)
    ]
