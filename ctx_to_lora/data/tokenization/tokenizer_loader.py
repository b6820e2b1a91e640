"""Loading a model's tokenizer, chat template and position limit, without its weights.

`AutoTokenizer` is the reference. It does not always build what tokenizer.json describes, and importing it imports
torch, so its result is cached, keyed by the files that it was built from.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ctx_to_lora import hub
from ctx_to_lora.assets import get_cache_root
from ctx_to_lora.data.hashing import hash_json
from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.files import compute_checksum, read_json, write_atomically

_FORMAT_VERSION = 1
_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "chat_template.*",
]


@dataclass(frozen=True)
class TokenizerLoader:
    name: str
    directory: Path
    options: dict[str, Any]  # for `AutoTokenizer.from_pretrained`

    @classmethod
    def find(cls, name: str, options: Mapping[str, Any]) -> "TokenizerLoader":
        require(
            not options.get("trust_remote_code"),
            "Tokenizers that need remote code are not run. Remove trust_remote_code from the tokenizer's options.",
        )
        return cls(name, hub.locate_model(name, _FILES, options.get("revision")), dict(options))

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(self.directory, **{**self.options, "trust_remote_code": False})
        except Exception as error:  # the Rust side raises plain `Exception`
            raise CtxToLoraError(
                f"Cannot load the tokenizer of {self.name}: {str(error).strip().splitlines()[0]} "
                "Name a model that has a tokenizer.json."
            ) from error
        require(
            hasattr(tokenizer, "backend_tokenizer") and len(tokenizer) > len(tokenizer.all_special_ids),
            f"{self.name} has no usable tokenizer. Name a model that has a tokenizer.json.",
        )
        return tokenizer

    @cached_property
    def description(self) -> dict[str, Any]:
        """`backend` (the text of a tokenizer.json), and the other entries of `_describe_tokenizer`."""
        files = sorted(file for pattern in _FILES for file in self.directory.glob(pattern) if file.is_file())
        contents = {file.name: compute_checksum(file) for file in files}
        key = hash_json(_FORMAT_VERSION, contents, self.options, version("transformers"))
        path = get_cache_root() / "tokenizers" / f"{key}.json"
        if not path.exists():
            content = _describe_tokenizer(self.tokenizer)
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps(content), encoding="utf-8")
        return read_json(path)

    @property
    def max_positions(self) -> int | None:
        return self._model.get("max_position_embeddings") or self._model.get("n_positions")

    @property
    def logit_count(self) -> int:
        """The number of logits. A model's head may have more outputs than its tokenizer has tokens."""
        return max(self.description["size"], self._model.get("vocab_size", 0))

    @property
    def generation_stop_ids(self) -> list[int]:
        ids = self._read_config("generation_config.json").get("eos_token_id")
        return [ids] if isinstance(ids, int) else ids or []

    @cached_property
    def _model(self) -> dict[str, Any]:
        config = self._read_config("config.json")
        return config.get("text_config") or config

    def _read_config(self, name: str) -> dict[str, Any]:
        return read_json(self.directory / name) if (self.directory / name).exists() else {}


def _describe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    template = tokenizer.chat_template
    vocabulary = tokenizer.get_vocab()
    return {
        "backend": json.dumps(backend | {"truncation": None, "padding": None, "post_processor": None}),
        "added_tokens": backend["added_tokens"],
        "special_tokens": tokenizer.special_tokens_map,
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "size": max(vocabulary.values()) + 1,
        "fingerprint": hash_json(vocabulary),
    }
