"""Which candidates of the pointer hypernetwork are right for each token of a pack's answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctx_to_lora.data import IGNORE, ChatFormat, Pack
from ctx_to_lora.data.ragged import compute_offsets
from ctx_to_lora.data.tokenization.spans import SpanFinder
from ctx_to_lora.train.labeled_batch import LabeledBatch
from ctx_to_lora.train.objective import extract_chunks

MAX_TARGETS = 6  # for one token, besides a constant slot


@dataclass(frozen=True)
class PointerTargets:
    """Columns number the constant slots first, and then the candidates in their flattened order."""

    answers: LabeledBatch  # each answer that is a span of its document has that span's own tokens
    columns: np.ndarray  # [N, MAX_TARGETS + 1]: the right columns for each labelled token, padded with -1
    is_span: np.ndarray  # [N]: whether the token's answer is a span of its document
    position_documents: np.ndarray  # [positions]

    @classmethod
    def from_pack(cls, pack: Pack, chat: ChatFormat, constant_ids: Sequence[int]) -> "PointerTargets":
        """`constant_ids` are the tokens of the constant slots."""
        chunks = extract_chunks(pack)
        is_position = pack.context_position_ids >= chunks.header_length - 1
        position_documents = pack.chunk_document.repeat(chunks.lengths)[is_position]
        text_positions = np.flatnonzero(pack.context_mask[is_position])
        bounds = np.flatnonzero(np.diff(position_documents[text_positions])) + 1
        finders = [SpanFinder(ids, chat) for ids in np.split(pack.context_ids[pack.context_mask], bounds)]
        # The candidate that copies a token is the first of the position before it.
        copy_columns = np.split(len(constant_ids) + 2 * (text_positions - 1), bounds)

        sequences = []
        labels = []
        columns = []
        is_span = []
        for start, end, document in zip(pack.cu_seqlens[:-1], pack.cu_seqlens[1:], pack.qa_document, strict=True):
            is_labelled = pack.labels[start:end] != IGNORE
            turns = np.split(pack.input_ids[start:end], np.flatnonzero(np.diff(is_labelled)) + 1)
            for index, ids in enumerate(turns):
                if index % 2 == 0:  # a sequence starts with a prompt
                    labels.append(np.full(len(ids), IGNORE))
                    continue
                turns[index], turn_columns, found = _match_answer(ids, finders[document], copy_columns[document])
                labels.append(turns[index])
                columns.append(turn_columns)
                is_span += [found] * len(turn_columns)
            sequences.append(np.concatenate(turns))
        offsets = compute_offsets([len(ids) for ids in sequences])
        answers = LabeledBatch.from_streams(
            np.concatenate(sequences), np.concatenate(labels), offsets, pack.qa_document
        )

        is_constant = answers.targets[:, None] == np.array(constant_ids)
        may_be_constant = ~np.array(is_span) | is_constant[:, 0]
        constant_columns = np.where(is_constant.any(1) & may_be_constant, is_constant.argmax(1), -1)
        all_columns = np.column_stack([constant_columns, np.concatenate(columns)])
        # A refusal's " not" must not be copied from the document, where it may be followed by anything.
        all_columns[(constant_columns > 0), 1:] = -1
        return cls(answers, all_columns, np.array(is_span), position_documents)


def _match_answer(ids: np.ndarray, finder: SpanFinder, copy_columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """The ids to train on, their right columns, and whether the answer is a span. `ids` end with the stop token."""
    spans = finder.find_spans(ids[:-1])[:MAX_TARGETS]
    if len(spans):
        columns = np.full((spans.shape[1] + 1, MAX_TARGETS), -1)
        columns[:-1, : len(spans)] = copy_columns[spans].T
        columns[-1, : len(spans)] = copy_columns[spans[:, -1]] + 3  # the second candidate of the next position
        return np.append(finder.document_ids[spans[0]], ids[-1]), columns, True
    # Any occurrence of a token is right. Those that also follow the token before it come first.
    columns = np.full((len(ids), MAX_TARGETS), -1)
    for index, token_id in enumerate(ids):
        occurrences = np.flatnonzero(finder.document_ids == token_id)
        order = np.argsort(finder.document_ids[occurrences - 1] != ids[index - 1], kind="stable")[:MAX_TARGETS]
        columns[index, : len(order)] = copy_columns[occurrences[order]]
    return ids, columns, False
