"""The pointer hypernetwork.

Each position of a document offers two candidates: copy the next token, or end the answer here. A candidate has a key,
and the most useful candidates become slots in the base's last MLP. A steered base turns a prompt into a query.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctx_to_lora.errors import require
from ctx_to_lora.hypernet.config import PointerConfig
from ctx_to_lora.hypernet.contract import CalibrationBatch, Chunks, Hypernet
from ctx_to_lora.hypernet.features import hidden_states
from ctx_to_lora.hypernet.pointer.calibration import calibrate_pointer
from ctx_to_lora.hypernet.pointer.keys import KeyEncoder
from ctx_to_lora.hypernet.pointer.slots import LOGIT_OFFSET, SlotLayer
from ctx_to_lora.hypernet.pointer.steering import Steering
from ctx_to_lora.model.base import Base, checked_layers
from ctx_to_lora.model.lora import Loras
from ctx_to_lora.model.shared_factors import FactorKey

CONSTANT_SLOTS = 16  # for the tokens that answers need and documents lack, such as those of a refusal
MAX_SLOT_SHARE = 5 / 6  # of the MLP's neurons
UNUSED_PRIORITY = -1e4
PRIORITY_OFFSET = -3.0  # few candidates are ever used
SHARED_KEY_RATE = 2.0


class Candidates(NamedTuple):
    """Two for each position, from the last token of a chunk's header to the chunk's last token."""

    keys: Tensor  # [positions, 2, rank], without the word term
    ids: Tensor  # [positions, 2]: the next token and the stop token; -1 where there is no such candidate
    priorities: Tensor  # [positions, 2]: the log-odds that an answer uses the candidate
    words: Tensor  # [positions, word size]
    grams: Tensor  # [K, word size, word size]


class PointerHypernet(Hypernet):
    """A chunk's summary is a table with a row for each candidate: its key, words, token id and priority.

    The table's first rows hold the chunk's Gram matrix instead.
    """

    config_class = PointerConfig
    objective = "pointer"
    is_scalable = False
    copy_rate = 1.0  # how often a firing slot determines the next token; calibration measures it, and it is not saved
    constant_ids: Tensor  # [constant slots]: the stop token first

    def __init__(self, config: PointerConfig, base: Base) -> None:
        depth = base.depth
        default_features = [max(depth * tenths // 10 - 1, 0) for tenths in (3, 5, 8)]
        config = replace(
            config,
            rank=min(config.rank, base.config.hidden_size),
            slots=min(config.slots, int(base.config.intermediate_size * MAX_SLOT_SHARE)),
            layers=checked_layers("hypernet.layers", config.layers or range(depth)[-3:], depth),
            feature_layers=checked_layers("hypernet.feature_layers", config.feature_layers or default_features, depth),
        )
        require(config.slots > CONSTANT_SLOTS, f"hypernet.slots is {config.slots}; it must be over {CONSTANT_SLOTS}.")
        super().__init__(config, base)
        self.feature_depths = sorted({*(layer + 1 for layer in self.config.feature_layers), *self.config.layers})
        self.key_encoder = KeyEncoder(config, base)
        self.steering = Steering(config, base, self.key_encoder.word_code_size)
        self.slot_layer = SlotLayer(base, config.rank, config.slots)
        self.targets = self.steering.targets + self.slot_layer.targets
        self.strength_module = self.slot_layer.targets[1]  # `up_proj`'s update is a factor of each slot's output
        self.register_buffer("constant_ids", torch.full((CONSTANT_SLOTS,), -1))
        self.constant_keys = nn.Parameter(torch.zeros(CONSTANT_SLOTS, config.rank))
        self.shared_key = nn.Parameter(torch.zeros(config.rank))

    @torch.no_grad()
    def calibrate(self, examples: Iterable[CalibrationBatch]) -> None:
        if not self.slot_layer.output_scale:
            calibrate_pointer(self, examples)

    @property
    def encoding(self) -> str:
        return f"pointer {self.config.feature_layers} {self.config.layers}"

    def encode(self, chunks: Sequence[np.ndarray]) -> Tensor:
        states = hidden_states(self.base, chunks, self.feature_depths).unbind(1)
        return self.join_features(dict(zip(self.feature_depths, states, strict=True)))

    def join_features(self, states: Mapping[int, Tensor]) -> Tensor:
        """The feature layers' outputs and the query layers' attention values, from the states at `feature_depths`."""
        features = [states[layer + 1] for layer in self.config.feature_layers]
        for layer in self.config.layers:
            block = self.base.decoder.layers[layer]
            values = block.self_attn.v_proj(block.input_layernorm(states[layer]))
            features.append(values[:, : self.steering.pooled_width])
        return torch.cat(features, -1)

    def compute_candidates(self, features: Tensor, chunks: Chunks) -> Candidates:
        start = chunks.header_length - 1
        positions = np.concatenate([np.arange(length) for length in chunks.lengths])
        indexes = np.flatnonzero(positions >= start)
        ids = np.concatenate(chunks.ids).astype(np.int64)[indexes]
        is_header = positions[indexes] == start
        next_ids = self.base.to_tensor(np.roll(np.where(is_header, -1, ids), -1))
        stop_ids = self.constant_ids[0].where(self.base.to_tensor(~is_header), -1)
        token_ids = self.base.to_tensor(ids)
        parts = self.key_encoder(
            features[self.base.to_tensor(indexes)],
            token_ids,
            self.slot_layer.embed_tokens(token_ids),
            [length - start for length in chunks.lengths],
        )
        keys = self._add_shared_key(parts.keys)
        candidate_ids = torch.stack([next_ids, stop_ids], 1)
        return Candidates(keys, candidate_ids, parts.priorities + PRIORITY_OFFSET, parts.words, parts.grams)

    def compute_constant_keys(self) -> Tensor:
        return self._add_shared_key(SHARED_KEY_RATE * self.constant_keys)

    def summarize(self, features: Tensor, chunks: Chunks) -> Tensor:
        keys, ids, priorities, words, grams = self.compute_candidates(features, chunks)
        # An unused candidate's key comes from the next chunk in the batch, which may be another document's.
        keys = keys.where(ids[..., None] >= 0, 0.0)
        priorities = priorities.where(ids >= 0, UNUSED_PRIORITY)
        rows = torch.cat([words[:, None].expand(-1, 2, -1), keys, ids[..., None], priorities[..., None]], -1)
        lengths = [length - chunks.header_length + 1 for length in chunks.lengths]
        row_count = 2 * self.config.max_chunk_tokens
        tables = torch.stack([_select_rows(table.flatten(0, 1), row_count) for table in rows.split(lengths)])
        return self._join_summaries(grams, tables)

    def merge(self, summaries: Tensor) -> Tensor:
        """Keep the tables' best rows: as many tables as would fill the slots."""
        gram, rows = self._split_summaries(summaries)
        row_count = len(rows) // len(summaries)
        table_count = min(len(summaries), -(-self.config.slots // row_count))
        tables = _select_rows(rows, table_count * row_count).unflatten(0, (table_count, row_count))
        return self._join_summaries(F.pad(gram[None], (0, 0, 0, 0, 0, table_count - 1)), tables)

    def forward(self, documents: Sequence[Tensor]) -> Loras:
        capacity = self.config.slots - CONSTANT_SLOTS
        grams, tables = zip(*map(self._split_summaries, documents), strict=True)
        rows = torch.stack([_select_rows(table, capacity) for table in tables])
        words, keys = rows[..., :-2].tensor_split([self.key_encoder.word_size], -1)
        keys = keys + words @ self.key_encoder.compute_word_keys(torch.stack(grams))
        keys = torch.cat([self.compute_constant_keys().expand(len(rows), -1, -1), keys], 1)
        ids = torch.cat([self.constant_ids.expand(len(rows), -1), rows[..., -2].long()], 1)
        return self.steering() | self.slot_layer(keys, ids)

    def list_shared_factors(self) -> list[FactorKey]:
        gate_name, up_name, down_name = self.slot_layer.targets
        steering = [(name, side) for name in self.steering.targets for side in (0, 1)]
        return [*steering, (gate_name, 0), (up_name, 0), (down_name, 1)]

    def compute_strengths(self, features: Tensor, chunks: Chunks) -> Tensor:
        """For each token after the chunks' headers, the predicted probability that an answer copies it."""
        candidates = self.compute_candidates(features, chunks)
        return candidates.priorities[:, 0][candidates.ids[:, 0] >= 0].sigmoid()

    def compute_empty_slots(self) -> Loras:
        """The last MLP's LoRAs with no slot in use: what any adapter does to a prompt that matches none."""
        keys = self.shared_key.new_zeros(1, self.config.slots, self.config.rank)
        return self.slot_layer(keys, torch.full(keys.shape[:2], -1, device=keys.device))

    def _join_summaries(self, grams: Tensor, tables: Tensor) -> Tensor:
        return torch.cat([F.pad(grams, (0, tables.shape[2] - grams.shape[2])), tables], 1)

    def _split_summaries(self, summaries: Tensor) -> tuple[Tensor, Tensor]:
        """One document's Gram matrix, and all its rows."""
        size = self.key_encoder.word_size
        return summaries[:, :size, :size].sum(0), summaries[:, size:].flatten(0, 1)

    def _add_shared_key(self, keys: Tensor) -> Tensor:
        return keys + (SHARED_KEY_RATE * self.shared_key - LOGIT_OFFSET * self.slot_layer.unit_key)


def _select_rows(rows: Tensor, count: int) -> Tensor:
    """The `count` rows of highest priority, with unused rows after them if there are too few."""
    unused = F.pad(rows.new_full((max(count - len(rows), 0), 2), UNUSED_PRIORITY), (rows.shape[1] - 2, 0))
    return torch.cat([rows[rows[:, -1].argsort(descending=True, stable=True)[:count]], unused])
