"""How much one long request slows a short one on our server.

    python experiments/benchmarks/benchmark_interference.py smollm2-135m-squad

Each short request is timed on the idle server, during each kind of long request, and just after that request's client
has disconnected. The exit status is 1 if a median is more than 5 times the idle one.
"""

import argparse
import json
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from statistics import median

import httpx
from serving_processes import start_library_server

from ctx_to_lora.assets import SHIPPED
from ctx_to_lora.data.synthetic import fact_sheets
from ctx_to_lora.formatting import format_table

MAX_SLOWDOWN = 5
UPLOAD_CHARACTERS = 37_000
PROMPT_CHARACTERS = 24_000
HEAD_START_SECONDS = 0.5  # the long request's lead over the short one
SHEETS = [sheet.context for sheet in fact_sheets.generate_documents("validation")]
LONG_TEXT = "\n\n".join(SHEETS * 10)


def build_chat(model: str, prompt: str, max_tokens: int) -> dict:
    messages = [{"role": "user", "content": prompt}]
    return {"model": model, "messages": messages, "max_tokens": max_tokens, "ignore_eos": True}


def start_request(url: httpx.URL, path: str, body: dict) -> socket.socket:
    """Send a POST request without waiting for its reply. Closing the socket disconnects."""
    content = json.dumps(body).encode()
    connection = socket.create_connection((url.host, url.port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def require_pending(connection: socket.socket) -> None:
    """Exit if the long request has already been answered or rejected, which would invalidate the timing."""
    try:
        reply = connection.recv(1000, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return
    sys.exit(f"The long request ended too soon to measure beside it: {reply!r}")


def time_call(request: Callable[[], object]) -> float:
    start = time.perf_counter()
    request()
    return time.perf_counter() - start


def run_benchmark(client: httpx.Client, rounds: int, answer_tokens: int) -> bool:
    sheet_indices = count()

    def post_json(path: str, body: dict) -> dict:
        return client.post(path, json=body).raise_for_status().json()

    def upload_document() -> str:
        return post_json("/v1/documents", {"text": SHEETS[next(sheet_indices) % len(SHEETS)]})["id"]

    def send_chat(model: str = "base") -> None:
        post_json("/v1/chat/completions", build_chat(model, "Who runs the project?", answer_tokens))

    short_requests = {
        "upload": upload_document,
        "chat": send_chat,
        "upload and first question": lambda: send_chat(upload_document()),
    }
    long_requests = {
        "a whole-document adapter": ("/v1/documents", {"text": LONG_TEXT[:UPLOAD_CHARACTERS], "retrieval": False}),
        "a long prompt": ("/v1/chat/completions", build_chat("base", LONG_TEXT[:PROMPT_CHARACTERS], 512)),
    }
    send_chat(upload_document())  # warm-up
    rows = []
    slowdowns = []
    for short_name, short_request in short_requests.items():
        idle = median(time_call(short_request) for _ in range(rounds))
        for long_name, (path, body) in long_requests.items():
            during = []
            after = []
            for _ in range(rounds):
                with start_request(client.base_url, path, body) as connection:
                    time.sleep(HEAD_START_SECONDS)
                    require_pending(connection)
                    during.append(time_call(short_request))
                after.append(time_call(short_request))
            ratios = [median(during) / idle, median(after) / idle]
            slowdowns += ratios
            rows.append([f"{short_name}, {long_name}", f"{idle:.3f}", *(f"{ratio:.1f}x" for ratio in ratios)])
    print(format_table(["Short request, long request", "Idle seconds", "Beside it", "After its disconnect"], rows))
    print(f"The largest slowdown is {max(slowdowns):.1f}x (target: at most {MAX_SLOWDOWN}x)")
    return max(slowdowns) <= MAX_SLOWDOWN


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", nargs="?", default=SHIPPED)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--answer-tokens", type=int, default=16)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as store,
        start_library_server(arguments.checkpoint, store) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
    ):
        sys.exit(not run_benchmark(client, arguments.rounds, arguments.answer_tokens))
