"""Saved adapters whose modules have different ranks, in float32 and float16, and stacks of adapters."""

import json
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from ctx_to_lora import Adapter, ContextModel, CtxToLoraError
from ctx_to_lora.model.adapter import stack_adapters
from ctx_to_lora.model.base import BaseIdentity, module_name
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Lora, Routing, concatenate_loras
from tests.export.cases import IDS, build_random_adapter, compute_reference_logits
from tests.tiny_models import load_stock_model, save_llama


def read_stored_factors(directory):
    tensors = load_file(directory / "adapter_model.safetensors")
    names = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in tensors}
    return {name: tuple(tensors[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB") for name in names}


@pytest.mark.parametrize("stride", [1, 2], ids=["every module", "every other module"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 1e-2)])
def test_mixed_ranks_are_stored_unpadded_and_give_the_same_logits_in_peft(tmp_path, stride, dtype, tolerance):
    # With 12 layers, a pattern for layer 1 could also match layer 11.
    base_directory = save_llama(tmp_path / "base", num_hidden_layers=12, initializer_range=0.1)
    adapter = build_random_adapter(base_directory, ranks=(1, 512, 16))
    adapter = replace(adapter, weights=dict(list(adapter.weights.items())[::stride]))
    adapter.save_pretrained(tmp_path / "adapter", dtype=dtype)

    rounded = {name: tuple(x.to(getattr(torch, dtype)) for x in factors) for name, factors in adapter.weights.items()}
    torch.testing.assert_close(read_stored_factors(tmp_path / "adapter"), rounded, atol=0, rtol=0)
    reloaded = Adapter.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(reloaded.weights, rounded, atol=0, rtol=0, check_dtype=False)
    expected_logits = compute_reference_logits(base_directory, adapter)
    peft_logits = peft.PeftModel.from_pretrained(load_stock_model(base_directory), tmp_path / "adapter")(IDS).logits[0]
    torch.testing.assert_close(peft_logits, expected_logits, atol=tolerance, rtol=0)
    assert (expected_logits - compute_reference_logits(base_directory)).abs().max() > 1


def test_the_config_has_the_largest_rank_and_a_global_scale_of_one_as_vllm_needs(llama, tmp_path):
    build_random_adapter(llama, ranks=(1, 512, 16)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["r"] == config["lora_alpha"] == 512
    assert config["rank_pattern"] == config["alpha_pattern"]


def create_adapter(rank, size, scales=((1, 1),)):
    """One module for each pair of scales of A and B."""
    torch.manual_seed(0)
    weights = {
        module_name(layer, "up_proj"): (a_scale * torch.randn(rank, size), b_scale * torch.randn(size, rank))
        for layer, (a_scale, b_scale) in enumerate(scales)
    }
    return Adapter(weights, BaseIdentity("base"))


@pytest.mark.parametrize(
    ("size", "dtype", "expected_dtype"),
    [(4000, "auto", torch.float32), (4001, "auto", torch.float16), (4001, "float32", torch.float32)],
)
def test_float16_is_the_default_above_16_mb(tmp_path, size, dtype, expected_dtype):
    create_adapter(rank=500, size=size).save_pretrained(tmp_path, dtype=dtype)
    [(a, b)] = read_stored_factors(tmp_path).values()
    assert a.dtype == b.dtype == expected_dtype


def test_a_module_that_float16_would_change_stays_in_float32(tmp_path):
    adapter = create_adapter(rank=2, size=64, scales=[(1, 1), (1, 0), (1e5, 1), (1, 1e-6), (1, 1)])
    a, b = adapter.weights[module_name(4, "up_proj")]  # its two rank-one terms nearly cancel
    a[1] = 1.01 * a[0]
    b[:, 1] = -b[:, 0]
    adapter.save_pretrained(tmp_path, dtype="float16")
    stored = read_stored_factors(tmp_path)
    assert [stored[name][0].dtype for name in adapter.weights] == [torch.float16] * 2 + [torch.float32] * 3


@torch.no_grad()
def test_float16_keeps_the_predictions_of_a_trained_checkpoint(tmp_path):
    model = ContextModel.from_pretrained("smollm2-135m-squad", device="cpu")
    adapter = model.internalize("The harbor library opened in 1924. Its maps are kept on the top floor.")
    adapter.save_pretrained(tmp_path, dtype="float16")
    assert {a.dtype for a, _ in read_stored_factors(tmp_path).values()} == {torch.float16}
    [prompt_ids] = model.chat.encode_prompts(["Where are the maps kept?"])
    layout = Layout.from_groups([[np.array(prompt_ids)]] * 3)
    loras = stack_adapters([adapter, Adapter.from_pretrained(tmp_path), None], model.base)
    hidden = model.base.run(*model.base.prepare_inputs(layout), Routing(loras, layout.group_lengths))
    exact, rounded, without_adapter = model.base.compute_logits(hidden)[0].log_softmax(-1).chunk(3)
    divergences = [(exact.exp() * (exact - other)).sum(-1).max() for other in (rounded, without_adapter)]
    assert divergences[0] < 1e-4 and divergences[1] > 1


def test_an_unknown_dtype_is_refused(tmp_path):
    with pytest.raises(CtxToLoraError, match="bfloat16"):
        create_adapter(rank=1, size=4).save_pretrained(tmp_path, dtype="bfloat16")


def test_concatenation_keeps_each_update_and_each_shared_factor():
    torch.manual_seed(0)
    shared_a = torch.randn(1, 6, 3)
    stacks = [
        {"shared": Lora(shared_a, torch.randn(2, 3, 5)), "partial": Lora(torch.randn(2, 6, 1), torch.randn(1, 1, 5))},
        {"shared": Lora(shared_a.clone(), torch.randn(1, 3, 5))},
        {"shared": Lora(shared_a, torch.randn(1, 3, 5)), "partial": Lora(torch.randn(1, 6, 4), torch.randn(3, 4, 5))},
    ]
    document_counts = [2, 1, 3]
    joined = concatenate_loras(stacks, document_counts)
    assert {name: (len(lora.a), lora.rank) for name, lora in joined.items()} == {"shared": (1, 3), "partial": (6, 4)}
    for name, (a, b) in joined.items():
        for loras, updates in zip(stacks, (a @ b).split(document_counts), strict=True):
            expected = loras[name].a @ loras[name].b if name in loras else torch.zeros(1, 6, 5)
            torch.testing.assert_close(updates, expected.expand_as(updates))
