"""Two baseline implementations of the pointer's training loss, with the same hypernetwork and torch's own matmul."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ctx_to_lora.data import Pack
from ctx_to_lora.hypernet.pointer.network import CONSTANT_SLOTS
from ctx_to_lora.hypernet.pointer.slots import LOGIT_OFFSET, MAX_LOGIT
from ctx_to_lora.model.attention import IMPLEMENTATION
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Loras, Routing
from ctx_to_lora.train.objective import extract_chunks
from ctx_to_lora.train.pointer_objective import IMPOSSIBLE, MARGIN, OVERFLOW_WEIGHT, PRIORITY_WEIGHT, PointerObjective
from ctx_to_lora.train.pointer_targets import PointerTargets

# Doc-to-LoRA's large temporaries are computed in slices of this size, which on the CPU avoids page faults.
SLICE_BYTES = {"cpu": 2**27, "cuda": 2**32}


class PeerLoss(ABC):
    """Calling it on a pack returns `PointerObjective`'s summed loss, computed one document at a time."""

    def __init__(self, objective: PointerObjective) -> None:
        self.hypernet = objective.hypernet
        self.base = objective.base
        self.chat = objective.chat
        self.constant_ids = self.hypernet.constant_ids.tolist()

    @abstractmethod
    def encode_chunks(self, chunks: Sequence[np.ndarray]) -> Tensor:
        """Return the hypernetwork's features of the concatenated `chunks`."""

    @abstractmethod
    def run_base(self, sequences: Sequence[np.ndarray], loras: Loras) -> tuple[Tensor, Tensor]:
        """Return the last MLP's inputs and the final normalized states of the concatenated `sequences`."""

    @abstractmethod
    def score_keys(self, mlp_inputs: Tensor, indices: Tensor, keys: Tensor) -> Tensor:
        """Return the products of one document's `keys` with the queries at `indices` of its `mlp_inputs`."""

    @abstractmethod
    def compute_base_losses(self, states: Tensor, indices: Tensor, targets: Tensor) -> Tensor:
        """Return the base's cross-entropy for `targets`, at `indices` of its final `states`."""

    def __call__(self, pack: Pack) -> Tensor:
        hypernet = self.hypernet
        to_tensor = self.base.to_tensor
        targets = PointerTargets.from_pack(pack, self.chat, self.constant_ids)
        answers = targets.answers
        chunks = extract_chunks(pack)
        candidates = hypernet.compute_candidates(self.encode_chunks(chunks.ids), chunks)
        sequences = [ids for group in answers.groups for ids in group]
        labelled = np.flatnonzero(np.isin(np.concatenate(answers.layout.sequence_indices), answers.rows))
        free = np.flatnonzero(~targets.is_span & (targets.columns[:, 0] < 0))  # the base may predict these tokens
        loras = hypernet.steering() | (hypernet.compute_empty_slots() if len(free) else {})
        mlp_inputs, states = self.run_base(sequences, loras)
        base_losses = self.compute_base_losses(states, to_tensor(labelled[free]), to_tensor(answers.targets[free]))
        base_logits = base_losses.new_full(labelled.shape, IMPOSSIBLE).index_put(
            (to_tensor(free),), MARGIN - base_losses
        )

        token_documents = pack.qa_document.repeat([len(ids) for ids in sequences])
        total = base_logits.new_zeros(())
        for document in range(pack.chunk_document[-1] + 1):
            tokens, positions, own_chunks, own_answers = (
                slice(*documents.searchsorted([document, document + 1]))
                for documents in (token_documents, targets.position_documents, pack.chunk_document, answers.document)
            )
            [word_keys] = hypernet.key_encoder.compute_word_keys(candidates.grams[own_chunks].sum(0, keepdim=True))
            keys = candidates.keys[positions] + (candidates.words[positions] @ word_keys)[:, None]
            keys = torch.cat([hypernet.compute_constant_keys(), keys.flatten(0, 1)])
            is_used = torch.cat([hypernet.constant_ids, candidates.ids[positions].flatten()]) >= 0
            scores = self.score_keys(mlp_inputs[tokens], to_tensor(labelled[own_answers] - tokens.start), keys)
            columns = targets.columns[own_answers]
            total = total + _compute_document_loss(
                (scores + LOGIT_OFFSET).where(is_used, IMPOSSIBLE),
                base_logits[own_answers],
                to_tensor(np.where(columns < CONSTANT_SLOTS, columns, columns - 2 * positions.start)),
                candidates.priorities[positions].flatten(),
                is_used[CONSTANT_SLOTS:],
            )
        return total


def _compute_document_loss(
    logits: Tensor, base_logits: Tensor, columns: Tensor, priorities: Tensor, is_candidate: Tensor
) -> Tensor:
    right = logits.gather(1, columns.clamp(min=0)).where(columns >= 0, IMPOSSIBLE)
    slot_mass = logits.logsumexp(1)
    losses = MARGIN + F.softplus(slot_mass - MARGIN) - right.logsumexp(1).logaddexp(base_logits)
    overflow = (slot_mass - MAX_LOGIT + 1).relu().square()
    shares = right.detach().softmax(1) * (columns >= 0)
    usage = logits.new_zeros(logits.shape[1]).index_add(0, columns.clamp(min=0).flatten(), shares.flatten())
    priority_loss = F.binary_cross_entropy_with_logits(
        priorities, usage[CONSTANT_SLOTS:].clamp(max=1), is_candidate.float(), reduction="sum"
    )
    return losses.sum() + OVERFLOW_WEIGHT * overflow.sum() + PRIORITY_WEIGHT * priority_loss


class PlainLoss(PeerLoss):
    """The stock model on length-bucketed padded batches. A document is encoded once, and only needed logits exist.

    Args:
        objective: Provides the hypernetwork and the base.
        attention: The transformers attention implementation.
        batch_tokens: The maximum size of a padded batch.
    """

    def __init__(self, objective: PointerObjective, attention: str, batch_tokens: int) -> None:
        super().__init__(objective)
        self.attention = attention
        self.batch_tokens = batch_tokens

    @torch.no_grad()
    def encode_chunks(self, chunks: Sequence[np.ndarray]) -> Tensor:
        config = self.hypernet.config
        layers = self.base.decoder.layers
        modules = [layers[index] for index in config.feature_layers]
        value_modules = [layers[index].self_attn.v_proj for index in config.layers]
        outputs = self._run_batches(chunks, modules + value_modules)
        values = [each[:, : self.hypernet.steering.pooled_width] for each in outputs[len(modules) :]]
        return torch.cat(outputs[: len(modules)] + values, 1)

    def run_base(self, sequences: Sequence[np.ndarray], loras: Loras) -> tuple[Tensor, Tensor]:
        def add_update(a: Tensor, b: Tensor, _: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            return output + inputs[0] @ a @ b

        base = self.base
        block = base.decoder.layers[-1]
        mlp_norm = getattr(block, "pre_feedforward_layernorm", block.post_attention_layernorm)
        with ExitStack() as hooks:
            for name, lora in loras.items():
                factors = (factor[0].to(base.dtype) for factor in lora)
                hooks.enter_context(base.linears[name].register_forward_hook(partial(add_update, *factors)))
            mlp_inputs, states = self._run_batches(sequences, [mlp_norm, base.decoder.norm])
        return mlp_inputs, states

    def score_keys(self, mlp_inputs: Tensor, indices: Tensor, keys: Tensor) -> Tensor:
        return self.hypernet.slot_layer.compute_queries(mlp_inputs[indices]) @ keys.T

    def compute_base_losses(self, states: Tensor, indices: Tensor, targets: Tensor) -> Tensor:
        return _compute_cross_entropy(self.base, states[indices], targets)

    def _run_batches(self, sequences: Sequence[np.ndarray], modules: Sequence[torch.nn.Module]) -> list[Tensor]:
        """Return each of `modules`' outputs for the concatenated `sequences`."""
        base = self.base
        outputs: dict[torch.nn.Module, list[Tensor]] = {module: [] for module in modules}
        token_indices = {}
        offset = 0
        with _use_stock_attention(base, self.attention), ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(lambda m, _, y: outputs[m].append(y.flatten(0, 1))))
            for batch in _group_by_length(sequences, self.batch_tokens):
                # Padding is on the right, so a causal model needs no mask for it.
                ids = pad_sequence([torch.from_numpy(sequences[index]) for index in batch], batch_first=True)
                base.decoder(ids.to(base.device, non_blocking=True), use_cache=False)
                for index in batch:
                    token_indices[index] = offset + np.arange(len(sequences[index]))
                    offset += ids.shape[1]
        unpadded = base.to_tensor(np.concatenate([token_indices[index] for index in range(len(sequences))]))
        return [torch.cat(outputs[module]).index_select(0, unpadded) for module in modules]


class DocToLoraLoss(PeerLoss):
    """Doc-to-LoRA's way with a document's QAs grouped: packed sequences, a LoRA for each token, and all the logits.

    It gets this library's packed attention. A document's keys are its LoRA: they are multiplied with each token
    separately, as in Doc-to-LoRA, but broadcast and not copied, since at this rank the copies would not fit in memory.

    Args:
        objective: Provides the hypernetwork and the base.
        is_per_token: If false, a document's keys are multiplied with all its tokens at once, as in this library.
        is_compiled: Whether the decoder layers and the cross-entropy go through `torch.compile`.
    """

    def __init__(self, objective: PointerObjective, is_per_token: bool = True, is_compiled: bool = False) -> None:
        super().__init__(objective)
        self.is_per_token = is_per_token
        self.slice_bytes = SLICE_BYTES[self.base.device.type]
        self.compute_cross_entropy = _compute_cross_entropy
        if is_compiled:
            self.hypernet = copy(self.hypernet)
            self.hypernet.base = self.base = copy_with_compiled_layers(self.base)
            self.compute_cross_entropy = torch.compile(_compute_cross_entropy, dynamic=True)

    def encode_chunks(self, chunks: Sequence[np.ndarray]) -> Tensor:
        with _use_stock_matmul(self.base):
            return self.hypernet.encode(chunks)

    def run_base(self, sequences: Sequence[np.ndarray], loras: Loras) -> tuple[Tensor, Tensor]:
        base = self.base
        layout = Layout.from_groups([[ids] for ids in sequences])
        mlp_inputs: list[Tensor] = []
        captured_inputs = {self.hypernet.slot_layer.targets[0]: mlp_inputs}
        with _use_stock_matmul(base):
            routing = Routing(loras, [len(layout.ids)])
            hidden = base.run(*base.prepare_inputs(layout), routing, captured_inputs=captured_inputs)
        return mlp_inputs[0][0], base.decoder.norm(hidden[0])

    def score_keys(self, mlp_inputs: Tensor, indices: Tensor, keys: Tensor) -> Tensor:
        queries = self.hypernet.slot_layer.compute_queries(mlp_inputs)
        if not self.is_per_token:
            return (queries @ keys.T)[indices]
        slices = queries[:, :, None].split(max(1, self.slice_bytes // keys.nbytes))
        return torch.cat([torch.bmm(keys.expand(len(each), -1, -1), each) for each in slices])[indices, :, 0]

    def compute_base_losses(self, states: Tensor, indices: Tensor, targets: Tensor) -> Tensor:
        all_targets = targets.new_zeros(len(states)).index_put((indices,), targets)
        slice_count = -(-4 * len(states) * self.base.config.vocab_size // self.slice_bytes)
        slices = zip(states.chunk(slice_count), all_targets.chunk(slice_count), strict=True)
        return torch.cat([self.compute_cross_entropy(self.base, *each) for each in slices])[indices]


def copy_with_compiled_layers(base: Base) -> Base:
    """Return a compiled copy that shares the weights of `base`, which stays uncompiled."""
    compiled_base = copy(base)
    compiled_base.compile_layers()
    return compiled_base


def _compute_cross_entropy(base: Base, states: Tensor, targets: Tensor) -> Tensor:
    logits = base.model.lm_head(states)
    if base.logit_cap:
        logits = base.logit_cap * torch.tanh(logits / base.logit_cap)
    return F.cross_entropy(logits.float(), targets, reduction="none")


def _group_by_length(sequences: Sequence[np.ndarray], batch_tokens: int) -> Iterator[list[int]]:
    """Longest first. A batch ends at `batch_tokens`, or where a sequence would be over a fifth padding."""
    batch: list[int] = []
    for index in sorted(range(len(sequences)), key=lambda index: -len(sequences[index])):
        width = len(sequences[batch[0]]) if batch else 0
        if width * (len(batch) + 1) > batch_tokens or (
            5 * len(sequences[index]) < 4 * width and 4 * width * len(batch) > batch_tokens
        ):
            yield batch
            batch = []
        batch.append(index)
    yield batch


@contextmanager
def _use_stock_attention(base: Base, attention: str) -> Iterator[None]:
    base.config._attn_implementation = attention
    try:
        yield
    finally:
        base.config._attn_implementation = IMPLEMENTATION


@contextmanager
def _use_stock_matmul(base: Base) -> Iterator[None]:
    """Turn off the oneDNN products that our linear layers use on the CPU."""
    onednn_linears = [linear for linear in base.linears.values() if linear.use_onednn]
    for linear in onednn_linears:
        linear.use_onednn = False
    try:
        yield
    finally:
        for linear in onednn_linears:
            linear.use_onednn = True
