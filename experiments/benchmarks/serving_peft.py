"""The plain server that the benchmark compares with: stock transformers and PEFT behind a queue.

    python experiments/benchmarks/serving_peft.py BASE ADAPTER_DIRECTORY...

A request says which `dtype` to use, and its `batch`: 1 switches to its adapter with `set_adapter`, and more waits for
that many requests and decodes them as one of PEFT's mixed batches. With `merge`, it gets a copy of the base that has
its adapter merged in. Models are loaded on first use, and answers are sent whole.
"""

import json
import sys
from concurrent.futures import Future
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Queue
from threading import Thread

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from ctx_to_lora.cli.main import keep_freed_memory

requests: Queue[tuple[dict, Future]] = Queue()


class PeftRequestHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        answer: Future = Future()
        requests.put((json.loads(self.rfile.read(int(self.headers["Content-Length"]))), answer))
        chunk = json.dumps(answer.result())
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"data: {chunk}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *_: object) -> None:
        pass


class PeftServer(ThreadingHTTPServer):
    request_queue_size = 64


def load_model(base: str, directories: list[Path], dtype: str) -> PeftModel:
    stock = AutoModelForCausalLM.from_pretrained(base, dtype=getattr(torch, dtype))
    model = PeftModel.from_pretrained(stock, directories[0], directories[0].name, autocast_adapter_dtype=False)
    for directory in directories[1:]:
        model.load_adapter(directory, directory.name, autocast_adapter_dtype=False)
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def main(base: str, *directories: str) -> None:
    keep_freed_memory()
    paths = {path.name: path for path in map(Path, directories)}

    @cache
    def get_model(dtype: str, merged_name: str | None) -> torch.nn.Module:
        if merged_name:
            return load_model(base, [paths[merged_name]], dtype).merge_and_unload()
        return load_model(base, list(paths.values()), dtype)

    tokenizer = AutoTokenizer.from_pretrained(base, padding_side="left")
    server = PeftServer(("127.0.0.1", 0), PeftRequestHandler)
    Thread(target=server.serve_forever, daemon=True).start()
    print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
    while True:
        first, answer = requests.get()
        batch = [(first, answer), *(requests.get() for _ in range(first["batch"] - 1))]
        model = get_model(first["dtype"], first["model"] if first.get("merge") else None)
        length = first["max_tokens"]
        names = [body["model"] for body, _ in batch]
        chats = [body["messages"] for body, _ in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        mixed = {"adapter_names": names} if len(batch) > 1 else {}
        if not mixed and not first.get("merge") and model.active_adapter != names[0]:
            model.set_adapter(names[0], inference_mode=True)
        with torch.inference_mode():
            output_ids = model.generate(**inputs.to(model.device), **mixed, max_new_tokens=length, eos_token_id=None)
        for (_, answer), ids in zip(batch, output_ids[:, inputs["input_ids"].shape[1] :], strict=True):
            delta = {"content": tokenizer.decode(ids)}
            answer.set_result({"choices": [{"delta": delta}], "usage": {"completion_tokens": len(ids)}})


if __name__ == "__main__":
    main(*sys.argv[1:])
