"""A base tensor with its LoRA, and the rounding error of merging them."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ctx_to_lora.errors import require

PRECISIONS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
BLOCK_VALUES = 2**20
Item = TypeVar("Item")


class Rounding(NamedTuple):
    """The effect on one adapted tensor's LoRA of storing the tensor at `precision`."""

    precision: str
    change: float  # the norm of the rounding error in the LoRA's subspace
    size: float  # the norm of the LoRA


@dataclass(frozen=True)
class Weight:
    mapped: Tensor  # memory-mapped from the base's file; never written to
    lora: tuple[Tensor, Tensor] | None = None  # A [rank, in] and B [out, rank]
    convert: Callable[[Tensor], Tensor] | None = None  # to the target's convention; a linear map of rows, if adapted
    replacement: Tensor | None = None  # the whole merged tensor, for a change that is not a LoRA

    @property
    def is_adapted(self) -> bool:
        return self.lora is not None or self.replacement is not None

    @property
    def dtype(self) -> torch.dtype:
        """A dtype that represents the result of `merge_lora` exactly."""
        return torch.float32 if self.is_adapted or self.convert else self.mapped.dtype

    def get_factors(self) -> tuple[Tensor, Tensor]:
        assert self.lora is not None
        a, b = (factor.to("cpu", torch.float32) for factor in self.lora)
        return a, self._convert_tensor(b)

    def merge_lora(self) -> Tensor:
        base = self._convert_tensor(self.mapped if self.replacement is None else self.replacement)
        if self.lora is None:
            return base
        a, b = self.get_factors()
        return base.to(torch.float32, copy=True).addmm_(b, a)

    def measure_rounding(self, precision: str, stored: Tensor) -> Rounding:
        """Recover the LoRA from `stored`, the merged tensor after rounding, and compare it with the exact LoRA.

        The recovered LoRA is `stored - base` projected onto A's row space and B's column space. This detects a LoRA
        that is rounded to zero or dominated by noise. Noise in other directions is the precision's cost for any model.
        A replacement changes every direction, so all of its noise counts.
        """
        if self.replacement is not None:
            merged = self.merge_lora()
            size = (merged - self._convert_tensor(self.mapped)).norm()
            return Rounding(precision, float((stored.float().view_as(merged) - merged).norm()), float(size))
        a, b = self.get_factors()
        (input_basis, a_core) = torch.linalg.qr(a.T)
        (output_basis, b_core) = torch.linalg.qr(b)
        pairs = zip(split_blocks(stored), split_blocks(self._convert_tensor(self.mapped)), strict=True)
        recovered = output_basis.T @ torch.cat([(after.float() - before) @ input_basis for after, before in pairs])
        exact = b_core @ a_core.T
        return Rounding(precision, float((recovered - exact).norm()), float(exact.norm()))

    def _convert_tensor(self, tensor: Tensor) -> Tensor:
        return self.convert(tensor.float()) if self.convert else tensor


def compute_total_error(roundings: Collection[Rounding]) -> float:
    """Return the relative rounding error of the adapter: 0 if it is exact, 1 if it is lost, NaN on overflow."""
    size = math.hypot(*(rounding.size for rounding in roundings))
    return math.hypot(*(rounding.change for rounding in roundings)) / size if size else 0.0


def require_error_within_limit(roundings: Collection[Rounding], max_error: float, remedy: str) -> None:
    error = compute_total_error(roundings)
    precisions = ", ".join(sorted({rounding.precision for rounding in roundings}))
    require(
        error <= max_error,
        f"Merging at {precisions} would change {error:.1%} of the adapter, and the limit is {max_error:.1%}. "
        f"Nothing was written. {remedy}",
    )


def split_blocks(tensor: Tensor) -> Iterator[Tensor]:
    """Split into blocks of rows, so that converting an embedding table of gigabytes needs only megabytes."""
    rows = torch.atleast_2d(tensor)
    return iter(rows.split(max(BLOCK_VALUES // rows.shape[1], 1)))


def show_progress(tensors: Collection[Item], description: str) -> Iterable[Item]:
    return tqdm(tensors, desc=description, unit="tensor", delay=3, leave=False)
