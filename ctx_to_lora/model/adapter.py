"""An adapter: plain LoRA matrices for one base, stored as a PEFT directory."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ctx_to_lora import hub
from ctx_to_lora.errors import CtxToLoraError, require, require_choice
from ctx_to_lora.files import parse_dataclass, read_json, require_types, write_json
from ctx_to_lora.model.base import Base, BaseIdentity
from ctx_to_lora.model.lora import Lora, Loras, concatenate_loras
from ctx_to_lora.model.shared_factors import FactorKey, SharedFactors, convert_matrix
from ctx_to_lora.outputs import Output, read_marker
from ctx_to_lora.tensor_files import read_tensors, write_tensors

FORMAT_VERSION = 1
MAX_FLOAT32_BYTES = 16_000_000  # a larger adapter is stored in float16 by default
MAX_FLOAT16_ERROR = 1e-3  # relative; rounding alone gives 3e-4, so more means overflow, underflow or cancellation
WEIGHTS = hub.ADAPTER.weights[0]
PEFT_CONFIG = hub.ADAPTER.marker
PROVENANCE = hub.PROVENANCE
_KEY = re.compile(r"base_model\.model\.(model\.layers\.\d+\.\w+\.\w+)\.lora_[AB]\.weight")
_UNSUPPORTED = ("alora_invocation_tokens", "layer_replication", "use_qalora", "fan_in_fan_out", "megatron_config")
_PEFT_TYPES = {"r": int, "lora_alpha": float, "base_model_name_or_path": str | None}
_PROVENANCE_TYPES = {"chat_template": str | None, "is_scalable": bool, "strength_module": str | None}
_REWRITES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # PEFT's initializations that change the base too


class NotPlainLoraError(CtxToLoraError):
    """The LoRA in `directory` has DoRA or weights outside the layers' projections, so only PEFT can merge it."""

    def __init__(self, message: str, directory: Path) -> None:
        super().__init__(message)
        self.directory = directory


@dataclass(frozen=True, eq=False)
class Adapter:
    """An immutable set of LoRA matrices for one base. Using it never modifies the base.

    Args:
        weights: Maps a module name to A [rank, in] and B [out, rank]. The module's effective weight is `W + B @ A`: any
            scale is folded into B.
        base: The identity of the base that it was made for.
        chat_template: The Jinja source of the template that it was trained with. None means the base's own.
        is_scalable: False if its modules work only together and at full strength, as in a pointer adapter.
        shared: The matrices in `weights` that it shares with other adapters from the same hypernetwork.
        strength_module: If it is not `is_scalable`, the one module whose update can be scaled to set its strength.
    """

    weights: Mapping[str, tuple[Tensor, Tensor]]
    base: BaseIdentity
    chat_template: str | None = None
    is_scalable: bool = True
    shared: SharedFactors | None = None
    strength_module: str | None = None

    @property
    def rank(self) -> int:
        """The largest rank of any module."""
        return max(len(a) for a, _ in self.weights.values())

    @property
    def nbytes(self) -> int:
        """The size in bytes of the matrices that it does not share with other adapters."""
        shared_ids = set(map(id, self.shared.matrices.values())) if self.shared else set()
        return sum(matrix.nbytes for pair in self.weights.values() for matrix in pair if id(matrix) not in shared_ids)

    def __repr__(self) -> str:
        return f"Adapter(base={self.base.name!r}, rank={self.rank}, modules={len(self.weights)})"

    def scaled(self, strength: float) -> "Adapter":
        """Return a new adapter with a scaled weight update.

        Args:
            strength: The factor that multiplies the update `B @ A`. Zero gives the base. In a pointer adapter, any
                other value must be positive, and multiplies only the slots' output.
        """
        is_partial = not self.is_scalable and strength not in (0, 1)
        require(
            not is_partial or (self.strength_module in self.weights and strength > 0),
            f"strength is {strength}, but this adapter's LoRAs cancel some of the base's weights. It takes only "
            f"{'a strength of 0 or more' if self.strength_module else 'the strengths 0 and 1'}.",
        )
        names = [str(self.strength_module)] if is_partial else self.weights
        scaled = {name: (a, b * strength) for name, (a, b) in self.weights.items() if name in names}
        return replace(self, weights={**self.weights, **scaled})

    def require_fits(self, base: Base) -> None:
        """Raise `CtxToLoraError` unless this adapter was made for `base` and its shapes match.

        Args:
            base: The loaded base.
        """
        self.base.require_same(base.identity, "This adapter")
        shapes = {name: base.linears[name].weight.shape for name in self.weights if name in base.linears}
        self.require_shapes(shapes, base.identity.name)

    def require_shapes(self, shapes: Mapping[str, Sequence[int]], base_name: str) -> None:
        """Raise `CtxToLoraError` unless every matrix matches the shape of its module.

        Args:
            shapes: The weight shape of each of the base's modules, by module name.
            base_name: The base's name, for the error message.
        """
        for name, (a, b) in self.weights.items():
            fits = shapes.get(name) == (len(b), a.shape[1])
            require(fits, f"This adapter's {name} does not fit {base_name}. Use its own base.")

    def save_pretrained(self, directory: str | Path, *, overwrite: bool = False, dtype: str = "auto") -> None:
        """Write a directory that `peft.PeftModel.from_pretrained` loads.

        Args:
            directory: The directory to write.
            overwrite: Allows replacing an adapter that this library wrote to `directory`, and nothing else.
            dtype: "float32", "float16", or "auto": float32 up to 16 MB, and float16 above. A module whose update
                float16 would change by more than 0.1% stays in float32.
        """
        require_choice("dtype", dtype, ("auto", "float32", "float16"))
        output = find_adapter_output(directory)
        output.validate(overwrite=overwrite)
        float32_bytes = 4 * sum(a.numel() + b.numel() for a, b in self.weights.values())
        use_float16 = dtype == "float16" or (dtype == "auto" and float32_bytes > MAX_FLOAT32_BYTES)
        tensors = {}
        for name, factors in self.weights.items():
            a, b = (factor.detach().to("cpu", torch.float32, copy=True).contiguous() for factor in factors)
            module_dtype = torch.float16 if use_float16 and _is_accurate_in_float16(a, b) else torch.float32
            tensors[f"base_model.model.{name}.lora_A.weight"] = a.to(module_dtype)
            tensors[f"base_model.model.{name}.lora_B.weight"] = b.to(module_dtype)
        provenance = {
            "format_version": FORMAT_VERSION,
            "base": asdict(self.base),
            "chat_template": self.chat_template,
            "is_scalable": self.is_scalable,
            "strength_module": self.strength_module,
        }
        with output.stage() as staging_directory:
            write_tensors(staging_directory / WEIGHTS, tensors, {"format": "pt"})
            write_json(staging_directory / PEFT_CONFIG, self._build_peft_config())
            write_json(staging_directory / PROVENANCE, provenance)

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload the PEFT directory with a model card, and return the repository's URL.

        Args:
            repo_id: The Hub repository, as "owner/name".
            private: Whether the repository is private.
            token: A Hugging Face access token. None uses the logged-in user's.
        """
        return hub.push_saved(self.save_pretrained, repo_id, private=private, token=token)

    def _build_peft_config(self) -> dict[str, Any]:
        layers = sorted({int(name.split(".")[2]) for name in self.weights})
        projections = sorted({name.rpartition(".")[2] for name in self.weights})
        targets: dict[str, Any] = {"target_modules": sorted(self.weights)}
        if len(layers) * len(projections) == len(self.weights):  # the short form, which all tools support
            targets = {"target_modules": projections, "layers_to_transform": layers}
        # vLLM ignores the patterns: it scales every module by lora_alpha / r, and takes `r` as the largest rank.
        lower_ranks = {name: len(a) for name, (a, _) in sorted(self.weights.items()) if len(a) < self.rank}
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base.name,
            "r": self.rank,
            "lora_alpha": self.rank,
            "rank_pattern": lower_ranks,
            "alpha_pattern": lower_ranks,
            "inference_mode": True,
            **targets,
        }

    @classmethod
    def from_pretrained(cls, source: str | Path) -> "Adapter":
        """Load a PEFT LoRA that this library or another tool saved.

        Args:
            source: The adapter's directory, a run directory that contains it, or a Hub id.
        """
        directory = hub.locate_artifact(source, hub.ADAPTER, [hub.TOKENIZER_CONFIG])
        if directory and not (directory / WEIGHTS).is_file():
            raise CtxToLoraError(
                f"{directory} has no {WEIGHTS}. If its weights are in adapter_model.bin, that is a pickle, "
                "which is not "
                'read. If you trust it, convert it in its directory with: python -c "import torch, safetensors.torch '
                f"as st; st.save_file(torch.load('adapter_model.bin', 'cpu', weights_only=True), '{WEIGHTS}')\""
            )
        if directory is None:
            raise CtxToLoraError(
                f"There is no adapter in {source}: expected a directory with {PEFT_CONFIG} and {WEIGHTS}. "
                "Make one with `ctx-to-lora internalize` or `ctx-to-lora sft`."
            )
        config = read_json(directory / PEFT_CONFIG)
        try:
            require_types(config, _PEFT_TYPES)
            weights = _read_peft_weights(directory, config)
            if (directory / PROVENANCE).exists():
                stored = read_json(directory / PROVENANCE, newest_format=FORMAT_VERSION)
                require_types(stored, _PROVENANCE_TYPES)
                base = parse_dataclass(BaseIdentity, stored["base"])
                optional = {key: stored[key] for key in _PROVENANCE_TYPES if key in stored}
                return cls(weights, base, **optional)
        except (KeyError, TypeError, AttributeError, re.error) as error:
            raise CtxToLoraError(
                f"The JSON files in {directory} are damaged ({error}). Save the adapter again."
            ) from error
        return cls(weights, read_base_identity(directory), read_chat_template(directory))


def read_base_identity(directory: Path) -> BaseIdentity:
    """Return the base identity of another tool's adapter. It has a name but no fingerprint."""
    return BaseIdentity(read_json(directory / PEFT_CONFIG).get("base_model_name_or_path") or "an unnamed model")


def read_chat_template(directory: Path) -> str | None:
    """Return the chat template saved with another tool's adapter, from its own file or else the tokenizer config."""
    if (directory / hub.CHAT_TEMPLATE).exists():
        return (directory / hub.CHAT_TEMPLATE).read_text(encoding="utf-8-sig")
    path = directory / hub.TOKENIZER_CONFIG
    template = read_json(path).get("chat_template") if path.exists() else None
    if isinstance(template, list):  # named templates
        defaults = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(defaults, {}).get("template")
    require(isinstance(template, str | None), f"{path} is damaged: its chat_template is not text.")
    return template


def find_adapter_output(directory: str | Path) -> Output:
    """Describe `directory` as an adapter output, including whether this library wrote the adapter in it.

    PEFT leaves the PROVENANCE file in place when it overwrites an adapter, but its config always has a `bias` key.
    """
    directory = Path(directory).expanduser()
    is_ours = "base" in read_marker(directory / PROVENANCE) and "bias" not in read_marker(directory / PEFT_CONFIG)
    patterns = [*hub.ADAPTER_FILES, *hub.ADAPTER_CONFLICTS]
    return Output.from_directory(directory, "an adapter", patterns, hub.ADAPTER_FILES if is_ours else ())


def extract_adapter(
    loras: Loras, base: BaseIdentity, chat_template: str | None = None, shared: SharedFactors | None = None
) -> Adapter:
    """Convert one document's LoRAs to an adapter on the CPU. The factors in `shared` are not copied."""

    def extract_matrix(name: str, side: int) -> Tensor:
        if shared and (name, side) in shared.matrices:
            return shared.matrices[name, side]
        return loras[name][side].detach().squeeze(0).T.to("cpu", torch.float32, copy=True)

    weights = {name: (extract_matrix(name, 0), extract_matrix(name, 1)) for name in loras}
    return Adapter(weights, base, chat_template, shared=shared)


def stack_adapters(adapters: Sequence[Adapter | None], base: Base) -> Loras:
    """Stack `adapters` into one batch. None, a missing module and a lower rank are padded with zeros."""
    stacks = [_convert_adapter(adapter, base) if adapter else {} for adapter in adapters]
    return stacks[0] if len(stacks) == 1 else concatenate_loras(stacks, [1] * len(stacks))


def _convert_adapter(adapter: Adapter, base: Base) -> Loras:
    def convert_factor(key: FactorKey, matrix: Tensor) -> Tensor:
        if adapter.shared:
            return adapter.shared.convert_matrix(key, matrix, base.device, base.dtype)
        return convert_matrix(matrix, base.device, base.dtype)

    return {
        name: Lora(convert_factor((name, 0), a), convert_factor((name, 1), b))
        for name, (a, b) in adapter.weights.items()
    }


def _is_accurate_in_float16(a: Tensor, b: Tensor) -> bool:
    """Whether rounding A [rank, in] and B [out, rank] keeps `B @ A` within MAX_FLOAT16_ERROR, on random inputs."""
    inputs = torch.randn(a.shape[1], 32, generator=torch.Generator().manual_seed(0))
    expected = b @ (a @ inputs)
    actual = b.half().float() @ (a.half().float() @ inputs)
    return bool((actual - expected).norm() <= MAX_FLOAT16_ERROR * expected.norm())


def _read_peft_weights(directory: Path, config: dict[str, Any]) -> dict[str, tuple[Tensor, Tensor]]:
    """Each module's A and B, with PEFT's scale folded into B."""
    tensors, _ = read_tensors(directory / WEIGHTS)
    extras = [key for key in _UNSUPPORTED if config.get(key)]
    extras += [start for start in _REWRITES_BASE if str(config.get("init_lora_weights")).lower().startswith(start)]
    require(
        config.get("peft_type") == "LORA" and tensors and not extras,
        f"{directory} is not a plain LoRA of a base's linear layers ({', '.join(extras[:3]) or 'no LoRA'}).",
    )
    if extras := (["use_dora"] if config.get("use_dora") else []) + [key for key in tensors if not _KEY.fullmatch(key)]:
        raise NotPlainLoraError(
            f"{directory} is not a plain LoRA of a base's linear layers ({', '.join(extras[:3])}). "
            "It can only be exported with --to merged or --to gguf.",
            directory,
        )

    def get_setting(name: str, key: str, exceptions: str) -> Any:
        patterns = (config.get(exceptions) or {}).items()
        matches = (value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", name))
        return next(matches, config.get(key, 8))

    weights = {}
    for name in sorted({_KEY.sub(r"\1", key) for key in tensors}):
        a, b = (tensors.get(f"base_model.model.{name}.lora_{side}.weight") for side in "AB")
        if a is None or b is None:
            raise CtxToLoraError(f"{directory / WEIGHTS} has only one of lora_A and lora_B for {name}. Save it again.")
        rank = get_setting(name, "r", "rank_pattern")
        alpha = get_setting(name, "lora_alpha", "alpha_pattern")
        require(
            a.ndim == b.ndim == 2 and len(a) == b.shape[1] == rank,
            f"{name} in {directory} is not of the rank {rank!r} that {PEFT_CONFIG} gives. Save the adapter again.",
        )
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        used = a.any(1) | (torch.arange(rank) == 0)  # version 0.1.0 padded every module to one rank
        weights[name] = (a[used].float(), b[:, used].float() * scale)
    return weights
