"""One epoch's packs, planned from lengths alone. Tokens are read when a pack is accessed."""

from collections import Counter
from collections.abc import Sequence
from typing import overload

import numpy as np

from ctx_to_lora.data.cache.shard_index import ShardIndex
from ctx_to_lora.data.config import DataConfig, PackingConfig
from ctx_to_lora.data.pack import Pack, collate_packs
from ctx_to_lora.data.packing.packer import pack_items
from ctx_to_lora.data.packing.splitting import split_evenly, split_runs
from ctx_to_lora.data.ragged import Ragged, compute_offsets
from ctx_to_lora.data.tokenization.chat import ChatFormat
from ctx_to_lora.errors import require


class PackingPlan(Sequence[Pack]):
    """One epoch's packs, created by `Corpus.packs`. It is an immutable, thread-safe, map-style torch dataset.

    QAs are grouped into samples, a document's samples into the fewest parts that each fit a pack, and parts into packs.

    Args:
        store: The index of the corpus's shards.
        document_sequences: The sequence indices of each document.
        data: The limits on QAs and samples, and the packs' `set_format`.
        packing: The token budgets of a pack.
        chat: The chat format of the QAs.
        context_chat: The chat format of the documents.
        rng: The random generator for shuffling.
        multiple_of: Packs are split until their count is a multiple of this.
        refine: Whether to run the packer's second pass.
    """

    def __init__(
        self,
        store: ShardIndex,
        document_sequences: Ragged,
        data: DataConfig,
        packing: PackingConfig,
        chat: ChatFormat,
        context_chat: ChatFormat,
        rng: np.random.Generator,
        multiple_of: int,
        refine: bool = True,
    ) -> None:
        self.store = store
        self.packing = packing
        self.chat = chat
        self.context_chat = context_chat
        self.document_sequences = document_sequences  # each document's sequences, before any is skipped
        self.max_positions = data.base_model_max_len or chat.max_positions
        self._format = data.set_format
        self._header_length = context_chat.header_length
        kept, too_long = self._filter_by_limits(data)
        self.skipped: dict[str, int] = dict(store.skipped + too_long)  # QAs, by reason
        reasons = "; ".join(f"{count:,}: {reason}" for reason, count in too_long.items() if count)
        require(len(kept), f"No QA is left to pack. Skipped {reasons}. Raise that limit.")

        cap = min(data.max_qas_len or packing.max_input_tokens, packing.max_input_tokens)
        lengths = store.sequence_length[kept.values]
        self.samples = Ragged(kept.values, split_runs(lengths, kept.offsets, cap, data.max_qas_per_sample))
        self.sample_lengths = np.add.reduceat(lengths, self.samples.offsets[:-1], dtype=np.int64)
        self.sample_documents = store.sequence_document[kept.values[self.samples.offsets[:-1]]]

        by_document = np.searchsorted(self.samples.offsets, kept.offsets)
        parts = Ragged(
            np.arange(len(self.samples)),
            split_evenly(self.sample_lengths, by_document, packing.max_input_tokens),
        )
        packed = pack_items(
            self._compute_sizes(parts), (packing.max_input_tokens, packing.max_context_tokens), rng, refine
        )
        in_order = parts.take(packed.values)
        packs = self._split_to_multiple(Ragged(in_order.values, in_order.offsets[packed.offsets]), multiple_of)
        sizes = self._compute_sizes(packs)
        order = _compute_balanced_order(sizes.sum(axis=1), multiple_of, rng)
        self.members = packs.take(order)  # each pack's samples
        self.sizes = sizes[order]  # [packs, 2]: input and context tokens

    @property
    def efficiency(self) -> tuple[float, float]:
        """The mean fractions of the input budget and of the context budget that a pack fills."""
        inputs, contexts = self.sizes.mean(axis=0).tolist()
        return inputs / self.packing.max_input_tokens, contexts / self.packing.max_context_tokens

    @property
    def document_qa_lengths(self) -> np.ndarray:
        """The total token count of each document's QAs, before any is skipped."""
        return np.add.reduceat(
            self.store.sequence_length[self.document_sequences.values],
            self.document_sequences.offsets[:-1],
            dtype=np.int64,
        )

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        return f"PackingPlan({len(self):,} packs of {len(self.samples):,} samples)"

    @overload
    def __getitem__(self, index: int) -> Pack: ...
    @overload
    def __getitem__(self, index: slice) -> list[Pack]: ...
    def __getitem__(self, index: int | slice) -> Pack | list[Pack]:
        if isinstance(index, slice):
            return [self[index] for index in range(len(self))[index]]
        pack = self.build_arrays(index)
        return pack if self._format == "numpy" else pack.tolist() if self._format == "list" else pack.to("cpu")

    def __getitems__(self, indices: Sequence[int]) -> list[Pack]:
        """A `DataLoader` calls this in the collating process, so it also registers `Pack` with `default_collate`."""
        from torch.utils.data._utils.collate import default_collate_fn_map

        default_collate_fn_map[Pack] = lambda packs, **_: collate_packs(packs)
        return [self[index] for index in indices]

    def build_arrays(self, index: int) -> Pack:
        """Return a pack as NumPy arrays, regardless of `set_format`.

        Args:
            index: The pack's index in the plan.
        """
        sequences = self.samples.take(self.members[range(len(self))[index]]).values
        return self.store.pack(sequences, self._header_length)

    def _filter_by_limits(self, data: DataConfig) -> tuple[Ragged, Counter[str]]:
        store = self.store
        sequences = self.document_sequences.values
        lengths = store.sequence_length[sequences]
        contexts = store.context_length[store.sequence_document[sequences]]
        limits = [
            ("QA longer than data.base_model_max_len", lengths, self.max_positions),
            ("QA longer than data.max_qas_len", lengths, data.max_qas_len),
            ("QA longer than packing.max_input_tokens", lengths, self.packing.max_input_tokens),
            ("context longer than packing.max_context_tokens", contexts, self.packing.max_context_tokens),
        ]
        keep = np.ones(len(sequences), bool)
        skipped = Counter[str]()
        for reason, values, limit in limits:
            if limit is not None:
                over = keep & (values > limit)
                skipped[f"{reason} ({limit})"] = int(over.sum())
                keep &= ~over
        counts = np.add.reduceat(keep, self.document_sequences.offsets[:-1], dtype=np.int64)
        return Ragged(sequences[keep], compute_offsets(counts[counts > 0])), skipped

    def _compute_sizes(self, groups: Ragged) -> np.ndarray:
        """Input and context tokens of groups of samples. A group holds each of its contexts once."""
        documents = len(self.store.context_length)
        group = np.repeat(np.arange(len(groups)), groups.lengths)
        pairs = np.unique(group * documents + self.sample_documents[groups.values])
        inputs = np.bincount(group, self.sample_lengths[groups.values])
        contexts = np.bincount(pairs // documents, self.store.context_length[pairs % documents])
        return np.stack([inputs, contexts], axis=1).astype(np.int64)

    def _split_to_multiple(self, packs: Ragged, multiple_of: int) -> Ragged:
        """Split packs in two until their count is a multiple of `multiple_of`, between documents where possible."""
        offsets = packs.offsets
        totals = compute_offsets(self.sample_lengths[packs.values])
        within_document = np.diff(self.sample_documents[packs.values], prepend=-1) == 0
        for _ in range(min(-len(packs) % multiple_of, len(packs.values) - len(packs))):
            pack = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
            smaller_half = np.minimum(totals[:-1] - totals[offsets[pack]], totals[offsets[pack + 1]] - totals[:-1])
            between = smaller_half * ~within_document
            cut = np.argmax(between if between.any() else smaller_half)
            offsets = np.insert(offsets, pack[cut] + 1, cut)
        return Ragged(packs.values, offsets)


def _compute_balanced_order(tokens: np.ndarray, group_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return an order of similar-sized groups of packs, shuffled within groups so no rank always gets the largest."""
    if len(tokens) % group_size:
        return rng.permutation(len(tokens))
    groups = np.argsort(tokens, kind="stable").reshape(-1, group_size)
    return rng.permuted(rng.permutation(groups), axis=1).ravel()
