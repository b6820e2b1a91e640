"""Merging through PEFT, for a LoRA that changes more than A and B can express: DoRA, `lm_head`, `modules_to_save`."""

import copy
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ctx_to_lora import hub
from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.export.export_model import ExportModel
from ctx_to_lora.export.weights import Weight
from ctx_to_lora.files import read_json

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def merge_with_peft(source: ExportModel, adapter_directory: Path) -> ExportModel:
    """`source`, with each tensor that the adapter changes replaced. This loads the whole base in float32."""
    merged = _compute_merged_tensors(source, adapter_directory)
    config = copy.deepcopy(source.config)
    originals = {name: weight.mapped for name, weight in source.weights.items()}
    if HEAD not in originals and not torch.equal(merged[HEAD], merged[EMBEDDINGS]):
        config.tie_word_embeddings = False
        originals[HEAD] = originals[EMBEDDINGS]
    weights = {}
    for name, original in originals.items():
        require(merged[name].isfinite().all(), f"Merging {adapter_directory} gives NaN or infinity in {name}.")
        weights[name] = Weight(
            original, replacement=None if torch.equal(merged[name], original.float()) else merged[name]
        )
    return replace(source, config=config, weights=weights)


def _compute_merged_tensors(source: ExportModel, adapter_directory: Path) -> dict[str, Tensor]:
    from peft import PeftModel

    model = AutoModelForCausalLM.from_pretrained(source.directory, dtype=torch.float32, use_safetensors=True)
    names = model.state_dict().keys()
    if not read_json(adapter_directory / hub.ADAPTER.marker).get("ensure_weight_tying"):
        # Merging into a tied head would change the embeddings too, which the unmerged adapter does not.
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    try:
        merged = PeftModel.from_pretrained(model, adapter_directory, torch_device="cpu").merge_and_unload().state_dict()
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        cause = " ".join(str(error).split())[:300]
        raise CtxToLoraError(f"PEFT cannot merge {adapter_directory} into {source.identity.name}: {cause}") from error
    require(merged.keys() == names, f"{adapter_directory} adds tensors that {source.identity.name} does not have.")
    return merged
