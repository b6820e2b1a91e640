"""Tiny pointer hypernetworks."""

from dataclasses import replace

import torch

from ctx_to_lora import ContextModel
from ctx_to_lora.data import ChatFormat
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.config import PointerConfig
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.pointer_objective import PointerObjective
from tests.tiny_models import build_fact_packs, load_base

POINTER = PointerConfig(max_chunk_tokens=48, slots=100, steering_rank=4, width=32, blocks=1, dropout=0.0)


def create_objective(model, **options):
    return PointerObjective(model.hypernet, TrainConfig(cache_gb=0, **options), model.chat)


def create_pointer_model(directory, **changes):
    """Calibrated, with random offsets on its weights so that every term of a key matters."""
    torch.manual_seed(0)
    hypernet = checkpoint.build(replace(POINTER, **changes), load_base(directory))
    model = ContextModel(hypernet.eval(), ChatFormat.from_pretrained(directory))
    create_objective(model).start(build_fact_packs(model.chat))
    for weight in hypernet.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return model
