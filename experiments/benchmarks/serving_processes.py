"""Servers in subprocesses, for the serving benchmark and the soak test."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple


class ServerProcess(NamedTuple):
    url: str
    process: subprocess.Popen


@contextmanager
def start_server(*arguments: object) -> Iterator[ServerProcess]:
    """Start Python with `arguments`, and yield once it prints its URL. It is killed with SIGKILL on exit."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            ready_line = next((line for line in process.stdout if line.startswith("Listening on")), None)
            yield ServerProcess((ready_line or sys.exit(f"{arguments} did not start")).split()[-1], process)
        finally:
            process.kill()


def start_library_server(checkpoint: str, store: object, *flags: object) -> AbstractContextManager[ServerProcess]:
    return start_server("-m", "ctx_to_lora", "serve", "--checkpoint", checkpoint, "--store", store, "--port", 0, *flags)
