"""Incremental detokenization of a streamed answer."""

from collections.abc import Sequence

from ctx_to_lora.data import ChatFormat


class Detokenizer:
    """The returned pieces concatenate to `chat.decode` of the answer, truncated before the first stop string.

    Text that may still change is buffered: a partial character, a prefix of a stop string, or trailing whitespace.
    `tokenizers.DecodeStream` cannot handle the first: it has no flush, and raises on invalid fallback bytes.
    """

    def __init__(self, chat: ChatFormat, stop_words: Sequence[str]) -> None:
        self.stopped = False
        self._chat = chat
        self._stop_words = stop_words
        self._skipped_ids = {token["id"] for token in chat.template.controls.values()} | set(chat.stop_ids)
        self._context: list[int] = []  # a token's text can depend on the preceding token
        self._pending_ids: list[int] = []
        self._buffered_text = ""
        self._has_output = False

    def add(self, token: int, last: bool) -> str:
        """Append `token`, and return the text that can no longer change. `last` flushes the buffer."""
        if token not in self._skipped_ids:
            self._pending_ids.append(token)
        new_text = self._chat.detokenize(self._context + self._pending_ids)[len(self._chat.detokenize(self._context)) :]
        if new_text and (last or not new_text.endswith("\ufffd")):
            self._context = self._pending_ids
            self._pending_ids = []
            self._buffered_text += new_text

        buffer = self._buffered_text
        stop_offsets = [buffer.index(word) for word in self._stop_words if word in buffer]
        self.stopped = bool(stop_offsets)
        end = min(stop_offsets, default=len(buffer))
        if not (stop_offsets or last):
            starts = range(max(0, end - max(map(len, self._stop_words), default=0)), end)
            end = next((i for i in starts if any(word.startswith(buffer[i:]) for word in self._stop_words)), end)
        piece = buffer[:end].rstrip()
        self._buffered_text = buffer[len(piece) :]
        if not self._has_output:
            self._has_output = bool(piece)
            piece = piece.lstrip()
        return piece
