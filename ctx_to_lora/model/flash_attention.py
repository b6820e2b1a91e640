"""Packed attention by the varlen kernel of flash-attn 2, 3 or 4."""

from functools import cached_property
from importlib import import_module
from importlib.metadata import distributions
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ctx_to_lora.model.attention import PackedAttention, Settings


class FlashAttention(PackedAttention):
    """The kernel aligns its causal mask at the last key, so a segment's keys can start with its shared prefix."""

    distribution_name: ClassVar[str]
    module_name: ClassVar[str]
    compute_capabilities: ClassVar[range]  # the major versions that it has kernels for

    @classmethod
    def is_installed(cls) -> bool:
        """Check by distribution name, since versions 2 and 4 both install into the package `flash_attn`."""
        return any(True for _ in distributions(name=cls.distribution_name))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        key_indices, varlen_arguments = self._segments
        if len(key_indices) > len(q):
            k = k.index_select(0, key_indices)
            v = v.index_select(0, key_indices)
        # The window's bounds are inclusive. Each version has its own default for no window.
        window_arguments = {"window_size": (settings.window - 1, 0)} if settings.window else {}
        result = import_module(self.module_name).flash_attn_varlen_func(
            q,
            k,
            v,
            **varlen_arguments,
            **window_arguments,
            softmax_scale=settings.scale,
            causal=True,
            softcap=settings.softcap or 0.0,
        )
        output = result[0] if isinstance(result, tuple) else result  # version 4 also returns the logsumexp
        return output[None]

    @cached_property
    def _segments(self) -> tuple[Tensor, dict[str, Any]]:
        keys = [np.r_[a:b, start:end] for a, b, start, end in self.layout.segments]
        arguments: dict[str, Any] = {}
        for side, lengths in (("q", self.layout.lengths), ("k", np.array([len(indices) for indices in keys]))):
            arguments[f"cu_seqlens_{side}"] = self.to_tensor(np.r_[0, lengths.cumsum()].astype(np.int32))
            arguments[f"max_seqlen_{side}"] = int(lengths.max())
        return self.to_tensor(np.concatenate(keys)), arguments


class FlashAttention2(FlashAttention):
    distribution_name = "flash-attn"
    module_name = "flash_attn"
    compute_capabilities = range(8, 13)


class FlashAttention3(FlashAttention):
    distribution_name = "flash-attn-3"
    module_name = "flash_attn_interface"
    compute_capabilities = range(8, 10)


class FlashAttention4(FlashAttention):
    distribution_name = "flash-attn-4"
    module_name = "flash_attn.cute"
    compute_capabilities = range(8, 13)
