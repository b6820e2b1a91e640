"""Validation documents as packs, for an objective whose loss `eval` cannot compute."""

import numpy as np

from ctx_to_lora.context_model import ContextModel
from ctx_to_lora.data import IGNORE, Document, Pack
from ctx_to_lora.data.ragged import compute_offsets
from ctx_to_lora.eval.likelihood import encode_answers


def pack_document(model: ContextModel, document: Document) -> Pack:
    """A pack of `document` alone, with the first answer to each of its questions."""
    prompts = [qa.prompt for qa in document.qas]
    sequences = encode_answers(model.chat, prompts, [qa.answers[0] for qa in document.qas])
    input_ids = sequences.ids.values.astype(np.int64)
    [chunks] = model.split_chunks([document.context])
    context_position_ids = np.concatenate([np.arange(len(ids)) for ids in chunks])
    return Pack(
        input_ids=input_ids,
        labels=np.where(sequences.loss, input_ids, IGNORE),
        position_ids=np.concatenate([np.arange(length) for length in sequences.ids.lengths]),
        cu_seqlens=sequences.ids.offsets.astype(np.int32),
        qa_document=np.zeros(len(prompts), np.int64),
        context_ids=np.concatenate(chunks).astype(np.int64),
        context_mask=context_position_ids >= model.context_chat.header_length,
        context_position_ids=context_position_ids,
        context_cu_seqlens=compute_offsets([len(ids) for ids in chunks]).astype(np.int32),
        chunk_document=np.zeros(len(chunks), np.int64),
    )
