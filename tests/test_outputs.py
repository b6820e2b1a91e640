"""The writing rule, as properties of every command and every save method."""

import json
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import yaml

from ctx_to_lora import CtxToLoraError, outputs
from ctx_to_lora.cli.main import EXPERIMENTS, TOOLS, main
from ctx_to_lora.client import release
from ctx_to_lora.data import read_documents
from ctx_to_lora.outputs import MANIFEST
from ctx_to_lora.train.tracking import Tracker
from tests.serve.servers import run_scripted_server
from tests.tiny_models import build_context_model, load_stock_model, write_documents

pytestmark = pytest.mark.usefixtures("blank_figures")

# Each writes into the directory {out}. {input} is a file that it reads.
TRAINING = "model.name={base} model.device=cpu model.dtype=float32 packing=small train.max_steps=2 train.cache_gb=0"
SWEEP = "--concurrency 1 --requests 1 --stress-requests 1 --max-tokens 1"
COMMANDS = {
    "train": f"train {TRAINING} hypernet=memory_plain hypernet.rank=4 hypernet.mixer_width=16 "
    "data.train={input} data.eval={input} "
    "eval.max_new_tokens=1 eval.questions=1 out={out}",
    "sft": f"sft {TRAINING} lora.layers=[-1] data.train={{input}} out={{out}}",
    "eval": "eval checkpoint={checkpoint} data.eval={input} eval.conditions=[adapter] eval.max_new_tokens=1 out={out}",
    "packing-stats": "packing-stats model.name={base} data.train={input} out={out}",
    "selfgen": "selfgen experiment=selfgen_cpu model.name={base} selfgen.lookups=0 documents={input} out={out}",
    "internalize": "internalize {input} --checkpoint {checkpoint} --out {out}",
    "export merged": "export {adapter} --to merged --out {out}",
    "export gguf": "export {adapter} --to gguf --out {out}/model.gguf",
    "export gguf-adapter": "export {adapter} --to gguf-adapter --out {out}/model.gguf",
    "score": "score {url} --data {input} --out {out}",
    "profile": f"profile {{url}} {SWEEP} --data {{input}} --out {{out}}",
    "release": f"release {{adapter}} --quant f32 {SWEEP} --data {{input}} --out {{out}}",
}
SAVE_METHODS = ["ContextModel.save_pretrained", "Adapter.save_pretrained", "Memory.save"]
WRITERS = [*COMMANDS, *SAVE_METHODS]
READ_INPUT = [name for name, command in COMMANDS.items() if "{input}" in command]
# `serve` only adds documents to a store, which tests/serve/test_adapter_store.py covers.
WITHOUT_OUTPUT = {"ask", "push", "serve"}


def build_response(body, headers):
    chunk = {"choices": [{"delta": {"content": "North"}, "finish_reason": "stop"}]}
    return [chunk, "[DONE]"] if body.get("stream") else "North"


@pytest.fixture(scope="module")
def workspace(llama, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    model = build_context_model(llama)
    model.save_pretrained(directory / "checkpoint")
    adapter = model.internalize("The mill is old.")
    adapter.save_pretrained(directory / "adapter")
    memory = model.read("The mill is old.")
    data_path = write_documents(directory / "qa.jsonl", read_documents("generated/fact_sheets", "train[:2]"))
    save_methods = [
        model.save_pretrained,
        adapter.save_pretrained,
        lambda path, **options: memory.save(path / "memory.safetensors", **options),
    ]
    with ExitStack() as stack:
        url = stack.enter_context(run_scripted_server(build_response))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(release, "find_program", str)
        patch.setattr(release, "run_llama_server", lambda *_, **__: run_scripted_server(build_response))
        paths = {"checkpoint": directory / "checkpoint", "adapter": directory / "adapter", "input": data_path}
        yield SimpleNamespace(
            values={"base": llama, "url": url, **paths},
            save_methods=dict(zip(SAVE_METHODS, save_methods, strict=True)),
        )


@pytest.fixture(scope="module")
def write_output(workspace):
    """Raises `CtxToLoraError` if the writer refuses."""

    def write_output(writer, output_path, *arguments, overwrite=True, **values):
        if writer in SAVE_METHODS:
            return workspace.save_methods[writer](output_path, overwrite=overwrite)
        command = COMMANDS[writer].format(**workspace.values | values, out=output_path).split()
        flag = "overwrite=true" if command[0] in EXPERIMENTS else "--overwrite"
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CTX_TO_LORA_TRACEBACK", "1")
            return main([*command, *arguments, *([flag] if overwrite else [])])

    return write_output


@pytest.fixture(scope="module")
def copy_output(write_output, tmp_path_factory):
    """Each writer's finished output is made once."""
    root = tmp_path_factory.mktemp("outputs")

    def copy_output(writer, destination):
        if not (root / writer.replace(" ", "-")).exists():
            write_output(writer, root / writer.replace(" ", "-"), overwrite=False)
        return shutil.copytree(root / writer.replace(" ", "-"), destination)

    return copy_output


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file() or path.is_symlink())
    return {
        str(path.relative_to(directory)): path.readlink() if path.is_symlink() else path.read_bytes() for path in files
    }


def assert_refused(write, directory, match=None):
    before = read_tree(directory)
    with pytest.raises(CtxToLoraError, match=match):
        write()
    assert read_tree(directory) == before


def read_steps(directory):
    return [json.loads(line)["step"] for line in (directory / "metrics.jsonl").read_text().splitlines()]


def test_every_command_is_covered():
    assert {name.split()[0] for name in COMMANDS} == (EXPERIMENTS | TOOLS).keys() - WITHOUT_OUTPUT


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("kind", ["file", "symlink"])
def test_no_foreign_file_is_replaced(writer, kind, write_output, copy_output, tmp_path):
    names = outputs.list_files(copy_output(writer, tmp_path / "finished"))
    for index, name in enumerate(names if kind == "file" else names[:1]):
        root = tmp_path / str(index)
        path = root / "out" / name
        path.parent.mkdir(parents=True)
        if kind == "file":
            path.write_text('{"mine": true}')
        else:
            path.symlink_to(root / "missing")
        assert_refused(partial(write_output, writer, root / "out"), root)


@pytest.mark.parametrize("writer", READ_INPUT)
def test_no_input_is_replaced(writer, write_output, copy_output, tmp_path):
    """Not even a file of the command's own earlier output, named through a link."""
    output_path = copy_output(writer, tmp_path / "out")
    (tmp_path / "link").symlink_to(output_path)
    names = outputs.list_files(output_path)
    for source in (tmp_path / "link" / names[0], output_path / names[-1], output_path):
        assert_refused(partial(write_output, writer, output_path, input=source), tmp_path)


@pytest.mark.parametrize(
    ("writer", "role"),
    [("eval", "checkpoint"), ("internalize", "checkpoint"), ("export merged", "adapter"), ("sft", "base")],
)
def test_an_input_directory_is_not_an_output_directory(writer, role, write_output, workspace, tmp_path):
    output_path = shutil.copytree(workspace.values[role], tmp_path / "out")
    assert_refused(partial(write_output, writer, output_path, **{role: output_path}), tmp_path, "The input")


@pytest.mark.parametrize("writer", WRITERS)
def test_an_output_stays_until_its_replacement_is_complete(writer, write_output, copy_output, tmp_path, monkeypatch):
    output_path = copy_output(writer, tmp_path / "out")
    (output_path / "notes.txt").write_text("Mine")
    before = read_tree(output_path)
    if writer in COMMANDS:
        missing = dict.fromkeys(["input", "adapter"], tmp_path / "missing.jsonl")
        assert_refused(partial(write_output, writer, output_path, **missing), tmp_path)

    def fail_to_flush(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(outputs, "flush_files", fail_to_flush)
        write_output(writer, output_path)
    assert before.items() <= read_tree(output_path).items()

    write_output(writer, output_path)
    assert read_tree(output_path).keys() == before.keys()
    assert (output_path / "notes.txt").read_text() == "Mine"


@pytest.mark.parametrize("writer", [name for name in WRITERS if name not in EXPERIMENTS])
def test_replacing_needs_overwrite(writer, write_output, copy_output, tmp_path):
    output_path = copy_output(writer, tmp_path / "out")
    assert_refused(partial(write_output, writer, output_path, overwrite=False), tmp_path, "overwrite")


@pytest.mark.parametrize(
    ("writer", "name"),
    [
        ("eval", "eval.jsonl"),
        ("train", "checkpoint/hypernet.safetensors"),
        ("score", "answers.jsonl"),
        ("export merged", "model.safetensors"),
        ("export gguf", "model.Modelfile"),
    ],
)
def test_a_file_that_the_user_changed_is_kept(writer, name, write_output, copy_output, tmp_path):
    output_path = copy_output(writer, tmp_path / "out")
    with (output_path / name).open("a") as file:
        file.write("SYSTEM Be brief.\n")
    assert_refused(partial(write_output, writer, output_path), tmp_path, name)


@pytest.mark.parametrize("writer", ["train", "eval", "score"])
def test_a_directory_from_the_first_release_is_recognized(writer, write_output, copy_output, tmp_path):
    output_path = copy_output(writer, tmp_path / "out")
    expected = read_tree(output_path).keys()
    (output_path / MANIFEST).unlink()
    write_output(writer, output_path)
    assert read_tree(output_path).keys() == expected


@pytest.mark.parametrize("name", ["adapter_model.bin", "model-00001-of-00002.safetensors", "pytorch_model.bin"])
def test_an_adapter_is_not_written_beside_other_weights(name, write_output, tmp_path):
    (tmp_path / name).write_text("Mine")
    assert_refused(partial(write_output, "internalize", tmp_path), tmp_path, name)


def test_an_adapter_that_peft_saved_over_ours_is_kept(llama, write_output, copy_output, tmp_path):
    output_path = copy_output("internalize", tmp_path / "out")
    peft.PeftModel.from_pretrained(load_stock_model(llama), output_path).save_pretrained(output_path)
    assert_refused(partial(write_output, "internalize", output_path), tmp_path)


def test_a_replaced_checkpoint_loses_its_training_record(write_output, copy_output, tmp_path):
    checkpoint = copy_output("train", tmp_path / "out") / "checkpoint"
    assert (checkpoint / "trained_on.parquet").exists()
    write_output("ContextModel.save_pretrained", checkpoint)
    assert outputs.list_files(checkpoint) == ["checkpoint.json", "hypernet.safetensors"]


@pytest.mark.parametrize("has_earlier_run", [False, True])
@pytest.mark.parametrize("changes_data", [False, True])
def test_overwrite_resumes_its_own_run(has_earlier_run, changes_data, write_output, copy_output, tmp_path, monkeypatch):
    output_path = copy_output("sft", tmp_path / "out") if has_earlier_run else tmp_path / "out"
    before = read_tree(output_path)
    documents = read_documents("generated/fact_sheets", "train[:4]")
    data_path = write_documents(tmp_path / "qa.jsonl", documents[:2])
    train = partial(write_output, "sft", output_path, "train.max_steps=3", "train.save_minutes=0", input=data_path)
    logged_steps = []

    def log_until_interrupted(tracker, metrics, log=Tracker.log):
        logged_steps.append(metrics["step"])
        if logged_steps == [1, 2]:
            raise KeyboardInterrupt
        log(tracker, metrics)

    monkeypatch.setattr(Tracker, "log", log_until_interrupted)
    with pytest.raises(SystemExit):
        train()
    assert before.items() <= read_tree(output_path).items()
    if changes_data:
        write_documents(Path(data_path), documents[2:])
    train()
    assert logged_steps[2:] == ([1, 2, 3] if changes_data else [2, 3])
    assert read_steps(output_path) == [1, 2, 3]
    assert [path.name for path in output_path.glob(".*")] == [MANIFEST]
    assert yaml.safe_load((output_path / "config.yaml").read_text())["out"] == str(output_path)


def test_an_interrupted_publication_is_completed(write_output, copy_output, tmp_path, monkeypatch):
    output_path = copy_output("sft", tmp_path / "out")

    def replace_all_but_state(source, target, replace=Path.replace):
        if target == output_path / "state.safetensors":
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", replace_all_but_state)
        write_output("sft", output_path, "train.max_steps=1")
    write_output("sft", output_path, "train.max_steps=1", overwrite=False)
    assert read_steps(output_path) == [1]


def test_a_run_without_its_state_is_not_trained_over(write_output, copy_output, tmp_path):
    output_path = copy_output("sft", tmp_path / "out")
    (output_path / "state.safetensors").unlink()
    assert_refused(partial(write_output, "sft", output_path, overwrite=False), tmp_path, "no state.safetensors")


def test_a_sweep_replaces_only_its_own_record(write_output, tmp_path):
    sweep = partial(write_output, "packing-stats", tmp_path, "-m")
    sweep()
    sweep()
    (tmp_path / "multirun.yaml").write_text("mine: true")
    assert_refused(sweep, tmp_path, "multirun.yaml")
