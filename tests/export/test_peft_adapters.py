"""Other tools' adapters that are more than a plain LoRA in safetensors."""

import json
import shlex
import subprocess
import sys

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from ctx_to_lora import Adapter, CtxToLoraError
from ctx_to_lora.export import export
from tests.tiny_models import load_stock_model

IDS = torch.arange(10, 30)[None]
TEMPLATE = "{{ messages[-1].content }}<|im_end|>"


def save_trained_adapter(base, directory, safe_serialization=True, **options):
    torch.manual_seed(0)
    model = get_peft_model(
        load_stock_model(base), LoraConfig(**{"r": 4, "target_modules": ["q_proj"], **options})
    ).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(directory, safe_serialization=safe_serialization)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied embeddings
@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_the_merged_model_has_the_unmerged_adapters_logits(base_directory, options, tmp_path):
    """The Gemma base has a tied head, and the Llama base does not."""
    expected = save_trained_adapter(base_directory, tmp_path / "adapter", **options)(IDS).logits
    export(tmp_path / "adapter", tmp_path / "merged", to="merged")
    torch.testing.assert_close(load_stock_model(tmp_path / "merged")(IDS).logits, expected, atol=2e-3, rtol=0)


def test_dora_becomes_a_gguf_model_but_no_gguf_adapter(llama, tmp_path):
    model = save_trained_adapter(llama, tmp_path / "adapter", use_dora=True, target_modules=["down_proj"])
    export(tmp_path / "adapter", tmp_path / "model.gguf", to="gguf", quant="f32")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    expected = model.merge_and_unload().model.layers[1].mlp.down_proj.weight
    torch.testing.assert_close(torch.tensor(tensors["blk.1.ffn_down.weight"]), expected)
    with pytest.raises(CtxToLoraError, match="only be exported with --to merged"):
        export(tmp_path / "adapter", tmp_path / "adapter.gguf", to="gguf-adapter")


@pytest.mark.parametrize(
    "stored", [TEMPLATE, [{"name": "rag", "template": "x"}, {"name": "default", "template": TEMPLATE}]]
)
def test_a_template_in_the_tokenizer_config_is_exported(llama, stored, tmp_path):
    save_trained_adapter(llama, tmp_path / "adapter")
    (tmp_path / "adapter/tokenizer_config.json").write_text(json.dumps({"chat_template": stored}))
    export(tmp_path / "adapter", tmp_path / "merged", to="merged")
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == TEMPLATE


def test_the_error_for_a_pickle_gives_a_command_that_converts_it(llama, tmp_path):
    save_trained_adapter(llama, tmp_path, safe_serialization=False)
    with pytest.raises(CtxToLoraError, match="pickle") as error:
        Adapter.from_pretrained(tmp_path)
    subprocess.run(
        [sys.executable, *shlex.split(str(error.value).partition("with: python ")[2])], cwd=tmp_path, check=True
    )
    assert Adapter.from_pretrained(tmp_path).rank == 4
