"""Batched answering compared with internalizing and generating for one question at a time.

    python experiments/benchmarks/benchmark_eval.py runs/squad dev.jsonl

A second baseline keeps each document's adapter for all its questions. In float32 the answers must be the same.
"""

import argparse
import random
from functools import partial

from ctx_to_lora import ContextModel
from ctx_to_lora.cli.main import keep_freed_memory
from ctx_to_lora.data import read_documents
from ctx_to_lora.eval import EvalConfig, evaluate
from ctx_to_lora.eval.cost import measure_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    parser.add_argument("--documents", type=int, default=16)
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    keep_freed_memory()
    model = ContextModel.from_pretrained(arguments.checkpoint, dtype=arguments.dtype)
    documents = random.Random(0).sample(read_documents(arguments.data), arguments.documents)
    config = EvalConfig(conditions=["adapter"])
    answer = partial(model.generate, max_new_tokens=config.max_new_tokens)

    def answer_batched() -> list[str]:
        """This also computes the answer loss, which the baselines skip."""
        return [row.answers["adapter"] for row in evaluate(model, documents, config).questions]

    def answer_sequentially() -> list[str]:
        return [answer(qa.question, model.internalize(d.context)) for d in documents for qa in d.qas]

    def answer_with_cached_adapter() -> list[str]:
        return [answer(qa.question, a) for d in documents for a in [model.internalize(d.context)] for qa in d.qas]

    evaluate(model, documents[:1], config)
    library, seconds = measure_seconds(answer_batched)
    print(f"batched: {len(library)} questions in {seconds:.1f} s")
    for baseline in (answer_sequentially, answer_with_cached_adapter):
        reference, baseline_seconds = measure_seconds(baseline)
        print(
            f"{baseline.__name__}: {baseline_seconds:.1f} s, {baseline_seconds / seconds:.1f}x; "
            f"{sum(map(str.__eq__, library, reference))} same answers"
        )


if __name__ == "__main__":
    main()
