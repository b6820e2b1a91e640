import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.selfgen.config import SelfgenConfig
from ctx_to_lora.selfgen.sources import Text, read_texts


def read_source(source, **options):
    return read_texts(str(source), SelfgenConfig(**options))


def read_contexts(source, **options):
    return [text.context for text in read_source(source, **options).splits["train"]]


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        content = "".join(json.dumps(row) + "\n" for row in content) if isinstance(content, list) else content
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def test_a_bad_file_is_reported_and_the_others_are_read(tmp_path):
    good = {
        "a.txt": "One.",
        "deep/b.MD": "# Two",
        "c.html": "<p>Three.</p>",
        "d.jsonl": [{"Text": "Four."}, {"text": None}],
    }
    bad = {
        "empty.txt": "",
        "empty.jsonl": "",
        "binary.txt": b"\xff\0\xfe",
        "cut.pdf": b"%PDF-1.4",
        "cut.json": '[{"text": "Lost."}, {"te',
        "cut.parquet": b"PAR1",
        "half.jsonl": '{"text": "Lost."}\n{"text": "cut o\n{"text": "Lost too."}\n',
        "other.jsonl": [{"body": "No such column."}],
        "logo.png": b"\x89PNG\0",
    }
    write_files(tmp_path, good | bad | {"copy.txt": "One.\r\n", ".git/config.txt": "Hidden."})
    (tmp_path / "link.txt").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.txt")
    texts = read_source(tmp_path)
    assert texts.splits["train"] == [
        Text("One.", "a.txt"),
        Text("Three.", "c.html"),
        Text("Four.", "d.jsonl"),
        Text("# Two", "deep/b.MD"),
    ]
    assert texts.skipped_files.keys() == {*bad, "link.txt", "pipe.txt"}
    assert all(name in reason for name, reason in texts.skipped_files.items())
    assert texts.skipped == {"duplicate text": 1, "empty row": 1}


def test_any_file_that_ask_reads_is_a_document(tmp_path):
    files = {
        "Makefile": "all: build",
        "main.py": "def main():\n    return 1",
        "package.json": '{"name": "mill"}',
        "prices.csv": "item,price\nflour,3.10",
        "tsconfig.json": '{"strict": true} // a comment',
    }
    write_files(tmp_path, files)
    assert read_contexts(tmp_path, validation_share=0) == list(files.values())
    assert read_contexts(tmp_path / "prices.csv") == [files["prices.csv"]]


def test_nothing_readable_is_an_error(tmp_path):
    with pytest.raises(CtxToLoraError, match="Found no documents"):
        read_source(tmp_path)
    write_files(tmp_path, {"blank.md": "\n"})
    with pytest.raises(CtxToLoraError, match=r"blank\.md is empty"):
        read_source(tmp_path)
    with pytest.raises(CtxToLoraError, match=r"missing\.md"):
        read_source(tmp_path / "missing.md")


def test_a_file_a_glob_a_slice_and_a_named_column(tmp_path):
    write_files(tmp_path, {"notes [1]": "One.", "x/a.md": "Two.", "x/b.txt": "Three."})
    pq.write_table(pa.table({"body": ["Four.", "Five.", "Six."], "prompts": [1, 2, 3]}), tmp_path / "t.parquet")
    assert read_contexts(tmp_path / "notes [1]") == ["One."]
    assert read_source(tmp_path / "**/*.md").splits["train"] == [Text("Two.", "a.md")]
    with pytest.raises(CtxToLoraError, match="holds text files"):
        read_source(tmp_path, split="train[:1]")
    write_files(tmp_path, {"t.csv": 'Text\n"Seven, eight."\n"Nine, ten."\n'})
    assert read_contexts(tmp_path / "t.csv") == ["Seven, eight.", "Nine, ten."]
    assert read_contexts(tmp_path / "t.parquet", columns={"context": "body"}, split="train[1:]") == ["Five.", "Six."]
    with pytest.raises(CtxToLoraError, match=r"row 1: .*selfgen\.columns\.context"):
        read_source(tmp_path / "t.parquet")


def test_other_splits_of_a_directory_are_not_read(tmp_path):
    write_files(tmp_path, {"train.jsonl": [{"context": "Seen."}], "dev.jsonl": [{"context": "Unseen."}]})
    assert read_contexts(tmp_path) == ["Seen."]
    assert read_source(tmp_path).skipped_files.keys() == {"dev.jsonl"}
    (tmp_path / "train.jsonl").rename(tmp_path / "train.md")
    assert len(read_contexts(tmp_path)) == 1 and "Seen." in read_contexts(tmp_path)[0]


def test_long_documents_are_chunked_and_stay_in_one_split(tmp_path):
    footer = "Every page of this site ends with the very same long footer line."
    bodies = {
        f"{d}.txt": [f"Paragraph {p} of document {d} has one sentence, which says very little." for p in range(4)]
        for d in range(10)
    }
    write_files(tmp_path, {name: "\n\n".join([*body, footer]) for name, body in bodies.items()})
    texts = read_source(tmp_path, max_document_bytes=100, validation_share=0.3)
    train, validation = texts.splits.values()
    assert len({text.source for text in validation}) == 3
    assert not {text.source for text in train} & {text.source for text in validation}
    assert sorted(text.context for text in train + validation) == sorted(
        [footer, *(p for body in bodies.values() for p in body)]
    )
    assert footer in [text.context for text in train]
    assert texts.skipped == {"duplicate text": 9}
    assert len(read_contexts(tmp_path / "0.txt", validation_share=0.9)) == 1


def test_kept_questions_need_no_answers_and_their_document_stays_whole(tmp_path):
    long = "A sentence. " * 30 + "The end."
    write_files(
        tmp_path,
        {"q.jsonl": [{"context": long, "question": "Why?"}, {"context": long, "question": "How?", "answer": "So"}]},
    )
    texts = read_source(tmp_path / "q.jsonl", keep_questions=True, max_document_bytes=100)
    assert texts.splits["train"] == [Text(long, "q.jsonl", ("Why?", "How?"))]
    write_files(tmp_path, {"a.txt": "No questions."})
    assert read_source(tmp_path, keep_questions=True).skipped_files.keys() == {"a.txt"}
    with pytest.raises(CtxToLoraError, match="keep_questions"):
        read_source(tmp_path / "a.txt", keep_questions=True)
