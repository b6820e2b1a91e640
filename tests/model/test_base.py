import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GPT2Config

from ctx_to_lora import CtxToLoraError
from ctx_to_lora.model.base import Base, resolve_device
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.linear import FrozenLinear, Scope
from ctx_to_lora.model.lora import Lora, Routing
from tests.tiny_models import load_base, load_stock_model, save_llama

GROUPS = [[np.arange(10, 40), np.r_[10:25, 90:99], np.arange(10, 16)], [np.array([7])], [np.arange(200, 230)]]


def compute_packed_logits(base, groups, routing=None):
    layout = Layout.from_groups(groups)
    logits = base.compute_logits(base.run(*base.prepare_inputs(layout), routing))[0]
    return [logits[rows] for rows in layout.sequence_indices]


@pytest.mark.parametrize("setting", ["attn_logit_softcapping", "final_logit_softcapping", "sliding_window"])
def test_the_small_gemma_would_show_a_dropped_setting(gemma, setting):
    ids = torch.tensor(GROUPS[0][0])[None]
    without = load_stock_model(gemma, **{setting: 10_000 if setting == "sliding_window" else None})
    assert (load_stock_model(gemma)(ids).logits - without(ids).logits).abs().max() > 0.1


def test_editing_one_sequence_changes_no_other(base_directory):
    base = load_base(base_directory)
    before = compute_packed_logits(base, GROUPS)
    after = compute_packed_logits(base, [GROUPS[0], [np.array([8])], GROUPS[2]])
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, True, True, False, True]


def test_each_group_gets_its_own_adapter_and_the_base_is_unchanged(base_directory):
    base = load_base(base_directory)
    before = compute_packed_logits(base, GROUPS)
    name = "model.layers.1.mlp.down_proj"
    torch.manual_seed(0)
    lora = Lora(torch.randn(3, 128, 4) / 4, torch.randn(3, 4, 64) / 4)
    adapted = iter(compute_packed_logits(base, GROUPS, Routing({name: lora}, Layout.from_groups(GROUPS).group_lengths)))
    for group, a, b in zip(GROUPS, *lora, strict=True):
        merged = load_stock_model(base_directory)
        merged.get_submodule(name).weight.data += (a @ b).T
        for ids in group:
            torch.testing.assert_close(next(adapted), merged(torch.tensor(ids)[None]).logits[0], atol=2e-4, rtol=1e-4)
    assert all(map(torch.equal, compute_packed_logits(base, GROUPS), before))


def test_the_model_still_works_in_the_stock_way(base_directory):
    batch = {"input_ids": torch.arange(20, 60).view(2, 20), "attention_mask": (torch.arange(40) > 4).view(2, 20)}
    actual, stock = (
        model(**batch).logits[:, 5:] for model in (load_base(base_directory).model, load_stock_model(base_directory))
    )
    torch.testing.assert_close(actual, stock, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("prepack", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 37])
def test_the_fast_linear_layer_equals_the_stock_one(prepack, dtype, rows):
    torch.manual_seed(0)
    stock = torch.nn.Linear(48, 80, dtype=dtype).requires_grad_(False)
    x = torch.randn(1, rows, 48, dtype=dtype, requires_grad=True)
    output_gradient = torch.randn(1, 80, rows, dtype=dtype).mT
    with Scope().activate():
        layer = FrozenLinear(stock, "layer", prepack)
        fast = layer(x)
        without_gradient = layer(x.detach())
        plain = stock(x)
    tolerance = {"atol": 0.02 if dtype == torch.bfloat16 else 1e-5, "rtol": 0}
    torch.testing.assert_close([fast, without_gradient], [plain, plain], **tolerance)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, output_gradient)[0] for y in (fast, plain)), **tolerance)


@pytest.mark.parametrize(("rank", "group_lengths"), [(16, [5, 0, 130, 1]), (3, [64, 7, 9, 0])])
def test_grouped_products_equal_a_loop(rank, group_lengths, monkeypatch):
    monkeypatch.setattr("ctx_to_lora.model.lora.GROUPED_MM_DEVICE_TYPES", ("cpu", "cuda"))
    torch.manual_seed(0)
    shapes = [(1, sum(group_lengths), 128), (4, 128, rank), (4, rank, 64), (1, sum(group_lengths), 64)]
    *inputs, output_gradient = (torch.randn(shape).bfloat16() for shape in shapes)

    def compute_results(device, dtype):
        x, a, b = (tensor.to(device, dtype).requires_grad_() for tensor in inputs)
        y = Routing({"layer": Lora(a, b)}, group_lengths).route("layer", dtype).compute_update(x)
        return [tensor.float().cpu() for tensor in (y, *torch.autograd.grad(y, (x, a, b), output_gradient.to(y)))]

    for actual, expected in zip(
        compute_results(resolve_device("auto"), torch.bfloat16), compute_results("cpu", torch.float32), strict=True
    ):
        assert (actual - expected).norm() < 0.01 * expected.norm()


def test_a_base_is_identified_by_its_weights_fingerprint(llama, tmp_path):
    identity = load_base(llama).identity
    copy = Base.load(ModelConfig(str(shutil.copytree(llama, tmp_path / "copy")), "cpu", "bfloat16"))
    identity.require_same(copy.identity, "It")
    with pytest.raises(CtxToLoraError, match=f"made for the base {llama}, but the loaded base is .*other"):
        identity.require_same(load_base(save_llama(tmp_path / "other", seed=1)).identity, "It")


def test_a_model_of_another_kind_is_refused(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(CtxToLoraError, match="is a gpt2 model"):
        load_base(tmp_path)


def test_pickled_weights_are_never_read(llama, tmp_path):
    directory = shutil.copytree(llama, tmp_path / "pickled")
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(CtxToLoraError, match="Cannot load the model"):
        load_base(directory)


def test_missing_weights_are_not_randomly_initialized(llama, tmp_path):
    directory = shutil.copytree(llama, tmp_path / "partial")
    weights = load_file(llama / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    with pytest.raises(CtxToLoraError, match="lacks weights"):
        load_base(directory)
