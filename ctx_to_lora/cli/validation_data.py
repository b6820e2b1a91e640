"""A training job's validation data: the data's own validation split, or else part of its training data."""

import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from ctx_to_lora.cli.schemas import TrainingJobConfig
from ctx_to_lora.data import ChatFormat, Corpus, Document, prepare, read_documents
from ctx_to_lora.data.config import DatasetSpec
from ctx_to_lora.data.hashing import hash_text
from ctx_to_lora.data.readers.benchmarks import resolve_dataset
from ctx_to_lora.data.readers.sources import has_separate_split
from ctx_to_lora.data.tokenization.targets import Targets

MAX_ROWS = 100_000  # read from each source's validation split, before the sample is drawn


def split_validation_documents(
    job: TrainingJobConfig, corpus: Corpus, eval_documents: Sequence[Document]
) -> tuple[Corpus, list[Document]]:
    """The corpus to train on, and at most `eval.held_out` validation documents that it does not hold.

    The data's own split is not used if `eval_documents` come from it, because validation selects a checkpoint.
    """
    data = job.data
    options: dict[str, Any] = {
        "streaming": data.streaming,
        "chat": corpus.chat,
        "unanswerable_response": data.unanswerable_response,
        "needs_qas": Targets.from_data_config(data).needs_qas,
    }
    documents = [
        document
        for source in _list_validation_sources(job)
        for document in read_documents(source.source, source.split, root=data.root, columns=source.columns, **options)
    ]
    eval_identities = {document.identity for document in eval_documents}
    if not any(document.identity in eval_identities for document in documents):
        trained_on = set(corpus.compute_digests().tolist())
        if unseen := [each for each in documents if each.qas and hash_text(each.identity) not in trained_on]:
            return corpus, random.Random(job.train.validation_seed).sample(unseen, min(job.eval.held_out, len(unseen)))
    return corpus.hold_out(_count_held_out(job, corpus), job.train.validation_seed)


def split_validation_corpus(job: TrainingJobConfig, corpus: Corpus, chat: ChatFormat) -> tuple[Corpus, Corpus | None]:
    """For `sft`: return the training corpus, and `data.eval` or else the validation data."""
    if job.data.eval:
        data = replace(job.data, train=job.data.eval, train_split=job.data.eval_split or "validation")
        return corpus, prepare(data, chat, need_ctx_ids=False)
    if sources := _list_validation_sources(job):
        validation = prepare(replace(job.data, train=list(map(asdict, sources))), chat, need_ctx_ids=False)
        if len(validation.compute_digests()) > job.eval.held_out:
            _, validation = validation.split(job.eval.held_out, job.train.validation_seed)
        return corpus, validation
    count = _count_held_out(job, corpus)
    return corpus.split(count, job.train.validation_seed) if count else (corpus, None)


def _count_held_out(job: TrainingJobConfig, corpus: Corpus) -> int:
    return min(job.eval.held_out, len(corpus) // 10)


def _list_validation_sources(job: TrainingJobConfig) -> list[DatasetSpec]:
    """The validation split of each source, or nothing unless every source has one."""
    split = job.train.validation_split
    if not split or not job.eval.held_out or job.data.is_pretrain:
        return []
    sources = job.data.list_datasets()
    for source in sources:
        if not has_separate_split(resolve_dataset(source, job.data.root).source, split, source.split, job.data.root):
            return []
    return [replace(source, split=f"{split}[:{MAX_ROWS}]", weight=None) for source in sources]
