"""A `pytorch_model.bin` with random weights, pickled under the names that Doc-to-LoRA's has."""

import sys
from collections import OrderedDict
from dataclasses import dataclass
from types import ModuleType
from unittest import mock

import torch
from peft import LoraConfig

from tests.hypernet.perceiver.reference import PERCEIVER

SIZES = {"down_proj": (128, 64), "q_proj": (64, 64), "v_proj": (64, 32)}  # of the tiny bases: inputs, outputs


@dataclass
class Recipe:
    kind: str = "per_layer_activations"
    modules: tuple[str, ...] = ("down_proj",)
    layers: int = 4
    hidden: int = 64
    width: int = 16
    rank: int = 3
    latents: int = 5
    blocks: int = 2
    self_attention: int = 0
    pre_head: int | None = 1
    per_layer: bool = True
    use_bias: bool | None = True
    alpha: float = 2.5
    exit_layer: int = 2
    encoder: str | None = None
    quantized: bool = False
    module_path: str = "ctx_to_lora.modeling.hypernet"
    key_prefix: str = ""

    @property
    def sizes(self):
        return {module: SIZES[module] for module in self.modules}


def list_shapes(recipe, sizes):
    layers = recipe.layers
    hidden = recipe.hidden
    d = recipe.width
    rank = recipe.rank
    queries = len(sizes) * rank * (1 if recipe.kind == "per_layer_activations" else layers)

    def list_mlp_shapes(name, width):
        wide = {f"{name}.{part}_proj.weight": (4 * width, width) for part in ("gate", "up")}
        return wide | {f"{name}.down_proj.weight": (d, 4 * width)}

    def list_layer_shapes(name, cross):
        norms = ["input_latents", "post_attention", "pre_ff", "post_ff"] + ["input_context"] * cross
        attention = {"q": (2048, d), "k": (512, d), "v": (512, d), "o": (d, 2048)}
        return (
            {f"{name}.{norm}_layernorm.weight": (d,) for norm in norms}
            | {f"{name}.self_attn.{part}_proj.weight": shape for part, shape in attention.items()}
            | list_mlp_shapes(f"{name}.mlp", d)
        )

    found = list_mlp_shapes("modality_projection", hidden) | list_layer_shapes("decoder.layers.0", True)
    found |= {"encoder.latents_q": (recipe.latents, d), "decoder.latents_q": (queries, d)}
    found |= {"encoder.layernorm.weight": (d,), "decoder.layernorm.weight": (d,)}
    for i in range(recipe.blocks * (1 + recipe.self_attention)):
        found |= list_layer_shapes(f"encoder.layers.{i}", i % (1 + recipe.self_attention) == 0)
    found = {PERCEIVER + name: shape for name, shape in found.items()}

    norm = ((d,), (d,))
    if recipe.per_layer:
        up = ((layers, d, 4 * d), (1, layers, 1, 1, 4 * d))
        down = ((layers, 4 * d, d), (1, layers, 1, 1, d))
        parts = {"layers.0": norm, "layers.1": up, "layers.3": down, "layers.4": norm}
    else:
        parts = {"mlp.0": norm, "mlp.2": ((4 * d, d), (4 * d,)), "mlp.5": ((d, 4 * d), (d,)), "mlp.6": norm}
    for p in range(4 if recipe.pre_head is None else recipe.pre_head):
        for part, (weight, bias) in parts.items():
            found |= {f"layers.{p}.{part}.weight": weight, f"layers.{p}.{part}.bias": bias}
    widest = max(map(sum, sizes.values()))
    found["head.weight"] = (layers, d, widest) if len(sizes) == 1 else (layers, len(sizes), d, widest)
    for module, widths in sizes.items():
        for side, width in zip("AB", widths, strict=True):
            found |= {f"scaler_{side}.{module}": (1, layers, rank, 1), f"bias_{side}.{module}": (layers, rank, width)}
    return found


def sample_tensors(recipe):
    generator = torch.Generator().manual_seed(0)

    def sample_tensor(name, shape):
        values = torch.randn(shape, generator=generator)
        if name.startswith("scaler") or (len(shape) == 1 and name.endswith("weight")):
            return 1 + 0.3 * values
        return values if name.endswith("latents_q") else values / shape[-1] ** 0.5

    return {name: sample_tensor(name, shape) for name, shape in list_shapes(recipe, recipe.sizes).items()}


def save_checkpoint(path, base, recipe, edit=lambda content: None):
    """Returns the tensors. `edit` may change the content before it is written."""
    modules = {"ctx_to_lora.modeling": ModuleType("ctx_to_lora.modeling")}

    def build_record(module, name, **fields):
        cls = type(name, (), {"__module__": module})
        setattr(modules.setdefault(module, ModuleType(module)), name, cls)
        instance = cls()
        vars(instance).update(fields)
        return instance

    aggregator = build_record(
        "ctx_to_lora.modeling.aggregator",
        "AggregatorConfig",
        aggregator_type="perceiver",
        num_layers=recipe.layers,
        num_modules=len(recipe.modules),
        num_extra_modules=0,
        output_size=recipe.width,
        feature_size=recipe.hidden,
        lora_r=recipe.rank,
        per_rank_gen=True,
        n_latent_queries=recipe.latents,
        num_blocks=recipe.blocks,
        num_self_attn_per_block=recipe.self_attention,
        shared_weights=False,
        layer_to_layer_ctx_encoder=recipe.kind == "per_layer_activations",
    )
    hypernet = build_record(
        recipe.module_path,
        "HypernetConfig",
        latent_size=recipe.width,
        per_rank_gen=True,
        per_layer_processing=recipe.per_layer,
        num_pre_head_layers=recipe.pre_head,
        dropout_rate=0.0,
        lora_config=LoraConfig(
            r=recipe.rank, lora_alpha=recipe.alpha, target_modules=list(recipe.modules), task_type="CAUSAL_LM"
        ),
        extra_modules=None,
        layer_indices=torch.arange(recipe.layers),
        feature_sizes=tuple({module: pair[side] for module, pair in recipe.sizes.items()} for side in (0, 1)),
        aggregator_config=aggregator,
        **({} if recipe.use_bias is None else {"use_bias": recipe.use_bias}),
    )
    encoder = build_record(
        "ctx_to_lora.configs",
        "CtxEncoderArguments",
        ctx_encoder_model_name_or_path=recipe.encoder,
        ctx_encoder_type=recipe.kind,
        layer_idx=recipe.exit_layer,
        quantize_ctx_encoder=recipe.quantized,
        ctx_encoder_last_layer=None,
    )
    tensors = sample_tensors(recipe)
    content = OrderedDict({recipe.key_prefix + name: tensor for name, tensor in tensors.items()})
    content.update(base_model_name_or_path=str(base), hypernet_config=hypernet, ctx_encoder_args=encoder)
    edit(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    with mock.patch.dict(sys.modules, modules), mock.patch("torch.serialization.location_tag", lambda _: "cuda:0"):
        torch.save(content, path)
    return tensors
