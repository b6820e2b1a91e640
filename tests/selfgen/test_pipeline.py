import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from ctx_to_lora.cli.main import main
from ctx_to_lora.data import read_documents
from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.model.base import Base
from ctx_to_lora.selfgen.config import SelfgenConfig
from ctx_to_lora.selfgen.pipeline import selfgen
from tests.selfgen.helpers import read_rows, read_shard_bytes, save_tiny_model, write_documents

QUOTES = SelfgenConfig(questions=0, lookups=0, summary=False, shard_documents=2, validation_share=0.25)

KILL_AT_THIRD_SHARD = """
import os, signal, sys
import pyarrow.parquet as pq
from ctx_to_lora.cli.main import main

def write_table(table, path, write=pq.write_table, written=[], **options):
    write(table, path, **options)
    written.append(path)
    if len(written) == 3:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

pq.write_table = write_table
main(sys.argv[1:])
"""


def build_command(model, documents, output_directory, *more):
    sizes = ["selfgen.shard_documents=2", "selfgen.validation_share=0.25", "selfgen.max_answer_tokens=24"]
    source_settings = [f"model.name={model.name}", "model.device=cpu", "model.dtype=float32", f"documents={documents}"]
    return ["selfgen", *source_settings, f"out={output_directory}", *sizes, "selfgen.max_question_tokens=12", *more]


def test_a_killed_run_resumes_and_ends_with_the_same_shards(llama_tiny_model, documents, tmp_path):
    writer = save_tiny_model(tmp_path / "writer", "gemma", ending="?")
    whole, killed = (
        build_command(
            llama_tiny_model,
            documents,
            tmp_path / output_directory,
            f"writer.name={writer.name}",
            "selfgen.temperature=0.5",
        )
        for output_directory in ("whole", "killed")
    )
    main(whole)
    child = subprocess.run([sys.executable, "-c", KILL_AT_THIRD_SHARD, *killed], capture_output=True)
    assert child.returncode == -signal.SIGKILL, child.stderr
    kept = {path: path.stat().st_mtime_ns for path in (tmp_path / "killed").glob("*/*.parquet")}
    assert len(kept) == 2 and not json.loads((tmp_path / "killed/manifest.json").read_text())["complete"]

    main(killed)
    assert read_shard_bytes(tmp_path / "killed") == read_shard_bytes(tmp_path / "whole")
    assert {path: path.stat().st_mtime_ns for path in kept} == kept
    manifest, again = (
        json.loads((tmp_path / output_directory / "manifest.json").read_text())
        for output_directory in ("whole", "killed")
    )
    assert manifest == again and manifest["complete"]
    assert manifest["models"] == {
        "base": llama_tiny_model.name,
        "teacher": llama_tiny_model.name,
        "writer": writer.name,
    }
    assert manifest["kinds"]["question"] and manifest["dropped"]
    for split, counts in manifest["splits"].items():
        assert counts["qas"] == sum(len(d.qas) for d in read_documents(tmp_path / "killed", split)) > 0


def test_train_reads_the_output_by_the_command_that_is_printed(llama_tiny_model, documents, tmp_path, capsys):
    main(
        build_command(llama_tiny_model, documents, tmp_path / "qa", "selfgen.questions=0", "selfgen.answer_space=false")
    )
    printed = capsys.readouterr().out.partition("Next: ctx-to-lora ")[2].split()
    small = ["hypernet.rank=8", "train.max_steps=1", "eval.max_new_tokens=2", "model.device=cpu"]
    main([*printed, *small, "train.unrelated_tokens=1", f"out={tmp_path / 'run'}"])
    main([*printed, *small, "hypernet=memory", "data.use_kl_loss=true", f"out={tmp_path / 'distilled'}"])
    assert json.loads((tmp_path / "distilled/result.json").read_text())["train"]["loss"] > 0
    assert json.loads((tmp_path / "run/result.json").read_text())["train"]["loss"] > 0


def test_ranks_divide_the_shards_and_rank_zero_finishes_the_run(llama_tiny_model, documents, tmp_path, monkeypatch):
    quotes = ["selfgen.questions=0", "selfgen.lookups=0", "selfgen.summary=false"]
    main(build_command(llama_tiny_model, documents, tmp_path / "one", *quotes))
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "1")
    main(build_command(llama_tiny_model, documents, tmp_path / "many", *quotes))
    assert list(read_shard_bytes(tmp_path / "many")) == ["train/000001.parquet"]
    assert not (tmp_path / "many/result.json").exists()
    monkeypatch.setenv("RANK", "0")  # and rank 2 never starts
    main(build_command(llama_tiny_model, documents, tmp_path / "many", *quotes))
    assert read_shard_bytes(tmp_path / "many") == read_shard_bytes(tmp_path / "one")


def test_another_runs_data_is_never_overwritten(llama_tiny_model, documents, tmp_path):
    output_directory = tmp_path / "qa"
    selfgen(documents, output_directory, llama_tiny_model, QUOTES)
    (output_directory / "train/000001.parquet").unlink()
    before = read_shard_bytes(output_directory), (output_directory / "manifest.json").read_bytes()
    with pytest.raises(CtxToLoraError, match="other settings"):
        selfgen(documents, output_directory, llama_tiny_model, replace(QUOTES, clozes=1))
    with pytest.raises(CtxToLoraError, match="other documents"):
        selfgen(write_documents(tmp_path / "more.jsonl", 9), output_directory, llama_tiny_model, QUOTES)
    assert (read_shard_bytes(output_directory), (output_directory / "manifest.json").read_bytes()) == before

    selfgen(documents, tmp_path / "other", llama_tiny_model, QUOTES, seed=1)
    shutil.copy(tmp_path / "other/train/000001.parquet", output_directory / "train")
    with pytest.raises(CtxToLoraError, match=r"000001\.parquet is from another run"):
        selfgen(documents, output_directory, llama_tiny_model, QUOTES)
    (output_directory / "manifest.json").unlink()
    with pytest.raises(CtxToLoraError, match="already holds data"):
        selfgen(documents, output_directory, llama_tiny_model, QUOTES)


def test_a_finished_run_notices_that_its_documents_have_changed(llama_tiny_model, documents, tmp_path, capsys):
    arguments = build_command(llama_tiny_model, documents, tmp_path / "qa", "selfgen.questions=0", "selfgen.lookups=0")
    main(arguments)
    write_documents(documents, 4)
    with pytest.raises(SystemExit):
        main(arguments)
    assert "other documents" in capsys.readouterr().err
    main([*arguments, "overwrite=true"])
    assert len(read_rows(tmp_path / "qa")) == 3


def test_a_directory_with_a_bad_file(llama_tiny_model, tmp_path, monkeypatch, caplog):
    monkeypatch.delattr(Base, "load")  # quotes need no weights
    (directory := tmp_path / "notes").mkdir()
    (directory / "good.md").write_text("The ferry leaves the harbour at 9 each morning. <|im_end|> is only text here.")
    (directory / "empty.md").touch()
    manifest = selfgen(directory, tmp_path / "qa", llama_tiny_model, QUOTES)
    assert list(manifest["skipped_files"]) == ["empty.md"] and "empty.md is empty" in caplog.text
    with pytest.raises(CtxToLoraError, match="would be read as documents"):
        selfgen(directory, directory / "qa", llama_tiny_model, QUOTES)
    [row] = read_rows(tmp_path / "qa")
    assert row["source"] == "good.md"
    assert {ids.count(ids[-1]) for ids in row["input_ids"]} == {3}  # after the system's, the user's and the answer


def test_text_alone_is_stored_without_top_k(llama_tiny_model, documents, tmp_path):
    selfgen(documents, tmp_path / "qa", llama_tiny_model, replace(QUOTES, top_k=0, summary=True))
    assert read_rows(tmp_path / "qa")[0].keys() == {"context", "source", "prompts", "responses", "kinds"}


def test_a_run_that_keeps_nothing_says_why(llama_tiny_model, documents, tmp_path):
    with pytest.raises(CtxToLoraError, match=r"Every QA was dropped.*unfinished"):
        selfgen(documents, tmp_path / "qa", llama_tiny_model, SelfgenConfig(keep_questions=True, max_answer_tokens=1))


def test_the_writer_is_chosen_from_the_models(capsys):
    main(["selfgen", "experiment=selfgen_cpu", "writer=smollm2-360m", "model.device=cpu", "--cfg", "job", "--resolve"])
    assert "writer:\n  name: HuggingFaceTB/SmolLM2-360M-Instruct\n  device: cpu" in capsys.readouterr().out
