import random
import re
from dataclasses import replace

import pytest

from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.selfgen.backend import TOO_LONG, UNFINISHED, CompletionOutput
from ctx_to_lora.selfgen.config import SelfgenConfig
from ctx_to_lora.selfgen.passages import PASSAGE_BYTES, choose_blank, count_bytes, is_grounded, split_passages
from ctx_to_lora.selfgen.prompts import extract_first_question
from ctx_to_lora.selfgen.qa_generation import QAGenerator
from ctx_to_lora.selfgen.sources import Text

SENTENCES = [
    "The ferry to St. Agnes leaves the harbour at 9.30 each morning.",
    "Its captain, Dr. Mira Kovac, once served in the U.S. Navy.",
    "Bicycles travel free of charge on the lower deck.",
    "The crossing takes about 50 minutes in calm weather.",
]
FERRY = Text(" ".join(SENTENCES), "ferry.txt")
SUMMARY_ONLY = SelfgenConfig(questions=0, lookups=0, clozes=0, continuations=0)


class ScriptedBackend:
    """Returns its replies in order, and records the last message of each request."""

    def __init__(self, *replies):
        self.replies = [CompletionOutput(r) if isinstance(r, str) else r for r in replies]
        self.requested = []

    def complete(self, groups, max_tokens, temperature, top_k=0):
        self.requested += [request.messages[-1]["content"] for group in groups for request in group]
        return [[self.replies.pop(0) for _ in group] for group in groups]


def build_generator(writer=None, teacher=None, seed=0, **options):
    return QAGenerator(
        replace(SUMMARY_ONLY, summary=False, **options), writer or ScriptedBackend(), teacher or ScriptedBackend(), seed
    )


def test_a_round_sees_the_earlier_questions_and_other_passages():
    questions = [
        "When does the ferry leave?",
        "Who is the captain?",
        "Do bicycles travel free?",
        "Is the weather calm?",
    ]
    writer = ScriptedBackend(*questions)
    teacher = ScriptedBackend(*"abcd")
    [examples] = build_generator(writer, teacher, questions=2, rounds=2).generate_qas([FERRY])
    assert [(e.prompt, e.response) for e in examples] == list(zip(questions, "abcd", strict=True))
    assert [[q for q in questions if q in prompt] for prompt in writer.requested] == [
        [],
        [],
        questions[:2],
        questions[:2],
    ]
    assert sorted(re.search('"(.*)"', prompt)[1] for prompt in writer.requested) == sorted(SENTENCES)
    assert all(prompt.startswith(FERRY.context) for prompt in writer.requested + teacher.requested)


def test_dropped_qas_are_counted_and_their_questions_removed():
    writer = ScriptedBackend(
        "When does the ferry leave?",
        "Question: when does the FERRY leave?",
        "Who is the author of this text?",
        "The ferry leaves at 9.30.",
        CompletionOutput("", TOO_LONG),
        "Who is the captain?",
        "Do bicycles travel free?",
        CompletionOutput("Is the weather calm? And is the", UNFINISHED),
    )
    generator = build_generator(
        writer,
        ScriptedBackend(CompletionOutput("It leaves at", UNFINISHED), "Mira Kovac", "", "Yes"),
        questions=8,
        rounds=1,
    )
    [examples] = generator.generate_qas([FERRY])
    assert {e.prompt: e.response for e in examples} == {
        "Who is the captain?": "Mira Kovac",
        "Is the weather calm?": "Yes",
    }
    assert generator.dropped == dict.fromkeys(
        ["duplicate", "ungrounded", "not a question", TOO_LONG, UNFINISHED, "empty answer"], 1
    )


def test_a_lookup_is_answered_by_the_passage_that_it_is_about():
    writer = ScriptedBackend(*["Where do bicycles travel?"] * 4)
    generator = build_generator(writer, lookups=9)
    [[example]] = generator.generate_qas([FERRY])
    assert (example.kind, example.response) == ("lookup", SENTENCES[2])
    assert generator.dropped == {"ungrounded": 3}
    assert sorted(writer.requested) == sorted(f"Text: {sentence}" for sentence in SENTENCES)


def test_quoted_kinds_need_no_model():
    [examples] = build_generator(clozes=4, continuations=9, repeat=True).generate_qas([FERRY])
    by_kind = {kind: [e for e in examples if e.kind == kind] for kind in ("cloze", "continuation", "repeat")}
    assert sorted(e.prompt.partition(": ")[2].replace("____", e.response) for e in by_kind["cloze"]) == sorted(
        SENTENCES
    )
    assert len(by_kind["continuation"]) == 3
    assert all(f"{e.prompt.partition(': ')[2]} {e.response}" in FERRY.context for e in by_kind["continuation"])
    assert [e.response for e in by_kind["repeat"]] == [FERRY.context]


def test_sampling_depends_on_the_seed_and_not_on_other_documents():
    other = Text("Another document, of 1 sentence and little interest.", "other.txt")
    assert (
        build_generator(clozes=2).generate_qas([other, FERRY])[1] == build_generator(clozes=2).generate_qas([FERRY])[0]
    )
    assert len({tuple(build_generator(clozes=2, seed=seed).generate_qas([FERRY])[0]) for seed in range(5)}) > 1


def test_kept_questions_are_answered_and_nothing_is_added():
    teacher = ScriptedBackend("Mira", "At 9.30")
    text = replace(FERRY, questions=("Who?", "When?", "Who?"))
    [examples] = build_generator(teacher=teacher, keep_questions=True, clozes=2, instruction="").generate_qas([text])
    assert [(e.prompt, e.response) for e in examples] == [("Who?", "Mira"), ("When?", "At 9.30")]
    assert teacher.requested[0] == f"{FERRY.context}\n\nWho?"


@pytest.mark.parametrize(
    ("reply", "question"),
    [
        ("Who sails? Answer: Mira.", "Who sails?"),
        ("Here is one:\n\n1. **Who sails?**", "Who sails?"),
        ('**Question 2:** "Who sails?"', "Who sails?"),
        ("Sure! Here is a question about it: Who sails?", "Who sails?"),
        ("1887 was the year of what?", "1887 was the year of what?"),
        ("¿Quién navega?", "¿Quién navega?"),
        ("船长是谁？", "船长是谁？"),
        ("Mira sails.", None),
    ],
)
def test_first_question(reply, question):
    assert extract_first_question(reply) == question


def test_other_scripts():
    first = "渡轮每天早上九点从北边的港口出发。"
    second = "船长曾经在海军服役十二年之久。"
    assert split_passages(first + second) == [first, second]
    assert choose_blank(first, random.Random(0))
    assert is_grounded("渡轮几点出发？", first) and not is_grounded("作者是谁？", first)
    assert is_grounded("Когда отходит паром?", "Паромы отходят в девять.")
    assert not is_grounded("What is it?", FERRY.context)


@pytest.mark.parametrize("seed", range(40))
def test_passages_are_short_quotes_in_order(seed):
    rng = random.Random(seed)
    parts = ["word ", "Name ", "12", ". ", ", ", "\n", "\n\n", "港口", "。", "x" * 200]
    text = "a" + "".join(rng.choices(parts, [30, 9, 3, 3, 3, 1, 1, 3, 1, 0.2], k=rng.randrange(400)))
    end = 0
    assert split_passages(text)
    for passage in split_passages(text):
        assert passage == passage.strip() and 0 < count_bytes(passage) <= 2 * PASSAGE_BYTES
        end = text.index(passage, end) + len(passage)
        if span := choose_blank(passage, rng):
            assert passage.count(passage[slice(*span)]) == 1


@pytest.mark.parametrize(
    "options",
    [{"rounds": 0}, {"top_k": -1}, {"temperature": float("nan")}, {"validation_share": 1}, {"summary": False}],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(CtxToLoraError, match=r"selfgen\."):
        replace(SUMMARY_ONLY, **options)
