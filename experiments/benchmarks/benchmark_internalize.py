"""The time of `internalize`, as a multiple of one plain forward pass over the same tokens.

    python experiments/benchmarks/benchmark_internalize.py [CHECKPOINT]

The plain pass is stock transformers in the same precision, without the vocabulary projection or a KV cache. It reads a
long text in chunks of the hypernetwork's size, which is faster than one sequence, at the fastest of three batch sizes.
The two alternate in each round, and the medians are compared. The exit status is 1 if the target is missed.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from statistics import median

import torch
from transformers import AutoModel, PreTrainedModel

from ctx_to_lora import ContextModel, hub
from ctx_to_lora.assets import SHIPPED
from ctx_to_lora.cli.main import keep_freed_memory
from ctx_to_lora.formatting import format_table

TARGET_RATIO = 1.25
BATCH_SIZES = (1, 2, 8)
TOKENS_PER_SIZE = 2000  # a shorter text is measured in as many rounds as make up this many tokens


def measure_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@torch.inference_mode()
def run_plain_pass(stock: PreTrainedModel, ids: torch.Tensor, chunk_tokens: int, batch_size: int) -> None:
    full_chunks, remainder = ids.tensor_split([len(ids) // chunk_tokens * chunk_tokens])
    for batch in [*full_chunks.view(-1, chunk_tokens).split(batch_size), remainder[None]]:
        if batch.numel():
            float(stock(batch, use_cache=False).last_hidden_state[-1, -1, 0])  # reading a value waits for a GPU


def main(checkpoint: str, token_counts: list[int]) -> bool:
    keep_freed_memory()
    model = ContextModel.from_pretrained(checkpoint)
    base = model.hypernet.encoder
    stock = AutoModel.from_pretrained(hub.locate_model(base.identity.name), dtype=base.dtype).to(base.device)
    encode_text = model.context_chat.encoder.encode
    reference_ids = encode_text(["\n\n".join(dict.fromkeys(topics.values()))]).values
    chunk_tokens = model.hypernet.config.max_chunk_tokens
    run_plain = partial(run_plain_pass, stock, chunk_tokens=chunk_tokens)
    rows = []
    ratios = []
    for token_count in token_counts:
        text = model.context_chat.decode(reference_ids[:token_count])
        ids = torch.tensor(encode_text([text]).values.tolist(), device=base.device)
        model.internalize(text[:500])  # the warm-up of both
        run_plain(ids[:100], batch_size=1)
        batch_size = min(
            (size for size in BATCH_SIZES if size == 1 or size * chunk_tokens <= len(ids)),
            key=lambda size: measure_seconds(partial(run_plain, ids[: size * chunk_tokens], batch_size=size)) / size,
        )
        runs = [partial(model.internalize, text), partial(run_plain, ids, batch_size=batch_size)]
        rounds = [list(map(measure_seconds, runs)) for _ in range(max(1, TOKENS_PER_SIZE // token_count))]
        ours, plain = map(median, zip(*rounds, strict=True))
        ratios.append(ours / plain)
        verdict = f"{ratios[-1]:.2f}x{'' if ratios[-1] <= TARGET_RATIO else ', MISSED'}"
        rows.append([f"{len(ids):,}", f"{ours:.3f}", f"{plain:.3f}", verdict])
    print(format_table(["Tokens", "internalize (s)", "Plain pass (s)", f"Ratio (target {TARGET_RATIO}x)"], rows))
    return max(ratios) <= TARGET_RATIO


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", nargs="?", default=SHIPPED)
    parser.add_argument("--tokens", type=int, nargs="+", default=[200, 20_000])
    arguments = parser.parse_args()
    sys.exit(not main(arguments.checkpoint, arguments.tokens))
