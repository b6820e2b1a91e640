"""Tokenizing a corpus into the cache."""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from ctx_to_lora.data.cache.builder import ensure_shards
from ctx_to_lora.data.cache.shard_index import ShardIndex
from ctx_to_lora.data.cache.shards import Shard, write_shard
from ctx_to_lora.data.config import DataConfig, DatasetSpec
from ctx_to_lora.data.corpus import Corpus
from ctx_to_lora.data.hashing import hash_json
from ctx_to_lora.data.ragged import Ragged, Sequences, compute_offsets
from ctx_to_lora.data.readers.batches import RowBatch
from ctx_to_lora.data.readers.benchmarks import resolve_dataset
from ctx_to_lora.data.readers.conversations import summarize_chat
from ctx_to_lora.data.readers.row_parser import RowReader, format_no_qas_message
from ctx_to_lora.data.readers.sources import find_rows
from ctx_to_lora.data.records import QA, Document, merge_documents
from ctx_to_lora.data.tokenization.chat import ChatFormat
from ctx_to_lora.data.tokenization.random_chunks import encode_random_chunks
from ctx_to_lora.data.tokenization.targets import Targets
from ctx_to_lora.errors import require
from ctx_to_lora.top_k import TopKLogprobs

# Increment this with any change to a shard's content for the same input, or to the shard boundaries.
FORMAT_VERSION = 6
_FINGERPRINT_VERSION = 1  # saved run states contain the corpus fingerprint, so it is independent of FORMAT_VERSION
_MAX_SPLIT_ANSWERS = 64


def prepare(
    data: DataConfig,
    chat: ChatFormat,
    *,
    context_chat: ChatFormat | None = None,
    max_chunk_tokens: int | None = None,
    need_ctx_ids: bool = True,
) -> Corpus:
    """Tokenize `data.train`, or load it from the cache.

    Args:
        data: The data sources and target options.
        chat: The base's chat format. Its `answer_space` must equal `data.answer_space`.
        context_chat: The chat format for contexts. The default is that of `data.ctx_tokenizer`, or else `chat`.
        max_chunk_tokens: The maximum number of tokens in a context chunk. The encoder's position limit also applies.
        need_ctx_ids: Whether to tokenize the contexts. Plain fine-tuning does not need them.
    """
    require(
        chat.answer_space == data.answer_space,
        f"data.answer_space is {data.answer_space}, and the chat format's is {chat.answer_space}. "
        "Load it with ChatFormat.from_data_config(model, data).",
    )
    context_chat = context_chat or _load_context_chat(data, chat)
    limits = (max_chunk_tokens, data.ctx_model_max_len or context_chat.max_positions)
    builder = _ShardBuilder(
        Targets.from_data_config(data),
        chat,
        context_chat if need_ctx_ids else None,
        min((limit for limit in limits if limit is not None), default=None) if need_ctx_ids else None,
        data.unanswerable_response,
        tuple(data.chunk_count_weights),
    )
    sources = data.list_datasets()
    keys, sets = zip(
        *(builder.build_shards(resolve_dataset(source, data.root), data) for source in sources), strict=True
    )
    weights = [source.weight for source in sources if source.weight is not None]
    return Corpus(ShardIndex(sets), data, chat, context_chat, weights, hash_json(keys, weights))


def _load_context_chat(data: DataConfig, chat: ChatFormat) -> ChatFormat:
    if data.ctx_tokenizer is None and not data.ctx_tokenizer_kwargs:
        return chat
    return ChatFormat.from_pretrained(data.ctx_tokenizer or chat.name, tokenizer_kwargs=data.ctx_tokenizer_kwargs)


@dataclass(frozen=True)
class _ShardBuilder:
    """Holds every setting that determines a shard's content, apart from the rows."""

    targets: Targets
    chat: ChatFormat
    context_chat: ChatFormat | None
    max_chunk_tokens: int | None
    unanswerable_response: str | None
    chunk_count_weights: tuple[float, ...]

    def build_shards(self, source: DatasetSpec, data: DataConfig) -> tuple[str, list[Shard]]:
        columns = dict(source.columns)
        rows = find_rows(source.source, source.split, root=data.root, columns=columns, streaming=data.streaming)
        key = hash_json(
            _FINGERPRINT_VERSION,
            rows.fingerprint,
            columns,
            asdict(self.targets),
            self.chat.fingerprint,
            self.context_chat and self.context_chat.fingerprint,
            self.max_chunk_tokens,
            *filter(None, [self.unanswerable_response, self.chunk_count_weights]),
        )
        paths = ensure_shards(
            hash_json(key, FORMAT_VERSION), rows, lambda batch, path: self._write(batch, columns, path)
        )
        shards = [Shard(path) for path in paths]
        skipped = sum((shard.skipped for shard in shards), Counter[str]())
        require(any(len(shard.ids) for shard in shards), format_no_qas_message(rows.name, skipped))
        return key, shards

    def _write(self, batch: RowBatch, columns: dict[str, str], path: Path) -> None:
        targets = self.targets
        reader = RowReader(
            columns,
            self.chat,
            needs_qas=targets.needs_qas,
            needs_context=targets.needs_context or self.context_chat is not None,
            needs_variation=targets.is_paraphrased,
            needs_teacher=targets.use_kl_loss,
            unanswerable_response=self.unanswerable_response,
        )
        documents = merge_documents(reader.parse_documents(batch))
        training_documents = targets.build_documents(
            [self._split_chats(document, reader.skipped) for document in documents]
        )
        qas = [qa for training_document in training_documents for qa in training_document.qas]
        sequences = self._encode(qas)
        teacher = _collect_teacher_logprobs(qas, sequences) if targets.use_kl_loss and qas else None
        if self.context_chat is None:
            chunks: list[list[np.ndarray]] = [[] for _ in training_documents]
        else:
            texts = [each.context for each in training_documents]
            chunks = encode_random_chunks(self.context_chat, texts, self.max_chunk_tokens, self.chunk_count_weights)
        write_shard(path, training_documents, sequences, chunks, teacher, reader.skipped)

    def _split_chats(self, document: Document, skipped: Counter[str]) -> Document:
        """Replace each chat by those of `Template.split_chat`, whose total size is quadratic in its turns."""
        if not any(qa.messages for qa in document.qas) or self.targets.is_pretrain:
            return document
        qas = []
        for qa in document.qas:
            chats = (
                list(islice(self.chat.template.split_chat(qa.messages), _MAX_SPLIT_ANSWERS + 1)) if qa.messages else []
            )
            if len(chats) < 2:
                qas.append(qa)
                continue
            qas += map(summarize_chat, chats[:_MAX_SPLIT_ANSWERS])
            if len(chats) > _MAX_SPLIT_ANSWERS:
                skipped[f"answers after the first {_MAX_SPLIT_ANSWERS} of a chat that is trained turn by turn"] += 1
        return replace(document, qas=tuple(qas))

    def _encode(self, qas: list[QA]) -> Sequences:
        if self.targets.is_pretrain:
            return self.chat.encode_texts([qa.answers[0] for qa in qas])
        plain = [index for index, qa in enumerate(qas) if not (qa.messages or qa.tokenized)]
        chats = {index: qa.messages for index, qa in enumerate(qas) if qa.messages and not qa.tokenized}
        pretokenized = {index: qa.tokenized for index, qa in enumerate(qas) if qa.tokenized}
        parts = [
            self.chat.encode_qas([qas[index].question for index in plain], [qas[index].answers[0] for index in plain])
        ]
        if chats:
            parts.append(self.chat.encode_chats(list(chats.values())))
        if pretokenized:
            rows = [each.ids for each in pretokenized.values()]
            ids = Ragged(np.concatenate(rows), compute_offsets([len(row) for row in rows]))
            parts.append(
                Sequences.from_loss_starts(ids, np.array([each.answer_start for each in pretokenized.values()]))
            )
        return Sequences.gather_rows(parts, [*plain, *chats, *pretokenized])


def _collect_teacher_logprobs(qas: list[QA], sequences: Sequences) -> TopKLogprobs:
    """Concatenate the teachers of `qas`. A QA that an option added has none, so its own labels are the target."""
    masks = Ragged(sequences.loss, sequences.ids.offsets)
    return TopKLogprobs.concatenate(
        [
            qa.tokenized.teacher if qa.tokenized else TopKLogprobs.from_labels(ids[mask])
            for qa, ids, mask in zip(qas, sequences.ids, masks, strict=True)
        ]
    )
