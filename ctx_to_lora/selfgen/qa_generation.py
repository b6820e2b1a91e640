"""Generating each kind of QA for a batch of documents."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise

from ctx_to_lora.data.hashing import hash_text
from ctx_to_lora.data.tokenization.targets import REPEAT_PROMPT
from ctx_to_lora.selfgen import prompts
from ctx_to_lora.selfgen.backend import TOO_LONG, Backend, CompletionOutput, Request, Scores
from ctx_to_lora.selfgen.config import SelfgenConfig
from ctx_to_lora.selfgen.passages import choose_blank, is_grounded, split_passages, split_words
from ctx_to_lora.selfgen.sources import Text


@dataclass(frozen=True)
class GeneratedQA:
    """A generated QA. An answer quoted from the document has no scores: each of its tokens has probability 1."""

    kind: str
    prompt: str
    response: str
    scores: Scores | None = None


class _DocumentState:
    """One document's QAs so far. Its `rng` is seeded by its text, so it is independent of the other documents."""

    def __init__(self, text: Text, seed: int) -> None:
        self.context = text.context
        self.rng = random.Random(hash_text(f"{seed} {text.context}"))
        self.passages = split_passages(text.context)
        self.unanswered: list[tuple[str, str]] = []  # (kind, prompt) pairs
        self.examples: list[GeneratedQA] = []
        self._seen: set[tuple[str, ...]] = set()

    def shuffle_items(self, items: Sequence) -> list:
        return self.rng.sample(items, len(items))

    def build_request(self, messages: list[dict[str, str]]) -> Request:
        return Request(messages, self.rng.getrandbits(63))

    def is_new(self, key: tuple[str, ...]) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new


class QAGenerator:
    """`dropped` counts the QAs that were tried and not kept, by reason."""

    def __init__(self, config: SelfgenConfig, writer: Backend, teacher: Backend, seed: int) -> None:
        self.config = config
        self.writer = writer
        self.teacher = teacher
        self.seed = seed
        self.dropped: Counter[str] = Counter()
        self.scored_by_base = 0

    def generate_qas(self, texts: Sequence[Text]) -> list[list[GeneratedQA]]:
        states = [_DocumentState(text, self.seed) for text in texts]
        if self.config.keep_questions:
            for state, text in zip(states, texts, strict=True):
                state.unanswered = [
                    ("given", q) for q in text.questions if self._apply_filter(state.is_new((q,)), "duplicate")
                ]
        else:
            self._write_questions(states)
            self._write_lookups(states)
            for state in states:
                state.examples += [
                    e
                    for e in self._generate_quotes(state)
                    if self._apply_filter(state.is_new((e.prompt,)), "duplicate")
                ]
                state.unanswered += [("summary", prompts.SUMMARY)] * self.config.summary
        self._answer_questions(states)
        return [state.examples for state in states]

    def _write_questions(self, states: list[_DocumentState]) -> None:
        """Each round is shown the earlier rounds' questions, and cycles on to the next passages."""
        passage_cycles = {state: cycle(state.shuffle_items(state.passages)) for state in states}
        for _ in range(self.config.rounds):
            groups = []
            for state in states:
                earlier = [q for _, q in state.unanswered]
                target_passages = islice(passage_cycles[state], self.config.questions)
                groups.append(
                    [
                        state.build_request(prompts.build_question_request(state.context, earlier, target_passage))
                        for target_passage in target_passages
                    ]
                )
            for state, group in zip(states, self._generate_texts(groups), strict=True):
                state.unanswered += [
                    ("question", q) for c in group if (q := self._parse_question(state, c, state.context))
                ]

    def _write_lookups(self, states: list[_DocumentState]) -> None:
        """The writer sees one passage, which is also the answer, so no model has to read a whole document."""
        target_passages = [
            (state, target_passage)
            for state in states
            for target_passage in state.shuffle_items(state.passages)[: self.config.lookups]
        ]
        [replies] = self._generate_texts(
            [
                [
                    state.build_request(prompts.build_lookup_request(target_passage))
                    for state, target_passage in target_passages
                ]
            ]
        )
        for (state, target_passage), reply in zip(target_passages, replies, strict=True):
            if question := self._parse_question(state, reply, target_passage):
                state.examples.append(GeneratedQA("lookup", question, target_passage))

    def _generate_texts(self, groups: list[list[Request]]) -> list[list[CompletionOutput]]:
        return self.writer.complete(groups, self.config.max_question_tokens, self.config.writer_temperature)

    def _parse_question(self, state: _DocumentState, reply: CompletionOutput, source_text: str) -> str | None:
        """Return the question in a writer's reply, or None if a filter drops it."""
        question = prompts.extract_first_question(reply.text) or ""
        kept = (
            self._apply_filter(reply.problem != TOO_LONG, TOO_LONG)
            and self._apply_filter(question, "not a question")
            and self._apply_filter(is_grounded(question, source_text), "ungrounded")
            and self._apply_filter(state.is_new(split_words(question)), "duplicate")
        )
        return question if kept else None

    def _generate_quotes(self, state: _DocumentState) -> Iterator[GeneratedQA]:
        blanks = (
            (passage, span)
            for passage in state.shuffle_items(state.passages)
            if (span := choose_blank(passage, state.rng))
        )
        for passage, (start, end) in islice(blanks, self.config.clozes):
            yield GeneratedQA("cloze", prompts.format_cloze(passage[:start], passage[end:]), passage[start:end])
        for first, second in state.shuffle_items(list(pairwise(state.passages)))[: self.config.continuations]:
            yield GeneratedQA("continuation", prompts.format_continuation(first), second)
        if self.config.repeat:
            yield GeneratedQA("repeat", REPEAT_PROMPT, state.context)

    def _answer_questions(self, states: list[_DocumentState]) -> None:
        config = self.config
        groups = [
            [
                state.build_request(
                    prompts.build_answer_request(state.context, q, "" if kind == "summary" else config.instruction)
                )
                for kind, q in state.unanswered
            ]
            for state in states
        ]
        completions = self.teacher.complete(groups, config.max_answer_tokens, config.temperature, config.top_k)
        for state, group in zip(states, completions, strict=True):
            for (kind, prompt), answer in zip(state.unanswered, group, strict=True):
                if self._apply_filter(not answer.problem, str(answer.problem)) and self._apply_filter(
                    answer.text, "empty answer"
                ):
                    state.examples.append(GeneratedQA(kind, prompt, answer.text, answer.scores))
                    self.scored_by_base += answer.scored_by_base

    def _apply_filter(self, condition: object, reason: str) -> bool:
        if not condition:
            self.dropped[reason] += 1
        return bool(condition)
