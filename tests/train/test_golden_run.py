"""A seeded training run against the losses and the state that version 0.1.0 stored. Never write those again.

The run has the features of 0.1.0's `squad_cpu` recipe. Every setting is spelled out, so that a new default does not
change it. The random weights and the data come from NumPy's `RandomState`, whose stream is the same in every version.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma2Config, LlamaConfig

from ctx_to_lora.data import IGNORE, Pack
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.config import MemoryConfig
from ctx_to_lora.model.base import Base
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.loop import fit
from ctx_to_lora.train.objective import HypernetObjective

RUN_DIRECTORY = Path(__file__).parent.parent / "format_1" / "run"
STORED_STEP_COUNT = 3
HEADER_IDS = np.array([1, 2, 3])
SHAPE = {
    "vocab_size": 96,
    "hidden_size": 24,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
BASE_CONFIGS = {
    "llama": lambda: LlamaConfig(**SHAPE),
    "gemma2": lambda: Gemma2Config(**SHAPE, query_pre_attn_scalar=8, attn_logit_softcapping=5.0, sliding_window=8),
}
HYPERNET_SETTINGS = {
    "rank": 16,
    "layers": [2],
    "max_chunk_tokens": 1024,
    "search_layers": [1, 3],
    "feature_layers": [0, 2],
    "separate": True,
    "basis_size": 24,
    "mixer_width": 16,
    "dropout": 0.0,  # torch draws other dropout masks where it has no MKL
    "gain": 0.06,
}
TRAIN_SETTINGS = {
    "epochs": 3,
    "max_steps": None,
    "packs_per_step": 2,
    "optimizer": "muon",
    "lr": 5e-3,
    "warmup_steps": 2,
    "schedule": "linear",
    "betas": (0.9, 0.98),
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "average": "token",
    "join_share": 0.25,
    "recompute": False,
    "cache_gb": 0.0,
    "save_minutes": 0.0,
}


def randomize_parameters(module, std):
    """Draw the parameters that torch initialized at random again. Those with a fixed initial value keep it."""
    for index, (name, weight) in enumerate(sorted(module.named_parameters())):
        if weight.std() > 0 and "projection" not in name and "by_distance" not in name:
            weight.data = torch.tensor(np.random.RandomState(index).normal(0, std, weight.shape), dtype=torch.float32)
    return module


def create_pack(seed):
    """Four documents, the first of two chunks. Each of their three QAs asks for the tokens after a quotation."""
    rng = np.random.RandomState(seed)
    chunks = [np.r_[HEADER_IDS, rng.randint(8, 96, rng.randint(12, 60))] for _ in range(5)]
    sequences = []
    for chunk in chunks[1:]:
        for start in rng.randint(len(HEADER_IDS), len(chunk) - 6, 3):
            sequences.append(np.r_[HEADER_IDS, chunk[start : start + 6]])
    positions = np.concatenate([np.arange(len(sequence)) for sequence in sequences])
    context_positions = np.concatenate([np.arange(len(chunk)) for chunk in chunks])
    return Pack(
        input_ids=np.concatenate(sequences),
        labels=np.where(positions >= 6, np.concatenate(sequences), IGNORE),
        position_ids=positions,
        cu_seqlens=np.cumsum([0, *map(len, sequences)], dtype=np.int32),
        qa_document=np.arange(4).repeat(3),
        context_ids=np.concatenate(chunks),
        context_mask=context_positions >= len(HEADER_IDS),
        context_position_ids=context_positions,
        context_cu_seqlens=np.cumsum([0, *map(len, chunks)], dtype=np.int32),
        chunk_document=np.array([0, 0, 1, 2, 3]),
    )


def run_training(model_type, state_path=None, on_save=lambda: None):
    """The loss and the gradient norm of each step that is run."""
    model = AutoModelForCausalLM.from_config(BASE_CONFIGS[model_type](), attn_implementation="eager")
    base = Base(randomize_parameters(model, std=0.25), model_type)
    hypernet = randomize_parameters(checkpoint.build(MemoryConfig(**HYPERNET_SETTINGS), base), std=0.1)
    packs = [create_pack(seed) for seed in range(6)]
    history = []
    fit(
        HypernetObjective(hypernet, TrainConfig(**TRAIN_SETTINGS)),
        lambda epoch, packs_per_step: packs,
        seed=0,
        state_path=state_path,
        inputs="golden",
        on_step=lambda metrics: history.append([metrics["loss"], metrics["grad_norm"]]),
        on_save=on_save,
    )
    return np.array(history)


def assert_matches_stored_history(history, model_type, first_step=0):
    expected = np.array(json.loads((RUN_DIRECTORY / "history.json").read_text())[model_type][first_step:])
    np.testing.assert_allclose(history[:, 0], expected[:, 0], rtol=1e-4, err_msg="loss")
    np.testing.assert_allclose(history[:, 1], expected[:, 1], rtol=3e-3, err_msg="grad_norm")


@pytest.mark.parametrize("model_type", BASE_CONFIGS)
def test_a_seeded_run_gives_the_stored_losses(model_type):
    assert_matches_stored_history(run_training(model_type), model_type)


def test_a_stored_state_resumes_to_the_stored_losses(tmp_path):
    state_path = Path(shutil.copy(RUN_DIRECTORY / "state.safetensors", tmp_path))
    assert_matches_stored_history(run_training("llama", state_path), "llama", STORED_STEP_COUNT)
