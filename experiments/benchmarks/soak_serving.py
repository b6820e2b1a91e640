"""A soak test: valid, malformed, oversized and cancelled requests, while documents are added and deleted.

    python experiments/benchmarks/soak_serving.py runs/demo

Each answer must be the one that its document gave when it was asked alone. The server is then ended with `kill -9`
while documents are being added, and started again. The exit status is 1 if a check fails.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
from serving_processes import start_library_server
from tqdm import tqdm

from ctx_to_lora.data.synthetic import fact_sheets

SHEETS = [sheet.context for sheet in fact_sheets.generate_documents("validation")[:12]]
QUESTIONS = ("Who runs the project?", "Who approved the budget?")
MALFORMED = (b"{", b"[]", b'{"model": "base"}', b'{"model": "base", "messages": [{"role": 1}]}', b"\xff")
# float32, so that an answer does not depend on its batch. The cache is too small for all the documents.
FLAGS = ("--dtype", "float32", "--max-passage-cache-bytes", 20_000_000)
KINDS = {"valid": 45, "malformed": 15, "oversized": 10, "cancelled": 14, "add": 8, "delete": 8}
GROWTH_ALLOWED = 0.02  # of the resident memory, from the middle of the run to its end


class Traffic:
    def __init__(self, http: httpx.Client) -> None:
        self.http = http
        self.statuses = Counter()
        self.sheet_of: dict[str, int] = {}  # every document that was acknowledged
        self.deleted: set[str] = set()
        self.alone = [[self.get_answer(self.add(sheet), q) for q in QUESTIONS] for sheet in range(len(SHEETS))]
        assert all(len(set(answers)) == len(SHEETS) for answers in zip(*self.alone, strict=True)), "train it further"
        self.statuses.clear()

    def send(self, method: str, path: str, **options: object) -> httpx.Response:
        response = self.http.request(method, f"/v1/{path}", **options)
        self.statuses[response.status_code] += 1
        return response

    def add(self, sheet: int) -> str:
        name = self.send("POST", "documents", json={"text": SHEETS[sheet]}).raise_for_status().json()["id"]
        self.sheet_of[name] = sheet
        return name

    def get_answer(self, name: str, question: str) -> str | None:
        response = self.send("POST", "chat/completions", json=build_chat_body(name, question, max_tokens=8))
        return response.json()["choices"][0]["message"]["content"] if response.is_success else None

    def send_random_request(self, seed: int) -> str:
        """Send one request, and name its kind or what was wrong with it."""
        rng = random.Random(seed)
        kind = rng.choices(list(KINDS), list(KINDS.values()))[0]
        live = [name for name in list(self.sheet_of) if name not in self.deleted]
        name = rng.choice(list(self.sheet_of) if rng.random() < 0.05 else live)
        question_index = rng.randrange(len(QUESTIONS))
        if kind == "valid":
            answer = self.get_answer(name, QUESTIONS[question_index])
            if answer is None:
                return "for a deleted document" if name in self.deleted else "FAILED"
            return kind if answer == self.alone[self.sheet_of[name]][question_index] else "WRONG ANSWER"
        if kind == "malformed":
            self.send("POST", rng.choice(["chat/completions", "documents"]), content=rng.choice(MALFORMED))
        elif kind == "oversized":
            path, body = rng.choice(
                [
                    ("documents", {"text": "a " * 2_000_000}),
                    ("documents", {"text": "a " * 150_000}),
                    ("chat/completions", build_chat_body("base", "a " * 10_000)),
                ]
            )
            self.send("POST", path, json=body)
        elif kind == "cancelled":
            body = build_chat_body(
                name, QUESTIONS[question_index], max_tokens=1000, ignore_eos=True, stream=rng.random() < 0.5
            )
            request = self.http.stream("POST", "/v1/chat/completions", json=body, timeout=0.05 + rng.random())
            with suppress(httpx.TimeoutException), request as response:
                self.statuses[response.status_code] += 1
                next(response.iter_raw())
        elif kind == "add" or len(live) < len(SHEETS):
            self.add(rng.randrange(len(SHEETS)))
            return "add"
        else:
            self.deleted.add(name)
            self.send("DELETE", f"documents/{name}")
        return kind


def build_chat_body(model: str, question: str, **body: object) -> dict:
    return {"model": model, "messages": [{"role": "user", "content": question}], **body}


def main(checkpoint: str, requests: int, store: str) -> bool:
    client = {"timeout": 600, "trust_env": False, "headers": {"Connection": "close"}}
    with start_library_server(checkpoint, store, *FLAGS) as server, httpx.Client(base_url=server.url, **client) as http:
        traffic = Traffic(http)
        kinds = Counter()
        memory = []
        with ThreadPoolExecutor(10) as pool:
            for done, kind in enumerate(
                tqdm(pool.map(traffic.send_random_request, range(requests)), total=requests), 1
            ):
                kinds[kind] += 1
                if done % (requests // 10) == 0:
                    memory.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
            statuses = dict(sorted(traffic.statuses.items()))
            time.sleep(2)
            metrics = dict(line.rsplit(" ", 1) for line in http.get("/metrics").text.splitlines() if line[0] != "#")
            adding = [pool.submit(traffic.add, sheet) for sheet in range(len(SHEETS))]
            adding[2].result()
            server.process.kill()
    kept = traffic.sheet_of.keys() - traffic.deleted
    with (
        start_library_server(checkpoint, store, *FLAGS) as server,
        httpx.Client(base_url=server.url, **client) as traffic.http,
    ):
        listed = {entry["id"] for entry in traffic.http.get("/v1/documents").json()["data"]}
        intact = sum(
            traffic.get_answer(name, QUESTIONS[0]) == traffic.alone[traffic.sheet_of[name]][0] for name in kept
        )

    print(f"Requests: {dict(kinds)}\nStatuses: {statuses}")
    print("Resident MB after each tenth:", *(f"{megabytes:.0f}" for megabytes in memory))
    print(f"After kill -9: {intact} of {len(kept)} acknowledged documents answer as before")
    held = ("open_requests", "waiting_requests", "batch_rows", "kv_cache_bytes")
    checks = {
        "no 5xx": max(statuses) < 500 and not any('status="5' in name for name in metrics),
        "every answer is its own document's": not any(kind.startswith(("WRONG", "FAILED")) for kind in kinds),
        "nothing is held afterwards": not any(float(metrics[f"ctx_to_lora_{name}"]) for name in held),
        "memory does not grow": memory[-1] <= (1 + GROWTH_ALLOWED) * memory[4],
        "documents outlive kill -9, and deletions too": intact == len(kept) and not listed & traffic.deleted,
    }
    for name, passed in checks.items():
        print(f"{name}: {'yes' if passed else 'NO'}")
    return all(checks.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--requests", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(not main(arguments.checkpoint, arguments.requests, directory))
