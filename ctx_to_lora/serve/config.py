"""The server's limits. Importing them needs neither torch nor the `serve` extra."""

from dataclasses import dataclass, field, fields
from typing import Any

from ctx_to_lora.errors import require


def _define_limit(default: int, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Limits:
    """The server's resource limits. Each field is also a flag of `ctx-to-lora serve`."""

    max_body_bytes: int = _define_limit(2**21, "a larger request gets 413")
    max_document_characters: int = _define_limit(200_000, "a longer document gets 413")
    max_documents: int = _define_limit(10_000, "stored documents; adding another gets 429")
    max_requests: int = _define_limit(128, "concurrent POST requests, queued or running; another gets 429")
    max_input_tokens: int = _define_limit(8192, "a longer chat gets 400, or is truncated if the request allows")
    max_output_tokens: int = _define_limit(1024, "the default and the maximum of max_tokens")
    max_rows: int = _define_limit(32, "answers decoded in one batch; also the maximum of n and best_of")
    max_batch_tokens: int = _define_limit(32_768, "the batch's token capacity; further requests wait")
    max_cache_bytes: int = _define_limit(2**30, "stored adapters kept in memory; the rest are read from disk")
    max_file_bytes: int = _define_limit(2**24, "a larger uploaded file gets 413")
    max_passage_cache_bytes: int = _define_limit(2**30, "passage indexes, summaries and their adapters kept in memory")

    def __post_init__(self) -> None:
        for limit in fields(self):
            value = getattr(self, limit.name)
            require(value > 0, f"{format_flag(limit.name)} is {value}; it must be above zero.")


def format_flag(limit: str) -> str:
    return "--" + limit.replace("_", "-")
