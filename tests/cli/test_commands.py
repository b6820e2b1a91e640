"""The commands as users type them, on a small model."""

import io
import json
import os
import subprocess
import sys
import time
from unittest.mock import patch

import peft
import pytest
import torch
import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from omegaconf import OmegaConf
from safetensors.torch import load_file

from ctx_to_lora import Adapter, ContextModel
from ctx_to_lora.assets import bundled
from ctx_to_lora.cli.hydra_launcher import register_schemas, to_job
from ctx_to_lora.cli.main import main
from ctx_to_lora.data import ChatFormat, read_documents
from ctx_to_lora.eval import compare_runs, plot_runs
from ctx_to_lora.eval.contamination import count_seen
from ctx_to_lora.train.filler import Filler
from tests.tiny_models import load_stock_model

NOTES = str(bundled("data") / "harbor_library.md")


@pytest.fixture(scope="module")
def small(gemma):
    return [
        f"model.name={gemma}",
        "model.device=cpu",
        "model.dtype=float32",
        "packing=small",
        "data.train=generated/fact_sheets",
        "data.train_split='train[:20]'",
        "eval.max_new_tokens=3",
    ]


@pytest.fixture(scope="module")
def train(small):
    return ["train", *small, "hypernet=memory_plain", "hypernet.rank=8", "hypernet.mixer_width=16"]


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    main([*train, f"out={output_directory}"])
    return output_directory


def read_result(output_directory):
    return json.loads((output_directory / "result.json").read_text())


def read_history(output_directory):
    return [json.loads(line) for line in (output_directory / "metrics.jsonl").read_text().splitlines()]


def capture_error(arguments, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    message = capsys.readouterr().err
    assert stopped.value.code == 1
    assert "Traceback" not in message and "Error executing job" not in message
    return message


def test_a_run_writes_its_config_results_and_control_scores(run):
    assert {"config.yaml", "checkpoint", "adapter", "loss.png"} <= {path.name for path in run.iterdir()}
    assert not (run / "wandb").exists()
    assert yaml.safe_load((run / "config.yaml").read_text())["hypernet"]["rank"] == 8
    assert {"adapter", "other_adapter", "no_adapter"} < read_result(run)["validation"].keys()
    assert read_result(run)["validation"]["documents"] == 2


def test_ask_and_internalize_agree_with_python(run, tmp_path, capsys):
    model = ContextModel.from_pretrained(run)
    text = (bundled("data") / "harbor_library.md").read_text()
    adapter = model.internalize(text)
    for flags, source in [([], model.build_index(text)), (["--passage-tokens", "1000"], adapter)]:
        main(["ask", NOTES, "Who?", "--checkpoint", str(run), "--max-new-tokens", "5", *flags])
        assert capsys.readouterr().out == model.generate("Who?", source, max_new_tokens=5) + "\n"
    internalize = ["internalize", NOTES, "--checkpoint", str(run), "--out", str(tmp_path)]
    main(internalize)
    torch.testing.assert_close(Adapter.from_pretrained(tmp_path).weights, adapter.weights)
    assert "already holds an adapter" in capture_error(internalize, capsys)


def test_eval_writes_every_answer(run, tmp_path):
    data = ["data.eval=generated/fact_sheets", "data.eval_split='test[:3]'", "eval.max_new_tokens=3"]
    main(["eval", f"checkpoint={run}", *data, f"out={tmp_path}"])
    assert read_result(tmp_path)["questions"] == len((tmp_path / "eval.jsonl").read_text().splitlines()) == 18
    costs = read_result(tmp_path)["costs"]
    assert (
        costs["adapter"]["read_bytes"] > 0 < costs["no_adapter"]["answer_bytes"] < costs["in_context"]["answer_bytes"]
    )
    assert read_result(tmp_path)["documents_trained_on"] == 0 and (tmp_path / "eval.png").exists()


def test_eval_warns_of_documents_that_were_trained_on(run, tmp_path):
    data = ["data.eval=generated/fact_sheets", "data.eval_split='train[:25]'", "eval.max_new_tokens=1"]
    main(["eval", f"checkpoint={run}", *data, "eval.conditions=[adapter]", "eval.questions=1", f"out={tmp_path}"])
    assert (read_result(tmp_path)["documents_trained_on"], read_result(tmp_path)["questions"]) == (18, 25)


def test_several_documents_make_one_adapter(run, tmp_path):
    (tmp_path / "note.txt").write_text("The mill is old.")
    main(["internalize", NOTES, str(tmp_path / "note.txt"), "--strength=2", f"--checkpoint={run}", f"--out={tmp_path}"])
    model = ContextModel.from_pretrained(run)
    notes, note = model.read([(bundled("data") / "harbor_library.md").read_text(), "The mill is old."])
    expected = model.solve(notes + note).scaled(2).weights
    torch.testing.assert_close(Adapter.from_pretrained(tmp_path).weights, expected, atol=1e-3, rtol=1e-3)


def test_each_step_adds_chunks_of_the_filler_data(train, gemma, tmp_path):
    with patch.object(Filler, "add_filler", autospec=True, side_effect=Filler.add_filler) as add_filler:
        main([*train, "train.filler=bundled/qa.jsonl", f"out={tmp_path}"])
    step_count = read_result(tmp_path)["train"]["step"]
    assert [call.args[-1] for call in add_filler.call_args_list] == [step / step_count for step in range(step_count)]
    chat = ChatFormat.from_pretrained(gemma)
    filler_text = "".join(chat.decode(chunk[chat.header_length :]) for chunk in add_filler.call_args.args[0].pool)
    assert all(document.context[:40] in filler_text for document in read_documents("bundled/qa.jsonl"))


def test_an_existing_run_is_kept(train, run, capsys):
    before = (run / "checkpoint/hypernet.safetensors").read_bytes()
    assert "holds a run with train.lr=0.002, not 0.1" in capture_error([*train, "train.lr=0.1", f"out={run}"], capsys)
    assert "not of `eval`" in capture_error(["eval", f"checkpoint={run}", f"out={run}"], capsys)
    main([*train, f"out={run}"])
    assert (run / "checkpoint/hypernet.safetensors").read_bytes() == before
    assert [row["step"] for row in read_history(run)] == list(range(read_result(run)["train"]["step"] + 1))


def test_training_can_start_from_a_checkpoint(train, run, tmp_path, capsys):
    more = [*train, f"checkpoint={run}", "data.train_split='train[30:33]'", "train.max_steps=1", "train.lr=1e-7"]
    main([*more, f"out={tmp_path}"])
    assert "It was not scored" in capsys.readouterr().out
    before, after = (ContextModel.from_pretrained(each).hypernet.state_dict() for each in (run, tmp_path))
    torch.testing.assert_close(after, before, atol=1e-4, rtol=1e-3)
    assert (after["to_value"] - before["to_value"]).abs().max() == pytest.approx(1e-7, rel=0.1)  # one step of train.lr
    assert count_seen(read_documents("generated/fact_sheets", "train[:40]"), tmp_path / "checkpoint") == 18 + 3
    assert "made with hypernet.rank=8" in capture_error([*more, "hypernet.rank=4", f"out={tmp_path / 'other'}"], capsys)
    assert "would be replaced" in capture_error([*more, "overwrite=true", f"out={run}"], capsys)
    assert (run / "checkpoint/hypernet.safetensors").exists()


def test_overwrite_starts_a_new_run(train, tmp_path):
    main([*train, "train.max_steps=2", "eval.held_out=0", f"out={tmp_path}"])
    main([*train, "train.max_steps=1", "eval.held_out=0", "overwrite=true", f"out={tmp_path}"])
    assert [row["step"] for row in read_history(tmp_path)] == [1]


def test_a_sweep_gives_each_job_a_directory(train, tmp_path):
    main([*train, "-m", "train.lr=1e-3,2e-3", "train.max_steps=1", f"out={tmp_path}"])
    assert [read_result(tmp_path / job)["train"]["lr"] for job in "01"] == [1e-3, 2e-3]
    runs = compare_runs(tmp_path)
    assert runs.filter(regex="^(?!result)").to_dict("list") == {"train.lr": [1e-3, 2e-3]}
    assert sorted(bar.get_width() for bar in plot_runs(runs).axes[0].patches) == sorted(runs["result.objective"])


def test_optuna_is_given_the_validation_score(train, tmp_path):
    sweeper = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.direction=maximize"]
    main([*train, "-m", *sweeper, "train.lr=interval(1e-4,1e-2)", "train.max_steps=1", f"out={tmp_path}"])
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())["best_value"]
    assert best == max(read_result(tmp_path / job)["validation"]["adapter"]["f1"] for job in "01")


def test_submitit_runs_a_job_in_another_process(train, tmp_path):
    main([*train, "-m", "hydra/launcher=submitit_local", "train.max_steps=1", f"out={tmp_path}"])
    assert read_result(tmp_path / "0")["train"]["step"] == 1


def test_wandb_offline_stays_in_the_directory(train, tmp_path):
    main([*train, "wandb.mode=offline", "train.max_steps=1", f"out={tmp_path}"])
    assert b"grad_norm" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()


def test_the_live_teacher_trains(train, tmp_path):
    distil = ["train.live_teacher=true", "data.answer_space=false", "train.epochs=4", "train.warmup_steps=0"]
    main([*train, *distil, "data.train_split='train[:2]'", f"out={tmp_path}"])
    assert read_history(tmp_path)[-1]["loss"] < read_history(tmp_path)[0]["loss"]


def test_a_killed_run_resumes_to_the_same_weights(train, tmp_path):
    train = [*train, "train.epochs=4", "train.save_minutes=0", "eval.held_out=0"]
    killed = tmp_path / "killed"
    whole = tmp_path / "whole"
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(
        [sys.executable, "-m", "ctx_to_lora", *train, f"out={killed}"], env=os.environ | threads
    ) as job:
        while job.poll() is None and not (killed / "checkpoint/hypernet.safetensors").exists():
            time.sleep(0.1)
        job.kill()
    assert not (killed / "result.json").exists() and (killed / "state.safetensors").exists()
    for output_directory in (killed, whole):
        main([*train, f"out={output_directory}"])
    weights = [load_file(output_directory / "checkpoint/hypernet.safetensors") for output_directory in (killed, whole)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_two_processes_give_the_gradients_of_one(train, tmp_path):
    """Three samples make three packs, so one process has nothing in the last step."""
    uneven = ["data.train_split='train[:3]'", "packing.max_context_tokens=250", "train.packs_per_step=2"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    two = [*torchrun, "--nproc-per-node=2", "-m", "ctx_to_lora", *train, *uneven, f"out={tmp_path / 'two'}"]
    subprocess.run(two, check=True, timeout=300)
    main([*train, *uneven, f"out={tmp_path / 'one'}"])
    histories = [read_history(tmp_path / name) for name in ("one", "two")]
    assert len(histories[0]) == 2
    for alone, together in zip(*histories, strict=True):
        assert (together["loss"], together["grad_norm"]) == pytest.approx((alone["loss"], alone["grad_norm"]), rel=1e-3)
    assert (histories[0][-1]["processes"], histories[1][-1]["processes"]) == (1, 2)


def test_sft_writes_a_peft_adapter_with_the_reported_loss(gemma, small, tmp_path):
    chats = [
        [
            {"role": role, "content": text}
            for role, text in zip(
                ["user", "assistant"] * 2, [f"Who is {n}?", "A manager", "Where?", "North"], strict=True
            )
        ]
        for n in range(24)
    ]
    for name, part in {"train": chats[:20], "held": chats[20:]}.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in part))
    files = [f"data.train={tmp_path / 'train.jsonl'}", f"data.eval={tmp_path / 'held.jsonl'}"]
    main(["sft", *small, *files, "train.lr=1e-2", "lora.rank=4", f"out={tmp_path / 'run'}"])

    tuned = peft.PeftModel.from_pretrained(load_stock_model(gemma), tmp_path / "run/adapter")
    held = ChatFormat.from_pretrained(gemma, answer_space=False).encode_chats(chats[20:])
    total = 0
    for ids, mask in zip(held.ids, torch.tensor(held.loss).split(held.ids.lengths.tolist()), strict=True):
        ids = torch.tensor(ids.tolist())[None]
        total += tuned(ids, labels=ids.masked_fill(~mask, -100), num_items_in_batch=1).loss.item()
    result = read_result(tmp_path / "run")
    assert result["held_out_loss"] == pytest.approx(total / held.loss.sum(), rel=1e-3)
    assert result["held_out_loss"] < result["base_held_out_loss"] - 1
    assert result["parameters"] == sum(w.numel() for name, w in tuned.named_parameters() if "lora_" in name)


def test_sft_holds_out_qas_and_puts_documents_in_the_prompt(small, tmp_path):
    main(["sft", *small, "data.add_ctx_to_chat=true", "lora.layers=[-1]", "train.max_steps=2", f"out={tmp_path}"])
    assert read_result(tmp_path)["held_out_loss"] < read_result(tmp_path)["base_held_out_loss"]
    assert {name.split(".")[2] for name in Adapter.from_pretrained(tmp_path / "adapter").weights} == {"3"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrr=1", "There is no config key train.lrr. Did you mean train.lr?"),
        ("+train.speed=1", "There is no config key train.speed"),
        ("data.columns.context=text", "use +data.columns.context=text"),
        ("train.lr=fast", "train.lr"),
        ("train.epochs=0", "train.epochs is 0; it must be above zero"),
        ("hypernet.layers=[40]", "hypernet.layers is [40], but the model's layers are 0 to 3"),
        ("model=smollm3", "smollm2-135m"),
        ("data.train=[a,b", "inner quotes"),
        ("data.train=./absent.jsonl", "absent.jsonl"),
        ("model.name=./no/such/folder", "./no/such/folder"),
        ("model.device=cuda:99", "cuda:99"),
    ],
)
def test_a_bad_setting_gets_one_message(train, tmp_path, capsys, override, message):
    assert message in capture_error([*train, override, f"out={tmp_path / 'run'}"], capsys)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "x", "prompts": ["q"], "responses": ["a"]}, "no context"),
        ({"context": "x", "prompts": ["q", "r"], "responses": ["a"]}, "2 questions and 1 answers"),
        ({"context": " ", "prompts": ["q"], "responses": ["a"]}, "document is empty"),
    ],
)
def test_a_bad_row_is_named(train, tmp_path, capsys, row, message):
    path = tmp_path / "qa.jsonl"
    path.write_text(json.dumps({"context": "x", "prompts": ["q"], "responses": ["a"]}) + "\n" + json.dumps(row))
    error = capture_error([*train, f"data.train={path}", f"out={tmp_path / 'run'}"], capsys)
    assert f"{path}, line 2" in error and message in error


@pytest.mark.parametrize("experiment", sorted(path.stem for path in (bundled("configs") / "experiment").iterdir()))
def test_every_experiment_composes_with_its_own_values(experiment):
    overrides = OmegaConf.load(bundled("configs") / f"experiment/{experiment}.yaml")
    overrides.pop("defaults", None)
    register_schemas()
    with initialize_config_dir(str(bundled("configs")), version_base="1.3"):
        config = compose("selfgen" if "selfgen" in overrides else "job", [f"experiment={experiment}"])
    assert OmegaConf.merge(config, overrides) == config
    assert to_job(config).model.name == config.model.name


def test_a_missing_sweep_extra_is_named(monkeypatch, tmp_path, capsys):
    Plugins.instance()  # it registers the launchers once
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], "submitit_slurm.yaml")
    with pytest.raises(SystemExit):
        main(["train", "-m", "experiment=demo", "hydra/launcher=submitit_slurm", f"out={tmp_path}"])
    assert "pip install 'ctx-to-lora[sweep]'" in capsys.readouterr().err


def test_an_answer_is_printed_when_stdout_cannot_encode_it(monkeypatch):
    monkeypatch.setattr("sys.stdout", output_directory := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    monkeypatch.setattr("ctx_to_lora.cli.commands.ask.run_command", lambda _: print("Zoë"))
    main(["ask", "notes.md", "Who?"])
    assert output_directory.buffer.getvalue() == b"Zo\\xeb\n"
