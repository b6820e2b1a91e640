import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ctx_to_lora import CtxToLoraError
from ctx_to_lora.cli.main import main
from ctx_to_lora.serve import middleware
from ctx_to_lora.serve.app import bind_socket
from ctx_to_lora.serve.protocol import ChatRequest
from tests.serve.servers import DOCUMENTS, QUESTION, build_user_messages, run_server, wait_until


def begin_request(served, path, body, length=None):
    """Send a request, and let the caller decide when to disconnect."""
    content = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", served.port), timeout=20)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def begin_chat(served, model="base", **body):
    body = {"model": model, "messages": build_user_messages(), "max_tokens": 1000, "ignore_eos": True, **body}
    return begin_request(served, "/v1/chat/completions", body)


def parse_error(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["code"]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_a_non_loopback_host_requires_a_key(host, capsys, monkeypatch):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("it went on to listen"))
    with pytest.raises(SystemExit):
        main(["serve", "--checkpoint", "unused", "--host", host])
    assert "CTX_TO_LORA_API_KEY" in capsys.readouterr().err


def test_a_port_in_use_is_reported(served):
    with pytest.raises(CtxToLoraError, match="another --port"):
        bind_socket("127.0.0.1", served.port, None)


def test_a_key_guards_everything_but_the_page_and_health(tiny, tmp_path):
    with run_server(tiny, tmp_path, key="right") as served:
        for path in ("/v1/models", "/v1/documents", "/metrics", "/nowhere"):
            assert parse_error(served.http.get(path)) == (401, "invalid_api_key")
        assert served.http.get("/v1/models", headers={"Authorization": "Bearer é".encode()}).status_code == 401
        assert served.http.get("/").status_code == served.http.get("/health").status_code == 200
        with pytest.raises(openai.AuthenticationError):
            served.create_openai_client("wrong").models.list()
        assert served.create_openai_client("right").models.list(extra_headers={"Host": "models.example"}).data


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://site.example"},
        {"Origin": "http://127.0.0.1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "site.example", "Origin": "http://site.example", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.site.example:8000"},
    ],
)
def test_other_web_origins_cannot_call_it(served, headers):
    before = served.read_metric("documents")
    for method in ("POST", "GET", "OPTIONS"):
        response = served.http.request(method, "/v1/documents", json={"text": "Hello"}, headers=headers)
        assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
    assert served.read_metric("documents") == before


@pytest.mark.parametrize("host", ["localhost:8000", "[::1]:8000", "[::1]", "127.0.0.1"])
def test_same_origin_requests_are_allowed(served, host):
    assert served.http.get("/v1/models", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200


@pytest.mark.parametrize("name", ["%2e%2e", "..%2f..", "store.json", "%00", "base", ".lock"])
def test_ids_cannot_name_paths(served, name):
    for method, path in [("GET", name), ("GET", f"{name}/adapter"), ("DELETE", name)]:
        assert parse_error(served.http.request(method, f"/v1/documents/{path}"))[0] == 404
    assert (served.service.store.directory / "store.json").exists()


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": -0.1}, "top_p"),
        ({"chat_template_kwargs": {"messages": 1}}, "messages"),
        ({"chat_template_kwargs": {"tone": "<|im_end|>"}}, "chat_template_kwargs.tone"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"n": 1000}, "n is over"),
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {"5": 100}}, "logit_bias"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ],
)
def test_a_bad_field_is_named(served, body, named):
    response = served.post_chat(**body)
    assert parse_error(response) == (400, "invalid_request") and named in response.json()["error"]["message"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/documents"])
def test_malformed_bodies_get_400(served, path):
    for content in (b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 10**5, b'{"text": "\\ud800"}', b'{"text": " "}'):
        assert parse_error(served.http.post(path, content=content))[0] == 400


def test_no_value_of_any_field_gives_a_server_error(served):
    values = [None, True, -1, 0, 2, 1e-320, 1e308, 2**64, float("nan"), "", "\0", "\ud800", [], [None], {}, {"a": []}]
    for name in [*ChatRequest.model_fields, "unknown"]:
        for value in values:
            body = {
                "model": "base",
                "messages": build_user_messages(),
                "max_completion_tokens": 1,
                "max_tokens": 1,
                name: value,
            }
            assert served.http.post("/v1/chat/completions", content=json.dumps(body)).status_code < 500, body


def test_requests_over_a_limit_get_413_or_429(tiny, tmp_path):
    limits = {"max_body_bytes": 500, "max_document_characters": 100, "max_documents": 1}
    with run_server(tiny, tmp_path, limits=limits) as served:
        assert parse_error(served.post_chat(messages=build_user_messages("a" * 500))) == (413, "request_too_large")
        assert parse_error(served.http.post("/v1/documents", content=iter([b" " * 300] * 2))) == (
            413,
            "request_too_large",
        )
        with begin_request(served, "/v1/documents", {}, length=10**12) as unsent:
            assert b" 413 " in unsent.recv(100)
        assert parse_error(served.http.post("/v1/documents", json={"text": "a" * 101})) == (413, "document_too_long")
        served.add("a" * 100)
        assert parse_error(served.http.post("/v1/documents", json={"text": "a"})) == (429, "too_many_documents")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("capacity", [{"max_rows": 1}, {"max_batch_tokens": 1500}])
def test_a_full_queue_gets_429_and_a_disconnect_frees_a_slot(tiny, tmp_path, steps, stream, capacity):
    with run_server(tiny, tmp_path, limits={"max_requests": 2, **capacity}) as served:
        steps.rows.clear()
        decoding = begin_chat(served, stream=stream)
        waiting = begin_chat(served, stream=stream)
        wait_until(lambda: len(steps.rows) > 5 and served.service.engine.scheduler.waiting)
        steps.go.clear()
        busy = served.post_chat()
        assert parse_error(busy) == (429, "server_busy") and busy.headers["Retry-After"]
        assert served.read_metric("waiting_requests") == served.read_metric("batch_rows") == max(steps.rows) == 1
        decoding.close()
        waiting.close()
        wait_until(lambda: served.read_metric("open_requests") == served.read_metric("waiting_requests") == 0)
        taken = len(steps.rows)
        steps.go.set()
        wait_until(lambda: served.read_metric("batch_rows") == served.read_metric("kv_cache_bytes") == 0)
        assert len(steps.rows) <= taken + 1 and served.read_metric("requests_total", status="499") == 2
        assert served.post_chat().status_code == 200


def test_a_stalled_request_body_times_out_and_frees_its_slot(served, monkeypatch):
    monkeypatch.setattr(middleware, "BODY_SECONDS", 0.05)
    with begin_request(served, "/v1/documents", {}, length=100) as stalled:
        assert b" 408 " in stalled.recv(100)


def test_a_document_whose_client_disconnected_is_not_stored(served, steps, monkeypatch):
    store = served.service.store
    add_text = store.add_text
    before = store.documents
    monkeypatch.setattr(store, "add_text", lambda *arguments: steps.go.wait(20) and add_text(*arguments))
    steps.go.clear()
    with begin_request(served, "/v1/documents", {"text": DOCUMENTS[0]}):
        wait_until(lambda: served.read_metric("open_requests") == 1)
    served.http.get("/health")  # by its reply, the server has seen the other connection close
    steps.go.set()
    wait_until(lambda: served.read_metric("open_requests") == 0)
    assert store.documents == before


def test_under_mixed_traffic_every_answer_is_its_own_documents(tiny, tmp_path):
    expected = tiny.generate([QUESTION] * 3, tiny.internalize(DOCUMENTS), max_new_tokens=6)
    assert len(set(expected)) == 3
    with run_server(tiny, tmp_path, limits={"max_passage_cache_bytes": 100_000, "max_rows": 4}) as served:
        added = [(served.add(text), which) for which, text in enumerate(DOCUMENTS)]
        deleted = set()

        def send_random_request(seed):
            rng = random.Random(seed)
            (name, which) = rng.choice(added)
            roll = rng.random()
            if roll < 0.15:
                added.append((served.add(DOCUMENTS[seed % 3]), seed % 3))
            elif roll < 0.22:
                deleted.add(name)
                assert served.http.delete(f"/v1/documents/{name}").status_code in (200, 404)
            elif roll < 0.35:
                with begin_chat(served, name, stream=True) as connection:
                    assert connection.recv(12).endswith((b"200", b"404"))
            elif (reply := served.post_chat(name)).is_success:
                assert reply.json()["choices"][0]["message"]["content"] == expected[which]
                return True
            else:
                assert reply.status_code == 404 and name in deleted

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(send_random_request, range(100))).count(True) > 20
        wait_until(lambda: served.read_metric("open_requests") == served.read_metric("kv_cache_bytes") == 0)
        assert served.read_metric("documents") == len(added) - len(deleted)
