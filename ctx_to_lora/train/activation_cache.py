"""A disk cache of frozen activations, so that later epochs and other runs of a sweep need not recompute them."""

import contextlib
import hashlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.files import write_atomically
from ctx_to_lora.tensor_files import read_tensors, write_tensors

Sequences = Sequence[np.ndarray]

FORMAT_VERSION = 1
RESERVED_DISK_BYTES = 2**32  # disk space left free for checkpoints
_HEADER_BYTES = 256
_DIGEST_PATTERN = "[0-9a-f]" * 32  # only directories whose names match are evicted
_SIZE_FILE = "size_bytes"  # the total size of a directory's entries, so that a write need not list them


class ActivationCache:
    """Stores one file per item, in a subdirectory of `root` for each `setting` (the base, its dtype, the layers).

    Each epoch reads every item equally often, so evicting one item for another gains nothing. Once `root` holds
    `max_bytes`, other settings' directories are evicted, least recently used first; after that, nothing is added.
    """

    def __init__(self, root: Path, setting: str, max_bytes: float) -> None:
        self.directory = root / _hash_parts(f"{FORMAT_VERSION} {setting}".encode())
        self.max_bytes = max_bytes
        self.directory.mkdir(parents=True, exist_ok=True)
        self.directory.touch()

    def get_activations(
        self, kind: str, items: Sequence[Sequences], compute: Callable[[list[int]], list[Tensor]]
    ) -> Tensor:
        """Return the concatenated activations of `items`. `compute` receives the indices of those not in the cache."""
        paths = [
            self.directory / f"{kind}-{_hash_parts(*(ids.astype(np.int64).tobytes() for ids in item))}"
            for item in items
        ]
        found = {
            index: activations for index, path in enumerate(paths) if (activations := _read_entry(path)) is not None
        }
        if missing := [index for index in range(len(items)) if index not in found]:
            found.update(zip(missing, compute(missing), strict=True))
            with contextlib.suppress(OSError):  # another run may have evicted this directory
                self._write({paths[index]: found[index] for index in missing})
        return torch.cat([found[index] for index in range(len(items))])

    def _write(self, entries: dict[Path, Tensor]) -> None:
        size = sum(activations.nbytes + _HEADER_BYTES for activations in entries.values())
        self.directory.mkdir(exist_ok=True)
        if self._reserve_bytes(size) and shutil.disk_usage(self.directory).free > size + RESERVED_DISK_BYTES:
            with (
                FileLock(self.directory / ".lock"),
                write_atomically(self.directory / _SIZE_FILE, durable=False) as temporary_path,
            ):
                temporary_path.write_text(str(_read_size_bytes(self.directory) + size))
            for path, activations in entries.items():
                with write_atomically(path, durable=False) as temporary_path:
                    write_tensors(temporary_path, {"rows": activations})

    def _reserve_bytes(self, size: int) -> bool:
        directories = sorted(
            self.directory.parent.glob(_DIGEST_PATTERN), key=lambda directory: directory.stat().st_mtime
        )
        excess = sum(map(_read_size_bytes, directories)) + size - self.max_bytes
        for directory in directories:
            if excess > 0 and directory != self.directory:
                excess -= _read_size_bytes(directory)
                shutil.rmtree(directory, ignore_errors=True)
        return excess <= 0


def _read_size_bytes(directory: Path) -> int:
    try:
        return int((directory / _SIZE_FILE).read_text())
    except (OSError, ValueError):
        return sum(path.stat().st_size for path in directory.glob("[!.]*"))


def _read_entry(path: Path) -> Tensor | None:
    try:
        return read_tensors(path, check_finite=False)[0]["rows"]
    except CtxToLoraError:
        return None


def _hash_parts(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(len(part).to_bytes(8) + part for part in parts)).hexdigest()[:32]
