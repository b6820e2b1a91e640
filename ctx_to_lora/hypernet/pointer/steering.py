"""The LoRAs that are the same for all documents. They turn the base's upper layers into a question encoder."""

import torch
from torch import Tensor, nn

from ctx_to_lora.hypernet.config import PointerConfig
from ctx_to_lora.model.base import PROJECTIONS, Base, module_name
from ctx_to_lora.model.lora import Lora, Loras

STEERING_RATE = 0.5  # the factors are learnt this much faster than the encoder
POOLED_WIDTH = 192  # of the attention values that each query layer pools, at least
CANCELLED_QUERY_SHARE = 0.99  # not all: a base that normalizes its queries would divide by zero


class Steering(nn.Module):
    """Each factor is learnt in units of its module's typical input or output, which calibration measures.

    In a query layer, a few pooling heads average the question's words, and `o_proj` writes a code of that
    average into the residual stream. The last columns of that layer's `q_proj` and `o_proj` LoRAs start as that.
    """

    scales: Tensor  # [modules, 2]: the multipliers of A and of B

    def __init__(self, config: PointerConfig, base: Base, code_size: int) -> None:
        super().__init__()
        self.base = base
        self.pooled_width = get_pooled_width(base)
        query_layers = config.layers or []
        layers = range(min(query_layers[0], max(base.depth - config.steering_layers, 0)), base.depth)
        ranks = {module_name(layer, name): config.steering_rank for layer in layers for name in PROJECTIONS}
        for name in ("gate_proj", "up_proj", "down_proj"):
            del ranks[module_name(base.depth - 1, name)]
        for layer in query_layers:
            ranks[module_name(layer, "q_proj")] += self.pooled_width
            ranks[module_name(layer, "k_proj")] *= 2
            ranks[module_name(layer, "v_proj")] *= 4
            ranks[module_name(layer, "o_proj")] += code_size + 2 * config.steering_rank
        self.targets = list(ranks)
        shapes = [(*base.linears[name].weight.shape, rank) for name, rank in ranks.items()]
        self.a = nn.ParameterList(torch.randn(size, rank) / size**0.5 / STEERING_RATE for _, size, rank in shapes)
        self.b = nn.ParameterList(torch.zeros(rank, size) for size, _, rank in shapes)
        self.register_buffer("scales", torch.full((len(ranks), 2), STEERING_RATE))

    def forward(self) -> Loras:
        factors = zip(self.targets, self.a, self.b, self.scales, strict=True)
        return {name: Lora(a[None] * scale[0], b[None] * scale[1]) for name, a, b, scale in factors}

    def initialize_pooling(self, layer: int, to_code: Tensor, to_output: Tensor) -> None:
        """Make the pooling heads of `layer` attend almost evenly, and add their values' code to the output.

        Args:
            layer: The index of a query layer.
            to_code: [pooled width, code size], from the first values of `v_proj` to their code.
            to_output: [code size, hidden], from a code to what `o_proj` adds.
        """
        base = self.base
        queries = base.linears[module_name(layer, "q_proj")].weight.float()
        columns = torch.eye(len(queries), device=base.device)
        first_heads = columns.view(base.config.num_key_value_heads, -1, base.kernel_spec.head_dim, len(queries))[:, 0]
        selection = first_heads.flatten(0, 1)[: self.pooled_width]
        self._set_last_columns(
            module_name(layer, "q_proj"), -CANCELLED_QUERY_SHARE * (selection @ queries).T, selection
        )
        self._set_last_columns(module_name(layer, "o_proj"), selection.T @ to_code, to_output)

    def _set_last_columns(self, name: str, a: Tensor, b: Tensor) -> None:
        index = self.targets.index(name)
        a = a / self.scales[index, 0]
        b = b / self.scales[index, 1]
        balance = (b.norm() / a.norm()).sqrt()
        self.a[index][:, -len(b) :] = a * balance
        self.b[index][-len(b) :] = b / balance


def get_pooled_width(base: Base) -> int:
    """The total width of the values that one query layer's pooling heads read."""
    return base.kernel_spec.head_dim * min(
        base.config.num_key_value_heads, -(-POOLED_WIDTH // base.kernel_spec.head_dim)
    )
