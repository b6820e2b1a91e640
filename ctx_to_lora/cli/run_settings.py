"""A job's settings as stored in its config.yaml, and which changes to them prevent resuming its run."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from ctx_to_lora.data.hashing import hash_json
from ctx_to_lora.files import write_text

CONFIG = "config.yaml"
# Keys whose values may change when a run is resumed.
_MUTABLE_KEYS = re.compile(
    r"out|overwrite|wandb\..*|eval\.(?!held_out).*|data\.eval.*|train\.(cache_gb|save_minutes|recompute|compile|eval_steps)"
    r"|selfgen\.\w*server\.(url|key_variable|concurrency|timeout_s|retries)"
)
_LENGTH_KEYS = ("train.max_steps", "train.epochs")  # without `overwrite`, a change of these extends the run
TUNABLE_HYPERNET_KEYS = ("max_chunk_tokens", "dropout", "l1")  # a checkpoint's weights do not depend on these

Settings = dict[str, Any]


class _PlainLoader(yaml.SafeLoader):
    """Reads a tagged value, such as a path in Hydra's multirun.yaml, as None."""


_PlainLoader.add_multi_constructor("tag:yaml.org,2002:python/", lambda *_: None)


def list_inputs(settings: Settings) -> list[str]:
    """Every string in the settings that may name a file or a directory that the job reads."""

    def list_strings(value: Any) -> list[str]:
        if isinstance(value, dict):  # an entry of a mix, or sources with their weights
            value = value.get("source", list(value))
        return [text for item in value for text in list_strings(item)] if isinstance(value, list) else [str(value)]

    def select_strings(*keys: str) -> list[str]:
        sections = (key.rpartition(".") for key in keys)
        values = (((settings.get(section) or {}) if section else settings).get(name) for section, _, name in sections)
        return list_strings(list(filter(None, values)))

    sources = select_strings("data.train", "data.eval", "train.filler", "train.unrelated", "documents")
    rooted = [str(Path(root, source)) for root in select_strings("data.root") for source in sources]
    models = select_strings("checkpoint", "model.name", "writer.name", "hypernet.encoder", "data.ctx_tokenizer")
    return [*sources, *rooted, *models, *select_strings("data.chat_template")]


def serialize_settings(command: str, config: DictConfig) -> Settings:
    """Return the resolved config as it would be read back from YAML: paths become strings, and tuples become lists."""
    return {"command": command, **json.loads(json.dumps(OmegaConf.to_container(config, resolve=True), default=str))}


def write_settings(directory: Path, settings: Settings) -> None:
    write_text(directory / CONFIG, yaml.safe_dump(settings, sort_keys=False))


def read_settings(directory: Path) -> Settings:
    """Return the stored settings, or an empty dict unless `directory` has a CONFIG that a job wrote."""
    settings = read_yaml(directory / CONFIG)
    return settings if {"command", "out", "overwrite"} <= settings.keys() else {}


def read_yaml(path: Path) -> Settings:
    try:
        content = yaml.load(path.read_bytes(), _PlainLoader)
    except (OSError, yaml.YAMLError):
        return {}
    return content if isinstance(content, dict) else {}


def describe_changes(stored: Settings, settings: Settings) -> str:
    """Describe the changed settings that prevent resuming. Keys absent from the stored config are ignored."""
    earlier = flatten_settings(stored)
    if not settings["overwrite"]:
        earlier = {key: value for key, value in earlier.items() if key not in _LENGTH_KEYS}
    # the checkpoint determines the other hypernet keys, which release 0.1.0 stored unresolved
    if settings.get("checkpoint"):
        tunable = [f"hypernet.{key}" for key in TUNABLE_HYPERNET_KEYS]
        earlier = {key: value for key, value in earlier.items() if key in tunable or not key.startswith("hypernet.")}
    return "; ".join(
        f"{key}={earlier[key]}, not {value}"
        for key, value in flatten_settings(settings).items()
        if earlier.get(key, value) != value and not _MUTABLE_KEYS.fullmatch(key)
    )


def flatten_settings(settings: Any, prefix: str = "") -> Settings:
    if not isinstance(settings, dict) or not settings:
        return {prefix[:-1]: settings}
    return {
        key: value
        for name, part in settings.items()
        for key, value in flatten_settings(part, f"{prefix}{name}.").items()
    }


def hash_fixed_settings(settings: Settings) -> str:
    """Hash the settings that may not change when a run is resumed."""
    flat = flatten_settings(settings)
    return hash_json({key: value for key, value in flat.items() if not _MUTABLE_KEYS.fullmatch(key)})
