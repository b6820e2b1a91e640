"""The interface that a hypernetwork implements for training, checkpoints and `ContextModel`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from ctx_to_lora.errors import require
from ctx_to_lora.hypernet.config import HypernetConfig
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Loras
from ctx_to_lora.model.shared_factors import FactorKey


@dataclass(frozen=True)
class Chunks:
    """K document chunks, with C tokens in total. Each chunk is encoded independently.

    Args:
        ids: The token ids of each chunk, starting with the chat header.
        header_length: The number of tokens in the chat header.
    """

    ids: Sequence[np.ndarray]
    header_length: int

    @property
    def lengths(self) -> list[int]:
        """The number of tokens in each chunk, including the header."""
        return [len(ids) for ids in self.ids]


class CalibrationBatch(NamedTuple):
    """A batch of training data from which a hypernetwork initializes its scales."""

    chunks: Chunks
    qas: Layout
    answer_indices: np.ndarray  # the token indices in `qas` that predict an answer token


class Hypernet(nn.Module, ABC):
    """Converts a document to LoRAs in three stages: `encode`, `summarize` and `forward`.

    Defining a subclass registers it under its config's `kind`. The adapters apply to `base`, and `encoder` encodes the
    documents. They are the same model unless the config names an encoder. Neither is a submodule.

    Args:
        config: An instance of `config_class`.
        base: The frozen model that the adapters are generated for.

    Attributes:
        config_class: The dataclass of its settings. Each subclass that is saved needs its own.
        objective: The `name` of the objective that trains it. By default, that is the loss of the adapted base.
        additive: Whether `merge` is a plain sum.
        is_scalable: Whether its adapters still work when scaled, or without some of their modules.
        strength_module: If it is not `is_scalable`, the one module whose update `Adapter.scaled` multiplies, if any.
        targets: The names of the adapted modules.
    """

    config_class: ClassVar[type[HypernetConfig]]
    kinds: ClassVar[dict[str, type["Hypernet"]]] = {}
    objective: ClassVar[str] = "adapted_base"
    additive: ClassVar[bool] = False
    is_scalable: ClassVar[bool] = True
    strength_module: str | None = None
    targets: list[str]

    def __init_subclass__(cls) -> None:
        if "config_class" not in vars(cls):
            return
        kind = getattr(cls.config_class, "kind", None)
        earlier = Hypernet.kinds.get(str(kind), cls)  # a notebook may define the same class again
        require(
            kind and (earlier.__module__, earlier.__qualname__) == (cls.__module__, cls.__qualname__),
            f"The config of {cls.__name__} needs a `kind` of its own. These are taken: {', '.join(Hypernet.kinds)}.",
        )
        Hypernet.kinds[cls.config_class.kind] = cls

    def __init__(self, config: Any, base: Base) -> None:
        super().__init__()
        self.config = config
        self.base = base
        self.encoder = _load_encoder(config.encoder, base)

    @abstractmethod
    def encode(self, chunks: Sequence[np.ndarray]) -> Tensor:
        """Return the features [C, ...] of each token. They are cached, so they must not depend on trainable weights.

        Args:
            chunks: The token ids of each chunk, C tokens in total.
        """

    @property
    @abstractmethod
    def encoding(self) -> str:
        """The feature cache's key: all that `encode` depends on apart from the base, such as `encoder.identity`."""

    @abstractmethod
    def summarize(self, features: Tensor, chunks: Chunks) -> Tensor:
        """Return one summary per chunk, as [K, ...].

        Args:
            features: The output [C, ...] of `encode`.
            chunks: The K chunks that `features` were computed from.
        """

    def merge(self, summaries: Tensor) -> Tensor:
        """Reduce one document's summaries to fewer that give the same LoRAs. The default returns them unchanged.

        Args:
            summaries: The summaries [k, ...] of the document's chunks.
        """
        return summaries

    @abstractmethod
    def forward(self, documents: Sequence[Tensor]) -> Loras:
        """Return the LoRAs of each document.

        Args:
            documents: For each document, the summaries [k, ...] of its chunks.
        """

    def calibrate(self, examples: Iterable[CalibrationBatch]) -> None:
        """Initialize data-dependent state before each run. An override must leave a trained hypernetwork unchanged.

        Args:
            examples: Batches of training data. Consume only as many as needed.
        """

    def penalty(self, loras: Loras) -> Tensor | None:
        """Return a regularization term [G] to add to each document's loss, or None.

        Args:
            loras: The output of `forward` for G documents.
        """
        return None

    def list_shared_factors(self) -> list[FactorKey]:
        """Return the factors that `forward` outputs identically for all documents. Adapters share one copy of them."""
        return []

    def for_release(self) -> tuple[HypernetConfig, dict[str, Tensor]]:
        """Return the config and state dict of the smallest hypernetwork that generates the same LoRAs."""
        return self.config, self.state_dict()


def _load_encoder(name: str | None, base: Base) -> Base:
    """Load the encoder `name` with the base's device and dtype, or return `base` if it is the same model."""
    if name is None or is_same_model(name, base.identity.name):
        return base
    encoder = Base.load(ModelConfig(name, str(base.device), str(base.dtype).removeprefix("torch.")))
    encoder.attention = base.attention
    return encoder


def is_same_model(one: str, other: str) -> bool:
    """Return whether two Hub ids or directories refer to the same model.

    Args:
        one: A Hub id or directory.
        other: The Hub id or directory to compare it with.
    """
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()
