"""Detecting evaluation documents that were trained on. A run stores a hash of each training document, not its text."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctx_to_lora.data import Corpus, Document
from ctx_to_lora.data.hashing import hash_text
from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.files import write_atomically
from ctx_to_lora.hub import TRAINING_RECORD

log = logging.getLogger(__name__)


def record_training(corpus: Corpus, checkpoint: Path, started_from: Path | None = None) -> None:
    digests = corpus.compute_digests()
    if started_from and (started_from / TRAINING_RECORD).is_file():
        digests = np.union1d(digests, _read_recorded_digests(started_from))
    with write_atomically(checkpoint / TRAINING_RECORD) as temporary_path:
        pq.write_table(pa.table({"xxh3": digests}), temporary_path, write_page_checksum=True)


def count_seen(documents: Sequence[Document], checkpoint: Path) -> int | None:
    """Count the documents identical to a training document, and warn if there are any. None if there is no record."""
    if not (checkpoint / TRAINING_RECORD).is_file():
        return None
    digests = np.array([hash_text(document.identity) for document in documents], np.uint64)
    if seen := int(np.isin(digests, _read_recorded_digests(checkpoint)).sum()):
        log.warning("%d of the %d documents were trained on, so the scores are too high.", seen, len(documents))
    return seen


def _read_recorded_digests(checkpoint: Path) -> np.ndarray:
    try:
        return pq.read_table(checkpoint / TRAINING_RECORD, page_checksum_verification=True)["xxh3"].to_numpy()
    except (OSError, KeyError, pa.ArrowException) as error:
        raise CtxToLoraError(
            f"{checkpoint / TRAINING_RECORD} is damaged ({error}). Restore it, or delete it."
        ) from error
