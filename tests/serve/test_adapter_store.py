import copy
import errno
import io
import json
import shutil
import subprocess
import sys
import zipfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from ctx_to_lora import CtxToLoraError
from ctx_to_lora.model.base import BaseIdentity
from ctx_to_lora.serve.adapter_store import AdapterStore, Record
from ctx_to_lora.serve.config import Limits
from tests.serve.servers import DOCUMENTS, QUESTION, RunningServer, build_user_messages, run_server
from tests.tiny_models import load_stock_model
from tests.tiny_tokenizers import CHATML_TEMPLATE


def generate_greedily(peft_model, chat):
    prompt = torch.tensor(chat.encode_prompts([QUESTION]))
    return chat.decode(peft_model.generate(input_ids=prompt, max_new_tokens=6)[0, prompt.shape[1] :])


def copy_with_identity(base, identity):
    base_copy = copy.copy(base)
    base_copy.identity = identity
    return base_copy


@pytest.mark.parametrize("retrieval", [True, False])
def test_a_document_is_listed_downloaded_and_deleted(tiny, llama, tmp_path, retrieval):
    with run_server(tiny, tmp_path / "store") as served:
        name = served.add(DOCUMENTS[0], name="notes é.md", retrieval=retrieval)
        [listed] = served.http.get("/v1/documents").json()["data"]
        assert listed == served.http.get(f"/v1/documents/{name}").json()
        assert (listed["id"], listed["name"], listed["characters"]) == (name, "notes é.md", len(DOCUMENTS[0]))
        has_text = any(b"small team" in file.read_bytes() for file in tmp_path.rglob("*.*") if file.is_file())
        assert has_text == listed["retrieval"] == retrieval

        zipfile.ZipFile(io.BytesIO(served.http.get(f"/v1/documents/{name}/adapter").content)).extractall(tmp_path / "a")
        assert served.generate_texts(name) == [
            generate_greedily(PeftModel.from_pretrained(load_stock_model(llama), tmp_path / "a"), tiny.chat)
        ]

        assert served.http.delete(f"/v1/documents/{name}").json()["deleted"]
        assert served.post_chat(name).status_code == served.http.delete(f"/v1/documents/{name}").status_code == 404
        assert not list(tmp_path.glob("store/*/"))
        assert served.read_metric("adapter_cache_bytes") == served.read_metric("passage_cache_bytes") == 0


def test_acknowledged_documents_survive_sigkill(tiny, tmp_path):
    tiny.save_pretrained(tmp_path / "checkpoint")
    flags = [
        "--checkpoint",
        tmp_path / "checkpoint",
        "--store",
        tmp_path / "store",
        "--port",
        "0",
        "--dtype",
        "float32",
    ]
    with subprocess.Popen([sys.executable, "-m", "ctx_to_lora", "serve", *flags], stdout=subprocess.PIPE) as process:
        try:
            url = next(line for line in process.stdout if b"Listening" in line).decode().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, timeout=30, trust_env=False) as http:
                served = RunningServer(url, http)
                names = [served.add(text) for text in DOCUMENTS]
                http.delete(f"/v1/documents/{names[0]}")
        finally:
            process.kill()
    (tmp_path / "store" / ".partial-1234").mkdir()
    with run_server(tiny, tmp_path / "store") as served:
        assert set(served.service.store.models) == {"base", *names[1:]}
        expected = tiny.generate([QUESTION] * 2, tiny.internalize(DOCUMENTS[1:]), max_new_tokens=6)
        assert [served.generate_texts(name)[0] for name in names[1:]] == expected
    assert not (tmp_path / "store" / ".partial-1234").exists()


@pytest.mark.parametrize("limit", [1, 60_000])
@pytest.mark.parametrize(("retrieval", "metric"), [(True, "passage_cache_bytes"), (False, "adapter_cache_bytes")])
def test_the_caches_are_bounded(tiny, tmp_path, served, limit, retrieval, metric):
    with run_server(tiny, tmp_path, limits={"max_cache_bytes": limit, "max_passage_cache_bytes": limit}) as small:
        for text in DOCUMENTS:
            assert small.generate_texts(small.add(text, retrieval=retrieval)) == served.generate_texts(
                served.add(text, retrieval=retrieval)
            )
        assert small.read_metric(metric) <= limit < served.read_metric(metric)


def test_directories_of_ordinary_peft_adapters_are_served(tiny, llama, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(r=3, lora_alpha=12, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    reference = get_peft_model(load_stock_model(llama), config).eval()
    reference.save_pretrained(tmp_path / "many" / "theirs")
    actual = tiny.internalize(DOCUMENTS[0])
    replace(actual, chat_template=CHATML_TEMPLATE.replace("You are helpful", "Maps")).save_pretrained(tmp_path / "ours")
    with run_server(tiny, tmp_path / "store", adapters=[tmp_path / "many", tmp_path / "ours"]) as served:
        assert (
            served.generate_texts("theirs")
            == [generate_greedily(reference, tiny.chat)]
            != served.generate_texts("base")
        )
        as_trained = [{"role": "system", "content": "Maps"}, *build_user_messages()]
        assert served.generate_texts("ours") == [tiny.generate(as_trained, actual, max_new_tokens=6)]
        assert served.http.delete("/v1/documents/ours").status_code == 404


def test_adapters_that_cannot_be_served_fail_startup(tiny, tmp_path):
    adapter = tiny.internalize(DOCUMENTS[0])
    adapter.save_pretrained(tmp_path / "base")
    adapter.scaled(float("nan")).save_pretrained(tmp_path / "nan")
    replace(adapter, base=BaseIdentity("another", "0")).save_pretrained(tmp_path / "foreign")
    for name, cause in {"base": "Two models", "nan": "NaN", "foreign": "another", "absent": "not a PEFT"}.items():
        with pytest.raises(CtxToLoraError, match=cause):
            AdapterStore(tmp_path / "store", tiny.base, Limits(), [tmp_path / name])


def test_an_adapter_that_is_not_finite_is_neither_stored_nor_used(served, tiny, monkeypatch):
    broken = tiny.internalize(DOCUMENTS[0]).scaled(float("inf"))
    before = served.read_metric("documents")
    monkeypatch.setattr(tiny, "build_adapter", lambda summaries: broken)
    assert served.http.post("/v1/documents", json={"text": "Hello", "retrieval": False}).status_code == 500
    assert served.read_metric("documents") == before
    assert served.post_chat(served.add("Hello")).json()["error"]["code"] == "adapter_not_finite"


def test_a_store_rejects_a_second_server_another_base_and_a_foreign_directory(tiny, tmp_path):
    with (
        closing(AdapterStore(tmp_path / "store", tiny.base, Limits())),
        pytest.raises(CtxToLoraError, match="Another server"),
    ):
        AdapterStore(tmp_path / "store", tiny.base, Limits())
    with pytest.raises(CtxToLoraError, match="made for the base"):
        AdapterStore(tmp_path / "store", copy_with_identity(tiny.base, BaseIdentity("another", "0")), Limits())
    with pytest.raises(CtxToLoraError, match="not empty"):
        AdapterStore(tmp_path, tiny.base, Limits())
    (tmp_path / "store" / "store.json").write_text('{"format_version": 99}')
    with pytest.raises(CtxToLoraError, match="Upgrade"):
        AdapterStore(tmp_path / "store", tiny.base, Limits())


def test_a_damaged_document_does_not_affect_others(tiny, tmp_path, caplog):
    with run_server(tiny, tmp_path) as served:
        no_record, no_weights, whole = (served.add(text, retrieval=False) for text in DOCUMENTS)
        wrong_text = served.add(DOCUMENTS[0])
    (tmp_path / wrong_text / "document.txt").write_text(DOCUMENTS[0][:20])
    (tmp_path / no_record / "document.json").write_text("{")
    (tmp_path / no_weights / "adapter_model.safetensors").write_bytes(b"")
    with run_server(tiny, tmp_path) as served:
        assert [served.post_chat(name).status_code for name in (no_record, no_weights, whole)] == [404, 500, 200]
        assert served.post_chat(wrong_text).json()["error"]["code"] == "document_unreadable"
        assert served.http.delete(f"/v1/documents/{no_weights}").is_success
    assert no_record in caplog.text and (tmp_path / no_record / "adapter_model.safetensors").exists()


def test_a_full_disk_acknowledges_nothing(served, monkeypatch):
    def raise_disk_full(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    before = set(served.service.store.directory.iterdir())
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    assert served.http.post("/v1/documents", json={"text": "Hello"}).status_code == 507
    assert set(served.service.store.directory.iterdir()) == before


def test_a_store_of_format_1_opens(tiny, tmp_path):
    """store_format_1 was written by version 0.1.0. Never write it again: add another beside it."""
    directory = shutil.copytree(Path(__file__).with_name("store_format_1"), tmp_path / "store")
    assert json.loads((directory / "store.json").read_text())["format_version"] == 1
    with closing(
        AdapterStore(directory, copy_with_identity(tiny.base, BaseIdentity("tiny", "0123456789abcdef")), Limits())
    ) as store:
        [record] = store.documents
        assert record == Record(next(directory.glob("doc-*")).name, "notes.md", 60, record.created)
        a, b = store.load_adapter(record.id).weights["model.layers.1.mlp.down_proj"]
        assert torch.equal(a, torch.arange(128.0)[None]) and torch.equal(b, -torch.arange(64.0)[:, None])
