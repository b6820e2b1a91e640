"""Checking and timing implementations of one training step, on any device."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from training_peers import DocToLoraLoss, PlainLoss

from ctx_to_lora.data import Pack
from ctx_to_lora.eval.cost import measure_seconds
from ctx_to_lora.model.base import Base
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.loop import build_optimizers
from ctx_to_lora.train.pointer_objective import PointerObjective

ComputeLoss = Callable[[Pack], Tensor]
MAX_FLOAT32_ERROR = 1e-3
OPTIMIZER = TrainConfig(optimizer="muon", lr=1e-6, weight_decay=0.01)  # the weights barely change between methods


def create_our_loss(objective: PointerObjective) -> ComputeLoss:
    return lambda pack: objective(pack).total


def create_step(objective: PointerObjective, compute_loss: ComputeLoss) -> Callable[[Pack], None]:
    """A forward pass, a backward pass and an optimizer step."""
    optimizers = build_optimizers(list(objective.parameters()), OPTIMIZER)

    def run_step(pack: Pack) -> None:
        objective.zero_grad(set_to_none=False)
        compute_loss(pack).backward()
        for optimizer in optimizers:
            optimizer.step()

    for weight in objective.parameters():
        weight.grad = torch.zeros_like(weight)
    return run_step


def compute_gradient(objective: PointerObjective, compute_loss: ComputeLoss, pack: Pack) -> Tensor:
    """The gradient of the training loss without dropout, as one vector."""
    objective.hypernet.eval()
    gradients = torch.autograd.grad(compute_loss(pack), list(objective.parameters()))
    objective.train()
    return torch.cat([gradient.flatten() for gradient in gradients])


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected).norm() / expected.norm())


def check_gradients(objective: PointerObjective, pack: Pack) -> Tensor:
    """Compare each method's gradient with the plain one, and return that. The base must be in float32."""
    expected = compute_gradient(objective, PlainLoss(objective, "eager", 1024), pack)
    for name, compute_loss in {"ours": create_our_loss(objective), "D2L": DocToLoraLoss(objective)}.items():
        error = compute_relative_error(compute_gradient(objective, compute_loss, pack), expected)
        print(f"  float32 gradient, {name} against plain: relative error {error:.1e}")
        if not error < MAX_FLOAT32_ERROR:
            raise SystemExit(f"The gradient of {name} differs from the plain one.")
    return expected


def time_work(work: Callable[[], object]) -> float:
    return measure_seconds(work)[1]


class FlopCounter(TorchDispatchMode):
    """Counts the FLOPs of products of two matrices. Attention and the other batched products are not counted."""

    flop_count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operator(*args, **kwargs or {})
        left_index = {"mm": 0, "addmm": 1, "_linear_pointwise": 0}.get(operator.overloadpacket.__name__)
        if left_index is not None:
            self.flop_count += 2 * output.numel() * args[left_index].shape[-1]
        return output


def measure_matmul_peak(base: Base) -> float:
    """Return the best FLOP/s of square matmuls of several sizes, over each of torch's kernels."""
    rates = []
    for size in (4096, 8192) if base.device.type == "cuda" else (512, 1024, 2048):
        x = torch.randn(size, size, device=base.device).to(base.dtype)
        kernels = [partial(torch.mm, x, x.T)]
        if base.device.type == "cpu" and next(iter(base.linears.values())).use_onednn:
            packed = torch.ops.mkldnn._reorder_linear_weight(x, size)
            kernels.append(partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""))
        rates += [2 * size**3 / time_work(kernel) for kernel in kernels for _ in range(6)]
    return max(rates)


class Comparison:
    """Times methods on the same packs, and prints each result as soon as it is known.

    Args:
        objective: The hypernetwork and base of the baselines. It must not be compiled.
        packs: The packs to time.
        warmup_packs: Each method runs on these before it is timed. The first also tunes the plain method.
    """

    def __init__(self, objective: PointerObjective, packs: Sequence[Pack], warmup_packs: Sequence[Pack]) -> None:
        self.objective = objective
        self.packs = packs
        self.warmup_packs = warmup_packs
        self.qa_count = sum(len(pack.qa_document) for pack in packs)
        self.durations: dict[str, float] = {}  # the seconds that each method takes for all the packs

    def describe_packs(self) -> str:
        input_tokens = sum(len(pack.input_ids) for pack in self.packs)
        context_tokens = sum(len(pack.context_ids) for pack in self.packs)
        return (
            f"{self.objective.base.dtype}; {len(self.packs)} packs with {self.qa_count:,} QAs, "
            f"{input_tokens:,} tokens of QAs and {context_tokens:,} of documents in all"
        )

    def time_method(self, name: str, objective: PointerObjective, compute_loss: ComputeLoss | None = None) -> None:
        """Time `compute_loss`, or else `objective` itself. `name` starts with "ours", "plain" or "D2L"."""
        run_step = create_step(objective, compute_loss or create_our_loss(objective))
        for pack in self.warmup_packs:
            run_step(pack)
        duration = self.durations[name] = sum(time_work(partial(run_step, pack)) for pack in self.packs)
        print(f"  {name:<32}{1e3 * duration / len(self.packs):9,.0f} ms a step{self.qa_count / duration:9,.1f} QAs/s")

    def time_plain(self) -> None:
        """Time the plain method with the attention and the batch size that are fastest on the first warmup pack."""
        base = self.objective.base
        pack = self.warmup_packs[0]
        attentions = ["eager"] if base.logit_cap else ["sdpa", "eager"]  # sdpa has no soft cap
        sizes = (4096, 16384) if base.device.type == "cuda" else (512, 1024)
        options = [PlainLoss(self.objective, attention, size) for attention in attentions for size in sizes]
        for option in options if base.device.type == "cuda" else ():
            option(pack).backward()
        best = min(options, key=lambda option: time_work(lambda: option(pack).backward()))
        self.time_method(f"plain ({best.attention}, {best.batch_tokens:,} tokens)", self.objective, best)

    @cached_property
    def flop_count(self) -> int:
        with FlopCounter() as counter:
            for pack in self.packs:
                self.objective(pack).total.backward()
        return counter.flop_count

    @cached_property
    def peak_flops(self) -> float:
        return measure_matmul_peak(self.objective.base)

    def print_ratios(self, name: str, has_peak_share: bool = True) -> None:
        """Print the speedup of the method `name` over each baseline so far, and its share of the matmul peak."""
        duration = self.durations[name]
        baselines = {other: seconds for other, seconds in self.durations.items() if not other.startswith("ours")}
        print(f"  {name}: " + "; ".join(f"{seconds / duration:.2f}x {other}" for other, seconds in baselines.items()))
        if has_peak_share:
            rate = self.flop_count / duration
            share = rate / self.peak_flops
            print(f"    {rate / 1e9:,.0f} GFLOP/s, {share:.0%} of the matmul peak of {self.peak_flops / 1e9:,.0f}")
