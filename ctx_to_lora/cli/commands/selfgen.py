"""`ctx-to-lora selfgen`."""

import os
import shlex
from dataclasses import replace
from typing import Any

import torch

from ctx_to_lora.assets import SHIPPED
from ctx_to_lora.cli.run_directory import get_published_path
from ctx_to_lora.cli.schemas import SelfgenJobConfig
from ctx_to_lora.errors import require
from ctx_to_lora.hypernet.checkpoint import Checkpoint
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.selfgen.pipeline import selfgen


def run_command(job: SelfgenJobConfig) -> dict[str, Any]:
    require(job.documents, "Name the documents with documents=DIRECTORY, or with a file, a glob or a Hub id.")
    manifest = selfgen(
        str(job.documents),
        job.out,
        _assign_local_gpu(job.model),
        job.selfgen,
        writer=job.writer and _assign_local_gpu(job.writer),
        seed=job.seed,
        rank=int(os.environ.get("RANK", 0)),
        world_size=int(os.environ.get("WORLD_SIZE", 1)),
    )
    if not manifest["complete"]:
        print("This process has written its shards. Other processes have not finished theirs.")
        return manifest
    for split, counts in manifest["splits"].items():
        print(f"{split.capitalize()}: {counts['qas']:,} QAs about {counts['documents']:,} documents")
    listed = {
        "Kept": manifest["kinds"],
        "Dropped": manifest["dropped"],
        "Not read": {"files": len(manifest["skipped_files"]), **manifest["skipped"]},
    }
    for title, counts in listed.items():
        if parts := [f"{name} {count:,}" for name, count in counts.items() if count]:
            print(f"{title}: {', '.join(parts)}")
    print(f"\nNext: {shlex.join(_build_train_command(job))}")
    return manifest


def _build_train_command(job: SelfgenJobConfig) -> list[str]:
    """A new hypernetwork needs thousands of documents, so start from the bundled checkpoint if the base matches."""
    has_shipped_base = job.model.name == Checkpoint.open(SHIPPED).base.name
    start = f"checkpoint={SHIPPED}" if has_shipped_base else f"model.name={job.model.name}"
    command = ["ctx-to-lora", "train", start, f"data.train={get_published_path(job.out)}"]
    if not job.selfgen.answer_space:
        command.append("data.answer_space=false")
    return command


def _assign_local_gpu(model: ModelConfig) -> ModelConfig:
    """`torchrun` starts one process for each GPU of a node."""
    if model.device == "auto" and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        return replace(model, device=f"cuda:{os.environ['LOCAL_RANK']}")
    return model
