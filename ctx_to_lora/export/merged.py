"""Writing a transformers model directory with the adapter merged into its weights."""

import json
import shutil
import struct
from dataclasses import asdict
from pathlib import Path

import torch

from ctx_to_lora import hub
from ctx_to_lora.export.export_model import ExportModel
from ctx_to_lora.export.weights import (
    PRECISIONS,
    Rounding,
    Weight,
    compute_total_error,
    require_error_within_limit,
    show_progress,
    split_blocks,
)
from ctx_to_lora.files import read_json, write_json
from ctx_to_lora.outputs import compute_checksums, list_files

FORMAT_VERSION = 1
DTYPES = {precision: dtype for dtype, precision in PRECISIONS.items()}


def write_merged_model(
    source: ExportModel, output_directory: Path, requested: str | None, max_error: float
) -> tuple[str, list[Rounding]]:
    """Fill the empty `output_directory`. Return the precision that the model loads in, and each tensor's rounding.

    Loaders cast every tensor to the config's dtype, so that dtype must preserve the adapter. If `requested` is None, it
    is the base's dtype if the error is within `max_error`, or else float32, and the stored tensors are not rounded.
    """
    base_precision = "f32" if source.needs_float32 else PRECISIONS.get(source.config.dtype, "f32")
    adapted = [weight for weight in source.weights.values() if weight.is_adapted]
    for precision in [requested] if requested else dict.fromkeys([base_precision, "f32"]):
        dtype = DTYPES[precision]
        roundings = [
            weight.measure_rounding(precision, weight.merge_lora().to(dtype))
            for weight in show_progress(adapted, "Measuring")
        ]
        if compute_total_error(roundings) <= max_error:
            break
    remedy = "Keep the adapter apart from its base." if precision == "f32" else "Leave the precision to export."
    require_error_within_limit(roundings, max_error, remedy)

    _write_safetensors(source.weights, dtype if requested else None, output_directory / hub.MODEL_WEIGHTS)
    _write_companions(source, dtype, output_directory)
    return precision, roundings


def _write_safetensors(weights: dict[str, Weight], dtype: torch.dtype | None, path: Path) -> None:
    """Write one tensor at a time. The safetensors package would need all of them in memory at once."""
    dtypes = {name: dtype or weight.dtype for name, weight in weights.items()}
    names = sorted(weights, key=lambda name: -dtypes[name].itemsize)  # widest first keeps every tensor aligned
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        mapped = weights[name].mapped
        start = end
        end = end + mapped.numel() * dtypes[name].itemsize
        header[name] = {"dtype": PRECISIONS[dtypes[name]].upper(), "shape": mapped.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in show_progress(names, "Writing"):
            for block in split_blocks(weights[name].merge_lora()):
                file.write(block.to(dtypes[name]).view(torch.uint8).numpy().data)


def _write_companions(source: ExportModel, dtype: torch.dtype, directory: Path) -> None:
    """Copy and edit the base's files instead of saving new ones, so any version that reads the base reads these."""
    for name in hub.MODEL_COMPANIONS:
        if (source.directory / name).is_file():
            shutil.copyfile(source.directory / name, directory / name)

    def edit_json(name: str, **changes: object) -> None:
        write_json(directory / name, (read_json(directory / name) if (directory / name).exists() else {}) | changes)

    edit_json("config.json", **dict.fromkeys(["dtype", "torch_dtype"], str(dtype).removeprefix("torch.")))
    edit_json("config.json", tie_word_embeddings=source.config.tie_word_embeddings)
    edit_json("generation_config.json", eos_token_id=source.chat.stop_ids, _from_model_config=False)
    if template := source.chat.template.source:
        edit_json("tokenizer_config.json", chat_template=template)
        (directory / hub.CHAT_TEMPLATE).write_text(template, encoding="utf-8")
    provenance = {"format_version": FORMAT_VERSION, "base": asdict(source.identity)}
    write_json(directory / hub.PROVENANCE, provenance | {"files": compute_checksums(directory, list_files(directory))})
