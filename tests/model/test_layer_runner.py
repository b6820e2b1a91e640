"""Compiled decoder layers, traced on the CPU with the kernels that CUDA uses: FlexAttention and `grouped_mm`."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from ctx_to_lora.engine.running_batch import RunningBatch
from ctx_to_lora.engine.sampling import SamplingParams
from ctx_to_lora.engine.sequence import SequenceState
from ctx_to_lora.model.attention import PortableAttention
from ctx_to_lora.model.base import Base, module_name
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.model.flex_attention import FlexAttention
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Lora, Routing

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def use_cuda_kernels(monkeypatch):
    monkeypatch.setattr("ctx_to_lora.model.lora.GROUPED_MM_DEVICE_TYPES", ("cpu",))
    # Inductor has no FlexAttention backward pass for the CPU. The other torch.compile backends do.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None)
    torch.compiler.reset()


def load_bfloat16_base(directory):
    return Base.load(ModelConfig(str(directory), "cpu", "bfloat16"))


def create_loras(document_count):
    """The same projections in every layer: one with a shared A and an unaligned rank, one shared by all documents."""
    shapes = {
        "down_proj": [(1, 128, 12), (document_count, 12, 64)],
        "gate_proj": [(document_count, 64, 8), (document_count, 8, 128)],
        "q_proj": [(1, 64, 8), (1, 8, 64)],
    }
    torch.manual_seed(document_count)
    return {
        module_name(layer, projection): Lora(*((torch.randn(shape) / 8).requires_grad_() for shape in factor_shapes))
        for layer in range(4)
        for projection, factor_shapes in shapes.items()
    }


def compute_output_and_gradients(base, backend, lengths, recompute=False):
    layout = Layout.from_groups([[np.arange(length)] for length in lengths])
    loras = create_loras(len(lengths))
    hidden = base.decoder.embed_tokens(base.to_tensor(layout.ids)[None]).requires_grad_()
    output = base.run(hidden, backend(layout, base.device), Routing(loras, layout.group_lengths), recompute=recompute)
    factors = [factor for lora in loras.values() for factor in lora]
    gradients = torch.autograd.grad(output, factors, torch.randn_like(output))
    return output.detach().float(), torch.cat([gradient.flatten() for gradient in gradients])


def test_layers_share_a_graph_and_no_later_pack_recompiles(gemma):
    eager_base = load_bfloat16_base(gemma)
    compiled_base = load_bfloat16_base(gemma)
    counter = CompileCounterWithBackend("aot_eager")
    compiled_base.compile_layers(backend=counter, fullgraph=True)
    graph_counts = []
    # The first pack has as many tokens as the hidden size. The second fills two blocks of the attention mask exactly.
    for lengths, recompute in [([40, 24], False), ([100, 1, 155], False), ([3, 5, 2, 4], True), ([200, 99], False)]:
        actual = compute_output_and_gradients(compiled_base, FlexAttention, lengths, recompute)
        expected = compute_output_and_gradients(eager_base, PortableAttention, lengths)
        errors = [float((x - y).norm() / y.norm()) for x, y in zip(actual, expected, strict=True)]
        assert max(errors) < 0.1  # the two backends round differently in bfloat16
        graph_counts.append(counter.frame_count)
    # The `kernels` package, which transformers calls, sets a global in the first traced call. That costs one graph.
    assert graph_counts in ([1] * 4, [2] * 4)


def test_decode_steps_do_not_recompile_as_the_cache_grows_or_the_batch_changes(gemma, monkeypatch):
    monkeypatch.setattr(Base, "has_compiled_layers", True)  # the engine's own layers round differently in bfloat16
    counter = CompileCounterWithBackend("aot_eager")

    def decode_steps(prompt_lengths, compile_layers):
        """The logits of each step. Each document has two sequences with a common prefix."""
        batch = RunningBatch(load_bfloat16_base(gemma))
        groups = [
            [
                SequenceState(np.r_[10 * index : 10 * index + length, last_id], (), SamplingParams(), None)
                for last_id in (7, 8)
            ]
            for index, length in enumerate(prompt_lengths)
        ]
        batch.add_sequences(groups, create_loras(len(groups)))
        logits = [batch.compute_logits()]  # the prefill, whose portable attention would break the graph
        if compile_layers:
            batch.base.compile_layers(backend=counter, fullgraph=True)
        for step in range(40):  # more steps than the cache first has slots for
            for sequence in batch.sequences:
                sequence.output_ids.append(step)
            logits.append(batch.compute_logits())
        return torch.stack(logits)

    graph_counts = []
    for prompt_lengths in [(70, 75), (90, 60, 100)]:
        torch.testing.assert_close(decode_steps(prompt_lengths, True), decode_steps(prompt_lengths, False))
        graph_counts.append(counter.frame_count)
    assert graph_counts in ([1, 1], [2, 2])


@torch.no_grad()
def test_other_backends_run_between_graphs_and_inputs_are_still_captured(llama):
    base = load_bfloat16_base(llama)
    layout = Layout.from_groups([[np.arange(9)], [np.arange(30)]])

    def run_with_capture():
        captured_inputs = {module_name(2, "down_proj"): []}
        return base.run(
            *base.prepare_inputs(layout),
            Routing(create_loras(2), layout.group_lengths),
            captured_inputs=captured_inputs,
        ), captured_inputs

    expected = run_with_capture()
    counter = CompileCounterWithBackend("eager")
    base.compile_layers(backend=counter)
    torch.testing.assert_close(run_with_capture(), expected)
    assert counter.frame_count > 1


def test_the_model_config_turns_compilation_on(llama, monkeypatch):
    compiled_layers = []

    def record_call(layer, hidden, *_):
        compiled_layers.append(layer)
        return hidden

    monkeypatch.setattr(torch, "compile", lambda function, **options: record_call)
    base = Base.load(ModelConfig(str(llama), "cpu", compile_layers=True))
    base.run(*base.prepare_inputs(Layout.from_groups([[np.arange(3)]])))
    assert compiled_layers == list(base.decoder.layers)
