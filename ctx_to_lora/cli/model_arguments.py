"""Arguments shared by the commands that load a checkpoint."""

import argparse
import sys
from typing import TYPE_CHECKING

from ctx_to_lora.assets import SHIPPED

if TYPE_CHECKING:
    from ctx_to_lora.context_model import ContextModel


def add_model_arguments(parser: argparse.ArgumentParser, default_checkpoint: str | None = SHIPPED) -> None:
    default = default_checkpoint or f"the one that the store was made with, or {SHIPPED}"
    parser.add_argument(
        "--checkpoint", default=default_checkpoint, help=f"a run directory or a Hub id (default: {default})"
    )
    parser.add_argument("--base", help="the path of the checkpoint's base model, if it has moved")
    parser.add_argument("--device", default="auto", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def add_retrieval_arguments(parser: argparse.ArgumentParser) -> None:
    description = "the token budget of the retrieved passages in one adapter (default: the checkpoint's)"
    parser.add_argument("--passage-tokens", type=int, metavar="N", help=description)


def load_model(arguments: argparse.Namespace) -> "ContextModel":
    from transformers.utils.logging import disable_progress_bar

    from ctx_to_lora.context_model import ContextModel

    if not sys.stderr.isatty():
        disable_progress_bar()
    return ContextModel.from_pretrained(arguments.checkpoint, base=arguments.base, device=arguments.device)
