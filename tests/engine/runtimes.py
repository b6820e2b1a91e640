"""Runtimes with and without static decoders, on any device, and adapters for them."""

import torch

from ctx_to_lora import Adapter
from ctx_to_lora.engine.runtime import Runtime
from ctx_to_lora.engine.static_decoder import StaticDecoderPool


def capture_on_cpu(step):
    """Like a CUDA graph, its replays overwrite one output tensor."""
    output = step()
    return lambda: output.copy_(step())


def create_eager_runtime(base):
    runtime = Runtime(base)
    runtime.decoder_pool = None
    return runtime


def create_static_runtime(base, capture_step=None, max_bytes=2**30):
    """Without `capture_step`, a base on CUDA uses real CUDA graphs."""
    runtime = Runtime(base)
    if capture_step or not runtime.decoder_pool:
        runtime.decoder_pool = StaticDecoderPool(runtime.runner, capture_step or capture_on_cpu, max_bytes)
    return runtime


def create_adapter(base, seed):
    """Random LoRAs of rank 2 on every projection."""
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: tuple(
            torch.randn(shape, generator=generator) / 8 for shape in [(2, each.in_features), (each.out_features, 2)]
        )
        for name, each in base.linears.items()
        if name != "lm_head"
    }
    return Adapter(weights, base.identity)
