"""An index over the shards of a corpus: the lengths used for planning, and the lookup of their tokens."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from ctx_to_lora.data.cache.shards import Shard
from ctx_to_lora.data.pack import IGNORE, Pack
from ctx_to_lora.data.ragged import compute_offsets, concatenate_ranges
from ctx_to_lora.top_k import TopKLogprobs


class ShardIndex:
    """Rows and sequences are indexed across all shards. A document is one dataset's rows with the same context."""

    def __init__(self, sets: Sequence[Sequence[Shard]]) -> None:
        shards = self._shards = [shard for shards in sets for shard in shards]
        self._first_row = compute_offsets([len(shard.digests) for shard in shards])
        self._first_sequence = compute_offsets([len(shard.ids) for shard in shards])
        self.skipped = sum((shard.skipped for shard in shards), Counter[str]())

        self.row_digest = _concatenate_arrays(shard.digests for shard in shards)
        self.row_has_text = _concatenate_arrays(shard.has_text for shard in shards)
        row_set = np.repeat(np.arange(len(sets)), [sum(len(shard.digests) for shard in each) for each in sets])
        first_row = _find_first_duplicates(row_set, self.row_digest)
        self.document_row, row_document = np.unique(first_row, return_inverse=True)  # in the order of the files
        self.document_set = row_set[self.document_row]
        self.context_length = _concatenate_arrays(shard.context_lengths for shard in shards)[self.document_row]
        groups = _concatenate_arrays(shard.groups for shard in shards)[self.document_row]
        self._document_group = _find_first_duplicates(self.document_set, groups)

        counts = _concatenate_arrays(shard.origins.lengths for shard in shards)
        self.sequence_length = _concatenate_arrays(shard.ids.lengths.astype(np.int32) for shard in shards)
        self.sequence_labelled = _concatenate_arrays(shard.labelled for shard in shards)
        self.sequence_document = np.repeat(row_document.astype(np.int32), counts)
        repeated = _concatenate_arrays(shard.added for shard in shards) * (first_row != np.arange(len(first_row)))
        rows = np.argsort(row_document, kind="stable")
        self.by_document = concatenate_ranges(compute_offsets(counts)[rows], (counts - repeated)[rows])

    def read_sequence_origins(self) -> np.ndarray:
        return _concatenate_arrays(shard.origins.values for shard in self._shards)

    def locate_row(self, row: int) -> tuple[Shard, int]:
        return self._locate_index(self._first_row, row)

    def pack(self, sequences: np.ndarray, header_length: int) -> Pack:
        """Build a pack. Documents are indexed in order of first appearance, and each one's sequences are contiguous.

        Chats with no context count as one document if they have the same system prompt.
        """
        owners = self._document_group[self.sequence_document[sequences]].tolist()
        indices = {document: index for index, document in enumerate(dict.fromkeys(owners))}
        qa_document = np.array([indices[owner] for owner in owners], np.int64)
        order = np.argsort(qa_document, kind="stable")
        locations = [self._locate_index(self._first_sequence, sequence) for sequence in sequences[order]]
        input_ids, position_ids, cu_seqlens = _build_stream([shard.ids[index] for shard, index in locations])

        contexts = [shard.read_chunks(index) for shard, index in map(self.locate_row, self.document_row[list(indices)])]
        context_ids, context_position_ids, context_cu_seqlens = _build_stream([c for each in contexts for c in each])
        teacher = (
            TopKLogprobs.concatenate([shard.read_teacher(index) for shard, index in locations])
            if locations[0][0].has_teacher
            else None
        )
        return Pack(
            input_ids=input_ids,
            labels=np.where(
                _concatenate_arrays(shard.read_loss_mask(index) for shard, index in locations), input_ids, IGNORE
            ),
            position_ids=position_ids,
            cu_seqlens=cu_seqlens,
            qa_document=qa_document[order],
            context_ids=context_ids,
            context_mask=context_position_ids >= header_length,
            context_position_ids=context_position_ids,
            context_cu_seqlens=context_cu_seqlens,
            chunk_document=np.repeat(np.arange(len(contexts)), [len(each) for each in contexts]),
            teacher_ids=teacher.ids.astype(np.int64) if teacher else None,
            teacher_logprobs=teacher.logprobs.astype(np.float32) if teacher else None,
        )

    def _locate_index(self, firsts: np.ndarray, index: int) -> tuple[Shard, int]:
        shard = int(np.searchsorted(firsts, index, side="right")) - 1
        return self._shards[shard], int(index - firsts[shard])


def _concatenate_arrays(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(arrays))


def _find_first_duplicates(sets: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """For each item, the index of the first one in its set with its digest."""
    kinds = np.unique(digests, return_inverse=True)[1]
    _, first, inverse = np.unique(sets * len(kinds) + kinds, return_index=True, return_inverse=True)
    return first[inverse]


def _build_stream(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the concatenated ids, position ids and cumulative lengths of `rows`."""
    lengths = np.array([len(row) for row in rows], np.int64)
    ids = np.concatenate([np.empty(0, np.int64), *rows])
    return ids, concatenate_ranges(np.zeros_like(lengths), lengths), compute_offsets(lengths).astype(np.int32)
