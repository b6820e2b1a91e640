"""Every feature through the command line, Python and HTTP, on a small input and on ten times as much. Linux only.

    python experiments/benchmarks/benchmark_interfaces.py runs/interfaces [--checkpoint NAME] [--parts PART...]

The documents are pieces of Python's own language reference, on which nothing here was tuned. The `commands` part is
slow, so it is not a default, and it needs llama.cpp on the PATH. Each of its commands works on the previous one's
output, and writes its files and log to the output directory.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import httpx
from serving_processes import start_library_server

from ctx_to_lora.assets import SHIPPED
from ctx_to_lora.cli.main import keep_freed_memory
from ctx_to_lora.data.tokenization.chunks import cut_text
from ctx_to_lora.formatting import format_table

PIECES = [piece for text in dict.fromkeys(topics.values()) for piece in cut_text(text, 1000, len) if len(piece) > 800]
DOCUMENTS = 2
ANSWER_TOKENS = 16

Cells = Iterator[tuple[str, str]]


def measure_seconds(work: Callable[[], Any]) -> tuple[Any, float]:
    """A local copy: the library's version imports torch, and a child's peak memory includes its parent's."""
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def format_duration(work: Callable[[], object]) -> str:
    return f"{measure_seconds(work)[1]:.2f} s"


def build_questions(texts: list[str]) -> list[str]:
    """Two for each text. They quote its words, so that retrieval selects different passages."""
    return [f"What is {' '.join(text.split()[start : start + 6])}?" for text in texts for start in (10, 20)]


def format_sweep_flags(texts: list[str]) -> str:
    return f"--concurrency {len(texts)} --requests 1 --stress-requests 1 --max-tokens {ANSWER_TOKENS}"


def time_command(line: str) -> str:
    """Run a command, and return its wall time and peak resident memory as text."""
    with Path("log.txt").open("a") as log:
        process = subprocess.Popen([sys.executable, "-m", "ctx_to_lora", *line.split()], stdout=log, stderr=log)
        (_, status, usage), seconds = measure_seconds(lambda: os.wait4(process.pid, 0))
    if status:
        sys.exit(f"`{line}` failed. See {Path('log.txt').resolve()}")
    return f"{seconds:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.1f} GB"


def benchmark_commands(checkpoint: str, texts: list[str]) -> Cells:
    Path("documents").mkdir()
    for index, text in enumerate(texts):
        Path("documents", f"{index}.txt").write_text(text, encoding="utf-8")
    Path("all.txt").write_text("\n\n".join(texts), encoding="utf-8")
    model = "model=smollm2-135m"
    lines = {
        "--help": "",
        "selfgen": f"{model} documents=documents selfgen.validation_share=0 selfgen.rounds=1 out=qa",
        "packing-stats": f"{model} data.train=qa out=stats",
        "train": "experiment=squad_cpu data.train=qa train.cache_gb=0 eval.held_out=0 out=run",
        "sft": f"{model} data.train=qa train.epochs=1 eval.held_out=0 out=sft",
        "eval": f"data.eval=qa data.eval_split=train eval.questions=2 eval.max_new_tokens={ANSWER_TOKENS} "
        f"checkpoint={checkpoint} out=eval",
        "ask": f"all.txt What? --max-new-tokens {ANSWER_TOKENS} --checkpoint {checkpoint}",
        "internalize": f"all.txt --out adapter --checkpoint {checkpoint}",
        "export --to merged": "adapter --out merged",
        "export --to gguf": "adapter --out model.gguf",
        "release": f"adapter {format_sweep_flags(texts)} --out release",
    }
    for name, rest in lines.items():
        yield f"`{name}`", time_command(f"{name} {rest}")
    with start_library_server(checkpoint, "command-store") as server:
        document = {"text": "\n\n".join(texts), "retrieval": False}
        document_id = httpx.post(f"{server.url}/v1/documents", json=document, timeout=600).json()["id"]
        yield "`profile`", time_command(f"profile {server.url} --model {document_id} {format_sweep_flags(texts)}")
        flags = f"--data qa --split train --max-tokens {ANSWER_TOKENS}"
        yield "`score --internalize`", time_command(f"score --internalize {server.url} {flags}")


def benchmark_python(checkpoint: str, texts: list[str]) -> Cells:
    from ctx_to_lora import Adapter, ContextModel

    model = ContextModel.from_pretrained(checkpoint)
    questions = build_questions(texts)
    adapter = model.internalize(PIECES[-1])
    yield "`internalize`, as one text", format_duration(partial(model.internalize, "\n\n".join(texts)))
    adapters, seconds = measure_seconds(partial(model.internalize, texts))
    yield "`internalize`, as a list", f"{seconds:.2f} s"
    attached = [adapter for adapter in adapters for _ in range(2)]
    yield "`generate`", format_duration(partial(model.generate, questions, attached, max_new_tokens=ANSWER_TOKENS))
    index, seconds = measure_seconds(partial(model.build_index, "\n\n".join(texts)))
    yield "`build_index`, as one text", f"{seconds:.2f} s"
    generate_from_index = partial(model.generate, questions, index, max_new_tokens=ANSWER_TOKENS)
    yield "`generate` from that index", format_duration(generate_from_index)
    yield "`generate` from that index, again", format_duration(generate_from_index)
    memories = [model.read(PIECES[-1])] * len(texts)
    yield "Adding memories, and `solve`", format_duration(lambda: model.solve(sum(memories[1:], memories[0])))
    yield "`save_pretrained`", format_duration(partial(adapter.save_pretrained, "saved"))
    yield "`Adapter.from_pretrained`", format_duration(partial(Adapter.from_pretrained, "saved"))


def benchmark_http(checkpoint: str, texts: list[str]) -> Cells:
    questions = build_questions(texts)
    with start_library_server(checkpoint, "store") as server, httpx.Client(base_url=server.url, timeout=600) as client:

        def post_json(path: str, **body: object) -> dict:
            return client.post(f"/v1/{path}", json=body).raise_for_status().json()

        def ask_question(document_id: str, question: str) -> dict:
            messages = [{"role": "user", "content": question}]
            return post_json("chat/completions", model=document_id, messages=messages, max_tokens=ANSWER_TOKENS)

        def ask_concurrently(document_id: str) -> str:
            with ThreadPoolExecutor(len(questions)) as clients:
                return format_duration(lambda: list(clients.map(partial(ask_question, document_id), questions)))

        start_bytes = read_resident_bytes(server.process.pid)
        for retrieval, label in [(True, "with retrieval"), (False, "as one adapter")]:
            add_document = partial(post_json, "documents", text="\n\n".join(texts), retrieval=retrieval)
            added, seconds = measure_seconds(add_document)
            stored_bytes = sum(file.stat().st_size for file in Path("store", added["id"]).iterdir())
            yield f"`POST /v1/documents`, {label}", f"{seconds:.2f} s, {stored_bytes / 1e6:.3f} MB on disk"
            yield f"Concurrent chats, {label}", ask_concurrently(added["id"])
            if retrieval:
                yield f"Concurrent chats, {label}, again", ask_concurrently(added["id"])
        end_bytes = read_resident_bytes(server.process.pid)
        yield "The server's memory, before and after", f"{start_bytes / 1e9:.1f} GB, {end_bytes / 1e9:.1f} GB"


def read_resident_bytes(process_id: int) -> int:
    return int(Path(f"/proc/{process_id}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


# `python` is last: it imports torch, and a child's peak memory includes its parent's.
PARTS = {"commands": benchmark_commands, "http": benchmark_http, "python": benchmark_python}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new output directory")
    parser.add_argument("--checkpoint", default=SHIPPED)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["http", "python"])
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help=f"multiples of {DOCUMENTS} documents")
    arguments = parser.parse_args()
    output_directory = arguments.out.resolve()
    checkpoint_path = Path(arguments.checkpoint)
    checkpoint = str(checkpoint_path.resolve()) if checkpoint_path.exists() else arguments.checkpoint
    rows = defaultdict(list)
    keep_freed_memory()
    for part in (part for name, part in PARTS.items() if name in arguments.parts):
        for scale in arguments.scales:
            (output_directory / str(scale)).mkdir(parents=True, exist_ok=True)
            os.chdir(output_directory / str(scale))
            for name, cell in part(checkpoint, PIECES[:: len(PIECES) // (scale * DOCUMENTS)][: scale * DOCUMENTS]):
                print(f"{scale}x {name}: {cell}", file=sys.stderr)
                rows[name].append(cell)
    print(
        format_table(
            ["", *(f"{scale * DOCUMENTS} documents" for scale in arguments.scales)], ([n, *c] for n, c in rows.items())
        )
    )


if __name__ == "__main__":
    main()
