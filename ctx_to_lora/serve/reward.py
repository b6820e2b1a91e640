"""A reward model, which ranks the answers of `best_of`."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForSequenceClassification

from ctx_to_lora import hub
from ctx_to_lora.data import ChatFormat
from ctx_to_lora.data.tokenization.template import Message, build_messages
from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.model.base import Base


class RewardModel:
    """A sequence classifier with one output and a chat template, on the base's device."""

    def __init__(self, name: str, base: Base) -> None:
        self._chat = ChatFormat.from_pretrained(name, answer_space=False)
        require(self._chat.template.source, f"{name} has no chat template. Name a reward model that reads chats.")
        directory = hub.locate_model(name)
        try:
            self._model, report = AutoModelForSequenceClassification.from_pretrained(
                directory,
                dtype=base.dtype,
                device_map=base.device,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except (OSError, ValueError) as error:
            raise CtxToLoraError(f"Cannot load the reward model {name}: {str(error).splitlines()[0]}") from error
        require(
            not report["missing_keys"] and self._model.config.num_labels == 1,
            f"{name} is not a reward model. Name a sequence classifier with one output.",
        )
        # Our encoding ends at the end-of-turn token, but the model was trained on the template's full output.
        probe = build_messages("?", "!")
        self._tail = self._chat.tokenizer.apply_chat_template(probe)["input_ids"][len(self._encode_messages(probe)) :]

    @torch.no_grad()
    def __call__(self, messages: Sequence[Message], answers: Sequence[str]) -> list[float]:
        """Return each answer's reward. A chat that exceeds the model's context length is truncated from the start."""
        rewards = []
        for answer in answers:
            ids = self._encode_messages([*messages, {"role": "assistant", "content": answer}]) + self._tail
            kept = torch.tensor([ids[-(self._chat.max_positions or len(ids)) :]], device=self._model.device)
            rewards.append(float(self._model(kept).logits))
        return rewards

    def _encode_messages(self, messages: Sequence[Message]) -> list[int]:
        return self._chat.encode_chats([messages]).ids.values.tolist()
