"""A mock OpenAI-compatible server on loopback, whose replies the test specifies."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

HANG_UP = object()


def build_completion(text, finish_reason="stop", logprobs=None):
    choice = {"message": {"content": text}, "finish_reason": finish_reason, "logprobs": {"content": logprobs}}
    return {"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}


def reply_in_sequence(*replies):
    """The last one is repeated."""
    remaining = list(replies)
    return lambda body: remaining.pop(0) if len(remaining) > 1 else remaining[0]


@contextlib.contextmanager
def run_mock_server(reply, models=("tiny",)):
    """`reply(body)` gives JSON or bytes, or `(status, content, headers)`, or HANG_UP."""
    seen = []

    class MockRequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_reply({"data": [{"id": name} for name in models]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=body, time=time.monotonic()))
            self.send_reply(reply(body))

        def send_reply(self, given):
            if given is HANG_UP:
                return
            status, content, headers = given if isinstance(given, tuple) else (200, given, {})
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            with contextlib.suppress(OSError):  # the client may have disconnected
                self.send_response(status)
                for name, value in {"Content-Length": len(content), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    class MockServer(ThreadingHTTPServer):
        request_queue_size = 64

    with MockServer(("127.0.0.1", 0), MockRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", seen=seen)
        finally:
            server.shutdown()
