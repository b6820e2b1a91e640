"""`ctx-to-lora serve`."""

import argparse
import os
from contextlib import closing
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path

from ctx_to_lora.assets import SHIPPED
from ctx_to_lora.cli.model_arguments import add_model_arguments, add_retrieval_arguments
from ctx_to_lora.errors import require
from ctx_to_lora.openai_client import KEY_VARIABLE
from ctx_to_lora.serve.config import Limits, format_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, default_checkpoint=None)
    add_retrieval_arguments(parser)
    parser.add_argument(
        "--dtype",
        choices=("auto", "float32", "bfloat16"),
        default="auto",
        help="default: bfloat16 where the hardware has it",
    )
    parser.add_argument("--host", default="127.0.0.1", help=f"a non-loopback address requires a key in {KEY_VARIABLE}")
    parser.add_argument("--port", type=int, default=8000, help="0 selects a free port (default: 8000)")
    parser.add_argument("--store", type=Path, help="the document store's directory (default: under ~/.local/share)")
    parser.add_argument(
        "--adapters",
        type=Path,
        nargs="+",
        default=[],
        metavar="DIRECTORY",
        help="PEFT adapters, or directories of them, each served under its directory name",
    )
    parser.add_argument("--chat-template", type=Path, metavar="FILE", help="a Jinja template to use for every model")
    parser.add_argument(
        "--reward-model", metavar="NAME", help="a directory or Hub id of a model that ranks the answers of best_of"
    )
    limits = parser.add_argument_group("limits")
    for limit in fields(Limits):
        meaning = f"{limit.metadata['help']} (default: %(default)s)"
        limits.add_argument(format_flag(limit.name), type=int, default=limit.default, metavar="N", help=meaning)


def run_command(arguments: argparse.Namespace) -> None:
    limits = Limits(**{limit.name: getattr(arguments, limit.name) for limit in fields(Limits)})
    require(
        all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))),
        "The server needs more packages. Install them with: pip install 'ctx-to-lora[serve]'",
    )
    from ctx_to_lora.context_model import ContextModel
    from ctx_to_lora.serve.app import bind_socket, create_server
    from ctx_to_lora.serve.service import Service
    from ctx_to_lora.serve.threads import run_in_thread

    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    options = {"base": arguments.base, "device": arguments.device, "dtype": arguments.dtype}
    with bind_socket(arguments.host, arguments.port, key) as listener:
        checkpoint = arguments.checkpoint or find_store_checkpoint(arguments.store, arguments.base)
        model = run_in_thread(lambda: ContextModel.from_pretrained(checkpoint, **options))
        if arguments.passage_tokens is not None:
            model.passage_tokens = arguments.passage_tokens
        # All checkpoints of a base share its default store, so --checkpoint must not become that store's default.
        is_recorded = arguments.store or not arguments.checkpoint
        path = Path(checkpoint).expanduser()
        source = str(path.resolve()) if path.exists() else checkpoint
        service = Service(
            model,
            arguments.store,
            limits=limits,
            adapters=arguments.adapters,
            chat_template=arguments.chat_template,
            reward_model=arguments.reward_model,
            checkpoint=source if is_recorded else None,
        )
        with closing(service):
            host, port = listener.getsockname()[:2]
            listener.listen()
            print(f"{len(service.store.documents)} documents in {service.store.directory}, checkpoint {checkpoint}")
            print(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
            create_server(service, key).run([listener])


def find_store_checkpoint(store: Path | None, base: str | None) -> str:
    """Return the checkpoint that a store was made with, or the default one if there is no such store or record.

    Args:
        store: The value of --store. None is the default store of the default checkpoint's base.
        base: The value of --base, which is part of a default store's name.
    """
    from ctx_to_lora.hypernet.checkpoint import Checkpoint
    from ctx_to_lora.serve.adapter_store import get_default_directory, read_store_checkpoint

    if store is None:
        identity = Checkpoint.open(SHIPPED).base
        store = get_default_directory(
            replace(identity, name=str(Path(base).expanduser().resolve())) if base else identity
        )
    checkpoint = read_store_checkpoint(store) or SHIPPED
    require(
        not Path(checkpoint).is_absolute() or Path(checkpoint).exists(),
        f"The store {store} was made with the checkpoint {checkpoint}, which is missing. Name one with --checkpoint.",
    )
    return checkpoint
