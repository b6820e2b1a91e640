"""LoRA factors that a hypernetwork outputs identically for all documents. Its adapters share one copy of them."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ctx_to_lora.model.lora import Loras

FactorKey = tuple[str, int]  # a module's name, and 0 for A or 1 for B


class SharedFactors:
    """A snapshot of some factors, with one cached copy for each device and dtype that they are used in."""

    def __init__(self, loras: Loras, keys: Collection[FactorKey]) -> None:
        """
        Args:
            loras: One document's LoRAs.
            keys: Those of its factors that are the same for all documents.
        """
        self._factors = {(name, side): loras[name][side].detach().clone() for name, side in keys}
        # In the orientation of `Adapter.weights`.
        self.matrices = {key: factor[0].to("cpu", torch.float32).T for key, factor in self._factors.items()}
        self._converted: dict[tuple[FactorKey, torch.device, torch.dtype], Tensor] = {}

    def share_matrices(self, weights: Mapping[str, tuple[Tensor, Tensor]]) -> dict[str, tuple[Tensor, Tensor]]:
        """Return an adapter's `weights`, with each one that equals its entry of `matrices` replaced by that entry."""

        def share_matrix(key: FactorKey, matrix: Tensor) -> Tensor:
            return self.matrices[key] if key in self.matrices and torch.equal(matrix, self.matrices[key]) else matrix

        return {name: (share_matrix((name, 0), a), share_matrix((name, 1), b)) for name, (a, b) in weights.items()}

    def is_current(self, loras: Loras) -> bool:
        """Whether `loras` has these factors. It does not once the hypernetwork's weights have changed."""
        return all(torch.equal(factor, loras[name][side]) for (name, side), factor in self._factors.items())

    def convert_matrix(self, key: FactorKey, matrix: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The function `convert_matrix`, with its result cached if `matrix` is `matrices[key]`."""
        if matrix is not self.matrices.get(key):
            return convert_matrix(matrix, device, dtype)
        if (key, device, dtype) not in self._converted:
            self._converted[key, device, dtype] = convert_matrix(matrix, device, dtype)
        return self._converted[key, device, dtype]


def convert_matrix(matrix: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A matrix of `Adapter.weights` as a factor of a `Lora`. On the CPU in float32, it is a view."""
    factor = matrix.to(device, dtype).T[None]
    return factor if factor.is_cpu else factor.contiguous()
