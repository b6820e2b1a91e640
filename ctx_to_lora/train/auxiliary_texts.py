"""The texts that training uses besides its QAs: filler documents and unrelated prompts."""

from pathlib import Path
from typing import Any, NamedTuple

from ctx_to_lora.assets import bundled, create_private_cache
from ctx_to_lora.context_model import ContextModel
from ctx_to_lora.data.readers.reading import read_contexts, read_qas
from ctx_to_lora.documents import read_document
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.regularization import UnrelatedRegularizer


class AuxiliaryTexts(NamedTuple):
    """Reading them needs no model, so a bad source can be rejected before the base is loaded."""

    filler: list[str]
    unrelated: list[list[Any]]  # the questions or chats of each source

    @classmethod
    def read(cls, config: TrainConfig, root: str) -> "AuxiliaryTexts":
        """Read `config.filler` and `config.unrelated`. Relative sources are also searched for in `root`."""
        filler = read_contexts(config.filler, root) if config.filler else []
        return cls(filler, [_read_prompts(source, root) for source in config.unrelated])

    def create_regularizer(self, model: ContextModel, config: TrainConfig) -> UnrelatedRegularizer | None:
        if not self.unrelated:
            return None
        cache_directory = create_private_cache("unrelated") if config.cache_gb else None
        return UnrelatedRegularizer(
            self.unrelated, model.base, model.chat, config.unrelated_prompts, config.unrelated_tokens, cache_directory
        )


def _read_prompts(source: str, root: str) -> list[Any]:
    """The lines of a text file, or the prompts of a QA dataset."""
    if not source.endswith(".txt"):
        return [qa.messages[:-1] or qa.question for qa in read_qas(source, root)]
    paths = [Path(source).expanduser(), Path(root).expanduser() / source]
    if source.startswith("bundled/"):
        paths.append(bundled("data") / source.removeprefix("bundled/"))
    text = read_document(str(next(filter(Path.exists, paths), source)))
    return list(filter(str.strip, text.splitlines()))
