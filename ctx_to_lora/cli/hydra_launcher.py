"""Running an experiment command under Hydra: one job, or a sweep with `-m`."""

import contextlib
import difflib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict, fields, is_dataclass, replace
from functools import cache, partial, update_wrapper
from importlib import import_module
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from ctx_to_lora.assets import bundled
from ctx_to_lora.cli.inherited_settings import (
    inherit_checkpoint_settings,
    inherit_validation_split,
    select_default_hypernet,
)
from ctx_to_lora.cli.overrides import quote_override
from ctx_to_lora.cli.run_directory import run_in_directory, validate_sweep_directory
from ctx_to_lora.cli.schemas import SCHEMAS, HypernetJobConfig, JobConfig
from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.hypernet.config import BUILT_IN, PointerConfig

MAX_REQUEUE_COUNT = 20  # requeues after a Slurm time limit; submitit's default is 0

# Registered on import, so that a job in another process has it too.
OmegaConf.register_new_resolver(
    "if_checkpoint", lambda continued, new, *, _root_: continued if _root_.checkpoint else new, replace=True
)


class _HydraPassthrough(BaseException):
    """Wraps a single job's error, which Hydra would otherwise prefix with all the overrides, or ignore."""


class SweepSetup(Callback):
    """Applies the writing rule of `outputs` to Hydra's own files, and enables requeueing of Slurm jobs."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            validate_sweep_directory(Path(config.hydra.sweep.dir), config.hydra.job.name)
        except CtxToLoraError as error:
            raise _HydraPassthrough(error) from error
        is_chosen = any("max_num_timeout" in override for override in config.hydra.overrides.hydra)
        if config.hydra.launcher.get("max_num_timeout") == 0 and not is_chosen:
            with read_write(config.hydra.launcher):
                config.hydra.launcher.max_num_timeout = MAX_REQUEUE_COUNT


@cache
def register_schemas() -> None:
    store = ConfigStore.instance()
    for name, job in SCHEMAS.items():
        store.store(f"{name}_schema", job)
    for schema in BUILT_IN:
        store.store(f"{schema.kind}_schema", schema, group="hypernet")


def launch_experiment(command: str, module: str, arguments: list[str]) -> None:
    register_schemas()
    primary = command if command in SCHEMAS else "job"
    task = update_wrapper(partial(_run_job, command, module), _run_job)
    is_sweep = "-m" in arguments or "--multirun" in arguments
    default_hypernet = select_default_hypernet(arguments, is_sweep) if command == "train" else PointerConfig.kind
    arguments = [quote_override(argument, is_sweep) for argument in arguments]
    # Hydra reads sys.argv, accepts no flag between overrides, and prints tracebacks unless HYDRA_FULL_ERROR is set.
    argv = [f"ctx-to-lora {command}", *sorted(arguments, key=lambda word: word not in ("-m", "--multirun"))]
    settings = {
        "HYDRA_FULL_ERROR": "1",
        "CTX_TO_LORA_COMMAND": command,
        "CTX_TO_LORA_DEFAULT_HYPERNET": default_hypernet,
    }
    with _override_process_state(argv, settings):
        try:
            hydra.main(str(bundled("configs")), primary, version_base="1.3")(task)()
        except _HydraPassthrough as passthrough:
            raise passthrough.args[0] from None
        except (HydraException, OmegaConfBaseException) as error:
            raise CtxToLoraError(_explain_error(error, command, SCHEMAS[primary])) from error


@contextlib.contextmanager
def _override_process_state(argv: list[str], variables: dict[str, str]) -> Iterator[None]:
    """Set `sys.argv` and these environment variables for the duration of the block."""
    previous_argv = sys.argv
    previous_variables = {name: os.environ[name] for name in variables if name in os.environ}
    sys.argv = argv
    os.environ.update(variables)
    try:
        yield
    finally:
        sys.argv = previous_argv
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous_variables)


def to_job(config: DictConfig) -> JobConfig:
    job: Any = OmegaConf.to_object(config)
    _require_known(config, job)
    if isinstance(getattr(job, "hypernet", None), dict):  # a user-defined hypernetwork, named by `_target_`
        job.hypernet = hydra.utils.instantiate(job.hypernet, _convert_="all")
    return job


def _run_job(command: str, module: str, config: DictConfig) -> float | None:
    """Run one job, and return the objective value that a sweeper such as Optuna optimizes."""
    config.out = output_directory = Path(HydraConfig.get().runtime.output_dir)
    try:
        if command in ("train", "sft"):
            inherit_validation_split(config)
        job = to_job(config)
        if command == "train" and isinstance(job, HypernetJobConfig) and job.checkpoint:
            job = inherit_checkpoint_settings(job, HydraConfig.get().overrides.task)
            config = OmegaConf.create(asdict(job))
        result = run_in_directory(
            command, config, lambda path: import_module(module).run_command(replace(job, out=path))
        )
        return result.get("objective")
    except (CtxToLoraError, OSError) as error:
        if HydraConfig.get().mode == RunMode.RUN:
            raise _HydraPassthrough(error) from error
        raise  # the other jobs of a sweep continue
    finally:
        with contextlib.suppress(OSError):
            output_directory.rmdir()  # Hydra created it; a rejected job must not leave an empty directory


def _require_known(config: DictConfig, typed: Any, prefix: str = "") -> None:
    """Hydra lets `+key=value` add a key that nothing would read."""
    known = [field.name for field in fields(typed)]
    for key in map(str, config):
        require(key in known, f"There is no config key {prefix}{key}. Choose from {', '.join(known)}.")
        if is_dataclass(getattr(typed, key)):
            _require_known(config[key], getattr(typed, key), f"{prefix}{key}.")


def _explain_error(error: BaseException, command: str, schema: type[JobConfig]) -> str:
    text = str(error).strip()
    if unknown := re.match(r"Could not override '([\w.]+)'", text):
        keys = list(_iterate_keys(schema))
        if unknown[1].rpartition(".")[0] in keys and "=" in text:
            return text.replace("\n", " ")  # a new key in a mapping, for which Hydra requires a + prefix
        if unknown[1] in keys and unknown[1].startswith("hypernet."):
            name = unknown[1].removeprefix("hypernet.")
            options = " or ".join(f"hypernet={each.kind}" for each in BUILT_IN if name in each.__dataclass_fields__)
            return f"The selected hypernetwork has no key {unknown[1]}. It belongs to {options}."
        close = difflib.get_close_matches(unknown[1], keys, n=1)
        suggestion = f"Did you mean {close[0]}? " if close else ""
        return f"There is no config key {unknown[1]}. {suggestion}`ctx-to-lora {command} --help` lists them all."
    if plugin := re.search(r"Could not find 'hydra/\w+/(submitit_(?:slurm|local)|optuna)'", text):
        return f"{plugin[1]} needs more packages. Install them with: pip install 'ctx-to-lora[sweep]'"
    if error.__cause__ and (cause := str(error.__cause__).strip()) not in text:
        text = f"{text}: {cause.splitlines()[0]}"
    if "Grammar" in type(error.__cause__).__name__ or "Parse" in type(error).__name__:
        return f"""{text.splitlines()[0]}. Write key=value, with inner quotes around odd values: "key='a[:5]'"."""
    return re.split(r"\n+(?:Config search path| +reference_type| +object_type)", text)[0]


def _iterate_keys(schema: type[JobConfig]) -> Iterator[str]:
    sections: Any = OmegaConf.to_container(OmegaConf.structured(schema))
    if "hypernet" in sections:
        sections["hypernet"] = {field.name: None for kind in BUILT_IN for field in fields(kind)}
    for name, section in sections.items():
        yield from (f"{name}.{key}" for key in section) if isinstance(section, dict) else [name]
