"""Content hashes, for cache keys and for identifying documents."""

import hashlib
import json
from typing import Any

import xxhash


def hash_json(*parts: Any) -> str:
    """SHA-256 of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())
