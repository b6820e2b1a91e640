"""`ctx-to-lora export`."""

import argparse

from ctx_to_lora.export.exporter import export
from ctx_to_lora.export.formats import DEFAULT_QUANT, FORMS, MAX_ERROR, QUANTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", help="a PEFT adapter directory, a run of `sft`, or a Hub id")
    parser.add_argument(
        "--to",
        required=True,
        choices=FORMS,
        help="respectively: a merged transformers model, a merged GGUF model, a GGUF adapter for "
        "llama.cpp's --lora, or the GGUF base model for that adapter",
    )
    parser.add_argument("--out", required=True, help="a directory for --to merged; otherwise a *.gguf file")
    parser.add_argument(
        "--quant",
        type=str.lower,
        choices=QUANTS,
        metavar="PRECISION",
        help=f"one of {', '.join(QUANTS)} (default: {DEFAULT_QUANT} for a GGUF model; for merged, one that preserves "
        "the adapter)",
    )
    parser.add_argument(
        "--max-error",
        type=float,
        default=MAX_ERROR,
        help="the maximum rounding error, relative to the adapter's update (default: %(default)s)",
    )
    parser.add_argument("--base", help="the path of the adapter's base model, if it has moved")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing export")


def run_command(arguments: argparse.Namespace) -> None:
    print(export(**vars(arguments)))
