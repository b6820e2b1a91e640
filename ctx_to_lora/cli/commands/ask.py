"""`ctx-to-lora ask`."""

import argparse

from ctx_to_lora.cli.model_arguments import add_model_arguments, add_retrieval_arguments, load_model
from ctx_to_lora.documents import read_document
from ctx_to_lora.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("document", help="a text, HTML, PDF or Word file, or - for standard input")
    parser.add_argument("question", nargs="+", help="one or more questions, each in quotes")
    parser.add_argument("--max-new-tokens", type=int, default=64, help="the token limit per answer (default: 64)")
    parser.add_argument("--skip-scanned-pages", action="store_true", help="leave out PDF pages that have no text")
    add_retrieval_arguments(parser)
    add_model_arguments(parser)


def run_command(arguments: argparse.Namespace) -> None:
    text = read_document(arguments.document, skip_scanned_pages=arguments.skip_scanned_pages)
    require(all(map(str.strip, arguments.question)), "A question is empty.")
    model = load_model(arguments)
    index = model.build_index(text, passage_tokens=arguments.passage_tokens)
    print(*model.generate(arguments.question, index, max_new_tokens=arguments.max_new_tokens), sep="\n")
