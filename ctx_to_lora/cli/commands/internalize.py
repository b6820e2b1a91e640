"""`ctx-to-lora internalize`."""

import argparse
import math

from ctx_to_lora.cli.model_arguments import add_model_arguments, load_model
from ctx_to_lora.documents import read_document
from ctx_to_lora.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("document", nargs="+", help="a file, or - for standard input; several make one adapter")
    parser.add_argument("--strength", type=float, default=1.0, help="scales the adapter's effect (default: 1)")
    parser.add_argument("--out", required=True, help="the output directory")
    parser.add_argument("--overwrite", action="store_true", help="replace an adapter that ctx-to-lora wrote there")
    parser.add_argument("--skip-scanned-pages", action="store_true", help="leave out PDF pages that have no text")
    add_model_arguments(parser)


def run_command(arguments: argparse.Namespace) -> None:
    from ctx_to_lora.model.adapter import find_adapter_output

    require(math.isfinite(arguments.strength), f"--strength is {arguments.strength}; it must be a finite number.")
    first, *others = (
        read_document(name, skip_scanned_pages=arguments.skip_scanned_pages) for name in arguments.document
    )
    inputs = [*arguments.document, arguments.checkpoint, arguments.base]
    find_adapter_output(arguments.out).validate(overwrite=arguments.overwrite, inputs=inputs)
    model = load_model(arguments)
    adapter = model.solve(sum(map(model.read, others), model.read(first))) if others else model.internalize(first)
    adapter = adapter.scaled(arguments.strength)
    adapter.save_pretrained(arguments.out, overwrite=arguments.overwrite)
    print(f"Wrote a rank-{adapter.rank} adapter for {adapter.base.name} to {arguments.out}")
    token_count = sum(map(model.count_tokens, [first, *others]))
    if f1_description := model.capacity.describe_f1(token_count):
        print(f1_description)
    if token_count > model.passage_tokens:
        print("For a text this long, `ask` and `serve` make an adapter of only the passages that match each question.")
