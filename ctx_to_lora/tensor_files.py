"""Safetensors files that carry their own checksum, as a metadata entry that other readers ignore."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ctx_to_lora.errors import CtxToLoraError, require

_CHECKSUM_KEY = "ctx_to_lora_checksum"


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """Write `tensors` and `metadata` with their checksum. A failure, such as a full disk, raises `OSError`."""
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = dict(metadata or {})
    try:
        save_file(on_cpu, path, metadata | {_CHECKSUM_KEY: _compute_checksum(on_cpu, metadata)})
    except SafetensorError as error:
        raise OSError(f"Cannot write {path.name}: {error}") from error


def read_tensors(path: Path, *, check_finite: bool = True) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The memory-mapped tensors and the metadata. A file from release 0.1.0 or another tool has no checksum."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            metadata = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise CtxToLoraError(f"Cannot read {path}: it is missing or damaged ({error}).") from error
    if checksum := metadata.pop(_CHECKSUM_KEY, None):
        require(
            checksum == _compute_checksum(tensors, metadata),
            f"{path} is damaged: its content does not match its checksum. Restore it from a copy.",
        )
    if check_finite:
        require_finite(tensors, path)
    return tensors, metadata


def require_finite(tensors: Mapping[str, Tensor], path: Path) -> None:
    for name, tensor in tensors.items():
        require(tensor.isfinite().all(), f"{path} holds NaN or infinity in {name}. Restore it, or make it again.")


def _compute_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    checksum = xxhash.xxh3_128(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            checksum.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
