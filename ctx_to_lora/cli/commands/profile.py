"""`ctx-to-lora profile`."""

import argparse

from ctx_to_lora.cli import endpoint_arguments
from ctx_to_lora.client.profile import PROMPTS, Workload, profile_endpoint, wait_until_ready
from ctx_to_lora.files import write_json
from ctx_to_lora.openai_client import Endpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    endpoint_arguments.add_endpoint_arguments(parser)
    parser.add_argument("--model", nargs="+", help="models to request in rotation (default: the server's only one)")
    endpoint_arguments.add_sweep_arguments(parser)
    endpoint_arguments.add_data_arguments(parser, "whose questions are the prompts")
    endpoint_arguments.add_out_arguments(parser, "profile")


def run_command(arguments: argparse.Namespace) -> None:
    sweep = endpoint_arguments.build_sweep(arguments)
    output = endpoint_arguments.find_output(arguments, "profile", ["profile.png"], "stress")
    prompts = [
        qa.question for document in endpoint_arguments.load_documents(arguments) for qa in document.qas
    ] or PROMPTS
    with Endpoint(arguments.url, timeout_s=arguments.timeout, retries=0) as endpoint:
        wait_until_ready(endpoint, arguments.wait)
        workload = Workload(arguments.model or [endpoint.model], prompts, sweep.max_tokens, arguments.body)
        result = profile_endpoint(endpoint, workload, sweep)
    print(result)
    settings = {"url": endpoint.url, "models": workload.models, "max_tokens": sweep.max_tokens, "body": workload.body}
    with output.stage(publish_on_error=True) as directory:
        write_json(directory / endpoint_arguments.RESULT, settings | result.to_json())
        if result.levels:
            result.plot(directory / "profile.png")
        result.require_no_errors()
    print(f"\nWrote {output.directory}")
