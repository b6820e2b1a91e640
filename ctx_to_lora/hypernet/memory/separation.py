"""Values that discriminate between a chunk's tokens.

Similar tokens have similar embeddings: in SmolLM2, that of "7" raises the logit of "8" nearly as much as its own.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ctx_to_lora.hypernet.calibration import get_norm_weight
from ctx_to_lora.hypernet.memory.chunk_batches import ChunkBatches
from ctx_to_lora.model.base import Base

RIDGE = 0.02


@torch.no_grad()
def separate_values(base: Base, chunks: Sequence[np.ndarray], values: Tensor, mean_embedding: Tensor) -> Tensor:
    """Combine each chunk's `values` so that each raises the logit of its own token and of no other in that chunk.

    `values` is [N, hidden], for the concatenated token ids of `chunks`.
    """
    ids = np.concatenate(chunks).astype(np.int64)
    chunk_indices = np.arange(len(chunks)).repeat(list(map(len, chunks)))
    distinct = np.unique_all(chunk_indices * (ids.max(initial=0) + 1) + ids)
    counts = np.bincount(chunk_indices[distinct.indices], minlength=len(chunks))
    embeddings = base.model.lm_head.weight[base.to_tensor(ids[distinct.indices])]
    batches = ChunkBatches(counts.tolist(), values.device)
    solutions = []
    for batch_values, directions, is_valid in zip(
        batches.pad(values[base.to_tensor(distinct.indices)]),
        batches.pad((embeddings - mean_embedding) * get_norm_weight(base.decoder.norm)),
        batches.pad(values.new_ones(len(embeddings))),
        strict=True,
    ):
        effects = batch_values @ directions.mT
        mean_effects = effects.diagonal(0, 1, 2).sum(1) / is_valid.sum(1)
        ridge = RIDGE * torch.eye(effects.shape[1], device=values.device)
        solutions.append(torch.linalg.solve_ex(effects / mean_effects[:, None, None] + ridge, batch_values).result)
    return batches.join_tokens(solutions)[base.to_tensor(distinct.inverse_indices)]
