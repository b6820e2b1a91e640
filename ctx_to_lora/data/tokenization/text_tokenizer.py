"""Encoding plain text to token ids. Text that matches a control token is encoded as ordinary text.

`tokenizers` is the reference. Large inputs use `fastokens`, as long as spot checks show that the two agree.
"""

import json
import logging
from array import array
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from itertools import pairwise, product
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ctx_to_lora.data.ragged import Ragged, compute_offsets

log = logging.getLogger(__name__)

_BULK_CHARACTERS = 100_000  # smaller inputs do not justify loading a second tokenizer
_CHECKED_TEXTS = 8  # the texts per call that are verified against the reference
_RETRIED_TEXTS = 64
# A tokenizer needs over 100 bytes of memory for each character, so it is given a bounded amount at a time.
_WINDOW_CHARACTERS = 2**15
_OVERLAP_CHARACTERS = 256
_MAX_OVERLAP_CHARACTERS = 2**14
_OVERLAP_MATCHING_TOKENS = 4
_REFERENCE_CALL_CHARACTERS = 2**18
_FAST_CALL_CHARACTERS = 2**20
# Inputs on which tokenizers tend to differ. Every pair of them is checked before first use.
_PROBES = (
    *(" ", "   ", "\n", "\n\n\n", "\t", "\r\n", "\u00a0", "\u3000", "\u2581", "\u200b", "\ufeff"),
    *("the", " Unbelievably", "'s", "'LL", "7", "1234567", "3.14", "\u00bd", "\u0663", "...", "(x_1)", "<0x41>"),
    *("caf\u00e9", "e\u0301", "\u0130", "\ufb01", "\u043c\u0438\u0440", "\u4e2d\u6587\u3002", "\ud55c\uae00"),
    *("\u0645\u0631\u062d\u0628\u0627", "\u0939\u093f\u0928\u094d\u0926\u0940", "\U0001f469\u200d\U0001f467"),
)


class TextTokenizer:
    """Encodes the spans of text between a chat's control tokens."""

    def __init__(self, backend: str, control_ids: Collection[int]) -> None:
        self._backend = backend
        self._control_ids = control_ids

    def __reduce__(self) -> tuple[type, tuple[str, Collection[int]]]:
        return TextTokenizer, (self._backend, self._control_ids)  # for a DataLoader's spawned workers

    @cached_property
    def reference(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._json)
        tokenizer.encode_special_tokens = True
        return tokenizer

    @cached_property
    def fast(self) -> Any:
        """The `fastokens` tokenizer, or None if it cannot be loaded or has disagreed with the reference."""
        import fastokens

        added = [token.content for token in self.reference.get_added_tokens_decoder().values()]
        probes = ["", *map("".join, product(_PROBES, repeat=2)), *(f"a {text} b{text}c" for text in added[:256])]
        try:
            fast = fastokens.Tokenizer.from_json_str(self._json)
        except ValueError as error:
            log.info("Tokenizing with `tokenizers`, which is slower: %s", error)
            return None
        return fast if _check_agreement(self._encode_fast(fast, probes), self.encode_reference(probes)) else None

    def encode(self, texts: Sequence[str]) -> Ragged:
        """The ids of each text. Beyond the result, memory does not grow with the texts' length."""
        if max(map(len, texts), default=0) <= _WINDOW_CHARACTERS:
            return Ragged.stack_rows(list(map(self._encode_batch, _group_texts(texts, _FAST_CALL_CHARACTERS))))
        short_ids = iter(self.encode([text for text in texts if len(text) <= _WINDOW_CHARACTERS]))
        rows = [self._encode_long(text) if len(text) > _WINDOW_CHARACTERS else next(short_ids) for text in texts]
        return Ragged(np.concatenate(rows), compute_offsets([len(row) for row in rows]))

    def _encode_long(self, text: str) -> np.ndarray:
        """Tokenize overlapping windows, and splice each onto the ids before it."""
        ids = array("I")
        starts = range(0, len(text), _WINDOW_CHARACTERS)
        window_count = _FAST_CALL_CHARACTERS // _WINDOW_CHARACTERS
        for first in range(0, len(starts), window_count):
            batch_starts = starts[first : first + window_count]
            windows = [text[max(0, start - _OVERLAP_CHARACTERS) : start + _WINDOW_CHARACTERS] for start in batch_starts]
            for start, window_ids in zip(batch_starts, self._encode_batch(windows), strict=True):
                self._append_window(ids, text, start, window_ids)
        return np.frombuffer(ids, np.uint32)

    def _append_window(self, ids: "array[int]", text: str, start: int, window_ids: np.ndarray) -> None:
        """Extend `ids`, which encode `text[:start]`, with the window that overlaps their end.

        The overlap is doubled until the two align. They may never align inside a span with no word boundary that is
        longer than the largest overlap. The window then starts a new token, and no text is lost.
        """
        overlap = min(start, _OVERLAP_CHARACTERS)
        stop = start + _WINDOW_CHARACTERS
        while overlap <= _MAX_OVERLAP_CHARACTERS:
            (overlap_ids,) = self.encode_reference([text[start - overlap : start]])
            if _splice_ids(ids, overlap_ids, window_ids, is_whole=overlap == start):
                return
            overlap = min(start, 2 * overlap)
            (window_ids,) = self.encode_reference([text[start - overlap : stop]])
        ids.frombytes(self.encode_reference([text[start:stop]]).values.tobytes())

    def _encode_batch(self, texts: Sequence[str]) -> Ragged:
        if sum(map(len, texts)) > _BULK_CHARACTERS and (fast := self.fast):
            ids = self._encode_fast(fast, texts)
            rows = np.unique(np.linspace(0, len(texts) - 1, _CHECKED_TEXTS, dtype=int))
            if _check_agreement(ids.take(rows), self.encode_reference([texts[row] for row in rows])):
                return ids
            self.fast = None
        return self.encode_reference(texts)

    def encode_reference(self, texts: Sequence[str]) -> Ragged:
        encode = partial(self.reference.encode_batch_fast, add_special_tokens=False)
        groups = _group_texts(texts, _REFERENCE_CALL_CHARACTERS)
        return Ragged.stack_rows([Ragged.from_rows([row.ids for row in encode(group)]) for group in groups])

    def _encode_fast(self, fast: Any, texts: Sequence[str]) -> Ragged:
        try:
            ids, offsets = fast.encode_batch_flat(list(texts), split_special_tokens=True)
        except ValueError:  # for example on a byte that has no token, which the reference skips
            if len(texts) <= _RETRIED_TEXTS:
                return self.encode_reference(texts)
            parts = (texts[index : index + _RETRIED_TEXTS] for index in range(0, len(texts), _RETRIED_TEXTS))
            return Ragged.stack_rows([self._encode_fast(fast, part) for part in parts])
        return Ragged(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))

    @cached_property
    def _json(self) -> str:
        spec = json.loads(self._backend)
        for token in spec["added_tokens"]:
            token["special"] = token["id"] in self._control_ids
        _drop_opening_space(spec["pre_tokenizer"] or {})
        return json.dumps(spec)


def _group_texts(texts: Sequence[str], max_characters: int) -> list[Sequence[str]]:
    """At least one group of consecutive texts. Without its last text, a group has under `max_characters`."""
    group_indices = compute_offsets(list(map(len, texts)))[:-1] // max_characters
    bounds = [0, *(np.flatnonzero(np.diff(group_indices)) + 1).tolist(), len(texts)]
    return [texts[start:stop] for start, stop in pairwise(bounds)]


def _splice_ids(ids: "array[int]", overlap_ids: np.ndarray, window_ids: np.ndarray, is_whole: bool) -> bool:
    """Extend `ids`, which end with an overlap, by a window that starts with it. False if they do not line up.

    Tokens at the edge of a window may be wrong. So the splice is where `overlap_ids`, of the overlap alone, stop
    agreeing with the window, and from a few tokens before that they must also be the end of `ids`. `is_whole` says
    that the overlap is all the text so far.
    """
    length = min(len(overlap_ids), len(window_ids))
    shared_count = int(np.argmin(np.append(overlap_ids[:length] == window_ids[:length], False)))
    tail = overlap_ids[max(0, shared_count - _OVERLAP_MATCHING_TOKENS) :].tolist()
    if not is_whole and (shared_count < _OVERLAP_MATCHING_TOKENS or ids[-len(tail) :].tolist() != tail):
        return False
    del ids[len(ids) - len(overlap_ids) + shared_count :]
    ids.frombytes(window_ids[shared_count:].tobytes())
    return True


def _check_agreement(fast: Ragged, reference: Ragged) -> bool:
    same = np.array_equal(fast.offsets, reference.offsets) and np.array_equal(fast.values, reference.values)
    if not same:
        log.warning("`fastokens` and `tokenizers` disagree on this tokenizer. Using the slower `tokenizers`.")
    return same


def _drop_opening_space(pre_tokenizer: dict[str, Any]) -> None:
    """Disable the leading space that Llama-2-style tokenizers add, since these texts follow a control token."""
    if pre_tokenizer.get("prepend_scheme") == "first":
        pre_tokenizer["prepend_scheme"] = "never"
    for step in pre_tokenizer.get("pretokenizers", []):
        _drop_opening_space(step)
