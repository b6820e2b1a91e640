import json

import pytest

from ctx_to_lora.data import read_documents

QAS = [{"question": "Who?", "answer": "Ana", "id": 1}, {"question": "Who?", "answer": "Bo", "id": 2}]


@pytest.mark.parametrize(
    "content",
    [
        [{"title": "Mill", "context": "Text.", **qa} for qa in QAS],
        [{"title": "Mill", "context": "Text.", "qas": QAS}],
        [{"title": "Mill", "context": "Text.", "prompts": ["Who?"] * 2, "responses": ["Ana", "Bo"], "id": [1, 2]}],
        {"data": [{"title": "Mill", "paragraphs": [{"context": "Text.", "qas": QAS}]}]},
    ],
)
def test_extra_columns_stay_with_their_qa_in_each_layout(content, tmp_path):
    (tmp_path / "qa.json").write_text(json.dumps(content))
    [document] = read_documents(tmp_path / "qa.json")
    assert document.metadata["title"] == "Mill"
    assert [qa.metadata for qa in document.qas] == [{"title": "Mill", "id": 1}, {"title": "Mill", "id": 2}]


def test_a_skipped_qa_does_not_shift_the_selfgen_kinds(tmp_path):
    row = {"context": "Text.", "prompts": ["A?", "B?"], "responses": ["", "b"], "kinds": ["lookup", "cloze"]}
    (tmp_path / "qa.jsonl").write_text(json.dumps(row))
    assert [qa.metadata for qa in read_documents(tmp_path / "qa.jsonl")[0].qas] == [{"kind": "cloze"}]


def test_a_question_with_decomposed_accents_keeps_its_columns(tmp_path):
    row = {"context": "c", "qas": [{"question": "Which cafe\u0301?", "answers": ["Nord"], "id": 7}]}
    (tmp_path / "qa.jsonl").write_text(json.dumps(row))
    assert read_documents(tmp_path / "qa.jsonl")[0].qas[0].metadata == {"id": 7}
