import io
import json
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from ctx_to_lora import Adapter, CtxToLoraError
from ctx_to_lora.cli.commands import serve as serve_command
from ctx_to_lora.serve.adapter_store import AdapterStore, get_default_directory
from ctx_to_lora.serve.config import Limits
from tests.serve.servers import DOCUMENTS, build_user_messages, run_server, wait_until
from tests.serve.test_middleware import begin_request
from tests.tiny_tokenizers import CHATML_TEMPLATE

SECTIONS = [f"# Part {index}\n" + " ".join([text] * 4) for index, text in enumerate(DOCUMENTS)]
LONG_DOCUMENT = "\n\n".join(SECTIONS) + "\n\n# Appendix\n" + "Nothing else happened that day. " * 400


@pytest.fixture
def encoded_chunks(tiny, monkeypatch):
    """Records the chunks that the hypernetwork encodes. Clearing `gate` pauses it before the next one."""

    class ChunkLog(list):
        gate = threading.Event()

    chunks = ChunkLog()
    chunks.gate.set()
    encode = tiny.hypernet.encode

    def record_and_encode(batch):
        chunks.extend(batch)
        assert chunks.gate.wait(20)
        return encode(batch)

    monkeypatch.setattr(tiny.hypernet, "encode", record_and_encode)
    yield chunks
    chunks.gate.set()


def test_a_long_document_is_answered_through_its_matching_passage_which_is_read_once(served, tiny, encoded_chunks):
    follow_up = [
        *build_user_messages("What collection has the museum?"),
        {"role": "assistant", "content": "Maps."},
        *build_user_messages("Why?"),
    ]
    chats = [
        build_user_messages("Where does the river run?"),
        follow_up,
        build_user_messages("What is under the stone bridge?"),
    ]
    document_id = served.add(LONG_DOCUMENT)
    assert not encoded_chunks
    answers = [served.generate_texts(document_id, messages=chat)[0] for chat in chats]
    assert len(encoded_chunks) == 2
    adapters = tiny.internalize([SECTIONS[1], SECTIONS[2], SECTIONS[1]])
    assert answers == tiny.generate(chats, adapters, max_new_tokens=6)


def test_the_download_is_the_adapter_of_the_whole_text(served, tiny, tmp_path):
    archive = served.http.get(f"/v1/documents/{served.add(LONG_DOCUMENT)}/adapter").content
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path)
    expected = tiny.internalize(LONG_DOCUMENT).weights
    torch.testing.assert_close(Adapter.from_pretrained(tmp_path).weights, expected, atol=2e-3, rtol=2e-3)
    assert not list(served.service.store.directory.glob(".partial-*"))


def test_deleting_during_a_read_leaves_nothing_cached_and_the_answer_finishes(tiny, tmp_path, encoded_chunks):
    with run_server(tiny, tmp_path) as served, ThreadPoolExecutor() as pool:
        document_id = served.add(LONG_DOCUMENT)
        encoded_chunks.clear()
        encoded_chunks.gate.clear()
        reply = pool.submit(served.post_chat, document_id)
        wait_until(lambda: encoded_chunks)
        served.http.delete(f"/v1/documents/{document_id}").raise_for_status()
        encoded_chunks.gate.set()
        assert reply.result().status_code == 200
        assert served.read_metric("passage_cache_bytes") == 0


def test_reading_stops_at_a_disconnect_and_does_not_block_an_upload(served, tiny, encoded_chunks):
    assert len(tiny.split_chunks([LONG_DOCUMENT])[0]) > 2
    before = served.service.store.documents
    encoded_chunks.gate.clear()
    with begin_request(served, "/v1/documents", {"text": LONG_DOCUMENT, "retrieval": False}):
        wait_until(lambda: encoded_chunks)
        served.http.delete(f"/v1/documents/{served.add('Hello')}")
    wait_until(lambda: served.read_metric("open_requests") == 0)
    encoded_chunks.gate.set()
    served.generate_texts()
    assert len(encoded_chunks) == 1
    assert served.service.store.documents == before


def test_a_long_prompt_is_prefilled_in_chunks_with_the_same_answer(served, tiny):
    prompt = LONG_DOCUMENT[:1500]
    pass_lengths = []
    embedding = tiny.base.decoder.embed_tokens
    with embedding.register_forward_hook(lambda _, ids, output: pass_lengths.append(ids[0].numel())):
        answers = served.generate_texts(messages=build_user_messages(prompt), n=2, temperature=0)
    assert max(pass_lengths) == 256
    assert answers == [tiny.generate(prompt, max_new_tokens=6)] * 2


def test_only_deduplicate_returns_a_stored_document(served):
    first = served.add("Some unique text.", deduplicate=True)
    assert served.add(" Some unique text.\n", deduplicate=True) == first != served.add("Some unique text.")
    response = served.http.post("/v1/documents", json={"text": "a", "deduplicate": True, "retrieval": False})
    assert response.status_code == 400


def test_a_file_is_read_by_the_document_parser(tiny, tmp_path):
    with run_server(tiny, tmp_path, limits={"max_body_bytes": 10, "max_file_bytes": 100}) as served:

        def upload_file(content, **params):
            return served.http.post("/v1/documents/files", content=content, params=params)

        record = upload_file("<p>Café <b>open</b><script>x()</script>".encode(), name="-é.html").json()
        assert record["name"] == "-é.html"
        assert (tmp_path / record["id"] / "document.txt").read_text() == "Café open"
        assert "a.pdf" in upload_file(b"%PDF-1.7", name="a.pdf").json()["error"]["message"]
        assert upload_file(b"a" * 101).status_code == 413
        assert upload_file(b"a", retrieval="perhaps").json()["error"]["param"] == "retrieval"
        assert served.read_metric("documents") == 1


def test_every_choice_has_logprobs_and_top_p_zero_is_greedy(served):
    assert served.post_chat().json()["choices"][0]["logprobs"] is None
    first_event = served.post_chat(stream=True).text.split("\n")[0].removeprefix("data: ")
    assert json.loads(first_event)["choices"][0]["logprobs"] is None
    assert served.generate_texts(top_p=0, temperature=5) == served.generate_texts()


def test_chat_template_kwargs_reach_the_template(tiny, tmp_path):
    template = CHATML_TEMPLATE + "{% if enable_thinking is false %}The river{% endif %}"
    (tmp_path / "chat.jinja").write_text(template)
    with run_server(tiny, tmp_path / "store", chat_template=tmp_path / "chat.jinja") as served:
        for variables in ({}, {"enable_thinking": False}, {"enable_thinking": True, "reasoning_effort": "low"}):
            expected = tiny.chat.tokenizer.apply_chat_template(
                build_user_messages(), chat_template=template, add_generation_prompt=True, **variables
            )
            usage = served.post_chat(chat_template_kwargs=variables).json()["usage"]
            assert usage["prompt_tokens"] == len(expected["input_ids"])


def test_a_store_keeps_its_checkpoint_when_the_default_changes(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    new_default = str(tmp_path / "new-default")
    tiny.save_pretrained(new_default)
    monkeypatch.setattr(serve_command, "SHIPPED", new_default)
    default_store = get_default_directory(tiny.base.identity)
    assert serve_command.find_store_checkpoint(None, None) == new_default

    shutil.copytree(Path(__file__).with_name("store_format_1"), default_store)
    assert serve_command.find_store_checkpoint(None, None) == "smollm2-135m-squad"
    assert serve_command.find_store_checkpoint(default_store, None) == "smollm2-135m-squad"

    for name, checkpoint in {"named": "owner/repository", "unnamed": None, "moved": str(tmp_path / "gone")}.items():
        AdapterStore(tmp_path / name, tiny.base, Limits(), checkpoint=checkpoint).close()
    assert serve_command.find_store_checkpoint(tmp_path / "named", None) == "owner/repository"
    assert serve_command.find_store_checkpoint(tmp_path / "unnamed", None) == new_default
    with pytest.raises(CtxToLoraError, match="--checkpoint"):
        serve_command.find_store_checkpoint(tmp_path / "moved", None)
