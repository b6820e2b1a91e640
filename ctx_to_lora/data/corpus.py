"""A tokenized corpus, from which a packing plan is built for each epoch."""

import copy
from collections.abc import Sequence

import numpy as np

from ctx_to_lora.data.cache.shard_index import ShardIndex
from ctx_to_lora.data.config import DataConfig, PackingConfig
from ctx_to_lora.data.hashing import hash_json
from ctx_to_lora.data.packing.plan import PackingPlan
from ctx_to_lora.data.ragged import Ragged, compute_offsets
from ctx_to_lora.data.records import Document, merge_documents
from ctx_to_lora.data.tokenization.chat import ChatFormat
from ctx_to_lora.errors import require


class Corpus:
    """A tokenized corpus, created by `prepare`.

    Args:
        store: The index of its shards.
        data: The settings that it was prepared with.
        chat: The chat format of the QAs.
        context_chat: The chat format of the documents.
        weights: The sampling weight of each dataset. Empty if the datasets are not weighted.
        fingerprint: A hash that changes with the tokens, the weights and the held-out documents.
    """

    def __init__(
        self,
        store: ShardIndex,
        data: DataConfig,
        chat: ChatFormat,
        context_chat: ChatFormat,
        weights: Sequence[float],
        fingerprint: str,
    ) -> None:
        self.store = store
        self.data = data
        self.chat = chat
        self.context_chat = context_chat
        self.fingerprint = fingerprint
        self._weights = weights
        self._sequences = store.by_document

    def __len__(self) -> int:
        """The number of documents that have at least one training sequence."""
        return int(np.count_nonzero(self._count_sequences()))

    def __repr__(self) -> str:
        return f"Corpus({len(self):,} documents, {len(self._sequences):,} QAs)"

    def split(self, n_documents: int, seed: int = 0) -> tuple["Corpus", "Corpus"]:
        """Hold out random documents (or chats), and return `(remainder, held_out)`.

        The remainder contains no copy of them in another row or dataset, no paraphrase and no negative prompt.

        Args:
            n_documents: The number of documents to hold out.
            seed: Seeds their selection.
        """
        store = self.store
        sequences = self._sequences
        origins = store.read_sequence_origins()[sequences]
        owners = store.row_digest[store.document_row][store.sequence_document[sequences]]
        candidates = np.unique(origins[origins == owners])
        require(
            0 <= n_documents < len(candidates),
            f"Cannot hold out {n_documents} of {len(candidates)} documents and train on the rest. "
            "Hold out fewer, or name separate evaluation data with data.eval.",
        )
        chosen = np.random.default_rng(seed).choice(candidates, n_documents, replace=False)
        reveals_chosen = np.isin(origins, chosen)
        belongs_to_chosen = np.isin(owners, chosen)
        is_paraphrase = ~np.isin(owners, candidates)
        name = sorted(chosen.tolist())
        rest = self._select_sequences(sequences[~reveals_chosen & ~belongs_to_chosen], self._weights, ["without", name])
        return rest, self._select_sequences(
            sequences[reveals_chosen & (belongs_to_chosen | is_paraphrase)], [], ["only", name]
        )

    def hold_out(self, n_documents: int, seed: int = 0) -> tuple["Corpus", list[Document]]:
        """Like `split`, but return the held-out part as text.

        Args:
            n_documents: The number of documents to hold out.
            seed: Seeds their selection.
        """
        rest, held_out = self.split(n_documents, seed)
        return rest, held_out.read_documents()

    def read_documents(self) -> list[Document]:
        """Return the documents as they were read, without the QAs that the target options added."""
        store = self.store
        rows = np.flatnonzero(np.isin(store.row_digest, self.compute_digests()) & store.row_has_text)
        return merge_documents(shard.read_document(index) for shard, index in map(store.locate_row, rows.tolist()))

    def compute_digests(self) -> np.ndarray:
        """Return the `hash_text` of each document's identity."""
        return np.unique(self.store.row_digest[self.store.document_row[self._count_sequences() > 0]])

    def packs(
        self, packing: PackingConfig, *, seed: int = 0, epoch: int = 0, multiple_of: int = 1, refine: bool = True
    ) -> PackingPlan:
        """Return one epoch's packs. The same arguments give the same plan in every process.

        Args:
            packing: The token budgets of a pack.
            seed: Seeds the shuffling and the dataset mix, together with `epoch`.
            epoch: The epoch's index.
            multiple_of: The pack count is a multiple of this, given enough samples, and the packs of each consecutive
                group of this many are similar in size.
            refine: Whether to run the packer's second pass. False gives the packs that a run saved by release 0.1.0 was
                trained on.
        """
        require(multiple_of > 0, f"multiple_of must be positive, not {multiple_of}.")
        require(seed >= 0 and epoch >= 0, f"The seed and the epoch cannot be negative: got {seed} and {epoch}.")
        require(len(self._sequences), "This part of the corpus is empty, so it has no packs.")
        rng = np.random.default_rng([seed, epoch])
        counts = self._count_sequences()
        document_sequences = Ragged(self._sequences, compute_offsets(counts[counts > 0]))
        if len(self._weights) > 1:
            document_sequences = document_sequences.take(self._mix_datasets(self.store.document_set[counts > 0], rng))
        return PackingPlan(
            self.store, document_sequences, self.data, packing, self.chat, self.context_chat, rng, multiple_of, refine
        )

    def _select_sequences(self, sequences: np.ndarray, weights: Sequence[float], name: object) -> "Corpus":
        part = copy.copy(self)
        part._sequences = sequences
        part._weights = weights
        part.fingerprint = hash_json(self.fingerprint, name)
        return part

    def _count_sequences(self) -> np.ndarray:
        return np.bincount(self.store.sequence_document[self._sequences], minlength=len(self.store.document_row))

    def _mix_datasets(self, sets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sample `len(sets)` documents, allocated by weight. None repeats until its dataset is exhausted."""
        sampled = []
        for index, weight in enumerate(self._weights):
            members = rng.permutation(np.flatnonzero(sets == index))
            require(len(members), f"Every document of set {index + 1} of the mix is held out. Hold out fewer.")
            sampled.append(np.resize(members, max(1, round(len(sets) * weight / sum(self._weights)))))
        return np.concatenate(sampled)
