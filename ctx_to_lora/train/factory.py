"""Choosing the objective that trains a hypernetwork."""

from ctx_to_lora.context_model import ContextModel
from ctx_to_lora.data import DataConfig
from ctx_to_lora.hypernet.checkpoint import get_hypernet_class
from ctx_to_lora.hypernet.config import HypernetConfig
from ctx_to_lora.train.auxiliary_texts import AuxiliaryTexts
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.objective import DocumentObjective, HypernetObjective
from ctx_to_lora.train.pointer_objective import PointerObjective

OBJECTIVES: tuple[type[DocumentObjective], ...] = (HypernetObjective, PointerObjective)


def get_objective_class(config: HypernetConfig) -> type[DocumentObjective]:
    return {each.name: each for each in OBJECTIVES}[get_hypernet_class(config.kind).objective]


def create_objective(
    model: ContextModel, config: TrainConfig, texts: AuxiliaryTexts | None = None
) -> DocumentObjective:
    """Return the objective for `model`'s hypernetwork, with the teacher, filler and unrelated prompts of `config`.

    Args:
        model: The hypernetwork to train, and its chat formats.
        config: The training settings.
        texts: The content of `config.filler` and `config.unrelated`, if it has already been read.
    """
    objective_class = get_objective_class(model.hypernet.config)
    objective_class.validate_settings(config, DataConfig())
    return objective_class.create(model, config, texts or AuxiliaryTexts.read(config, DataConfig.root))
