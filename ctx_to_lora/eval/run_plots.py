"""Plots of a sweep's runs."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctx_to_lora.errors import require
from ctx_to_lora.eval.config import CONDITIONS
from ctx_to_lora.eval.plots import NotebookFigure
from ctx_to_lora.eval.results import METRIC_LABELS
from ctx_to_lora.eval.runs import describe_score, read_training_curves

_OBJECTIVE = "result.objective"
_OBJECTIVE_SOURCES = ("result.validation.adapter.f1", "result.held_out_loss")  # of `train` and of `sft`
_COLOR = "#7f9fd4"


def plot_runs(runs: pd.DataFrame, score: str = _OBJECTIVE) -> Figure:
    """Draw a table of `compare_runs` as bars with 95% intervals.

    Args:
        runs: A row per run; or a row per setting, whose paired differences are drawn too.
        score: For a row per run, the column to draw.
    """
    if "difference" in runs:
        return _plot_settings(runs)
    require(score in runs, f"The runs have no {score}. Name one of their columns.")
    if score == _OBJECTIVE:
        score = next((name for name in _OBJECTIVE_SOURCES if name in runs and runs[name].equals(runs[score])), score)
    runs = runs.dropna(subset=score).sort_values(score, ascending=False)
    keys = [name for name in runs if not name.startswith("result.")]
    labels = ["\n".join(f"{key}={runs.at[run, key]}" for key in keys) or run for run in runs.index]
    bounds = np.array(runs[f"{score}_interval"].tolist()) if f"{score}_interval" in runs else None
    figure = NotebookFigure(9, 1.2 + 0.2 * (len(keys) + 1) * len(runs))
    axes = figure.subplots()
    _draw_bars(axes, labels, runs[score].to_numpy(), bounds)
    axes.set(xlabel=_describe_column(score) + ", with 95% intervals" * (bounds is not None), ylabel="run")
    return figure


def plot_training_curves(directory: str | Path) -> Figure:
    """Overlay the training loss and each validation metric of the runs under `directory`, with a color per setting.

    Args:
        directory: A sweep's `out` directory, or any directory with training runs below it.
    """
    curves = read_training_curves(directory)
    metrics = ["mean_loss", *(name for name in curves if name.startswith("validation_"))]
    row_count = math.ceil(len(metrics) / 2)
    figure = NotebookFigure(10, 1 + 3 * row_count)
    for position, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(row_count, min(2, len(metrics)), position)
        for index, (label, records) in enumerate(curves.groupby("setting", sort=False)):
            by_run = records.pivot_table(metric, "step", "run")
            for run in by_run:
                axes.plot(by_run[run].dropna(), color=f"C{index}", linewidth=0.7, alpha=0.5)
            legend_label = label.replace("$", r"\$") if metric == metrics[0] else None
            axes.plot(by_run.dropna().mean(axis=1), color=f"C{index}", linewidth=2, label=legend_label)
        axes.set(
            xlabel="step", ylabel="training loss, running mean" if metric == "mean_loss" else metric.replace("_", " ")
        )
    figure.legend(loc="outside lower center", ncols=2, frameon=False, title="thick: mean over seeds; thin: each seed")
    return figure


def _plot_settings(settings: pd.DataFrame) -> Figure:
    labels = [f"{label.replace(', ', chr(10))}\n(seeds: {count})" for label, count in settings["seeds"].items()]
    figure = NotebookFigure(11, 1.5 + 0.25 * sum(label.count("\n") + 2 for label in labels))
    means, differences = figure.subplots(1, 2, sharey=True)
    _draw_bars(means, labels, settings["mean"].to_numpy(), settings[["low", "high"]].to_numpy())
    means.set(xlabel=settings.columns.name, ylabel="setting", title="Means, with 95% intervals")
    errors = settings[["difference_low", "difference_high"]].sub(settings["difference"], axis=0).abs()
    differences.errorbar(settings["difference"], range(len(labels)), xerr=errors.to_numpy().T, fmt="ko")
    differences.axvline(0, color="gray", linewidth=0.8)
    differences.set(xlabel="difference from the baseline setting", title="Paired differences, with 95% intervals")
    return figure


def _draw_bars(axes: Axes, labels: list[str], values: np.ndarray, bounds: np.ndarray | None) -> None:
    """`bounds` is [bars, 2]."""
    errors = None if bounds is None else abs(bounds.T - values)
    axes.bar_label(axes.barh(range(len(values)), values, xerr=errors, color=_COLOR), fmt=" %.3g")
    axes.set_yticks(range(len(values)), labels, parse_math=False)
    axes.set(xmargin=0.15, ylim=(len(values) - 0.4, -0.6))


def _describe_column(column: str) -> str:
    *_, split, condition, metric = ["eval", "eval", *column.removeprefix("result.").split(".")]
    if condition in CONDITIONS and metric in METRIC_LABELS:
        return describe_score(split, condition, metric)
    return column.removeprefix("result.").replace("_", " ")
