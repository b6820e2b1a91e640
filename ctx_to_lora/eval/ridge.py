"""A training-free baseline: each `down_proj` is fitted by ridge regression, as in PatchKV (arXiv 2609.39329).

Probe QAs run through the base twice, with the document in the prompt (the teacher) and without it (the student).
Layer by layer, the update is the linear map from the student's `down_proj` input to the difference between the two
residual streams. It is applied before the next layer is fitted, so that layer corrects what remains.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctx_to_lora.context_model import ContextModel
from ctx_to_lora.data import prepend_context
from ctx_to_lora.data.tokenization.targets import REPEAT_PROMPT
from ctx_to_lora.eval.distillation import generate_examples
from ctx_to_lora.eval.likelihood import replace_answer_space
from ctx_to_lora.model.adapter import Adapter, extract_adapter
from ctx_to_lora.model.base import Base, module_name
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Lora, Loras, Routing

Probes = tuple[str, Sequence[tuple[str, str]]]  # a chunk of the document, and prompts with their responses
MIN_NORM_GAIN = 0.1  # damps the inverse of a normalization layer's gain


def solve_ridge(model: ContextModel, text: str, penalty: float) -> Adapter:
    """Return a full-rank update of every `down_proj`. It never sees the questions that will be asked.

    Args:
        model: Only its base and chat format are used.
        text: The document. Its probes are a verbatim repetition and self-generated QAs.
        penalty: The ridge penalty, relative to the mean squared norm of a token's input to `down_proj`.
    """
    probes = [
        (chunk, [(REPEAT_PROMPT, chunk), *((qa.prompt, qa.response) for qa in qas)])
        for chunk, qas in generate_examples(model, text)
    ]
    return fit_probes(model, probes, penalty)


@torch.no_grad()
def fit_probes(model: ContextModel, probes: Sequence[Probes], penalty: float) -> Adapter:
    """`solve_ridge` for the given probes."""
    base = model.base
    teacher_layout, student_layout, teacher_indices, student_indices = _align_probes(model, probes)
    teacher, teacher_attention = base.prepare_inputs(teacher_layout)
    student, student_attention = base.prepare_inputs(student_layout)
    loras: Loras = {}
    for layer in range(base.depth):
        name = module_name(layer, "down_proj")
        captured: dict[str, list[Tensor]] = {name: []}
        teacher = base.run(teacher, teacher_attention, layers=[layer])
        unpatched = base.run(student, student_attention, layers=[layer], captured_inputs=captured)
        inputs = captured[name][0][0, student_indices]
        residuals = teacher[0, teacher_indices] - unpatched[0, student_indices]
        loras[name] = _fit_lora(inputs, _invert_output_norm(base, layer, inputs, residuals), penalty)
        routing = Routing({name: loras[name]}, [len(student_layout.ids)])
        student = base.run(student, student_attention, routing, layers=[layer])
    return extract_adapter(loras, base.identity, model.chat.template.source)


def _align_probes(model: ContextModel, probes: Sequence[Probes]) -> tuple[Layout, Layout, list[int], list[int]]:
    """Lay out both passes, with the token indices of each probe's common suffix: its question and its response."""
    chat = replace_answer_space(model.chat, False)
    teacher_groups = []
    student_groups = []
    for chunk, qas in probes:
        prompts, responses = zip(*qas, strict=True)
        teacher_groups.append(
            list(chat.encode_qas([prepend_context(chunk, prompt) for prompt in prompts], responses).ids)
        )
        student_groups.append(list(chat.encode_qas(prompts, responses).ids))
    teacher = Layout.from_groups(teacher_groups)
    student = Layout.from_groups(student_groups)
    aligned: dict[int, int] = {}  # a token that several probes share is fitted once
    for teacher_indices, student_indices in zip(teacher.sequence_indices, student.sequence_indices, strict=True):
        teacher_suffix = teacher_indices[::-1][: len(student_indices)]
        student_suffix = student_indices[::-1]
        length = np.cumprod(teacher.ids[teacher_suffix] == student.ids[student_suffix]).sum()
        aligned.update(zip(student_suffix[:length].tolist(), teacher_suffix[:length].tolist(), strict=True))
    return teacher, student, list(aligned.values()), list(aligned)


def _invert_output_norm(base: Base, layer: int, inputs: Tensor, residuals: Tensor) -> Tensor:
    """Gemma-2 normalizes the MLP's output, so a change to the residual stream is rescaled to one of `down_proj`."""
    block: Any = base.decoder.layers[layer]
    if not hasattr(block, "post_feedforward_layernorm"):
        return residuals
    gain = block.post_feedforward_layernorm(torch.ones_like(residuals[:1]))
    scale = block.mlp.down_proj(inputs).square().mean(-1, keepdim=True).sqrt()
    return residuals * scale * gain / (gain.square() + MIN_NORM_GAIN**2)


def _fit_lora(inputs: Tensor, targets: Tensor, penalty: float) -> Lora:
    """Solve for the map from `inputs` [N, in] to `targets` [N, out], in the smaller of the primal and dual forms."""
    x = inputs.double()
    y = targets.double()
    is_dual = len(x) < x.shape[1]
    gram = x @ x.T if is_dual else x.T @ x
    gram.diagonal().add_(penalty * x.square().sum(1).mean())
    update = x.T @ torch.linalg.solve(gram, y) if is_dual else torch.linalg.solve(gram, x.T @ y)
    return Lora(update.float()[None], torch.eye(y.shape[1], device=y.device)[None])
