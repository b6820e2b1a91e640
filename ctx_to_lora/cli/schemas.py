"""The config schemas of the experiment commands."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ctx_to_lora.data.config import DataConfig, PackingConfig
from ctx_to_lora.eval.config import EvalConfig
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.selfgen.config import SelfgenConfig
from ctx_to_lora.train.config import LoraConfig, TrainConfig, WandbConfig


@dataclass
class JobConfig:
    out: Path = Path()  # the output directory; in a sweep, each job gets a numbered subdirectory
    overwrite: bool = False  # replace the run that is in `out`
    seed: int = 0
    model: ModelConfig = field(default_factory=ModelConfig)


@dataclass
class TrainingJobConfig(JobConfig):
    data: DataConfig = field(default_factory=DataConfig)
    packing: PackingConfig = field(default_factory=PackingConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)


@dataclass
class HypernetJobConfig(TrainingJobConfig):
    """The config of `train`, `packing-stats` and `eval`. They share it so that one `experiment=` serves all three."""

    hypernet: Any = None  # a HypernetConfig, of the kind that the `hypernet` group chooses
    checkpoint: str | None = None  # the initial weights for `train`; the model for `eval` (default: the bundled one)


@dataclass
class SftJobConfig(TrainingJobConfig):
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass
class SelfgenJobConfig(JobConfig):
    documents: str | None = None
    writer: ModelConfig | None = None  # the model that writes the questions; None uses `model`
    selfgen: SelfgenConfig = field(default_factory=SelfgenConfig)


# Keyed by the name of the primary config. A command without its own config uses "job".
SCHEMAS: dict[str, type[JobConfig]] = {"job": HypernetJobConfig, "sft": SftJobConfig, "selfgen": SelfgenJobConfig}
