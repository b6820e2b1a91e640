"""The engine's state that outlives a batch."""

from collections.abc import Sequence
from functools import partial

import torch

from ctx_to_lora.engine.cuda_graph import capture_cuda_graph
from ctx_to_lora.engine.model_runner import ModelRunner
from ctx_to_lora.engine.prefix_cache import PrefixCache
from ctx_to_lora.engine.static_decoder import StaticDecoderPool
from ctx_to_lora.model.base import Base

GRAPH_MEMORY_FRACTION = 0.1  # of the GPU's memory, for the buffers of idle CUDA graphs


class Runtime:
    """What the batches of one base reuse. Any number of them may share it, from any threads."""

    def __init__(self, base: Base, prefix_ids: Sequence[int] = ()) -> None:
        """`prefix_ids` are the tokens that most prompts start with."""
        self.runner = ModelRunner(base)
        self.prefix_cache = PrefixCache(base, prefix_ids)
        self.decoder_pool: StaticDecoderPool | None = None
        if base.device.type == "cuda":
            max_bytes = int(GRAPH_MEMORY_FRACTION * torch.cuda.get_device_properties(base.device).total_memory)
            capture_step = partial(capture_cuda_graph, device=base.device)
            self.decoder_pool = StaticDecoderPool(self.runner, capture_step, max_bytes)
