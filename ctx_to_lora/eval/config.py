"""The settings of evaluation."""

from dataclasses import dataclass, field
from typing import Any

from ctx_to_lora.errors import require, require_choice, require_positive

CONDITIONS = {
    "adapter": "Own adapter",
    "other_adapter": "Another document's",
    "retrieved_adapter": "Adapter of retrieved passages",
    "other_retrieved_adapter": "Another document's passages",
    "no_adapter": "No document",
    "in_context": "Document in the prompt",
    "retrieval": "BM25 chunks in the prompt",
    "truncated": "Truncated document in the prompt",
    "distillation": "Context distillation",
    "ridge": "Training-free ridge solve",
}
CONTROLLED = ["adapter", "other_adapter", "no_adapter"]
WITHOUT_GRADIENTS = ["adapter", "other_adapter", "retrieved_adapter", "no_adapter", "in_context", "retrieval"]
# The controls that use another document, each with the condition whose work it reuses.
OTHER_DOCUMENT_CONTROLS = {"other_adapter": "adapter", "other_retrieved_adapter": "retrieved_adapter"}
QUESTION_PLACEHOLDER = "{question}"
WHOLE_ARTICLE = "all"


@dataclass
class EvalConfig:
    """The settings of `evaluate`. docs/evaluation.md gives details.

    Args:
        conditions: The conditions to run. None selects `adapter` and its two controls; for the `eval` command, also
            `retrieved_adapter`, `in_context` and `retrieval`.
        documents: The number of documents to sample. None uses all.
        questions: The number of questions to sample per document. None uses all.
        max_new_tokens: The token limit of each answer.
        held_out: The maximum number of validation documents. At most a tenth of the training data is held out.
        examples: The number of questions to print with their answers.
        reader: An adapter to attach whenever document text is in the prompt, such as one from `sft`.
        closed_book: An adapter to attach under `no_adapter`, fine-tuned on questions without documents.
        retrieved_chunks: The number of BM25 chunks in the prompt under `retrieval`.
        retrieved_chunk_tokens: The token limit of each such chunk.
        distillation_steps: The number of optimizer steps per document under `distillation`.
        distillation_lr: The learning rate under `distillation`.
        ridge_penalty: The penalty under `ridge`, relative to the mean squared norm of a token's input to `down_proj`.
        paragraphs: The document sizes to evaluate: numbers of paragraphs, or "all" for whole articles.
        articles: The number of articles to draw the sample from. None uses all.
        group_by: The data columns to group the scores by.
        loss: Whether to compute the answer loss, which costs another forward pass over each prompt.
        peak_memory: Whether the `eval` command measures peak memory, on one more document.
        question_template: The text of each prompt, in which `{question}` is replaced by the question.
        truncation: The part removed from a document that exceeds the prompt's limit: "end" or "middle".
        situation_in_document: Whether to move a ROPES situation from the question to the document.
        drop_metrics: Whether to also report DROP's official exact match and F1.
    """

    conditions: list[str] | None = None
    documents: int | None = None
    questions: int | None = None
    max_new_tokens: int = 32
    held_out: int = 100
    examples: int = 6
    reader: str | None = None
    closed_book: str | None = None
    retrieved_chunks: int = 3
    retrieved_chunk_tokens: int = 128
    distillation_steps: int = 20
    distillation_lr: float = 4e-3
    ridge_penalty: float = 0.1
    paragraphs: list[Any] = field(default_factory=list)
    articles: int | None = None
    group_by: list[str] = field(default_factory=list)
    loss: bool = True
    peak_memory: bool = True
    question_template: str = QUESTION_PLACEHOLDER
    truncation: str = "end"
    situation_in_document: bool = False
    drop_metrics: bool = False

    def __post_init__(self) -> None:
        sizes = ("documents", "questions", "articles", "max_new_tokens", "retrieved_chunks", "retrieved_chunk_tokens")
        require_positive("eval", self, *sizes, "distillation_steps", "distillation_lr", "ridge_penalty")
        require(min(self.held_out, self.examples) >= 0, "eval.held_out and eval.examples must be zero or more.")
        for condition in self.conditions or ():
            require_choice("An entry of eval.conditions", condition, CONDITIONS)
        for size in self.paragraphs:
            require(
                size == WHOLE_ARTICLE or (type(size) is int and size > 0),
                f"eval.paragraphs holds {size!r}; each entry must be a positive integer or {WHOLE_ARTICLE}.",
            )
        require_choice("eval.truncation", self.truncation, ("end", "middle"))
        require(
            QUESTION_PLACEHOLDER in self.question_template,
            f"eval.question_template is {self.question_template!r}; it must contain {QUESTION_PLACEHOLDER}.",
        )
