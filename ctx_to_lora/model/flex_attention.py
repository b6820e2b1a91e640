"""Packed attention by torch's FlexAttention, for CUDA without flash-attn. It compiles on first use."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ctx_to_lora.model.attention import KernelSpec, LayerAttention, PackedAttention, Settings

BLOCK_SIZE = 128  # of the block mask, in tokens
A100_SHARED_MEMORY_BYTES = 163 * 1024  # torch's default tiles need at least this much per thread block
PIPELINE_STAGE_COUNT = 2

Kernel = Callable[[Tensor, Tensor, Tensor, BlockMask], Tensor]


class FlexAttention(PackedAttention):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
        return self._bind_kernel(settings, q.shape[-1] * q.dtype.itemsize)(q, k, v)

    def bind_layer(self, settings: Settings, spec: KernelSpec) -> LayerAttention:
        return self._bind_kernel(settings, spec.head_dim * spec.dtype.itemsize)

    def _bind_kernel(self, settings: Settings, head_bytes: int) -> LayerAttention:
        kernel = _create_kernel(settings.scale, settings.softcap, head_bytes, self.device)
        return partial(_attend_padded, kernel, self.get_plan(settings.window, self._create_block_mask))

    def _create_block_mask(self, window: int | None) -> BlockMask:
        token_count = len(self.layout.ids)
        # At least two blocks and two tokens of padding, since torch compiles again for a size of zero or one.
        block_count = max((token_count + 1) // BLOCK_SIZE + 1, 2)
        i = np.arange(block_count * BLOCK_SIZE)
        # A padding token attends only to itself.
        a, b, c = (np.r_[bound, i[token_count:]] for bound in self.layout.compute_visible_ranges(window))
        block_start = np.arange(block_count)[:, None] * BLOCK_SIZE
        block_end = block_start + BLOCK_SIZE
        overlaps = ((a < b) & (a < block_end) & (block_start < b)) | ((c < block_end) & (block_start <= i))
        overlaps = overlaps.reshape(block_count, block_count, BLOCK_SIZE).any(axis=2).T
        prefix_start, prefix_end, start = (self.to_tensor(bound.astype(np.int32)) for bound in (a, b, c))

        def is_visible(_batch: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return ((prefix_start[i] <= j) & (j < prefix_end[i])) | ((start[i] <= j) & (j <= i))

        counts = self.to_tensor(overlaps.sum(axis=1).astype(np.int32))
        indices = self.to_tensor(np.argsort(~overlaps, axis=1, kind="stable").astype(np.int32))
        return BlockMask.from_kv_blocks(
            counts[None, None], indices[None, None].contiguous(), BLOCK_SIZE=BLOCK_SIZE, mask_mod=is_visible
        )


def choose_kernel_options(head_bytes: int, shared_memory_bytes: int) -> dict[str, int]:
    """FlexAttention's `kernel_options`: tiles that fit a device's shared memory, or none where torch's own do.

    Args:
        head_bytes: The size of one token's key in one head.
        shared_memory_bytes: The device's limit for one thread block.
    """
    if shared_memory_bytes >= A100_SHARED_MEMORY_BYTES:
        return {}
    # The backward kernel is the larger. It keeps two tiles resident, and two more in each pipeline stage.
    padded_head_bytes = 1 << (head_bytes - 1).bit_length()
    max_tile_size = shared_memory_bytes // (padded_head_bytes * (2 + 2 * PIPELINE_STAGE_COUNT))
    tile_size = next((size for size in (64, 32) if size <= max_tile_size), 16)
    names = ("fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2")
    return dict.fromkeys(names, tile_size) | {"num_stages": PIPELINE_STAGE_COUNT, "num_warps": 4}


def _attend_padded(kernel: Kernel, mask: BlockMask, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    token_count = q.shape[2]
    q, k, v = (F.pad(x, (0, 0, 0, mask.seq_lengths[0] - token_count)) for x in (q, k, v))
    return kernel(q, k, v, mask)[:, :, :token_count].transpose(1, 2)


@cache
def _create_kernel(scale: float, softcap: float | None, head_bytes: int, device: torch.device) -> Kernel:
    options: Any = None
    if device.type == "cuda":
        properties: Any = torch.cuda.get_device_properties(device)
        options = choose_kernel_options(head_bytes, properties.shared_memory_per_block_optin) or None

    def apply_softcap(score: Tensor, *_: Tensor) -> Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    def run_kernel(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask) -> Any:
        return flex_attention(q, k, v, apply_softcap, mask, scale=scale, enable_gqa=True, kernel_options=options)

    return torch.compile(run_kernel) if device.type == "cuda" else run_kernel
