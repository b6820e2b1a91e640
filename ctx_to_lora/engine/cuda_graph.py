"""Capturing a step as a CUDA graph. This is the only part of the engine that a CPU cannot run."""

from collections.abc import Callable

import torch
from torch import Tensor

WARMUP_STEPS = 2  # compilation, and the allocation of cuBLAS's workspace, must happen before the capture


def capture_cuda_graph(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Return a function that replays the kernels of `step`. Each replay overwrites the same output tensor."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        for _ in range(WARMUP_STEPS):
            step()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = step()
    torch.cuda.current_stream(device).wait_stream(stream)

    def replay_graph() -> Tensor:
        graph.replay()
        return output

    return replay_graph
