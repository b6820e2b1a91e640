"""Regularization on prompts unrelated to the document, so that an adapter preserves the base's answers to them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctx_to_lora.data import IGNORE, ChatFormat
from ctx_to_lora.data.hashing import hash_json
from ctx_to_lora.data.ragged import compute_offsets
from ctx_to_lora.engine.logprobs import LogprobRecorder
from ctx_to_lora.engine.sampling import SamplingParams
from ctx_to_lora.engine.scheduler import generate_groups
from ctx_to_lora.engine.sequence import SequenceGroup, SequenceState
from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.files import write_atomically
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.loss import TopKLogprobs, compute_token_losses
from ctx_to_lora.tensor_files import read_tensors, write_tensors
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.labeled_batch import LabeledBatch
from ctx_to_lora.train.teacher import TOP_K

POOL = 2048  # the maximum number of prompts, divided equally among the sources
FIRST_WEIGHT = 3  # the first token's loss weight; it determines whether the answer comes from the document


class RegularizationBatch(NamedTuple):
    """A batch of prompts, with the answers and top-k log-probabilities of the base without an adapter."""

    answers: LabeledBatch
    teacher: TopKLogprobs

    def compute_divergence(self, base: Base, hidden: Tensor) -> Tensor:
        """Return the weighted sum of the answer tokens' KL divergences, from the `hidden` states that predict them."""
        losses = compute_token_losses(base, hidden, base.to_tensor(self.answers.targets), self.teacher)
        return losses @ self.compute_weights(base)

    def compute_weights(self, base: Base) -> Tensor:
        """[N]: the weight of each of the answers' tokens."""
        is_first = np.diff(self.answers.rows, prepend=-2) != 1
        return base.to_tensor(np.where(is_first, FIRST_WEIGHT, 1).astype(np.float32))


class UnrelatedRegularizer:
    """The base answers each prompt once without an adapter, and its distribution at each token is the target.

    `draw` samples from torch's global RNG, which the training loop seeds for each pack.
    """

    def __init__(
        self,
        sources: Sequence[Sequence[Any]],
        base: Base,
        chat: ChatFormat,
        size: int,
        answer_tokens: int = TrainConfig.unrelated_tokens,
        cache_directory: Path | None = None,
    ) -> None:
        """`sources` holds each dataset's questions or chats. A batch has `size` of them, taken round-robin.

        The base's answers are stored in `cache_directory`, so that a resumed or later run does not generate them again.
        """
        rng = np.random.default_rng(0)
        count = min(POOL // len(sources), max(map(len, sources)))
        drawn = [[each[int(index)] for index in np.resize(rng.permutation(len(each)), count)] for each in sources]
        prompts = [np.array(ids) for ids in chat.encode_prompts(list(chain.from_iterable(zip(*drawn, strict=True))))]
        generate = partial(_generate_answers, base, prompts, chat.stop_ids, answer_tokens)
        if cache_directory:
            settings = f"{base.identity} {base.dtype} {base.device.type} {chat.stop_ids} {answer_tokens} {TOP_K}"
            key = hash_json(settings, [ids.tolist() for ids in prompts])
            tensors = _read_or_generate(cache_directory / f"{key}.safetensors", generate)
        else:
            tensors = generate()
        offsets = compute_offsets(tensors["lengths"].tolist())
        answers = np.split(tensors["output_ids"].numpy().copy(), offsets[1:-1])
        self.batches = []
        for start in range(0, len(prompts), size):
            stop = min(start + size, len(prompts))
            rows = slice(offsets[start], offsets[stop])
            teacher = TopKLogprobs(*(tensors[name][rows].to(base.device, copy=True) for name in ("ids", "logprobs")))
            self.batches.append(RegularizationBatch(_label_answers(prompts[start:stop], answers[start:stop]), teacher))

    def draw(self) -> RegularizationBatch:
        return self.batches[int(torch.randint(len(self.batches), ()))]


def _generate_answers(
    base: Base, prompts: Sequence[np.ndarray], stop_ids: Any, answer_tokens: int
) -> dict[str, Tensor]:
    """The greedy answers' lengths, their concatenated tokens, and the top-k ids and log-probabilities at each."""
    rng = np.random.default_rng(0)
    sequences = [SequenceState(ids, stop_ids, SamplingParams(answer_tokens), rng) for ids in prompts]
    recorder = LogprobRecorder(TOP_K)
    generate_groups(base, [SequenceGroup(sequences)], recorder, "Answering unrelated prompts")
    ids, logprobs = recorder.stack_logprobs(*sequences)
    return {
        "lengths": torch.tensor([len(each.output_ids) for each in sequences]),
        "output_ids": torch.tensor([token_id for each in sequences for token_id in each.output_ids]),
        "ids": ids,
        "logprobs": logprobs,
    }


def _read_or_generate(path: Path, generate: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    with suppress(CtxToLoraError):  # a missing or damaged file
        return read_tensors(path, check_finite=False)[0]
    tensors = generate()
    with suppress(OSError), write_atomically(path, durable=False) as temporary_path:
        write_tensors(temporary_path, tensors)
    return tensors


def _label_answers(prompts: Sequence[np.ndarray], answers: Sequence[np.ndarray]) -> LabeledBatch:
    pairs = list(zip(prompts, answers, strict=True))
    ids = [np.r_[prompt, answer] for prompt, answer in pairs]
    labels = np.concatenate([np.r_[np.full(len(prompt), IGNORE), answer] for prompt, answer in pairs])
    return LabeledBatch.from_streams(
        np.concatenate(ids), labels, compute_offsets(list(map(len, ids))), np.zeros(len(ids), int)
    )
