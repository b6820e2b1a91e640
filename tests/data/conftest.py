import pytest

from ctx_to_lora.data import ChatFormat
from tests import tiny_tokenizers


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    """The directory of each mock tokenizer."""
    directories = {kind: tmp_path_factory.mktemp(kind) for kind in ("gemma", "chatml", "llama2")}
    for kind, directory in directories.items():
        getattr(tiny_tokenizers, f"save_{kind}_tokenizer")(directory)
    return directories


@pytest.fixture(scope="session")
def chat(tokenizers):
    return ChatFormat.from_pretrained(tokenizers["chatml"])


@pytest.fixture(scope="session")
def gemma_chat(tokenizers):
    return ChatFormat.from_pretrained(tokenizers["gemma"])


@pytest.fixture(scope="session", params=["gemma", "chatml", "llama2"])
def any_chat(request, tokenizers):
    """With no space before answers, so that its ids are exactly the template's."""
    return ChatFormat.from_pretrained(tokenizers[request.param], answer_space=False)


@pytest.fixture
def small_batches(monkeypatch, tmp_path):
    """Three rows per shard, in an empty cache."""
    monkeypatch.setattr("ctx_to_lora.data.readers.batches.BATCH_ROWS", 3)
    monkeypatch.setenv("CTX_TO_LORA_CACHE", str(tmp_path / "cache"))
