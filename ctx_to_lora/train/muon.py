"""Muon (Jordan et al. 2024): momentum, with all singular values of each matrix's update set to about one.

`torch.optim.Muon` does not accept stacks of matrices, and computes in bfloat16, which is slow on CPUs that lack it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

ADAM_SIZE = 0.2  # the typical RMS of Adam's update, to which Muon's is scaled
SMALLEST_SIDE = 16
_QUINTIC = (3.4445, -4.775, 2.0315)


def is_matrix(weight: Tensor) -> bool:
    """Return whether `weight` is a matrix or a stack of them. Gates, biases and convolutions use AdamW instead."""
    return weight.ndim > 1 and min(weight.shape[-2:]) >= SMALLEST_SIDE


def orthogonalize_matrices(x: Tensor) -> Tensor:
    """Approximate `U @ V.T` of each matrix's singular value decomposition, by Newton-Schulz iteration."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonalize_matrices(x.mT).mT
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-12)
    (a, b, c) = _QUINTIC
    for _ in range(5):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class Muon(torch.optim.Optimizer):
    """For `matrices`, or stacks of them, with Nesterov `momentum` and decoupled `weight_decay`."""

    def __init__(self, matrices: Sequence[Tensor], lr: float, momentum: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)  # matrices of one shape are orthogonalized in one batch
            for weight in group["params"]:
                by_shape[weight.shape].append(weight)
                if not self.state[weight]:
                    self.state[weight]["exp_avg"] = torch.zeros_like(weight)
            for shape, weights in by_shape.items():
                gradients = [weight.grad for weight in weights]
                averages = [self.state[weight]["exp_avg"] for weight in weights]
                torch._foreach_lerp_(averages, gradients, 1 - group["momentum"])
                updates = orthogonalize_matrices(torch.stack(gradients).lerp(torch.stack(averages), group["momentum"]))
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_sub_(weights, updates.unbind(), alpha=group["lr"] * ADAM_SIZE * max(shape[-2:]) ** 0.5)
