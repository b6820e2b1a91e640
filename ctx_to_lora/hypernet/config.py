"""The settings of the built-in hypernetworks. Importing them does not import torch."""

from dataclasses import dataclass, field
from typing import ClassVar

from ctx_to_lora.errors import require, require_choice, require_positive


@dataclass
class HypernetConfig:
    """What every hypernetwork's settings have."""

    kind: ClassVar[str]  # names the hypernetwork in checkpoints

    rank: int = 64
    layers: list[int] | None = None  # the adapted layers, from zero; None is the hypernetwork's own choice
    max_chunk_tokens: int = 1024  # a longer document is read in chunks
    encoder: str | None = None  # the model that reads documents; None is the base

    def __post_init__(self) -> None:
        require_positive("hypernet", self, "rank", "max_chunk_tokens")


@dataclass
class MemoryConfig(HypernetConfig):
    kind: ClassVar[str] = "memory"

    # The layers whose attention looks up the question's words. None chooses them, and `layers` too if that is None.
    search_layers: list[int] | None = field(default_factory=list)
    feature_layers: list[int] | None = None  # whose outputs the mixer reads; None is 1/2 and 4/5 of the way up
    separate: bool = False  # store values that each favour one token of their chunk, and no other
    basis_size: int = 512  # how many principal directions of the MLP's activations A is learnt within
    mixer_width: int = 192
    dropout: float = 0.1
    gain: float = 0.12  # a recalled value's first size, as a share of the last layer's output

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("hypernet", self, "basis_size", "mixer_width", "gain")
        require(0 <= self.dropout < 1, f"hypernet.dropout is {self.dropout}; it must be from 0 to below 1.")
        require(
            self.encoder is None,
            "The memory hypernetwork stores the base's own activations. Leave hypernet.encoder unset.",
        )


@dataclass
class PointerConfig(HypernetConfig):
    """`layers` are the query layers, whose attention pools the question's words; None is the top three."""

    kind: ClassVar[str] = "pointer"

    rank: int = 512  # of keys and values; at most the base's hidden size is used
    max_chunk_tokens: int = 384
    slots: int = 1280  # neurons of the last MLP that hold the document; at most five sixths of them are used
    feature_layers: list[int] | None = None  # whose outputs the encoder reads; None is 3/10, 1/2 and 4/5 of the way up
    steering_layers: int = 12  # how many of the top layers get LoRAs that are the same for all documents
    steering_rank: int = 16
    width: int = 384
    blocks: int = 3
    dropout: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("hypernet", self, "slots", "steering_layers", "steering_rank", "width", "blocks")
        require(0 <= self.dropout < 1, f"hypernet.dropout is {self.dropout}; it must be from 0 to below 1.")
        require(self.encoder is None, "The pointer hypernetwork reads with its base. Leave hypernet.encoder unset.")


@dataclass
class PerceiverConfig(HypernetConfig):
    """The defaults are those of Doc-to-LoRA's main recipe, which adapts every layer."""

    kind: ClassVar[str] = "perceiver"

    rank: int = 8  # of each chunk's LoRA
    max_chunk_tokens: int = 8192
    modules: list[str] = field(default_factory=lambda: ["down_proj"])
    features: str = "per_layer"  # what it reads of the encoder: per_layer, early_exit or embeddings
    exit_layer: int | None = None  # how many layers early_exit runs; None is a quarter of them

    width: int = 512
    latents: int = 8
    blocks: int = 9  # each is one cross-attention layer, and then this many of self-attention:
    self_attention_layers: int = 0
    heads: int = 16
    key_value_heads: int = 4
    head_width: int = 128

    output_blocks: int = 1  # residual MLPs between the Perceiver and the matrices that it emits
    per_layer_output: bool = True  # each adapted layer has its own weights in them
    bias: bool = True  # add a learnt LoRA that is the same for all documents
    alpha: float | None = None  # multiplies the update, undivided by the rank; None is 2 * rank ** 1.5
    l1: float = 0.1  # the weight of mean |A| + mean |B| in the loss

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = ("width", "latents", "blocks", "heads", "key_value_heads", "head_width", "exit_layer", "alpha")
        require_positive("hypernet", self, *sizes)
        for key in ("self_attention_layers", "output_blocks", "l1"):
            require(getattr(self, key) >= 0, f"hypernet.{key} is {getattr(self, key)}; it must be zero or more.")
        require(self.modules, "hypernet.modules is empty. Name projections such as [down_proj].")
        require_choice("hypernet.features", self.features, ("per_layer", "early_exit", "embeddings"))
        require(
            self.exit_layer is None or self.features == "early_exit",
            f"hypernet.exit_layer has no effect on {self.features} features. Set hypernet.features=early_exit.",
        )
        require(
            self.heads % self.key_value_heads == 0,
            f"hypernet.heads is {self.heads}; it must be a multiple of key_value_heads ({self.key_value_heads}).",
        )


BUILT_IN = (MemoryConfig, PointerConfig, PerceiverConfig)
