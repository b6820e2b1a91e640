"""The cluster bootstrap. A document's questions are not independent, so whole documents are resampled."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

DRAW_COUNT = 2000
BLOCK_ELEMENTS = 2**22  # bounds the memory of one block of draws


def assign_clusters(documents: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return each question's cluster: its document. With a single document, each question is its own cluster."""
    return np.array(documents) if len(set(documents)) > 1 else np.arange(len(documents))


def resample_sums(values: ArrayLike, documents: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return bootstrap sums [DRAW_COUNT, ...] of `values` [questions, ...]. Equal `documents` give equal draws."""
    clusters, cluster_indices = np.unique(assign_clusters(documents), return_inverse=True)
    sums = np.zeros((len(clusters), *np.shape(values)[1:]))
    np.add.at(sums, cluster_indices, values)
    rng = np.random.default_rng(0)
    block_size = max(1, BLOCK_ELEMENTS // sums.size)
    block_sizes = (min(block_size, DRAW_COUNT - start) for start in range(0, DRAW_COUNT, block_size))
    return np.concatenate([sums[rng.integers(len(sums), size=(size, len(sums)))].sum(1) for size in block_sizes])


def resample_means(values: ArrayLike, documents: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return bootstrap means [DRAW_COUNT, ...] of `values` [questions, ...]."""
    return (resample_sums(values, documents).T / resample_sums(np.ones(len(documents)), documents)).T


def compute_bounds(draws: np.ndarray) -> tuple[float, float]:
    """Return the central 95% of `draws`."""
    low, high = np.percentile(draws, [2.5, 97.5])
    return float(low), float(high)


def compute_interval(values: ArrayLike, documents: Sequence[int] | np.ndarray) -> tuple[float, float]:
    """Return the 95% interval of the mean of `values` [questions]."""
    return compute_bounds(resample_means(values, documents))
