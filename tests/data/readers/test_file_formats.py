"""Every layout and file format gives the same documents, or an error that names the cause."""

import gzip
import json

import pytest

from ctx_to_lora.data import QA, Document, read_documents
from ctx_to_lora.errors import CtxToLoraError
from tests.data.samples import prepare_corpus, write_rows

FIRST = 'Café "Nord" opened in 1987;\nit has 40 seats, all red.'
SECOND = "The code is 007."
TRIPLES = [(FIRST, "When?", "1987"), (SECOND, "Which code?", "007"), (FIRST, "Seats, in all?", "40")]
EXPECTED = [
    Document(FIRST, (QA("When?", ("1987",)), QA("Seats, in all?", ("40",)))),
    Document(SECOND, (QA("Which code?", ("007",)),)),
]
PAIRS = [(d.context, [qa.question for qa in d.qas], [qa.answers[0] for qa in d.qas]) for d in EXPECTED]
SQUAD = [
    {
        "context": c,
        "qas": [{"question": q, "answers": [{"text": a, "answer_start": 0}]} for q, a in zip(qs, ans, strict=True)],
    }
    for c, qs, ans in PAIRS
]
LAYOUTS = {
    "compact": [{"context": c, "prompts": q, "responses": a} for c, q, a in PAIRS],
    "qas": SQUAD,
    "one QA a row": [{" Context": c, "QUESTION": q, "Answer": a} for c, q, a in TRIPLES],
    "Hub SQuAD": [{"context": c, "question": q, "answers": {"text": [a], "answer_start": [0]}} for c, q, a in TRIPLES],
    "levels": [
        {
            "context": c,
            "prompts_level_0": q[:1],
            "responses_level_0": a[:1],
            "prompts_level_1": q[1:],
            "responses_level_1": a[1:],
        }
        for c, q, a in PAIRS
    ],
}


def format_table(delimiter=",", header=("context", "question", "answer")):
    def format_cell(text):
        return '"' + text.replace('"', '""') + '"' if set(text) & set(',;"\n') else text

    return "".join(delimiter.join(map(format_cell, row)) + "\n" for row in [header, *TRIPLES])


def save_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout, suffix):
    assert read_documents(write_rows(tmp_path / f"qa{suffix}", LAYOUTS[layout])) == EXPECTED


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in LAYOUTS["compact"])
SAVED = {
    "plain.csv": format_table(),
    "excel.CSV": "\ufeff" + format_table(";").replace("\n", "\r\n"),
    "old_mac.csv": format_table().replace("\n", "\r"),
    "tabs.tsv": format_table("\t"),
    "spaces.csv": format_table(", "),
    "title.csv": "Questions\nExported in March, by the office\n,,\n"
    + format_table(header=("Context ", "QUESTION", "Answer")),
    "separator.csv": "sep=;\n" + format_table(";") + ";;\n\n",
    "index.csv": ",context,question,answer,\n"
    + format_table().split("\n", 1)[1].replace('"Caf', '0,"Caf').replace("The c", "1,The c"),
    "packed.csv.gz": gzip.compress(format_table().encode()),
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "unicode_text.tsv": format_table("\t").replace("\n", "\r\n").encode("utf-16"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "wide.json.gz": gzip.compress(("\ufeff" + LINES).encode("utf-16-be")),
    "lines.json": LINES,
    "decomposed.jsonl": LINES.replace("é", "e\u0301"),
    "numbers.jsonl": LINES.replace('"1987", "40"', "1987, 40"),
    "squad.json": "\ufeff" + json.dumps({"version": "1.1", "data": [{"title": "t", "paragraphs": SQUAD}]}),
}


@pytest.mark.parametrize("name", SAVED)
def test_common_file_variants_are_read(tmp_path, name):
    assert read_documents(save_file(tmp_path, name, SAVED[name])) == EXPECTED


def test_a_column_mapping(tmp_path):
    path = save_file(tmp_path, "qa.csv", "Title\n" + format_table(";", ("Page text", "Frage", "Antwort")))
    assert read_documents(path, columns={"context": "page text", "question": "Frage", "answer": "Antwort"}) == EXPECTED


def test_ropes_puts_the_situation_in_the_question(tmp_path):
    qas = [{"question": "Who?", "answers": [{"text": "A"}]}]
    own = {"data": [{"paragraphs": [{"background": "Lead harms.", "situation": "A has lead.", "qas": qas}]}]}
    hub = [{"background": "Lead harms.", "situation": "A has lead.", "question": "Who?", "answers": {"text": ["A"]}}]
    for path in (write_rows(tmp_path / "a.json", own), write_rows(tmp_path / "b.parquet", hub)):
        assert read_documents(path) == [Document("Lead harms.", (QA("A has lead.\nWho?", ("A",)),))]


GOOD = '{"context": "c", "prompts": ["q"], "responses": ["a"]}\n'
BAD = {
    "column.jsonl": (
        GOOD + '{"text": "c", "question": "q"}',
        r"line 2: There is no context .*only text, question.*columns",
    ),
    "unequal.jsonl": (GOOD + "\n" + GOOD.replace('"q"', '"q", "r"'), "line 3: There are 2 questions and 1 answers"),
    "blank.jsonl": (GOOD.replace('"c"', '" "'), "line 1: The document is empty"),
    "nested.jsonl": (GOOD.replace('"c"', '["c"]'), "line 1: The context must be text"),
    "surrogate.jsonl": (GOOD.replace('"q"', r'"\ud800"'), "line 1: .*surrogate"),
    "cut.jsonl": (GOOD + GOOD[:20], "line 2 is not valid JSON"),
    "deep.jsonl": ("[" * 100_000, "line 1 is not valid JSON"),
    "cut.json": ("[\n" + GOOD, "not valid JSON.*line 3"),
    "strings.json": ('["a"]', "record 1: Expected an object"),
    "chat.jsonl": ('{"messages": []}', "line 1: This is a chat.*sft"),
    "empty.jsonl": ("", "holds no QAs"),
    "empty.csv": ("", "holds no QAs"),
    "unanswered.csv": ("context,question,answer\nc,q,\n", "holds no QAs. Skipped 1: no answer"),
    "latin.csv": (format_table().encode("cp1252"), "is not UTF-8"),
    "comma.csv": ("context,question,answer\nc,q,1,5\n", "line 2 has 4 cells, and the header has 3"),
    "quote.csv": ('context,question,answer\nc,q,a\nc,q,"a\nc,q,a\n', "line 3 is not valid CSV"),
    "twice.csv": ("context,question,answer,Answer\nc,q,a,b\n", "more than one answer column"),
    "pandas.csv": ("context,prompts,responses\nc,['q' 'r'],['a' 'b']\n", "line 2: the list under prompts"),
    "text.parquet": (GOOD, "Cannot read .* as parquet"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode())[:-9], "Cannot read"),
    "book.xlsx": ("PK", "Cannot read .* as xlsx"),
    "book.numbers": ("PK", "not a kind of file that is read"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_named_with_the_cause(tmp_path, chat, name):
    content, message = BAD[name]
    with pytest.raises(CtxToLoraError, match=message) as refusal:
        prepare_corpus(str(save_file(tmp_path, name, content)), chat)
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("limit", "name"),
    [
        ("columns.MAX_TEXT_CHARACTERS", "a.jsonl"),
        ("file_formats.MAX_RECORD_CHARACTERS", "a.jsonl"),
        ("file_formats.MAX_JSON_CHARACTERS", "a.json"),
    ],
)
def test_limits_on_size(tmp_path, monkeypatch, limit, name):
    monkeypatch.setattr(f"ctx_to_lora.data.readers.{limit}", 30)
    with pytest.raises(CtxToLoraError, match=r"(over|limit is) 30\b"):
        read_documents(save_file(tmp_path, name, LINES))


def test_skipped_data_is_counted_by_reason(tmp_path, chat):
    rows = [
        {"context": "c", "prompts": ["q", " ", "r", "s"], "responses": ["a", "b", None, ""]},
        {"context": "d", "prompts": ["q", "r"], "responses": ["a"]},
    ]
    corpus = prepare_corpus(write_rows(tmp_path / "self_gen" / "ds.parquet", rows), chat)
    assert corpus.store.skipped == {"empty question": 1, "no answer": 2, "questions and answers differ in number": 2}
    assert corpus.read_documents() == [Document("c", (QA("q", ("a",)),))]
    with pytest.raises(CtxToLoraError, match="row 2: There are 2 questions"):
        prepare_corpus(write_rows(tmp_path / "ds.parquet", rows), chat)
