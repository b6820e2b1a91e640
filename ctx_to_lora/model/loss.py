"""The loss at answer positions, computed without materializing all their logits at once."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ctx_to_lora.model.base import Base, apply_softcap
from ctx_to_lora.model.batching import get_device_type
from ctx_to_lora.top_k import TopKLogprobs

# Tokens per pass through the LM head: enough that the product is compute-bound, not memory-bound.
HEAD_TOKENS = {"cpu": 512, "cuda": 2048}
# Logits per softmax on the CPU: few enough to fit in its cache.
SOFTMAX_LOGITS = 2**20


def compute_token_losses(base: Base, hidden: Tensor, targets: Tensor, teacher: TopKLogprobs | None = None) -> Tensor:
    """Return losses [N] from the last layer's output [N, hidden]: cross-entropy, or the KL divergence from `teacher`.

    The LM head is frozen and each loss depends only on its own token. So each chunk's gradient is computed immediately
    and its logits are freed; the result backpropagates that gradient to `hidden`.
    """
    compute_losses = _compile_losses() if base.compiled else _compute_losses
    requires_grad = hidden.requires_grad
    target_tensors = (targets,) if teacher is None else teacher
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    gradient = torch.zeros_like(hidden)
    for token_slice in _split_head_rows(hidden):
        chunk = hidden[token_slice].detach().requires_grad_(requires_grad)
        raw_logits = base.compute_raw_logits(chunk)
        logit_gradients = raw_logits.detach()  # each block of logits is overwritten by its gradient
        for block in _split_evenly(
            len(raw_logits), len(raw_logits) if raw_logits.is_cuda else max(1, SOFTMAX_LOGITS // raw_logits.shape[1])
        ):
            logits = logit_gradients[block].detach().requires_grad_(requires_grad)
            loss = compute_losses(logits, base.logit_cap, *(each[token_slice][block] for each in target_tensors))
            losses[token_slice][block] = loss.detach()
            if requires_grad:
                logit_gradients[block] = torch.autograd.grad(loss.sum(), logits)[0]
        if requires_grad:
            gradient[token_slice] = torch.autograd.grad(raw_logits, chunk, logit_gradients)[0]
    return losses + ((hidden - hidden.detach()) * gradient).sum(-1).float()


def compute_top_k_divergence(logits: Tensor, teacher: TopKLogprobs) -> Tensor:
    """KL(teacher || student) over the teacher's k tokens and one more outcome for all the others.

    It is zero when the student equals the teacher, whatever mass lies outside the top k.
    """
    logprobs = logits.log_softmax(-1)
    student_rest = logprobs.scatter(-1, teacher.ids, -torch.inf).logsumexp(-1, keepdim=True)
    student = torch.cat([logprobs.gather(-1, teacher.ids), student_rest], -1)
    top = teacher.logprobs.exp()
    mass = torch.cat([top, (1 - top.sum(-1, keepdim=True)).clamp(min=0)], -1)
    mass = mass / mass.sum(-1, keepdim=True)  # rounding in storage can leave a sum above one
    return (torch.xlogy(mass, mass) - mass * student).sum(-1)


def compute_top_k(base: Base, hidden: Tensor, k: int) -> TopKLogprobs:
    """Return the base's k most probable next tokens for each token of the last layer's output [N, hidden]."""
    parts = [
        TopKLogprobs.from_logits(base.compute_logits(hidden[token_slice]), k)
        for token_slice in _split_head_rows(hidden)
    ]
    return TopKLogprobs(*map(torch.cat, zip(*parts, strict=True)))


def _split_head_rows(hidden: Tensor) -> list[slice]:
    return _split_evenly(len(hidden), HEAD_TOKENS[get_device_type(hidden.device)])


def _split_evenly(count: int, max_size: int) -> list[slice]:
    """Split `range(count)` into the fewest slices of at most `max_size`, of about equal size."""
    step = math.ceil(count / math.ceil(count / max_size))
    return [slice(start, start + step) for start in range(0, count, step)]


def _compute_losses(raw_logits: Tensor, cap: float | None, ids: Tensor, logprobs: Tensor | None = None) -> Tensor:
    logits = apply_softcap(raw_logits, cap)
    if logprobs is None:
        return torch.nn.functional.cross_entropy(logits, ids, reduction="none")
    return compute_top_k_divergence(logits, TopKLogprobs(ids, logprobs))


@cache
def _compile_losses() -> Callable[..., Tensor]:
    return torch.compile(_compute_losses, dynamic=True)
