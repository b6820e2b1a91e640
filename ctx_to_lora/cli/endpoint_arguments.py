"""Arguments shared by `profile`, `score` and `release`."""

import argparse
import json
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from ctx_to_lora.client.profile import Sweep
from ctx_to_lora.data import Document, read_documents
from ctx_to_lora.errors import require
from ctx_to_lora.openai_client import KEY_VARIABLE
from ctx_to_lora.outputs import Output, read_marker

RESULT = "result.json"


def add_endpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url", help=f"the server's URL, such as http://localhost:8000; its key, if any, is read from {KEY_VARIABLE}"
    )
    parser.add_argument(
        "--wait", type=float, default=60, metavar="S", help="time to wait for the server to be ready (default: 60 s)"
    )
    parser.add_argument("--timeout", type=float, default=120, metavar="S", help="request timeout (default: 120 s)")
    parser.add_argument(
        "--body", type=parse_json_object, default={}, metavar="JSON", help='extra request fields, such as {"top_k": 5}'
    )


def parse_json_object(text: str) -> dict[str, Any]:
    parsed = json.loads(text)
    require(isinstance(parsed, dict), "Give a JSON object.")
    return parsed


def add_out_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("--out", type=Path, help=f"the output directory (default: a new one, runs/{name}-N)")
    parser.add_argument(
        "--overwrite", action="store_true", help="allow a directory that is not empty, and replace an earlier result"
    )


def find_output(arguments: argparse.Namespace, command: str, names: Sequence[str], result_key: str) -> Output:
    """Validate `--out` before any work is done.

    `names` are the files that `command` writes besides RESULT. `result_key` is a key that only its RESULT has, which
    identifies a directory that release 0.1.0 wrote without a manifest.
    """
    numbered = (Path("runs", f"{command}-{index}") for index in count(1))
    directory = (arguments.out or next(path for path in numbered if not path.exists())).expanduser()
    is_empty = not any(directory.glob("[!.]*"))
    require(arguments.overwrite or is_empty, f"{directory} is not empty. Name another, or --overwrite.")
    patterns = [RESULT, *names]
    owned = patterns if result_key in read_marker(directory / RESULT) else []
    output = Output.from_command(directory, command, patterns, owned)
    inputs = [vars(arguments).get(name) for name in ("data", "rubric", "adapter", "base")]
    output.validate(overwrite=arguments.overwrite, inputs=inputs)
    return output


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    def add_flag(flag: str, default: Any, meaning: str, **more: Any) -> None:
        more.setdefault("type", int)
        parser.add_argument(flag, default=default, help=f"{meaning} (default: %(default)s)", **more)

    add_flag(
        "--concurrency", list(Sweep.concurrency), "the numbers of concurrent clients to measure", nargs="+", metavar="N"
    )
    add_flag("--requests", Sweep.requests, "requests per client at each concurrency", metavar="N")
    add_flag("--stress-requests", Sweep.stress_requests, "requests sent sequentially before the sweep", metavar="N")
    add_flag("--max-tokens", Sweep.max_tokens, "the token limit of each timed response", metavar="N")
    add_flag(
        "--latency-limit",
        Sweep.latency_limit_seconds,
        "report the highest throughput whose p90 latency is within this limit",
        type=float,
        metavar="S",
    )


def build_sweep(arguments: argparse.Namespace) -> Sweep:
    concurrency = sorted(set(arguments.concurrency))
    return Sweep(
        concurrency, arguments.requests, arguments.stress_requests, arguments.max_tokens, arguments.latency_limit
    )


def add_data_arguments(parser: argparse.ArgumentParser, purpose: str, required: bool = False) -> None:
    parser.add_argument("--data", required=required, help=f"QA data, in any form that `eval` reads, {purpose}")
    parser.add_argument("--split", help="the split of --data, such as validation[:100]")


def load_documents(arguments: argparse.Namespace) -> list[Document]:
    return read_documents(arguments.data, arguments.split) if arguments.data else []
