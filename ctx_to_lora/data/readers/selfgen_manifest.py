"""Checking a directory of self-generated shards against its manifest."""

from collections.abc import Iterable
from pathlib import Path

from ctx_to_lora.errors import require
from ctx_to_lora.files import read_json

MANIFEST = "manifest.json"


def require_complete_runs(paths: Iterable[Path]) -> None:
    """Raise if any of `paths` is a shard of a `selfgen` run that is unfinished, or that has lost a shard."""
    for directory in {path.absolute().parent for path in paths if path.suffix == ".parquet" and path.stem.isdecimal()}:
        run_directory = directory.parent
        if directory.name not in ("train", "validation") or not (run_directory / MANIFEST).is_file():
            continue
        manifest = read_json(run_directory / MANIFEST)
        if not {"run", "complete"} <= manifest.keys():
            continue
        remedy = f"Run the same `selfgen` command again, or read the existing shards as {directory / '*.parquet'}."
        require(manifest["complete"], f"{run_directory} is an unfinished `selfgen` run. {remedy}")
        for index in range(manifest["splits"][directory.name]["shards"]):
            shard = directory / f"{index:06}.parquet"
            require(shard.is_file(), f"{shard} is missing. {remedy}")
