"""The data pipeline, from files of documents and QAs to packs of tokens. See docs/data.md."""

from ctx_to_lora.data.config import DataConfig, PackingConfig
from ctx_to_lora.data.corpus import Corpus
from ctx_to_lora.data.pack import IGNORE, Pack, collate_packs
from ctx_to_lora.data.packing.plan import PackingPlan
from ctx_to_lora.data.packing.statistics import PackingStats, packing_stats
from ctx_to_lora.data.preparation import prepare
from ctx_to_lora.data.readers.reading import read_documents
from ctx_to_lora.data.records import QA, Document
from ctx_to_lora.data.tokenization.chat import ChatFormat
from ctx_to_lora.data.tokenization.targets import prepend_context

__all__ = [
    "IGNORE",
    "QA",
    "ChatFormat",
    "Corpus",
    "DataConfig",
    "Document",
    "Pack",
    "PackingConfig",
    "PackingPlan",
    "PackingStats",
    "collate_packs",
    "packing_stats",
    "prepare",
    "prepend_context",
    "read_documents",
]
