"""`train` with its default hypernetwork, and the commands that take its checkpoint."""

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file

from ctx_to_lora import Adapter, ContextModel
from ctx_to_lora.cli.main import main
from ctx_to_lora.data import DataConfig, PackingConfig, prepare, read_documents
from tests.hypernet.pointer.models import create_objective
from tests.tiny_models import write_documents

SIZE = ["hypernet.width=32", "hypernet.blocks=1", "hypernet.steering_rank=4"]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    documents = read_documents("generated/fact_sheets", "train[:22]")
    write_documents(directory / "train.jsonl", documents[:20])
    write_documents(directory / "validation.jsonl", documents[20:])
    return directory


@pytest.fixture(scope="module")
def train(llama, data_directory):
    def run_training(output_directory, *overrides):
        model = [f"model.name={llama}", "model.device=cpu", "model.dtype=float32"]
        data = [f"data.train={data_directory}", "packing=small", "eval.max_new_tokens=1"]
        main(["train", *model, *data, "train.unrelated_tokens=1", *overrides, f"out={output_directory}"])
        return output_directory

    return run_training


@pytest.fixture(scope="module")
def run_directory(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), *SIZE, "train.max_steps=2", "train.warmup_steps=0")


def read_validation_losses(directory):
    rows = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    return [row["validation_loss"] for row in rows if "validation_loss" in row]


def test_the_validation_loss_is_the_pointers_own(run_directory, data_directory):
    model = ContextModel.from_pretrained(run_directory, device="cpu")
    corpus = prepare(DataConfig(train=str(data_directory / "validation.jsonl")), model.chat)
    expected = create_objective(model).compute_mean_loss(corpus.packs(PackingConfig(1024, 1024)))
    assert read_validation_losses(run_directory)[-1] == pytest.approx(expected, rel=1e-3)


def test_a_resumed_run_equals_an_uninterrupted_one(train, run_directory, tmp_path):
    for step_count in (1, 2):  # without warm-up, the first step has the same rate in a run of any length
        train(tmp_path, *SIZE, f"train.max_steps={step_count}", "train.warmup_steps=0")
    torch.testing.assert_close(
        *(load_file(each / "checkpoint/hypernet.safetensors") for each in (tmp_path, run_directory))
    )


def test_a_later_stage_starts_where_the_checkpoint_ended(train, run_directory, tmp_path):
    train(tmp_path, f"checkpoint={run_directory}", "train.max_steps=1")
    assert read_validation_losses(tmp_path)[0] == pytest.approx(read_validation_losses(run_directory)[-1], rel=1e-4)
    runs = (run_directory, tmp_path)
    first_lr, later_lr = (yaml.safe_load((each / "config.yaml").read_text())["train"]["lr"] for each in runs)
    assert later_lr <= first_lr / 10
    assert torch.equal(*(load_file(each / "checkpoint/hypernet.safetensors")["constant_ids"] for each in runs))


@pytest.mark.parametrize(
    "override", ["train.filler=generated/fact_sheets", "train.live_teacher=true", "data.use_kl_loss=true"]
)
def test_settings_that_do_not_apply_are_refused(train, override, tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(tmp_path, *SIZE, override)
    message = capsys.readouterr().err
    assert "pointer hypernetwork" in message and override.partition("=")[0] in message


def test_internalize_joins_files_and_refuses_a_negative_strength(run_directory, tmp_path, capsys):
    texts = {tmp_path / "a.txt": "The code is 4417.", tmp_path / "b.txt": "The mill is old."}
    for path, text in texts.items():
        path.write_text(text)
    command = ["internalize", *map(str, texts), "--checkpoint", str(run_directory), "--out", str(tmp_path / "adapter")]
    with pytest.raises(SystemExit):
        main([*command, "--strength=-2"])
    assert "0 or more" in capsys.readouterr().err
    main(command)
    model = ContextModel.from_pretrained(run_directory)
    one, other = map(model.read, texts.values())
    torch.testing.assert_close(Adapter.from_pretrained(tmp_path / "adapter").weights, model.solve(one + other).weights)
