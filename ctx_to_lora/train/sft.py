"""Ordinary LoRA fine-tuning: PEFT's layers, with the same forward pass and training loop as a hypernetwork."""

from dataclasses import replace

import peft
import torch
from torch import nn

from ctx_to_lora.data.pack import Pack
from ctx_to_lora.errors import require_choice
from ctx_to_lora.model.adapter import Adapter
from ctx_to_lora.model.base import PROJECTIONS, Base, checked_layers, module_name
from ctx_to_lora.train.config import LoraConfig, TrainConfig
from ctx_to_lora.train.labeled_batch import LabeledBatch
from ctx_to_lora.train.objective import Loss, Objective


class SftObjective(Objective):
    """Fine-tunes a LoRA. PEFT injects its layers into `base`, which is modified in place."""

    def __init__(self, base: Base, lora: LoraConfig, config: TrainConfig) -> None:
        for projection in lora.modules or ():
            require_choice("An entry of lora.modules", projection, PROJECTIONS)
        layers = checked_layers("lora.layers", lora.layers or range(base.depth), base.depth)
        targets = [module_name(layer, projection) for layer in layers for projection in lora.modules or PROJECTIONS]
        # Which chats share a pack, and so a prefix, changes with each epoch, so the activation cache would never hit.
        super().__init__(base, targets, replace(config, cache_gb=0))
        peft.get_peft_model(base.model, peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets))
        self.tuned = {name: base.model.get_submodule(name) for name in targets}
        for layer in self.tuned.values():
            layer.cast_input_dtype_enabled = False  # autocast would only cast the input back
        self.weights = nn.ParameterList(weight for weight in base.model.parameters() if weight.requires_grad)

    def forward(self, pack: Pack) -> Loss:
        answers = LabeledBatch.from_pack(pack, one_adapter=True)
        use_bfloat16 = self.base.dtype == torch.bfloat16
        # The LoRA's weights are float32. Its products are in the base's dtype.
        with torch.autocast(self.base.device.type, torch.bfloat16, enabled=use_bfloat16):
            hidden = self.compute_hidden_states(answers, {})
        return self.compute_loss(answers, hidden, self.get_stored_teacher(pack))

    def to_adapter(self, chat_template: str | None = None) -> Adapter:
        weights = {
            name: (
                layer.lora_A.default.weight.detach().to("cpu", copy=True),
                layer.lora_B.default.weight.detach().cpu() * layer.scaling["default"],
            )
            for name, layer in self.tuned.items()
        }
        return Adapter(weights, self.base.identity, chat_template)
