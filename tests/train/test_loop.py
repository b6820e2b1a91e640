import errno
import signal
from dataclasses import replace

import pytest
import torch

from ctx_to_lora import CtxToLoraError
from ctx_to_lora.data import ChatFormat
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.config import MemoryConfig
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.tensor_files import read_tensors
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.labeled_batch import LabeledBatch
from ctx_to_lora.train.loop import fit
from ctx_to_lora.train.objective import HypernetObjective, Loss, Objective
from ctx_to_lora.train.steps import StepSchedule
from tests.tiny_models import build_fact_packs, load_base


@pytest.fixture(scope="module")
def base(gemma):
    return load_base(gemma)


@pytest.fixture(scope="module")
def packs(gemma):
    return build_fact_packs(ChatFormat.from_pretrained(gemma), documents=4, budget=300)[:3]


@pytest.fixture
def train(base, packs, tmp_path):
    def run_training(name, on_step=lambda metrics, hypernet: None, inputs="", base=base):
        torch.manual_seed(0)
        hypernet = checkpoint.build(MemoryConfig(rank=8, mixer_width=16), base)
        objective = HypernetObjective(hypernet, TrainConfig(epochs=2, warmup_steps=1, save_minutes=0))
        options = {"state_path": tmp_path / name, "inputs": inputs}
        fit(objective, lambda *_: packs, on_step=lambda metrics: on_step(metrics, hypernet), **options)
        return hypernet.state_dict()

    return run_training


def make_step_callback(index, action):
    return lambda metrics, hypernet: metrics["step"] == index and action(hypernet)


@pytest.mark.parametrize("index", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_saves_first_and_the_resumed_run_ends_the_same(train, index):
    with pytest.raises(KeyboardInterrupt, match="Stopped after step 3"):
        train("broken", make_step_callback(2, lambda _: signal.raise_signal(index)))
    steps = []
    resumed = train("broken", lambda metrics, _: steps.append(metrics["step"]))
    assert steps == [4, 5, 6]
    torch.testing.assert_close(resumed, train("whole"), atol=0, rtol=0)


def test_a_user_signal_reaches_its_handler_after_the_save(train, tmp_path):
    saved_steps = []
    previous = signal.signal(signal.SIGUSR2, lambda *_: saved_steps.append(read_tensors(tmp_path / "run")[1]["step"]))
    try:
        with pytest.raises(KeyboardInterrupt):
            train("run", make_step_callback(2, lambda _: signal.raise_signal(signal.SIGUSR2)))
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert saved_steps == ["3"]


@pytest.mark.parametrize(
    ("eval_steps", "step_count", "expected"),
    [
        (None, 450, [0, 200, 400, 450]),
        (None, 5000, [0, 1000, 2000, 3000, 4000, 5000]),
        (2, 5, [0, 2, 4, 5]),
        (0, 5, []),
    ],
)
def test_the_validation_schedule(eval_steps, step_count, expected):
    steps = StepSchedule(lambda *_: range(step_count), TrainConfig(eval_steps=eval_steps))
    assert list(filter(steps.is_validated, range(step_count + 1))) == expected


def test_neftune_adds_bounded_noise_in_training_alone(base, packs, monkeypatch):
    answers = LabeledBatch.from_pack(packs[0])
    embeddings, _ = base.prepare_inputs(answers.layout)
    objective = Objective(base, ["model.layers.1.mlp.down_proj"], TrainConfig(neftune_alpha=5))
    monkeypatch.setattr(base, "run", lambda hidden, *_, output_indices=slice(None), **__: hidden[:, output_indices])
    expected = embeddings[0, answers.rows]
    bound = 5 / embeddings.numel() ** 0.5 * base.config.hidden_size**0.5
    assert float((objective.train().compute_hidden_states(answers, {}) - expected).abs().max()) == pytest.approx(
        bound, rel=0.02
    )
    objective.cache = None
    assert torch.equal(objective.eval().compute_hidden_states(answers, {}), expected)


def test_a_loss_that_is_not_finite_leaves_the_last_good_state(train):
    hypernets = []

    def inject_nan_gradient(hypernet):
        hypernets.append(hypernet)
        hypernet.constant.register_hook(lambda gradient: gradient * torch.nan)

    with pytest.raises(CtxToLoraError, match="not finite at step 3"):
        train("broken", make_step_callback(2, inject_nan_gradient))
    assert all(weight.isfinite().all() for weight in hypernets[0].parameters())
    torch.testing.assert_close(train("broken"), train("whole"), atol=0, rtol=0)


def test_a_full_disk_leaves_the_last_good_state(train, monkeypatch, tmp_path):
    def write_half(tensors, path, facts):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(CtxToLoraError, match=r"No space left.*last saved state is intact"):
        train(
            "broken",
            make_step_callback(3, lambda _: monkeypatch.setattr("ctx_to_lora.tensor_files.save_file", write_half)),
        )
    monkeypatch.undo()
    assert [path.name for path in tmp_path.iterdir()] == ["broken"]
    torch.testing.assert_close(train("broken"), train("whole"), atol=0, rtol=0)


def test_a_run_is_not_resumed_on_other_data(train):
    train("run", inputs="these")
    with pytest.raises(CtxToLoraError, match="other data"):
        train("run", inputs="those")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_training_on_a_gpu_follows_training_on_the_cpu(train, gemma):
    on_cpu = []
    on_gpu = []
    train("cpu", lambda metrics, _: on_cpu.append(metrics["loss"]))
    train("gpu", lambda metrics, _: on_gpu.append(metrics["loss"]), base=Base.load(ModelConfig(str(gemma))))
    assert on_gpu == pytest.approx(on_cpu, rel=0.05)
    assert on_gpu[-1] < on_gpu[2]


class Scaled(Objective):
    """The tokens of a pack have the losses `weight * pack.labels`."""

    def __init__(self, base, packs_per_step):
        super().__init__(base, ["model.layers.0.mlp.down_proj"], TrainConfig(packs_per_step=packs_per_step))
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, pack):
        return Loss(self.weight * sum(pack.labels), len(pack.labels))


@pytest.mark.parametrize("split", [[[4], [0, 0, 0]], [[4, 0, 0, 0]], [[0], [4, 0], [0]]])
def test_the_gradient_does_not_depend_on_how_a_step_is_split(base, packs, split):
    metrics = fit(Scaled(base, len(split)), lambda *_: [replace(packs[0], labels=losses) for losses in split])
    assert (metrics["loss"], metrics["grad_norm"]) == (1, 1)


@pytest.mark.parametrize(("count", "processes", "packs_per_step"), [(7, 2, 1), (1, 4, 1), (10, 3, 4), (6, 1, 4)])
def test_processes_take_equal_step_counts_and_cover_every_pack(count, processes, packs_per_step):
    config = TrainConfig(epochs=2, packs_per_step=packs_per_step)
    runs = [
        list(StepSchedule(lambda *_: range(count), config, rank, processes).iterate_from(0))
        for rank in range(processes)
    ]
    assert len({len(run) for run in runs}) == 1
    assert sorted(pack for run in runs for step in run for pack in step.packs.values()) == sorted([*range(count)] * 2)


@pytest.mark.parametrize(("schedule", "late"), [("linear", 0.25), ("cosine", 0.1464)])
def test_the_learning_rate_warms_up_and_decays(schedule, late):
    steps = StepSchedule(lambda *_: range(10), TrainConfig(lr=1, warmup_steps=2, schedule=schedule))
    assert [steps.compute_learning_rate(step) for step in (0, 1, 2, 6, 8)] == pytest.approx(
        [0.5, 1, 1, 0.5, late], abs=1e-4
    )
