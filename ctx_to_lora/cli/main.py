"""`ctx-to-lora COMMAND`. Each command is a module of `commands`, imported only when it is run."""

import argparse
import atexit
import ctypes
import gc
import io
import os
import platform
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from ctx_to_lora.errors import CtxToLoraError

# These take Hydra overrides. Their modules have `run_command(job)`, which returns what goes into result.json.
EXPERIMENTS = {
    "packing-stats": "show how QA data would be packed, without loading a model",
    "selfgen": "have a model write and answer questions about documents",
    "train": "train a hypernetwork",
    "eval": "score a checkpoint on QA data, with control conditions",
    "sft": "fine-tune an ordinary LoRA on chats or QAs",
}
# These take ordinary arguments. Their modules have `add_arguments(parser)` and `run_command(arguments)`.
TOOLS = {
    "ask": "answer questions about a document, from its adapter",
    "internalize": "turn a document into a PEFT adapter",
    "export": "write an adapter as a merged model or a GGUF file",
    "push": "upload a checkpoint, adapter, model or GGUF file to the Hub",
    "serve": "serve documents as adapters, over the OpenAI API",
    "profile": "measure an OpenAI-compatible endpoint's latency and throughput",
    "score": "score an OpenAI-compatible endpoint's answers",
    "release": "quantize an adapter, then start, stress, profile and score it",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("ctx-to-lora", description="Turn documents into LoRA adapters.")
    parser.add_argument("--version", action="version", version=version("ctx-to-lora"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        for name, summary in (EXPERIMENTS | TOOLS).items()
    }
    command = parser.parse_args(argv[:1]).command
    module = f"ctx_to_lora.cli.commands.{command.replace('-', '_')}"
    keep_freed_memory()
    reduce_garbage_collection()
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack an answer's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if command in EXPERIMENTS:
            from ctx_to_lora.cli.hydra_launcher import launch_experiment

            launch_experiment(command, module, argv[1:])
        else:
            tool = import_module(module)
            tool.add_arguments(parsers[command])
            tool.run_command(parsers[command].parse_args(argv[1:]))
    except (CtxToLoraError, OSError) as error:
        if os.environ.get("CTX_TO_LORA_TRACEBACK"):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Stopped.", file=sys.stderr)
        sys.exit(130)


def keep_freed_memory() -> None:
    """Stop glibc from returning each freed large tensor to the kernel, which causes page faults on the next one."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**28)


def reduce_garbage_collection() -> None:
    """torch and transformers create a million objects. Cycle collection over them takes a fifth of a short run."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
