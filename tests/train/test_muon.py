import torch

from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.loop import build_optimizers


def test_it_is_torchs_muon_on_each_matrix_of_a_stack_and_adam_on_the_rest():
    torch.manual_seed(0)
    options = {"lr": 0.01, "weight_decay": 0.1}
    actual = [torch.randn(2, 48, 16), torch.randn(48, 3)]
    start = actual[0].clone()
    reference = [*map(torch.clone, actual[0]), actual[1].clone()]
    optimizers = [
        *build_optimizers(actual, TrainConfig(optimizer="muon", betas=(0.9, 0.999), **options)),
        torch.optim.Muon(reference[:2], momentum=0.9, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(reference[2:], **options),
    ]
    for _ in range(3):
        for weight in actual:
            weight.grad = torch.randn_like(weight)
        for weight, gradient in zip(reference, [*actual[0].grad, actual[1].grad], strict=True):
            weight.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    expected = torch.stack(reference[:2])
    assert (actual[0] - expected).norm() < 0.03 * (start - expected).norm()  # torch's Muon computes in bfloat16
    torch.testing.assert_close(actual[1], reference[2])
