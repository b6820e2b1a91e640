import pytest
import torch
import torch.nn.functional as F

from ctx_to_lora.model import loss
from ctx_to_lora.model.loss import compute_token_losses, compute_top_k, compute_top_k_divergence
from ctx_to_lora.top_k import TopKLogprobs
from tests.tiny_models import load_base


@pytest.mark.parametrize("distil", [False, True])
def test_chunked_losses_and_gradients_equal_whole_ones(base_directory, monkeypatch, distil):
    monkeypatch.setitem(loss.HEAD_TOKENS, "cpu", 10)
    monkeypatch.setattr(loss, "SOFTMAX_LOGITS", 3 * 1024)
    base = load_base(base_directory)
    torch.manual_seed(0)
    hidden = torch.randn(37, 64, requires_grad=True)
    targets = torch.randint(1024, (37,))
    weights = torch.rand(37)
    teacher = compute_top_k(base, torch.randn(37, 64), 5) if distil else None
    logits = base.compute_logits(hidden)
    whole = compute_top_k_divergence(logits, teacher) if distil else F.cross_entropy(logits, targets, reduction="none")
    chunked = compute_token_losses(base, hidden, targets, teacher)
    torch.testing.assert_close(chunked, whole)
    torch.testing.assert_close(*(torch.autograd.grad(losses @ weights, hidden)[0] for losses in (chunked, whole)))


def test_the_divergence_is_zero_where_the_student_is_the_teacher():
    logits = torch.randn(9, 50, generator=torch.manual_seed(0), requires_grad=True)
    best = logits.detach().log_softmax(-1).topk(3)
    assert best.values.exp().sum(-1).max() < 0.6  # much of the mass is outside the top k
    divergence = compute_top_k_divergence(logits, TopKLogprobs(best.indices, best.values))
    torch.testing.assert_close(divergence, torch.zeros(9))
    torch.testing.assert_close(torch.autograd.grad(divergence.sum(), logits)[0], torch.zeros(9, 50))


def test_the_divergence_treats_the_other_tokens_as_one_outcome():
    student = torch.tensor([0.1, 0.2, 0.3, 0.4])
    teacher = torch.tensor([0.5, 0.25, 0.25])
    actual = compute_top_k_divergence(
        student.log()[None], TopKLogprobs(torch.tensor([[0, 1]]), teacher[None, :2].log())
    )
    torch.testing.assert_close(actual[0], (teacher * (teacher / torch.tensor([0.1, 0.2, 0.7])).log()).sum())
