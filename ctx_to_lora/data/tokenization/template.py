"""Rendering a chat into pieces: the template's control tokens as ids, and the text between them.

A tokenizer never merges across a control token, so encoding the pieces one by one gives the ids of the
whole string. Lone surrogates serve as markers in the rendered text, since no valid text contains one.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ctx_to_lora.data.records import Message
from ctx_to_lora.errors import CtxToLoraError, require

Piece = int | str

THINK_START = "<think>"
THINK_END = "</think>"
ANSWER_START = "\ud800"
_LITERAL = "\ud801"  # before control-token text that came from the user
_QUESTION = "\ud802"
_ANSWER = "\ud803"
_NEXT = "\ud804"


def build_messages(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@dataclass(frozen=True)
class TextPattern:
    """A text piece with a placeholder for a question or an answer."""

    before: str
    after: str
    trims_left: bool
    trims_right: bool

    def fill_texts(self, texts: Sequence[str]) -> list[str]:
        if self.trims_left:
            texts = [text.lstrip() for text in texts]
        if self.trims_right:
            texts = [text.rstrip() for text in texts]
        return [f"{self.before}{text}{self.after}" for text in texts]


@dataclass(frozen=True)
class SingleTurnPattern:
    """The pieces common to all single-turn chats, so that the template need not be rendered for each QA."""

    opening: list[Piece]
    question: TextPattern
    middle: list[Piece]
    answer: TextPattern
    answer_lead: str  # the part of `answer.before` that belongs to the prompt
    end_of_turn: int


# The arguments of transformers' renderer, and the names that it gives to the template itself.
_RESERVED_VARIABLES = (
    "add_generation_prompt chat_template continue_final_message conversations documents messages "
    "raise_exception return_assistant_tokens_mask self strftime_now tools"
).split()


class Template:
    def __init__(
        self, model: str, source: str | None, special_tokens: Mapping[str, str], added_tokens: list[dict]
    ) -> None:
        self.model = model
        self.source = source
        self._variables = special_tokens
        self._added_tokens = added_tokens
        ids = {token["content"]: token["id"] for token in added_tokens}
        self.bos_id: int | None = ids.get(special_tokens.get("bos_token"))
        self.eos_id: int | None = ids.get(special_tokens.get("eos_token"))

    @cached_property
    def controls(self) -> dict[str, dict]:
        """The special tokens, and any other added token with which the template marks a turn."""
        rendered = self._render(build_messages(_QUESTION, _ANSWER)) if self.source else ""
        return {
            token["content"]: token
            for token in self._added_tokens
            if token["special"] or (token["content"].strip() and token["content"] in rendered)
        }

    def render_prompt(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> list[Piece]:
        """Render a chat with the generation prompt. `variables` are extra template variables, like enable_thinking."""
        reserved = sorted((variables or {}).keys() & {*_RESERVED_VARIABLES, *self._variables})
        require(not reserved, f"The chat template variables {reserved} are reserved, and cannot be set.")
        return self.split(self._render([self._escape_control_tokens(message) for message in messages], True, variables))

    def render_training_chat(self, messages: Sequence[Message], answer_space: bool) -> list[Piece]:
        """A chat up to its last answer's end-of-turn token, with `ANSWER_START` before each answer."""
        return self._render_marked([self._escape_control_tokens(message) for message in messages], answer_space)

    def find_render_error(self, messages: Sequence[Message]) -> str | None:
        """Return why the template cannot render this chat, such as roles that do not alternate, or None if it can."""
        try:
            rendered = self._render(self._mark_answers(messages, answer_space=False))
        except CtxToLoraError as error:
            if error.__cause__ is None:
                raise
            return str(error.__cause__)
        is_complete = rendered.count(ANSWER_START) == len(_list_answer_indices(messages))
        return None if is_complete else "it does not render each answer once"

    def split_chat(self, messages: Sequence[Message]) -> Iterator[tuple[Message, ...]]:
        """The chats to train on, so that each answer follows its own generation prompt and keeps its reasoning.

        That is the chat itself, unless the template renders a turn differently once others follow it. Then it is
        one chat for each answer, with loss on that answer alone.
        """
        first_question = [turn["role"] for turn in messages].index("user")  # a greeting before it has no prompt
        indices = [index for index in _list_answer_indices(messages) if index > first_question]
        if len(indices) < 2 or self._keeps_history(messages, indices):
            yield tuple(messages)
            return
        without_loss = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in messages]
        for index in indices:
            yield (*without_loss[:index], messages[index])

    def _keeps_history(self, messages: Sequence[Message], answer_indices: list[int]) -> bool:
        if self.strips_reasoning and any(self._split_reasoning(messages[index])[0] for index in answer_indices[:-1]):
            return False
        first_prompt = self._render(messages[: answer_indices[0]], prompt=True)
        return self._render(messages[: answer_indices[-1]], prompt=True).startswith(first_prompt)

    def build_single_turn_pattern(self, answer_space: bool) -> SingleTurnPattern | None:
        """Return the pieces of any single-turn chat, or None if its question and answer share a piece."""
        unpadded = self._render_marked(build_messages(_QUESTION, _ANSWER), answer_space)
        padded = self._render_marked(build_messages(f"\t{_QUESTION}\t", f"\t{_ANSWER}\t"), answer_space)
        text, padded_text = ("".join(map(str, pieces)) for pieces in (unpadded, padded))
        if text.count(_QUESTION) != 1 or _QUESTION in str(unpadded[-2]):
            return None

        def build_text_pattern(piece: Piece, placeholder: str) -> TextPattern:
            before, after = str(piece).replace(ANSWER_START, "").split(placeholder)
            return TextPattern(
                before, after, f"\t{placeholder}" not in padded_text, f"{placeholder}\t" not in padded_text
            )

        index = next(index for index, piece in enumerate(unpadded) if _QUESTION in str(piece))
        return SingleTurnPattern(
            opening=unpadded[:index],
            question=build_text_pattern(unpadded[index], _QUESTION),
            middle=unpadded[index + 1 : -2],
            answer=build_text_pattern(unpadded[-2], _ANSWER),
            answer_lead=str(unpadded[-2]).partition(ANSWER_START)[0],
            end_of_turn=int(unpadded[-1]),
        )

    @cached_property
    def end_of_turn(self) -> int | None:
        return int(self._render_marked(build_messages(_QUESTION, _ANSWER), False)[-1]) if self.source else self.eos_id

    @cached_property
    def user_turn(self) -> tuple[str, str]:
        """The template text before a user message, and between it and the reply, with no system prompt in either.

        Both are extracted from a chat's second user turn.
        """
        first = build_messages(_QUESTION, _ANSWER)
        closing = self._render(first).partition(_ANSWER)[2]
        longer = self._render([*first, {"role": "user", "content": _NEXT}], prompt=True)
        between, _, after = longer.partition(_ANSWER)[2].partition(_NEXT)
        return between.removeprefix(os.path.commonprefix([closing, between])), after  # noqa: RUF071 (not paths)

    @cached_property
    def opening(self) -> list[Piece]:
        """The BOS token if the model's sequences start with one, else nothing."""
        first = self.split(self._render(build_messages(_QUESTION, _ANSWER)))[0] if self.source else self.bos_id
        return [first] if first is not None and first == self.bos_id else []

    @cached_property
    def header(self) -> list[Piece]:
        """The pieces that precede a document. They have no trailing space, since the document is prefixed with one."""
        turn = self.split(self.user_turn[0].rstrip(" ")) if self.source else []
        return turn if turn[:1] == self.opening else self.opening + turn

    def split(self, rendered: str) -> list[Piece]:
        parts = self._control_pattern.split(rendered)
        pieces: list[Piece] = list(parts)
        for index in range(1, len(parts), 2):
            token = self.controls[parts[index]]
            pieces[index] = token["id"]
            if token["lstrip"]:
                pieces[index - 1] = str(pieces[index - 1]).rstrip()
            if token["rstrip"]:
                pieces[index + 1] = parts[index + 1].lstrip()
        return [p.replace(_LITERAL, "") if isinstance(p, str) else p for p in pieces if p != ""]

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        choices = "|".join(map(re.escape, sorted(self.controls, key=len, reverse=True))) or "(?!)"
        return re.compile(f"(?<!{_LITERAL})({choices})")

    @cached_property
    def _trims_answers(self) -> bool:
        return f"\t{_ANSWER}" not in "".join(map(str, self.split(self._render(build_messages("?", f"\t{_ANSWER}")))))

    @cached_property
    def strips_reasoning(self) -> bool:
        """Whether the template drops the <think> block of earlier answers, as those of Qwen3 and DeepSeek-R1 do."""
        history = build_messages(_QUESTION, f"{THINK_START}\n{_NEXT}\n{THINK_END}\n\n{_ANSWER}")
        return _NEXT not in self._render([*history, {"role": "user", "content": _QUESTION}], prompt=True)

    def _render_marked(self, messages: Sequence[Message], answer_space: bool) -> list[Piece]:
        """The generation prompt of the last answer, and then that answer as the template renders it."""
        *history, answer = self._mark_answers(messages, answer_space)
        before, found, after = self._render([*history, answer]).rpartition(ANSWER_START)
        require(found, f"The chat template of {self.model} renders no assistant turn of this chat.")
        prompt = self._render(history, prompt=True)
        lead = self._find_answer_lead(prompt, before, answer.get("reasoning_content", ""))
        if answer_space:
            prompt = re.sub(f"(?<! ){ANSWER_START}", f"{ANSWER_START} ", prompt)
            after = after if (prompt + lead).endswith(" ") else f" {after}"
        if lead.strip():  # the model has to generate it, so loss continues past each control token in it
            lead = ANSWER_START + self._control_pattern.sub(rf"\1{ANSWER_START}", lead)
        else:
            lead += ANSWER_START
        pieces = self.split(prompt + lead + after)
        last = max(index for index, piece in enumerate(pieces) if ANSWER_START in str(piece))
        end = pieces[last + 1] if last + 1 < len(pieces) else self.eos_id
        if end is None:
            raise CtxToLoraError(f"{self.model} has no token to end an answer. Give its tokenizer an eos_token.")
        return [*pieces[: last + 1], end]

    def _mark_answers(self, messages: Sequence[Message], answer_space: bool) -> list[Message]:
        """The chat up to its last answer with loss, with `ANSWER_START` before the text of each such answer."""
        indices = _list_answer_indices(messages)
        require(indices, "This chat has no assistant turn with loss: there is nothing to learn.")
        marked = list(messages[: indices[-1] + 1])
        for index in indices:
            reasoning, text = self._split_reasoning(marked[index])
            text = text.lstrip() if answer_space or self._trims_answers else text
            marked[index] = {**marked[index], "content": ANSWER_START + text}
            if reasoning:
                marked[index] = {**marked[index], "reasoning_content": reasoning}
        return marked

    def _split_reasoning(self, answer: Message) -> tuple[str, str]:
        """Return an answer's reasoning and text. If the template ignores <think> blocks, they stay in the text."""
        reasoning = answer.get("reasoning_content") or ""
        if THINK_END not in answer["content"] or not self.strips_reasoning:
            return reasoning, answer["content"]
        inline, _, text = answer["content"].rpartition(THINK_END)
        return reasoning or inline.rpartition(THINK_START)[2].removesuffix(_LITERAL).strip("\n"), text.lstrip("\n")

    def _find_answer_lead(self, prompt: str, before_answer: str, reasoning: str) -> str:
        """The text between the generation prompt and the answer: nothing, a space, or a <think> block.

        `before_answer` is the complete chat's text up to the answer. It need not start with `prompt`: Mistral's
        template renders the system prompt only while the last message is the user's.
        """
        if before_answer.startswith(prompt):
            lead = before_answer.removeprefix(prompt)
        else:
            lead = " " if before_answer.endswith(" ") and not prompt[-1:].isspace() else ""
        opens_reasoning = prompt.rstrip().endswith(THINK_START)
        if (opens_reasoning or reasoning) and THINK_END not in lead and self.strips_reasoning:
            return ("" if opens_reasoning else f"{THINK_START}\n") + f"{reasoning}\n{THINK_END}\n\n"
        return lead

    def _escape_control_tokens(self, message: Message) -> Message:
        require(
            isinstance(message, Mapping) and all(isinstance(message.get(k), str) for k in ("role", "content")),
            'Each message of a chat needs a "role" and a "content", both text.',
        )
        texts = {key: message[key] for key in ("content", "reasoning_content") if isinstance(message.get(key), str)}
        for text in texts.values():
            require_unicode(text)
        return {**message, **{key: self._control_pattern.sub(rf"{_LITERAL}\1", text) for key, text in texts.items()}}

    def _render(
        self, messages: Sequence[Message], prompt: bool = False, variables: Mapping[str, Any] | None = None
    ) -> str:
        from jinja2 import TemplateError
        from transformers.utils.chat_template_utils import render_jinja_template

        require(self.source, f"{self.model} has no chat template. Name a Jinja file with data.chat_template.")
        try:
            rendered, _ = render_jinja_template(
                [list(messages)],
                chat_template=self.source,
                add_generation_prompt=prompt,
                **self._variables,
                **(variables or {}),
            )
        except TemplateError as error:
            raise CtxToLoraError(f"The chat template of {self.model} refuses this chat: {error}") from error
        return rendered[0]


def _list_answer_indices(messages: Sequence[Message]) -> list[int]:
    """Return the indices of the assistant turns with loss. As in OpenAI's layout, a weight of zero excludes a turn."""
    return [index for index, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight") != 0]


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise CtxToLoraError(
            f"The text holds half of a surrogate pair ({text[error.start]!a}) at character {error.start}. "
            "Remove it, or decode the text properly."
        ) from error
