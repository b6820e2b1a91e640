"""The speed of the default recipe's training step on SmolLM2-135M, against Doc-to-LoRA's method and a plain baseline.

    python experiments/benchmarks/benchmark_training.py [speed] [scaling] [--data train.jsonl] [--no-compile]

All methods train the same pointer hypernetwork on the same packs. Their gradients are compared first.
"""

import argparse
import os
import sys
import tempfile
from functools import partial

from training_comparison import Comparison, check_gradients, create_our_loss, create_step, time_work
from training_peers import DocToLoraLoss
from training_workloads import MOCK_CHAT, build_recipe_pack, copy_objective, create_objective

from ctx_to_lora.cli.main import keep_freed_memory
from ctx_to_lora.data import ChatFormat, DataConfig, PackingConfig, prepare
from ctx_to_lora.eval.cost import measure_peak_bytes
from ctx_to_lora.hypernet.config import PointerConfig
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.train.pointer_objective import PointerObjective

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
INPUT_TOKENS_PER_CONTEXT_TOKEN = 1.5
WARMUP_TOKENS = 500


def compare_speed(comparison: Comparison, has_compiled_row: bool) -> None:
    objective = comparison.objective
    print(f"  {comparison.describe_packs()}")
    comparison.time_method("ours", objective)
    cached = copy_objective(objective, objective.base, cache_gb=8)
    for pack in comparison.packs:
        cached(pack)
    comparison.time_method("ours, cached", cached)
    comparison.time_plain()
    comparison.time_method("D2L", objective, DocToLoraLoss(objective))
    comparison.time_method("D2L, batched LoRA", objective, DocToLoraLoss(objective, is_per_token=False))
    comparison.print_ratios("ours")
    comparison.print_ratios("ours, cached", has_peak_share=False)
    if has_compiled_row:
        compiled_loss = DocToLoraLoss(objective, is_compiled=True)
        compiled_loss(comparison.packs[0]).backward()  # a second shape may be compiled again
        comparison.time_method("D2L, compiled", objective, compiled_loss)
        comparison.print_ratios("ours", has_peak_share=False)


def measure_scaling(objective: PointerObjective, token_counts: tuple[int, ...] = (512, 1024, 2048, 4096, 8192)) -> None:
    """Print the time and the peak memory of a step, by the number of document tokens in its pack."""
    base = objective.base
    run_step = create_step(objective, create_our_loss(objective))
    run_step(build_recipe_pack(base, token_counts[0], seed=0))
    print(f"  {'tokens':>8}{'s':>8}{'ms/token':>10}{'peak GB':>9}{'kB/token':>10}")
    for context_tokens in token_counts:
        pack = build_recipe_pack(base, context_tokens, seed=1)
        token_count = len(pack.context_ids)
        memory_bytes = measure_peak_bytes(base.device, partial(run_step, pack))
        duration = time_work(partial(run_step, pack))
        print(
            f"  {token_count:8}{duration:8.2f}{1e3 * duration / token_count:10.3f}"
            f"{memory_bytes / 1e9:9.2f}{memory_bytes / 1e3 / token_count:10.0f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["speed"], help="speed, scaling or both")
    parser.add_argument("--data", help="a file of QAs to time, in place of random tokens")
    parser.add_argument("--packs", type=int, default=1, help="how many packs to time")
    parser.add_argument("--tokens", type=int, default=2000, help="the tokens of documents in a pack")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="time D2L compiled too")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    keep_freed_memory()
    base = Base.load(ModelConfig(SMOLLM2, dtype="float32"))
    config = PointerConfig()
    small_pack = build_recipe_pack(base, WARMUP_TOKENS, seed=0)
    objective = create_objective(base, config, small_pack, MOCK_CHAT)
    check_gradients(objective, build_recipe_pack(base, 330, seed=3))
    if (default_base := Base.load(ModelConfig(SMOLLM2))).dtype != base.dtype:
        objective = copy_objective(objective, default_base, compile=False)
    if "speed" in arguments.parts:
        packs = [build_recipe_pack(base, arguments.tokens, seed) for seed in range(1, 1 + arguments.packs)]
        if arguments.data:
            chat = ChatFormat.from_pretrained(SMOLLM2)
            corpus = prepare(DataConfig(train=arguments.data), chat, max_chunk_tokens=config.max_chunk_tokens)
            packing = PackingConfig(round(INPUT_TOKENS_PER_CONTEXT_TOKEN * arguments.tokens), arguments.tokens)
            packs = list(corpus.packs(packing)[: arguments.packs])
            objective = create_objective(objective.base, config, packs[0], chat)
        compare_speed(Comparison(objective, packs, [small_pack]), arguments.compile)
    if "scaling" in arguments.parts:
        measure_scaling(objective)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["CTX_TO_LORA_CACHE"]:
        main()
