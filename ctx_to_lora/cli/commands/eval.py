"""`ctx-to-lora eval`."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ctx_to_lora.assets import SHIPPED
from ctx_to_lora.cli.schemas import HypernetJobConfig
from ctx_to_lora.cli.training import track_job
from ctx_to_lora.context_model import ContextModel
from ctx_to_lora.data import ChatFormat, Document, read_documents
from ctx_to_lora.errors import require
from ctx_to_lora.eval.config import WITHOUT_GRADIENTS
from ctx_to_lora.eval.contamination import count_seen
from ctx_to_lora.eval.evaluation import evaluate
from ctx_to_lora.eval.plots import plot_evaluation
from ctx_to_lora.eval.results import Evaluation
from ctx_to_lora.files import write_json_lines
from ctx_to_lora.hypernet.checkpoint import Checkpoint

_SHOWN = {"no_adapter": "without the adapter:", "adapter": "with the adapter:"}


def run_command(job: HypernetJobConfig) -> dict[str, Any]:
    require(job.data.eval, "Name the questions with data.eval=FILE.")
    source = job.checkpoint or SHIPPED
    model = ContextModel.from_pretrained(source, device=job.model.device, dtype=job.model.dtype)
    documents = read_eval_data(job, model.chat)
    seen = count_seen(documents, Checkpoint.open(source).directory)
    config = replace(job.eval, conditions=job.eval.conditions or WITHOUT_GRADIENTS)
    with track_job(job) as tracker:
        evaluation = evaluate(model, documents, config, memory=config.peak_memory)
        result = report_evaluation("eval", evaluation, documents, job) | {"documents_trained_on": seen}
        print(f"\n{evaluation.summarize_details()}")
        tracker.summarize(result, job.out / "eval.png")
    return result


def read_eval_data(job: HypernetJobConfig, chat: ChatFormat) -> list[Document]:
    data = job.data
    return read_documents(
        str(data.eval),
        data.eval_split,
        root=data.root,
        columns=data.columns,
        streaming=data.streaming,
        chat=chat,
        unanswerable_response=data.unanswerable_response,
    )


def report_evaluation(
    name: str, evaluation: Evaluation, documents: Sequence[Document], job: HypernetJobConfig, examples: bool = True
) -> dict[str, Any]:
    """Print the scores and a few answers, write `<name>.jsonl` and `<name>.png`, and return the scores."""
    plot_evaluation(evaluation).savefig(job.out / f"{name}.png")
    write_json_lines(job.out / f"{name}.jsonl", evaluation.list_records())

    previous_document = None
    for row in evaluation.questions[: job.eval.examples if examples else 0]:
        if row.document != previous_document:
            previous_document = row.document
            text = textwrap.shorten(documents[row.document].context, 800)
            print("\nThe document:")
            print(textwrap.indent(textwrap.fill(text, 100), "  "), end="\n\n")
        print(row.question)
        for condition, label in _SHOWN.items():
            if condition in row.answers:
                print(f"  {label:<21}{textwrap.shorten(row.answers[condition], 80)}")
        print(f"  expected:            {row.gold[0]}")
    print(f"\n{name.capitalize()}: {evaluation}")
    return evaluation.scores()
