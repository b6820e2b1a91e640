"""Encoding a chat as a prompt within a token limit."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

from ctx_to_lora.data import ChatFormat
from ctx_to_lora.data.tokenization.template import Message
from ctx_to_lora.serve.protocol import ApiError


class Prompt(NamedTuple):
    ids: list[int]
    messages: list[Message]  # the messages that remain after truncation


def fit_prompt(
    chat: ChatFormat,
    messages: Sequence[Message],
    max_tokens: int,
    may_truncate: bool,
    template_variables: Mapping[str, Any],
) -> Prompt:
    """Encode `messages` in at most `max_tokens` tokens, truncating them if `may_truncate` is set.

    Truncation drops the fewest possible of the oldest messages, such that a user message comes first. It keeps the
    leading system messages, and everything from the last user message on.
    """
    head = list(takewhile(lambda message: message["role"] == "system", messages))
    later_turns = [i for i in range(len(head) + 1, len(messages)) if messages[i]["role"] == "user"]

    @cache
    def build_prompt_from(start: int) -> Prompt:
        kept = [*head, *messages[start:]]
        return Prompt(chat.encode_prompts([kept], template_variables)[0], kept)

    prompt = build_prompt_from(len(head))
    if len(prompt.ids) > max_tokens and may_truncate and later_turns:
        first = bisect_left(later_turns[:-1], True, key=lambda start: len(build_prompt_from(start).ids) <= max_tokens)
        prompt = build_prompt_from(later_turns[first])
    if len(prompt.ids) > max_tokens:
        remedy = "even without its older messages" if may_truncate else 'but "truncation": "auto" drops old messages'
        raise ApiError(
            400,
            "context_length_exceeded",
            f"The chat has {len(prompt.ids)} tokens and the limit is {max_tokens}, {remedy}. "
            "Send a long text to /v1/documents instead.",
            "messages",
        )
    return prompt
