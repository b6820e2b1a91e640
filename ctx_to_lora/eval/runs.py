"""Comparing the runs of a sweep: means over seeds, paired differences, and training curves."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from ctx_to_lora.errors import require, require_choice
from ctx_to_lora.eval.bootstrap import compute_interval
from ctx_to_lora.eval.config import CONDITIONS
from ctx_to_lora.eval.results import METRIC_LABELS, AnswerRecord
from ctx_to_lora.files import read_json
from ctx_to_lora.train.tracking import Tracker

log = logging.getLogger(__name__)

SPLITS = ("validation", "eval")
_BOOKKEEPING_KEYS = r"out|overwrite|wandb\..*"  # these do not affect a run's result


def compare_runs(
    directory: str | Path,
    *,
    group_seeds: bool = False,
    metric: str = "f1",
    condition: str = "adapter",
    split: str | None = None,
    baseline: str | None = None,
) -> pd.DataFrame:
    """Return a table of the finished runs under `directory`.

    By default there is a row per run: the settings that differ, then its results, under dotted names such as
    `train.lr` and `result.validation.adapter.f1`.

    Args:
        directory: A sweep's `out` directory, or any directory with runs below it.
        group_seeds: Return a row per setting instead, with the columns `seeds`, `mean`, `low`, `high`, `difference`,
            `difference_low` and `difference_high`. The bounds are of 95% intervals that cover both the choice of seeds
            and that of documents. The difference is from `baseline`, paired by question.
        metric: With `group_seeds`, the metric to compare.
        condition: With `group_seeds`, the condition whose answers are scored.
        split: With `group_seeds`, "validation" or "eval". By default, the first that every run has.
        baseline: With `group_seeds`, the label of a row. By default, the first.
    """
    directory = Path(directory).expanduser()
    settings = _read_settings(directory)
    if not group_seeds:
        results = pd.json_normalize([{"result": read_json(directory / run / "result.json")} for run in settings.index])
        return settings.join(results.set_axis(settings.index))

    require_choice("metric", metric, METRIC_LABELS)
    require_choice("condition", condition, CONDITIONS)
    available = [
        name for name in SPLITS if all((directory / run / f"{name}.jsonl").is_file() for run in settings.index)
    ]
    require(available, f"The runs under {directory} do not all have a validation.jsonl, or all an eval.jsonl.")
    split = split or available[0]
    require_choice("split", split, available)
    scores = {}
    for label, runs in settings.groupby(_label_settings(settings), sort=False):
        columns = [_read_scores(directory / run / f"{split}.jsonl", condition, metric) for run in runs.index]
        require(
            all(column.index.equals(columns[0].index) for column in columns),
            f"The runs {', '.join(runs.index)} differ only in seed, but were scored on different {split} questions.",
        )
        scores[label] = pd.concat(columns, axis=1)
    baseline = baseline or next(iter(scores))
    require_choice("baseline", baseline, scores)
    summary = pd.DataFrame([_summarize_setting(label, scores, baseline) for label in scores], list(scores))
    return summary.rename_axis(columns=describe_score(split, condition, metric))


def read_training_curves(directory: str | Path) -> pd.DataFrame:
    """Return each record of each finished run's metrics.jsonl, with its `run` and its `setting` (all but the seed).

    Args:
        directory: A sweep's `out` directory, or any directory with training runs below it.
    """
    directory = Path(directory).expanduser()
    records = [
        {"setting": label, "run": run, **record}
        for run, label in _label_settings(_read_settings(directory)).items()
        for record in Tracker(directory / run / "metrics.jsonl").read_history()
    ]
    require(records, f"No run under {directory} has a metrics.jsonl. Name the directory of a training sweep.")
    return pd.DataFrame(records)


def describe_score(split: str, condition: str, metric: str) -> str:
    """Return an axis label for a score.

    Args:
        split: "validation" or "eval".
        condition: The name of a condition, such as "adapter".
        metric: The name of a metric, such as "f1".
    """
    return f"{METRIC_LABELS[metric]} on the {split} questions ({CONDITIONS[condition].lower()})"


def _read_settings(directory: Path) -> pd.DataFrame:
    """Return a row per finished run, in job order, with the settings that differ among the runs."""
    paths = [path.parent for path in directory.rglob("result.json") if path.with_name("config.yaml").exists()]
    require(paths, f"There is no finished run under {directory}. Name a sweep's `out` directory.")
    paths.sort(key=lambda path: (len(str(path)), path))
    settings = pd.json_normalize([yaml.safe_load((path / "config.yaml").read_bytes()) for path in paths])
    is_varied = settings.astype(str).nunique(dropna=False) > 1
    settings = settings.loc[:, is_varied & ~settings.columns.str.fullmatch(_BOOKKEEPING_KEYS)]
    return settings.set_axis([str(path.relative_to(directory)) for path in paths])


def _label_settings(settings: pd.DataFrame) -> pd.Series:
    keys = [key for key in settings if key != "seed"]
    labels = [", ".join(f"{key}={settings.at[run, key]}" for key in keys) or "all runs" for run in settings.index]
    return pd.Series(labels, settings.index)


def _read_scores(path: Path, condition: str, metric: str) -> pd.Series:
    """Return each question's score at the run's first document size, indexed by document and question."""
    with path.open(encoding="utf-8") as file:
        records = [json.loads(line) for line in file]
    rows = [
        AnswerRecord(
            each["document"], each["document_tokens"], each["question"], each["gold"], each["answers"], each["losses"]
        )
        for each in records
        if each.get("paragraphs") == records[0].get("paragraphs")
    ]
    require(condition in rows[0].answers, f"{path} has no answers under the condition {condition}.")
    require(metric != "loss" or rows[0].losses, f"{path} has no losses, since its run had eval.loss=false.")
    values = [row.compute_scores(condition, metric.startswith("drop_"))[metric] for row in rows]
    return pd.Series(values, pd.MultiIndex.from_tuples([(row.document, row.question) for row in rows]))


def _summarize_setting(label: str, scores: dict[str, pd.DataFrame], baseline: str) -> dict[str, float]:
    """`scores` holds a table [questions, seeds] for each setting."""
    own = scores[label]
    reference = scores[baseline]
    summary = {"seeds": own.shape[1]}
    summary |= dict(zip(("mean", "low", "high"), _estimate_mean(own.mean(axis=1), [own]), strict=True))
    difference = (np.nan, np.nan, np.nan)
    if not own.index.equals(reference.index):
        log.warning("%s and %s were scored on different questions, so they have no paired difference.", label, baseline)
    elif label != baseline:
        difference = _estimate_mean(own.mean(axis=1) - reference.mean(axis=1), [own, reference])
    return summary | dict(zip(("difference", "difference_low", "difference_high"), difference, strict=True))


def _estimate_mean(values: pd.Series, tables: Sequence[pd.DataFrame]) -> tuple[float, float, float]:
    """Return the mean of per-question `values` and its 95% bounds.

    The margin of the bootstrap over documents and each table's Student's t margin over seeds add in quadrature.
    """
    from scipy import stats

    mean = float(values.mean())
    margins = np.array(compute_interval(values.to_numpy(), values.index.get_level_values(0).to_numpy())) - mean
    for table in tables:
        if (seed_count := table.shape[1]) > 1:
            margins = np.hypot(margins, stats.t.ppf(0.975, seed_count - 1) * table.mean().sem())
    return mean, mean - abs(float(margins[0])), mean + abs(float(margins[1]))
