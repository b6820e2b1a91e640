import json
import random
from unittest.mock import Mock

import numpy as np
import pytest

from ctx_to_lora.data import ChatFormat
from ctx_to_lora.data.tokenization.text_tokenizer import TextTokenizer
from tests.data.samples import generate_unusual_text

TEXTS = [generate_unusual_text(random.Random(seed)) for seed in range(3000)]


@pytest.fixture(autouse=True)
def all_is_bulk(monkeypatch):
    monkeypatch.setattr("ctx_to_lora.data.tokenization.text_tokenizer._BULK_CHARACTERS", 0)


def assert_reference_ids(encoder, texts=TEXTS):
    actual = encoder.encode(texts)
    reference = encoder.encode_reference(texts)
    assert np.array_equal(actual.offsets, reference.offsets) and np.array_equal(actual.values, reference.values)


def build_modified_tokenizer(chat, change):
    spec = json.loads(chat.encoder.reference.to_str())
    change(spec["model"])
    return TextTokenizer(json.dumps(spec), {token["id"] for token in chat.template.controls.values()})


@pytest.mark.parametrize(("kind", "is_fast"), [("gemma", True), ("chatml", True), ("llama2", False)])
def test_bulk_ids_are_the_references(tokenizers, kind, is_fast):
    encoder = ChatFormat.from_pretrained(tokenizers[kind]).encoder
    assert_reference_ids(encoder)
    assert (vars(encoder)["fast"] is not None) == is_fast


@pytest.mark.parametrize("kind", ["gemma", "chatml", "llama2"])
def test_long_texts_are_tokenized_in_bounded_calls_with_the_same_ids(tokenizers, monkeypatch, kind):
    encoder = ChatFormat.from_pretrained(tokenizers[kind]).encoder
    prose = " ".join(TEXTS[:1500])
    texts = [prose, "short", "".join(TEXTS[:500]).replace(" ", ""), "the" * 900 + " " * 2001 + "\n" * 1001, ""]
    expected = encoder.encode_reference(texts)
    limits = {"_WINDOW_CHARACTERS": 301, "_OVERLAP_CHARACTERS": 32, "_FAST_CALL_CHARACTERS": 3000}
    for name, limit in limits.items():
        monkeypatch.setattr(f"ctx_to_lora.data.tokenization.text_tokenizer.{name}", limit)
    ids = encoder.encode(texts)
    assert np.array_equal(ids.offsets, expected.offsets) and np.array_equal(ids.values, expected.values)

    calls = Mock(wraps=encoder.encode_reference)
    monkeypatch.setattr(encoder, "encode_reference", calls)
    encoder.encode([prose])
    assert max(sum(map(len, call.args[0])) for call in calls.call_args_list) < 4000 < len(prose) / 4

    monkeypatch.setattr("ctx_to_lora.data.tokenization.text_tokenizer._MAX_OVERLAP_CHARACTERS", 32)
    assert encoder.reference.decode(encoder.encode(["the" * 900]).values.tolist()) == "the" * 900


def test_merges_of_a_converted_sentencepiece_model(gemma_chat):
    """Gemma's file lists every merge that produces each token, whereas BPE training finds only one."""

    def add_all_merges(model):
        words = [word for word in sorted(model["vocab"], key=model["vocab"].get) if "<" not in word]
        halves = [(word[:index], word[index:]) for word in words for index in range(1, len(word))]
        merges = [pair for pair in halves if all(half in model["vocab"] for half in pair)]
        assert len(merges) > len(model["merges"])
        model["merges"] = merges

    encoder = build_modified_tokenizer(gemma_chat, add_all_merges)
    assert_reference_ids(encoder)
    assert encoder.fast


def test_a_byte_with_no_token(chat):
    """SmolLM2 has six."""
    encoder = build_modified_tokenizer(
        chat, lambda model: model["vocab"].update({"\u4e00": model["vocab"].pop(chr(256 + 4))})
    )
    assert len(encoder.encode_reference(["\x04"]).values) == 0
    assert_reference_ids(encoder)
    assert encoder.fast


@pytest.mark.parametrize("trigger", ["\u0663", "river"])  # among the probes, and only in the data
def test_a_fast_tokenizer_that_differs_is_dropped(tokenizers, monkeypatch, caplog, trigger):
    real = TextTokenizer._encode_fast

    def encode_incorrectly(self, fast, texts):
        return real(self, fast, [text.replace(trigger, "x") for text in texts])

    monkeypatch.setattr(TextTokenizer, "_encode_fast", encode_incorrectly)
    encoder = ChatFormat.from_pretrained(tokenizers["chatml"]).encoder
    assert_reference_ids(encoder, ["river", *TEXTS])
    assert encoder.fast is None and "disagree" in caplog.text
