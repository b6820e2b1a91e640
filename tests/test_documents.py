import io
import zipfile

import matplotlib as mpl
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from pypdf import PdfWriter
from pypdf.generic import ArrayObject, DecodedStreamObject, DictionaryObject, NameObject, NumberObject, TextStringObject

from ctx_to_lora import documents
from ctx_to_lora.documents import parse_document, read_document
from ctx_to_lora.errors import CtxToLoraError

TEXT = "The café opens at nine.\n\nIt has 12 tables."
PAGE = """<?xml version="1.0" encoding="utf-8"?><html><head><title>Tab</title><style>p {color: red}</style></head>
<body><script>let hidden = 1</script><p>The caf&eacute; <span>op</span>ens
   at <b>nine</b>.</p><!-- note --><p>It has 12 tables.</body></html>"""


def make_pdf(*pages, password=None):
    content = io.BytesIO()
    with mpl.rc_context({"pdf.use14corefonts": True, "font.weight": "medium"}), PdfPages(content) as file:
        for page in pages:
            figure = Figure()
            figure.text(0.1, 0.5, page)
            file.savefig(figure)
    if password is not None:
        writer = PdfWriter(clone_from=content)
        content = io.BytesIO()
        writer.encrypt(password, "owner", algorithm="AES-128")
        writer.write(content)
    return content.getvalue()


def build_docx(body):
    content = io.BytesIO()
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", f'<w:document xmlns:w="{namespace}"><w:body>{body}</w:body></w:document>')
    return content.getvalue()


def to_pdf_object(value):
    if isinstance(value, dict):
        return DictionaryObject({NameObject(key): to_pdf_object(item) for key, item in value.items()})
    if isinstance(value, list):
        return ArrayObject(map(to_pdf_object, value))
    if isinstance(value, str):
        return NameObject(value) if value.startswith("/") else TextStringObject(value)
    return NumberObject(value)


def build_pdf(*streams, annotations=()):
    """One page for each content stream. The annotations are on the first."""
    writer = PdfWriter()
    for operators in streams:
        page = writer.add_blank_page(600, 800)
        font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
        page[NameObject("/Resources")] = to_pdf_object({"/Font": {"/F": font}})
        stream = DecodedStreamObject()
        stream.set_data(operators.encode())
        page.replace_contents(stream)
    for annotation in annotations:
        writer.add_annotation(0, to_pdf_object(annotation))
    content = io.BytesIO()
    writer.write(content)
    return content.getvalue()


DOCX_BODY = """<w:p><w:r><w:t>The café opens at nine.</w:t></w:r></w:p>
<w:p><w:r><w:t>It has </w:t></w:r><w:del><w:r><w:delText>10</w:delText></w:r></w:del>
<w:ins><w:r><w:t>1</w:t></w:r></w:ins><w:r><w:t>2 tables.</w:t></w:r></w:p>"""
DECLARED_PAGE = '<meta charset="iso-8859-1"><p>The café opens at nine.<p>It has 12 tables.'
EQUIVALENT_FILES = {
    "tracked.docx": lambda: build_docx(DOCX_BODY),
    "declared.html": lambda: DECLARED_PAGE.encode("cp1252"),
    "converted.html": DECLARED_PAGE.encode,
    "joined.html": lambda: PAGE.replace("<!-- note -->", "</body></html><html><body>").encode(),
    "encrypted.pdf": lambda: make_pdf(*TEXT.split("\n\n"), password=""),
    "plain.txt": TEXT.encode,
    "decomposed.txt": TEXT.replace("é", "e\u0301").encode,
    "windows.md": lambda: f"{TEXT}\n".replace("\n", " \r\n").encode("utf-8-sig"),
    "notepad.txt": lambda: TEXT.encode("utf-16"),
    "page.HTM": PAGE.encode,
    "saved": lambda: PAGE[PAGE.index("<html") :].encode(),
    "unclosed.html": lambda: ("<font>" * 300 + PAGE).encode(),
    "pages.pdf": lambda: make_pdf(*TEXT.split("\n\n")),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_every_form_gives_the_same_text(tmp_path, name):
    (tmp_path / name).write_bytes(EQUIVALENT_FILES[name]())
    assert read_document(tmp_path / name) == TEXT


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("10<sup>3</sup> mg, 10<sup>-3</sup> g, 2<sup>n+1</sup>", "10^3 mg, 10^-3 g, 2^(n+1)"),
        ('1924<sup><a href="#n">1</a></sup>, 1925<sup>[2]</sup>, 1926<a href="#n">3</a>', "1924^1, 1925[2], 1926 3"),
        ('10<span style="vertical-align: super">3</span>', "10^3"),
        ("<math><msup><mn>10</mn><mn>3</mn></msup><mo>+</mo><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", "10^3+1/2"),
        ("H<sub>2</sub>O, 101<sub>2</sub>, log<sub>2</sub>8, the 1<sup>st</sup>", "H2O, 101_2, log2 8, the 1st"),
        ('<del>$50</del><ins>$40</ins> <s>9</s>8 <b style="text-decoration:line-through">7</b>6', "$40 8 6"),
        ('<span class="price">$5</span><span class="count">2</span>, <b>19</b><span>24</span>', "$5 2, 1924"),
        ("<select><option>1<option>2</select>", "1\n2"),
        (
            'Name:<input value="Ada"><input type="hidden" value="x"><input type="checkbox" checked>Paid',
            "Name: Ada [x] Paid",
        ),
        ("1<sup>2&#1;</sup>", "1^2"),
    ],
)
def test_html_markup_never_changes_a_number(html, expected):
    assert parse_document(html.encode(), "page.html") == expected


def test_html_keeps_the_indentation_of_code_and_the_column_of_each_cell():
    code = "if a:\n    if b:\n        c()\n    d()"
    assert parse_document(f"<pre>{code.replace('c()', '<b>c</b>()')}</pre>".encode(), "page.html") == code
    table = b"<table><tr><th>A<th>B<th>C<tr><td>1<td><td>3<tr><td> <td>2<td></table>"
    assert parse_document(table, "page.html") == "A  B  C\n1  -  3\n-  2"


def test_pdf_exponents_stay_apart():
    page = "BT /F 12 Tf 50 700 Td (Take 10) Tj /F 7 Tf 4 Ts (3) Tj /F 12 Tf 0 Ts ( mg) Tj ET"
    assert parse_document(build_pdf(page), "dose.pdf") == "Take 10^3 mg"


def test_pdf_form_values_follow_their_labels():
    page = "BT /F 12 Tf 50 700 Td (Name:) Tj ET BT /F 12 Tf 50 650 Td (City:) Tj ET"
    widget = {"/Subtype": "/Widget", "/FT": "/Tx"}
    annotations = [
        widget | {"/T": "f2", "/V": "Leeds", "/Rect": [100, 645, 200, 665]},
        widget | {"/T": "f1", "/V": "Ada", "/Rect": [100, 695, 200, 715]},
        widget | {"/T": "blank", "/Rect": [300, 695, 400, 715]},
        widget | {"/FT": "/Btn", "/T": "Paid", "/V": "/Yes", "/Rect": [100, 600, 110, 610]},
        {"/Subtype": "/FreeText", "/Contents": "Typed on.", "/Rect": [100, 500, 200, 520]},
    ]
    text = parse_document(build_pdf(page, annotations=annotations), "form.pdf")
    assert text == "Name: Ada\nCity: Leeds\nPaid: Yes\nTyped on."


def test_scanned_pages_are_an_error_unless_allowed_and_blank_pages_are_not():
    image = "BI /W 1 /H 1 /BPC 8 /CS /G ID x EI "
    content = build_pdf("BT /F 12 Tf (Cover) Tj ET", image, "q Q", image)
    with pytest.raises(CtxToLoraError, match=r"2 of its 4 pages \(2, 4\).*--skip-scanned-pages"):
        parse_document(content, "report.pdf")
    assert parse_document(content, "report.pdf", skip_scanned_pages=True) == "Cover"


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(make_pdf("Piped in."))))
    assert read_document("-") == "Piped in."


REFUSED = {
    "blank.txt": (lambda: b" \n", "is empty"),
    "blank.pdf": (lambda: b"", "is empty"),
    "blank.html": (lambda: b"<!-- nothing -->", "is empty"),
    "script.html": (lambda: b"<script>render()</script>", "is empty"),
    "latin.txt": (lambda: TEXT.encode("cp1252"), "not UTF-8"),
    "cut.docx": (lambda: build_docx("")[:100], "as a Word document"),
    "bomb.docx": (lambda: build_docx("<w:p/>" * 10_000), "over the limit"),
    "undeclared.html": (lambda: f"<p>{TEXT}".encode("cp1252"), "not UTF-8"),
    "scan.pdf": (lambda: make_pdf(""), "OCR"),
    "locked.pdf": (lambda: make_pdf("Text", password="x"), "password"),
    "cut.pdf": (lambda: make_pdf("Text")[:200], "Cannot read the PDF"),
    "deep.html": (lambda: b"<div>" * 5000 + b"Text", "nested too deeply"),
    "large.txt": (lambda: b"a" * 50_001, "over the limit"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, monkeypatch, name):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_BYTES", 50_000)
    content, cause = REFUSED[name]
    (tmp_path / name).write_bytes(content())
    with pytest.raises(CtxToLoraError, match=cause) as caught:
        read_document(tmp_path / name)
    assert name in str(caught.value)
