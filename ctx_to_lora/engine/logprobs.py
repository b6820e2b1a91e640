"""Recording the top-k log-probabilities of generated tokens."""

from collections import defaultdict

import torch
from torch import Tensor

from ctx_to_lora.engine.sequence import SequenceState
from ctx_to_lora.model.loss import TopKLogprobs


class LogprobRecorder:
    """Keeps each sequence's k most probable tokens at each step. Pass it as a scheduler's `on_step`."""

    def __init__(self, k: int) -> None:
        self.k = k
        self._steps: dict[SequenceState, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def __call__(self, sequences: list[SequenceState], logits: Tensor) -> None:
        for sequence, ids, logprobs in zip(sequences, *TopKLogprobs.from_logits(logits, self.k), strict=True):
            self._steps[sequence].append((ids, logprobs))

    def stack_logprobs(self, *sequences: SequenceState) -> TopKLogprobs:
        """Return the top k for each output token of `sequences`, in order."""
        steps = (step for sequence in sequences for step in self._steps[sequence])
        return TopKLogprobs(*map(torch.stack, zip(*steps, strict=True)))
