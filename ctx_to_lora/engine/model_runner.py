"""The base's forward pass for generation.

A decode step multiplies few tokens, so dispatching operators takes as long as running them. This is the computation of
transformers' decoder layers with about half as many operators, no module calls and no autograd.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx_to_lora.engine.linear_group import FLOAT16_MAX_TOKENS, LinearGroup
from ctx_to_lora.model.attention import Attention, LayerAttention
from ctx_to_lora.model.base import Base, apply_softcap
from ctx_to_lora.model.lora import RoutedLora, Routing, SlicedLora

# Packing takes about as long as it saves in this many steps, so a short run does not pack.
STEPS_BEFORE_PACKING = 128

Norm = Callable[[Tensor], Tensor]
ModuleLoras = Mapping[str, RoutedLora | SlicedLora]  # by module name


class ModelRunner:
    """Runs `base` on packed tokens. If its layers are compiled, it calls those instead of its own."""

    def __init__(self, base: Base) -> None:
        self.base = base
        is_gemma = base.config.model_type.startswith("gemma")
        bind_norm = partial(_bind_norm, is_gemma=is_gemma, eps=base.config.rms_norm_eps)
        self._layers = [_Layer.from_module(layer, bind_norm, is_gemma) for layer in base.decoder.layers]
        self._final_norm = bind_norm(base.decoder.norm)
        self._lm_head = LinearGroup(base.linears["lm_head"])
        self._short_step_count = 0

    @property
    def linear_groups(self) -> list[LinearGroup]:
        return [self._lm_head, *(part for layer in self._layers for part in layer if isinstance(part, LinearGroup))]

    def pack_weights(self) -> None:
        """Make the float16 copies of the weights that speed up steps of few tokens on a CPU."""
        for group in self.linear_groups:
            group.pack_weights()

    def record_step(self, token_count: int) -> None:
        """Count a step of `token_count` tokens, and pack the weights once enough steps would have used them."""
        if token_count <= FLOAT16_MAX_TOKENS:
            self._short_step_count += 1
            if self._short_step_count == STEPS_BEFORE_PACKING:
                self.pack_weights()

    def compute_hidden(self, ids: Tensor, attention: Attention, loras: Routing | ModuleLoras) -> Tensor:
        """Return the last layer's output [T, hidden] for the tokens `ids` [T]. Compiled layers need a `Routing`."""
        base = self.base
        hidden = base.decoder.embed_tokens(ids)
        if isinstance(loras, Routing):
            if base.has_compiled_layers:
                return base.run(hidden[None], attention, loras)[0]
            loras = {name: loras.route(name, base.dtype) for name in loras.loras}
        # Gemma-3 has one set of rotary frequencies for its sliding layers, and another for the rest.
        layer_types = base.config.layer_types if base.config.model_type == "gemma3_text" else [None] * base.depth
        rotaries = {kind: self._compute_rotary(hidden, attention.positions, kind) for kind in set(layer_types)}
        for layer, settings, layer_type in zip(self._layers, base.layer_settings, layer_types, strict=True):
            attend = attention.bind_layer(settings, base.kernel_spec)
            hidden = layer.compute_output(hidden, rotaries[layer_type], attend, loras)
        return hidden

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return the float32 logits [T, vocabulary] of the last layer's output [T, hidden]."""
        [logits] = self._lm_head.compute_outputs(self._final_norm(hidden))
        return apply_softcap(logits, self.base.logit_cap)

    def _compute_rotary(self, hidden: Tensor, positions: Tensor, layer_type: str | None) -> tuple[Tensor, Tensor]:
        """The cosines and sines [T, 1, D]. The first half of the sines is negated, in place of that of each input."""
        cos, sin = self.base.decoder.rotary_emb(hidden, positions, *([layer_type] if layer_type else []))
        first_half, second_half = sin[0, :, None].chunk(2, -1)
        return cos[0, :, None], torch.cat([-first_half, second_half], -1)


class _Layer(NamedTuple):
    """The weights of one decoder layer. A norm that the model family lacks is None."""

    attention_input_norm: Norm
    qkv_proj: LinearGroup
    q_norm: Norm | None
    k_norm: Norm | None
    o_proj: LinearGroup
    attention_output_norm: Norm | None
    mlp_input_norm: Norm
    gate_up_proj: LinearGroup
    activation: Callable[[Tensor], Tensor]
    down_proj: LinearGroup
    mlp_output_norm: Norm | None

    @classmethod
    def from_module(cls, layer: Any, bind_norm: Callable[[Any], Norm], is_gemma: bool) -> "_Layer":
        attention = layer.self_attn
        has_head_norms = hasattr(attention, "q_norm")
        return cls(
            bind_norm(layer.input_layernorm),
            LinearGroup(attention.q_proj, attention.k_proj, attention.v_proj),
            bind_norm(attention.q_norm) if has_head_norms else None,
            bind_norm(attention.k_norm) if has_head_norms else None,
            LinearGroup(attention.o_proj),
            bind_norm(layer.post_attention_layernorm) if is_gemma else None,
            bind_norm(layer.pre_feedforward_layernorm if is_gemma else layer.post_attention_layernorm),
            LinearGroup(layer.mlp.gate_proj, layer.mlp.up_proj),
            layer.mlp.act_fn.forward,
            LinearGroup(layer.mlp.down_proj),
            bind_norm(layer.post_feedforward_layernorm) if is_gemma else None,
        )

    def compute_output(
        self, hidden: Tensor, rotary: tuple[Tensor, Tensor], attend: LayerAttention, loras: ModuleLoras
    ) -> Tensor:
        token_count, _, head_dim = rotary[0].shape
        shape = (1, token_count, -1, head_dim)
        q, k, v = _apply_linears(self.qkv_proj, self.attention_input_norm(hidden), loras)
        q = _apply_rotary(self.q_norm(q.view(shape)) if self.q_norm else q.view(shape), *rotary)
        k = _apply_rotary(self.k_norm(k.view(shape)) if self.k_norm else k.view(shape), *rotary)
        x = attend(q.transpose(1, 2), k.transpose(1, 2), v.view(shape).transpose(1, 2))
        [x] = _apply_linears(self.o_proj, x.reshape(token_count, -1), loras)
        hidden = (self.attention_output_norm(x) if self.attention_output_norm else x).add_(hidden)
        gate, up = _apply_linears(self.gate_up_proj, self.mlp_input_norm(hidden), loras)
        [x] = _apply_linears(self.down_proj, self.activation(gate).mul_(up), loras)
        return (self.mlp_output_norm(x) if self.mlp_output_norm else x).add_(hidden)


def _apply_linears(group: LinearGroup, x: Tensor, loras: ModuleLoras) -> Sequence[Tensor]:
    outputs = group.compute_outputs(x)
    for name, y in zip(group.names, outputs, strict=True):
        if name in loras:
            loras[name].accumulate_update(y, x)
    return outputs


def _apply_rotary(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), signed_sin)


def _bind_norm(module: Any, is_gemma: bool, eps: float) -> Norm:
    weight = 1 + module.weight.float() if is_gemma else module.weight.detach()
    if weight.is_cpu and module.weight.dtype == torch.float32:  # there, `rms_norm` is a sequence of ten operators
        size = len(weight)
        return partial(_divide_by_norm, weight * size**0.5, torch.tensor((size * eps) ** 0.5))
    if weight.dtype == module.weight.dtype:
        return partial(F.rms_norm, normalized_shape=weight.shape, weight=weight, eps=eps)
    return lambda x: F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)


def _divide_by_norm(weight: Tensor, min_norm: Tensor, x: Tensor) -> Tensor:
    return torch.mul(x, weight).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(min_norm))
