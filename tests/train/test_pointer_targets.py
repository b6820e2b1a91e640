"""Seeded property tests of the spans and the candidates that the pointer is trained on."""

import random
import re

import numpy as np
import pytest

from ctx_to_lora.data import QA, ChatFormat, DataConfig, Document, PackingConfig, prepare
from ctx_to_lora.data.tokenization.spans import SpanFinder
from ctx_to_lora.train.objective import extract_chunks
from ctx_to_lora.train.pointer_targets import PointerTargets
from tests.tiny_models import write_documents

WORDS = ["river", "riverbank", "the", "old", "maps", "Hamlet", "4417", "17", "a"]
REFUSAL = "not said"


@pytest.fixture(scope="module")
def chat(base_directory):
    return ChatFormat.from_pretrained(base_directory)


def generate_text(rng):
    forms = ["{} ", "{} ", "{} ", "{}, ", '"{}" ', "{}.\n", "({}) "]
    return "".join(rng.choice(forms).format(rng.choice(WORDS)) for _ in range(rng.randint(2, 40))).strip()


def generate_answer(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 2)))


def test_spans_are_found_exactly_where_the_answer_occurs_as_whole_words(chat):
    rng = random.Random(0)
    found_count = 0
    for _ in range(200):
        text = generate_text(rng)
        answer = generate_answer(rng)
        document_ids, answer_ids = chat.encoder.encode([text, " " + answer])
        spans = SpanFinder(document_ids, chat).find_spans(answer_ids)
        assert bool(len(spans)) == bool(re.search(rf"\b{answer}\b", text))
        assert len(np.unique(spans, axis=0)) == len(spans)
        for span in spans:
            assert (np.diff(span) == 1).all() and (document_ids[span] == document_ids[spans[0]]).all()
            assert chat.decode(document_ids[span]).strip(' \n"(),.') == answer
        found_count += bool(len(spans))
    assert 50 < found_count < 180


@pytest.mark.parametrize("seed", range(3))
def test_each_target_column_is_a_candidate_for_its_token_in_its_own_document(chat, seed, tmp_path):
    rng = random.Random(seed)
    documents = [
        Document(
            generate_text(rng), tuple(QA(f"{i}?", (rng.choice([REFUSAL, generate_answer(rng)]),)) for i in range(4))
        )
        for _ in range(12)
    ]
    data = DataConfig(train=write_documents(tmp_path / "train.jsonl", documents))
    stop_id = chat.stop_ids[0]
    constant_ids = [stop_id, int(chat.encoder.encode([" " + REFUSAL]).values[0]), -1]
    span_flags = []
    for pack in prepare(data, chat, max_chunk_tokens=chat.header_length + 16).packs(PackingConfig(1024, 1024)):
        columns = [(token_id, None) for token_id in constant_ids]  # each one's token and document
        for ids, document in zip(extract_chunks(pack).ids, pack.chunk_document, strict=True):
            for index in range(chat.header_length - 1, len(ids)):
                columns.append((ids[index + 1] if index + 1 < len(ids) else None, document))
                columns.append((stop_id if index >= chat.header_length else None, document))
        targets = PointerTargets.from_pack(pack, chat, constant_ids)
        answers = targets.answers
        assert targets.position_documents.repeat(2).tolist() == [each for _, each in columns[len(constant_ids) :]]
        for token_id, document, right, is_span in zip(
            answers.targets, answers.document, targets.columns, targets.is_span, strict=True
        ):
            assert {columns[column] for column in right[right >= 0]} <= {(token_id, None), (token_id, document)}
            assert right[1] >= 0 or not is_span
            assert right[0] >= 0 or is_span or token_id not in constant_ids
            span_flags.append(is_span)
    assert 0.05 < np.mean(span_flags) < 0.95
