"""Applying many documents' LoRAs in one forward pass, each to its own contiguous range of tokens."""

from collections import ChainMap, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctx_to_lora.model.device import copy_to_device

GROUPED_MM_DEVICE_TYPES = ("cuda",)  # elsewhere `grouped_mm` is a loop too
GROUPED_MM_MAX_GROUPS = 1023
GROUPED_MM_ALIGNMENT = 8  # in bfloat16 values: strides must be multiples of 16 bytes


class Lora(NamedTuple):
    """One module's LoRAs for G documents. Document g adds `x @ a[g] @ b[g]` to the module's output.

    A factor that all documents share has length one, and is applied in one matrix product.

    Attributes:
        a: The down-projections [G or 1, in, rank].
        b: The up-projections [G or 1, rank, out].
    """

    a: Tensor  # [G or 1, in, rank]
    b: Tensor  # [G or 1, rank, out]

    @property
    def rank(self) -> int:
        return self.a.shape[2]

    def pad_to_rank(self, rank: int) -> "Lora":
        """Return the same update, zero-padded to a higher rank.

        Args:
            rank: The new rank, at least `self.rank`.
        """
        padding = rank - self.rank
        return Lora(F.pad(self.a, (0, padding)), F.pad(self.b, (0, 0, 0, padding))) if padding else self

    def take(self, documents: Sequence[int]) -> "Lora":
        """Return the LoRAs of a subset of the documents.

        Args:
            documents: The indices of the documents to select.
        """
        return Lora(*(factor if len(factor) == 1 else factor[list(documents)] for factor in self))


Loras = dict[str, Lora]  # by module name, such as "model.layers.17.mlp.down_proj"


def concatenate_loras(stacks: Sequence[Loras], document_counts: Sequence[int]) -> Loras:
    """Join stacks of documents' LoRAs into one. A missing module and a lower rank are padded with zeros.

    A factor that is the same for all documents, such as a hypernetwork's shared A, keeps length one.

    Args:
        stacks: The LoRAs to join, in order.
        document_counts: The number of documents in each of `stacks`.
    """

    def concatenate_factors(*factors: Tensor) -> Tensor:
        first, *others = factors
        if len(first) == 1 and all(first.is_set_to(other) or torch.equal(first, other) for other in others):
            return first
        return torch.cat([factor.expand(count, -1, -1) for factor, count in zip(factors, document_counts, strict=True)])

    joined = {}
    for name, template in ChainMap(*stacks).items():
        is_shared = len(template.a) == len(template.b) == 1
        if is_shared and all(name in stack and _is_same_lora(stack[name], template) for stack in stacks):
            joined[name] = template
            continue
        empty = Lora(template.a[:1, :, :0], template.b[:1, :0])
        loras = [stack.get(name, empty) for stack in stacks]
        rank = max(lora.rank for lora in loras)
        joined[name] = Lora(*map(concatenate_factors, *(lora.pad_to_rank(rank) for lora in loras)))
    return joined


def _is_same_lora(one: Lora, other: Lora) -> bool:
    return one.a is other.a and one.b is other.b


class RoutedLora(NamedTuple):
    """One module's LoRAs in the dtype of its input, with the range of tokens that each document's LoRA applies to."""

    a: Tensor
    b: Tensor
    # The ranges' end offsets for `grouped_mm`, their lengths for a loop, or None if each has one token.
    groups: Tensor | list[int] | None

    def compute_update(self, x: Tensor) -> Tensor:
        """Return the term to add to the module's output for its input `x` [..., in]."""
        return self._multiply(self._multiply(x.flatten(0, -2), self.a), self.b).view(*x.shape[:-1], -1)

    def accumulate_update(self, y: Tensor, x: Tensor) -> None:
        """Add the update for the input `x` [tokens, in] to the output `y` [tokens, out], in place."""
        if len(self.b) == 1:
            y.addmm_(self._multiply(x, self.a), self.b[0])
        else:
            y.add_(self.compute_update(x))

    def _multiply(self, x: Tensor, weights: Tensor) -> Tensor:
        if len(weights) == 1:
            return x @ weights[0]
        if self.groups is None:
            return torch.bmm(x[:, None], weights)[:, 0]
        if isinstance(self.groups, Tensor):
            return F.grouped_mm(x, weights.contiguous(), offs=self.groups)
        return torch.cat([rows @ w for rows, w in zip(x.split(self.groups), weights.unbind(), strict=True)])


@dataclass
class Routing:
    """Assigns document 0's LoRAs to the first `group_lengths[0]` tokens, document 1's to the next group, and so on."""

    loras: Loras
    group_lengths: list[int]

    def route(self, name: str, dtype: torch.dtype) -> RoutedLora:
        """The LoRAs of the module `name`, for inputs of `dtype`."""
        lora = self.loras[name]
        groups: Tensor | list[int] | None = self.group_lengths
        if self._has_single_tokens:
            groups = None
        elif (
            lora.a.device.type in GROUPED_MM_DEVICE_TYPES
            and dtype == torch.bfloat16
            and len(self.group_lengths) <= GROUPED_MM_MAX_GROUPS
            and lora.a.shape[1] % GROUPED_MM_ALIGNMENT == lora.b.shape[2] % GROUPED_MM_ALIGNMENT == 0
        ):
            lora = lora.pad_to_rank(lora.rank + -lora.rank % GROUPED_MM_ALIGNMENT)
            groups = self._group_ends
        return RoutedLora(lora.a.to(dtype), lora.b.to(dtype), groups)

    def select_tokens(self, indices: np.ndarray) -> "Routing":
        """The routing of the tokens at `indices`, which must be in the order of their groups."""
        groups = np.cumsum(self.group_lengths).searchsorted(indices, "right")
        return Routing(self.loras, np.bincount(groups, minlength=len(self.group_lengths)).tolist())

    @property
    def _has_single_tokens(self) -> bool:
        return self.group_lengths == [1] * len(self.group_lengths)

    @cached_property
    def _group_ends(self) -> Tensor:
        device = next(iter(self.loras.values())).a.device
        return copy_to_device(np.cumsum(self.group_lengths, dtype=np.int32), device)


class SlicedLora(NamedTuple):
    """One module's LoRAs for inference, each with its range of tokens. They are not stacked, so none is copied."""

    parts: list[tuple[slice | None, Tensor, Tensor]]  # the tokens (None for all), A [in, rank] and B [rank, out]

    def accumulate_update(self, y: Tensor, x: Tensor) -> None:
        """Add the update for the input `x` [tokens, in] to the output `y` [tokens, out], in place."""
        for tokens, a, b in self.parts:
            if tokens is None:
                y.addmm_(x.mm(a), b)
            else:
                y[tokens].addmm_(x[tokens].mm(a), b)


def slice_loras(documents: Sequence[Loras], token_counts: Sequence[int], dtype: torch.dtype) -> dict[str, SlicedLora]:
    """Assign each document's LoRAs to its range of tokens. Adjacent documents that share a LoRA share a range.

    Args:
        documents: The LoRAs of one document each.
        token_counts: The number of consecutive tokens of each document.
        dtype: The dtype of the modules' inputs.
    """
    ranges: defaultdict[str, list[tuple[int, int, Lora]]] = defaultdict(list)
    end = 0
    for loras, token_count in zip(documents, token_counts, strict=True):
        start = end
        end += token_count
        for name, lora in loras.items() if token_count else ():
            parts = ranges[name]
            is_continued = parts and parts[-1][1] == start and _is_same_lora(parts[-1][2], lora)
            parts.append((parts.pop()[0] if is_continued else start, end, lora))

    def build_part(start: int, stop: int, lora: Lora) -> tuple[slice | None, Tensor, Tensor]:
        return None if stop - start == end else slice(start, stop), lora.a[0].to(dtype), lora.b[0].to(dtype)

    return {name: SlicedLora([build_part(*part) for part in parts]) for name, parts in ranges.items()}
