"""Plots of evaluations and analyses. Each is a matplotlib figure that a notebook displays and `savefig` writes."""

from html import escape
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctx_to_lora.eval.config import CONDITIONS
from ctx_to_lora.eval.results import METRIC_LABELS, Evaluation

_COLORS = {
    "adapter": "#1f4e9c",
    "other_adapter": "#9db7e0",
    "retrieved_adapter": "#b8325a",
    "other_retrieved_adapter": "#e8a9bc",
    "no_adapter": "#a6a6a6",
    "in_context": "#3f8f5b",
    "retrieval": "#9ccfa5",
    "truncated": "#8a8f3f",
    "distillation": "#d98c3f",
    "ridge": "#7a54a3",
}


class NotebookFigure(Figure):
    """A figure that a notebook displays without pyplot.

    Args:
        width: The width in inches.
        height: The height in inches.
    """

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), dpi=110, layout="constrained")

    def _repr_png_(self) -> bytes:
        from io import BytesIO

        self.savefig(buffer := BytesIO(), format="png")
        return buffer.getvalue()


def plot_evaluation(evaluation: Evaluation) -> Figure:
    """Draw each condition's metrics, and beside them its F1 against document length.

    Args:
        evaluation: The result of `evaluate`.
    """
    scores = evaluation.scores()
    conditions = evaluation.conditions
    metrics = [name for name in evaluation.list_displayed_metrics() if name != "loss"]
    figure = NotebookFigure(12, 4.6)
    overall, by_length = figure.subplots(1, 2, width_ratios=[3, 2])
    width = 0.8 / len(conditions)
    for index, condition in enumerate(conditions):
        means, errors = _collect_errors([(scores[condition], name) for name in metrics])
        positions = np.arange(len(metrics)) - 0.4 + (index + 0.5) * width
        overall.bar(positions, means, width, yerr=errors, color=_COLORS[condition])
    overall.set_xticks(range(len(metrics)), [METRIC_LABELS[name].replace("DROP ", "DROP\n") for name in metrics])
    overall.set(xlabel="metric", ylabel="percent, with 95% intervals", ylim=(0, None))
    size = "" if evaluation.paragraphs is None else f" (paragraphs={evaluation.paragraphs})"
    overall.set_title("{questions:,} questions, {documents:,} documents".format(**scores) + size)
    _draw_length_curve(by_length, evaluation)
    figure.legend(loc="outside lower center", ncols=min(len(conditions), 5), frameon=False)
    return figure


def plot_length_curve(evaluation: Evaluation) -> Figure:
    """Draw F1 against document length: at each size of `eval.paragraphs`, or else in bins of the documents' tokens.

    Args:
        evaluation: The result of `evaluate`.
    """
    figure = NotebookFigure(7.5, 4.8)
    _draw_length_curve(figure.subplots(), evaluation)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def _draw_length_curve(axes: Axes, evaluation: Evaluation) -> None:
    scores = evaluation.scores()
    if "curve" in scores:
        points = scores["curve"]
        tokens = np.array([point["tokens"] for point in points])
        labels = ["{tokens:,}\n({paragraphs})".format(**point) for point in points]
        axes.set(xlabel="mean document tokens (paragraphs)", title="The same questions at each length")
    else:
        points = scores["by_length"]
        tokens = np.array([point["up_to_tokens"] for point in points])
        labels = ["{up_to_tokens:,}\n({documents})".format(**point) for point in points]
        axes.set(xlabel="maximum document tokens (documents)", title="F1 by length")
    for index, condition in enumerate(evaluation.conditions):
        means, errors = _collect_errors([(point[condition], "f1") for point in points])
        offset = 1.02 ** (index - (len(evaluation.conditions) - 1) / 2)  # separates the error bars
        axes.errorbar(tokens * offset, means, errors, marker="o", color=_COLORS[condition], label=CONDITIONS[condition])
    axes.set(xscale="log", xlim=(tokens[0] / 1.5, tokens[-1] * 1.5), ylabel="F1, with 95% intervals", ylim=(0, None))
    axes.set_xticks(tokens, labels)
    axes.minorticks_off()


def plot_spectrum(spectrum: pd.DataFrame) -> Figure:
    """Draw the norm and the singular values of each module's update, with one color per module.

    Args:
        spectrum: The result of `spectrum`.
    """
    figure = NotebookFigure(10, max(3.6, 1 + 0.18 * spectrum.shape[1]))
    sizes, values = figure.subplots(1, 2)
    colors = list(colormaps["viridis"](np.linspace(0, 1, spectrum.shape[1])))
    ((spectrum**2).sum() ** 0.5).plot.barh(ax=sizes, title="Size of each update", color=colors)
    sizes.set(xlabel="Frobenius norm", ylabel="layer and module")
    spectrum.plot(ax=values, logy=True, title="Singular values", color=colors, legend=False)
    values.set(xlabel="index", ylabel="singular value")
    return figure


def plot_ablation(losses: pd.Series) -> Figure:
    """Draw the answer loss with each layer removed, as bars.

    Args:
        losses: The result of `layer_ablation`.
    """
    figure = NotebookFigure(6, 1 + 0.4 * len(losses))
    losses[::-1].plot.barh(
        ax=figure.subplots(), xlabel="answer loss", ylabel="adapted layers", color=_COLORS["adapter"]
    )
    return figure


def plot_grid(grid: pd.DataFrame, title: str, limits: tuple[float, float], digits: int = 0) -> Figure:
    """Draw an annotated heat map, such as of similarities or needle recall.

    Args:
        grid: The values. Its index and columns label the axes.
        title: The figure's title.
        limits: The values at the two ends of the color scale.
        digits: The number of decimal digits in each cell.
    """
    figure = NotebookFigure(2.5 + 0.9 * grid.shape[1], 1.5 + 0.5 * len(grid))
    axes = figure.subplots()
    axes.imshow(grid, cmap="RdBu", vmin=limits[0], vmax=limits[1], aspect="auto")
    for (row, column), value in np.ndenumerate(grid.to_numpy()):
        is_dark = abs(np.interp(value, limits, (-1, 1))) > 0.6
        axes.text(column, row, f"{value:.{digits}f}", ha="center", va="center", color="white" if is_dark else "black")
    axes.set_xticks(range(grid.shape[1]), list(map(_format_label, grid.columns)), parse_math=False)
    axes.set_yticks(range(len(grid)), list(map(_format_label, grid.index)), parse_math=False)
    axes.set(title=title, xlabel=grid.columns.name, ylabel=grid.index.name)
    return figure


def highlighted(strengths: pd.DataFrame) -> str:
    """Return the document as HTML, with each token shaded by its strength.

    Args:
        strengths: The result of `token_strengths`.
    """
    opacities = strengths["strength"] / strengths["strength"].max()
    spans = (
        f'<span style="background: rgba(255, 160, 0, {opacity:.2f})">{escape(token)}</span>'
        for token, opacity in zip(strengths["token"], opacities, strict=True)
    )
    return f'<p style="white-space: pre-wrap">{"".join(spans)}</p>'


def _collect_errors(cells: list[tuple[dict[str, Any], str]]) -> tuple[np.ndarray, np.ndarray]:
    means = np.array([scores[name] for scores, name in cells])
    return means, abs(np.array([scores[f"{name}_interval"] for scores, name in cells]).T - means)


def _format_label(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else str(value)
