"""The settings for data sources, training targets and pack sizes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ctx_to_lora.errors import require

COLUMN_ROLES = ("context", "question", "answer", "qas", "variation", "messages")


@dataclass
class DatasetSpec:
    """One dataset in `data.train`."""

    source: str
    split: str | None = None
    weight: float | None = None
    columns: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(
            isinstance(self.source, str) and self.source,
            f"A data source is a file, glob, directory or Hub id, not {self.source!r}.",
        )
        require(
            self.weight is None or (isinstance(self.weight, int | float) and 0 < self.weight < math.inf),
            f"The weight of {self.source} must be a positive number, not {self.weight!r}.",
        )
        for role in self.columns:
            require(role in COLUMN_ROLES, f"data.columns has the key {role!r}. Use {', '.join(COLUMN_ROLES)}.")


@dataclass
class DataConfig:
    """The data sources, and how they become training sequences. docs/data.md describes each option in full.

    Args:
        train: A source (a file, glob, directory or Hub id); a list of sources or of mappings with the keys source,
            split, weight and columns; or a mapping from source to weight.
        train_split: The split to train on, with an optional slice such as "train[:10000]".
        eval: The source of evaluation data.
        eval_split: Its split. None is the source's validation split, or all of a plain file.
        root: The directory in which relative sources are also searched for.
        columns: Maps a role, such as "context", "question" or "answer", to the name of its column.
        streaming: Whether to stream a Hub dataset instead of downloading it first.
        unanswerable_response: The answer to a question that its document does not answer. None skips such questions.
        max_qas_len: The maximum number of QA tokens in one sample. None is unlimited.
        max_qas_per_sample: The maximum number of QAs in one sample. None is unlimited.
        base_model_max_len: The maximum number of tokens in one QA. None is the base's position limit.
        ctx_model_max_len: The maximum number of tokens in one chunk. None is the encoder's position limit.
        chunk_count_weights: Entry i is the relative probability of splitting a training document into i + 1 chunks.
        answer_space: Whether each answer starts with a space, so that its first word is tokenized as in running text.
        add_ctx_to_chat: Whether to put the context in the user's turn.
        add_repeat_prompt: Whether to add a QA that asks for the context verbatim.
        repeat_prob: The probability that a document gets that QA.
        add_negative_prompt: Whether to add a QA about another document, which is given in the prompt.
        use_kl_loss: Whether to train against the teacher's stored top-k log-probabilities.
        is_pretrain: Whether to train on plain text, with no chat template and with loss on every token.
        is_paraphrased: Whether to encode `context` and predict `variation`, and the reverse.
        chat_template: A Jinja file. None is the template bundled for the model, if any, else the model's own.
        tokenizer_kwargs: Arguments for `AutoTokenizer.from_pretrained`.
        ctx_tokenizer: A separate tokenizer for contexts.
        ctx_tokenizer_kwargs: Arguments for the contexts' tokenizer.
        set_format: The type of a pack's attributes: "numpy", "list" or "torch".
    """

    train: Any = None
    train_split: str = "train"
    eval: str | None = None
    eval_split: str | None = None
    root: str = "data/raw_datasets"
    columns: dict[str, str] = field(default_factory=dict)
    streaming: bool = False
    unanswerable_response: str | None = None

    max_qas_len: int | None = 2048
    max_qas_per_sample: int | None = None
    base_model_max_len: int | None = None
    ctx_model_max_len: int | None = None
    chunk_count_weights: list[float] = field(default_factory=list)

    answer_space: bool = True
    add_ctx_to_chat: bool = False
    add_repeat_prompt: bool = False
    repeat_prob: float = 1.0
    add_negative_prompt: bool = False
    use_kl_loss: bool = False
    is_pretrain: bool = False
    is_paraphrased: bool = False

    chat_template: str | None = None
    tokenizer_kwargs: dict[str, Any] = field(default_factory=dict)
    ctx_tokenizer: str | None = None
    ctx_tokenizer_kwargs: dict[str, Any] = field(default_factory=dict)
    set_format: str = "numpy"

    def __post_init__(self) -> None:
        for name in ("max_qas_len", "max_qas_per_sample", "base_model_max_len", "ctx_model_max_len"):
            value = getattr(self, name)
            require(value is None or value > 0, f"data.{name} must be positive or null, not {value}.")
        require(
            self.unanswerable_response is None or self.unanswerable_response.strip(),
            "data.unanswerable_response is blank. Set it to some text, or to null to skip unanswerable questions.",
        )
        weights = self.chunk_count_weights
        require(
            all(0 <= weight < math.inf for weight in weights) and (not weights or any(weights)),
            f"data.chunk_count_weights is {list(weights)}; the weights must be zero or more, and not all zero.",
        )
        require(0 <= self.repeat_prob <= 1, f"data.repeat_prob must be from 0 to 1, not {self.repeat_prob}.")
        require(
            self.set_format in ("numpy", "list", "torch"),
            f"data.set_format must be numpy, list or torch, not {self.set_format!r}.",
        )
        for name in ("add_ctx_to_chat", "add_repeat_prompt", "add_negative_prompt", "use_kl_loss"):
            require(
                not (self.is_pretrain and getattr(self, name)),
                f"data.{name} needs chats, and data.is_pretrain makes plain text. Turn one of them off.",
            )
        require(
            not (self.use_kl_loss and self.add_ctx_to_chat),
            "data.use_kl_loss trains on the stored prompts, which data.add_ctx_to_chat would change. "
            "Turn one of them off.",
        )
        if self.train is not None:
            self.list_datasets()

    def list_datasets(self) -> list[DatasetSpec]:
        """Return `train` normalized to a list of `DatasetSpec`."""
        require(self.train, "There is no training data. Set data.train to a file, glob, directory or Hub id.")
        if isinstance(self.train, Mapping):
            entries = [{"source": name, "weight": weight} for name, weight in self.train.items()]
        elif isinstance(self.train, Sequence) and not isinstance(self.train, str):
            entries = list(self.train)
        else:
            entries = [self.train]
        sources = [self._parse_dataset_spec(entry) for entry in entries]
        require(
            len({source.weight is None for source in sources}) == 1,
            "Give every set in data.train a weight, or none of them.",
        )
        return sources

    def _parse_dataset_spec(self, entry: Any) -> DatasetSpec:
        given: dict[str, Any] = dict(entry) if isinstance(entry, Mapping) else {"source": str(entry)}
        require(
            "source" in given and given.keys() <= DatasetSpec.__dataclass_fields__.keys(),
            f"An entry of data.train has the keys {', '.join(given)}. "
            "It takes source, and optionally split, weight and columns.",
        )
        defaults: dict[str, Any] = {"split": self.train_split, "columns": dict(self.columns)}
        return DatasetSpec(**defaults | given)


@dataclass
class PackingConfig:
    """The token budgets of one pack.

    Args:
        max_input_tokens: The maximum number of QA tokens.
        max_context_tokens: The maximum number of document tokens.
    """

    max_input_tokens: int = 8192
    max_context_tokens: int = 16384

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(0 < value < 2**31, f"packing.{name} must be from 1 to {2**31 - 1}, not {value}.")
