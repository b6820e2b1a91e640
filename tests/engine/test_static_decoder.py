import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from ctx_to_lora.engine import static_decoder
from ctx_to_lora.engine.sampling import SamplingParams
from ctx_to_lora.engine.scheduler import generate_groups
from ctx_to_lora.engine.sequence import SequenceGroup, SequenceState
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.config import ModelConfig
from tests.engine.runtimes import capture_on_cpu, create_adapter, create_eager_runtime, create_static_runtime


def compute_logits(runtime, adapters, seed=0, step_count=12):
    """The logits of all steps. The sequences have different lengths, and end at different steps."""
    rng = np.random.default_rng(seed)
    groups = [
        SequenceGroup(
            [SequenceState(rng.integers(10, 1000, 5 + index), (), SamplingParams(step_count - index), rng)],
            lambda adapter=adapter: adapter,
        )
        for index, adapter in enumerate(adapters)
    ]
    logits = []
    generate_groups(runtime.runner.base, groups, lambda _, rows: logits.append(rows), runtime=runtime)
    return torch.cat(logits)


def assert_eager_logits(runtime, adapters, **options):
    expected = compute_logits(create_eager_runtime(runtime.runner.base), adapters, **options)
    torch.testing.assert_close(compute_logits(runtime, adapters, **options), expected, atol=5e-3, rtol=0)


def record_captures(captured_steps):
    return lambda step: captured_steps.append(step) or capture_on_cpu(step)


def test_a_decoder_is_reused_for_other_prompts_and_adapters_of_its_shape(base, adapters):
    captured_steps = []
    runtime = create_static_runtime(base, record_captures(captured_steps))
    for seed, strength in enumerate([1, -1, 0.5]):
        assert_eager_logits(runtime, [adapters[1].scaled(strength)], seed=seed)
    assert len(captured_steps) == 1 and runtime.decoder_pool.is_enabled


def test_a_full_decoder_is_replaced_by_one_of_twice_the_capacity(base, adapters, monkeypatch):
    monkeypatch.setattr(static_decoder, "MIN_CAPACITY", 4)
    captured_steps = []
    assert_eager_logits(create_static_runtime(base, record_captures(captured_steps)), adapters[:3], step_count=20)
    assert [step.__self__.shape[:2] for step in captured_steps] == [(4, 8), (4, 16), (4, 32)]


def test_a_batch_over_the_byte_limit_is_decoded_eagerly(base, adapters):
    captured_steps = []
    assert_eager_logits(create_static_runtime(base, record_captures(captured_steps), max_bytes=2**16), adapters)
    assert not captured_steps


def raise_capture_error(step):
    raise RuntimeError("operation not permitted when stream is capturing")


def capture_constant_output(step):
    output = step()
    return lambda: output


@pytest.mark.parametrize(
    ("capture_step", "message"),
    [(raise_capture_error, "stream is capturing"), (capture_constant_output, "differs from the eager step")],
)
def test_a_failed_or_wrong_capture_is_logged_once_and_changes_no_logits(base, adapters, capture_step, message, caplog):
    assert_eager_logits(create_static_runtime(base, capture_step), adapters)
    assert caplog.text.count(message) == 1


def test_the_step_is_one_graph_for_all_steps_and_batches(gemma):
    torch.compiler.reset()
    base = Base.load(ModelConfig(str(gemma), "cpu", "float32"))
    counter = CompileCounterWithBackend("eager")
    runtime = create_static_runtime(base, lambda step: torch.compile(step, backend=counter, fullgraph=True))
    for seed in range(2):
        assert_eager_logits(runtime, [create_adapter(base, seed + index) for index in range(3)], seed=seed)
    assert counter.frame_count == 1 and runtime.decoder_pool.is_enabled


def test_compiled_layers_run_inside_the_step(llama):
    torch.compiler.reset()
    base = Base.load(ModelConfig(str(llama), "cpu", "float32"))
    adapters = [create_adapter(base, seed) for seed in range(2)]
    expected = compute_logits(create_eager_runtime(base), adapters)
    counter = CompileCounterWithBackend("eager")

    def compile_and_capture(step):  # after the prefill, whose portable attention would break the graph
        base.compile_layers(backend=counter, fullgraph=True)
        return capture_on_cpu(step)

    runtime = create_static_runtime(base, compile_and_capture)
    torch.testing.assert_close(compute_logits(runtime, adapters), expected, atol=5e-3, rtol=0)
    assert counter.frame_count and runtime.decoder_pool.is_enabled
