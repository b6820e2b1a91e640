"""The settings that a training job takes from its starting checkpoint, or from the run that it resumes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ctx_to_lora.cli.run_directory import RESULT, STATE
from ctx_to_lora.cli.run_settings import TUNABLE_HYPERNET_KEYS, read_settings
from ctx_to_lora.cli.schemas import HypernetJobConfig
from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.hypernet.config import BUILT_IN, HypernetConfig, PointerConfig

PLAIN_OPTION = "memory_plain"  # the `hypernet` option that was the default in release 0.1.0; it sets no `train` keys


def select_default_hypernet(arguments: Sequence[str], is_sweep: bool) -> str:
    """Return the `hypernet` option of a `train` command that selects none. Its file also holds training settings.

    That is the kind of `checkpoint`, or the option that a run from release 0.1.0 in `out` started with. All jobs of
    a sweep get that of its first checkpoint.
    """
    values = {key: value.strip("'\"") for key, _, value in (argument.partition("=") for argument in arguments)}
    overwrite = values.get("overwrite", "").lower() == "true"
    if "out" in values and _resumes_first_release(Path(values["out"]), overwrite):
        return PLAIN_OPTION
    source = values.get("checkpoint", "null")
    if source != "null":
        from ctx_to_lora.hypernet.checkpoint import Checkpoint  # it imports torch, which `--help` must not

        with suppress(CtxToLoraError):  # the job reports it
            kind = Checkpoint.open(source.partition(",")[0] if is_sweep else source).config.kind
            return kind if kind in (each.kind for each in BUILT_IN) else PLAIN_OPTION
    return PointerConfig.kind


def _resumes_first_release(directory: Path, overwrite: bool) -> bool:
    stored = read_settings(directory)
    is_from_first_release = "train" in stored and "validation_seed" not in stored["train"]
    return is_from_first_release and (directory / STATE).exists() and not (overwrite and (directory / RESULT).exists())


def inherit_validation_split(config: DictConfig) -> None:
    """Keep the validation split of a run resumed from release 0.1.0: training documents, held out by `seed`."""
    seed = read_settings(config.out).get("seed")
    if _resumes_first_release(config.out, config.overwrite) and not (config.overwrite and seed != config.seed):
        config.train.validation_seed = seed
        config.train.validation_split = None


def inherit_checkpoint_settings(job: HypernetJobConfig, overrides: Sequence[str]) -> HypernetJobConfig:
    """`job` with the hypernetwork, the base and the chat settings of `job.checkpoint`, unless the user chose others.

    Args:
        job: The composed job. A value that differs from its default counts as chosen.
        overrides: The command line's overrides. A key that one of them names counts as chosen too.
    """
    from ctx_to_lora.hypernet.checkpoint import Checkpoint

    checkpoint = Checkpoint.open(str(job.checkpoint))
    keys = {override.partition("=")[0].lstrip("+") for override in overrides}

    def inherit_section(section: str, stored: dict[str, Any]) -> Any:
        config = getattr(job, section)
        defaults = type(config)()
        unchosen = (key for key in stored if getattr(config, key) == getattr(defaults, key))
        return replace(config, **{key: stored[key] for key in unchosen if not {section, f"{section}.{key}"} & keys})

    chat = checkpoint.chat or {"answer_space": False}  # Doc-to-LoRA's files hold no chat settings
    return replace(
        job,
        hypernet=_merge_hypernet_settings(job, checkpoint.config, keys),
        model=inherit_section("model", {"name": checkpoint.base.name}),
        data=inherit_section("data", {key: chat[key] for key in ("answer_space", "tokenizer_kwargs") if key in chat}),
    )


def _merge_hypernet_settings(job: HypernetJobConfig, stored: HypernetConfig, keys: set[str]) -> HypernetConfig:
    """Only the tunable settings, and the location of a separate encoder, can differ from the checkpoint's."""
    requested = job.hypernet
    is_named = any(key.partition(".")[0] == "hypernet" for key in keys)
    if requested.kind != stored.kind:
        require(not is_named, f"{job.checkpoint} holds a hypernetwork of another kind. Set hypernet={stored.kind}.")
        return stored
    defaults = {field.name: field.default for field in fields(requested)}
    changes = {}
    for key, stored_value in asdict(stored).items():
        value = getattr(requested, key)
        is_overridden = f"hypernet.{key}" in keys
        if key in TUNABLE_HYPERNET_KEYS or (key == "encoder" and stored_value and value):
            if is_overridden or value != defaults[key]:
                changes[key] = value
        # A checkpoint stores basis_size and negative layer indices resolved, so they differ from the values given.
        elif (
            is_overridden
            and key != "basis_size"
            and not (isinstance(value, list) and key.endswith("layers") and min(value, default=0) < 0)
        ):
            require(
                value == stored_value,
                f"{job.checkpoint} was made with hypernet.{key}={stored_value}, and its weights depend on that. "
                f"Leave hypernet.{key} unset.",
            )
    return replace(stored, **changes)
