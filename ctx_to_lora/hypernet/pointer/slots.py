"""Writing keys and tokens into the neurons of the base's last MLP.

Far below zero, the activation function is nearly an exponential. So a neuron whose gate is `query . key` less a large
offset, and whose output is a token's direction, is one term of a softmax's numerator. The final norm divides by the
sum. If every slot's logit is below zero, their sum is too small to matter, and the base answers as it would have.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctx_to_lora.errors import require_choice
from ctx_to_lora.model.base import Base, module_name
from ctx_to_lora.model.lora import Lora, Loras

LOGIT_OFFSET = 15.0  # a slot's logit is `query . key + LOGIT_OFFSET`; the base's own prediction has logit zero
MAX_LOGIT = 12.0  # training keeps logits below this, where the activation stops being monotonic
GATES_AT_ZERO_LOGIT = {"silu": -18.0, "gelu_pytorch_tanh": -4.4}
ACTIVATION_AT_ZERO_LOGIT = 1e-3  # of a neuron, with `up_proj`'s factor; it keeps all factors within float16
TOKEN_LOGIT_GAIN = 15.0  # what a slot with logit zero adds to its token's logit in the base's output
VALUE_SCALE = 1e3  # of `down_proj`'s B, for the same reason
REFITTED_NEURONS = 256
REFIT_RATE = 0.1


class SlotLayer(nn.Module):
    """The least important neurons become slots. The most important are refitted, to make up for the loss."""

    query_basis: Tensor  # [hidden, rank]: whitens the MLP's input
    unit_key: Tensor  # [rank]: its product with any query is about one
    neuron_order: Tensor  # [MLP width]: the least important first
    embedding_mean: Tensor  # [hidden]
    embedding_basis: Tensor  # [hidden, rank]: whitens the output embeddings
    output_basis: Tensor  # [rank, hidden]: from a token's code to a direction that raises its logit
    output_scale: Tensor  # []: the root mean square of the last layer's output

    def __init__(self, base: Base, rank: int, slot_count: int) -> None:
        super().__init__()
        hidden_size = base.config.hidden_size
        neuron_count = base.config.intermediate_size
        activation_name = getattr(base.config, "hidden_activation", None) or base.config.hidden_act
        require_choice("For hypernet=pointer, the base's activation", activation_name, list(GATES_AT_ZERO_LOGIT))
        self.gate_at_zero = GATES_AT_ZERO_LOGIT[activation_name]
        gate = torch.tensor(self.gate_at_zero, dtype=torch.float64, device="cpu")
        self.activation_at_zero = float(base.decoder.layers[-1].mlp.act_fn(gate))
        self.base = base
        self.slot_count = slot_count
        self.targets = [module_name(base.depth - 1, name) for name in ("gate_proj", "up_proj", "down_proj")]
        self.register_buffer("query_basis", torch.zeros(hidden_size, rank))
        self.register_buffer("unit_key", torch.zeros(rank))
        self.register_buffer("neuron_order", torch.arange(neuron_count))
        self.register_buffer("embedding_mean", torch.zeros(hidden_size))
        self.register_buffer("embedding_basis", torch.zeros(hidden_size, rank))
        self.register_buffer("output_basis", torch.zeros(rank, hidden_size))
        self.register_buffer("output_scale", torch.zeros(()))
        self.refit = nn.Parameter(torch.zeros(2, min(REFITTED_NEURONS, neuron_count - slot_count), rank))

    def compute_queries(self, mlp_inputs: Tensor) -> Tensor:
        return mlp_inputs.float() @ self.query_basis

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """[..., rank]: whitened output embeddings."""
        return (self.base.model.lm_head.weight[ids].float() - self.embedding_mean) @ self.embedding_basis

    def forward(self, keys: Tensor, ids: Tensor) -> Loras:
        """The MLP's LoRAs for G documents, from `keys` [G, slots, rank] and token `ids` [G, slots]; -1 is unused."""
        gate_name, up_name, down_name = self.targets
        is_used = (ids >= 0)[..., None]

        # The columns of `query_basis` are orthogonal, so this cancels the neurons' own gates within its span.
        own_gates = self.base.linears[gate_name].weight[self.neuron_order[: self.slot_count]].float()
        own_gates = own_gates @ self.query_basis / self.query_basis.square().sum(0)
        gates = keys.where(is_used, -LOGIT_OFFSET * self.unit_key) * (-self.gate_at_zero / LOGIT_OFFSET) - own_gates
        codes = self.embed_tokens(ids.clamp(min=0))
        values = is_used * codes / codes.square().sum(-1, keepdim=True)
        values = values * (TOKEN_LOGIT_GAIN * self.output_scale / ACTIVATION_AT_ZERO_LOGIT / VALUE_SCALE)
        ups = is_used * (ACTIVATION_AT_ZERO_LOGIT / self.activation_at_zero)

        refit_gates, refit_values = self.refit
        refit_values = refit_values * (self.output_scale * REFIT_RATE / VALUE_SCALE)
        to_unit = (self.query_basis @ self.unit_key)[None, :, None]
        return {
            gate_name: Lora(self.query_basis[None], self._scatter(gates, REFIT_RATE * refit_gates).mT),
            up_name: Lora(to_unit, self._scatter(ups, ups.new_zeros(len(refit_gates), 1)).mT),
            down_name: Lora(self._scatter(values, refit_values), VALUE_SCALE * self.output_basis[None]),
        }

    def _scatter(self, slots: Tensor, refitted: Tensor) -> Tensor:
        """[G, MLP width, n] in the base's order of neurons, from `slots` [G, slots, n] and `refitted` [refitted, n]."""
        slots = F.pad(slots, (0, 0, 0, len(self.neuron_order) - self.slot_count - len(refitted)))
        return torch.cat([slots, refitted.expand(len(slots), -1, -1)], 1)[:, self.neuron_order.argsort()]
