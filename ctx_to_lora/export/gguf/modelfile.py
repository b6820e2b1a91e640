"""Ollama's Modelfile for a GGUF model, with the chat template in Go's syntax.

Without one, Ollama picks a similar template from its own list, which can lack the default system prompt that
the adapter was trained under.
"""

import json
import re
from collections.abc import Sequence

from jinja2 import TemplateError

from ctx_to_lora.data import ChatFormat
from ctx_to_lora.export.gguf.vocabulary import adds_bos

_PLACEHOLDER = "\ue000"  # a private-use character, which no template contains
_GENERATED = re.compile(
    rb'FROM .*\n(TEMPLATE """.*"""\n)?(PARAMETER stop .*\n)*PARAMETER temperature 0\nPARAMETER repeat_penalty 1\n'
)


def render_modelfile(chat: ChatFormat, gguf_name: str) -> str:
    lines = [f'FROM "./{gguf_name}"']
    if chat.template.source:
        lines.append(f'TEMPLATE """{_build_go_template(chat)}"""')
    lines += [f'PARAMETER stop "{token}"' for token in chat.tokenizer.convert_ids_to_tokens(chat.stop_ids)]
    # Decode greedily. Ollama's defaults sample, and penalize repeated tokens in a recalled name or number.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    return "\n".join(lines) + "\n"


def is_generated(content: bytes) -> bool:
    """Whether `content` has only the kinds of lines that `render_modelfile` writes, and so no user additions."""
    return bool(_GENERATED.fullmatch(content))


def _build_go_template(chat: ChatFormat) -> str:
    """Build the Go template from the text around each message in sample chats that the Jinja template renders."""
    opening, before_answer, after_answer, after_question = _extract_delimiters(chat, ["user", "assistant", "user"])
    try:
        before_system, after_system, _ = _extract_delimiters(chat, ["system", "user"])
    except (TemplateError, ValueError):  # no system role: its text opens the first user turn
        before_system = opening
        after_system = "\n\n"
    template = (
        "{{ if .System }}<before_system>{{ .System }}<after_system>{{ else }}<opening>{{ end }}{{ range .Messages }}"
        '{{ if eq .Role "user" }}{{ .Content }}<after_question>'
        '{{ else if eq .Role "assistant" }}<before_answer>{{ .Content }}<after_answer>{{ end }}{{ end }}'
    )
    texts = {
        "before_system": before_system,
        "after_system": after_system,
        "opening": opening,
        "after_question": after_question,
        "before_answer": before_answer[len(after_question) :],
        "after_answer": after_answer,
    }
    return re.sub(r"<(\w+)>", lambda name: _quote_go_string(texts[name[1]]), template)


def _extract_delimiters(chat: ChatFormat, roles: Sequence[str]) -> list[str]:
    messages = [{"role": role, "content": _PLACEHOLDER} for role in roles]
    text = chat.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return text.removeprefix(chat.tokenizer.bos_token if adds_bos(chat) else "").split(_PLACEHOLDER)


def _quote_go_string(text: str) -> str:
    """Quote `text` as a Go string, so that no brace or quote in it can end the template."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""
