"""The encoded state of a set of documents, as an immutable value that can be added, subtracted and saved."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.files import require_format_version
from ctx_to_lora.outputs import Output
from ctx_to_lora.tensor_files import read_tensors, write_tensors

FORMAT_VERSION = 2  # an additive memory is still written as version 1
_SUMMARIES_PREFIX = "summaries."
_METADATA_KEY = "ctx_to_lora_memory"


@dataclass(frozen=True, eq=False)
class Memory:
    """The encoded state of some texts. `ContextModel.read` creates it, and `ContextModel.solve` makes it an adapter.

    `a + b` contains the texts of both, and `a - b` those of `a` without those of `b`. Neither encodes a text again. An
    additive hypernetwork's memory is one sum over its texts. Other hypernetworks keep each text's summaries.
    """

    sums: Tensor  # on the CPU, in float64 so that subtraction is exact in float32; empty if not additive
    texts: Counter[str]  # by hash of the text
    hypernet: str  # the fingerprint of the hypernetwork that encoded them
    summaries: Mapping[str, Tensor] = field(default_factory=dict)  # by hash, on the CPU; empty if additive

    def __repr__(self) -> str:
        return f"Memory(texts={self.texts.total()})"

    def __add__(self, other: "Memory") -> "Memory":
        other.require_from(self.hypernet)
        summaries = {**other.summaries, **self.summaries}
        return Memory(self.sums + other.sums, self.texts + other.texts, self.hypernet, summaries)

    def __sub__(self, other: "Memory") -> "Memory":
        other.require_from(self.hypernet)
        require(
            other.texts <= self.texts,
            "That text was never added to this memory. Subtract a whole text, exactly as it was read.",
        )
        texts = self.texts - other.texts
        summaries = {key: tensor for key, tensor in self.summaries.items() if key in texts}
        return Memory(self.sums - other.sums, texts, self.hypernet, summaries)

    def require_from(self, hypernet: str) -> None:
        """Raise `CtxToLoraError` if another hypernetwork encoded this memory.

        Args:
            hypernet: The expected hypernetwork fingerprint.
        """
        require(self.hypernet == hypernet, "This memory was read by another checkpoint. Read its texts again.")

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the memory to one safetensors file.

        Args:
            path: The file to write.
            overwrite: Allows replacing a memory file at `path`, but no other kind of file.
        """
        path = Path(path).expanduser()
        output = Output.from_files([path], "a memory", [path] if _is_memory_file(path) else [])
        output.validate(overwrite=overwrite)
        version = 1 if self.sums.numel() else FORMAT_VERSION
        description = {"format_version": version, "texts": self.texts, "hypernet": self.hypernet}
        tensors = {"sums": self.sums} | {_SUMMARIES_PREFIX + key: tensor for key, tensor in self.summaries.items()}
        with output.stage() as directory:
            write_tensors(directory / path.name, tensors, {_METADATA_KEY: json.dumps(description)})

    @classmethod
    def load(cls, path: str | Path) -> "Memory":
        """Load a memory.

        Args:
            path: A file written by `save`.
        """
        tensors, metadata = read_tensors(Path(path).expanduser())
        try:
            stored = json.loads(metadata[_METADATA_KEY])
            require_format_version(path, stored["format_version"], FORMAT_VERSION)
            sums = tensors["sums"].clone()
            texts = Counter(stored["texts"])
            summaries = {} if sums.numel() else {key: tensors[_SUMMARIES_PREFIX + key].clone() for key in texts}
            return cls(sums, texts, stored["hypernet"], summaries)
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise CtxToLoraError(f"{path} is damaged, or not from `Memory.save` ({error}).") from error


def _is_memory_file(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return _METADATA_KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False
