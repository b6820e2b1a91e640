import shutil
import zipfile

import pytest
from playwright.sync_api import expect, sync_playwright

from ctx_to_lora.serve.detokenizer import Detokenizer
from tests.serve.servers import DOCUMENTS, QUESTION, run_scripted_server, run_server, wait_until
from tests.test_documents import make_pdf

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


@pytest.fixture
def server(tiny, tmp_path, page):
    """An empty server, with its page open."""
    with run_server(tiny, tmp_path / "store") as running:
        page.goto(running.url)
        wait_until_idle(page)
        yield running


def wait_until_idle(page):
    expect(page.locator("#ask")).to_be_enabled()


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()
    wait_until_idle(page)
    return page.get_by_role("status").text_content()


def add_text(page, text, name=""):
    page.get_by_label("Or paste text").fill(text)
    page.get_by_label("Name", exact=True).fill(name)
    return click_button(page, "Add")


def ask_question(page, question=QUESTION):
    page.get_by_label("Question").fill(question)
    click_button(page, "Ask")
    return [page.locator(side).text_content().removesuffix(" …") for side in ("#with", "#without")]


def drop_file(page, name, content):
    create_transfer = """([name, bytes]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], name));
        return transfer;
    }"""
    page.dispatch_event("#text", "drop", {"dataTransfer": page.evaluate_handle(create_transfer, [name, list(content)])})
    wait_until_idle(page)
    return page.get_by_role("status").text_content()


def read_stored_texts(server):
    store = server.service.store
    return {record.name: store.read_text(record) for record in store.documents}


def test_pasted_text_is_answered_with_and_without_its_adapter(page, server):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.reload()
    wait_until_idle(page)
    page.get_by_label("Or paste text").fill(DOCUMENTS[0])
    answers = ask_question(page)
    [record] = server.service.store.documents
    assert answers == [server.generate_texts(model, max_tokens=128)[0] for model in (record.id, "base")]
    assert answers[0] != answers[1]
    assert all(url.startswith(server.url) for url in urls)


def test_documents_survive_a_reload_and_actions_apply_to_the_selected_one(page, server):
    add_text(page, DOCUMENTS[0], "Team")
    add_text(page, DOCUMENTS[1], "River")
    team, river = server.service.store.documents
    page.get_by_role("radio", name="Team").check()
    page.reload()
    expect(page.get_by_role("heading", name="Team")).to_be_visible()
    assert ask_question(page)[0] == server.generate_texts(team.id, max_tokens=128)[0]

    page.get_by_role("radio", name="River").check()
    expect(page.locator("#with")).to_be_empty()
    with page.expect_download() as download, page.expect_request(f"**/{river.id}/adapter"):
        click_button(page, "Download the adapter")
    assert download.value.suggested_filename == "River.adapter.zip"
    assert "adapter_config.json" in zipfile.ZipFile(download.value.path()).namelist()

    page.once("dialog", lambda dialog: dialog.dismiss())
    click_button(page, "Delete")
    assert server.service.store.documents == [team, river]
    page.once("dialog", lambda dialog: dialog.accept())
    assert click_button(page, "Delete") == "Deleted “River” from the server."
    assert server.service.store.documents == [team]
    expect(page.get_by_role("button", name="Delete")).to_be_hidden()


def test_the_same_text_is_stored_once_and_another_clients_copy_is_reported(page, server):
    add_text(page, DOCUMENTS[0], "First")
    page.reload()
    wait_until_idle(page)
    assert "already has this text, as “First”" in add_text(page, DOCUMENTS[0] + "\n", "Second")
    assert list(read_stored_texts(server)) == ["First"]
    server.add(DOCUMENTS[0], name="Copy")
    page.once("dialog", lambda dialog: dialog.accept())
    assert "“Copy” still has the same text" in click_button(page, "Delete")


def test_files_go_to_the_servers_parser_and_never_change_typed_text(page, server, tmp_path):
    page.get_by_label("Or paste text").fill("Typed text")
    drop_file(page, "page.html", "<p>Café <b>open</b>".encode("utf-16"))
    drop_file(page, "paper.pdf", make_pdf("The river runs."))
    assert "empty.txt is empty" in drop_file(page, "empty.txt", b"")
    assert read_stored_texts(server) == {"page.html": "Café open", "paper.pdf": "The river runs."}
    expect(page.get_by_label("Or paste text")).to_have_value("Typed text")

    for text in ("First draft", "Second draft"):
        (tmp_path / "notes.md").write_text(text)
        page.get_by_label("Add files").set_input_files(tmp_path / "notes.md")
        wait_until_idle(page)
        assert read_stored_texts(server)["notes.md"] == text
        expect(page.get_by_label("Add files")).to_have_value("")


def test_errors_are_readable_and_are_cleared(page, server):
    status = page.get_by_role("status")
    ask_question(page)
    expect(status).to_have_text("Add a document, or select one.")
    add_text(page, DOCUMENTS[0])
    ask_question(page, "  ")
    expect(status).to_have_text("Type a question first.")
    assert server.read_metric("requests_total", route="/v1/chat/completions") == 0

    page.route("**/completions", lambda route: route.abort())
    ask_question(page)
    expect(status).to_contain_text("connection to the server failed")
    page.route("**/completions", lambda route: route.fulfill(status=502, body="<html>"))
    ask_question(page)
    expect(status).to_have_text("The server replied with status 502.")
    page.unroute("**/completions")
    page.get_by_label("Question").fill("Why?")
    expect(status).to_be_empty()

    server.service.delete_document(server.service.store.documents[0].id)
    ask_question(page)
    expect(status).to_have_text("That document is no longer on the server.")
    expect(page.get_by_role("radio")).to_have_count(0)


def test_cancel_ends_the_request_on_the_server(page, server, steps):
    add_text(page, DOCUMENTS[0])
    steps.go.clear()
    page.get_by_label("Question").fill(QUESTION)
    page.get_by_role("button", name="Ask").click()
    wait_until(lambda: server.read_metric("open_requests") == 2)
    assert click_button(page, "Cancel") == "Cancelled."
    wait_until(lambda: server.read_metric("requests_total", status="499") == 2)
    steps.go.set()
    assert all(ask_question(page))


def test_it_asks_for_a_key_and_text_stays_text(page, tiny, tmp_path, monkeypatch):
    def emit_markup(detokenizer, token, last):
        detokenizer.stopped = True
        return MARKUP

    monkeypatch.setattr(Detokenizer, "add", emit_markup)
    with run_server(tiny, tmp_path, key="right") as server:
        page.goto(server.url)
        expect(page.get_by_role("status")).to_have_text("Enter the server's API key.")
        for key, expected in {"wrong": "That API key is not the server's.", "right": ""}.items():
            page.get_by_label("API key").fill(key)
            assert click_button(page, "Use key") == expected
        assert MARKUP in add_text(page, MARKUP, MARKUP)
        assert ask_question(page, MARKUP) == [MARKUP, MARKUP]
        assert page.locator("img, b").count() == 0 and page.title() == "ctx-to-lora"


def test_a_page_of_another_origin_cannot_add_a_document(page, served):
    before = served.read_metric("documents"), served.read_metric("requests_total", status="403")
    with run_scripted_server(None) as elsewhere:
        page.goto(elsewhere)
        send = """url => fetch(url, {method: "POST", mode: "no-cors", body: '{"text": "Hello"}'}).catch(() => {})"""
        page.evaluate(send, f"{served.url}/v1/documents")
    assert (served.read_metric("documents"), served.read_metric("requests_total", status="403") - 1) == before
