import json
import threading
import time
from email.utils import formatdate

import pytest

from ctx_to_lora import openai_client as module
from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.openai_client import KEY_VARIABLE, Endpoint, EndpointError, Reply, map_concurrently
from tests.selfgen.mock_server import HANG_UP, build_completion, reply_in_sequence, run_mock_server

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(module, "FIRST_WAIT_S", 0.001)
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


def send_chat(server, **options):
    with Endpoint(server.url, **options) as endpoint:
        return endpoint.complete_chat(HELLO)


@pytest.mark.parametrize(
    ("given", "root"),
    [("", "/v1"), ("/", "/v1"), ("/v1/", "/v1"), ("/v1/chat/completions", "/v1"), ("/team/openai", "/team/openai")],
)
def test_a_chat_goes_to_the_only_model_under_the_root(given, root):
    with run_mock_server(reply_in_sequence(build_completion("Hi"))) as server, Endpoint(server.url + given) as endpoint:
        assert endpoint.complete_chat(HELLO, max_tokens=5) == Reply("Hi", "stop", 3, 2, None)
    assert server.seen[0].path == f"{root}/chat/completions"
    assert server.seen[0].body == {"model": "tiny", "messages": HELLO, "max_tokens": 5}


def test_one_of_several_models_must_be_named():
    with run_mock_server(reply_in_sequence(build_completion("Hi")), models=("a", "b")) as server:
        with pytest.raises(CtxToLoraError, match="Name one: a, b"):
            send_chat(server)
        send_chat(server, model="b")
    assert [request.body["model"] for request in server.seen] == ["b"]


@pytest.mark.parametrize(
    "url", ["localhost:8000", "ftp://localhost", "http://", "http://localhost:port", "http://me:pw@localhost"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(CtxToLoraError, match="URL") as caught:
        Endpoint(url)
    assert "pw" not in str(caught.value)


def test_only_the_named_key_is_sent(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "other")
    with run_mock_server(reply_in_sequence(build_completion("Hi"))) as server:
        send_chat(server)
        send_chat(server, key_variable="OPENAI_API_KEY")
        monkeypatch.setenv(KEY_VARIABLE, "own\n")
        send_chat(server)
        send_chat(server, key_variable=None)
        with pytest.raises(CtxToLoraError, match="NO_SUCH_KEY is not set"):
            send_chat(server, key_variable="NO_SUCH_KEY")
    assert [request.headers["Authorization"] for request in server.seen] == [None, "Bearer other", "Bearer own", None]


def test_a_rejected_key_is_not_retried_or_printed(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "sesame")
    with (
        run_mock_server(reply_in_sequence((401, b"Wrong key sesame\x1b[2J", {}))) as server,
        pytest.raises(EndpointError) as caught,
    ):
        send_chat(server)
    assert (caught.value.status, len(server.seen)) == (401, 1)
    assert KEY_VARIABLE in str(caught.value)
    assert "sesame" not in str(caught.value) and "\x1b" not in str(caught.value)


def test_nothing_goes_to_a_redirect_or_from_loopback_to_a_proxy(monkeypatch):
    with run_mock_server(reply_in_sequence(build_completion("Hi"))) as other:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", other.url)
        with (
            run_mock_server(reply_in_sequence((307, b"", {"Location": other.url}))) as server,
            pytest.raises(EndpointError, match="Redirects are not followed"),
        ):
            send_chat(server)
    assert not other.seen


def test_transient_failures_are_retried_up_to_the_limit():
    failures = [(503, b"loading", {}), HANG_UP, (429, b"", {}), (200, b"{", {"Content-Length": 99})]
    with run_mock_server(reply_in_sequence(*failures, build_completion("Hi"))) as server:
        assert send_chat(server, retries=4).text == "Hi"
    with (
        run_mock_server(reply_in_sequence((500, b"out of memory", {}))) as server,
        pytest.raises(EndpointError, match="memory"),
    ):
        send_chat(server, retries=2)
    assert len(server.seen) == 3


def test_an_unresponsive_server_times_out():
    done = threading.Event()
    with run_mock_server(lambda body: done.wait(30) and HANG_UP) as server:
        with pytest.raises(EndpointError, match=r"silent for 0\.05 s") as caught:
            send_chat(server, model="tiny", timeout_s=0.05, retries=1)
        done.set()
    assert caught.value.status is None


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_respected(as_date):
    wait = formatdate(time.time() + 1.6, usegmt=True) if as_date else "0.3"
    started = time.monotonic()
    with run_mock_server(reply_in_sequence((429, b"", {"Retry-After": wait}), build_completion("Hi"))) as server:
        assert send_chat(server).text == "Hi"
    assert server.seen[1].time - started >= 0.3


def test_a_wait_of_hours_is_reported_instead():
    with (
        run_mock_server(reply_in_sequence((429, b"quota", {"Retry-After": 7200}))) as server,
        pytest.raises(EndpointError) as caught,
    ):
        send_chat(server)
    assert (caught.value.status, len(server.seen)) == (429, 1)


@pytest.mark.parametrize(
    "reply",
    [b"<html>Sign in</html>", [], {}, {"choices": []}, {"choices": [{"message": {"content": 3}}]}, {"error": "no"}],
)
def test_a_reply_of_another_shape_is_an_error(reply):
    with run_mock_server(reply_in_sequence(reply)) as server, pytest.raises(EndpointError):
        send_chat(server)


def test_a_stream_gives_its_chunks_and_must_end_properly():
    chunks = [{"text": "a\u2028b"}, {"text": "c"}]
    events = ": alive\r\n\r\n" + "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n" for chunk in chunks)
    replies = reply_in_sequence((503, b"", {}), f"{events}data: [DONE]\n\n".encode(), events.encode())
    with run_mock_server(replies) as server, Endpoint(server.url) as endpoint:
        assert list(endpoint.stream_chat(HELLO)) == chunks
        with pytest.raises(EndpointError, match="broke off"):
            list(endpoint.stream_chat(HELLO))


def test_map_concurrently_keeps_order_and_limits_concurrency():
    running = set()
    counts = []
    together = threading.Barrier(3, timeout=30)

    def negate_value(value):
        running.add(value)
        together.wait()
        counts.append(len(running))
        running.remove(value)
        return -value

    assert list(map_concurrently(negate_value, range(90), 3)) == [-value for value in range(90)]
    assert max(counts) == 3


def test_map_concurrently_stops_at_a_failure():
    started = []
    with pytest.raises(ZeroDivisionError):
        list(map_concurrently(lambda value: started.append(value) or 1 / value, range(1000), 2))
    assert len(started) < 40
