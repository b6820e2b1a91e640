"""The settings of self-generation. Importing them does not import torch."""

import math
from dataclasses import dataclass, field

from ctx_to_lora.errors import require, require_choice, require_positive
from ctx_to_lora.openai_client import KEY_VARIABLE


@dataclass
class ServerConfig:
    """An OpenAI-compatible server. Without a `url`, the model runs in this process.

    Args:
        url: The server's URL, such as http://localhost:8000.
        model: The model name in each request. None selects the server's only model.
        key_variable: The environment variable that contains the API key.
        concurrency: The maximum number of concurrent requests.
        timeout_s: The timeout, in seconds without any data from the server.
        retries: The number of retries after a timeout, a lost connection or a transient status code.
    """

    url: str | None = None
    model: str | None = None
    key_variable: str = KEY_VARIABLE
    concurrency: int = 16
    timeout_s: float = 300.0
    retries: int = 5

    def __post_init__(self) -> None:
        require_positive("server", self, "concurrency", "timeout_s")
        require(self.url or not self.model, f"The server's model is {self.model}, but it has no url. Give it one.")


@dataclass
class SelfgenConfig:
    """The settings of `selfgen`. docs/selfgen.md gives details. QA counts are attempts per document.

    Args:
        questions: The number of questions that the writer asks in each round.
        rounds: The number of rounds. Each is shown the questions of the earlier ones.
        lookups: The number of questions whose answer is a quoted passage.
        clozes: The number of fill-in-the-blank questions.
        continuations: The number of prompts to continue a passage.
        summary: Whether to ask for a summary.
        repeat: Whether to ask for the document verbatim.
        keep_questions: Whether to answer the documents' existing questions instead of generating QAs.
        split: The split or slice of the input to read.
        columns: The input's column names for "context", "question" and "qas", if they are not the default ones.
        skip_scanned_pages: Whether to read a PDF even though some pages are images with no text.
        max_document_bytes: A longer document is split, and each chunk becomes a document.
        validation_share: The fraction of the original documents that go to the validation split.
        shard_documents: The number of documents in each shard.
        writer_temperature: The sampling temperature for questions.
        max_question_tokens: The token limit of each question.
        instruction: Text that precedes each question in the teacher's prompt. The student never sees it.
        temperature: The sampling temperature for answers.
        max_answer_tokens: The token limit of each answer. A QA whose answer reaches it is dropped.
        top_k: The number of log-probabilities to store for each answer token. Zero stores only text.
        answer_space: Whether answers start with a space. It must equal `data.answer_space` in training.
        server: The server that answers. It also writes the questions if no other writer is set.
        writer_server: The server that writes the questions.
    """

    questions: int = 4
    rounds: int = 2
    lookups: int = 2
    clozes: int = 2
    continuations: int = 1
    summary: bool = True
    repeat: bool = False
    keep_questions: bool = False

    split: str = "train"
    columns: dict[str, str] = field(default_factory=dict)
    skip_scanned_pages: bool = False
    max_document_bytes: int = 2000
    validation_share: float = 0.05
    shard_documents: int = 100

    writer_temperature: float = 0.7
    max_question_tokens: int = 48
    instruction: str = "Answer from the text above, in a sentence or two."
    temperature: float = 0.0
    max_answer_tokens: int = 256
    top_k: int = 16
    answer_space: bool = True

    server: ServerConfig = field(default_factory=ServerConfig)
    writer_server: ServerConfig = field(default_factory=ServerConfig)

    def __post_init__(self) -> None:
        require_positive("selfgen", self, "rounds", "shard_documents", "max_question_tokens", "max_answer_tokens")
        for key in ("questions", "lookups", "clozes", "continuations", "top_k", "temperature", "writer_temperature"):
            value = getattr(self, key)
            require(0 <= value < math.inf, f"selfgen.{key} is {value}; it must be zero or more.")
        require(
            self.max_document_bytes >= 100,
            f"selfgen.max_document_bytes is {self.max_document_bytes}; it must be at least 100.",
        )
        require(
            0 <= self.validation_share < 1,
            f"selfgen.validation_share is {self.validation_share}; it must be from 0 to below 1.",
        )
        for role in self.columns:
            require_choice("A key of selfgen.columns", role, ("context", "question", "qas"))
        kinds = (self.questions, self.lookups, self.clozes, self.continuations, self.summary, self.repeat)
        require(
            self.keep_questions or any(kinds), "Every kind of QA is turned off. Enable one, such as selfgen.questions."
        )
