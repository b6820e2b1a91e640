"""Answers per second: selfgen's local back end against transformers' `generate` with the document in every prompt.

    python experiments/benchmarks/benchmark_selfgen.py dev.jsonl

Both get the same prompts and answer greedily. The baseline sorts them by length, and its best batch size is reported.
Ours also keeps each token's top 16 log-probabilities; the baseline does not.
"""

import argparse
import json
import time
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ctx_to_lora.cli.main import keep_freed_memory
from ctx_to_lora.data import ChatFormat, read_documents
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.selfgen.backend import Request
from ctx_to_lora.selfgen.config import SelfgenConfig
from ctx_to_lora.selfgen.local import LocalBackend
from ctx_to_lora.selfgen.prompts import build_answer_request

Groups = list[list[Request]]
DEFAULTS = SelfgenConfig()
FAST = {"do_sample": False, "cache_implementation": "static", "disable_compile": True}  # faster than the default cache


def generate_with_library(backend: LocalBackend, groups: Groups, max_tokens: int) -> list[str]:
    return [done.text for group in backend.complete(groups, max_tokens, 0.0, DEFAULTS.top_k) for done in group]


def generate_with_transformers(
    model: Any, chat: ChatFormat, batch_size: int, groups: Groups, max_tokens: int
) -> list[str]:
    prompts = chat.encode_prompts([request.messages for group in groups for request in group])
    order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    answers = {}
    for first in range(0, len(order), batch_size):
        rows = order[first : first + batch_size]
        batch = chat.tokenizer.pad({"input_ids": [prompts[i] for i in rows]}, padding_side="left", return_tensors="pt")
        output_ids = model.generate(
            **batch.to(model.device), max_new_tokens=max_tokens, eos_token_id=chat.stop_ids, **FAST
        )
        answers.update(zip(rows, output_ids[:, batch["input_ids"].shape[1] :].tolist(), strict=True))
    return [chat.decode(answers[i]) for i in range(len(prompts))]


def measure_throughput(answer: partial, groups: Groups, max_tokens: int) -> tuple[float, list[str]]:
    answer([groups[0][:2]], 2)  # loads the weights and warms the kernels
    started = time.perf_counter()
    answers = answer(groups, max_tokens)
    seconds = time.perf_counter() - started
    print(f"  {answer.func.__name__}: {seconds:.1f} s", flush=True)
    return len(answers) / seconds, answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="documents with questions, such as SQuAD")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--documents", type=int, default=8)
    parser.add_argument("--questions", type=int, default=DEFAULTS.questions * DEFAULTS.rounds, help="for each document")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 64])
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"], help="answers agree exactly only in float32")
    arguments = parser.parse_args()
    keep_freed_memory()

    documents = [document for document in read_documents(arguments.data) if len(document.qas) >= arguments.questions]
    groups = [
        [
            Request(build_answer_request(d.context, qa.question, DEFAULTS.instruction), 0)
            for qa in d.qas[: arguments.questions]
        ]
        for d in documents[:: max(1, len(documents) // arguments.documents)][: arguments.documents]
    ]
    chat = ChatFormat.from_pretrained(arguments.model)
    prompts = chat.encode_prompts([request.messages for group in groups for request in group])
    mean_tokens = sum(map(len, prompts)) / len(prompts)
    print(f"{len(prompts)} prompts of {mean_tokens:.0f} tokens, on {torch.get_num_threads()} threads")
    for dtype in arguments.dtypes:
        backend = LocalBackend(ModelConfig(arguments.model, dtype=dtype), chat)
        speed, answers = measure_throughput(partial(generate_with_library, backend), groups, arguments.max_tokens)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype, device_map=backend.base.device)
        runs = {
            size: measure_throughput(
                partial(generate_with_transformers, model, chat, size), groups, arguments.max_tokens
            )
            for size in arguments.batch_sizes
        }
        best_speed, best_answers = max(runs.values())
        result = {
            "dtype": dtype,
            "qas_per_s": round(speed, 2),
            "generate_qas_per_s": {size: round(run[0], 2) for size, run in runs.items()},
            "ratio": round(speed / best_speed, 2),
            "same_answers": sum(map(str.__eq__, answers, best_answers)),
            "same_across_generate_batch_sizes": sum(
                len(set(row)) == 1 for row in zip(*(r[1] for r in runs.values()), strict=True)
            ),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
