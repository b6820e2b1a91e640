"""The same questions, answered under each condition and at each document size."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from tqdm.auto import tqdm

from ctx_to_lora.context_model import ContextModel
from ctx_to_lora.data import Document
from ctx_to_lora.errors import require
from ctx_to_lora.eval.conditions import BaselineAdapters, ConditionInput, Conditions
from ctx_to_lora.eval.config import CONTROLLED, OTHER_DOCUMENT_CONTROLS, EvalConfig
from ctx_to_lora.eval.cost import measure_peak_bytes, measure_seconds
from ctx_to_lora.eval.likelihood import compute_answer_losses, replace_answer_space
from ctx_to_lora.eval.results import AnswerRecord, Evaluation
from ctx_to_lora.eval.sampling import (
    SampledDocument,
    choose_control_documents,
    join_paragraphs,
    move_situations,
    sample_documents,
)
from ctx_to_lora.model.batching import get_device_type

log = logging.getLogger(__name__)

BATCH_DOCUMENTS = {"cpu": 16, "cuda": 64}  # internalized together, and held until every condition has used them
BATCH_ADAPTER_BYTES = {"cpu": 2**28, "cuda": 2**31}  # a generation batch ends once its adapters reach this size
_NEEDS_OWN_ADAPTER = {"adapter", "other_adapter", "truncated"}
_WITHOUT_PEAK_MEMORY = {"distillation", "ridge"}  # they have too many operations to trace


def evaluate(
    model: ContextModel, documents: Sequence[Document], config: EvalConfig | None = None, *, memory: bool = False
) -> Evaluation:
    """Answer a sample of questions greedily under each condition.

    Args:
        model: The base and the hypernetwork.
        documents: Documents with their QAs. For `config.paragraphs`, they are paragraphs in article order.
        config: The settings. By default, every question is asked under `adapter` and its two controls.
        memory: Also measure each condition's peak memory, on one question about the document of median length.

    Returns:
        The evaluation at the first size of `config.paragraphs`, which holds the others in `other_sizes`.
    """
    config = config or EvalConfig()
    sample = sample_documents(documents, config)
    evaluator = _Evaluator(model, config)
    evaluations: list[Evaluation] = []
    for size in dict.fromkeys(config.paragraphs or [None]):
        sized = sample if size is None else join_paragraphs(sample, documents, size)
        if config.situation_in_document:
            sized = move_situations(sized)
        evaluations.append(evaluator.evaluate_documents(sized, size, memory and not evaluations))
    return replace(evaluations[0], other_sizes=tuple(evaluations[1:]))


class _Evaluator:
    def __init__(self, model: ContextModel, config: EvalConfig) -> None:
        self.model = model
        self.config = config
        self.baselines = BaselineAdapters.load(config)
        self.chats = {space: replace_answer_space(model.chat, space) for space in (False, True) if config.loss}
        self.closed_book: Evaluation | None = None  # `no_adapter` does not depend on the size, so it runs once

    def evaluate_documents(
        self, documents: Sequence[SampledDocument], size: int | str | None, memory: bool
    ) -> Evaluation:
        config = self.config
        controls = choose_control_documents(documents, need_other_article=size is not None)
        requested = list(dict.fromkeys(config.conditions or CONTROLLED))
        omitted = [name for name in requested if name in OTHER_DOCUMENT_CONTROLS and controls is None]
        names = [name for name in requested if name not in omitted]
        reason = f"{' and '.join(omitted)} needs a second {'document' if size is None else 'article'}"
        require(names, f"{reason}. Add one, or name another condition.")
        if omitted:
            log.warning("%s, so it is omitted. Add one to see how much of the score is from the document.", reason)

        conditions = Conditions(self.model, documents, controls or [], config, self.baselines)
        rows = [self._create_rows(document, names) for document in documents]
        totals = self._run_conditions(conditions, names, rows, "Evaluating" + f", paragraphs={size}" * bool(size))
        questions = sorted((row for group in rows for row in group), key=lambda row: row.document)
        costs = {
            name: {
                "read_seconds": totals[name]["read_seconds"] / len(documents),
                "answer_seconds": totals[name]["answer_seconds"] / len(questions),
                "document_bytes": totals[name]["document_bytes"] / len(questions),
            }
            for name in names
            if name not in OTHER_DOCUMENT_CONTROLS
        }
        median = sorted(documents, key=lambda document: len(document.context))[len(documents) // 2]
        for name in costs.keys() - _WITHOUT_PEAK_MEMORY if memory else ():
            costs[name] |= self._measure_peak_memory(replace(median, qas=median.qas[:1]), name)
        if cut_count := conditions.cut_document_count:
            log.warning(
                "%d documents exceed the context window; `in_context` cut their %s.", cut_count, config.truncation
            )
        evaluation = Evaluation(questions, costs, cut_count, config, size, tuple(omitted))
        if "no_adapter" in names:
            self._share_closed_book(evaluation)
        return evaluation

    def _create_rows(self, document: SampledDocument, names: Sequence[str]) -> list[AnswerRecord]:
        token_count = self.model.count_tokens(document.context)
        return [
            AnswerRecord(
                document.index,
                token_count,
                qa.question,
                qa.answers,
                dict.fromkeys(names, ""),
                {},
                qa.metadata or {},
                qa.history,
            )
            for qa in document.qas
        ]

    def _run_conditions(
        self, conditions: Conditions, names: Sequence[str], rows: Sequence[Sequence[AnswerRecord]], description: str
    ) -> dict[str, Counter[str]]:
        """Fill in each document's `rows`, and return each condition's total costs."""
        # so that encoding time is not charged to a control
        names = sorted(names, key=OTHER_DOCUMENT_CONTROLS.__contains__)
        names = [name for name in names if name != "no_adapter" or self.closed_book is None]
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        batch_size = BATCH_DOCUMENTS[get_device_type(self.model.base.device)]
        with tqdm(total=len(names) * sum(map(len, rows)), desc=description, unit="answer") as bar:
            for start in range(0, len(rows), batch_size):
                positions = range(len(rows))[start : start + batch_size]
                if _NEEDS_OWN_ADAPTER.intersection(names):
                    controls = conditions.controls[start : positions.stop] if "other_adapter" in names else []
                    _, seconds = measure_seconds(partial(conditions.internalize_documents, [*positions, *controls]))
                    totals["adapter"].update({"read_seconds": seconds})
                for name in names:
                    method = getattr(conditions, name)
                    pending = (pair for index in positions for pair in zip(rows[index], method(index), strict=True))
                    while count := self._answer_next_batch(name, pending, totals[name]):
                        bar.update(count)
                conditions.release_documents(positions.stop)
        return totals

    def _answer_next_batch(
        self, name: str, pending: Iterator[tuple[AnswerRecord, ConditionInput]], totals: Counter
    ) -> int:
        """Answer as many of `pending` as the limit on adapter bytes allows, and return their number."""
        batch, read_seconds = measure_seconds(partial(self._take_batch, pending))
        if not batch:
            return 0
        rows, inputs = zip(*batch, strict=True)
        prompts, adapters, sizes = zip(*inputs, strict=True)
        texts, seconds = measure_seconds(
            partial(self.model.generate, prompts, adapters, max_new_tokens=self.config.max_new_tokens)
        )
        totals.update({"read_seconds": read_seconds, "answer_seconds": seconds, "document_bytes": sum(sizes)})
        for row, text in zip(rows, texts, strict=True):
            row.answers[name] = text
        if self.config.loss:
            golds = [row.gold[0] for row in rows]
            chats = [self.chats[space] for space in self._list_answer_spaces(name, inputs[0])]
            losses = np.min(
                [compute_answer_losses(self.model, prompts, golds, adapters, chat) for chat in chats], axis=0
            )
            for row, loss in zip(rows, losses.tolist(), strict=True):
                row.losses[name] = loss
        return len(rows)

    def _take_batch(
        self, pending: Iterator[tuple[AnswerRecord, ConditionInput]]
    ) -> list[tuple[AnswerRecord, ConditionInput]]:
        batch = []
        sizes = {}
        for row, item in pending:
            batch.append((row, item))
            if item.adapter not in (None, *self.baselines):
                sizes[item.adapter] = item.document_bytes
            if sum(sizes.values()) >= BATCH_ADAPTER_BYTES[get_device_type(self.model.base.device)]:
                break
        return batch

    def _list_answer_spaces(self, name: str, item: ConditionInput) -> list[bool]:
        """Return the `answer_space` values to score. A baseline adapter does not record its own, so both are tried."""
        if item.adapter is None or name == "ridge":
            return [False]
        return [False, True] if item.adapter in self.baselines else [self.model.chat.answer_space]

    def _share_closed_book(self, evaluation: Evaluation) -> None:
        """Copy the first size's `no_adapter` results to `evaluation`."""
        first = self.closed_book = self.closed_book or evaluation
        originals = {(row.question, row.gold, repr(row.history)): row for row in first.questions}
        evaluation.costs["no_adapter"] = first.costs["no_adapter"]
        for row in evaluation.questions:
            original = originals[row.question, row.gold, repr(row.history)]
            row.answers["no_adapter"] = original.answers["no_adapter"]
            if self.config.loss:
                row.losses["no_adapter"] = original.losses["no_adapter"]

    def _measure_peak_memory(self, document: SampledDocument, name: str) -> dict[str, float]:
        device = self.model.base.device
        conditions = Conditions(self.model, [document], [], self.config, self.baselines)
        inputs: list[ConditionInput] = []
        read_bytes = measure_peak_bytes(device, lambda: inputs.extend(getattr(conditions, name)(0)))
        # Tracing is slow, and by the second token the cache is allocated for the prompt and the next few tokens.
        answer = partial(self.model.generate, inputs[0].prompt, inputs[0].adapter, max_new_tokens=2)
        return {"read_bytes": read_bytes, "answer_bytes": measure_peak_bytes(device, answer)}
