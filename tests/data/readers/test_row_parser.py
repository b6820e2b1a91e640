"""Rows of public data sets and of mixed files give the expected QAs."""

import json
import random
from collections import Counter
from itertools import chain

import pytest

from ctx_to_lora.data import QA, Document, PackingConfig, read_documents
from ctx_to_lora.data.tokenization.template import build_messages
from ctx_to_lora.errors import CtxToLoraError
from tests.data.samples import prepare_corpus, read_back, write_rows

UNANSWERABLE_ROWS = {
    "empty list": {"question": "Why?", "answers": []},
    "Hub SQuAD 2.0": {"question": "Why?", "answers": {"text": [], "answer_start": []}},
    "SQuAD 2.0": {"qas": [{"question": "Why?", "answers": [], "plausible_answers": ["x"], "is_impossible": True}]},
    "flag": {"question": "Why?", "answer": "x", "is_impossible": True},
    "parallel lists": {"prompts": ["Why?"], "responses": [[]]},
}


@pytest.mark.parametrize("layout", UNANSWERABLE_ROWS)
def test_unanswerable_questions_are_skipped_or_get_the_configured_response(tmp_path, chat, layout):
    rows = [{"question": "Who?", "answer": "we"}, {"question": "When?", "answer": ""}, UNANSWERABLE_ROWS[layout]]
    path = write_rows(tmp_path / "qa.jsonl", [{"context": "c"} | row for row in rows])
    assert prepare_corpus(path, chat).store.skipped == {"no answer": 2}

    corpus = prepare_corpus(path, chat, unanswerable_response="Not stated.")
    expected = [Document("c", (QA("Who?", ("we",)), QA("Why?", ("Not stated.",))))]
    assert corpus.store.skipped == {"no answer": 1}
    assert corpus.read_documents() == read_documents(path, unanswerable_response="Not stated.") == expected


STORY = "The mill ground 14 sacks until 3 April 1988."
NO_DATE = {"day": "", "month": "", "year": ""}
DROP_PASSAGE = {
    "passage": STORY,
    "qa_pairs": [
        {
            "question": "How many?",
            "answer": {"number": "14", "date": NO_DATE, "spans": []},
            "validated_answers": [{"number": "14"}, {"number": "", "date": NO_DATE, "spans": ["14 sacks"]}],
        },
        {"question": "When?", "answer": {"number": "", "date": {"day": "3", "month": "April", "year": "1988"}}},
        {"question": "Which two?", "answer": {"number": "", "date": NO_DATE, "spans": ["mill", "sacks"]}},
    ],
}
DROP_QAS = (QA("How many?", ("14", "14 sacks")), QA("When?", ("3 April 1988",)), QA("Which two?", ("mill; sacks",)))
PAIR = {"question": "How many?", "answer": "14"}
ONE_QA = Document(STORY, (QA("How many?", ("14",)),))
TWO_PARAGRAPHS = Document("Mill\nIt is old. It turns.\n\nRiver\nIt is slow.", ONE_QA.qas)
COQA_CHAT = Document(
    STORY, (QA("Until?", ("1988",), messages=(*build_messages("How many?", "14"), *build_messages("Until?", "1988"))),)
)
HOTPOT_PARAGRAPHS = {"Mill": ["It is old.", " It turns."], "River": ["It is slow."]}
PUBLIC_LAYOUTS = {
    "drop.json": ({"history_1": DROP_PASSAGE}, Document(STORY, DROP_QAS)),
    "drop.jsonl": ([DROP_PASSAGE], Document(STORY, DROP_QAS)),
    "mrqa.jsonl": ([{"header": {"split": "dev"}}, {"context": STORY, "qas": [PAIR]}], ONE_QA),
    "hotpot.json": ([PAIR | {"context": list(HOTPOT_PARAGRAPHS.items())}], TWO_PARAGRAPHS),
    "hotpot.parquet": (
        [PAIR | {"context": {"title": list(HOTPOT_PARAGRAPHS), "sentences": list(HOTPOT_PARAGRAPHS.values())}}],
        TWO_PARAGRAPHS,
    ),
    "coqa.json": (
        {
            "data": [
                {
                    "story": STORY,
                    "questions": [{"input_text": "How many?"}, {"input_text": "Until?"}],
                    "answers": [{"input_text": "14", "span_text": "14 sacks"}, {"input_text": "1988"}],
                }
            ]
        },
        COQA_CHAT,
    ),
    "coqa.parquet": (
        [{"story": STORY, "questions": ["How many?", "Until?"], "answers": {"input_text": ["14", "1988"]}}],
        COQA_CHAT,
    ),
    "pandas.json": ({"context": {"0": STORY}, "question": {"0": "How many?"}, "answer": {"0": 14}}, ONE_QA),
    "wrapped.json": ({"version": 1, "examples": [PAIR | {"context": STORY}]}, ONE_QA),
    "data_column.json": ([PAIR | {"context": STORY, "data": [{"source": "web"}]}], ONE_QA),
    "null_columns.jsonl": ([{"context": None, "passage": STORY, "qas": None, "prompt": None} | PAIR], ONE_QA),
    "title_column.jsonl": ([{"context": STORY, "document": "mill.pdf", "answers": ["14"]} | PAIR], ONE_QA),
    "letter_case.jsonl": ([{"context": STORY} | PAIR | {"Answer": None}], ONE_QA),
}


@pytest.mark.parametrize("name", PUBLIC_LAYOUTS)
def test_layouts_of_public_data_sets(tmp_path, name):
    content, expected = PUBLIC_LAYOUTS[name]
    assert read_documents(write_rows(tmp_path / name, content)) == [expected]


def test_competing_columns_are_named_with_the_remedy(tmp_path):
    path = write_rows(tmp_path / "qa.jsonl", [{"context": STORY, "prompt": "Be kind.", "response": "15"} | PAIR])
    with pytest.raises(CtxToLoraError, match=r"prompt or question.*response or answer.*\+data.columns.question="):
        read_documents(path)
    assert read_documents(path, columns={"question": "question", "answer": "answer"}) == [ONE_QA]


@pytest.mark.parametrize("index", ["3.10", "2.0", "1e3", "-0.50", "12345678901234567890.1"])
@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_json_numbers_keep_their_text(tmp_path, index, suffix):
    path = tmp_path / f"qa{suffix}"
    path.write_text(f'{{"context": "c", "question": "q", "answer": {index}}}')
    assert read_documents(path)[0].qas[0].answers == (index,)


@pytest.mark.parametrize("depth", [20, 600, 950, 5000])
@pytest.mark.parametrize("column", ["answer", "context", "question", "qas"])
@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_deep_nesting_is_refused(tmp_path, depth, column, suffix):
    path = tmp_path / f"qa{suffix}"
    path.write_text(json.dumps({"context": "c"} | PAIR | {column: "?"}).replace('"?"', "[" * depth + "]" * depth))
    with pytest.raises(CtxToLoraError, match=f"qa{suffix}"):
        read_documents(path)


USER, ASSISTANT = build_messages("Who?", "we")
CHAT_LAYOUTS = {
    "TRL": {"prompt": [USER], "completion": [ASSISTANT]},
    "TRL with a text completion": {"prompt": [USER], "completion": "we"},
    "TRL with history": {"prompt": [*build_messages("Hi", "hello"), USER], "completion": [ASSISTANT]},
    "preference": {"prompt": "Who?", "chosen": "we", "rejected": "they"},
    "preference with an implicit prompt": {"chosen": [USER, ASSISTANT], "rejected": build_messages("Who?", "they")},
    "preference that repeats the prompt": {"prompt": "Who?", "chosen": [USER, ASSISTANT], "rejected": []},
    "parts under value": {"messages": [USER, {"role": "assistant", "content": [{"type": "text", "value": "we"}]}]},
    "output_text": {"messages": [USER, {"role": "assistant", "content": [{"type": "output_text", "text": "we"}]}]},
    "null fields": {"context": None, "messages": [USER, {"role": None, "content": None, "from": "gpt", "value": "we"}]},
    "muted turn": {"messages": [USER, ASSISTANT | {"content": "they", "train": False}, USER, ASSISTANT]},
}


@pytest.mark.parametrize("layout", CHAT_LAYOUTS)
def test_chat_layouts_put_loss_on_the_accepted_answer_alone(tmp_path, chat, layout):
    corpus = prepare_corpus(write_rows(tmp_path / "chats.jsonl", [CHAT_LAYOUTS[layout]]), chat, need_ctx_ids=False)
    ((_, prompt, answer),) = read_back(corpus, chat)
    assert "Who?" in prompt and answer == "we"


def generate_row(rng, index):
    """A row in a random layout, the answers that must be used, and the reasons for skipping its other QAs."""
    faults = rng.choices([None, None, "no answer", "empty question"], k=rng.randint(1, 3))
    layout = rng.choice(["qas", "lists", "pair", "messages", "completion", "no question", "empty row"])
    faults = faults if layout in ("qas", "lists") else faults[:1]
    questions = [rng.choice(["", " ", None]) if fault == "empty question" else "Which?" for fault in faults]
    answers = [rng.choice(["", None]) if f == "no answer" else f"a{index}.{i}" for i, f in enumerate(faults)]
    row = dict.fromkeys(rng.sample(["qas", "question", "answer", "prompts", "messages", "passage"], 3))
    if layout == "empty row":
        return row, [], [layout]
    turns = build_messages(questions[0], answers[0])
    row |= {
        "context": f"document {index % 7}",
        **{
            "qas": {"qas": [{"question": q, "answers": [a]} for q, a in zip(questions, answers, strict=True)]},
            "lists": {"prompts": questions, "responses": answers},
            "pair": {"question": questions[0], "answer": answers[0]},
            "messages": {"messages": turns},
            "completion": {"prompt": turns[:1], "completion": turns[1:]},
            "no question": {"qas": []},
        }[layout],
    }
    if rng.random() < 0.2:
        name, value = rng.choice([("label", False), ("is_correct", 0), ("flagged", "TRUE"), ("status", "rejected")])
        return row | {name: value}, [], [f"{name} is {str(value).lower()}"] * len(faults)
    if layout == "no question":
        return row, [], [layout]
    return row | {"label": True}, [a for a, f in zip(answers, faults, strict=True) if not f], list(filter(None, faults))


@pytest.mark.parametrize("need_ctx_ids", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_every_qa_is_used_or_counted_by_reason(tmp_path, chat, seed, need_ctx_ids):
    rng = random.Random(seed)
    rows, answers, reasons = zip(*(generate_row(rng, index) for index in range(200)), strict=True)
    plan = prepare_corpus(write_rows(tmp_path / "qa.jsonl", rows), chat, need_ctx_ids).packs(PackingConfig())
    assert sorted(answer for _, _, answer in read_back(plan, chat)) == sorted(chain.from_iterable(answers))
    assert plan.skipped == Counter(chain.from_iterable(reasons))
