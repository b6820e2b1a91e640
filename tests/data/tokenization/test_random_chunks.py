import numpy as np
import pytest

from ctx_to_lora import CtxToLoraError
from ctx_to_lora.data import QA, ChatFormat, DataConfig, Document, PackingConfig, prepare
from ctx_to_lora.data.tokenization.doc_to_lora import DocToLoraFormat
from ctx_to_lora.data.tokenization.random_chunks import encode_random_chunks
from tests.tiny_models import write_documents

TEXTS = [f"Room {index}. " + "The river runs north. " * 30 for index in range(300)]


@pytest.mark.parametrize("chat_class", [ChatFormat, DocToLoraFormat])
def test_chunk_counts_follow_the_weights_and_no_text_is_lost(chat_class, llama):
    chat = chat_class.from_pretrained(llama)
    documents = encode_random_chunks(chat, TEXTS, None, [2, 1, 0, 1])
    assert np.bincount(list(map(len, documents))) / len(TEXTS) == pytest.approx([0, 0.5, 0.25, 0, 0.25], abs=0.08)
    for text, chunks in zip(TEXTS, documents, strict=True):
        assert all(chunk[: chat.header_length].tolist() == chat.header_ids for chunk in chunks)
        parts = [chat.detokenize(chunk[chat.header_length :]).partition("<|im_end|>")[0] for chunk in chunks]
        assert " ".join(parts).split() == text.split()


def test_the_limits_on_chunk_length_override_the_weights(llama):
    chat = ChatFormat.from_pretrained(llama)
    short, long = encode_random_chunks(chat, ["The mill is old.", TEXTS[0]], 40, [0, 1])
    assert len(short) == 1
    assert len(long) > 2 and max(map(len, long)) <= 40


def test_the_weights_reach_the_packs_and_the_cache_key(llama, tmp_path):
    path = write_documents(tmp_path / "qa.jsonl", [Document(TEXTS[0], (QA("Where?", ("north",)),))])
    for weights, count in (([], 1), ([0, 0, 1], 3)):
        corpus = prepare(DataConfig(train=path, chunk_count_weights=weights), ChatFormat.from_pretrained(llama))
        assert corpus.packs(PackingConfig()).build_arrays(0).chunk_document.tolist() == [0] * count
    with pytest.raises(CtxToLoraError, match="not all zero"):
        DataConfig(chunk_count_weights=[0, 0])
