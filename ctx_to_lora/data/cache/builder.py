"""Building a cache entry shard by shard, in one process or several.

A shard is written atomically, under a file lock. Workers skip locked shards, so ranks, array jobs and sweep jobs divide
the work without communicating. A lock is released when its process exits.
"""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from ctx_to_lora.assets import create_private_cache
from ctx_to_lora.data.readers.batches import RowBatch
from ctx_to_lora.data.readers.sources import Rows
from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.files import compute_checksum, read_json, write_json

_THREADS = 2  # one can run Python while the other waits for the tokenizer or the disk


def ensure_shards(key: str, rows: Rows, write: Callable[[RowBatch, Path], None]) -> list[Path]:
    """Return one shard path per batch of `rows`. `write` is called for each shard that does not exist yet."""
    try:
        directory = create_private_cache("tokens") / key
        manifest = directory / "manifest.json"
        paths = _read_manifest(manifest) if manifest.exists() else None
        while paths is None or not all(path.exists() for path in paths):
            paths = _write_free_shards(directory, rows, write)
            for path in paths:
                with _create_lock(path):  # waits for other writers; if one of them died, the loop retries
                    pass
            checksums = {path.name: compute_checksum(path) for path in paths if path.exists()}
            write_json(manifest, {"source": rows.name, "shards": [path.name for path in paths], "checksums": checksums})
    except OSError as error:
        raise CtxToLoraError(
            f"Cannot write the cache: {error}. Set CTX_TO_LORA_CACHE to a writable directory with free space."
        ) from error
    return paths


def _read_manifest(manifest: Path) -> list[Path]:
    """The paths of all shards. One that does not match its checksum is deleted, so that it is written again."""
    content = read_json(manifest)
    for name, checksum in content.get("checksums", {}).items():
        with suppress(FileNotFoundError):
            if compute_checksum(manifest.with_name(name)) != checksum:
                manifest.with_name(name).unlink()
    return [manifest.with_name(name) for name in content["shards"]]


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector. Rows are millions of acyclic objects, and scanning them takes 1/7 of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_pause_garbage_collection()
def _write_free_shards(directory: Path, rows: Rows, write: Callable[[RowBatch, Path], None]) -> list[Path]:
    def write_if_free(batch: RowBatch, path: Path) -> int:
        with suppress(Timeout), _create_lock(path).acquire(blocking=False):
            if not path.exists():
                write(batch, path)
        return len(batch)

    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    running = deque[Future[int]]()
    with tqdm(desc=f"Tokenizing {rows.name}", unit=" rows", delay=2) as progress, ThreadPoolExecutor(_THREADS) as pool:
        for index, batch in enumerate(rows.iterate_batches()):
            paths.append(directory / f"{index:06d}.arrow")
            running.append(pool.submit(write_if_free, batch, paths[-1]))
            if len(running) > _THREADS:
                progress.update(running.popleft().result())
        for future in running:
            progress.update(future.result())
    return paths


def _create_lock(shard: Path) -> FileLock:
    return FileLock(shard.with_suffix(".lock"))
