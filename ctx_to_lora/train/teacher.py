"""A teacher for data without stored log-probabilities: the base with no adapter and the document in its prompt."""

from dataclasses import replace
from os.path import commonprefix

import numpy as np
import torch

from ctx_to_lora.data import ChatFormat, prepend_context
from ctx_to_lora.data.pack import IGNORE, Pack
from ctx_to_lora.errors import require
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.loss import TopKLogprobs, compute_top_k
from ctx_to_lora.train.labeled_batch import LabeledBatch

TOP_K = 32


class LiveTeacher:
    """Inserts a pack's context tokens before each question, so a document is one shared prefix for all its QAs."""

    def __init__(self, base: Base, chat: ChatFormat) -> None:
        require(
            not chat.answer_space,
            "The base starts its answers without a space, so train.live_teacher needs data.answer_space=false.",
        )
        self.base = base
        first, second, both = chat.encode_prompts(["A", "B", prepend_context("A", "B")])
        self.question_start = len(commonprefix([first, second]))  # noqa: RUF071 (not paths)
        self.separator = np.array(both[self.question_start + 1 : self.question_start - len(second)], np.int64)

    @torch.no_grad()
    def __call__(self, pack: Pack) -> TopKLogprobs:
        base = self.base
        answers = LabeledBatch.from_pack(self.prepend_documents(pack))
        longest = answers.layout.positions.max() + 1
        limit = base.config.max_position_embeddings
        require(
            longest <= limit,
            f"A document and its QA have {longest} tokens, and the live teacher can read {limit}. Lower "
            "packing.max_context_tokens, so that such documents are skipped.",
        )
        hidden = base.run(*base.prepare_inputs(answers.layout))
        return compute_top_k(base, hidden[0, base.to_tensor(answers.rows)], TOP_K)

    def prepend_documents(self, pack: Pack) -> Pack:
        """Return the pack with each sequence's document in its prompt. Only ids, labels and `cu_seqlens` change."""
        owner = pack.chunk_document.repeat(np.diff(pack.context_cu_seqlens))[pack.context_mask]
        texts = np.split(pack.context_ids[pack.context_mask], np.bincount(owner).cumsum()[:-1])
        added = [np.r_[texts[document], self.separator] for document in pack.qa_document]
        lengths = [len(ids) for ids in added]
        indices = np.repeat(pack.cu_seqlens[:-1] + self.question_start, lengths)
        return replace(
            pack,
            input_ids=np.insert(pack.input_ids, indices, np.concatenate(added)),
            labels=np.insert(pack.labels, indices, IGNORE),
            cu_seqlens=pack.cu_seqlens + np.r_[0, np.cumsum(lengths)],
        )
