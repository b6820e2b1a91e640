"""The memory hypernetwork: B is solved from the document's own activations, by ridge regression.

A LoRA is a linear associative memory: `z @ A` is a query, and B holds the stored values. In a recall memory, on
`down_proj`, each document token's activation is the key for the next token. The `search` module describes the other
kind of memory. Training learns only how to form the keys and the values.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctx_to_lora.errors import require
from ctx_to_lora.hypernet.calibration import compute_output_scale
from ctx_to_lora.hypernet.config import MemoryConfig
from ctx_to_lora.hypernet.contract import CalibrationBatch, Chunks, Hypernet
from ctx_to_lora.hypernet.memory import calibration
from ctx_to_lora.hypernet.memory.chunk_batches import ChunkBatches
from ctx_to_lora.hypernet.memory.mixer import Mixer
from ctx_to_lora.hypernet.memory.search import Search
from ctx_to_lora.hypernet.memory.separation import separate_values
from ctx_to_lora.model.base import Base, checked_layers, module_name
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Lora, Loras

LOG_SPEED = 10  # multiplies the stored logarithms of the gain and the ridge, and so their effective learning rate
SEARCH_GAIN = 4  # compensates for the weak match between an average of a question's words and each word's key
# The scales of the learned terms.
KEY_CORRECTION_SCALE = 3  # of `mixed @ to_key`, added to each key
VALUE_CORRECTION_SCALE = 0.1  # of `mixed @ to_value`, added to each value
CONSTANT_SCALE = 0.075  # of `constant`, the document-independent term of B
MAX_FEATURE_MAGNITUDE = 4  # clamps outliers in the RMS-normalized hidden states
# By default, recall memories are on every third layer, counting down from the last.
DEFAULT_LAYER_STRIDE = 3
DEFAULT_LAYER_COUNT = 5
# With search_layers=None, the layers are at the relative depths of these, which were chosen on a base of 30 layers.
REFERENCE_DEPTH = 30
REFERENCE_RECALL_LAYERS = (17, 20, 23, 26)
REFERENCE_SEARCH_LAYERS = (18, 20, 25, 27, 28)


class _Tokens(NamedTuple):
    """The encodings of N text tokens (headers excluded)."""

    ids: Tensor  # [N]
    keys: Tensor  # [memories, N, rank], gated
    value_gate: Tensor  # [memories, N, 1]
    embeddings: Tensor  # [N, hidden]
    mixed: Tensor  # [N, mixer width]
    texts: list[np.ndarray]  # `ids` on the host, chunk by chunk


class MemoryHypernet(Hypernet):
    """A chunk's summary is `K^T [K V]` for each memory. It is a sum over tokens, so chunks add at a fixed rank."""

    config_class = MemoryConfig
    additive = True
    key_basis: Tensor  # [layers, MLP width, basis]; A is this times `projection`
    value_mean: Tensor  # [hidden]
    value_basis: Tensor  # [hidden, hidden]
    output_scale: Tensor  # [memories, 1, hidden]

    def __init__(self, config: MemoryConfig, base: Base) -> None:
        depth = base.depth
        hidden = base.config.hidden_size
        intermediate_size = base.config.intermediate_size
        if config.search_layers is None:
            recall_layers, search_layers = (
                [layer * depth // REFERENCE_DEPTH for layer in layers]
                for layers in (REFERENCE_RECALL_LAYERS, REFERENCE_SEARCH_LAYERS)
            )
            config = replace(config, layers=config.layers or recall_layers, search_layers=search_layers)
        strided_layers = range(depth - 1, -1, -DEFAULT_LAYER_STRIDE)[:DEFAULT_LAYER_COUNT]
        default_feature_layers = [max(depth // 2 - 1, 0), max(depth * 4 // 5 - 1, 0)]
        layers = strided_layers if config.layers is None else config.layers
        features = default_feature_layers if config.feature_layers is None else config.feature_layers
        config = replace(
            config,
            layers=checked_layers("hypernet.layers", layers, depth),
            search_layers=config.search_layers
            and checked_layers("hypernet.search_layers", config.search_layers, depth),
            feature_layers=checked_layers("hypernet.feature_layers", features, depth),
        )
        basis = min(config.basis_size, intermediate_size)
        rank = config.rank
        width = config.mixer_width
        require(rank <= basis, f"hypernet.rank is {rank}; it can be at most {basis} (see hypernet.basis_size).")
        super().__init__(config, base)
        self.recall = [module_name(layer, "down_proj") for layer in self.config.layers]
        self.search = search = Search(config, base) if config.search_layers else None
        self.memories = self.recall + (search.memories if search else [])
        self.targets = self.memories + (search.steered if search else [])
        # The modules that keys are computed from.
        self.captured_modules = self.recall + (search.values if search else [])

        memory_count = len(self.memories)
        self.register_buffer("key_basis", torch.zeros(len(self.recall), intermediate_size, basis))
        self.register_buffer("value_mean", torch.zeros(hidden))
        self.register_buffer("value_basis", torch.zeros(hidden, hidden))
        self.register_buffer("output_scale", torch.zeros(memory_count, 1, hidden))
        self.projection = nn.Parameter(torch.eye(basis, rank).repeat(len(self.recall), 1, 1))
        self.mixer = Mixer((len(self.config.feature_layers) + 1) * hidden, width, config.dropout)
        self.to_key = nn.Parameter(torch.zeros(memory_count, width, rank))
        self.to_value = nn.Parameter(torch.zeros(memory_count, width, hidden))
        self.to_gates = nn.Linear(width, 2 * memory_count)
        for weight in self.to_gates.parameters():
            nn.init.zeros_(weight)
        self.log_ridge = nn.Parameter(torch.zeros(memory_count, 1, 1))
        self.log_gain = nn.Parameter(torch.zeros(memory_count, 1, 1))
        self.constant = nn.Parameter(torch.zeros(memory_count, rank, hidden))

    @torch.no_grad()
    def calibrate(self, examples: Iterable[CalibrationBatch]) -> None:
        if self.output_scale.any():  # already calibrated; the trained weights depend on the current bases
            return
        base = self.base
        recall = self.recall
        documents, answers = calibration.sample_inputs(base, self.memories + self.captured_modules, examples)
        self.value_mean, self.value_basis = calibration.compute_value_basis(base)
        for basis, name in zip(self.key_basis, recall, strict=True):
            samples = [documents.inputs[name], answers.inputs[name]]
            basis.copy_(calibration.compute_key_basis(samples, basis.shape[1], self.config.rank))
        if self.search:
            self.search.calibrate(base, documents)
        size = self.config.gain * answers.final.float().norm(dim=-1).median()
        for scale, name in zip(self.output_scale, self.memories, strict=True):
            share = len(recall) ** -0.5 if name in recall else SEARCH_GAIN * len(self.config.search_layers) ** -0.5
            scale.copy_(size * share * compute_output_scale(base, name, answers.inputs[name]))

    @property
    def encoding(self) -> str:
        return f"memory {self.captured_modules} {self.config.feature_layers}"

    @torch.no_grad()
    def encode(self, chunks: Sequence[np.ndarray]) -> Tensor:
        config = self.config
        (hidden, attention) = self.base.prepare_inputs(Layout.from_groups([[ids] for ids in chunks]))
        captured_inputs: dict[str, list[Tensor]] = {name: [] for name in self.captured_modules}
        outputs = []
        for layer in range(max(config.layers + config.search_layers + config.feature_layers) + 1):
            hidden = self.base.run(hidden, attention, layers=[layer], captured_inputs=captured_inputs)
            if layer in config.feature_layers:
                outputs.append(hidden)
        return self.compute_features({name: inputs[0] for name, inputs in captured_inputs.items()}, outputs)[0]

    def compute_features(self, inputs: dict[str, Tensor], outputs: Sequence[Tensor]) -> Tensor:
        """Concatenate the captured modules' `inputs` and the feature layers' normalized `outputs`.

        A search layer contributes its attention values instead of its inputs.
        """
        keyed = [x if name in self.recall else self.base.linears[name](x) for name, x in inputs.items()]
        normed = [
            F.rms_norm(x.float(), x.shape[-1:]).clamp(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE).to(x.dtype)
            for x in outputs
        ]
        return torch.cat(keyed + normed, -1)

    def _encode_tokens(self, features: Tensor, chunks: Chunks) -> _Tokens:
        texts = [ids[chunks.header_length :] for ids in chunks.ids]
        lengths = list(map(len, texts))
        ids = self.base.to_tensor(np.concatenate(texts).astype(np.int64))
        is_text = np.concatenate([np.arange(length) >= chunks.header_length for length in chunks.lengths])
        text = self.base.to_tensor(np.flatnonzero(is_text))
        ends = [self.key_basis[..., 0].numel(), -len(self.config.feature_layers) * len(self.value_mean)]
        z, v, outputs = features.tensor_split(ends, 1)
        with torch.autocast(features.device.type, torch.bfloat16, enabled=features.dtype == torch.bfloat16):
            embeddings = (self.base.model.lm_head.weight[ids] - self.value_mean) @ self.value_basis
            embeddings = F.normalize(embeddings.float(), dim=-1)
            scaled = (embeddings * math.sqrt(embeddings.shape[1])).to(features.dtype)
            mixed = self.mixer(torch.cat([outputs[text], scaled], -1), lengths)
            # In a recall memory, a token's key is the activation of the preceding token.
            keys = _project_inputs(z.index_select(0, text - 1), self.key_basis @ self.projection)
            if self.search:
                mixed = mixed + self.search.embed_repeat_counts(texts)
                keys = torch.cat([keys, _project_inputs(v.index_select(0, text), self.search.to_keys())])
            keys = keys + KEY_CORRECTION_SCALE * mixed @ self.to_key
            gates = self.to_gates(mixed)
        key_gate, value_gate = (2 * gates.float().sigmoid()).T[..., None].chunk(2)
        keys = key_gate * F.normalize(keys.float(), dim=-1)
        return _Tokens(ids, keys, value_gate, embeddings, mixed.float(), texts)

    def compute_strengths(self, features: Tensor, chunks: Chunks) -> Tensor:
        """Return, for each text token, the product of its key and value gates, averaged over the memories."""
        tokens = self._encode_tokens(features, chunks)
        return (tokens.keys * tokens.value_gate).norm(dim=-1).mean(0)

    def summarize(self, features: Tensor, chunks: Chunks) -> Tensor:
        """Each value is `gate * (stored + VALUE_CORRECTION_SCALE * mixed @ to_value)`.

        Summing over the tokens before multiplying by `to_value` saves one matrix product per token.
        """
        tokens = self._encode_tokens(features, chunks)
        stored = tokens.embeddings
        if self.config.separate:
            stored = separate_values(self.base, tokens.texts, stored, self.value_mean)
        batches = ChunkBatches(list(map(len, tokens.texts)), features.device)
        # The offset keeps every token id distinct from the padding.
        inputs = (tokens.ids + 1, stored, tokens.mixed, tokens.keys.transpose(0, 1), tokens.value_gate.transpose(0, 1))
        sums, trainable = zip(*map(self._sum_tokens, *map(batches.pad, inputs)), strict=True)
        values = torch.einsum("kmrw,mwh->kmrh", batches.join_chunks(trainable), VALUE_CORRECTION_SCALE * self.to_value)
        return batches.join_chunks(sums) + F.pad(values, (self.config.rank, 0))

    def _sum_tokens(
        self, ids: Tensor, stored: Tensor, mixed: Tensor, keys: Tensor, value_gate: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `K^T [K, gate * stored]` and `K^T (gate * mixed)` as [k, memories, rank, ...], for one padded batch.

        Each argument is [k, T, ...].
        """
        keys = keys.transpose(1, 2).contiguous()
        gated = (keys * value_gate.transpose(1, 2)).mT.contiguous()
        trainable = gated.flatten(1, 2) @ mixed
        if self.search:
            recall, search = gated.tensor_split([len(self.recall)], 1)
            gated = torch.cat([recall, search @ self.search.neighbourhood(mixed, ids)], 1)
        values = (gated.flatten(1, 2) @ stored).unflatten(1, gated.shape[1:3])
        return torch.cat([keys.mT @ keys, values], -1), trainable.unflatten(1, gated.shape[1:3])

    def merge(self, summaries: Tensor) -> Tensor:
        return summaries.sum(0, keepdim=True)

    def forward(self, documents: Sequence[Tensor]) -> Loras:
        rank = self.config.rank
        search = self.search
        summaries = torch.cat(list(documents))
        document_indices = self.base.to_tensor(np.arange(len(documents)).repeat(list(map(len, documents))))
        sums = summaries.new_zeros(len(documents), *summaries.shape[1:]).index_add_(0, document_indices, summaries)
        gram, stored = sums.tensor_split([rank], -1)
        ridge = (LOG_SPEED * self.log_ridge).exp()
        gain = (LOG_SPEED * self.log_gain).exp()
        a = [*self.key_basis @ self.projection]
        steering = {}
        if search:
            a = [*a, *search.to_queries()]
            steering = search.build_steering_loras()
            # With more keys than the rank, each value is recalled more weakly. The learned growth can compensate.
            load = gram.diagonal(0, -2, -1).mean(-1)[..., None, None]
            gain = gain * (0.5 + load / 2) ** (LOG_SPEED * search.growth)
        recalled = torch.linalg.solve_ex(gram + ridge * torch.eye(rank, device=gram.device), stored).result
        b = self.output_scale * (gain * (1 + ridge) / math.sqrt(rank) * recalled + CONSTANT_SCALE * self.constant)
        return dict(zip(self.memories, map(Lora, (each[None] for each in a), b.unbind(1)), strict=True)) | steering

    def for_release(self) -> tuple[MemoryConfig, dict[str, Tensor]]:
        """Fold `projection` into `key_basis`, which then equals A."""
        rank = self.config.rank
        folded = {
            "key_basis": (self.key_basis @ self.projection).detach(),
            "projection": torch.eye(rank).repeat(len(self.recall), 1, 1),
        }
        return replace(self.config, basis_size=rank), {**self.state_dict(), **folded}


def _project_inputs(inputs: Tensor, maps: Tensor) -> Tensor:
    """Map `inputs` [N, memories * width] to [memories, N, rank], with each memory's matrix [width, rank]."""
    return inputs.unflatten(1, maps.shape[:2]).transpose(0, 1) @ maps
