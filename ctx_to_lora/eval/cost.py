"""Measuring time and memory."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from ctx_to_lora.model.adapter import Adapter
from ctx_to_lora.model.base import Base

Result = TypeVar("Result")


def measure_seconds(work: Callable[[], Result]) -> tuple[Result, float]:
    """Call `work`, and return its result and its duration in seconds, including any queued GPU work."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    started = time.perf_counter()
    result = work()
    synchronize()
    return result, time.perf_counter() - started


def measure_peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """Return the peak of torch's allocated bytes during `work`, minus those before. On the CPU, tracing slows it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # otherwise the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    assert profile.kineto_results
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    return int(np.cumsum([0, *(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))]).max())


def count_adapter_bytes(adapter: Adapter, base: Base) -> int:
    """Return the size of the adapter's matrices in the base's dtype."""
    return sum(a.numel() + b.numel() for a, b in adapter.weights.values()) * base.dtype.itemsize


def count_cache_bytes(token_count: int, base: Base) -> int:
    """Return the size of the keys and values of `token_count` tokens in the base's dtype."""
    width = sum(linear.out_features for name, linear in base.linears.items() if name.endswith(("k_proj", "v_proj")))
    return token_count * width * base.dtype.itemsize
