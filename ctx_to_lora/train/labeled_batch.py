"""A pack's input stream, laid out to predict its labelled tokens."""

from dataclasses import dataclass

import numpy as np

from ctx_to_lora.data.pack import IGNORE, Pack
from ctx_to_lora.model.layout import Layout, group_items


@dataclass(frozen=True)
class LabeledBatch:
    """The sequences of a pack and their N labelled tokens."""

    groups: list[list[np.ndarray]]  # the sequences without their last tokens, which predict nothing
    layout: Layout
    rows: np.ndarray  # [N]: the index in `layout` of the token that predicts each
    targets: np.ndarray  # [N]
    document: np.ndarray  # [N]

    @classmethod
    def from_pack(cls, pack: Pack, *, one_adapter: bool = False) -> "LabeledBatch":
        """Group the sequences by document. With `one_adapter`, use one group if that gives fewer tokens."""
        return cls.from_streams(pack.input_ids, pack.labels, pack.cu_seqlens, pack.qa_document, one_adapter)

    @classmethod
    def from_streams(
        cls, ids: np.ndarray, labels: np.ndarray, bounds: np.ndarray, documents: np.ndarray, one_adapter: bool = False
    ) -> "LabeledBatch":
        sequences = [sequence[:-1] for sequence in np.split(ids, bounds[1:-1])]
        choices = [group_items(sequences, documents)] + [[sequences]] * one_adapter
        groups, layout = min(((each, Layout.from_groups(each)) for each in choices), key=lambda pair: len(pair[1].ids))
        next_labels = np.delete(labels, bounds[:-1])
        labelled = next_labels != IGNORE
        document = documents.repeat(np.diff(bounds) - 1)
        token_indices = np.concatenate(layout.sequence_indices)
        return cls(groups, layout, token_indices[labelled], next_labels[labelled], document[labelled])
