"""The back end that runs a model in this process."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from ctx_to_lora.data import ChatFormat
from ctx_to_lora.engine.logprobs import LogprobRecorder
from ctx_to_lora.engine.sampling import SamplingParams
from ctx_to_lora.engine.scheduler import generate_groups
from ctx_to_lora.engine.sequence import SequenceGroup, SequenceState
from ctx_to_lora.errors import require
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.selfgen.backend import TOO_LONG, UNFINISHED, CompletionOutput, Request, Scores
from ctx_to_lora.top_k import TopKLogprobs


class LocalBackend:
    """Loads the weights on first use. The prefix that a group's prompts share is computed once."""

    def __init__(self, model: ModelConfig, chat: ChatFormat) -> None:
        self.model = model
        self.chat = chat

    @cached_property
    def base(self) -> Base:
        return Base.load(self.model)

    def complete(
        self, groups: Sequence[Sequence[Request]], max_tokens: int, temperature: float, top_k: int = 0
    ) -> list[list[CompletionOutput]]:
        sampling = SamplingParams(max_tokens, temperature, top_p=0.95)
        sequences = [
            [
                SequenceState(prompt, self.chat.stop_ids, sampling, np.random.default_rng(request.seed))
                for request, prompt in zip(group, self._encode_prompts(group), strict=True)
            ]
            for group in groups
        ]
        fitting = [
            [each for each in group if self._fits_context(len(each.prompt_ids) + max_tokens)] for group in sequences
        ]
        recorder = LogprobRecorder(top_k) if top_k else None
        if any(fitting):
            generate_groups(self.base, list(map(SequenceGroup, fitting)), recorder)

        def build_completion(sequence: SequenceState) -> CompletionOutput:
            ids = sequence.output_ids
            if not sequence.is_stopped:
                return CompletionOutput(self.chat.decode(ids), UNFINISHED if ids else TOO_LONG)
            scores = _build_scores(ids, recorder.stack_logprobs(sequence)) if recorder else None
            return CompletionOutput(self.chat.decode(ids[:-1]), scores=scores)

        return [list(map(build_completion, group)) for group in sequences]

    @torch.no_grad()
    def score(self, requests: Sequence[Request], answers: Sequence[str], top_k: int) -> list[CompletionOutput]:
        """Score given `answers` to one group of requests, as `complete` would if the model had generated them."""
        prompts = self._encode_prompts(requests)
        tokens = [[*ids.tolist(), self.chat.stop_ids[0]] for ids in self.chat.encoder.encode(answers)]
        fitting = [i for i in range(len(answers)) if self._fits_context(len(prompts[i]) + len(tokens[i]))]
        completions = [CompletionOutput(answer, TOO_LONG) for answer in answers]
        for first in range(0, len(fitting), 16):
            part = fitting[first : first + 16]
            layout = Layout.from_groups([[np.r_[prompts[i], tokens[i]][:-1] for i in part]])
            hidden = self.base.run(*self.base.prepare_inputs(layout))[0]
            for i, rows in zip(part, layout.sequence_indices, strict=True):
                logits = self.base.compute_logits(hidden[self.base.to_tensor(rows[-len(tokens[i]) :])])
                completions[i] = CompletionOutput(
                    answers[i], scores=_build_scores(tokens[i], TopKLogprobs.from_logits(logits, top_k))
                )
        return completions

    def _encode_prompts(self, requests: Sequence[Request]) -> list[np.ndarray]:
        chats = [request.messages for request in requests]
        return [np.array(ids) for ids in self.chat.encode_prompts(chats)] if chats else []

    def _fits_context(self, length: int) -> bool:
        return self.chat.max_positions is None or length <= self.chat.max_positions


def _build_scores(tokens: list[int], teacher: TopKLogprobs) -> Scores:
    require(teacher.logprobs.isfinite().all(), "The model's logits are not finite. Try model.dtype=float32.")
    return Scores(tokens, teacher.ids.cpu().numpy(), teacher.logprobs.cpu().numpy())
