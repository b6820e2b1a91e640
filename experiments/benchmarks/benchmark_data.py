"""Data preparation against a baseline: `datasets.map` with `apply_chat_template`, then TRL's `pack_dataset`.

    pip install trl
    python experiments/benchmarks/benchmark_data.py compare --text train.jsonl --work runs/benchmark
    python experiments/benchmarks/benchmark_data.py scale --text train.jsonl --work runs/benchmark

`--model` also takes Gemma's SentencePiece file, `tokenizer.model`, which needs `pip install sentencepiece`.

Each timing runs in its own process with an empty cache. Imports and loading the reference tokenizer are excluded on
both sides. The exit status is 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from ctx_to_lora.assets import bundled
from ctx_to_lora.data import ChatFormat, DataConfig, PackingConfig, PackingPlan, packing_stats, prepare, read_documents
from ctx_to_lora.data.tokenization.template import build_messages
from ctx_to_lora.files import write_atomically

FILE_DOCUMENTS = 10_000
BUDGETS = PackingConfig(8192, 16384)
OTHER_BUDGETS = PackingConfig(6144, 4096)
Metrics = dict[str, Any]


def make_files(source: str, work: Path, count: int) -> None:
    """Random spans of the source's contexts: 15 QAs a document, about 122 tokens a QA and 277 a context."""
    text = " ".join(document.context for document in read_documents(source, "train"))
    starts = np.array([word.start() for word in re.finditer(r"\S+", text)])

    def sample_spans(rng: np.random.Generator, mean_words: np.ndarray, spread: float) -> list[str]:
        words = (mean_words * rng.lognormal(-(spread**2) / 2, spread, len(mean_words))).astype(int).clip(1, 1400)
        first = rng.integers(0, len(starts) - words)
        return [text[a:b].strip() for a, b in zip(starts[first].tolist(), starts[first + words].tolist(), strict=True)]

    for index in range(count):
        if (path := work / f"part-{index:02d}.parquet").exists():
            continue
        rng = np.random.default_rng(index)
        counts = rng.multinomial(14 * FILE_DOCUMENTS, np.full(FILE_DOCUMENTS, 1 / FILE_DOCUMENTS)) + 1
        length_factors = rng.lognormal(-0.18, 0.6, FILE_DOCUMENTS).repeat(counts)
        offsets = np.r_[0, counts.cumsum()]
        columns = {
            "context": sample_spans(rng, np.full(FILE_DOCUMENTS, 197), 0.4),
            "prompts": pa.ListArray.from_arrays(offsets, sample_spans(rng, np.full(counts.sum(), 14), 0.3)),
            "responses": pa.ListArray.from_arrays(offsets, sample_spans(rng, 53 * length_factors, 0.5)),
        }
        with write_atomically(path, durable=False) as temporary_path:
            pq.write_table(pa.table(columns), temporary_path)


def convert_gemma_tokenizer(model_file: Path, directory: Path) -> str:
    """Save the SentencePiece model as transformers' tokenizer, with Gemma-2's chat template."""
    from transformers import GemmaTokenizer

    with tempfile.TemporaryDirectory() as source:
        shutil.copyfile(model_file, f"{source}/tokenizer.model")
        tokenizer = GemmaTokenizer.from_pretrained(source)
        tokenizer.chat_template = (bundled("chat_templates") / "google/gemma-2-2b-it.jinja").read_text()
        tokenizer.save_pretrained(directory)
    return str(directory)


def compute_checksum(rows: Any) -> int:
    """Return an order-independent checksum of sequences of token ids."""
    return sum(xxhash.xxh3_64_intdigest(np.asarray(row, np.int64).tobytes()) for row in rows)


@cache
def load_chat(model: str) -> ChatFormat:
    """Cached so that workers inherit it. In a closure, the tokenizer would be pickled per worker and for hashing."""
    return ChatFormat.from_pretrained(model, answer_space=False)


def tokenize_baseline_qas(rows: dict[str, list], model: str, batched: bool) -> dict[str, list]:
    tokenizer = load_chat(model).tokenizer
    lists = zip(rows["prompts"], rows["responses"], strict=True)
    chats = [build_messages(*pair) for prompts, responses in lists for pair in zip(prompts, responses, strict=True)]
    if batched:
        return {"input_ids": tokenizer.apply_chat_template(chats, return_dict=False)}
    return {"input_ids": [tokenizer.apply_chat_template(each, return_dict=False) for each in chats]}


def tokenize_baseline_contexts(rows: dict[str, list], model: str, header: str) -> dict[str, list]:
    texts = [f"{header} {context}" for context in rows["context"]]
    return {"ids": load_chat(model).tokenizer(texts, add_special_tokens=False)["input_ids"]}


def run_baseline(model: str, file: str, batched: bool) -> Metrics:
    """The baseline skips loss masks and the context budget. `batched` is its faster form, with many chats per call."""
    import datasets
    from trl import pack_dataset

    chat = load_chat(model)
    chat.tokenizer.apply_chat_template(build_messages("Start", "up"))
    header = chat.detokenize(chat.header_ids)
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as directory:
        pq.write_table(pq.read_table(file)[:8], first_rows := f"{directory}/first.parquet")
        for source in (first_rows, file):  # the first pass warms up imports
            start = time.perf_counter()
            data = datasets.Dataset.from_parquet(source, cache_dir=directory)
            mapped = partial(data.map, batched=True, batch_size=250, remove_columns=data.column_names)
            inputs = mapped(
                tokenize_baseline_qas, fn_kwargs={"model": model, "batched": batched}, num_proc=os.cpu_count()
            )
            documents = mapped(tokenize_baseline_contexts, fn_kwargs={"model": model, "header": header})
            pack_dataset(inputs, BUDGETS.max_input_tokens)
            seconds = time.perf_counter() - start
            print(f"The usual way: {len(inputs):,} QAs in {seconds:.1f} s", file=sys.stderr)

        def truncate_after_last_stop(ids: np.ndarray) -> np.ndarray:
            return ids[: np.flatnonzero(ids == chat.stop_ids[0])[-1] + 1]

        sequences = map(truncate_after_last_stop, inputs.data["input_ids"].to_numpy())
        return {
            "seconds": seconds,
            "ids": [compute_checksum(sequences), compute_checksum(documents.data["ids"].to_numpy())],
        }


def run_library(model: str, files: str, in_full: bool) -> Metrics:
    chat = load_chat(model)
    data = DataConfig(files, answer_space=False)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["CTX_TO_LORA_CACHE"] = directory
        prepare(DataConfig("bundled/qa.jsonl", answer_space=False), chat)  # warms up imports
        start = time.perf_counter()
        corpus = prepare(data, chat)
        plan = corpus.packs(BUDGETS)
        cold = time.perf_counter()
        prepare(DataConfig(files, answer_space=False, max_qas_len=3072), chat).packs(OTHER_BUDGETS)
        metrics = {"seconds": cold - start, "second_run_seconds": time.perf_counter() - cold}
        stats = packing_stats(corpus, BUDGETS)
        metrics |= {"qas": stats.qas + stats.skipped_qas, "peak_gb": read_peak_gb(), "fill": stats.input_efficiency}
        metrics["used_fastokens"] = chat.encoder.fast is not None
        if in_full:
            every = list(prepare(DataConfig(files, answer_space=False, max_qas_len=None), chat).packs(BUDGETS))
            chunks = {c.tobytes(): c for p in every for c in np.split(p.context_ids, p.context_cu_seqlens[1:-1])}
            sequences = (ids for pack in every for ids in np.split(pack.input_ids, pack.cu_seqlens[1:-1]))
            metrics |= {
                "ids": [compute_checksum(sequences), compute_checksum(chunks.values())],
                "next_fit": compute_next_fit_fill(plan),
            }
            metrics["stats"] = stats.to_dict()
        return metrics


def read_peak_gb() -> float:
    """Return this process's peak resident memory. `getrusage` would include the parent's."""
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def compute_next_fit_fill(plan: PackingPlan) -> float:
    packs = 0
    capacity = 0
    for length in plan.sample_lengths.tolist():
        if length > capacity:
            packs = packs + 1
            capacity = BUDGETS.max_input_tokens
        capacity -= length
    return float(plan.sample_lengths.sum() / packs / BUDGETS.max_input_tokens)


def run_in_subprocess(function: Callable[..., Metrics], *arguments: Any) -> Metrics:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare_with_baseline(model: str, work: Path) -> tuple[Metrics, dict[str, bool]]:
    file = str(work / "part-00.parquet")
    runs = [run_in_subprocess(run_library, model, file, in_full) for in_full in (True, False, False)]
    baseline, batched = (run_in_subprocess(run_baseline, model, file, batched) for batched in (False, True))
    cold, second = (statistics.median(run[key] for run in runs) for key in ("seconds", "second_run_seconds"))
    stats = runs[0]["stats"]
    table = pq.read_table(file).to_pydict()
    texts = table["context"] + [text for name in ("prompts", "responses") for row in table[name] for text in row]
    metrics = {
        "cold_seconds": [run["seconds"] for run in runs],
        "used_fastokens": runs[0]["used_fastokens"],
        "second_run_seconds": second,
        "usual_seconds": baseline["seconds"],
        "usual_batched_seconds": batched["seconds"],
        "speed_up": baseline["seconds"] / cold,
        "speed_up_over_batched": batched["seconds"] / cold,
        "next_fit_fill": runs[0]["next_fit"],
        "distinct_texts": len(set(texts)) / len(texts),
        "stats": stats,
    }
    suggested = stats["suggested"]
    return metrics, {
        "identical ids": runs[0]["ids"] == baseline["ids"] == batched["ids"],
        "10x the usual way": metrics["speed_up"] >= 10,
        "99.5% of the binding budget": stats["input_efficiency"] >= 0.995,
        "95% of both suggested budgets": min(suggested["input_efficiency"], suggested["context_efficiency"]) >= 0.95,
        "other budgets in a tenth of the time": second <= cold / 10,
    }


def measure_scaling(model: str, work: Path) -> tuple[Metrics, dict[str, bool]]:
    runs = [
        run_in_subprocess(run_library, model, str(work / f"part-{files}.parquet"), False)
        for files in ("00", "0[0-5]", "*")
    ]
    quarter, full = (run["seconds"] / run["qas"] for run in runs[1:])
    return {"runs": runs}, {"linear time": full <= 1.25 * quarter, "under 2 GB": runs[-1]["peak_gb"] < 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["compare", "scale"])
    parser.add_argument("--text", required=True, help="QA data whose contexts are natural text, such as SQuAD")
    parser.add_argument(
        "--work", required=True, type=Path, help="the directory for generated files; scale needs 1.3 GB"
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model, or Gemma's tokenizer.model"
    )
    arguments = parser.parse_args()
    if Path(arguments.model).is_file():
        arguments.model = convert_gemma_tokenizer(Path(arguments.model), arguments.work / "gemma_tokenizer")
    make_files(arguments.text, arguments.work, 1 if arguments.part == "compare" else 24)
    metrics, targets = (compare_with_baseline if arguments.part == "compare" else measure_scaling)(
        arguments.model, arguments.work
    )
    print(json.dumps(metrics, indent=2))
    for target, met in targets.items():
        print(f"{'met   ' if met else 'MISSED'} {target}")
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    main()
