"""Cells of CSV, TSV and Excel files are read as they are shown."""

import csv
from datetime import date

import pytest
from openpyxl import Workbook

from ctx_to_lora.data import QA, Document, read_documents
from ctx_to_lora.data.tokenization.template import build_messages
from ctx_to_lora.errors import CtxToLoraError

HEADER = ["context", "question", "answer"]


@pytest.mark.parametrize(
    ("column", "cell", "expected"),
    [
        ("answer", '["Paris", "paris"]', ("Paris", "paris")),
        ("answer", """['Paris', "l'Isle"]""", ("Paris", "l'Isle")),
        ("answers", "[1924, 3.10]", ("1924", "3.10")),
        ("answer", "{'text': ['Paris'], 'answer_start': [0]}", ("Paris",)),
        ("answer", "[1, 2]", ("[1, 2]",)),
        ("answer", "[redacted]", ("[redacted]",)),
        ("response", '["Paris"]', ('["Paris"]',)),
    ],
)
def test_lists_in_cells(tmp_path, column, cell, expected):
    with (tmp_path / "qa.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["context", "question", column], ["c", "q", cell]])
    assert read_documents(tmp_path / "qa.csv")[0].qas[0].answers == expected


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (['"Lear" is a play.\tq\ta', '"Whole"\tq\ta'], ['"Lear" is a play.', '"Whole"']),
        (['"Unclosed\tq\ta', 'Ends in a quote"\tq\ta'], ['"Unclosed', 'Ends in a quote"']),
        (['"""Lear"" is a play."\tq\t"two', 'lines"'], ['"Lear" is a play.']),
    ],
)
def test_quotes_in_tsv_are_text_unless_the_file_uses_csv_quoting(tmp_path, lines, expected):
    (tmp_path / "qa.tsv").write_text("\n".join(["\t".join(HEADER), *lines]))
    assert [document.context for document in read_documents(tmp_path / "qa.tsv")] == expected


def test_a_repeated_header_with_spaces_in_its_names_is_not_a_row(tmp_path):
    (tmp_path / "qa.csv").write_text("Context,Question,Answer,Source file\nc,q,a,one.txt\n" * 2)
    assert read_documents(tmp_path / "qa.csv") == [Document("c", (QA("q", ("a",)),) * 2)]


def test_a_chat_that_pandas_wrote_to_a_cell(tmp_path):
    messages = build_messages("Who's there?", "we")
    with (tmp_path / "qa.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["context", "messages"], ["c", repr(messages)]])
    assert list(read_documents(tmp_path / "qa.csv")[0].qas[0].messages) == messages


def test_workbook_cells_keep_their_number_format(tmp_path):
    cases = [
        (1924, "General", "1924"),
        (0.1 + 0.2, "General", "0.3"),
        (3.1, "0.00", "3.10"),
        (0.15, "0%", "15%"),
        (0.125, "0%", "13%"),
        (2.675, "0.00", "2.68"),
        (7, "000", "007"),
        (-1234.5, '"$"#,##0.00_);[Red]("$"#,##0.00)', "-$1,234.50"),
        (40, "#,##0 [$€-407]", "40 €"),
        (date(1988, 4, 3), "d mmm yyyy", "1988-04-03"),
    ]
    workbook = Workbook()
    workbook.active.append(HEADER)
    for row, (value, number_format, _) in enumerate(cases, 2):
        workbook.active.append(["c", "q", value])
        workbook.active.cell(row, 3).number_format = number_format
    workbook.active.append(["c", "q", "#N/A"])
    workbook.save(tmp_path / "qa.xlsx")
    assert [qa.answers[0] for qa in read_documents(tmp_path / "qa.xlsx")[0].qas] == [text for _, _, text in cases]


def test_workbook_with_a_title_merged_cells_and_several_sheets(tmp_path, caplog):
    sheets = {
        "Notes": [["Written in March"]],
        "Mills": [["Quiz"], [], HEADER, ["The mill.", "Who?", "we"], [None, "When?", 1924]],
        "Rivers": [HEADER, ["The river.", "Where?", "here"]],
    }
    workbook = Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook["Mills"].merge_cells("A4:A5")
    workbook.save(tmp_path / "qa.xlsx")
    assert read_documents(tmp_path / "qa.xlsx") == [
        Document("The mill.", (QA("Who?", ("we",)), QA("When?", ("1924",)))),
        Document("The river.", (QA("Where?", ("here",)),)),
    ]
    assert "no known column: Notes" in caplog.text

    workbook["Rivers"].title = "Test"
    workbook.save(tmp_path / "qa.xlsx")
    with pytest.raises(CtxToLoraError, match="Mills, Test, which name splits"):
        read_documents(tmp_path / "qa.xlsx")
