from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from ctx_to_lora.engine import model_runner
from ctx_to_lora.engine.linear_group import LinearGroup
from ctx_to_lora.engine.sampling import SamplingParams
from ctx_to_lora.engine.scheduler import generate_groups
from ctx_to_lora.engine.sequence import SequenceGroup, SequenceState
from ctx_to_lora.model.base import MODEL_TYPES, Base
from ctx_to_lora.model.linear import FrozenLinear
from tests.engine.runtimes import create_adapter, create_eager_runtime, create_static_runtime
from tests.tiny_models import load_stock_model, save_model


def create_linear(weight):
    stock = nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    stock.weight.copy_(weight)
    return FrozenLinear(stock, "linear", prepack=True)


needs_fbgemm = pytest.mark.skipif(not create_linear(torch.ones(1, 1)).use_onednn, reason="needs an x86 CPU")


def load_rounded_model(directory):
    """Float32 weights that were published in bfloat16, with non-zero biases."""
    model = load_stock_model(directory).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.copy_((weight + name.endswith("bias") * torch.arange(weight.shape[-1]).cos()).bfloat16())
    return model


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_family_gets_stock_logits_before_and_after_packing(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr(model_runner, "STEPS_BEFORE_PACKING", 4)
    base = Base(load_rounded_model(save_model(tmp_path, model_type)), model_type)
    adapter = create_adapter(base, 0)
    stock = load_rounded_model(tmp_path)
    for name, (a, b) in adapter.weights.items():
        stock.get_submodule(name).weight += b @ a
    for create_runtime in (create_eager_runtime, create_static_runtime):
        runtime = create_runtime(base)
        sequence = SequenceState(np.arange(10, 22), (), SamplingParams(8), None)
        logits = []
        groups = [
            SequenceGroup([sequence], lambda: adapter),
            SequenceGroup([replace(sequence, sampling=SamplingParams(6), output_ids=[])]),
        ]
        generate_groups(base, groups, lambda _, rows, logits=logits: logits.append(rows[:1]), runtime=runtime)
        expected = stock(torch.tensor([[*sequence.prompt_ids, *sequence.output_ids[:-1]]])).logits[0, 11:]
        torch.testing.assert_close(torch.cat(logits), expected, atol=5e-3, rtol=0)
        assert all(bool(group.packed) == base.linears["lm_head"].use_onednn for group in runtime.runner.linear_groups)


@needs_fbgemm
@pytest.mark.parametrize("magnitude", [1e-12, 1.0, 1e9])
def test_packing_keeps_every_bit_of_weights_outside_the_range_of_float16(magnitude):
    torch.manual_seed(0)
    weight = (magnitude * (1 + torch.rand(40, 24)) * 2.0 ** -torch.randint(29, (40, 24))).bfloat16().float()
    group = LinearGroup(create_linear(weight[:30]), create_linear(weight[30:]))
    group.pack_weights()
    inputs = torch.eye(24) * 2.0**20 * (1 + 2.0**-15)  # float16 could hold neither its size nor its precision
    assert group.packed and torch.equal(torch.cat(group.compute_outputs(inputs), 1), inputs @ weight.T)


@needs_fbgemm
@pytest.mark.parametrize("value", [1 + 2.0**-12, 2.0**-45, float("nan")])
def test_a_weight_that_float16_would_change_is_not_packed(value):
    group = LinearGroup(create_linear(torch.tensor([[1.0], [value]])))
    group.pack_weights()
    assert group.packed is None
