"""Servers on free loopback ports, for the duration of a `with` block."""

import json
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from ctx_to_lora.serve.app import bind_socket, create_server
from ctx_to_lora.serve.config import Limits
from ctx_to_lora.serve.service import Service

DOCUMENTS = [
    "The project is led by a small team in the north of the city.",
    "The river runs through green fields and under an old stone bridge.",
    "People say that the museum has the largest collection of maps.",
]
QUESTION = "Who leads the team?"


def build_user_messages(text=QUESTION):
    return [{"role": "user", "content": text}]


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


@dataclass
class RunningServer:
    url: str
    http: httpx.Client
    service: Service | None = None

    @property
    def port(self):
        return httpx.URL(self.url).port

    def create_openai_client(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def add(self, text, **body):
        return self.http.post("/v1/documents", json={"text": text, **body}).raise_for_status().json()["id"]

    def post_chat(self, model="base", **body):
        body = {"model": model, "messages": build_user_messages(), "max_tokens": 6, **body}
        return self.http.post("/v1/chat/completions", json=body)

    def generate_texts(self, model="base", **body):
        return [
            choice["message"]["content"]
            for choice in self.post_chat(model, **body).raise_for_status().json()["choices"]
        ]

    def read_metric(self, name, **labels):
        samples = [
            s for family in text_string_to_metric_families(self.http.get("/metrics").text) for s in family.samples
        ]
        return sum(s.value for s in samples if s.name == f"ctx_to_lora_{name}" and labels.items() <= s.labels.items())


@contextmanager
def run_server(model, store, key=None, limits=None, **options):
    service = Service(model, store, limits=Limits(**limits or {}), **options)
    with closing(service), bind_socket("127.0.0.1", 0, key) as listener:
        listener.listen()
        running = create_server(service, key)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=running.run, args=[[listener]])
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=30, trust_env=False, verify=False) as http:
                yield RunningServer(url, http, service)
        finally:
            running.should_exit = running.force_exit = True
            thread.join()


@contextmanager
def run_scripted_server(answer, models=("m",), ready=lambda: True):
    """A mock endpoint. `answer(body, headers)` gives a text, a status to fail with, or a stream's lines."""

    class ScriptedRequestHandler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def send_reply(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def do_GET(self):
            self.send_reply(200 if ready() else 503, {"data": [{"id": name} for name in models]})

        def do_POST(self):
            response = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers)
            if isinstance(response, int):
                return self.send_reply(response, {"error": {"message": "refused"}})
            if isinstance(response, str):
                return self.send_reply(200, {"choices": [{"message": {"content": response}, "finish_reason": "stop"}]})
            self.send_response(200)
            self.end_headers()
            for chunk in response:
                self.wfile.write(f"data: {chunk if chunk == '[DONE]' else json.dumps(chunk)}\n\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedRequestHandler) as mock_server:
        threading.Thread(target=mock_server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{mock_server.server_port}"
        finally:
            mock_server.shutdown()
