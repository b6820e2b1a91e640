"""Choosing the questions to ask, and building the documents that they are asked about."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ctx_to_lora.data import QA, Document
from ctx_to_lora.errors import require
from ctx_to_lora.eval.config import WHOLE_ARTICLE, EvalConfig

TITLE_COLUMN = "title"
PARAGRAPH_SEPARATOR = "\n\n"


@dataclass(frozen=True)
class SampledDocument:
    index: int  # of its first paragraph in the input
    article: Hashable  # its title, or `(index,)` if it has none
    context: str
    qas: tuple[QA, ...]


def sample_documents(documents: Sequence[Document], config: EvalConfig) -> list[SampledDocument]:
    """Return a seeded sample in random order. Copies of a text are merged, so that none is its own control."""
    first_indices: dict[str, int] = {}
    qas_by_index: dict[int, list[QA]] = defaultdict(list)
    for index, document in enumerate(documents):
        if document.qas:
            qas_by_index[first_indices.setdefault(document.context, index)] += document.qas
    require(qas_by_index, "There are no questions to evaluate on.")
    require(
        not (config.paragraphs or config.articles) or any(map(_get_title, documents)),
        f"eval.paragraphs and eval.articles group paragraphs by their `{TITLE_COLUMN}` column, and the data has none.",
    )
    columns = sorted({column for qas in qas_by_index.values() for qa in qas for column in qa.metadata or ()})
    for column in config.group_by:
        require(
            column in columns,
            f"eval.group_by names {column!r}, and the data's extra columns are: {', '.join(columns) or 'none'}.",
        )
    articles = {index: _get_title(documents[index]) or (index,) for index in qas_by_index}
    distinct_articles = list(dict.fromkeys(articles.values()))
    random.Random(0).shuffle(distinct_articles)
    chosen_articles = set(distinct_articles[: config.articles])
    indices = [index for index, article in articles.items() if article in chosen_articles]
    sample = []
    for index in np.random.default_rng(0).permutation(indices)[: config.documents].tolist():
        qas = qas_by_index[index]
        if config.questions and len(qas) > config.questions:
            qas = random.Random(index).sample(qas, config.questions)
        sample.append(SampledDocument(index, articles[index], documents[index].context, tuple(qas)))
    return sample


def join_paragraphs(
    sample: Sequence[SampledDocument], documents: Sequence[Document], size: int | str
) -> list[SampledDocument]:
    """Return the same questions, each about the block of `size` consecutive paragraphs that holds its own.

    Blocks do not overlap, except that an article's last block starts early enough to be full.
    """
    article_indices: dict[Hashable, list[int]] = defaultdict(list)
    positions = []
    for index, document in enumerate(documents):
        indices = article_indices[_get_title(document) or (index,)]
        positions.append(len(indices))
        indices.append(index)
    members = defaultdict(list)
    for paragraph in sample:
        indices = article_indices[paragraph.article]
        count = len(indices) if size == WHOLE_ARTICLE else min(int(size), len(indices))
        start = min(positions[paragraph.index] // count * count, len(indices) - count)
        members[tuple(indices[start : start + count])].append(paragraph)
    return [
        SampledDocument(
            block[0],
            paragraphs[0].article,
            PARAGRAPH_SEPARATOR.join(documents[index].context for index in block),
            tuple(qa for paragraph in paragraphs for qa in paragraph.qas),
        )
        for block, paragraphs in members.items()
    ]


def move_situations(sample: Sequence[SampledDocument]) -> list[SampledDocument]:
    """Move each ROPES situation from the start of its question to the end of a copy of its document."""
    moved = []
    for document in sample:
        qas_by_context = defaultdict(list)
        for qa in document.qas:
            situation = str((qa.metadata or {}).get("situation", "")).strip()
            question = qa.question.removeprefix(f"{situation}\n")
            context = f"{document.context}\n{situation}".strip()
            qas_by_context[context].append(replace(qa, question=question))
        moved += [replace(document, context=context, qas=tuple(qas)) for context, qas in qas_by_context.items()]
    return moved


def choose_control_documents(sample: Sequence[SampledDocument], *, need_other_article: bool) -> list[int] | None:
    """For each document, return the position in `sample` of the nearest earlier one from another article.

    The first documents take the nearest later one. If all are from one article, a document with another index
    will do, unless `need_other_article` is set. The result is None if there is no choice.
    """
    keys: list[Hashable] = [document.article for document in sample]
    if len(set(keys)) == 1 and not need_other_article:
        keys = [document.index for document in sample]
    if len(set(keys)) == 1:
        return None
    controls = [next(position for position, key in enumerate(keys) if key != keys[0])]
    for position in range(1, len(keys)):
        controls.append(controls[-1] if keys[position] == keys[position - 1] else position - 1)
    return controls


def _get_title(document: Document) -> str:
    return str((document.metadata or {}).get(TITLE_COLUMN, ""))
