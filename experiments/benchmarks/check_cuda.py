"""The default recipe on CUDA, checked and timed at Gemma-2-2B's full shape, with random weights and no network.

    python experiments/benchmarks/check_cuda.py [PART ...]

The parts run cheapest first, and each result is printed as soon as it is known:

    eager-speed, eager-gradient, eager-latency, eager-profile    portable attention and no compilation
    speed, latency, profile, gradient, kernel                    the defaults, whose kernels compile on first use
    compiled-latency, compiled-speed, scaling                    only when named; decoder layers compile for minutes

A part that fails prints its traceback, and the later parts still run.
"""

import argparse
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from benchmark_training import measure_scaling
from torch.profiler import ProfilerActivity
from training_comparison import (
    Comparison,
    check_gradients,
    compute_gradient,
    compute_relative_error,
    create_our_loss,
    create_step,
    time_work,
)
from training_peers import DocToLoraLoss, PlainLoss, copy_with_compiled_layers
from training_workloads import (
    HEADER_TOKENS,
    build_random_gemma,
    build_recipe_pack,
    copy_objective,
    create_objective,
    split_chunks,
)

from ctx_to_lora import Adapter
from ctx_to_lora.engine.running_batch import RunningBatch
from ctx_to_lora.engine.sampling import SamplingParams
from ctx_to_lora.engine.sequence import SequenceState
from ctx_to_lora.hypernet.config import PointerConfig
from ctx_to_lora.hypernet.contract import Chunks
from ctx_to_lora.model.adapter import extract_adapter, stack_adapters
from ctx_to_lora.model.attention import PortableAttention
from ctx_to_lora.model.attention_backends import MAX_RELATIVE_ERROR, Backend
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Loras
from ctx_to_lora.model.shared_factors import SharedFactors
from ctx_to_lora.train.pointer_objective import PointerObjective

EAGER_PARTS = ("eager-speed", "eager-gradient", "eager-latency", "eager-profile")
DEFAULT_PARTS = (*EAGER_PARTS, "speed", "latency", "profile", "gradient", "kernel")
OPTIONAL_PARTS = ("compiled-latency", "compiled-speed", "scaling")
PACK_COUNT = 3
DOCUMENT_TOKENS = 2000
GRADIENT_TOKENS = 1000
# Host events would take seconds to aggregate.
PROFILED_ACTIVITIES = [ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU]


def check_kernel(base: Base, token_count: int) -> None:
    """The selected backend against the portable one in float32, on long sequences whose scores reach the soft cap."""
    spec = base.kernel_spec
    backend = base.select_attention_backend(backward=True)
    rng = np.random.default_rng(0)
    layout = Layout.from_groups(
        [
            [np.r_[np.arange(prefix), rng.integers(1000, 2000, length)] for length in lengths]
            for prefix, lengths in [(4, (300, 1, 77)), (0, (token_count,)), (token_count // 7, (40, token_count, 129))]
        ]
    )
    torch.manual_seed(0)
    q, k, v, output_gradient = (
        4 * torch.randn(1, len(layout.ids), head_count, spec.head_dim, device=base.device).to(base.dtype)
        for head_count in (spec.head_count, spec.kv_head_count, spec.kv_head_count, spec.head_count)
    )

    def run_backend(backend: Backend, dtype: torch.dtype, **changes: float | None) -> list[torch.Tensor]:
        inputs = [x.to(dtype, copy=True).transpose(1, 2).requires_grad_() for x in (q, k, v)]
        output = backend(layout, base.device)(*inputs, base.layer_settings[0]._replace(**changes))
        return [output.detach(), *torch.autograd.grad(output, inputs, output_gradient.to(dtype))]

    for window in (None, base.config.sliding_window, 4):
        actual = run_backend(backend, base.dtype, window=window)
        error = max(map(compute_relative_error, actual, run_backend(PortableAttention, torch.float32, window=window)))
        uncapped = run_backend(PortableAttention, torch.float32, window=window, softcap=None)
        control = compute_relative_error(actual[0], uncapped[0])
        print(f"  {backend.__name__}, window {window}: relative error {error:.1e}; {control:.1e} from no soft cap")
        if not error < min(MAX_RELATIVE_ERROR, control):  # the soft cap changes little in a short window
            raise SystemExit("The attention kernel is wrong.")


def print_kernel_times(label: str, work: Callable[[], object], kernel_count: int = 0) -> None:
    """Print the median wall time of `work`, the time of its CUDA kernels, and the `kernel_count` slowest of those."""
    work()
    wall_ms = 1e3 * statistics.median(time_work(work) for _ in range(3))
    print(f"  {label}: {wall_ms:.1f} ms of wall time")
    with torch.profiler.profile(activities=PROFILED_ACTIVITIES) as profile:
        time_work(work)
    kernels = [event for event in profile.key_averages() if event.device_type == torch.profiler.DeviceType.CUDA]
    kernel_ms = sum(kernel.self_device_time_total for kernel in kernels) / 1e3
    launch_count = sum(kernel.count for kernel in kernels)
    print(f"    {kernel_ms:8.1f} ms in {launch_count:,} kernels")
    for kernel in sorted(kernels, key=lambda kernel: -kernel.self_device_time_total)[:kernel_count]:
        print(f"    {kernel.self_device_time_total / 1e3:8.1f} ms {kernel.count:6} x {kernel.key[:70]}")


@torch.no_grad()
def measure_latency(objective: PointerObjective, token_count: int) -> None:
    """From token ids, since the random model has no tokenizer. The adapter ends on the CPU, as `internalize`'s does."""
    base = objective.base
    hypernet = objective.hypernet.eval()
    token_ids = np.random.default_rng(0).integers(10, base.config.vocab_size, token_count)
    chunks = Chunks(split_chunks(token_ids, hypernet.config.max_chunk_tokens), HEADER_TOKENS)

    def compute_loras() -> Loras:
        return hypernet([hypernet.summarize(hypernet.encode(chunks.ids), chunks)])

    shared = SharedFactors(compute_loras(), hypernet.list_shared_factors())

    def internalize_document() -> Adapter:
        loras = compute_loras()
        return extract_adapter(loras, base.identity, shared=shared if shared.is_current(loras) else None)

    print_kernel_times(f"internalize {token_count:,} tokens", internalize_document, kernel_count=3)
    print_kernel_times(
        "one forward pass over them", lambda: base.run(*base.prepare_inputs(Layout.from_groups([[token_ids]])))
    )
    loras = stack_adapters([internalize_document()], base)
    for label in ("decode one token, eager", "decode one token"):
        batch = RunningBatch(base)
        pool = batch.runtime.decoder_pool
        if pool:
            pool.is_enabled = not label.endswith("eager")
        batch.add_sequences([[SequenceState(token_ids[:32], (), SamplingParams(), np.random.default_rng(0))]], loras)
        batch.sample_tokens(batch.compute_logits())  # the prefill
        print_kernel_times(label, lambda batch=batch: batch.sample_tokens(batch.compute_logits()), kernel_count=3)
    print(f"  replayed as a verified CUDA graph: {batch.has_static_decoder}")
    objective.train()


def create_parts(
    build_base: Callable[..., Base], config: PointerConfig, attention: str, pack_tokens: int
) -> dict[str, Callable[[], None]]:
    """Return each part by its name. A model is built when the first part that needs it runs.

    Args:
        build_base: Returns the same random model at each call, given `attention` and optionally `dtype`.
        config: The hypernetwork's settings.
        attention: The backend of all parts but the eager ones.
        pack_tokens: The tokens of documents in a timed pack.
    """
    eager_base = build_base(attention="portable")
    packs = [build_recipe_pack(eager_base, pack_tokens, seed) for seed in range(PACK_COUNT)]
    gradient_pack = build_recipe_pack(eager_base, min(GRADIENT_TOKENS, pack_tokens), seed=3)
    eager = create_objective(eager_base, config, packs[0])
    comparison = Comparison(eager, packs, warmup_packs=packs)
    document_tokens = min(DOCUMENT_TOKENS, pack_tokens)
    print(comparison.describe_packs())

    @cache
    def get_default() -> PointerObjective:
        return copy_objective(eager, build_base(attention=attention))

    @cache
    def get_compiled() -> PointerObjective:
        return copy_objective(eager, copy_with_compiled_layers(get_default().base))

    @cache
    def get_reference() -> PointerObjective:
        base = build_base(attention="portable", dtype=torch.float32)
        base.model.load_state_dict(eager_base.model.state_dict())
        return copy_objective(eager, base, compile=False)

    def measure_speed(name: str, objective: PointerObjective) -> None:
        comparison.time_method(name, objective)
        comparison.print_ratios(name)

    def profile_step(objective: PointerObjective) -> None:
        print_kernel_times("a step", partial(create_step(objective, create_our_loss(objective)), packs[0]), 8)

    def measure_eager_speed() -> None:
        comparison.time_method("ours, eager", eager)
        comparison.time_plain()
        comparison.time_method("D2L, eager", eager, DocToLoraLoss(eager))
        comparison.time_method("D2L, eager, batched LoRA", eager, DocToLoraLoss(eager, is_per_token=False))
        comparison.print_ratios("ours, eager")

    def measure_default_speed() -> None:
        objective = get_default()
        measure_speed("ours", objective)
        comparison.time_method("D2L", objective, DocToLoraLoss(objective))
        comparison.print_ratios("ours", has_peak_share=False)

    def measure_compiled_speed() -> None:
        measure_speed("ours, compiled", get_compiled())
        comparison.time_method("D2L, compiled", get_default(), DocToLoraLoss(get_default(), is_compiled=True))
        comparison.print_ratios("ours, compiled", has_peak_share=False)

    def check_gradient(objective: PointerObjective) -> None:
        """In bfloat16 no two methods agree closely, so each gradient's error is measured from the float32 gradient."""
        reference = get_reference()
        for each in (reference, objective):  # the timed optimizer steps have changed the weights
            each.load_state_dict(eager.state_dict())
        expected = check_gradients(reference, gradient_pack)
        plain_error, error = (
            compute_relative_error(compute_gradient(each, compute_loss, gradient_pack), expected)
            for each, compute_loss in [
                (eager, PlainLoss(eager, "eager", 1024)),
                (objective, create_our_loss(objective)),
            ]
        )
        print(f"  {eager_base.dtype} gradient: relative error {error:.3f}; that of plain is {plain_error:.3f}")
        if not error < 1.5 * plain_error + 1e-3:
            raise SystemExit("The gradient's error is over 1.5 times that of the plain method.")

    return {
        "eager-speed": measure_eager_speed,
        "eager-gradient": lambda: check_gradient(eager),
        "eager-latency": lambda: measure_latency(eager, document_tokens),
        "eager-profile": lambda: profile_step(eager),
        "speed": measure_default_speed,
        "latency": lambda: measure_latency(get_default(), document_tokens),
        "profile": lambda: profile_step(get_default()),
        "gradient": lambda: check_gradient(get_default()),
        "kernel": lambda: check_kernel(get_default().base, pack_tokens // 2),
        "compiled-latency": lambda: measure_latency(get_compiled(), document_tokens),
        "compiled-speed": measure_compiled_speed,
        "scaling": lambda: measure_scaling(get_default()),
    }


def run_parts(parts: dict[str, Callable[[], None]], names: Sequence[str]) -> None:
    failed_names = []
    for name in names:
        print(f"== {name}")
        start_time = time.monotonic()
        try:
            parts[name]()
        except (Exception, SystemExit):
            traceback.print_exc(limit=-4)
            failed_names.append(name)
        print(f"  ({time.monotonic() - start_time:.0f} s)")
    if failed_names:
        raise SystemExit(f"These parts failed: {', '.join(failed_names)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=DEFAULT_PARTS, metavar="PART")
    parser.add_argument("--attention", default="auto", choices=["auto", "flash", "flex", "portable"])
    parser.add_argument("--tokens", type=int, default=10240, help="the tokens of documents in a pack")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*DEFAULT_PARTS, *OPTIONAL_PARTS}:
        parser.error(f"There is no part named {', '.join(sorted(unknown))}. See --help.")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device.")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    print(f"Gemma-2-2B on {torch.cuda.get_device_name()}, torch {torch.__version__}")
    build_base = partial(build_random_gemma, "cuda", dtype=torch.bfloat16)
    run_parts(create_parts(build_base, PointerConfig(), arguments.attention, arguments.tokens), arguments.parts)


if __name__ == "__main__":
    main()
