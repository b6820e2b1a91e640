"""The prompts of self-generation."""

import re
from collections.abc import Sequence

from ctx_to_lora.data import prepend_context
from ctx_to_lora.data.tokenization.template import build_messages

SUMMARY = "Summarise the document in two or three sentences."

# Few-shot examples: a small model follows them more reliably than an instruction.
_EXAMPLES = [
    ("The northern railway was finished in 1887, after years of delay.", "When was the northern railway finished?"),
    ("A boy named Anders Holm found the coins under a barn.", "Who found the coins under a barn?"),
    ("Each carriage of the tram seats 48 passengers.", "How many passengers does a carriage of the tram seat?"),
    ("The dye, taken from sea snails, was used to colour royal robes.", "What was the dye taken from?"),
]
_QUESTION = re.compile(r"^.*?[?\uff1f\u061f]", re.MULTILINE)
_LABEL = re.compile(r"^\W*?(?:.*\b(?:question|q)\b[^:]*:|\d+[.)] )?[^\w\u00bf]*", re.IGNORECASE)


def build_lookup_request(passage: str) -> list[dict[str, str]]:
    """Ask for a question about `passage`, without showing the rest of its document."""
    examples = [dict(turn) for text, question in _EXAMPLES for turn in build_messages(f"Text: {text}", question)]
    examples[0]["content"] = f"Write one short question about each text, in its language.\n\n{examples[0]['content']}"
    return [*examples, {"role": "user", "content": f"Text: {passage}"}]


def build_question_request(document: str, earlier: Sequence[str], passage: str) -> list[dict[str, str]]:
    """Each request of a round gets its own `passage`; otherwise all would ask about the most salient fact."""
    earlier_lines = "".join(f"\n- {question}" for question in earlier)
    request = (
        (f"These questions have been asked already:{earlier_lines}\n\n" if earlier_lines else "")
        + f'Look at this part of the text above: "{passage}"\n\n'
        + "Write one new, short question about a fact in that part, in its language. Reply with the question alone."
    )
    return [{"role": "user", "content": prepend_context(document, request)}]


def build_answer_request(document: str, question: str, instruction: str) -> list[dict[str, str]]:
    request = f"{instruction}\nQuestion: {question}" if instruction else question
    return [{"role": "user", "content": prepend_context(document, request)}]


def format_cloze(before: str, after: str) -> str:
    return f"Fill in the blank: {before}____{after}"


def format_continuation(passage: str) -> str:
    return f"Continue this passage: {passage}"


def extract_first_question(reply: str) -> str | None:
    """Return the first question in `reply`, without any leading label, number or emphasis, or None."""
    found = _QUESTION.search(reply)
    return _LABEL.sub("", found[0], count=1) if found else None
