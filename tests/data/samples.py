"""Seeded data, and helpers that decode packs."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctx_to_lora.data import IGNORE, DataConfig, PackingConfig, prepare
from tests.tiny_tokenizers import TEXT

WORDS = TEXT.split()
EDGE_CASE_TEXTS = [
    *[" ", "  ", "\n", "\n\n", "\t", "\r\n", "\u00a0", "\u3000", "\u200b", "\x04", "▁", "'s", "...", "<0x41>"],
    *["the", "The office", "1234567", "½", "٣", "é", "e\u0301", "中文。", "مرحبا", "हिन्दी", "한글", "👩‍👧"],
]


def generate_unusual_text(rng):
    """Never blank, but with any script and any whitespace, at the ends too."""
    parts = [*rng.choices(EDGE_CASE_TEXTS, k=rng.randint(0, 6)), rng.choice(WORDS)]
    return "".join(rng.sample(parts, len(parts)))


def generate_qa_rows(count, seed=0, qas=(1, 6), words=(1, 12), name="doc"):
    """Each context, question and answer starts with a unique name."""
    rng = random.Random(seed)

    def generate_text(start, scale=1):
        return " ".join([start, *rng.choices(WORDS, k=scale * rng.randint(*words))])

    rows = []
    for row in range(count):
        names = [f"{name}{row}.{qa}" for qa in range(rng.randint(*qas))]
        prompts, responses = ([generate_text(kind + each) for each in names] for kind in "qa")
        rows.append({"context": generate_text(f"{name}{row}", 3), "prompts": prompts, "responses": responses})
    return rows


def write_rows(path, rows, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows, metadata=metadata and {"ctx_to_lora": json.dumps(metadata)}), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def prepare_corpus(source, chat, need_ctx_ids=True, **options):
    data = DataConfig(train=source, answer_space=chat.answer_space, **options)
    return prepare(data, chat, need_ctx_ids=need_ctx_ids)


def read_back(packs, chat):
    """(context, the text without loss, the text with loss) of each sequence. `packs` may be a corpus."""
    found = []
    for pack in packs.packs(PackingConfig()) if hasattr(packs, "packs") else packs:
        chunk_of = np.repeat(pack.chunk_document, np.diff(pack.context_cu_seqlens))
        for index, document in enumerate(pack.qa_document):
            rows = slice(*pack.cu_seqlens[index : index + 2])
            ids = pack.input_ids[rows]
            labelled = pack.labels[rows] != IGNORE
            context = pack.context_ids[(chunk_of == document) & pack.context_mask]
            found.append((chat.decode(context), chat.decode(ids[~labelled]), chat.decode(ids[labelled])))
    return sorted(found)


def add_teacher_columns(chat, rows, k=4):
    """With the token columns added. Each token's top k are its id over 1 to k, at falling probabilities."""
    result = []
    for row in rows:
        sequences = chat.encode_qas(row["prompts"], row["responses"])
        masks = np.split(sequences.loss, sequences.ids.offsets[1:-1])
        pairs = [(ids.tolist(), int(mask.argmax())) for ids, mask in zip(sequences.ids, masks, strict=False)]
        columns = {
            "input_ids": [ids for ids, _ in pairs],
            "response_start_end": [[start, len(ids)] for ids, start in pairs],
            "logprobs_indices": [
                [[token // (rank + 1) for rank in range(k)] for token in ids[start:]] for ids, start in pairs
            ],
            "logprobs_vals": [[[-0.5 - rank for rank in range(k)] for _ in ids[start:]] for ids, start in pairs],
        }
        result.append(row | columns)
    return result
