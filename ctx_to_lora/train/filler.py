"""Irrelevant text added to each training document, so that short documents simulate long ones."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ctx_to_lora.data import ChatFormat
from ctx_to_lora.data.ragged import compute_offsets
from ctx_to_lora.errors import require
from ctx_to_lora.hypernet.contract import Chunks, Hypernet
from ctx_to_lora.model.device import copy_to_device
from ctx_to_lora.train.config import TrainConfig

FIRST_REPEATS = 0.01
RAMP = (0.2, 0.75)  # the fractions of a run between which the repeat count increases
SPREAD = 100.0  # a document's repeat count is up to this factor below the current maximum


class Filler:
    """Adds filler to documents. Summaries are additive, so scaling one by n equals encoding its chunk n times.

    It samples from torch's global RNG, which the training loop seeds for each pack.
    """

    def __init__(self, texts: Sequence[str], hypernet: Hypernet, chat: ChatFormat, config: TrainConfig) -> None:
        require(hypernet.additive, f"The {hypernet.config.kind} hypernetwork cannot take train.filler. Leave it unset.")
        [self.pool] = chat.encode_documents(["\n\n".join(texts)], hypernet.config.max_chunk_tokens)
        self.header_length = chat.header_length
        self.config = config

    def draw(self) -> Chunks:
        indices = torch.randperm(len(self.pool))[: self.config.filler_chunks]
        return Chunks([self.pool[index] for index in indices.tolist()], self.header_length)

    def add_filler(self, documents: Sequence[Tensor], summaries: Tensor, progress: float) -> list[Tensor]:
        """Return each document plus the filler's `summaries`, repeated more often as `progress` goes from 0 to 1.

        With the full repeat count from the first step, the filler dominates the documents and the loss does not fall.
        """
        max_repeats = np.exp(np.interp(progress, RAMP, np.log([FIRST_REPEATS, self.config.filler_repeats])))
        repeats = max_repeats * SPREAD ** -torch.rand(len(documents)).numpy()
        total = summaries.sum(0, keepdim=True)
        return [torch.cat([own, float(times) * total]) for own, times in zip(documents, repeats, strict=True)]


def draw_join_counts(document_count: int, share: float) -> np.ndarray:
    """Return, for each document, how many following ones (cyclically) it is joined with: nonzero for a `share`."""
    counts = torch.randint(1, max(2, document_count), (document_count,))
    return (counts * (torch.rand(document_count) < share)).numpy()


def join_documents(documents: Sequence[Tensor], share: float) -> list[Tensor]:
    """Concatenate a fraction `share` of the documents' summaries with those of other documents. Nothing is encoded."""
    counts = draw_join_counts(len(documents), share).clip(max=len(documents) - 1)
    lengths = np.array([len(summaries) for summaries in documents])
    offsets = compute_offsets(np.tile(lengths, 2))
    ranges = [np.arange(offsets[index], offsets[index + 1 + count]) for index, count in enumerate(counts)]
    indices = copy_to_device(np.concatenate(ranges) % lengths.sum(), documents[0].device)
    return list(torch.cat(list(documents)).index_select(0, indices).split(list(map(len, ranges))))
