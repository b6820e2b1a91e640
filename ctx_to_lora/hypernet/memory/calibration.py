"""Statistics of the base that the memory hypernetwork measures before training: key and value bases, and scales."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ctx_to_lora.hypernet.calibration import (
    Activations,
    TokenSelector,
    get_norm_weight,
    sample_activations,
    select_answer_tokens,
    select_document_tokens,
)
from ctx_to_lora.hypernet.contract import CalibrationBatch
from ctx_to_lora.model.base import Base

SAMPLE_TOKENS = 3072  # the number of document tokens sampled, and separately of answer positions
SVD_OVERSAMPLING = 64  # extra directions in the randomized SVD
SVD_ITERATION_COUNT = 4
# Whitening adds a floor to each variance, so that low-variance directions are not amplified without bound.
KEY_FLOOR_AT_RANK = 0.3  # times the variance at index `rank`
KEY_FLOOR_OF_MAX = 1e-6  # times the largest variance
VALUE_FLOOR_OF_MEAN = 1e-3  # times the mean variance
EMBEDDING_BLOCK_SIZE = 8192  # embeddings converted to float32 at once


def sample_inputs(base: Base, targets: Sequence[str], examples: Iterable[CalibrationBatch]) -> list[Activations]:
    """Return two samples of activations: at document tokens, and at answer positions."""
    token_counts: dict[TokenSelector, int] = {
        select_document_tokens: SAMPLE_TOKENS,
        select_answer_tokens: SAMPLE_TOKENS,
    }
    return sample_activations(base, examples, token_counts, targets)


def compute_key_basis(samples: Sequence[Tensor], size: int, rank: int) -> Tensor:
    """Return [width, size]: the whitened top eigenvectors of the second moment, averaged equally over `samples`."""
    moment = torch.stack([z.float().T @ z.float() / len(z) for z in samples]).mean(0)
    directions, variances, _ = torch.svd_lowrank(
        moment, q=min(len(moment), size + SVD_OVERSAMPLING), niter=SVD_ITERATION_COUNT
    )
    floor = KEY_FLOOR_AT_RANK * variances[min(rank, len(variances) - 1)] + KEY_FLOOR_OF_MAX * variances[0]
    return directions[:, :size] * (variances[:size] + floor).rsqrt()


def compute_value_basis(base: Base) -> tuple[Tensor, Tensor]:
    """Return `(mean, M)`: adding `(e - mean) @ M` to the last layer's output favors the token with embedding e."""
    embeddings = base.model.lm_head.weight
    mean = embeddings.mean(0, dtype=torch.float32)
    covariance = mean.new_zeros(len(mean), len(mean))
    for block in embeddings.split(EMBEDDING_BLOCK_SIZE):
        centred = block.float() - mean
        covariance.addmm_(centred.T, centred, alpha=1 / len(embeddings))
    variances, directions = torch.linalg.eigh(covariance)
    whiten = directions * (variances.clamp(min=0) + VALUE_FLOOR_OF_MEAN * variances.mean()).rsqrt() @ directions.T
    return mean, whiten / get_norm_weight(base.decoder.norm)
