"""`ctx-to-lora score`."""

import argparse
from contextlib import ExitStack
from dataclasses import asdict, replace

from ctx_to_lora.cli import endpoint_arguments
from ctx_to_lora.client.judge import Judge
from ctx_to_lora.client.profile import wait_until_ready
from ctx_to_lora.client.score import WITH_CONTROLS, ModelUnderTest, score_endpoint
from ctx_to_lora.documents import read_document
from ctx_to_lora.errors import require
from ctx_to_lora.eval.config import EvalConfig
from ctx_to_lora.files import write_json, write_json_lines
from ctx_to_lora.openai_client import KEY_VARIABLE, Endpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    endpoint_arguments.add_endpoint_arguments(parser)
    endpoint_arguments.add_data_arguments(parser, "to ask and score", required=True)
    parser.add_argument(
        "--max-tokens",
        type=int,
        default=EvalConfig.max_new_tokens,
        help="the token limit per answer (default: %(default)s)",
    )
    parser.add_argument("--concurrency", type=int, default=8, help="concurrent requests (default: 8)")
    parser.add_argument(
        "--rank-by", metavar="METRIC", help="the metric that ranks answers (default: the judge, or else f1)"
    )
    endpoint_arguments.add_out_arguments(parser, "score")
    models = parser.add_argument_group("models to score (default: the server's only model)")
    models.add_argument("--model", nargs="+", default=[], help="models that receive only the question")
    models.add_argument(
        "--in-context", nargs="+", default=[], metavar="MODEL", help="models that also receive the document"
    )
    models.add_argument(
        "--internalize",
        action="store_true",
        help="with `ctx-to-lora serve`: score each document's adapter, another document's, and no adapter",
    )
    judge = parser.add_argument_group("LLM judge")
    judge.add_argument("--judge", metavar="MODEL", help="a model that also scores each answer")
    judge.add_argument("--rubric", metavar="FILE", help="the judge's scoring criteria")
    judge.add_argument("--judge-url", metavar="URL", help="the judge's server (default: the same server)")
    judge.add_argument("--judge-key-variable", metavar="NAME", help="the environment variable with that server's key")


def run_command(arguments: argparse.Namespace) -> None:
    require(
        bool(arguments.judge) == bool(arguments.rubric or arguments.judge_url) == bool(arguments.rubric),
        "A judge needs both --judge and --rubric.",
    )
    output = endpoint_arguments.find_output(arguments, "score", ["answers.jsonl"], "rank_by")
    documents = endpoint_arguments.load_documents(arguments)
    with ExitStack() as stack:
        endpoint = stack.enter_context(Endpoint(arguments.url, timeout_s=arguments.timeout))
        judge = _create_judge(arguments, stack) if arguments.judge else None
        with Endpoint(arguments.url, timeout_s=arguments.timeout, retries=0) as probe:
            wait_until_ready(probe, arguments.wait)
        candidates = [
            *(WITH_CONTROLS if arguments.internalize else ()),
            *(ModelUnderTest(model, model) for model in arguments.model),
            *(ModelUnderTest(f"{model}, document in the prompt", model, "prompt") for model in arguments.in_context),
        ] or [ModelUnderTest(endpoint.model, endpoint.model)]
        scoring = score_endpoint(
            endpoint,
            documents,
            [replace(candidate, body=arguments.body) for candidate in candidates],
            max_tokens=arguments.max_tokens,
            concurrency=arguments.concurrency,
            judge=judge,
            rank_by=arguments.rank_by,
        )
    print(scoring)
    with output.stage(publish_on_error=True) as directory:
        write_json(directory / endpoint_arguments.RESULT, {"url": endpoint.url, **scoring.summary})
        write_json_lines(directory / "answers.jsonl", map(asdict, scoring.answers))
        scoring.require_no_errors()
    print(f"\nWrote {output.directory}")


def _create_judge(arguments: argparse.Namespace, stack: ExitStack) -> Judge:
    """Create the judge. The API key of the scored server is never sent to a different judge server."""
    key_variable = arguments.judge_key_variable or (None if arguments.judge_url else KEY_VARIABLE)
    url = arguments.judge_url or arguments.url
    endpoint = Endpoint(url, model=arguments.judge, key_variable=key_variable, timeout_s=arguments.timeout)
    return Judge(stack.enter_context(endpoint), read_document(arguments.rubric))
