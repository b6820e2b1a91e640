"""On Gemma, the MLP's output norm bounds what a slot adds to its token's logit."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from ctx_to_lora import ContextModel, CtxToLoraError
from ctx_to_lora.data import ChatFormat
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.pointer import token_basis
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.factory import create_objective
from tests.hypernet.pointer.models import POINTER, create_pointer_model
from tests.tiny_models import build_fact_packs, load_base, save_model


def save_anisotropic_gemma(directory, norm_offset):
    """Its embeddings' variance differs by direction, as a trained model's does."""
    save_model(directory, "gemma2", hidden_size=128, initializer_range=0.15)
    weights = load_file(directory / "model.safetensors")
    weights["model.embed_tokens.weight"] *= torch.logspace(-1.3, 0.3, 128)
    weights["model.layers.3.post_feedforward_layernorm.weight"] += norm_offset
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory


def test_regularized_values_determine_the_token_where_whitened_ones_do_not(tmp_path, monkeypatch, caplog):
    directory = save_anisotropic_gemma(tmp_path, 3)
    assert create_pointer_model(directory, rank=64).hypernet.copy_rate > 0.95
    assert "normalizes" not in caplog.text
    monkeypatch.setattr(token_basis, "RIDGES", token_basis.RIDGES[:1])
    assert create_pointer_model(directory, rank=64).hypernet.copy_rate < 0.2
    assert "a higher hypernet.rank" in caplog.text


def test_a_base_whose_output_norm_is_too_small_is_refused(tmp_path):
    directory = save_anisotropic_gemma(tmp_path, -2.5)
    model = ContextModel(checkpoint.build(POINTER, load_base(directory)), ChatFormat.from_pretrained(directory))
    with pytest.raises(CtxToLoraError, match=r"in only \d+% of trials. Use hypernet=memory"):
        create_objective(model, TrainConfig(cache_gb=0)).start(build_fact_packs(model.chat))
