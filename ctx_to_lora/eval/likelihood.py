"""The loss on given answers, with an adapter for each."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ctx_to_lora.context_model import ContextModel, Prompt
from ctx_to_lora.data import IGNORE, ChatFormat
from ctx_to_lora.data.ragged import Sequences
from ctx_to_lora.data.records import Message
from ctx_to_lora.model.adapter import Adapter, stack_adapters
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.batching import batch_prompts
from ctx_to_lora.model.lora import Loras, Routing
from ctx_to_lora.model.loss import compute_token_losses
from ctx_to_lora.top_k import TopKLogprobs
from ctx_to_lora.train.labeled_batch import LabeledBatch


def replace_answer_space(chat: ChatFormat, answer_space: bool) -> ChatFormat:
    """Return the format that equals `chat` except for whether answers start with a space."""
    if chat.answer_space == answer_space:
        return chat
    return ChatFormat.from_settings(chat.name, chat.settings | {"answer_space": answer_space})


def encode_answers(chat: ChatFormat, prompts: Sequence[Prompt], answers: Sequence[str]) -> Sequences:
    """Encode each prompt with its answer. The earlier answers of a chat carry no loss."""
    chats: list[list[Message]] = []
    for prompt, answer in zip(prompts, answers, strict=True):
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        chats.append([*({**turn, "weight": 0} for turn in turns), {"role": "assistant", "content": answer}])
    return chat.encode_chats(chats)


def compute_sequence_losses(
    base: Base, sequences: Sequences, group_sizes: Sequence[int], loras: Loras, teacher: TopKLogprobs | None = None
) -> Tensor:
    """Return the loss of each labeled token. The sequences of group g use document g's LoRAs."""
    ids = sequences.ids.values.astype(np.int64)
    groups = np.arange(len(group_sizes)).repeat(group_sizes)
    answers = LabeledBatch.from_streams(ids, np.where(sequences.loss, ids, IGNORE), sequences.ids.offsets, groups)
    hidden = base.run(*base.prepare_inputs(answers.layout), Routing(loras, answers.layout.group_lengths))
    return compute_token_losses(base, hidden[0, base.to_tensor(answers.rows)], base.to_tensor(answers.targets), teacher)


@torch.no_grad()
def compute_answer_losses(
    model: ContextModel,
    prompts: Sequence[Prompt],
    answers: Sequence[str],
    adapters: Sequence[Adapter | None],
    chat: ChatFormat | None = None,
) -> np.ndarray:
    """Each answer's mean cross-entropy over its tokens and its end-of-turn token, in `chat` or the model's format."""
    base = model.base
    sequences = encode_answers(chat or model.chat, prompts, answers)
    means = np.zeros(len(prompts))
    for groups in batch_prompts([ids.tolist() for ids in sequences.ids], adapters, base.device):
        rows = np.concatenate(groups)
        batch = sequences.take(rows)
        loras = stack_adapters([adapters[group[0]] for group in groups], base)
        losses = compute_sequence_losses(base, batch, list(map(len, groups)), loras).cpu().numpy()
        sequence_indices = np.arange(len(rows)).repeat(batch.ids.lengths)[batch.loss]
        means[rows] = np.bincount(sequence_indices, losses) / np.bincount(sequence_indices)
    return means
