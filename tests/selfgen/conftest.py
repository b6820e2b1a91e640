import pytest

from tests.selfgen.helpers import save_tiny_model, write_documents


@pytest.fixture(scope="session")
def llama_tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny_model"), "llama")


@pytest.fixture(scope="session", params=["gemma", "llama"])
def tiny_model(request, tmp_path_factory, llama_tiny_model):
    return (
        llama_tiny_model
        if request.param == "llama"
        else save_tiny_model(tmp_path_factory.mktemp("tiny_model"), "gemma")
    )


@pytest.fixture
def documents(tmp_path):
    return write_documents(tmp_path / "documents.jsonl", 8)
