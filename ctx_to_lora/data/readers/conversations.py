"""Chats in the OpenAI, ShareGPT, Alpaca, TRL and CoQA layouts."""

from collections.abc import Sequence
from typing import Any

from ctx_to_lora.data.readers.columns import is_blank, normalize_name, to_fields, to_list, to_text
from ctx_to_lora.data.readers.row_flags import find_rejection
from ctx_to_lora.data.records import QA, Message
from ctx_to_lora.data.tokenization.template import build_messages
from ctx_to_lora.errors import CtxToLoraError, require

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"), "assistant"),
}
_TOOL_ROLES = ("tool", "function", "function_call", "function_response", "observation")
_CONTENT_FIELDS = ("content", "value", "text", "parts")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_LOSS_FLAGS = ("train", "training", "loss")


class UnusableChatError(Exception):
    """A well-formed chat that cannot be trained on. It is skipped, and the message is the reason."""


def is_alpaca(row: dict[str, Any]) -> bool:
    return row.get("instruction") is not None and ("output" in row or "response" in row)


def is_message_list(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and ("role" in value[0] or "from" in value[0])
    )


def join_completion(prompt: Any, completion: Any) -> list[Message]:
    """TRL's layout: each of the two is a text or a list of messages, and only the completion carries loss."""
    if not is_message_list(prompt):
        prompt = [{"role": "user", "content": prompt}]
    if not is_message_list(completion):
        completion = [{"role": "assistant", "content": completion}]
    if _parse_role(completion[0]) in ("system", "user"):
        return completion  # it repeats the prompt, as in UltraFeedback
    return [
        to_fields(turn) | {"weight": 0} if _parse_role(turn) == "assistant" else turn for turn in prompt
    ] + completion


def convert_row(row: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a CoQA story as a chat about its context, and a preference pair as its chosen completion."""
    if "story" in row and "questions" in row and "context" not in row:
        questions, answers = (_list_coqa_turns(row.get(name)) for name in ("questions", "answers"))
        require(
            len(questions) == len(answers),
            f"There are {len(questions)} questions and {len(answers)} answers. Make the lists equal in length.",
        )
        turns = [message for pair in zip(questions, answers, strict=True) for message in build_messages(*pair)]
        other_columns = {name: value for name, value in row.items() if name not in ("story", "questions", "answers")}
        return other_columns | {"context": row["story"], "messages": turns}
    if "rejected" in row and isinstance(row.get("chosen"), str | list) and not row.get("messages"):
        has_prompt = not all(is_blank(row.get(name)) for name in ("prompt", "question"))
        return {"completion" if has_prompt else "messages": row["chosen"]} | row
    return row


def _list_coqa_turns(column: Any) -> list[Any]:
    """CoQA's own files have a list of objects, and the Hub has an object of lists."""
    turns = to_list(column.get("input_text") if isinstance(column, dict) else column)
    return [turn.get("input_text") if isinstance(turn, dict) else turn for turn in turns]


def _parse_role(turn: Any) -> str | None:
    fields = to_fields(turn)
    return _ROLES.get(normalize_name(to_text(fields.get("role") or fields.get("from"), "role")))


def build_alpaca_turns(row: dict[str, Any]) -> list[Message]:
    """The user's turn is the instruction, a blank line, and the input if there is one. Dolly's names also work."""
    parts = [to_text(row.get(name), name) for name in ("instruction", "input", "context")]
    history = [to_list(pair) for pair in to_list(row.get("history"))]
    require(all(len(pair) == 2 for pair in history), "Each entry of history must be a [question, answer] pair.")
    last = ["\n\n".join(part for part in parts if part.strip()), _get_first_value(row, ("output", "response"))]
    return [message for pair in [*history, last] for message in build_messages(*pair)]


def parse_chat(turns: Any, system: Any = None) -> QA:
    """Parse `turns` (role and content, or ShareGPT's from and value). `system` is the row's system prompt column."""
    messages = [_parse_message(to_fields(turn)) for turn in to_list(turns)]
    if (prompt := to_text(system, "system prompt")).strip() and not get_system_prompt(messages):
        messages.insert(0, {"role": "system", "content": prompt})
    messages = [message for message in messages if message["role"] != "system" or message["content"].strip()]
    while messages and (messages[-1]["role"] != "assistant" or "weight" in messages[-1]):
        messages.pop()  # messages after the last answer with loss do not affect training
    questions = [message["content"] for message in messages if message["role"] == "user"]
    if not messages or any(m["role"] == "assistant" and not m["content"].strip() for m in messages):
        raise UnusableChatError("no answer")
    if not questions or not all(question.strip() for question in questions):
        raise UnusableChatError("empty question")
    return summarize_chat(messages)


def summarize_chat(messages: Sequence[Message]) -> QA:
    """The chat as a QA, whose question and answer are its last exchange."""
    question = next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")
    return QA(question, (messages[-1]["content"],), messages=tuple(messages))


def get_system_prompt(messages: Any) -> str:
    return messages[0]["content"] if messages and messages[0]["role"] == "system" else ""


def _parse_message(turn: dict[str, Any]) -> Message:
    role = normalize_name(to_text(turn.get("role") or turn.get("from"), "role"))
    if role in _TOOL_ROLES or turn.get("tool_calls") or turn.get("function_call"):
        raise UnusableChatError("chat with tool calls")
    require(role in _ROLES, f'A message has the role {role!r}. Give it a "role" of system, user or assistant.')
    if turn.keys().isdisjoint(_CONTENT_FIELDS):
        raise CtxToLoraError(f'A message has only {", ".join(turn)}. Give it a "content".')
    text, reasoning = _parse_content(_get_first_value(turn, _CONTENT_FIELDS))
    reasoning = reasoning or to_text(_get_first_value(turn, _REASONING_FIELDS), "reasoning")
    message: dict[str, Any] = {"role": _ROLES[role], "content": text}
    if message["role"] == "assistant" and reasoning.strip():
        message["reasoning_content"] = reasoning
    if find_rejection(turn) or any(turn.get(name) is False for name in _LOSS_FLAGS):
        message["weight"] = 0
    return message


def _parse_content(content: Any) -> tuple[str, str]:
    """The text and the reasoning in a message's content, which is a text or a list of typed parts."""
    texts = []
    reasonings = []
    for part in to_list(content):
        fields = to_fields(part) if isinstance(part, dict) else {"text": part}
        kind = fields.get("type") or "text"
        if kind in _REASONING_FIELDS:
            reasonings.append(to_text(_get_first_value(fields, _REASONING_FIELDS + _CONTENT_FIELDS), "reasoning"))
        elif kind in _TEXT_PART_TYPES and not fields.keys().isdisjoint(_CONTENT_FIELDS):
            texts.append(to_text(_get_first_value(fields, _CONTENT_FIELDS), "message"))
        else:
            raise UnusableChatError("chat with tool calls" if "tool" in str(kind) else "chat with more than text")
    return "".join(texts), "".join(reasonings)


def _get_first_value(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Return the first non-empty field among `names`. Parquet fills the fields that a record lacks with nulls."""
    return next((fields[name] for name in names if fields.get(name) not in (None, "")), None)
