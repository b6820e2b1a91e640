"""From a sequence's logits to its next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper

from ctx_to_lora.errors import require

GREEDY_BELOW = 1e-5  # a lower temperature could overflow the logits


@dataclass(frozen=True)
class SamplingParams:
    """Sampling parameters. They apply in the order penalties, `temperature`, `top_k`, `min_p`, `top_p`."""

    max_new_tokens: int = 128
    temperature: float = 0.0  # zero is greedy
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0  # as a fraction of the highest probability
    presence_penalty: float = 0.0  # subtracted from the logit of each token that is in the answer so far
    frequency_penalty: float = 0.0  # the same, multiplied by the token's occurrence count

    def __post_init__(self) -> None:
        require(self.max_new_tokens > 0, f"max_new_tokens is {self.max_new_tokens}; it must be above zero.")
        require(0 <= self.temperature < math.inf, f"temperature is {self.temperature}; it must be zero or more.")
        require(0 < self.top_p <= 1, f"top_p is {self.top_p}; it must be above 0 and at most 1.")
        require(self.top_k is None or self.top_k > 0, f"top_k is {self.top_k}; it must be above zero.")
        require(0 <= self.min_p <= 1, f"min_p is {self.min_p}; it must be from 0 to 1.")
        for name in ("presence_penalty", "frequency_penalty"):
            require(abs(getattr(self, name)) <= 2, f"{name} is {getattr(self, name)}; it must be from -2 to 2.")

    def apply_penalties(self, logits: Tensor, output_ids: Sequence[Sequence[int]]) -> Tensor:
        """Return `logits` [sequences, vocabulary] less the penalties for each sequence's output so far."""
        if not (self.presence_penalty or self.frequency_penalty):
            return logits
        flat_indices = [index * logits.shape[1] + token for index, ids in enumerate(output_ids) for token in ids]
        seen, counts = torch.tensor(flat_indices, dtype=torch.long).unique(return_counts=True)
        penalties = self.presence_penalty + self.frequency_penalty * counts.to(logits)
        return logits.flatten().index_add(0, seen.to(logits.device), -penalties).view_as(logits)

    def sample_tokens(self, logits: Tensor, rngs: Sequence[np.random.Generator]) -> Tensor:
        """Return one token for each sequence. Each has its own generator, so the batch does not affect it."""
        if self.temperature < GREEDY_BELOW:
            # On the CPU, NumPy's argmax is vectorized and torch's is not.
            return torch.from_numpy(logits.detach().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
        filters = [TopKLogitsWarper(self.top_k)] if self.top_k else []
        filters += [MinPLogitsWarper(float(self.min_p))] if self.min_p else []
        probabilities = LogitsProcessorList(filters)(None, logits / self.temperature).softmax(-1)
        return _sample_nucleus(probabilities, rngs, self.top_p)


def _sample_nucleus(weights: Tensor, rngs: Sequence[np.random.Generator], top_p: float) -> Tensor:
    """Nucleus sampling by rejection, which avoids sorting the vocabulary.

    A token is outside the nucleus if the more probable ones sum to `top_p`. Its sequence samples again from those.
    """
    cumulative = weights.cumsum(-1)
    draws = cumulative.new_tensor([[1 - rng.random()] for rng in rngs])
    tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
    if top_p < 1:
        larger = weights * (weights > weights.gather(1, tokens))
        if rejected := (larger.sum(-1).double() >= top_p).nonzero()[:, 0].tolist():
            tokens[rejected, 0] = _sample_nucleus(larger[rejected], [rngs[index] for index in rejected], top_p)
    return tokens[:, 0]
