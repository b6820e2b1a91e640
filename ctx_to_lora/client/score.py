"""The metrics of `eval`, against any OpenAI-compatible endpoint."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import product
from typing import Any, Literal

import numpy as np
from tqdm.auto import tqdm

from ctx_to_lora.client.judge import PER_REQUEST_STATUSES, Judge
from ctx_to_lora.client.ratings import compute_mean_and_error, compute_ratings
from ctx_to_lora.data import QA, Document
from ctx_to_lora.data.tokenization.targets import insert_context
from ctx_to_lora.errors import require, require_choice
from ctx_to_lora.eval.bootstrap import assign_clusters
from ctx_to_lora.eval.config import EvalConfig
from ctx_to_lora.eval.metrics import METRICS
from ctx_to_lora.eval.sampling import SampledDocument, choose_control_documents, sample_documents
from ctx_to_lora.formatting import format_number, format_table
from ctx_to_lora.openai_client import Endpoint, EndpointError, map_concurrently

JUDGED = "judge_model_labelled"
BATCH_DOCUMENTS = 15  # uploaded to the server at one time, with at most one more as a control


@dataclass(frozen=True)
class ModelUnderTest:
    """A model to score. `document` selects how it receives the document; adapters need `ctx-to-lora serve`."""

    name: str
    model: str = ""  # unused with an adapter
    document: Literal["none", "prompt", "adapter", "other_adapter"] = "none"
    body: Mapping[str, Any] = field(default_factory=dict)  # extra fields of each request


WITH_CONTROLS = (
    ModelUnderTest("own adapter", document="adapter"),
    ModelUnderTest("another document's", document="other_adapter"),
    ModelUnderTest("no adapter", "base"),
)


@dataclass(frozen=True)
class Answer:
    document: int
    question: str
    gold: tuple[str, ...]
    contestant: str
    text: str
    error: str | None  # a question that got no answer scores zero
    scores: dict[str, float | None]  # from 0 to 1; None where the judge gave no score


@dataclass(frozen=True)
class Scoring:
    answers: list[Answer]  # the questions are in the same order for each model
    rank_by: str
    judge: str | None = None

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Metrics are in percent."""
        answers_by_model: dict[str, list[Answer]] = {}
        for answer in self.answers:
            answers_by_model.setdefault(answer.contestant, []).append(answer)
        documents = [answer.document for answer in answers_by_model[self.answers[0].contestant]]
        groups = assign_clusters(documents)

        def collect_scores(name: str, metric: str) -> np.ndarray:
            return 100 * np.array([answer.scores[metric] for answer in answers_by_model[name]], float)

        models: dict[str, Any] = {}
        for name, answers in answers_by_model.items():
            models[name] = {
                metric: compute_mean_and_error(collect_scores(name, metric), groups) for metric in answers[0].scores
            }
            models[name]["errors"] = dict(Counter(answer.error for answer in answers if answer.error))
            if self.judge:
                models[name]["unjudged"] = sum(answer.scores[JUDGED] is None for answer in answers)
        if len(answers_by_model) > 1:
            scores = np.stack([collect_scores(name, self.rank_by) for name in answers_by_model], 1)
            for name, rating in zip(answers_by_model, compute_ratings(scores, groups), strict=True):
                models[name] |= rating
        counts = {"documents": len(set(documents)), "questions": len(documents)}
        return {**counts, "rank_by": self.rank_by, "judge": self.judge, "models": models}

    def require_no_errors(self) -> None:
        errors = [answer.error for answer in self.answers if answer.error]
        require(not errors, f"{len(errors)} questions got no answer. The first: {next(iter(errors), '')}")

    def __str__(self) -> str:
        summary = self.summary
        metrics = list(self.answers[0].scores)
        models = summary["models"]
        titles = {JUDGED: "judge (model-labelled)"}
        header = ["Model", *(titles.get(metric, metric.replace("_", " ")) for metric in metrics), "Errors"]
        rows = [
            [
                name,
                *(
                    f"{format_number(row[m]['mean'], 1)} ± {format_number(row[m]['standard_error'], 1)}"
                    for m in metrics
                ),
                str(sum(row["errors"].values())),
            ]
            for name, row in models.items()
        ]
        title = f"{summary['questions']:,} questions, {summary['documents']:,} documents; percent ± standard error."
        parts = [title, format_table(header, rows)]
        if len(models) > 1:
            rows = [
                [
                    name,
                    "{:.3f} ({:.3f} to {:.3f})".format(row["win_ratio"], *row["win_ratio_interval"]),
                    "{:.0f} ({:.0f} to {:.0f})".format(row["elo"], *row["elo_interval"]),
                ]
                for name, row in models.items()
            ]
            parts.append(f"Ranked by {titles.get(self.rank_by, self.rank_by)}, with 95% intervals.")
            parts.append(format_table(["Model", "Win ratio", "Elo"], rows))
        for name, row in models.items():
            parts += [
                f"{name}: {count} scored zero: {message}" for message, count in Counter(row["errors"]).most_common(3)
            ]
            if row.get("unjudged"):
                parts.append(f"{name}: the judge gave no score to {row['unjudged']}, which its mean leaves out.")
        return "\n\n".join(parts)


def score_endpoint(
    endpoint: Endpoint,
    documents: Sequence[Document],
    candidates: Sequence[ModelUnderTest],
    *,
    max_tokens: int = 32,
    concurrency: int = 8,
    judge: Judge | None = None,
    rank_by: str | None = None,
) -> Scoring:
    """Ask each candidate every question with greedy decoding, and score the answers.

    Args:
        endpoint: The server.
        documents: The documents with their QAs.
        candidates: The models to score.
        max_tokens: The token limit of each answer.
        concurrency: The maximum number of concurrent requests.
        judge: An LLM judge that also scores each answer.
        rank_by: The metric for win ratios and Elo. The default is the judge's score if there is a judge, or else F1.
    """
    rank_by = rank_by or (JUDGED if judge else "f1")
    require_choice("The metric to rank by", rank_by, [*METRICS, JUDGED] if judge else METRICS)
    require(max_tokens > 0, f"max_tokens is {max_tokens}; it must be above zero.")
    require(len({c.name for c in candidates}) == len(candidates), "A model is named twice. Name each once.")
    sample = sample_documents(documents, EvalConfig())
    controls = choose_control_documents(sample, need_other_article=False)
    if controls is None:
        candidates = [candidate for candidate in candidates if candidate.document != "other_adapter"]
    # For each kind of adapter, the position in `sample` of the document that answers each document's questions.
    sources: dict[str, Sequence[int]] = {"adapter": range(len(sample)), "other_adapter": controls or ()}

    def ask_question(case: tuple[ModelUnderTest, SampledDocument, QA, str]) -> Answer:
        candidate, document, qa, model = case
        prompt = insert_context(document.context, qa.prompt) if candidate.document == "prompt" else qa.prompt
        body = {"temperature": 0, "max_tokens": max_tokens, **candidate.body, "model": model}
        text = ""
        error = None
        try:
            text = endpoint.complete_chat(prompt, **body).text.strip()
        except EndpointError as failure:
            if failure.status not in PER_REQUEST_STATUSES:
                raise
            error = str(failure)
        scores: dict[str, float | None] = {
            name: 0.0 if error else metric(text, qa.answers) for name, metric in METRICS.items()
        }
        if judge:
            scores[JUDGED] = 0.0 if error else judge(qa, text)
        return Answer(document.index, qa.question, qa.answers, candidate.name, text, error, scores)

    def list_cases(positions: range, uploads: ExitStack) -> Iterator[tuple[ModelUnderTest, SampledDocument, QA, str]]:
        upload = cache(lambda position: uploads.enter_context(_upload_document(endpoint, sample[position].context)))
        for candidate, position in product(candidates, positions):
            model = upload(sources[candidate.document][position]) if candidate.document in sources else candidate.model
            yield from ((candidate, sample[position], qa, model) for qa in sample[position].qas)

    answers = []
    total = len(candidates) * sum(len(document.qas) for document in sample)
    with tqdm(total=total, desc="Scoring", unit="answer", delay=1, leave=False) as bar:
        for start in range(0, len(sample), BATCH_DOCUMENTS):
            with ExitStack() as uploads:
                cases = list(list_cases(range(len(sample))[start : start + BATCH_DOCUMENTS], uploads))
                for answer in map_concurrently(ask_question, cases, concurrency):
                    answers.append(answer)
                    bar.update()
    return Scoring(
        sorted(answers, key=lambda answer: answer.document), rank_by, judge.endpoint.model if judge else None
    )


@contextmanager
def _upload_document(endpoint: Endpoint, text: str) -> Iterator[str]:
    """Upload a document, yield its id, and delete it from the server on exit."""
    document_id = endpoint.send_request("POST", "documents", {"text": text})["id"]
    try:
        yield document_id
    finally:
        endpoint.send_request("DELETE", f"documents/{document_id}")
