"""One model's conversion of text to token ids, shared by training, evaluation and serving."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ctx_to_lora.assets import bundled
from ctx_to_lora.data.config import DataConfig
from ctx_to_lora.data.hashing import hash_json, hash_text
from ctx_to_lora.data.ragged import Ragged, Sequences
from ctx_to_lora.data.records import Message
from ctx_to_lora.data.tokenization.chunks import cut_text
from ctx_to_lora.data.tokenization.template import (
    ANSWER_START,
    THINK_END,
    Piece,
    SingleTurnPattern,
    Template,
    build_messages,
    require_unicode,
)
from ctx_to_lora.data.tokenization.text_tokenizer import TextTokenizer
from ctx_to_lora.data.tokenization.tokenizer_loader import TokenizerLoader
from ctx_to_lora.documents import normalize_text
from ctx_to_lora.errors import CtxToLoraError, require

_CHECKED_QAS = 8  # the QAs per batch that are verified against a full rendering of the template


class ChatFormat:
    """A model's tokenizer and chat template. Create one with `from_pretrained`.

    The ids are those of `apply_chat_template`, with two exceptions: control-token text in a message is encoded as plain
    text, and `answer_space` starts each answer with one space. The last answer of a training sequence follows the
    generation prompt, even if the template renders a complete chat differently. The sequence ends at that answer's
    end-of-turn token, since what follows is never predicted.

    Args:
        loader: The model's tokenizer files.
        template: The Jinja source of the chat template. None uses the model's own.
        answer_space: Whether each answer starts with a space.
    """

    def __init__(self, loader: TokenizerLoader, template: str | None, answer_space: bool) -> None:
        description = loader.description
        self.name = loader.name
        self.answer_space = answer_space
        self.vocab_size: int = description["size"]
        self.vocabulary_fingerprint: str = description["fingerprint"]  # a hash of the token-to-id mapping only
        self.logit_count = loader.logit_count
        self.max_positions = loader.max_positions
        self.template = Template(
            self.name,
            template or description["chat_template"],
            description["special_tokens"],
            description["added_tokens"],
        )
        self.encoder = TextTokenizer(description["backend"], {token["id"] for token in self.template.controls.values()})
        self.loader = loader

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | Path,
        *,
        answer_space: bool = True,
        template: str | Path | None = None,
        tokenizer_kwargs: Mapping[str, Any] | None = None,
    ) -> "ChatFormat":
        """Load a model's chat format. It loads no weights and runs no remote code.

        Args:
            name_or_path: The model's Hub id or directory.
            answer_space: Whether each answer starts with a space.
            template: A Jinja file. None is the template bundled for the model, if any, else the model's own.
            tokenizer_kwargs: Arguments for `AutoTokenizer.from_pretrained`.
        """
        name = str(name_or_path)
        loader = TokenizerLoader.find(name, tokenizer_kwargs or {})
        shipped = bundled("chat_templates") / f"{name}.jinja"
        if template is None and not Path(name).is_dir() and shipped.is_file():
            template = shipped
        try:
            source = Path(template).expanduser().read_text(encoding="utf-8-sig") if template else None
        except (OSError, UnicodeError) as error:
            raise CtxToLoraError(f"Cannot read the chat template {template}: {error}") from error
        return cls(loader, source, answer_space)

    @classmethod
    def from_data_config(cls, name_or_path: str | Path, data: DataConfig) -> "ChatFormat":
        """Call `from_pretrained` with the options in a data config.

        Args:
            name_or_path: The base's Hub id or directory.
            data: Provides `answer_space`, `chat_template` and `tokenizer_kwargs`.
        """
        return cls.from_pretrained(
            name_or_path,
            answer_space=data.answer_space,
            template=data.chat_template,
            tokenizer_kwargs=data.tokenizer_kwargs,
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that a checkpoint stores, so that `from_settings` reproduces its training prompts."""
        options = self.loader.options
        return {"answer_space": self.answer_space, "template": self.template.source, "tokenizer_kwargs": options}

    @classmethod
    def from_settings(cls, name_or_path: str | Path, settings: Mapping[str, Any]) -> "ChatFormat":
        """Recreate a chat format from stored settings.

        Args:
            name_or_path: The model's Hub id or directory.
            settings: The `settings` of the original format.
        """
        loader = TokenizerLoader.find(str(name_or_path), settings["tokenizer_kwargs"])
        return cls(loader, settings["template"], settings["answer_space"])

    @cached_property
    def tokenizer(self) -> Any:
        """The Hugging Face tokenizer, with the template in use."""
        tokenizer = self.loader.tokenizer
        tokenizer.chat_template = self.template.source
        return tokenizer

    @cached_property
    def fingerprint(self) -> str:
        description = self.loader.description
        return hash_json(hash_text(description["backend"]), description["special_tokens"], self.template.source)

    @cached_property
    def stop_ids(self) -> list[int]:
        """The token ids that end generation, with the end-of-turn token first."""
        ids = [self.template.end_of_turn, self.template.eos_id, *self.loader.generation_stop_ids]
        return [token for token in dict.fromkeys(ids) if token is not None]

    @cached_property
    def header_ids(self) -> list[int]:
        """The ids that precede each chunk of a document: BOS and a user-turn header, with no system prompt."""
        return self._encode_pieces(self.template.header)

    @property
    def header_length(self) -> int:
        return len(self.header_ids)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Convert ids to text, without control tokens or surrounding whitespace.

        Args:
            ids: The token ids.
        """
        return self.encoder.reference.decode(np.asarray(ids).tolist(), skip_special_tokens=True).strip()

    def detokenize(self, ids: Sequence[int] | np.ndarray) -> str:
        """Convert ids to text, keeping control tokens and all whitespace.

        Args:
            ids: The token ids.
        """
        return self.encoder.reference.decode(np.asarray(ids).tolist(), skip_special_tokens=False)

    def encode_prompts(
        self, prompts: Sequence[str | Sequence[Message]], template_variables: Mapping[str, Any] | None = None
    ) -> list[list[int]]:
        """Return each prompt's ids, ending with the generation prompt: the ids that precede an answer in training.

        Args:
            prompts: Questions, or lists of chat messages.
            template_variables: Extra variables for the chat template, such as `enable_thinking`.
        """
        chats = [[{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts]
        pieces = [self.template.render_prompt(chat, template_variables) for chat in chats]
        return [row.tolist() for row in self._assemble_sequences(pieces).ids]

    def encode_chats(self, chats: Sequence[Sequence[Message]]) -> Sequences:
        """Encode chats for training, with loss on every assistant turn and its end-of-turn token.

        Args:
            chats: Lists of messages. The last assistant turn of each follows its generation prompt.
        """
        return self._assemble_sequences([self.template.render_training_chat(chat, self.answer_space) for chat in chats])

    def encode_qas(self, questions: Sequence[str], answers: Sequence[str]) -> Sequences:
        """Return what `encode_chats` gives for single-turn chats, without rendering the template for each.

        Args:
            questions: The user's message in each chat.
            answers: The assistant's reply to each question.
        """
        if (
            self._single_turn_pattern is not None
            and len(questions) > _CHECKED_QAS
            and not any(THINK_END in text for text in answers)
        ):
            filled = self._fill_pattern(self._single_turn_pattern, questions, answers)
            indices = np.linspace(0, len(questions) - 1, _CHECKED_QAS, dtype=int)
            rendered = self.encode_chats([build_messages(questions[index], answers[index]) for index in indices])
            if np.array_equal(filled.ids.take(indices).values, rendered.ids.values):
                return filled
        return self.encode_chats(list(map(build_messages, questions, answers)))

    def encode_texts(self, texts: Sequence[str]) -> Sequences:
        """Encode plain texts with no template: a first token to predict from, then the text and EOS, both with loss.

        Args:
            texts: The texts to encode.
        """
        eos = self.template.eos_id
        if eos is None:
            raise CtxToLoraError(f"{self.name} has no token to end a text. Give its tokenizer an eos_token.")
        first = self._encode_pieces(self.template.opening) or [eos]
        columns = [
            Ragged.tile_row(first, len(texts)),
            self.encoder.encode(texts),
            Ragged.tile_row([eos], len(texts)),
        ]
        return Sequences.from_loss_starts(Ragged.join_columns(columns), np.ones(len(texts), np.int64))

    def encode_documents(self, texts: Sequence[str], max_tokens: int | None = None) -> list[list[np.ndarray]]:
        """Return each document's chunks as int64 ids: the header, a space and part of the text.

        Args:
            texts: The documents. They are normalized first, so line endings and outer whitespace do not affect the ids.
            max_tokens: The maximum number of tokens in a chunk, including the header. None gives one chunk per
                document.
        """
        capacity = None if max_tokens is None else max_tokens - self.header_length
        require(
            capacity is None or capacity > 0,
            f"A chunk of {max_tokens} tokens is filled by its header of {self.header_length}. Raise the limit.",
        )
        validate_documents(texts)
        header = np.array(self.header_ids, np.int64)

        def encode_chunks(chunks: Sequence[str]) -> Ragged:
            return self.encoder.encode([f" {chunk.strip()}" for chunk in chunks])

        def split_text(text: str, whole: np.ndarray) -> list[np.ndarray]:
            if capacity is None or len(whole) <= capacity:
                return [whole]
            return list(
                encode_chunks(cut_text(text, capacity, lambda chunk: len(encode_chunks([chunk]).values), len(whole)))
            )

        texts = list(map(normalize_text, texts))
        return [
            [np.concatenate([header, chunk]) for chunk in split_text(text, whole)]
            for text, whole in zip(texts, encode_chunks(texts), strict=True)
        ]

    @cached_property
    def _single_turn_pattern(self) -> SingleTurnPattern | None:
        return self.template.build_single_turn_pattern(self.answer_space)

    def _fill_pattern(self, pattern: SingleTurnPattern, questions: Sequence[str], answers: Sequence[str]) -> Sequences:
        count = len(questions)
        answer = self.encoder.encode(pattern.answer.fill_texts(answers))
        ids = Ragged.join_columns(
            [
                Ragged.tile_row(self._encode_pieces(pattern.opening), count),
                self.encoder.encode(pattern.question.fill_texts(questions)),
                Ragged.tile_row(self._encode_pieces(pattern.middle), count),
                answer,
                Ragged.tile_row([pattern.end_of_turn], count),
            ]
        )
        starts = ids.offsets[1:] - 1 - answer.lengths
        in_prompt = np.ones(count, bool)
        for token in self._encode_pieces([pattern.answer_lead]):
            in_prompt &= ids.values[starts] == token
            starts += in_prompt
        starts -= self._assemble_sequences([pattern.middle]).loss.sum()  # such as Qwen3's empty <think> block
        return Sequences.from_loss_starts(ids, starts - ids.offsets[:-1])

    def _encode_pieces(self, pieces: list[Piece]) -> list[int]:
        return self._assemble_sequences([pieces]).ids.values.tolist()

    def _assemble_sequences(self, chats: Sequence[list[Piece]]) -> Sequences:
        """Encode pieces. The loss mask covers each answer's first token through the next control token.

        A token that merges the prompt's last character with the answer's first counts as part of the answer.
        """
        texts = {piece: piece.partition(ANSWER_START) for chat in chats for piece in chat if isinstance(piece, str)}
        needed = list({text for lead, _, answer in texts.values() for text in (lead, lead + answer)})
        encoded = {text: ids.tolist() for text, ids in zip(needed, self.encoder.encode(needed), strict=True)}
        rows = []
        loss = []
        for chat in chats:
            row: list[int] = []
            answering = ""
            for piece in chat:
                if isinstance(piece, int):
                    ids = [piece]
                    unlabelled = int(not answering)
                    answering = ""
                else:
                    lead, answering, answer = texts[piece]
                    ids = encoded[lead + answer]
                    pairs = zip(ids, encoded[lead], strict=False)
                    unlabelled = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
                row += ids
                loss += [False] * unlabelled + [True] * (len(ids) - unlabelled)
            rows.append(row)
        return Sequences(Ragged.from_rows(rows), np.array(loss, bool))


def validate_documents(texts: Sequence[str]) -> None:
    for document_number, text in enumerate(texts, 1):
        require(text.strip(), f"Document {document_number} of {len(texts)} is empty. Give it some text.")
        require_unicode(text)
