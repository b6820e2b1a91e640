"""Batched decoding with a different adapter for each sequence. Sequences are added and removed between any two steps.

New prompts are prefilled as one pack, in the same forward pass as the other sequences' next tokens. There is no
padding, and a shared prefix is computed once.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctx_to_lora.engine.kv_cache import KeyValueCache, PrefillResult
from ctx_to_lora.engine.model_runner import ModuleLoras
from ctx_to_lora.engine.runtime import Runtime
from ctx_to_lora.engine.sequence import SequenceState
from ctx_to_lora.engine.static_decoder import StaticDecoder
from ctx_to_lora.engine.step_attention import PrefillAttention, StepAttention
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Lora, Loras, Routing, concatenate_loras, slice_loras


class _Group(NamedTuple):
    """The sequences that use one document's LoRAs. All of them may have been removed."""

    sequences: list[SequenceState]
    loras: Loras
    prefix: Sequence[Tensor] | None


class RunningBatch:
    """The sequences that are being decoded. One step is `sample_tokens(compute_logits())`."""

    def __init__(self, base: Base, runtime: Runtime | None = None) -> None:
        self.base = base
        self.runtime = runtime or Runtime(base)
        self.cache = KeyValueCache(base.device)
        self._decoder: StaticDecoder | None = None  # while there is one, it holds the keys and values, not `cache`
        self._set_groups([])

    @property
    def sequences(self) -> list[SequenceState]:
        return [sequence for group in self._groups for sequence in group.sequences]

    @property
    def has_static_decoder(self) -> bool:
        return self._decoder is not None

    @property
    def kv_cache_bytes(self) -> int:
        return (self._decoder or self.cache).nbytes

    def add_sequences(
        self,
        groups: Sequence[Sequence[SequenceState]],
        loras: Loras,
        prefill: PrefillResult | None = None,
        prefix: Sequence[Tensor] | None = None,
    ) -> None:
        """Append sequences after the existing ones.

        Args:
            groups: The sequences of `groups[g]` get document g's LoRAs.
            loras: The stacked LoRAs of `len(groups)` documents.
            prefill: The keys and values of each prompt without its last token. By default the next step computes them.
            prefix: Without `prefill`, those of some first tokens that all the prompts share, from a `PrefixCache`.
        """
        self._release_decoder()
        if prefill:
            assert all(sequence.is_prefilled for sequence in self.sequences), "the cache is in the order of sequences"
            self._cache_prefill(prefill, groups)
        added = [_Group(list(group), _select_document(loras, g), prefix) for g, group in enumerate(groups)]
        self._set_groups([*self._groups, *added])

    def remove_sequences(self, sequences: Collection[SequenceState]) -> None:
        removed = set(sequences)
        cached = [sequence for sequence in self.sequences if sequence.is_prefilled]
        kept_indices = [index for index, sequence in enumerate(cached) if sequence not in removed]
        (self._decoder or self.cache).keep_sequences(kept_indices)
        for group in self._groups:
            group.sequences[:] = [sequence for sequence in group.sequences if sequence not in removed]
        if not kept_indices:
            self._release_decoder()
        if 2 * sum(bool(group.sequences) for group in self._groups) <= len(self._groups):
            self._set_groups(self._groups)

    @torch.inference_mode()
    def compute_logits(self) -> Tensor:
        """Return the logits [sequences, vocabulary] of each sequence's next token."""
        base = self.base
        runner = self.runtime.runner
        ids = np.array([sequence.last_token_id for sequence in self.sequences if sequence.is_prefilled], np.int64)
        new_groups = [group for group in self._groups if group.sequences and not group.sequences[0].is_prefilled]
        if not new_groups and (decoder := self._acquire_decoder(ids)):
            return decoder.compute_logits(ids)
        positions = self.cache.allocate_step() if len(ids) else ids
        output_indices = np.arange(len(ids))
        token_counts = [len(group.sequences) for group in self._groups]
        prefill = None
        if new_groups:
            layout = Layout.from_groups([[each.prompt_ids for each in group.sequences] for group in new_groups])
            prefill = PrefillAttention(layout, [group.prefix for group in new_groups], base.device)
            output_indices = np.r_[output_indices, len(ids) + prefill.last_token_indices]
            ids = np.r_[ids, layout.ids[prefill.computed_indices]]
            positions = np.r_[positions, layout.positions[prefill.computed_indices]]
            counts = dict(zip(map(id, new_groups), prefill.token_counts, strict=True))
            token_counts = [counts.get(id(group), len(group.sequences)) for group in self._groups]

        runner.record_step(len(ids))
        attention = StepAttention(self.cache, base.to_tensor(positions)[None], prefill)
        hidden = runner.compute_hidden(base.to_tensor(ids), attention, self._route_loras(token_counts))
        if prefill:
            self._cache_prefill(prefill.result, [group.sequences for group in new_groups])
        return runner.compute_logits(hidden[base.to_tensor(output_indices)])

    def sample_tokens(self, logits: Tensor) -> None:
        """Append each sequence's next token, and remove the sequences that are then finished."""
        sequences = self.sequences
        indices_by_sampling = defaultdict(list)
        for index, sequence in enumerate(sequences):
            indices_by_sampling[sequence.sampling].append(index)
        for sampling, indices in indices_by_sampling.items():
            members = [sequences[index] for index in indices]
            member_logits = logits if len(indices_by_sampling) == 1 else logits[indices]
            member_logits = sampling.apply_penalties(member_logits, [member.output_ids for member in members])
            token_ids = sampling.sample_tokens(member_logits, [member.rng for member in members])
            for member, token_id in zip(members, token_ids.tolist(), strict=True):
                member.output_ids.append(token_id)
        self.remove_finished_sequences()

    def remove_finished_sequences(self) -> None:
        if finished := [sequence for sequence in self.sequences if sequence.is_finished]:
            self.remove_sequences(finished)

    def _cache_prefill(self, prefill: PrefillResult, groups: Sequence[Sequence[SequenceState]]) -> None:
        self.cache.add_sequences(prefill)
        for group in groups:
            for sequence in group:
                sequence.is_prefilled = True

    def _set_groups(self, groups: list[_Group]) -> None:
        self._groups = [group for group in groups if group.sequences]
        self._stacked_loras: Loras | None = None
        self._sliced_loras: tuple[list[int], ModuleLoras] | None = None  # with the token counts that they are for

    def _stack_loras(self) -> Loras:
        if self._stacked_loras is None:
            self._stacked_loras = concatenate_loras([group.loras for group in self._groups], [1] * len(self._groups))
        return self._stacked_loras

    def _route_loras(self, token_counts: list[int]) -> Routing | ModuleLoras:
        """A GPU multiplies stacked factors in one kernel. On a CPU, stacking would take as long as a step."""
        if self.base.device.type != "cpu" or self.base.has_compiled_layers:
            return Routing(self._stack_loras(), token_counts)
        if self._sliced_loras is None or self._sliced_loras[0] != token_counts:
            documents = [group.loras for group in self._groups]
            self._sliced_loras = token_counts, slice_loras(documents, token_counts, self.base.dtype)
        return self._sliced_loras[1]

    def _acquire_decoder(self, ids: np.ndarray) -> StaticDecoder | None:
        """Return a static decoder that holds all the sequences and can append `ids`, if the pool has one."""
        if self._decoder and self._decoder.is_full:
            self._release_decoder()
        pool = self.runtime.decoder_pool
        if pool and not self._decoder:
            lengths = [len(sequence.prompt_ids) + len(sequence.output_ids) - 1 for sequence in self.sequences]
            if pool.accepts_batch(lengths, self._stack_loras()):
                documents = [g for g, group in enumerate(self._groups) for _ in group.sequences]
                self._decoder = pool.acquire_decoder(ids, self.cache.export_sequences(), self._stack_loras(), documents)
            if self._decoder:
                self.cache.keep_sequences([])
        return self._decoder

    def _release_decoder(self) -> None:
        if self._decoder and self.runtime.decoder_pool:
            if self.sequences:
                self.cache.add_sequences(self._decoder.export_sequences())
            self.runtime.decoder_pool.release_decoder(self._decoder)
            self._decoder = None


def _select_document(loras: Loras, index: int) -> Loras:
    return {
        name: Lora(*(factor if factor.shape[0] == 1 else factor[index : index + 1] for factor in lora))
        for name, lora in loras.items()
    }
