"""Parsing rows in any supported layout into documents."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ctx_to_lora.data.readers import token_rows
from ctx_to_lora.data.readers.batches import RowBatch
from ctx_to_lora.data.readers.columns import (
    is_blank,
    resolve_column_names,
    to_answers,
    to_context,
    to_fields,
    to_list,
    to_text,
)
from ctx_to_lora.data.readers.conversations import (
    UnusableChatError,
    build_alpaca_turns,
    convert_row,
    is_alpaca,
    is_message_list,
    join_completion,
    parse_chat,
)
from ctx_to_lora.data.readers.file_formats import is_self_generated
from ctx_to_lora.data.readers.metadata import attach_metadata
from ctx_to_lora.data.readers.row_flags import find_rejection, is_unanswerable
from ctx_to_lora.data.records import QA, Document
from ctx_to_lora.data.tokenization.chat import ChatFormat
from ctx_to_lora.data.tokenization.template import build_messages
from ctx_to_lora.errors import CtxToLoraError, require

Row = dict[str, Any]


class RowReader:
    """Parses rows, and counts the QAs that it skips in `skipped`, by reason.

    `chat` decodes rows of token ids, and its template determines which chats are accepted.
    """

    def __init__(
        self,
        columns: Mapping[str, str],
        chat: ChatFormat | None = None,
        *,
        needs_qas: bool = True,
        needs_answers: bool = True,
        needs_context: bool = True,
        needs_variation: bool = False,
        needs_teacher: bool = False,
        needs_metadata: bool = False,
        unanswerable_response: str | None = None,
    ) -> None:
        self.skipped: Counter[str] = Counter()
        self._columns = columns
        self._names = resolve_column_names(columns)
        self._chat = chat
        self._needs_qas = needs_qas
        self._needs_answers = needs_answers
        self._needs_context = needs_context
        self._needs_variation = needs_variation
        self._needs_teacher = needs_teacher
        self._needs_metadata = needs_metadata
        self._unanswerable_response = unanswerable_response

    def parse_documents(self, batch: RowBatch) -> list[Document]:
        if self._needs_teacher:
            with _add_error_location(batch.file):
                token_rows.require_same_tokenizer(batch.provenance, self._tokenizer)
        documents: list[Document] = []
        unchecked = self._needs_teacher
        skips_unpaired = is_self_generated(batch.file)
        for row_number, raw in batch:
            with _add_error_location(f"{batch.file}, {batch.unit} {row_number}"):
                row = to_fields(raw)
                if all(map(is_blank, row.values())):
                    self.skipped["empty row"] += 1
                    continue
                if self._is_rejected(row):
                    continue
                row = row if self._columns else convert_row(row)
                found = self._parse_row(row, skips_unpaired)
                if unchecked and "ctx_ids" not in row and found and found[0].qas:
                    token_rows.require_same_prompt(found[0].qas[0], self._tokenizer)
                    unchecked = False
                documents += [attach_metadata(d, row, self._names) for d in found] if self._needs_metadata else found
        return documents

    @property
    def _tokenizer(self) -> ChatFormat:
        if self._chat is None:
            raise CtxToLoraError("This data is stored as token ids, and cannot be read without its model's tokenizer.")
        return self._chat

    def _parse_row(self, row: Row, skips_unpaired: bool) -> list[Document]:
        if "ctx_ids" in row and not self._has_value(row, "context"):
            context = token_rows.decode_context(row, self._tokenizer)
            qas = token_rows.decode_qas(row, self._tokenizer)
        elif self._is_chat_without_context(row):
            require(not self._needs_teacher, "Chats have no teacher's log-probabilities. Turn data.use_kl_loss off.")
            return [Document("", (qa,)) for qa in self._parse_chats(row)]
        else:
            context = self._parse_context(row)
            qas = self._parse_qas(row, skips_unpaired)
        require(context, "The document is empty. Give it some text, or remove the row.")
        if self._needs_teacher:
            tokenized = token_rows.read_tokenized_qas(row, self._tokenizer)
            require(len(qas) == len(tokenized), f"There are {len(qas)} QAs and {len(tokenized)} input_ids.")
            qas = [QA(qa.question, qa.answers, ids) for qa, ids in zip(qas, tokenized, strict=True)]
        if row.get("situation") and row.get("background") and not row.get("context"):  # ROPES
            situation = to_text(row["situation"], "situation").strip()
            qas = [replace(qa, question=f"{situation}\n{qa.question}") if qa.question.strip() else qa for qa in qas]
        variation = None
        if self._needs_variation:
            variation = to_text(self._get_column(row, "variation"), "variation").strip()
            require(variation, "The variation is empty. Give it some text, or turn data.is_paraphrased off.")
        return [Document(context, self._select_usable(qas), variation)]

    def _parse_context(self, row: Row) -> str:
        context = self._get_column(row, "context")
        if isinstance(context, list) and context and isinstance(context[0], str):
            require(
                not any(isinstance(row.get(name), list) for name in self._names["question"]),
                "The context must be text, not a list, beside a list of questions. Write one document per row.",
            )
        return to_context(context)

    def is_chat(self, raw_row: Row) -> bool:
        """Whether a row is a chat or a prompt with its completion, and has no document."""
        row = convert_row(to_fields(raw_row))
        if is_alpaca(row) and not self._has_value(row, "question"):
            return True
        has_document = self._has_value(row, "context") or "context" in self._columns or "ctx_ids" in row
        return not has_document and (self._has_value(row, "messages") or self._has_value(row, "question"))

    def _is_chat_without_context(self, row: Row) -> bool:
        alpaca = is_alpaca(row) and not self._has_value(row, "question")
        if not alpaca and (self._has_value(row, "context") or "context" in self._columns):
            return False
        require(
            not self._needs_context
            or not (alpaca or self._has_column(row, "messages") or is_message_list(row.get("prompt"))),
            "This is a chat, with no document to encode. Fine-tune on chats with `ctx-to-lora sft`, "
            "or name the columns with +data.columns.context=NAME, and likewise for question and answer.",
        )
        return not self._needs_context

    def _parse_chats(self, row: Row) -> list[QA]:
        """The QAs of a row with no context, each as a chat."""
        if self._has_value(row, "messages"):
            return self._parse_chat(self._get_column(row, "messages"), row)
        if is_alpaca(row) and not self._has_value(row, "question"):
            return self._parse_chat(build_alpaca_turns(row), row)
        chats = []
        for qa in self._parse_qas(row, False):
            chats += [qa] if qa.messages else self._parse_chat(build_messages(qa.question, (*qa.answers, "")[0]), row)
        return chats

    def _parse_chat(self, turns: Any, row: Row) -> list[QA]:
        try:
            qa = parse_chat(turns, row.get("system") or row.get("system_prompt"))
        except UnusableChatError as reason:
            self.skipped[str(reason)] += 1
            return []
        if self._chat and (refusal := self._chat.template.find_render_error(qa.messages)):
            self.skipped[f"refused by the chat template ({refusal})"] += 1
            return []
        return [qa]

    def _parse_qas(self, row: Row, skips_unpaired: bool) -> list[QA]:
        """The QAs under `qas`, and then those in the row's own question and answer columns."""
        has_question = self._has_value(row, "question")
        if self._has_value(row, "qas"):
            entries = map(to_fields, to_list(self._get_column(row, "qas")))
            qas = [qa for entry in entries if not self._is_rejected(entry) for qa in self._parse_pairs(entry, False)]
            if has_question and self._has_value(row, "answer"):
                listed = set(qas)
                qas += [qa for qa in self._parse_pairs(row, skips_unpaired) if qa not in listed]
            return qas
        if "question" not in self._columns:
            if self._has_value(row, "messages") and not (has_question and self._has_value(row, "answer")):
                return self._parse_chat(self._get_column(row, "messages"), row)
            levels = [name.removeprefix("prompts") for name in row if name.startswith("prompts_level_")]
            if not has_question and any(row[f"prompts{level}"] for level in levels):
                return [qa for k in levels for qa in self._zip_qas(row[f"prompts{k}"], row.get(f"responses{k}"), True)]
            if not has_question and not self._has_value(row, "answer"):
                if not self._needs_qas:
                    return []
                if levels or any(self._has_column(row, role) for role in ("qas", "messages", "question")):
                    self.skipped["no question"] += 1
                    return []
        return self._parse_pairs(row, skips_unpaired)

    def _parse_pairs(self, fields: Row, skips_unpaired: bool) -> list[QA]:
        """The QAs in the question and answer columns of a row, or of an entry of its `qas`."""
        questions = self._get_column(fields, "question")
        answers = self._get_column(fields, "answer")
        if is_message_list(questions) or is_message_list(answers):
            return self._parse_chat(join_completion(questions, answers), fields)
        if isinstance(questions, list | tuple):
            return self._zip_qas(questions, answers, skips_unpaired)
        return [self._build_qa(questions, answers, fields)]

    def _zip_qas(self, questions: Any, answers: Any, skips_unpaired: bool) -> list[QA]:
        questions = to_list(questions)
        answers = to_list(answers)
        if not self._needs_answers and len(questions) != len(answers):
            answers = [None] * len(questions)
        if len(questions) == len(answers):
            return [self._build_qa(*pair, {}) for pair in zip(questions, answers, strict=True)]
        require(
            skips_unpaired,
            f"There are {len(questions)} questions and {len(answers)} answers. Make the lists equal in length.",
        )
        # Doc-to-LoRA's generators omit unfinished answers, without recording which questions they belong to.
        self.skipped["questions and answers differ in number"] += max(len(questions), len(answers))
        return []

    def _build_qa(self, question: Any, answer: Any, fields: Row) -> QA:
        if (fields or not isinstance(answer, str)) and is_unanswerable(answer, fields):
            answers = to_answers(self._unanswerable_response)
        elif "validated_answers" in fields:  # DROP's other annotators
            answers = tuple(dict.fromkeys(to_answers([answer, fields["validated_answers"]])))
        else:
            answers = to_answers(answer)
        return QA(to_text(question, "question"), answers)

    def _select_usable(self, qas: list[QA]) -> tuple[QA, ...]:
        usable = []
        for qa in qas:
            if not qa.question or qa.question.isspace():
                self.skipped["empty question"] += 1
            elif self._needs_answers and not (qa.answers and qa.answers[0]):
                self.skipped["no answer"] += 1
            else:
                usable.append(qa)
        return tuple(usable)

    def _is_rejected(self, fields: Row) -> bool:
        """Whether a flag column rejects this row or entry. If so, its QAs are counted as skipped."""
        if not (reason := find_rejection(fields)):
            return False
        lists = [fields.get(name) for name in self._names["qas"] + self._names["question"]]
        sizes = [len(value) for value in lists if isinstance(value, list) and not is_message_list(value)]
        self.skipped[reason] += max([1, *sizes])
        return True

    def _has_column(self, row: Row, role: str) -> bool:
        return not row.keys().isdisjoint(self._names[role])

    def _has_value(self, row: Row, role: str) -> bool:
        return not row.keys().isdisjoint(self._names[role]) and bool(self._list_filled_columns(row, role))

    def _list_filled_columns(self, row: Row, role: str) -> list[str]:
        return [name for name in self._names[role] if name in row and not is_blank(row[name]) and row[name] != []]

    def _get_column(self, row: Row, role: str) -> Any:
        """Return the value of the one column that has `role`. Null columns, as in merged files, are ignored."""
        names = [name for name in self._names[role] if row.get(name) is not None]
        if len(names) > 1:
            names = self._list_filled_columns(row, role) or names[:1]
            if self._is_ambiguous(row, role):
                raise CtxToLoraError(self._describe_ambiguity(row))
        if names:
            return row[names[0]]
        if self._has_column(row, role) or (role == "answer" and not self._needs_answers):
            return None
        raise CtxToLoraError(
            f"There is no {' or '.join(self._names[role])} column, only {', '.join(row)[:300] or 'an empty row'}. "
            f"Name the {role} column with +data.columns.{role}=NAME."
        )

    def _is_ambiguous(self, row: Row, role: str) -> bool:
        """Whether several columns could have this role, and the choice among them would change the result."""
        names = self._list_filled_columns(row, role)
        if len(names) < 2 or (role == "answer" and not self._needs_answers):
            return False
        first, *others = (row[name] for name in names)
        if names[0] == "context":  # a shorter `document` beside it is a title or a file name
            return any(len(str(other)) > len(str(first)) for other in others)
        if role == "answer" and not any(map(is_message_list, [first, *others])):
            return not set(to_answers(others)) <= set(to_answers(first))
        return any(other != first for other in others)

    def _describe_ambiguity(self, row: Row) -> str:
        choices = {role: self._list_filled_columns(row, role) for role in self._names if self._is_ambiguous(row, role)}
        conflicts = ", and ".join(f"the {role} could be {' or '.join(names)}" for role, names in choices.items())
        remedy = " ".join(f"+data.columns.{role}={names[-1]}" for role, names in choices.items())
        return f"The columns are ambiguous: {conflicts}. Choose among them, for example with {remedy}."


def format_no_qas_message(name: str, skipped: Mapping[str, int]) -> str:
    reasons = "".join(f" Skipped {count:,}: {reason}." for reason, count in skipped.items())
    return f"{name} holds no QAs.{reasons} Check the file and the split."


@contextmanager
def _add_error_location(location: str) -> Iterator[None]:
    try:
        yield
    except CtxToLoraError as error:
        raise CtxToLoraError(f"{location}: {error}") from error
    except RecursionError as error:
        raise CtxToLoraError(f"{location}: The values are nested too deeply. Flatten them.") from error
