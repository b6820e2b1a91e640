"""From a chunk's features to the keys of its candidates."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ctx_to_lora.hypernet.config import PointerConfig
from ctx_to_lora.hypernet.pointer.encoder import ChunkGrid, EncoderBlock, WordWindow, apply_layer_norm
from ctx_to_lora.hypernet.pointer.steering import get_pooled_width
from ctx_to_lora.model.base import Base

WORD_CODE_SHARE = 0.7  # of a query's dimensions; over all query layers
CONTEXT_CODE_SHARE = 0.25
FEATURE_LIMIT = 6.0  # standard deviations
# What each term is multiplied by, so that an optimizer step changes the logits about equally through each.
WORD_GAIN = 0.012
CONTEXT_GAIN = 0.07
DENSE_GAIN = 0.1
# A weight is multiplied by its rate, so that it is learnt that much faster. Calibrated maps must change slowly.
WORD_CODE_RATE = 0.2
CONTEXT_CODE_RATE = 0.3
RIDGE_RATE = 5.0


class KeyParts(NamedTuple):
    """For N positions in K chunks. The word term joins the keys only when the whole document's Gram matrix is known."""

    keys: Tensor  # [N, 2, rank], without the word term
    words: Tensor  # [N, word size]: the sum of the codes of the words around each position
    priorities: Tensor  # [N, 2]
    grams: Tensor  # [K, word size, word size], of the word codes


class KeyEncoder(nn.Module):
    """A key is a sum of three terms.

    The word term matches the question's words with those around the position. The context term matches the
    answer so far with the text up to the position. The dense term is free to match anything, such as "when" with dates.
    """

    feature_mean: Tensor  # [features]
    feature_scale: Tensor

    def __init__(self, config: PointerConfig, base: Base) -> None:
        super().__init__()
        rank = config.rank
        width = config.width
        head_count = len(config.layers or ())
        self.hidden_size = base.config.hidden_size
        state_size = len(config.feature_layers or ()) * self.hidden_size
        feature_size = state_size + head_count * get_pooled_width(base)
        self.word_code_size = max(1, min(int(rank * WORD_CODE_SHARE / head_count), get_pooled_width(base)))
        self.context_code_size = max(1, int(rank * CONTEXT_CODE_SHARE))
        self.register_buffer("feature_mean", torch.zeros(feature_size))
        self.register_buffer("feature_scale", torch.ones(feature_size))
        self.dropout = nn.Dropout(config.dropout)
        self.project = nn.Linear(state_size + rank, width)
        self.count_embedding = nn.Parameter(torch.randn(width) / 4)
        self.blocks = nn.ModuleList(EncoderBlock(width, config.dropout) for _ in range(config.blocks))
        self.window = WordWindow(width, head_count)
        self.word_size = word_size = head_count * self.word_code_size
        self.value_size = head_count * get_pooled_width(base)
        self.log_ridge = nn.Parameter(torch.zeros(2))
        self.to_word_code = nn.Parameter(torch.zeros(self.value_size + rank + width, word_size))
        self.from_word_code = nn.Parameter(torch.zeros(word_size, rank))
        self.to_context_code = nn.Parameter(torch.zeros(rank + self.hidden_size + width, self.context_code_size))
        self.from_context_code = nn.Parameter(torch.zeros(self.context_code_size, rank))
        self.to_dense = nn.Parameter(torch.zeros(2, width, rank))
        self.to_priorities = nn.Parameter(torch.zeros(2, width, 1))

    def standardize(self, features: Tensor) -> list[Tensor]:
        """The hidden states [N, feature layers * hidden] and the pooled layers' values [N, value size]."""
        standardized = (features.float() - self.feature_mean) / self.feature_scale
        return list(standardized.clamp(-FEATURE_LIMIT, FEATURE_LIMIT).tensor_split([-self.value_size], 1))

    def compute_word_keys(self, grams: Tensor) -> Tensor:
        """[G, word size, rank]: from `words` to the keys' word term, given each document's Gram matrix.

        The inverse weighs a word down by how often the document uses it, and tells similar codes apart.
        """
        mean_moment = grams.diagonal(0, -2, -1).mean(-1)[:, None, None]
        relative, absolute = (RIDGE_RATE * self.log_ridge).exp()
        ridge = relative * mean_moment + absolute * self.word_size
        regularized = (grams + ridge * torch.eye(self.word_size, device=grams.device)) / (ridge + mean_moment / 2)
        return WORD_GAIN * WORD_CODE_RATE * torch.linalg.inv_ex(regularized).inverse @ self.from_word_code

    def get_context_inputs(self, states: Tensor, embeddings: Tensor) -> Tensor:
        return torch.cat([embeddings, states[:, -self.hidden_size :]], -1)

    def forward(self, features: Tensor, ids: Tensor, embeddings: Tensor, lengths: Sequence[int]) -> KeyParts:
        """Encode chunks of these `lengths` laid end to end.

        Args:
            features: [N, features], the base's hidden states and attention values.
            ids: [N], the tokens.
            embeddings: [N, rank], their whitened embeddings.
            lengths: The number of positions in each chunk.
        """
        grid = ChunkGrid(lengths, ids.device)
        padded_ids = grid.pad(ids + 1)
        counts = grid.unpad((padded_ids[..., None] == padded_ids[:, None]).sum(-1))
        states, values = self.standardize(features)
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=features.dtype == torch.bfloat16):
            hidden = self.project(self.dropout(torch.cat([embeddings, states], -1)))
            hidden = hidden + counts.log()[:, None] * self.count_embedding
            for block in self.blocks:
                hidden = block(hidden, grid)
            hidden = apply_layer_norm(hidden)
            word_codes = torch.cat([values, embeddings, hidden], -1) @ (WORD_CODE_RATE * self.to_word_code)
            words = self.window(hidden, word_codes.unflatten(1, (-1, self.word_code_size)), grid).flatten(1)
            context = torch.cat([self.get_context_inputs(states, embeddings), hidden], -1) @ self.to_context_code
            matches = context @ (CONTEXT_GAIN * CONTEXT_CODE_RATE**2 * self.from_context_code)
            # To copy a token, its own state matters; to stop, that of the last token. A chunk's last copy is unused.
            sides = torch.stack([hidden.roll(-1, 0), hidden])
            dense = DENSE_GAIN * self.dropout(sides) @ self.to_dense
            priorities = (sides @ self.to_priorities)[..., 0].T
        padded_codes = grid.pad(word_codes.float())
        keys = matches.float()[:, None] + dense.float().transpose(0, 1)
        return KeyParts(keys, words.float(), priorities.float(), padded_codes.mT @ padded_codes)
