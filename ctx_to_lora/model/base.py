"""The frozen base: an unmodified transformers model, run layer by layer over a packed layout."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from ctx_to_lora import hub
from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.model.attention import (
    IMPLEMENTATION,
    Attention,
    KernelSpec,
    PackedAttention,
    Settings,
    register_attention,
)
from ctx_to_lora.model.attention_backends import Backend, list_backends, select_backend
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.model.device import copy_to_device
from ctx_to_lora.model.layer_runner import CompiledLayerRunner, LayerRunner, run_layer_at
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.linear import FrozenLinear, Scope, has_cpu_bfloat16
from ctx_to_lora.model.lora import Routing

MODEL_TYPES = ("gemma2", "gemma3_text", "llama", "mistral", "qwen2", "qwen3")
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", *MLP_PROJECTIONS)
PREPACK_BYTES = 2**30  # a larger base keeps one copy of its weights on the CPU


@dataclass(frozen=True)
class BaseIdentity:
    """Identifies the base that an adapter or a checkpoint belongs to."""

    name: str
    fingerprint: str | None = None  # of the weights; adapters from other tools have none

    def require_same(self, other: "BaseIdentity", what: str) -> None:
        """Raise unless `other` is the same base. `what` is the subject of the error message.

        Fingerprints are compared if both are known, so a copy in another directory matches. Otherwise names are.
        """
        known = self.fingerprint and other.fingerprint
        same = self.fingerprint == other.fingerprint if known else self.name == other.name
        changed = ", whose weights have changed since" if self.name == other.name else ""
        require(
            same,
            f"{what} was made for the base {self.name}, but the loaded base is {other.name}{changed}. "
            "Use it with the base that it was made for.",
        )


class Base:
    """A frozen causal language model that runs packed sequences with per-document LoRAs.

    Args:
        model: A transformers model. It is frozen in place, and its attention and linear layers are replaced.
        name: Its Hub id or directory.
        attention: The attention backend: "auto", "flash", "flex" or "portable".
    """

    def __init__(self, model: Any, name: str, attention: str = "auto") -> None:
        _require_supported(model.config, name)
        register_attention()
        model.set_attn_implementation(IMPLEMENTATION)
        self.model = model.eval().requires_grad_(False)
        self.config = model.config
        self.decoder = model.model
        self.depth = len(model.model.layers)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.identity = BaseIdentity(name, hash_weights(sorted(model.named_parameters())))
        self.attention = list_backends(attention, self.device, self.dtype)  # the candidates, fastest first
        self._selected_backends: dict[bool, Backend] = {}  # by whether gradients are enabled
        self.layer_settings = [Settings.from_module(layer.self_attn) for layer in self.decoder.layers]
        self.logit_cap: float | None = getattr(self.config, "final_logit_softcapping", None)
        self.compiled = False
        self._layer_runner = LayerRunner()
        prepack = sum(weight.nbytes for weight in model.parameters()) <= PREPACK_BYTES
        self.linears: dict[str, FrozenLinear] = {}
        for path, module in list(model.named_modules()):
            if isinstance(module, nn.Linear):
                self.linears[path] = FrozenLinear(module, path, prepack)
                model.set_submodule(path, self.linears[path])

    @classmethod
    def load(cls, config: ModelConfig) -> "Base":
        """Load safetensors weights from a directory or the Hub. Code and pickles in a repository are never run.

        Args:
            config: The model's name, device, dtype and attention backend.
        """
        device = resolve_device(config.device)
        local_path = Path(config.name).expanduser()
        name = str(local_path.resolve()) if local_path.is_dir() else config.name
        try:
            config_directory = hub.locate_model(name, [hub.MODEL.marker])
            _require_supported(AutoConfig.from_pretrained(config_directory, trust_remote_code=False), name)
            model, loading_info = AutoModelForCausalLM.from_pretrained(
                hub.locate_model(name),
                dtype=_resolve_dtype(config.dtype, device),
                device_map=device,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except CtxToLoraError:
            raise
        except (OSError, ValueError) as error:
            raise CtxToLoraError(
                f"Cannot load the model {config.name}. It needs a config.json and weights in the safetensors format. "
                f"({str(error).splitlines()[0]})"
            ) from error
        missing = sorted(loading_info["missing_keys"])
        require(not missing, f"The model {config.name} lacks weights such as {missing[:3]}. Download it again.")
        base = cls(model, name, config.attention)
        if config.compile_layers:
            base.compile_layers()
        return base

    def to_tensor(self, array: np.ndarray) -> Tensor:
        """Copy a NumPy array to the base's device.

        Args:
            array: The array to copy. On the CPU, the tensor shares its memory.
        """
        return copy_to_device(array, self.device)

    def prepare_inputs(self, layout: Layout) -> tuple[Tensor, PackedAttention]:
        """Return the first two arguments of `run`: the embeddings [1, R, hidden] and the attention.

        Args:
            layout: The R packed tokens.
        """
        backend = self.select_attention_backend(backward=torch.is_grad_enabled())
        return self.decoder.embed_tokens(self.to_tensor(layout.ids)[None]), backend(layout, self.device)

    def select_attention_backend(self, backward: bool) -> Backend:
        """Return the first candidate backend that matches portable attention. The check runs on first use.

        Args:
            backward: Whether the gradients are checked too. Inference passes False, so it compiles no backward kernel.
        """
        if backward not in self._selected_backends:
            self._selected_backends[backward] = select_backend(self.attention, self.kernel_spec, backward)
        return self._selected_backends[backward]

    @cached_property
    def kernel_spec(self) -> KernelSpec:
        return KernelSpec(
            device=self.device,
            dtype=self.dtype,
            head_count=self.config.num_attention_heads,
            kv_head_count=self.config.num_key_value_heads,
            head_dim=self.decoder.layers[0].self_attn.head_dim,
            scale=self.layer_settings[0].scale,
            softcap=self.layer_settings[0].softcap,
            has_window=any(settings.window for settings in self.layer_settings),
        )

    def run(
        self,
        hidden: Tensor,
        attention: Attention,
        routing: Routing | None = None,
        *,
        layers: Iterable[int] | None = None,
        captured_inputs: dict[str, list[Tensor]] | None = None,
        recompute: bool = False,
        output_indices: np.ndarray | None = None,
    ) -> Tensor:
        """Run decoder layers and return their output, without the final norm.

        Args:
            hidden: The input hidden states [B, T, hidden].
            attention: The attention pattern, from `prepare_inputs`.
            routing: The LoRAs to apply, and the tokens that each applies to.
            layers: The indices of the layers to run. None runs all of them.
            captured_inputs: Maps module names to lists, to which those modules' inputs are appended.
            recompute: Enables activation checkpointing: only each layer's input is kept for the backward pass.
            output_indices: The tokens to return, in the order of their groups. The last MLP is run on these alone.
        """
        layers = list(range(self.depth) if layers is None else layers)
        compute_rotary = cache(partial(self.decoder.rotary_emb, hidden, attention.positions))
        for index in layers:
            run_layer: Callable[..., Tensor] = self._layer_runner
            mlp_routing = routing
            if output_indices is not None and index == layers[-1]:
                run_layer = partial(run_layer_at, self.to_tensor(output_indices))
                mlp_routing = routing.select_tokens(output_indices) if routing else None
            # Gemma-3 has one set of rotary frequencies for its sliding layers, and another for the rest.
            layer_type = [self.config.layer_types[index]] if self.config.model_type == "gemma3_text" else []
            arguments = (
                self.decoder.layers[index],
                hidden,
                compute_rotary(*layer_type),
                attention.bind_layer(self.layer_settings[index], self.kernel_spec),
                self._create_scope(index, routing, mlp_routing, captured_inputs or {}),
            )
            hidden = checkpoint(run_layer, *arguments, use_reentrant=False) if recompute else run_layer(*arguments)
        return hidden

    def _create_scope(
        self,
        layer_index: int,
        attention_routing: Routing | None,
        mlp_routing: Routing | None,
        captured_inputs: dict[str, list[Tensor]],
    ) -> Scope:
        scope = Scope()
        for projection in PROJECTIONS:
            name = module_name(layer_index, projection)
            routing = mlp_routing if projection in MLP_PROJECTIONS else attention_routing
            if routing and name in routing.loras:
                scope.loras[projection] = routing.route(name, self.dtype)
            if name in captured_inputs:
                scope.captured_inputs[projection] = captured_inputs[name]
        return scope

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return float32 logits, with Gemma-2's final soft cap applied.

        Args:
            hidden: The last layer's output [..., hidden], before the final norm.
        """
        return apply_softcap(self.compute_raw_logits(hidden), self.logit_cap)

    def compute_raw_logits(self, hidden: Tensor) -> Tensor:
        """Return logits in the base's dtype, without the soft cap.

        Args:
            hidden: The last layer's output [..., hidden], before the final norm.
        """
        with Scope().activate():
            return self.model.lm_head(self.decoder.norm(hidden))

    def compile(self) -> None:
        """Fuse each norm, and the loss, into one kernel. They compile on first use, once for any token count."""
        self.compiled = True
        for module in self.decoder.modules():
            if type(module) is type(self.decoder.norm):
                module.compile(dynamic=True)

    @property
    def has_compiled_layers(self) -> bool:
        """Whether `compile_layers` has been called."""
        return isinstance(self._layer_runner, CompiledLayerRunner)

    def compile_layers(self, **options: Any) -> None:
        """Compile each decoder layer with its adapters, on first use and for any number of tokens and documents.

        Layers whose adapters are on the same projections share a graph.

        Args:
            options: Further arguments of `torch.compile`, such as `backend` or `fullgraph`.
        """
        self._layer_runner = CompiledLayerRunner(options)


def apply_softcap(logits: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(logits.float() / cap) if cap else logits.float()


def module_name(layer: int, projection: str) -> str:
    """Return the full module name of a projection, such as "model.layers.3.mlp.down_proj".

    Args:
        layer: The decoder layer's index.
        projection: The projection's short name, such as "down_proj" or "q_proj".
    """
    block = "mlp" if projection in MLP_PROJECTIONS else "self_attn"
    return f"model.layers.{layer}.{block}.{projection}"


def parse_layer_index(name: str) -> int:
    return int(name.split(".")[2])


def checked_layers(key: str, layers: Sequence[int], depth: int) -> list[int]:
    """Validate layer indices, and return them sorted, distinct and non-negative.

    Args:
        key: The config key to name in the error message.
        layers: The layer indices. Negative ones count from the last layer.
        depth: The number of layers in the model.
    """
    require(
        layers and all(-depth <= layer < depth for layer in layers),
        f"{key} is {list(layers)}, but the model's layers are 0 to {depth - 1}.",
    )
    return sorted({layer % depth for layer in layers})


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise CtxToLoraError(f"The device {name!r} is not available here. Use auto or cpu.") from error


def _resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and has_cpu_bfloat16()
    return torch.bfloat16 if native else torch.float32


def _require_supported(config: Any, name: str) -> None:
    require(
        config.model_type in MODEL_TYPES,
        f"{name} is a {config.model_type} model. Choose a base of type {', '.join(MODEL_TYPES)}.",
    )
    require(
        not getattr(config, "use_bidirectional_attention", False),
        f"{name} sets use_bidirectional_attention. Choose a causal language model.",
    )


def hash_weights(weights: Iterable[tuple[str, Tensor]]) -> str:
    """Hash about 256 values of each weight, in the given order. Rounding to bfloat16 makes it dtype-independent."""
    digest = hashlib.sha256()
    for name, weight in weights:
        sample = weight.flatten()[:: (weight.numel() // 256) | 1].to("cpu", torch.bfloat16)
        digest.update(f"{name}{tuple(weight.shape)}".encode() + sample.float().numpy().tobytes())
    return digest.hexdigest()[:16]
