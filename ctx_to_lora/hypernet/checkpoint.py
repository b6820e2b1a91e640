"""Building hypernetworks, and saving and loading them as safetensors with versioned JSON metadata."""

import filecmp
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import Tensor

import ctx_to_lora.hypernet.memory.network
import ctx_to_lora.hypernet.perceiver.network
import ctx_to_lora.hypernet.pointer.network  # noqa: F401 (each registers its kind)
from ctx_to_lora import hub
from ctx_to_lora.assets import bundled
from ctx_to_lora.errors import CtxToLoraError, require, require_choice
from ctx_to_lora.files import parse_dataclass, read_json, require_types, write_json
from ctx_to_lora.hypernet.capacity import Capacity
from ctx_to_lora.hypernet.config import HypernetConfig
from ctx_to_lora.hypernet.contract import Hypernet
from ctx_to_lora.hypernet.perceiver import doc_to_lora
from ctx_to_lora.model.adapter import MAX_FLOAT16_ERROR
from ctx_to_lora.model.base import Base, BaseIdentity
from ctx_to_lora.outputs import Output, read_marker
from ctx_to_lora.tensor_files import read_tensors, write_tensors

FORMAT_VERSION = 1
DESCRIPTION = hub.CHECKPOINT.marker
WEIGHTS = hub.CHECKPOINT.weights[0]
RUN_SUBFOLDER = hub.CHECKPOINT.name
MIN_FLOAT16_SIZE = 4096  # smaller tensors, such as scales and means, are always stored in float32
MODULES_VARIABLE = "CTX_TO_LORA_HYPERNETS"  # a comma-separated list of user modules that define hypernetworks

Settings = dict[str, Any]  # the settings of a ChatFormat
_DESCRIPTION_TYPES = {"kind": str, "encoder": dict | None, "chat": dict, "context_chat": dict | None}
_CHAT_TYPES = {"answer_space": bool, "template": str | None, "tokenizer_kwargs": dict, "documents": str | None}


def build(config: HypernetConfig, base: Base) -> Hypernet:
    """Create an untrained hypernetwork with float32 weights on the base's device.

    Args:
        config: The hypernetwork's settings. `config.kind` selects the class.
        base: The frozen model that the adapters are generated for.
    """
    return get_hypernet_class(config.kind)(config, base).to(base.device)


def save_checkpoint(
    hypernet: Hypernet,
    directory: Path,
    chat: Settings,
    context_chat: Settings | None = None,
    *,
    overwrite: bool = False,
    capacity: Capacity | None = None,
    dtype: str = "float32",
) -> None:
    """Write a hypernetwork's weights and metadata to `directory`.

    Args:
        hypernet: The hypernetwork to save.
        directory: The output directory.
        chat: The settings of the chat format that it was trained with.
        context_chat: The settings of the documents' chat format, if it differs from `chat`.
        overwrite: Allows replacing a checkpoint in `directory`, including its record of training documents.
        capacity: The capacity metadata to store, if any.
        dtype: "float32", or "float16" for each large tensor that it represents accurately.
    """
    require_choice("dtype", dtype, ("float32", "float16"))
    is_ours = {"format_version", "kind", "hypernet"} <= read_marker(directory.expanduser() / DESCRIPTION).keys()
    patterns = [*hub.CHECKPOINT_FILES, *hub.CHECKPOINT_CONFLICTS]
    output = Output.from_directory(directory, "a checkpoint", patterns, hub.CHECKPOINT_FILES if is_ours else ())
    output.validate(overwrite=overwrite)
    config, state = hypernet.for_release()
    require(
        "config_class" in vars(type(hypernet)),
        f"{type(hypernet).__name__} would be loaded as a plain {config.kind}. Give it a config_class of its own.",
    )
    description = {
        "format_version": FORMAT_VERSION,
        "kind": config.kind,
        "hypernet": asdict(config),
        "base": asdict(hypernet.base.identity),
        "encoder": None if hypernet.encoder is hypernet.base else asdict(hypernet.encoder.identity),
        "chat": chat,
        "context_chat": context_chat,
        **(capacity.to_json() if capacity else {}),
    }
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}
    if dtype == "float16":
        tensors = {name: _round_to_float16(tensor) for name, tensor in tensors.items()}
    with output.stage() as staging_directory:
        write_tensors(staging_directory / WEIGHTS, tensors)
        write_json(staging_directory / DESCRIPTION, description)
        has_record = {WEIGHTS, hub.TRAINING_RECORD} <= set(output.owned)
        if has_record and filecmp.cmp(staging_directory / WEIGHTS, output.directory / WEIGHTS, shallow=False):
            # The weights are unchanged, so the record is still valid.
            shutil.copy(output.directory / hub.TRAINING_RECORD, staging_directory)


def _round_to_float16(tensor: Tensor) -> Tensor:
    """Return `tensor` in float16, unless it is small, holds integers, or would overflow or underflow."""
    if not tensor.is_floating_point() or tensor.numel() < MIN_FLOAT16_SIZE:
        return tensor
    rounded = tensor.half()
    return rounded if (rounded - tensor).norm() <= MAX_FLOAT16_ERROR * tensor.norm() else tensor


@dataclass(frozen=True)
class Checkpoint:
    """A stored hypernetwork, in this library's format or Doc-to-LoRA's. `load` builds it and loads its weights."""

    directory: Path
    config: HypernetConfig
    base: BaseIdentity
    encoder: BaseIdentity | None  # None if the base is also the encoder
    read_state: Callable[[], dict[str, Tensor]]
    chat: Settings | None = None  # None for a Doc-to-LoRA checkpoint
    context_chat: Settings | None = None
    capacity: Capacity = field(default_factory=Capacity)

    @classmethod
    def open(cls, source: str | Path) -> "Checkpoint":
        """Read a checkpoint's metadata.

        Args:
            source: A checkpoint directory, a run directory that contains one, or a Hub id with an optional subpath.
        """
        path = _fetch_checkpoint(source)
        if directory := hub.locate_artifact(
            path.parent if path.name in (DESCRIPTION, WEIGHTS) else path, hub.CHECKPOINT
        ):
            return cls._open_native(directory)
        if file := doc_to_lora.find_checkpoint(path):
            config, base, state = doc_to_lora.read_checkpoint(file)
            encoder = BaseIdentity(config.encoder) if config.encoder else None
            return cls(file.parent, config, BaseIdentity(base), encoder, lambda: state)
        raise CtxToLoraError(
            f"There is no checkpoint in {source}. Pass the `out` directory of `ctx-to-lora train`, or the one that "
            f"contains Doc-to-LoRA's {doc_to_lora.WEIGHTS}."
        )

    @classmethod
    def _open_native(cls, directory: Path) -> "Checkpoint":
        path = directory / DESCRIPTION
        stored = read_json(path, newest_format=FORMAT_VERSION)
        try:
            require_types(stored, _DESCRIPTION_TYPES)
            for key in ("chat", "context_chat"):
                require_types(stored.get(key) or {}, _CHAT_TYPES)
            return cls(
                directory,
                parse_dataclass(get_hypernet_class(stored["kind"]).config_class, stored["hypernet"]),
                parse_dataclass(BaseIdentity, stored["base"]),
                parse_dataclass(BaseIdentity, stored["encoder"]) if stored.get("encoder") else None,
                lambda: read_tensors(directory / WEIGHTS)[0],
                dict(stored["chat"]),
                stored.get("context_chat"),
                Capacity.from_json(stored, path),
            )
        except (KeyError, TypeError) as error:
            raise CtxToLoraError(f"{path} is damaged ({error}). Restore it from a copy.") from error

    def load(self, base: Base, encoder: str | Path | None = None) -> Hypernet:
        """Build the hypernetwork, load its weights and return it in eval mode.

        Args:
            base: The base that it was trained for.
            encoder: The current Hub id or directory of its separate encoder, if that has moved.
        """
        what = f"The checkpoint {self.directory}"
        require(self.encoder or not encoder, f"{what} reads documents with its base. Leave `encoder` unset.")
        # Doc-to-LoRA checkpoints have no fingerprints, so a wrong base is detected only by a shape mismatch.
        if self.base.fingerprint:
            self.base.require_same(base.identity, what)
        hypernet = build(
            replace(self.config, encoder=str(encoder or self.encoder.name) if self.encoder else None), base
        )
        if self.encoder and self.encoder.fingerprint:
            require(
                self.encoder.fingerprint == hypernet.encoder.identity.fingerprint,
                f"{what} was trained with the encoder {self.encoder.name}, and {hypernet.encoder.identity.name} now "
                "has other weights. Use the encoder that it was trained with.",
            )
        try:
            hypernet.load_state_dict(self.read_state())
        except RuntimeError as error:
            first_error = str(error).splitlines()[1].strip()[:300]
            raise CtxToLoraError(
                f"The weights in {self.directory} do not fit their settings and the base {base.identity.name}. "
                f"Check the base, or restore them from a copy. ({first_error})"
            ) from error
        return hypernet.eval()


def get_hypernet_class(kind: str) -> type[Hypernet]:
    """Return the class registered for `kind`. Only MODULES_VARIABLE, never a checkpoint, names code to import."""
    if kind not in Hypernet.kinds:
        for module in os.environ.get(MODULES_VARIABLE, "").replace(",", " ").split():
            try:
                import_module(module)
            except ImportError as error:
                raise CtxToLoraError(
                    f"Cannot import {module}, which {MODULES_VARIABLE} names ({error}). Check PYTHONPATH."
                ) from error
    require(
        kind in Hypernet.kinds,
        f"No hypernetwork is of the kind {kind!r}. Import the module that defines it, or name that module in "
        f"{MODULES_VARIABLE}.",
    )
    return Hypernet.kinds[kind]


def _fetch_checkpoint(source: str | Path) -> Path:
    """Return the local path of `source`. From a Hub repository, only one checkpoint's files are downloaded."""
    bundled_names = [path.parent.name for path in bundled("data").glob(f"*/{DESCRIPTION}")]
    if source in bundled_names and not Path(source).exists():
        return bundled("data") / source
    parts = str(source).split("/")
    repo_id = "/".join(parts[:2])
    subpath = Path(*parts[2:])
    if isinstance(source, Path) or not hub.is_hub_id(repo_id):
        return Path(source).expanduser()
    native_files = [(subpath / name).as_posix() for name in (DESCRIPTION, WEIGHTS)]
    # At the root of a repository, a pytorch_model.bin is more likely a full language model.
    doc_to_lora_files = [subpath.as_posix(), (subpath / doc_to_lora.WEIGHTS).as_posix()] if subpath.parts else []
    return hub.download_snapshot(repo_id, hub.CHECKPOINT.name, native_files + doc_to_lora_files) / subpath
