"""The training benchmarks on the CPU with a tiny Gemma: each part of check_cuda.py that compiles nothing there."""

from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch

from ctx_to_lora.hypernet.config import PointerConfig
from tests.tiny_models import GEMMA, SHAPE

CONFIG = PointerConfig(slots=100, steering_rank=4, width=32, blocks=1)
SPEED_LABELS = ["ms a step", "x D2L", "of the matmul peak"]
LATENCY_LABELS = ["internalize 330 tokens", "one forward pass", "decode one token"]
GRADIENT_LABELS = ["ours against plain", "D2L against plain", "that of plain is"]
EXPECTED_LABELS = {
    "eager-speed": [*SPEED_LABELS, "x plain"],
    "eager-profile": ["ms of wall time", "kernels"],
    "eager-latency": LATENCY_LABELS,
    "eager-gradient": GRADIENT_LABELS,
    "speed": SPEED_LABELS,
    "profile": ["ms of wall time", "kernels"],
    "latency": LATENCY_LABELS,
    "gradient": GRADIENT_LABELS,
    "kernel": ["window None", "window 4"],
}


@pytest.fixture(scope="module")
def script():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent.parent / "experiments" / "benchmarks")
        patch.setattr("training_comparison.measure_matmul_peak", lambda base: 1e12)
        patch.setattr("check_cuda.PACK_COUNT", 1)
        yield import_module("check_cuda")


@pytest.fixture(scope="module")
def build_base(script):
    return partial(script.build_random_gemma, "cpu", dtype=torch.float32, **SHAPE | GEMMA)


@pytest.fixture(scope="module")
def parts(script, build_base):
    return script.create_parts(build_base, CONFIG, "auto", pack_tokens=330)


@pytest.fixture(scope="module")
def workload(script, build_base):
    base = build_base()
    packs = (script.build_recipe_pack(base, 660, seed) for seed in range(100))
    pack = next(pack for pack in packs if pack.chunk_document.tolist() == [0, 0, 1])
    return script.create_objective(base, CONFIG, pack), pack


@pytest.mark.parametrize("name", EXPECTED_LABELS)
def test_a_part_prints_its_figures(script, parts, name, capsys):
    assert list(parts) == [*script.DEFAULT_PARTS, *script.OPTIONAL_PARTS]
    parts[name]()
    output = capsys.readouterr().out
    assert [label for label in EXPECTED_LABELS[name] if label not in output] == []


def test_the_gradient_check_passes_on_several_documents_and_detects_another_loss(script, workload, monkeypatch):
    script.check_gradients(*workload)
    monkeypatch.setattr("ctx_to_lora.train.pointer_objective.PRIORITY_WEIGHT", 20.0)
    with pytest.raises(SystemExit, match="ours differs"):
        script.check_gradients(*workload)


def test_the_cpu_benchmark_prints_every_row(script, workload, capsys):
    objective, _ = workload
    benchmark = import_module("benchmark_training")
    packs = [script.build_recipe_pack(objective.base, 165, seed=0)]
    benchmark.compare_speed(script.Comparison(objective, packs, packs), has_compiled_row=False)
    benchmark.measure_scaling(objective, token_counts=(165,))
    output = capsys.readouterr().out
    assert all(label in output for label in ("ours, cached", "x plain", "x D2L", "matmul peak", "peak GB"))


def test_the_flop_counter_counts_the_forward_and_backward_products_of_a_linear_layer(workload):
    base = workload[0].base
    hidden = torch.randn(10, SHAPE["hidden_size"], requires_grad=True)
    with import_module("training_comparison").FlopCounter() as counter:
        base.compute_raw_logits(hidden).sum().backward()
    assert counter.flop_count == 2 * 2 * 10 * SHAPE["hidden_size"] * SHAPE["vocab_size"]


def test_a_failed_part_is_reported_after_the_others_have_run(script):
    calls = []
    with pytest.raises(SystemExit, match=r"failed: first\."):
        script.run_parts({"first": lambda: 1 / 0, "second": lambda: calls.append("second")}, ["first", "second"])
    assert calls == ["second"]
