"""Running `llama-server` on a free loopback port for the duration of a `with` block."""

import ctypes
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from ctx_to_lora.errors import CtxToLoraError

HOST = "127.0.0.1"


def find_program(name: str) -> str:
    """The path of one of llama.cpp's programs."""
    path = shutil.which(name)
    if path is None:
        raise CtxToLoraError(f"{name} is not on the PATH. Install llama.cpp: conda-forge and Homebrew have it.")
    return path


def get_last_lines(log: bytes) -> str:
    return "\n".join(log.decode(errors="replace").splitlines()[-12:])


@contextmanager
def run_llama_server(
    model: str | Path, *arguments: str, lora: str | Path | None = None, timeout_seconds: float = 120
) -> Iterator[str]:
    """Serve a GGUF file, and yield the URL (without `/v1`) once it is ready. `arguments` are extra flags."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [find_program("llama-server"), "--model", str(model), *(["--lora", str(lora)] if lora else [])]
    command += [*arguments, "--offline", "--host", HOST, "--port", str(port)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=_make_parent_death_hook()
        )
        try:
            deadline = time.monotonic() + timeout_seconds
            while not _is_ready(port):
                status = process.poll()
                if status is not None or time.monotonic() > deadline:
                    log.seek(0)
                    failure = f"was not ready in {timeout_seconds:g} s" if status is None else f"exited with {status}"
                    raise CtxToLoraError(
                        f"llama-server {failure} on {model}. Its log ends:\n{get_last_lines(log.read())}"
                    )
                time.sleep(0.05)
            yield f"http://{HOST}:{port}"
        finally:
            process.kill()  # it has no state to save
            process.wait()


def _is_ready(port: int) -> bool:
    try:
        with closing(HTTPConnection(HOST, port, timeout=1)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False


def _make_parent_death_hook() -> Callable[[], None] | None:
    """Return a `preexec_fn` that makes Linux kill the child when its parent dies, even if `finally` is skipped."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    set_parent_death_signal = 1
    return lambda: prctl(set_parent_death_signal, signal.SIGKILL)
