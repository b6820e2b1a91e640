"""Converting the library's tokenizer to a llama.cpp vocabulary."""

import json
import re
from typing import Any

import gguf
from gguf import TokenType

from ctx_to_lora.data import ChatFormat
from ctx_to_lora.errors import require

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's space marker
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each byte-level pre-tokenizer.
SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("NUMBER", r"\p{N}{1,3}"),): "llama-bpe",
    (_WORDS.replace("NUMBER", r"\p{N}"),): "qwen2",
}


def describe_vocabulary(writer: gguf.GGUFWriter, chat: ChatFormat, size: int) -> None:
    """`size` is the number of embeddings, which may be more than there are tokens."""
    tokenizer = chat.tokenizer
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    model = spec["model"]
    steps = _list_steps(spec["normalizer"]) + _list_steps(spec["pre_tokenizer"])
    splitter = SPLITTERS.get(tuple(filter(None, map(_classify_step, steps))))
    require(
        model["type"] == "BPE" and (model["byte_fallback"] or splitter),
        f"The tokenizer of {chat.name} is of a kind that export cannot write as GGUF. Export it as merged instead.",
    )
    tokens_by_id = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    tokens = [tokens_by_id.get(token_id, f"[PAD{token_id}]") for token_id in range(size)]
    added = {token["content"] for token in spec["added_tokens"]}

    def get_token_type(token_id: int, token: str) -> TokenType:
        if token_id not in tokens_by_id:
            return TokenType.UNUSED
        if token in chat.template.controls:
            return TokenType.CONTROL
        if model["byte_fallback"] and _BYTE.fullmatch(token):
            return TokenType.BYTE
        # Gemma lists runs of spaces as added tokens, but they are produced by BPE merges.
        return TokenType.USER_DEFINED if token in added and token.strip(SPACE) else TokenType.NORMAL

    writer.add_token_list(tokens)
    writer.add_token_types([int(get_token_type(token_id, token)) for token_id, token in enumerate(tokens)])
    if model["byte_fallback"]:
        # SentencePiece joins the pair that makes the best-scoring token, so an earlier merge is a higher score.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
        writer.add_add_space_prefix(any(s["type"] == "Prepend" or s.get("prepend_scheme") == "always" for s in steps))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(str(splitter))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    _describe_roles(writer, chat)


def adds_bos(chat: ChatFormat) -> bool:
    """Whether llama.cpp should prepend BOS. It then drops the template's own BOS, so there is exactly one."""
    return bool(chat.template.opening) and chat.tokenizer("a")["input_ids"][:1] == chat.template.opening


def _describe_roles(writer: gguf.GGUFWriter, chat: ChatFormat) -> None:
    tokenizer = chat.tokenizer
    other_stops = [token_id for token_id in chat.stop_ids if token_id != tokenizer.eos_token_id]
    roles = [
        (writer.add_bos_token_id, tokenizer.bos_token_id),
        (writer.add_eos_token_id, tokenizer.eos_token_id),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
        *zip([writer.add_eot_token_id, writer.add_eom_token_id], other_stops, strict=False),
    ]
    for add, token_id in roles:
        if token_id is not None:
            add(token_id)
    writer.add_add_bos_token(adds_bos(chat))
    writer.add_add_eos_token(False)
    if chat.template.source:
        writer.add_chat_template(chat.template.source)


def _list_steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for part in stage.get("normalizers") or stage.get("pretokenizers", []) for step in _list_steps(part)]


def _classify_step(step: dict[str, Any]) -> str | None:
    """Return a name for a normalizer or pre-tokenizer step, or None if it does not affect llama.cpp's settings."""
    if step.get("add_prefix_space") or step.get("individual_digits") is False:
        return "unknown"
    if step["type"] == "NFC" or step.get("use_regex") is False:
        return None
    return step["pattern"].get("Regex", "unknown") if step["type"] == "Split" else step["type"]
