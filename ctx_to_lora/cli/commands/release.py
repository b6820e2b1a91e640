"""`ctx-to-lora release`."""

import argparse

from ctx_to_lora.cli import endpoint_arguments
from ctx_to_lora.client.release import ADAPTER, BASE, DEFAULT_QUANT, PLOT, REPORT, release_adapter
from ctx_to_lora.export.formats import QUANTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", help="a PEFT adapter directory, a run of `sft` or a Hub id")
    parser.add_argument("--base", help="the path of the adapter's base model, if it has moved")
    parser.add_argument(
        "--quant", choices=QUANTS, default=DEFAULT_QUANT, help="the base model's quantization (default: %(default)s)"
    )
    parser.add_argument("--push", metavar="REPO_ID", help="upload both files to this private repository on the Hub")
    endpoint_arguments.add_data_arguments(parser, "to score with and without the adapter")
    endpoint_arguments.add_sweep_arguments(parser)
    endpoint_arguments.add_out_arguments(parser, "release")


def run_command(arguments: argparse.Namespace) -> None:
    output = endpoint_arguments.find_output(
        arguments, "release", [BASE, "base.Modelfile", ADAPTER, PLOT, REPORT], "stages"
    )
    documents = endpoint_arguments.load_documents(arguments)
    sweep = endpoint_arguments.build_sweep(arguments)
    with output.stage(publish_on_error=True) as directory:
        outcome = release_adapter(
            arguments.adapter,
            directory,
            quant=arguments.quant,
            base=arguments.base,
            repo_id=arguments.push,
            documents=documents,
            sweep=sweep,
        )
    print(f"{outcome}\n\nWrote {output.directory / REPORT}")
