"""Calling one transformers decoder layer with packed attention and adapters, eagerly or through torch.compile."""

from typing import Any

import torch
import torch.fx.experimental._config
from torch import Tensor, nn

from ctx_to_lora.model.attention import LayerAttention
from ctx_to_lora.model.linear import Scope

Rotary = tuple[Tensor, Tensor]  # the cosines and sines of each position

# Each set of adapted projections needs a graph, with and without gradients, for one document and for several.
MAX_GRAPH_COUNT = 64


def _call_layer(layer: nn.Module, hidden: Tensor, rotary: Rotary, attention: LayerAttention) -> Tensor:
    return layer(hidden, position_embeddings=rotary, ctx_attention=attention)


def run_layer_at(
    indices: Tensor, layer: Any, hidden: Tensor, rotary: Rotary, attention: LayerAttention, scope: Scope
) -> Tensor:
    """Return the layer's output for the tokens at `indices`. Its MLP is run on no other token."""
    with scope.activate():
        attended, _ = layer.self_attn(layer.input_layernorm(hidden), rotary, None, ctx_attention=attention)
        hidden, attended = (x.index_select(1, indices) for x in (hidden, attended))
        if not hasattr(layer, "pre_feedforward_layernorm"):
            hidden = hidden + attended
            return hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        hidden = hidden + layer.post_attention_layernorm(attended)  # Gemma normalizes each block's output too
        return hidden + layer.post_feedforward_layernorm(layer.mlp(layer.pre_feedforward_layernorm(hidden)))


class LayerRunner:
    def __call__(
        self, layer: nn.Module, hidden: Tensor, rotary: Rotary, attention: LayerAttention, scope: Scope
    ) -> Tensor:
        # The scope is entered here, so a layer that the backward pass recomputes gets the same adapters.
        with scope.activate():
            return _call_layer(layer, hidden, rotary, attention)


class CompiledLayerRunner(LayerRunner):
    def __init__(self, options: dict[str, Any]) -> None:
        self._call_compiled_layer = torch.compile(_call_layer, dynamic=True, **options)

    def __call__(
        self, layer: nn.Module, hidden: Tensor, rotary: Rotary, attention: LayerAttention, scope: Scope
    ) -> Tensor:
        if scope.captured_inputs:  # returning intermediate values would prevent their fusion, and need more graphs
            return super().__call__(layer, hidden, rotary, attention, scope)
        with (
            scope.activate(),
            torch._dynamo.config.patch(recompile_limit=MAX_GRAPH_COUNT, specialize_float=True),
            # Otherwise two sizes that happen to be equal in the first pack are assumed equal in all packs.
            torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return self._call_compiled_layer(layer, hidden, rotary, attention)
