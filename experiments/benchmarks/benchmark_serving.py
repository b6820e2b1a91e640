"""Our server compared with plain PEFT servers, and optionally with llama-server, on loopback.

    python experiments/benchmarks/benchmark_serving.py [CHECKPOINT] [--first-token] [--llama]

Each client has its own document and gets a fixed number of tokens. The servers alternate in each round, and the median
round is reported. PEFT gets the fastest of its settings: each precision that the hardware supports, and for one client
also its adapter merged into the base. The exit status is 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from serving_processes import start_library_server, start_server

from ctx_to_lora.assets import SHIPPED
from ctx_to_lora.client.profile import Workload, measure_level, time_request
from ctx_to_lora.data import ChatFormat, prepend_context
from ctx_to_lora.data.synthetic import fact_sheets
from ctx_to_lora.export import export
from ctx_to_lora.export.llama_server import run_llama_server
from ctx_to_lora.files import read_json
from ctx_to_lora.formatting import format_table
from ctx_to_lora.model.linear import has_cpu_bfloat16
from ctx_to_lora.openai_client import Endpoint

CLIENTS = 10
SINGLE_CLIENT_TOKENS = 32  # one client sends short requests until it has this many tokens
FIXED = {"temperature": 0, "ignore_eos": True}
QUANTS = ("bf16", "q8_0")
SHEETS = fact_sheets.generate_documents("validation")
QUESTIONS = [qa.question for sheet in SHEETS for qa in sheet.qas]


class Ratio(NamedTuple):
    name: str
    value: float
    target: float


class LlamaAdapterEndpoint(Endpoint):
    """llama-server selects adapters by index, in its `lora` request field."""

    def stream_chat(self, messages: list, **body: object) -> object:
        self._client.headers["Connection"] = "close"  # llama-server closes the connection after each stream
        scales = [{"id": i, "scale": int(str(i) == body["model"])} for i in range(CLIENTS + 1)]
        return super().stream_chat(messages, **body, lora=scales)


def build_long_document(chat: ChatFormat, tokens: int) -> str:
    ids = chat.encoder.encode(["\n\n".join(sheet.context for sheet in SHEETS)]).values
    assert len(ids) >= tokens
    return chat.decode(ids[:tokens])


def measure_throughput(endpoint: Endpoint, models: list[str], clients: int, **body: object) -> Callable[[int], float]:
    def measure_token_rate(length: int) -> float:
        request_count = max(1, SINGLE_CLIENT_TOKENS // length) if clients == 1 else 1
        level = measure_level(endpoint, Workload(models, QUESTIONS, length, FIXED | body), clients, request_count)
        assert not level.errors and level.tokens_per_request == length, level
        return level.tokens_per_second

    return measure_token_rate


def select_fastest(runs: dict[str, Callable[[int], float]]) -> tuple[str, Callable[[int], float]]:
    """Return the name and function of the fastest run, by a short trial after a warm-up."""
    return max(runs.items(), key=lambda item: (item[1](4), item[1](8))[1])


def measure_first_token(endpoint: Endpoint, model: str, document: str = "", **body: object) -> Callable[[], float]:
    questions = iter(QUESTIONS)

    def time_first_token() -> float:
        prompt = prepend_context(document, next(questions)) if document else next(questions)
        timing = time_request(endpoint, Workload([], max_tokens=3, body=FIXED | body), model, prompt)
        assert timing.first_token_seconds, timing
        return timing.first_token_seconds

    return time_first_token


def compare_throughput(
    library: Endpoint, peft: Endpoint, llamas: dict[str, Endpoint], ids: list[str], arguments: argparse.Namespace
) -> list[Ratio]:
    dtypes = ["float32", "bfloat16"] if torch.cuda.is_available() or has_cpu_bfloat16() else ["float32"]
    single_name, run_single = select_fastest(
        {
            f"PEFT, 1 client ({dtype}, {'merged' if merge else 'not merged'})": measure_throughput(
                peft, ids, 1, dtype=dtype, batch=1, merge=merge
            )
            for dtype in dtypes
            for merge in (False, True)
        }
    )
    mixed_name, run_mixed = select_fastest(
        {
            f"PEFT, {CLIENTS} clients in mixed batches ({dtype})": measure_throughput(
                peft, ids, CLIENTS, dtype=dtype, batch=CLIENTS
            )
            for dtype in dtypes
        }
    )
    runs = {
        "serve, 1 client": measure_throughput(library, ids, 1),
        single_name: run_single,
        f"serve, {CLIENTS} clients": measure_throughput(library, ids, CLIENTS),
        mixed_name: run_mixed,
    }
    for name, llama in llamas.items():
        runs[f"{name}, {CLIENTS} clients"] = measure_throughput(llama, list(map(str, range(CLIENTS))), CLIENTS)
    runs[f"serve, {CLIENTS} clients"](2)  # loads the adapters
    ratios = []
    for length in arguments.output_tokens:
        rounds = [{name: run(length) for name, run in runs.items()} for _ in range(arguments.rounds)]
        rate = {name: median(each[name] for each in rounds) for name in runs}
        rows = [[name, f"{rate[name]:.1f}", " ".join(f"{each[name]:.1f}" for each in rounds)] for name in runs]
        print(format_table([f"Answers of {length} tokens", "Tokens/s", "Rounds"], rows), end="\n\n", flush=True)
        many_ratio = rate[f"serve, {CLIENTS} clients"] / rate[mixed_name]
        ratios += [
            Ratio(f"{CLIENTS} documents, {length} tokens, over PEFT's mixed batches", many_ratio, 2),
            Ratio(f"1 client, {length} tokens, over PEFT", rate["serve, 1 client"] / rate[single_name], 1.5),
        ]
    return ratios


def compare_first_token(library: Endpoint, llamas: dict[str, Endpoint], document: str, document_id: str) -> Ratio:
    adapter = measure_first_token(library, document_id)
    uncached = {"serve": measure_first_token(library, "base", document)}
    uncached |= {
        name: measure_first_token(llama, "base", document, cache_prompt=False) for name, llama in llamas.items()
    }
    waits: dict[str, list[float]] = {"adapter, serve": []}
    for name, run in uncached.items():
        waits["adapter, serve"] += [adapter() for _ in range(7)]
        waits[f"in the prompt, {name}"] = [run()]
    for name, llama in llamas.items():
        cached = measure_first_token(llama, "base", document)
        adapted = measure_first_token(llama, str(CLIENTS), cache_prompt=False)
        waits[f"in the prompt and cached, {name}"] = [cached() for _ in range(6)][1:]
        waits[f"adapter, {name}"] = [adapted() for _ in range(6)][1:]
    wait = {name: median(values) for name, values in waits.items()}
    rows = [[name, f"{seconds * 1000:,.0f}"] for name, seconds in wait.items()]
    print(format_table(["The long document", "First token (ms)"], rows), end="\n\n")
    best_uncached = min(wait[f"in the prompt, {name}"] for name in uncached)
    return Ratio("First token, over the fastest uncached prompt", best_uncached / wait["adapter, serve"], 50)


def main(arguments: argparse.Namespace, work: Path, stack: ExitStack) -> bool:
    def connect_endpoint(url: str, kind: type[Endpoint] = Endpoint) -> Endpoint:
        return stack.enter_context(kind(url, retries=0, timeout_s=600))

    def add_document(text: str) -> str:
        return library.send_request("POST", "documents", {"text": text, "retrieval": False})["id"]

    library = connect_endpoint(stack.enter_context(start_library_server(arguments.checkpoint, work / "store")).url)
    base = read_json(work / "store" / "store.json")["base"]["name"]
    ids = [add_document(sheet.context) for sheet in SHEETS[:CLIENTS]]
    directories = [work / "store" / name for name in ids]
    peft_server = start_server(Path(__file__).with_name("serving_peft.py"), base, *directories)
    peft = connect_endpoint(stack.enter_context(peft_server).url)
    if arguments.first_token:
        document = build_long_document(ChatFormat.from_pretrained(base), arguments.document_tokens)
        start = time.perf_counter()
        directories.append(work / "store" / add_document(document))
        long_document = {
            "tokens": arguments.document_tokens,
            "internalize_seconds": round(time.perf_counter() - start, 2),
            "adapter_bytes": (directories[-1] / "adapter_model.safetensors").stat().st_size,
            "kv_cache_bytes": compute_kv_cache_bytes(base, arguments.document_tokens),
        }
        print(f"The long document: {json.dumps(long_document)}", end="\n\n")
    llamas = {}
    if arguments.llama:
        loras = ",".join(export(each, work / f"{each.name}.gguf", to="gguf-adapter").path for each in directories)
        flags = ["--parallel", str(CLIENTS), "--kv-unified", "--ctx-size", "8192", "--cache-ram", "0"]
        for quant in QUANTS:
            gguf = export(directories[0], work / f"{quant}.gguf", to="gguf-base", quant=quant).path
            url = stack.enter_context(run_llama_server(gguf, *flags, lora=loras))
            llamas[f"llama-server ({quant})"] = connect_endpoint(url, LlamaAdapterEndpoint)

    ratios = compare_throughput(library, peft, llamas, ids, arguments)
    if arguments.first_token:
        ratios.append(compare_first_token(library, llamas, document, directories[-1].name))
    for name, value, target in ratios:
        print(f"{name}: {value:.2f}x (target {target}x{'' if value >= target else ', MISSED'})")
    return all(ratio.value >= ratio.target for ratio in ratios)


def compute_kv_cache_bytes(base: str, tokens: int) -> int:
    """Return the size of the document's key-value cache at 16 bits."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(base)
    return tokens * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", nargs="?", default=SHIPPED)
    parser.add_argument("--output-tokens", type=int, nargs="+", default=[8, 64], help="the lengths of the answers")
    parser.add_argument("--first-token", action="store_true", help="also time a long document's first token")
    parser.add_argument("--llama", action="store_true", help="also measure llama-server, which must be on the PATH")
    parser.add_argument("--document-tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as work, ExitStack() as stack:
        sys.exit(not main(parser.parse_args(), Path(work), stack))
