"""Parsing an uploaded file in a child process.

A PDF can take minutes of pure Python. On a thread it would hold the GIL against decoding, and could not be cancelled.
"""

import json
import os
import sys
from contextlib import redirect_stdout

import anyio

from ctx_to_lora.documents import parse_document
from ctx_to_lora.errors import CtxToLoraError, require


async def parse_file(content: bytes, name: str, skip_scanned_pages: bool) -> str:
    """Return the result of `parse_document`. Cancelling the call kills the process."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    request = json.dumps({"name": name, "skip_scanned_pages": skip_scanned_pages}).encode() + b"\n" + content
    process = await anyio.run_process(
        [sys.executable, "-P", "-m", __name__], input=request, env=environment, check=False
    )
    require(process.returncode == 0, f"Cannot read {name}: the parser exited with status {process.returncode}.")
    result = json.loads(process.stdout)
    require("text" in result, result.get("error"))
    return result["text"]


def _parse_stdin() -> dict[str, str]:
    options = json.loads(sys.stdin.buffer.readline())
    try:
        with redirect_stdout(sys.stderr):
            return {"text": parse_document(sys.stdin.buffer.read(), **options)}
    except CtxToLoraError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    print(json.dumps(_parse_stdin()))
