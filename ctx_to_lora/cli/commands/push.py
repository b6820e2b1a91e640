"""`ctx-to-lora push`."""

import argparse

from ctx_to_lora.hub import push_artifact


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint, a run of `train` or `sft`, an adapter, a model or a GGUF file")
    parser.add_argument("repo_id", help="such as your-name/your-adapter")
    parser.add_argument("--public", action="store_true", help="make it public; anyone can then query its document")


def run_command(arguments: argparse.Namespace) -> None:
    url = push_artifact(arguments.path, arguments.repo_id, private=not arguments.public)
    print(f"Pushed {arguments.path} to {url} ({'public' if arguments.public else 'private'})")
