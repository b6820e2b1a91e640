"""The settings of the training loop."""

from dataclasses import dataclass, field

from ctx_to_lora.errors import require, require_choice, require_positive


@dataclass
class TrainConfig:
    """The settings of the training loop.

    Args:
        epochs: The number of passes over the training data.
        max_steps: Ends the run, and its learning rate schedule, after this many steps.
        packs_per_step: The packs in one step over all processes, rounded up to a multiple of the process count.
        optimizer: "adamw", or "muon", which updates the matrices with Muon and takes a higher learning rate.
        lr: The peak learning rate.
        warmup_steps: The steps of linear warmup, capped at half of the run.
        schedule: How the learning rate decays to zero: "linear" or "cosine".
        betas: AdamW's betas. The first is also Muon's momentum.
        weight_decay: The decoupled weight decay.
        max_grad_norm: The norm that the gradient is clipped to.
        average: The unit that has equal weight in the loss: "token" or "document".
        live_teacher: Whether to distill from the base with the document in its prompt.
        filler: A data source whose documents are added to the training documents as text with no questions.
        filler_chunks: The number of filler chunks sampled for each pack.
        filler_repeats: The maximum number of times that those chunks are repeated in a document.
        join_share: The fraction of documents whose adapter also stores other documents of their pack.
        unrelated: Data sources of questions on which an adapter is trained to match the base's answer.
        unrelated_prompts: The number of unrelated questions added to each pack.
        unrelated_tokens: The maximum number of tokens in the base's answer to each unrelated question.
        neftune_alpha: The scale of NEFTune's uniform noise on the embeddings of the QAs' tokens. Zero disables it.
        eval_steps: The steps between validations. None is a fifth of the run and at least 200; 0 disables validation.
        validation_split: The split to validate on. If the data lacks it, or with None, training data is held out.
        validation_seed: Selects the validation documents, so that runs with any `seed` are scored on the same ones.
        recompute: Enables activation checkpointing, which uses less memory and about a third more time.
        compile: On CUDA, fuses the base's norms and the loss with `torch.compile`.
        cache_gb: The disk space for frozen activations, shared by epochs and runs. Used only on the CPU.
        save_minutes: The interval between saves of the training state.
    """

    epochs: int = 1
    max_steps: int | None = None
    packs_per_step: int = 1
    optimizer: str = "adamw"
    lr: float = 2e-3
    warmup_steps: int = 15
    schedule: str = "linear"
    betas: tuple[float, float] = (0.9, 0.98)
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    average: str = "token"
    live_teacher: bool = False
    filler: str | None = None
    filler_chunks: int = 3
    filler_repeats: float = 1e4
    join_share: float = 0.0
    unrelated: list[str] = field(default_factory=list)
    unrelated_prompts: int = 4
    unrelated_tokens: int = 24
    neftune_alpha: float = 0.0

    eval_steps: int | None = None
    validation_split: str | None = "validation"
    validation_seed: int = 0

    recompute: bool = False
    compile: bool = True
    cache_gb: float = 8.0
    save_minutes: float = 5.0

    def __post_init__(self) -> None:
        require_positive("train", self, "epochs", "max_steps", "packs_per_step", "lr", "max_grad_norm")
        require_positive("train", self, "filler_chunks", "filler_repeats", "unrelated_prompts", "unrelated_tokens")
        require(0 <= self.join_share <= 1, f"train.join_share is {self.join_share}; it must be from 0 to 1.")
        require_choice("train.optimizer", self.optimizer, ("adamw", "muon"))
        require_choice("train.schedule", self.schedule, ("linear", "cosine"))
        require_choice("train.average", self.average, ("token", "document"))
        for key in ("warmup_steps", "weight_decay", "cache_gb", "save_minutes", "neftune_alpha", "eval_steps"):
            require((getattr(self, key) or 0) >= 0, f"train.{key} is {getattr(self, key)}; it must be zero or more.")


@dataclass
class LoraConfig:
    """The adapter that `sft` trains.

    Args:
        rank: The LoRA rank.
        alpha: The update is scaled by `alpha / rank`.
        modules: The projections to adapt, such as "q_proj". None selects all seven.
        layers: The indices of the layers to adapt. None selects all of them.
    """

    rank: int = 16
    alpha: float = 32.0
    modules: list[str] | None = None
    layers: list[int] | None = None

    def __post_init__(self) -> None:
        require_positive("lora", self, "rank", "alpha")


@dataclass
class WandbConfig:
    """Logging to Weights & Biases.

    Args:
        mode: "disabled", "offline" (writes to the run directory) or "online" (sends metrics and config to wandb).
        project: The wandb project.
        entity: The wandb user or team.
        group: The wandb group of the run.
    """

    mode: str = "disabled"
    project: str = "ctx-to-lora"
    entity: str | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        require_choice("wandb.mode", self.mode, ("disabled", "offline", "online"))
