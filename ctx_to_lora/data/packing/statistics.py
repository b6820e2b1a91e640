"""Packing statistics of a corpus, and suggested budgets."""

import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from ctx_to_lora.data.config import PackingConfig
from ctx_to_lora.data.corpus import Corpus
from ctx_to_lora.data.packing import display
from ctx_to_lora.data.packing.plan import PackingPlan


@dataclass(frozen=True)
class Spread:
    mean: float
    std: float
    min: int
    max: int

    @classmethod
    def from_lengths(cls, lengths: np.ndarray) -> "Spread":
        return cls(float(lengths.mean()), float(lengths.std()), int(lengths.min()), int(lengths.max()))

    def __str__(self) -> str:
        return f"Avg: {self.mean:.1f}, Std: {self.std:.1f}, Min: {self.min}, Max: {self.max}"


@dataclass(frozen=True)
class Suggestion:
    """Budgets that fit the data, and the efficiencies of a plan made with them."""

    max_input_tokens: int
    max_context_tokens: int
    packs: int
    input_efficiency: float
    context_efficiency: float


@dataclass(frozen=True, repr=False)
class PackingStats:
    """Packing statistics for one epoch, created by `packing_stats`.

    Attributes:
        documents: The number of documents that are packed.
        qas: The number of QAs that are packed.
        skipped_qas: The number of QAs that are skipped.
        skipped: That number by reason.
        longest_qa_list: The most QA tokens of any document, before splitting into samples.
        longest_sample: The most tokens in any sample.
        samples: The number of samples.
        packs: The number of packs.
        packs_lower_bound: The fewest packs that could hold the tokens.
        closed_by: The number of packs in which the "input" or the "context" budget is the fuller one.
        input_efficiency: The mean fraction of the input budget that a pack fills.
        context_efficiency: The mean fraction of the context budget that a pack fills.
        input_lengths: The distribution of input tokens per pack.
        context_lengths: The distribution of context tokens per pack.
        input_tokens: The total number of input tokens.
        loss_share: The fraction of the input tokens that contribute to the loss.
        context_tokens: The total number of context tokens.
        repeated_context_tokens: The context tokens beyond each document's first occurrence.
        suggested: Budgets that fit the data.
        plan: The plan that was measured.
    """

    documents: int
    qas: int
    skipped_qas: int
    skipped: dict[str, int]
    longest_qa_list: int
    longest_sample: int
    samples: int
    packs: int
    packs_lower_bound: int
    closed_by: dict[str, int]
    input_efficiency: float
    context_efficiency: float
    input_lengths: Spread
    context_lengths: Spread
    input_tokens: int
    loss_share: float
    context_tokens: int
    repeated_context_tokens: int
    suggested: Suggestion
    plan: PackingPlan = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the statistics, without `plan`, as JSON-compatible values."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "plan"}
        return {name: asdict(v) if isinstance(v, Spread | Suggestion) else v for name, v in values.items()}

    def plot(self, path: str | Path) -> None:
        """Save histograms of the lengths.

        Args:
            path: The image file to write. Its suffix selects the format.
        """
        display.plot_histograms(self.plan).savefig(path)

    def pack_text(self, index: int = 0, max_qas: int | None = None) -> str:
        """Return a pack as text, one line per chunk and QA, with the context text and the labelled tokens marked.

        Args:
            index: The pack's index in the plan.
            max_qas: The maximum number of QAs to show. None shows all.
        """
        return display.pack_text(self.plan, index, max_qas)

    def _repr_html_(self) -> str:
        return display.render_page(str(self), self.plan)

    def __repr__(self) -> str:
        packing = self.plan.packing
        suggested = self.suggested
        repeated = self.repeated_context_tokens
        lines = [
            f"Documents: {self.documents:,}",
            f"QAs: {self.qas:,}",
            f"Skipped QAs: {self.skipped_qas:,}",
            *(f"  {count:,}: {reason}" for reason, count in self.skipped.items()),
            f"Longest QA list: {self.longest_qa_list:,} tokens before splitting, {self.longest_sample:,} after",
            "",
            f"Packing stats - Original samples: {self.samples}",
            f"# Packed samples: {self.packs}",
            f"Avg inp packing efficiency: {self.input_efficiency:.3f}",
            f"Avg ctx packing efficiency: {self.context_efficiency:.3f}",
            "",
            "Input IDs length stats:",
            f"  {self.input_lengths}",
            "Context IDs length stats:",
            f"  {self.context_lengths}",
            "",
            f"Lower bound on packs: {self.packs_lower_bound:,}",
            f"Closed by the input budget ({packing.max_input_tokens:,}): {self.closed_by['input']:,}",
            f"Closed by the context budget ({packing.max_context_tokens:,}): {self.closed_by['context']:,}",
            f"Input tokens: {self.input_tokens:,}, of which {self.loss_share:.1%} carry loss",
            f"Context tokens: {self.context_tokens:,}, of which {repeated:,} are of a document already encoded",
            "",
            f"Budgets that fit this data (inp {suggested.input_efficiency:.3f}, "
            f"ctx {suggested.context_efficiency:.3f}, packs {suggested.packs:,}):",
            f"  packing.max_input_tokens={suggested.max_input_tokens} "
            f"packing.max_context_tokens={suggested.max_context_tokens}",
        ]
        return "\n".join(lines)


def packing_stats(corpus: Corpus, packing: PackingConfig | None = None, *, seed: int = 0) -> PackingStats:
    """Compute the statistics of the first epoch's plan, from lengths alone.

    Args:
        corpus: The output of `prepare`.
        packing: The token budgets of a pack. None uses the defaults.
        seed: Seeds the plan.
    """
    packing = packing or PackingConfig()
    plan = corpus.packs(packing, seed=seed)
    store = corpus.store
    budgets = np.array([packing.max_input_tokens, packing.max_context_tokens])
    documents = np.unique(plan.sample_documents)
    input_tokens, context_tokens = plan.sizes.sum(axis=0).tolist()
    distinct_context_tokens = int(store.context_length[documents].sum())
    closed_by_context = int((plan.sizes / budgets).argmax(axis=1).sum())
    return PackingStats(
        documents=len(documents),
        qas=len(plan.samples.values),
        skipped_qas=sum(plan.skipped.values()),
        skipped=plan.skipped,
        longest_qa_list=int(plan.document_qa_lengths.max()),
        longest_sample=int(plan.sample_lengths.max()),
        samples=len(plan.samples),
        packs=len(plan),
        packs_lower_bound=math.ceil(([input_tokens, distinct_context_tokens] / budgets).max()),
        closed_by={"input": len(plan) - closed_by_context, "context": closed_by_context},
        input_efficiency=plan.efficiency[0],
        context_efficiency=plan.efficiency[1],
        input_lengths=Spread.from_lengths(plan.sizes[:, 0]),
        context_lengths=Spread.from_lengths(plan.sizes[:, 1]),
        input_tokens=input_tokens,
        loss_share=int(store.sequence_labelled[plan.samples.values].sum()) / input_tokens,
        context_tokens=context_tokens,
        repeated_context_tokens=context_tokens - distinct_context_tokens,
        suggested=_suggest_budgets(corpus, plan, seed),
        plan=plan,
    )


def _suggest_budgets(corpus: Corpus, plan: PackingPlan, seed: int) -> Suggestion:
    """Lower the non-binding budget to the data's input-to-context ratio, keeping both large enough for any item.

    If the longest context keeps the context budget high, the input budget is raised to match, at most twofold.
    """
    store = corpus.store
    sequences = plan.document_sequences.values
    lengths = store.sequence_length[sequences]
    allowed = lengths <= min(corpus.data.max_qas_len or math.inf, plan.max_positions or math.inf)
    longest_qa = int(lengths[allowed].max())
    longest_context = int(store.context_length[store.sequence_document[sequences[allowed]]].max())
    large_budgets = PackingConfig(
        max(plan.packing.max_input_tokens, longest_qa), max(plan.packing.max_context_tokens, longest_context)
    )
    if large_budgets != plan.packing:
        plan = corpus.packs(large_budgets, seed=seed)
    if not longest_context:  # plain fine-tuning has only the input budget
        return Suggestion(large_budgets.max_input_tokens, large_budgets.max_context_tokens, len(plan), *plan.efficiency)
    ratio = plan.sizes[:, 1].sum() / plan.sizes[:, 0].sum()
    inputs = large_budgets.max_input_tokens
    contexts = math.ceil(ratio * large_budgets.max_input_tokens)
    if not longest_context <= contexts <= large_budgets.max_context_tokens:
        contexts = min(max(contexts, longest_context), large_budgets.max_context_tokens)
        inputs = min(max(math.ceil(contexts / ratio), int(plan.sample_lengths.max())), 2 * inputs)
    suggested_plan = corpus.packs(PackingConfig(inputs, contexts), seed=seed)
    return Suggestion(inputs, contexts, len(suggested_plan), *suggested_plan.efficiency)
