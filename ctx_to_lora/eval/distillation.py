"""The context distillation baseline: gradient descent on one document's self-generated QAs."""

import numpy as np
import torch

from ctx_to_lora.context_model import ContextModel
from ctx_to_lora.data.tokenization.chunks import cut_text
from ctx_to_lora.eval.likelihood import compute_sequence_losses
from ctx_to_lora.hypernet.config import PointerConfig
from ctx_to_lora.model.adapter import Adapter, extract_adapter
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.model.lora import Lora, Loras
from ctx_to_lora.selfgen.config import SelfgenConfig
from ctx_to_lora.selfgen.local import LocalBackend
from ctx_to_lora.selfgen.passages import count_bytes
from ctx_to_lora.selfgen.qa_generation import GeneratedQA, QAGenerator
from ctx_to_lora.selfgen.shards import align_logprobs
from ctx_to_lora.selfgen.sources import Text
from ctx_to_lora.top_k import TopKLogprobs

SELFGEN = SelfgenConfig(rounds=1, lookups=8, clozes=4, summary=False, max_question_tokens=28, max_answer_tokens=48)
STEP_QAS = 8


def distill_adapter(model: ContextModel, text: str, steps: int, lr: float) -> Adapter:
    """Train a LoRA with the hypernetwork's modules and rank. It never sees the evaluation questions."""
    base = model.base
    examples = [qa for _, qas in generate_examples(model, text) for qa in qas]
    loras = _initialize_loras(model)
    if examples:
        sequences = model.chat.encode_qas([e.prompt for e in examples], [e.response for e in examples])
        masks = np.split(sequences.loss, sequences.ids.offsets[1:-1])
        teachers = [
            align_logprobs(ids[mask].tolist(), example.scores, SELFGEN.top_k)
            for ids, mask, example in zip(sequences.ids, masks, examples, strict=True)
        ]
        optimizer = torch.optim.Adam([m for lora in loras.values() for m in lora], lr)
        rng = np.random.default_rng(0)
        for _ in range(steps):
            rows = rng.permutation(len(examples))[:STEP_QAS]
            teacher = TopKLogprobs(*map(base.to_tensor, TopKLogprobs.concatenate([teachers[row] for row in rows])))
            optimizer.zero_grad()
            compute_sequence_losses(base, sequences.take(rows), [len(rows)], loras, teacher).mean().backward()
            optimizer.step()
    return extract_adapter(loras, base.identity, model.chat.template.source)


def generate_examples(model: ContextModel, text: str) -> list[tuple[str, list[GeneratedQA]]]:
    """Return each chunk of `text`, with the QAs that the base writes about it."""
    backend = LocalBackend(ModelConfig(model.base.identity.name), model.chat)
    backend.base = model.base
    chunks = cut_text(text, SELFGEN.max_document_bytes, count_bytes)
    examples = QAGenerator(SELFGEN, backend, backend, seed=0).generate_qas([Text(chunk, "") for chunk in chunks])
    return list(zip(chunks, examples, strict=True))


def _initialize_loras(model: ContextModel) -> Loras:
    config = model.hypernet.config
    # A pointer's `rank` is the width of its keys. Only its steering LoRAs are trained by gradient descent.
    rank = config.steering_rank if isinstance(config, PointerConfig) else config.rank
    device = model.base.device
    rng = torch.Generator().manual_seed(0)
    loras = {}
    for name in model.hypernet.targets:
        width_out, width_in = model.base.linears[name].weight.shape
        start = torch.randn(1, width_in, rank, generator=rng) / width_in**0.5, torch.zeros(1, rank, width_out)
        loras[name] = Lora(*(matrix.to(device).requires_grad_() for matrix in start))
    return loras
