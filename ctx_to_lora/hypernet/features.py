"""A frozen model's hidden states, as features of a document's tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ctx_to_lora.model.base import Base
from ctx_to_lora.model.layout import Layout


@torch.no_grad()
def hidden_states(model: Base, chunks: Sequence[np.ndarray], depths: Sequence[int]) -> Tensor:
    """Return each token's hidden states at `depths`, as [C, len(depths), hidden].

    Each chunk is encoded independently, with no adapter and no final norm. Layers past the last depth are not run.

    Args:
        model: The frozen model to run.
        chunks: The token ids of each chunk, C tokens in total.
        depths: The number of layers run before each state is taken, in ascending order. Zero is the embedding.
    """
    hidden, attention = model.prepare_inputs(Layout.from_groups([[ids] for ids in chunks]))
    states = hidden.new_empty(hidden.shape[1], len(depths), hidden.shape[2])
    for index, (start, stop) in enumerate(zip([0, *depths], depths, strict=False)):
        hidden = model.run(hidden, attention, layers=range(start, stop))
        states[:, index] = hidden[0]
    return states
