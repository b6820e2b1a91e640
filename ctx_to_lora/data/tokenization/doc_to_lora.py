"""Doc-to-LoRA's tokenization of documents, for the checkpoints that were trained with it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ctx_to_lora.data.hashing import hash_json
from ctx_to_lora.data.tokenization.chat import ChatFormat, validate_documents
from ctx_to_lora.data.tokenization.template import Piece
from ctx_to_lora.errors import CtxToLoraError

# Placeholders for the system message and the document in a rendered chat.
_SYSTEM = "\ue000"
_DOCUMENT = "\ue001"


class DocToLoraFormat(ChatFormat):
    """A document is a full user turn after an empty system message, split into chunks of equal token count."""

    NAME = "doc-to-lora"

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"documents": self.NAME}

    @cached_property
    def fingerprint(self) -> str:
        return hash_json(super().fingerprint, self.NAME + self._trailing_space)

    @cached_property
    def header_ids(self) -> list[int]:
        opening, before, _, _ = self._frame
        return self._encode_pieces([*opening, before])

    def encode_documents(self, texts: Sequence[str], max_tokens: int | None = None) -> list[list[np.ndarray]]:
        """Split each turn into parts of at most `max_tokens`, then add the prefix and suffix that each lacks."""
        validate_documents(texts)
        opening, before, after, closing = self._frame
        first, last, prefix, suffix = (
            np.array(self._encode_pieces(pieces), np.int64)
            for pieces in (opening, closing, [*opening, before], [after, *closing])
        )

        def split_ids(ids: np.ndarray) -> list[np.ndarray]:
            count = -(-len(ids) // (max_tokens or len(ids)))
            size = -(-len(ids) // count)
            return [
                np.concatenate(
                    [prefix] * (start > 0) + [ids[start : start + size]] + [suffix] * (start + size < len(ids))
                )
                for start in range(0, len(ids), size)
            ]

        turns = self.encoder.encode([f"{before}{text.strip()}{after}{self._trailing_space}" for text in texts])
        return [split_ids(np.concatenate([first, ids, last])) for ids in turns]

    @cached_property
    def _trailing_space(self) -> str:
        """Doc-to-LoRA's Mistral template ends with a space, which the suffix that it gives other chunks lacks."""
        _, _, after, closing = self._frame
        return " " if after.endswith("[/INST]") and not closing else ""

    @cached_property
    def _frame(self) -> tuple[list[Piece], str, str, list[Piece]]:
        """The pieces before the document's piece, the text before and after the document in it, and the later pieces.

        The system message is emptied only after rendering, since many templates omit an empty one.
        """
        try:
            chat = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": _DOCUMENT}]
            pieces = self.template.render_prompt(chat)
        except CtxToLoraError:  # Gemma has no system role, so the message opens the user's turn
            pieces = self.template.render_prompt([{"role": "user", "content": f"{_SYSTEM}\n\n{_DOCUMENT}"}])
        pieces = [piece.replace(_SYSTEM, "") if isinstance(piece, str) else piece for piece in pieces]
        index = next(index for index, piece in enumerate(pieces) if _DOCUMENT in str(piece))
        before, after = str(pieces[index]).split(_DOCUMENT)
        return pieces[:index], before, after, pieces[index + 1 :]
