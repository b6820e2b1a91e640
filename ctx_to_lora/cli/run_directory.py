"""A job's `out` directory: its config, its result, and whether a job resumes the run there or replaces it.

A first run, and a resumed one, write into `out`. A run that replaces another writes into a hidden directory in `out`,
where it can be resumed too, and its files are published when it has finished.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import DictConfig

from ctx_to_lora import hub
from ctx_to_lora.cli.run_settings import (
    CONFIG,
    Settings,
    describe_changes,
    flatten_settings,
    hash_fixed_settings,
    list_inputs,
    read_settings,
    read_yaml,
    serialize_settings,
    write_settings,
)
from ctx_to_lora.errors import CtxToLoraError, ResumeError, require
from ctx_to_lora.files import write_json
from ctx_to_lora.outputs import MANIFEST, Output, move_files, write_manifest

RESULT = "result.json"
STATE = "state.safetensors"
_WANDB_RUN_ID = "wandb_run_id.txt"
_LOCK = ".ctx_to_lora.lock"
_PENDING_PREFIX = ".ctx_to_lora-pending-"

_CHECKPOINT_FILES = [f"checkpoint/{name}" for name in hub.CHECKPOINT_FILES]
_BEST_CHECKPOINT_FILES = [f"best_{name}" for name in _CHECKPOINT_FILES]
_ADAPTER_FILES = [f"adapter/{name}" for name in hub.ADAPTER_FILES]
_SHARDS = [f"{split}/{'[0-9]' * 6}.parquet" for split in ("train", "validation")]
_TRAINING_FILES = [STATE, "metrics.jsonl", "loss.png", _WANDB_RUN_ID, *_ADAPTER_FILES]
_EVAL_FILES = ["eval.jsonl", "eval.png"]
# Glob patterns for what each command writes, besides CONFIG and RESULT.
_OUTPUT_FILES = {
    "train": [*_TRAINING_FILES, *_CHECKPOINT_FILES, *_BEST_CHECKPOINT_FILES, "validation.jsonl", "validation.png"],
    "sft": [*_TRAINING_FILES, *(f"best_{name}" for name in _ADAPTER_FILES)],
    "selfgen": ["manifest.json", *_SHARDS],
    "eval": [*_EVAL_FILES, _WANDB_RUN_ID],
    "packing-stats": ["lengths.png", "pack.txt"],
}
# A directory with one of these holds work that only `overwrite` may replace. Other commands replace their results.
_PROGRESS_FILES = {"train": [STATE, *_CHECKPOINT_FILES], "sft": [STATE, *_ADAPTER_FILES], "selfgen": _SHARDS}

RunFunction = Callable[[Path], dict[str, Any]]  # from the directory to write into, to the content of RESULT


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def get_published_path(path: Path) -> Path:
    """Return the final path of a file that the job writes to `path`, which may be in a pending directory."""
    return Path(*(part for part in path.parts if not part.startswith(_PENDING_PREFIX)))


def run_in_directory(command: str, config: DictConfig, run: RunFunction) -> dict[str, Any]:
    """Run, resume or replace the job in `config.out`, and return its result."""
    directory = Path(config.out)
    settings = serialize_settings(command, config)
    if not is_main_process():
        return _run_job(_validate_directory(directory, settings), settings, run)
    lock = FileLock(directory / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise CtxToLoraError(f"Another job is running in {directory}. Wait for it, or choose another `out`.") from error
    try:
        _complete_publication(directory)
        return _run_job(_validate_directory(directory, settings), settings, run)
    finally:
        (directory / _LOCK).unlink(missing_ok=True)
        lock.release()


def validate_sweep_directory(directory: Path, command: str) -> None:
    """Raise if Hydra's sweep files would replace anything other than those of an earlier sweep of `command`."""
    names = ["multirun.yaml", "optimization_results.yaml"]
    stored = flatten_settings(read_yaml(directory / names[0]))
    is_ours = "overwrite" in stored and stored.get("hydra.job.name") in (command, "${oc.env:CTX_TO_LORA_COMMAND,job}")
    Output.from_directory(directory, "a sweep", names, names if is_ours else ()).validate(overwrite=True)


def _run_job(output: Output, settings: Settings, run: RunFunction) -> dict[str, Any]:
    directory = output.directory
    is_finished = RESULT in output.owned and not _is_pending(directory)
    if settings["command"] not in _PROGRESS_FILES:
        return _run_replacement(output, settings, run) if is_main_process() else run(directory)
    if not _has_progress(directory, settings):
        return _run_replacement(output, settings, run) if is_finished else _run_in_place(output, settings, run)
    resume_error = describe_changes(read_settings(directory), settings)
    if STATE in _PROGRESS_FILES[settings["command"]] and STATE not in output.owned:
        resume_error = f"no {STATE} to resume from"
    if not settings["overwrite"]:
        require(
            not resume_error,
            f"{directory} holds a run with {resume_error}. Choose another `out`, or pass overwrite=true.",
        )
        return _run_in_place(output, settings, run)
    if not resume_error and not is_finished:
        with suppress(ResumeError):  # the same settings, with other data or other weights
            return _run_in_place(output, settings, run)
    return _run_replacement(output, settings, run)


def _run_in_place(output: Output, settings: Settings, run: RunFunction) -> dict[str, Any]:
    """Run in the output directory. Until there is a manifest, the stored config identifies the run's files."""
    directory = output.directory
    had_config = CONFIG in output.owned
    had_manifest = (directory / MANIFEST).exists()
    if not is_main_process():
        if not had_config:  # a job array task may start long before rank 0
            write_settings(directory, settings)
        return run(directory)
    if not _has_progress(directory, settings):
        for name in set(output.owned) - {CONFIG}:  # left by steps that were never saved
            (directory / name).unlink()
        write_settings(directory, settings)
    (directory / MANIFEST).unlink(missing_ok=True)
    result = None
    try:
        result = run(directory)
        write_settings(directory, settings)
        write_json(directory / RESULT, result)
        return result
    finally:
        written = Output.from_directory(directory, "", (), _get_patterns(settings)).owned
        if (result is not None or had_manifest) and not _is_pending(directory):
            write_manifest(directory, settings["command"], {*output.owned, *written})
        elif not had_config and written == [CONFIG] and "RANK" not in os.environ:
            (directory / CONFIG).unlink()


def _run_replacement(output: Output, settings: Settings, run: RunFunction) -> dict[str, Any]:
    """Run in a pending directory named by a hash of the settings, so every rank and every rerun uses the same one."""
    pending = output.directory / f"{_PENDING_PREFIX}{hash_fixed_settings(settings)[:12]}"
    pending.mkdir(parents=True, exist_ok=True)
    try:
        start = _run_job if _has_progress(pending, settings) else _run_in_place
        result = start(_find_output(pending, settings), settings, run)
    except BaseException:
        if is_main_process() and not _has_progress(pending, settings):
            shutil.rmtree(pending)
        raise
    if is_main_process():
        (pending / MANIFEST).unlink(missing_ok=True)  # left by a replacement of the pending run
        _find_output(output.directory, settings).publish(pending)
        for directory in output.directory.glob(f"{_PENDING_PREFIX}*"):
            shutil.rmtree(directory)
    return result


def _is_pending(directory: Path) -> bool:
    return directory.name.startswith(_PENDING_PREFIX)


def _complete_publication(directory: Path) -> None:
    """A job may have been killed while it moved its finished files out of the pending directory."""
    for manifest in list(directory.glob(f"{_PENDING_PREFIX}*/{MANIFEST}")):
        move_files(manifest.parent, directory)
        shutil.rmtree(manifest.parent)


def _validate_directory(directory: Path, settings: Settings) -> Output:
    output = _find_output(directory, settings)
    conflicts = ["train/*", "validation/*"] if settings["command"] == "selfgen" else []
    if settings["command"] in ("train", "sft"):
        conflicts = [f"adapter/{pattern}" for pattern in hub.ADAPTER_CONFLICTS]
    inputs = list_inputs(settings)
    replace(output, patterns=[*output.patterns, *conflicts]).validate(overwrite=True, inputs=inputs)
    for source in inputs:
        require(_PENDING_PREFIX not in source, f"The input {source} is a temporary file. Copy it elsewhere first.")
    return output


def _find_output(directory: Path, settings: Settings) -> Output:
    stored = read_settings(directory)
    owned = _get_patterns(stored) if stored.get("command") == settings["command"] else []
    return Output.from_command(directory, settings["command"], _get_patterns(settings), owned)


def _get_patterns(settings: Settings) -> list[str]:
    scores_eval_data = settings["command"] == "train" and flatten_settings(settings).get("data.eval")
    return [CONFIG, RESULT, *_OUTPUT_FILES[settings["command"]], *(_EVAL_FILES if scores_eval_data else [])]


def _has_progress(directory: Path, settings: Settings) -> bool:
    return any(any(directory.glob(pattern)) for pattern in _PROGRESS_FILES.get(settings["command"], ()))
