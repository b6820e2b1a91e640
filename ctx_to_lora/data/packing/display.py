"""Visualizing a plan: length histograms, and a decoded pack with its masks."""

import base64
import io
from collections.abc import Callable, Iterator
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from ctx_to_lora.data.pack import IGNORE
from ctx_to_lora.data.packing.plan import PackingPlan
from ctx_to_lora.data.tokenization.chat import ChatFormat

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INPUT_COLOUR = "#3b6ea5"
_CONTEXT_COLOUR = "#4f9a6a"


def plot_histograms(plan: PackingPlan) -> "Figure":
    from matplotlib.figure import Figure

    store = plan.store
    packing = plan.packing
    contexts = store.context_length[np.unique(store.sequence_document[plan.document_sequences.values])]
    panels = [
        ("QAs", store.sequence_length[plan.document_sequences.values], _INPUT_COLOUR, None),
        ("Documents' QA lists", plan.document_qa_lengths, _INPUT_COLOUR, None),
        ("Packs' inputs", plan.sizes[:, 0], _INPUT_COLOUR, packing.max_input_tokens),
        ("Contexts", contexts, _CONTEXT_COLOUR, None),
        ("Samples", plan.sample_lengths, _INPUT_COLOUR, None),
        ("Packs' contexts", plan.sizes[:, 1], _CONTEXT_COLOUR, packing.max_context_tokens),
    ]
    row_count = 2 if contexts.any() else 1
    if row_count == 1:  # plain fine-tuning
        panels = [panels[0], panels[4], panels[2]]
    figure = Figure(figsize=(11, 2.75 * row_count), layout="constrained")
    for axes, (title, lengths, colour, budget) in zip(figure.subplots(row_count, 3).flat, panels, strict=True):
        top = budget or int(lengths.max())
        width = -(-top // 50)  # an integer bin width, or the bars would alternate in height
        axes.hist(lengths, np.arange(top + 0.5, -width, -width)[::-1].tolist(), color=colour)
        axes.set(title=f"{title}: mean {lengths.mean():,.0f}, max {lengths.max():,}", xlabel="tokens", ylabel="count")
        axes.title.set_fontsize(10)
        axes.yaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        if budget:
            axes.axvline(budget, color="#b3402e", linestyle="--", linewidth=1)
            axes.set_xlabel(f"tokens (dashed: the budget, {budget:,})")
    return figure


def pack_text(plan: PackingPlan, index: int, max_qas: int | None) -> str:
    """Format pack `index` with control characters escaped, one line per chunk and QA, up to `max_qas` QAs."""

    def mark_span(text: str, masked: bool) -> str:
        visible = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
        return f"[[{visible}]]" if masked else visible

    legend = f"Pack {index}. [[...]] marks a context's own text, and a QA's tokens that carry loss."
    return "\n".join([legend, *(f"{name}: {text}" for name, text in _format_lines(plan, index, max_qas, mark_span))])


def render_page(summary: str, plan: PackingPlan) -> str:
    def mark_span(text: str, masked: bool) -> str:
        visible = escape(text.replace("\n", "\\n"))
        return f"<mark>{visible}</mark>" if masked else visible

    image = io.BytesIO()
    plot_histograms(plan).savefig(image, format="png", dpi=90)
    lines = "".join(
        f"<p><b>{name}</b> <code>{text}</code></p>" for name, text in _format_lines(plan, 0, None, mark_span)
    )
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><pre>{escape(summary)}</pre>'
        f'<img alt="Histograms of lengths" src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}">'
        "<details><summary>The first pack. Marked: each context's own text, and the tokens that carry loss</summary>"
        f"{lines}</details></div>"
    )


def _format_lines(
    plan: PackingPlan, index: int, max_qas: int | None, mark: Callable[[str, bool], str]
) -> Iterator[tuple[str, str]]:
    pack = plan.build_arrays(index)

    def detokenize_with_mask(chat: ChatFormat, ids: np.ndarray, mask: np.ndarray, bounds: np.ndarray) -> str:
        ids = ids[bounds[0] : bounds[1]]
        mask = mask[bounds[0] : bounds[1]]
        cuts = np.flatnonzero(np.diff(mask)) + 1
        runs = zip(np.split(ids, cuts), mask[np.r_[0, cuts]], strict=True)
        return "".join(mark(chat.detokenize(run), masked) for run, masked in runs)

    labelled = pack.labels != IGNORE
    owners = pack.qa_document[:max_qas]
    for document in np.unique(owners):
        for offset in np.flatnonzero(pack.chunk_document == document):
            bounds = pack.context_cu_seqlens[offset : offset + 2]
            yield (
                f"Context {document}",
                detokenize_with_mask(plan.context_chat, pack.context_ids, pack.context_mask, bounds),
            )
        for offset in np.flatnonzero(owners == document):
            yield (
                f"  QA {offset}",
                detokenize_with_mask(plan.chat, pack.input_ids, labelled, pack.cu_seqlens[offset : offset + 2]),
            )
