"""Validation during training, extending a run, and starting from a checkpoint."""

import json
import shutil

import pytest
import torch
import yaml

from ctx_to_lora import ContextModel
from ctx_to_lora.assets import SHIPPED
from ctx_to_lora.cli import hydra_launcher
from ctx_to_lora.cli.commands.selfgen import _build_train_command
from ctx_to_lora.cli.main import main
from ctx_to_lora.cli.schemas import SelfgenJobConfig
from ctx_to_lora.data import read_documents
from ctx_to_lora.eval import EvalConfig, evaluate
from ctx_to_lora.files import write_json_lines
from ctx_to_lora.hypernet.checkpoint import Checkpoint
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.outputs import MANIFEST
from tests.tiny_models import write_documents
from tests.tiny_tokenizers import CHATML_TEMPLATE

MEMORY = ["hypernet=memory_plain", "hypernet.rank=4", "hypernet.mixer_width=16"]
COMMON = ["model.device=cpu", "model.dtype=float32", "packing=small", "eval.max_new_tokens=1", "train.max_steps=1"]


@pytest.fixture(scope="module")
def documents():
    return read_documents("generated/fact_sheets", "train[:23]")


@pytest.fixture(scope="module")
def data_directory(documents, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    write_documents(directory / "train.jsonl", documents[:20])
    write_documents(directory / "validation.jsonl", documents[20:])
    return directory


@pytest.fixture(scope="module")
def train(llama, data_directory):
    def run_training(output_directory, *overrides, command="train"):
        size = MEMORY if command == "train" else ["lora.layers=[-1]"]
        main(
            [
                command,
                f"model.name={llama}",
                *COMMON,
                *size,
                f"data.train={data_directory}",
                *overrides,
                f"out={output_directory}",
            ]
        )
        return output_directory

    return run_training


@pytest.fixture(scope="module")
def validated_run(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), "train.max_steps=3", "train.eval_steps=2")


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_result(directory):
    return json.loads((directory / "result.json").read_text())


def list_validation_answers(directory):
    return [row["gold"] for row in read_lines(directory / "validation.jsonl")]


def test_validation_metrics_are_on_their_steps_rows(validated_run):
    rows = read_lines(validated_run / "metrics.jsonl")
    assert [row["step"] for row in rows if "validation_loss" in row] == [0, 2, 3]
    assert [row["step"] for row in rows if "loss" in row] == [1, 2, 3]
    final = read_result(validated_run)["validation"]
    assert final["documents"] == 3
    for name in ("loss", "f1", "exact_match"):
        assert rows[-1][f"validation_{name}"] == pytest.approx(final["adapter"][name], rel=1e-4)


def test_validation_does_not_change_the_weights(train, validated_run, tmp_path):
    train(tmp_path, "train.max_steps=3", "train.eval_steps=0")
    assert not (tmp_path / "best_checkpoint").exists()
    states = [Checkpoint.open(run).read_state() for run in (tmp_path, validated_run)]
    torch.testing.assert_close(*states, atol=1e-6, rtol=1e-4)


def test_the_best_checkpoint_has_the_lowest_validation_loss(train, documents, tmp_path):
    """The learning rate is so high that the last step is not the best."""
    train(tmp_path, "train.max_steps=2", "train.eval_steps=1", "train.lr=1")
    losses = [row["validation_loss"] for row in read_lines(tmp_path / "metrics.jsonl")]
    assert read_result(tmp_path)["best"]["step"] == losses.index(min(losses)) < 2
    best = ContextModel.from_pretrained(tmp_path / "best_checkpoint", device="cpu")
    scores = evaluate(best, documents[20:], EvalConfig(conditions=["adapter"], max_new_tokens=1)).scores()
    assert scores["adapter"]["loss"] == pytest.approx(min(losses), rel=1e-4)


def test_every_seed_holds_out_the_same_documents(train, data_directory, tmp_path):
    runs = [train(tmp_path / str(seed), f"seed={seed}", f"data.train={data_directory}/train.jsonl") for seed in (1, 2)]
    assert list_validation_answers(runs[0]) == list_validation_answers(runs[1])
    assert read_result(runs[0])["validation"]["documents"] == 2


def test_the_evaluation_data_is_never_the_validation_data(train, data_directory, tmp_path):
    result = read_result(train(tmp_path, f"data.eval={data_directory}"))
    assert (result["validation"]["documents"], result["eval"]["documents"]) == (2, 3)


def test_a_validation_split_may_have_no_questions_if_training_needs_none(train, documents, tmp_path, capsys):
    for name, part in {"train": documents[:3], "validation": documents[20:]}.items():
        write_json_lines(tmp_path / f"data/{name}.jsonl", [{"context": document.context} for document in part])
    run = train(tmp_path / "run", f"data.train={tmp_path / 'data'}", "data.add_repeat_prompt=true")
    assert read_result(run)["train"]["step"] == 1
    assert "not in the validation split" not in capsys.readouterr().out


def test_sft_validates_on_the_datas_own_split(train, data_directory, tmp_path):
    own = read_result(train(tmp_path / "own", command="sft"))
    named = read_result(train(tmp_path / "named", f"data.eval={data_directory}/validation.jsonl", command="sft"))
    losses = [row["validation_loss"] for row in read_lines(tmp_path / "own/metrics.jsonl")]
    assert losses == pytest.approx([named["base_held_out_loss"], named["held_out_loss"]])
    assert own["best"]["validation_loss"] == min(losses)
    assert (tmp_path / "own/best_adapter/adapter_model.safetensors").exists()


def test_a_run_from_the_first_release_resumes_with_its_own_split_and_hypernetwork(train, tmp_path, monkeypatch):
    train(tmp_path, "seed=3", "train.validation_seed=3", "train.validation_split=null")
    expected = list_validation_answers(tmp_path)
    settings = yaml.safe_load((tmp_path / "config.yaml").read_text())
    for key in ("validation_seed", "validation_split", "eval_steps"):
        del settings["train"][key]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    (tmp_path / MANIFEST).unlink()
    monkeypatch.setitem(globals(), "MEMORY", MEMORY[1:])  # that release's default needed no `hypernet=`
    train(tmp_path, "seed=3", "train.max_steps=2")
    assert list_validation_answers(tmp_path) == expected


def test_a_finished_run_is_extended_but_not_shortened(train, validated_run, tmp_path, capsys):
    run = shutil.copytree(validated_run, tmp_path / "run")
    before = read_lines(run / "metrics.jsonl")
    train(run, "train.max_steps=5", "train.epochs=2")
    after = read_lines(run / "metrics.jsonl")
    assert after[:4] == before
    assert [row["step"] for row in after[4:]] == [4, 5]
    assert read_result(run)["train"]["step"] == 5
    with pytest.raises(SystemExit):
        train(run, "train.max_steps=4")
    assert "is at step 5" in capsys.readouterr().err


def test_a_resumed_run_keeps_its_wandb_id(train, tmp_path):
    for step_count in (1, 2):
        train(tmp_path, "wandb.mode=offline", f"train.max_steps={step_count}", command="sft")
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{(tmp_path / 'wandb_run_id.txt').read_text()}.wandb"}
    assert all(b"validation_loss" in log.read_bytes() for log in logs)


def test_a_later_stage_inherits_the_checkpoints_settings(train, llama, data_directory, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(CHATML_TEMPLATE.replace("You are helpful", "Maps"))
    first = train(tmp_path / "first", f"data.chat_template={template}", "data.answer_space=false", "eval.held_out=0")
    stage = ["train", f"checkpoint={first}", *COMMON, f"data.train={data_directory}", "eval.held_out=0"]
    main([*stage, "hypernet.dropout=0.25", f"out={tmp_path / 'second'}"])
    before = Checkpoint.open(first)
    after = Checkpoint.open(tmp_path / "second")
    assert (after.chat, after.base) == (before.chat, before.base)
    assert vars(after.config) == vars(before.config) | {"dropout": 0.25}
    settings = yaml.safe_load((tmp_path / "second/config.yaml").read_text())
    assert (settings["model"]["name"], settings["hypernet"]["rank"]) == (str(llama), 4)


def test_selfgens_hint_continues_from_the_shipped_checkpoint_of_the_same_base():
    base = Checkpoint.open(SHIPPED).base.name
    assert f"checkpoint={SHIPPED}" in _build_train_command(SelfgenJobConfig(model=ModelConfig(base)))
    assert "model.name=me/other" in _build_train_command(SelfgenJobConfig(model=ModelConfig("me/other")))


@pytest.mark.parametrize(
    ("overrides", "expected"), [([], hydra_launcher.MAX_REQUEUE_COUNT), (["hydra.launcher.max_num_timeout=0"], 0)]
)
def test_slurm_jobs_are_requeued_by_default(overrides, expected, tmp_path, monkeypatch):
    def record_options(**options):
        raise KeyboardInterrupt(options["slurm_max_num_timeout"])

    monkeypatch.setattr("submitit.AutoExecutor", record_options)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        hydra_launcher.launch_experiment(
            "train", "", ["-m", "hydra/launcher=submitit_slurm", *overrides, f"out={tmp_path}"]
        )
    assert interrupt.value.args == (expected,)
