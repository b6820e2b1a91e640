"""The results of an evaluation: every answer, and the aggregate metrics."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ctx_to_lora.eval.bootstrap import compute_bounds, resample_means
from ctx_to_lora.eval.config import CONDITIONS, EvalConfig
from ctx_to_lora.eval.drop import score_drop
from ctx_to_lora.eval.metrics import METRICS, is_refusal
from ctx_to_lora.formatting import format_number, format_table

METRIC_LABELS = {
    "exact_match": "Exact match",
    "f1": "F1",
    "rouge_l": "ROUGE-L",
    "contains": "Contains",
    "drop_exact_match": "DROP exact match",
    "drop_f1": "DROP F1",
    "declined": "Declined",
    "loss": "Loss",
}
_WITHOUT_GAP = ("declined", "loss")  # `in_context` is no upper bound for these
_COST_COLUMNS = {  # each cost's heading, unit and decimal digits
    "document_bytes": ("MB per document", 1e6, 2),
    "read_seconds": ("Seconds to internalize", 1, 3),
    "read_bytes": ("Peak MB", 1e6, 0),
    "answer_seconds": ("Seconds to answer", 1, 3),
    "answer_bytes": ("Peak MB", 1e6, 0),
}
MAX_PRINTED_GROUPS = 30


@dataclass(frozen=True)
class AnswerRecord:
    document: int
    document_tokens: int
    question: str
    gold: tuple[str, ...]
    answers: dict[str, str]  # by condition
    losses: dict[str, float]  # of the first gold answer, by condition; empty with `eval.loss=false`
    metadata: Mapping[str, Any] = field(default_factory=dict)  # the data's own columns
    history: Sequence[Mapping[str, str]] = ()  # a chat's messages before the question

    def compute_scores(self, condition: str, drop_metrics: bool) -> dict[str, float]:
        """Return the metrics of one condition's answer. All but the loss are in percent."""
        answer = self.answers[condition]
        scores = {name: metric(answer, self.gold) for name, metric in METRICS.items()}
        if drop_metrics:
            scores["drop_exact_match"], scores["drop_f1"] = score_drop(answer, self.gold)
        scores["declined"] = float(is_refusal(answer))
        loss = {"loss": self.losses[condition]} if self.losses else {}
        return {name: 100 * score for name, score in scores.items()} | loss


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The answers and scores at one document size, as returned by `evaluate`.

    Args:
        questions: One record per question, with its answer under each condition.
        costs: The time and memory of each condition.
        cut_documents: The number of documents that were truncated under `in_context`.
        config: The evaluation's settings.
        paragraphs: The entry of `config.paragraphs` that was evaluated, if any.
        omitted_conditions: The controls that were omitted because there was no other document.
        other_sizes: For the first entry of `config.paragraphs`, the evaluations at the other entries.
    """

    questions: list[AnswerRecord]
    costs: dict[str, dict[str, float]]
    cut_documents: int = 0
    config: EvalConfig = field(default_factory=EvalConfig)
    paragraphs: int | str | None = None
    omitted_conditions: tuple[str, ...] = ()
    other_sizes: tuple["Evaluation", ...] = ()

    @property
    def conditions(self) -> list[str]:
        return list(self.questions[0].answers)

    @property
    def metrics(self) -> list[str]:
        return list(self._question_scores[0][self.conditions[0]])

    def scores(self) -> dict[str, Any]:
        """For each condition, each metric with its 95% interval. All but the loss are in percent."""
        return copy.deepcopy(self._scores)

    def list_records(self) -> list[dict[str, Any]]:
        """Return a JSON record for each question at each size, with its answers, scores and the data's own columns."""
        records = []
        for evaluation in (self, *self.other_sizes):
            for row, scores in zip(evaluation.questions, evaluation._question_scores, strict=True):
                record = vars(row) | {"paragraphs": evaluation.paragraphs, "scores": scores}
                del record["metadata"]
                columns = {f"data_{key}" if key in record else key: value for key, value in row.metadata.items()}
                records.append(columns | record)
        return records

    def summarize_details(self) -> str:
        """Return tables of F1 by document length and by each grouping column, and of the costs."""
        scores = self._scores
        if self.paragraphs is None:
            header = "F1, by tokens (documents)"
            groups = {"to {up_to_tokens:,} ({documents})".format(**each): each for each in scores["by_length"]}
            tables = [self._format_by_condition(header, groups, "f1")]
        else:
            groups = {"{paragraphs} ({tokens:,.0f})".format(**each): each for each in scores["curve"]}
            metrics = ["f1", "declined"] if self._has_refusals else ["f1"]
            tables = [
                self._format_by_condition(f"{METRIC_LABELS[name]}, by paragraphs (tokens)", groups, name)
                for name in metrics
            ]
        tables += [self._format_column(column, summaries) for column, summaries in scores["by_column"].items()]
        return "\n\n".join([*tables, self._format_costs()])

    def __repr__(self) -> str:
        scores = self._scores
        size = "" if self.paragraphs is None else f" (paragraphs={self.paragraphs})"
        title = f"{scores['questions']:,} questions, {scores['documents']:,} documents{size}; with 95% intervals"
        metrics = self.list_displayed_metrics()
        labels = {name: CONDITIONS[name] for name in self.conditions} | {"gap_closed": "Gap closed, %"}
        rows = [
            [label, *(_format_cell(scores[key], name) for name in metrics)]
            for key, label in labels.items()
            if key in scores
        ]
        notes = [f"\n\n{name} was omitted: it needs a second document or article." for name in self.omitted_conditions]
        return f"{title}\n\n{format_table(['', *(METRIC_LABELS[name] for name in metrics)], rows)}{''.join(notes)}"

    def list_displayed_metrics(self) -> list[str]:
        """Return `metrics`, without `declined` if no answer is a refusal."""
        return [name for name in self.metrics if name != "declined" or self._has_refusals]

    @cached_property
    def _has_refusals(self) -> bool:
        rows = (row for evaluation in (self, *self.other_sizes) for row in evaluation._question_scores)
        return any(scores["declined"] for row in rows for scores in row.values())

    @cached_property
    def _question_scores(self) -> list[dict[str, dict[str, float]]]:
        drop_metrics = self.config.drop_metrics
        return [{name: row.compute_scores(name, drop_metrics) for name in row.answers} for row in self.questions]

    @cached_property
    def _values(self) -> np.ndarray:
        """[questions, conditions, metrics]"""
        return np.array([[list(row[name].values()) for name in self.conditions] for row in self._question_scores])

    @cached_property
    def _overall(self) -> dict[str, Any]:
        summary = self._summarize_answers(list(range(len(self.questions))))
        return summary | {"costs": self.costs, "cut_documents": self.cut_documents}

    @cached_property
    def _scores(self) -> dict[str, Any]:
        by_length = self._summarize_groups(lambda row: 1 << (row.document_tokens - 1).bit_length())
        scores = self._overall | {
            "by_length": [{"up_to_tokens": limit, **by_length[limit]} for limit in sorted(by_length)],
            "by_column": {
                column: [{"value": value, **summary} for value, summary in self._summarize_groups(key).items()]
                for column, key in self._list_groupings().items()
            },
            "omitted_conditions": list(self.omitted_conditions),
        }
        if self.paragraphs is not None:
            points = [evaluation._create_curve_point() for evaluation in (self, *self.other_sizes)]
            scores["curve"] = sorted(points, key=lambda point: point["tokens"])
        return scores

    def _create_curve_point(self) -> dict[str, Any]:
        """The top-level F1 is that of `adapter`, if that condition was run."""
        tokens = round(float(np.mean([row.document_tokens for row in self.questions])))
        f1 = {key: self._overall["adapter"][key] for key in ("f1", "f1_interval") if "adapter" in self._overall}
        return {"paragraphs": self.paragraphs, "tokens": tokens, **f1, **self._overall}

    def _list_groupings(self) -> dict[str, Callable[[AnswerRecord], Hashable]]:
        """The columns of `eval.group_by`, and also `kind` and `answerable` where the data has them."""

        def create_getter(column: str) -> Callable[[AnswerRecord], Hashable]:
            return lambda row: row.metadata.get(column)

        columns = [*self.config.group_by, *["kind"] * any("kind" in row.metadata for row in self.questions)]
        groupings = {column: create_getter(column) for column in columns}
        if any(is_refusal(row.gold[0]) for row in self.questions):
            groupings.setdefault("answerable", lambda row: not is_refusal(row.gold[0]))
        return groupings

    def _summarize_groups(self, get_key: Callable[[AnswerRecord], Hashable]) -> dict[Any, dict[str, Any]]:
        groups = defaultdict(list)
        for index, row in enumerate(self.questions):
            groups[get_key(row)].append(index)
        return {key: self._summarize_answers(indices) for key, indices in groups.items()}

    def _summarize_answers(self, indices: list[int]) -> dict[str, Any]:
        documents = [self.questions[index].document for index in indices]
        values = self._values[indices]
        means = dict(zip(self.conditions, values.mean(0), strict=True))
        draws = dict(zip(self.conditions, resample_means(values, documents).transpose(1, 2, 0), strict=True))
        summary: dict[str, Any] = {"documents": len(set(documents)), "questions": len(indices)}
        for condition in self.conditions:
            summary[condition] = {}
            for name, mean, resampled in zip(self.metrics, means[condition], draws[condition], strict=True):
                summary[condition] |= _describe_metric(name, mean, resampled)
        if {"adapter", "no_adapter", "in_context"} <= means.keys():
            summary["gap_closed"] = {}
            gain, gap = (means[name] - means["no_adapter"] for name in ("adapter", "in_context"))
            gains, gaps = (draws[name] - draws["no_adapter"] for name in ("adapter", "in_context"))
            for index, name in enumerate(self.metrics):
                # the ratio needs a gap that is positive in every draw
                if name not in _WITHOUT_GAP and (gaps[index] > 0).all():
                    ratios = 100 * gains[index] / gaps[index]
                    summary["gap_closed"] |= _describe_metric(name, 100 * gain[index] / gap[index], ratios)
        return summary

    def _format_by_condition(self, heading: str, summaries: Mapping[str, Any], metric: str) -> str:
        rows = [
            [CONDITIONS[name], *(_format_cell(summary[name], metric) for summary in summaries.values())]
            for name in self.conditions
        ]
        return format_table([heading, *summaries], rows)

    def _format_column(self, column: str, summaries: Sequence[Mapping[str, Any]]) -> str:
        rows = [
            ["{value} ({questions})".format(**each), *(_format_cell(each[name], "f1") for name in self.conditions)]
            for each in sorted(summaries, key=lambda each: -each["questions"])[:MAX_PRINTED_GROUPS]
        ]
        note = f"\nThese are the largest of {len(summaries):,} groups." * (len(summaries) > len(rows))
        return (
            format_table([f"F1, by {column} (questions)", *(CONDITIONS[name] for name in self.conditions)], rows) + note
        )

    def _format_costs(self) -> str:
        columns = {key: spec for key, spec in _COST_COLUMNS.items() if any(key in cost for cost in self.costs.values())}
        rows = [
            [
                CONDITIONS[name],
                _format_cell(self._overall[name], "f1"),
                *(
                    format_number(cost[key] / unit if key in cost else None, digits)
                    for key, (_, unit, digits) in columns.items()
                ),
            ]
            for name, cost in self.costs.items()
        ]
        return format_table(["", "F1", *(heading for heading, _, _ in columns.values())], rows)


def _describe_metric(name: str, mean: float, draws: np.ndarray) -> dict[str, Any]:
    return {name: float(mean), f"{name}_interval": compute_bounds(draws)}


def _format_cell(scores: Mapping[str, Any], name: str) -> str:
    if name not in scores:
        return "-"
    digits = 2 if name == "loss" else 1
    return "{} ({} to {})".format(
        *(format_number(value, digits) for value in (scores[name], *scores[f"{name}_interval"]))
    )
