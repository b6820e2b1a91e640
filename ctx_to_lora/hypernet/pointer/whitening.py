"""Whitening and canonical correlation of sampled activations."""

import torch
from torch import Tensor

RIDGE = 0.05  # relative to the median second moment


def compute_moment(x: Tensor) -> Tensor:
    return x.T @ x / len(x)


def fit_whitening(moment: Tensor, size: int | None = None, ridge: float = RIDGE) -> Tensor:
    """[width, size]: the top eigenvectors of `moment`, each scaled so that its second moment is about one."""
    moments, directions = torch.linalg.eigh(moment.double())
    moments = moments.clamp(min=0) + ridge * moments.median().clamp(min=1e-4 * moments.mean())
    return (directions * moments.rsqrt()).flip(1)[:, :size].float()


def fit_shared_code(x: Tensor, y: Tensor, size: int, y_noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Canonical correlation: maps of paired rows `x` and `y` to `size` dimensions in which they agree most.

    The maps take rows that are not centered, and give codes whose mean is near zero.
    """
    x_basis = fit_whitening(compute_moment(x))
    noise_moment = 0 if y_noise is None else compute_moment(y_noise)
    y_basis = fit_whitening(compute_moment(y) + noise_moment)
    cross_moment = (x @ x_basis).T @ ((y - y.mean(0)) @ y_basis) / len(x)
    left, _, right = torch.linalg.svd(cross_moment, full_matrices=False)
    y_map = y_basis @ right[:size].T
    return x_basis @ left[:, :size], y_map / (y @ y_map).std(0).mean()
