import json
import zipfile

import pytest

from ctx_to_lora import CtxToLoraError
from ctx_to_lora.data import QA, Document, read_documents
from ctx_to_lora.data.config import DatasetSpec
from ctx_to_lora.data.readers.benchmarks import resolve_dataset

EXPECTED = [Document("The mill is old.", (QA("What is old?", ("the mill", "mill")),))]


def test_a_local_directory_comes_before_a_short_name(tmp_path):
    assert resolve_dataset(DatasetSpec("drop"), str(tmp_path)).source == "ucinlp/drop"
    (tmp_path / "drop").mkdir()
    row = {"passage": "The mill is old.", "question": "What is old?"}
    spans = {"spans": ["the mill", "mill"], "types": ["span", "span"]}
    (tmp_path / "drop/validation.jsonl").write_text(json.dumps(row | {"answers_spans": spans}))
    assert read_documents("drop", root=str(tmp_path)) == EXPECTED


@pytest.mark.parametrize("task", ["qasper", "qasper_e"])
def test_longbench_is_read_from_its_archive(task, tmp_path, monkeypatch):
    row = {"input": "What is old?", "context": "The mill is old.", "answers": ["the mill", "mill"], "length": 7}
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr(f"data/{task}.jsonl", json.dumps(row))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: tmp_path / name)
    assert read_documents(f"longbench:{task}") == EXPECTED
    with pytest.raises(CtxToLoraError, match="choose one of narrativeqa"):
        read_documents("longbench")
