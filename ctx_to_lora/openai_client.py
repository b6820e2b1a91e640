"""The client for OpenAI-compatible servers, such as vLLM, llama.cpp and our own."""

import json
import logging
import os
import random
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property
from typing import Any, Self, TypeVar

import httpx

from ctx_to_lora.errors import CtxToLoraError, require

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

# Not OPENAI_API_KEY: a key set for another purpose must not be sent to an arbitrary server.
KEY_VARIABLE = "CTX_TO_LORA_API_KEY"
FIRST_WAIT_S = 0.5
LONGEST_WAIT_S = 120.0
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
_UNSUPPORTED_PARAMETER = re.compile(r"Unsupported (?:parameter|value): '(max_tokens|temperature|top_p)'")
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "0.0.0.0", "::1")


class EndpointError(CtxToLoraError):
    """A failed request. `status` is the HTTP status code, or None if there was no response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Reply:
    """The first choice of a chat completion. Fields that the server omitted are None."""

    text: str
    finish_reason: str | None
    prompt_tokens: int | None
    completion_tokens: int | None
    logprobs: list[dict[str, Any]] | None  # one entry per token, in the server's format


class Endpoint:
    """A thread-safe client. Redirects are not followed, so prompts and the key are sent only to `url`.

    Args:
        url: The API root. /v1 is appended to a URL without a path.
        model: The model to request. The default is the server's only model.
        key_variable: The environment variable that contains the API key. With None, no key is sent.
        timeout_s: The request timeout, in seconds.
        retries: The number of retries, with exponential backoff, after a timeout, a lost connection or a transient
            status code. A Retry-After header delays every thread.
    """

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        key_variable: str | None = KEY_VARIABLE,
        timeout_s: float = 120.0,
        retries: int = 5,
    ) -> None:
        root = _parse_api_root(url)
        key = os.environ.get(key_variable, "").strip() if key_variable else ""
        require(key or key_variable in (None, KEY_VARIABLE), f"The environment variable {key_variable} is not set.")
        require(key.isascii() and key.isprintable(), f"{key_variable} holds characters that no key has. Set it again.")
        require(timeout_s > 0, f"The time-out is {timeout_s} s; it must be above zero.")
        require(retries >= 0, f"The number of retries is {retries}; it must be zero or more.")
        self.url = str(root).rstrip("/")
        self._model = model
        self._key = key
        self._key_variable = key_variable
        self._timeout_s = timeout_s
        self._retries = retries
        self._not_before = 0.0
        self._unsupported: frozenset[str] = frozenset()  # parameters that the server has rejected
        self._client = httpx.Client(
            base_url=root,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=timeout_s,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=root.host not in _LOCAL_HOSTS,  # never send localhost requests through a proxy
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    @cached_property
    def model(self) -> str:
        """The `model` argument, or else the server's only model."""
        names = [self._model] if self._model else self.list_models()
        require(len(names) == 1, f"{self.url} has {len(names)} models. Name one: {', '.join(names[:10])}")
        return names[0]

    def list_models(self) -> list[str]:
        listing = self.send_request("GET", "models")
        try:
            return [str(entry["id"]) for entry in listing["data"]]
        except (KeyError, TypeError) as error:
            raise self._build_format_error(listing) from error

    def complete_chat(self, messages: Sequence[Mapping[str, Any]], **body: Any) -> Reply:
        reply = self._parse(self._send_chat(messages, body).content)
        try:
            choice = reply["choices"][0]
            usage = reply.get("usage") or {}
            text = choice["message"].get("content") or ""
            return Reply(
                text.encode(errors="replace").decode(),  # JSON can encode a lone surrogate
                choice.get("finish_reason"),
                usage.get("prompt_tokens"),
                usage.get("completion_tokens"),
                (choice.get("logprobs") or {}).get("content"),
            )
        except (LookupError, TypeError, AttributeError) as error:
            raise self._build_format_error(reply) from error

    def stream_chat(self, messages: Sequence[Mapping[str, Any]], **body: Any) -> Iterator[dict[str, Any]]:
        """Yield the chunks of a streamed chat completion. A failure after the stream has started is not retried."""
        with closing(self._send_chat(messages, {**body, "stream": True})) as response:
            ended = False
            partial_line = b""
            try:
                for block in response.iter_bytes():  # not iter_lines, which also splits at a text's U+2028
                    *lines, partial_line = (partial_line + block).split(b"\n")
                    for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                        if not (ended := data == b"[DONE]"):
                            yield self._parse(data)
            except httpx.RequestError as error:
                raise self._build_connection_error(error) from error
            if not ended:
                raise EndpointError(f"The stream from {self.url} broke off. Look at the server's log.")

    def send_request(self, method: str, path: str, body: Any = None) -> dict[str, Any]:
        """Send a request to `path`, relative to the API root, and return the JSON response."""
        return self._parse(self._send(method, path, body).content or b"{}")

    def _send_chat(self, messages: Sequence[Mapping[str, Any]], body: dict[str, Any]) -> httpx.Response:
        """OpenAI's reasoning models reject parameters that other servers need. Rename or omit each once rejected."""
        while True:
            sent = {name: value for name, value in body.items() if name not in self._unsupported}
            if "max_tokens" in body.keys() - sent.keys():
                sent["max_completion_tokens"] = body["max_tokens"]
            sent |= {"model": body.get("model") or self.model, "messages": list(messages)}
            try:
                return self._send("POST", "chat/completions", sent, stream=bool(body.get("stream")))
            except EndpointError as error:
                match = _UNSUPPORTED_PARAMETER.search(str(error))
                if error.status != 400 or not match or match[1] not in sent:
                    raise
                if match[1] not in ("max_tokens", *self._unsupported):
                    log.warning("%s rejects %s=%s, so its own default applies.", self.url, match[1], sent[match[1]])
                self._unsupported |= {match[1]}

    def _send(self, method: str, path: str, body: Any, stream: bool = False) -> httpx.Response:
        # A server may drop its connection after a stream without saying so, and the next request on it would fail.
        headers = {"Connection": "close"} if stream else {}
        request = self._client.build_request(method, path, json=body, headers=headers)
        attempt = 0
        while True:
            while (wait_s := self._not_before - time.monotonic()) > 0:
                time.sleep(wait_s)
            try:
                response = self._client.send(request, stream=stream)
                if response.is_success:
                    return response
                response.read()
            except httpx.RequestError as error:
                failure = self._build_connection_error(error)
            else:
                failure = self._build_status_error(response)
                retry_after_s = _parse_retry_after(response)
                if failure.status not in _RETRYABLE_STATUSES or retry_after_s > LONGEST_WAIT_S:
                    raise failure
                if attempt < self._retries:
                    self._not_before = max(self._not_before, time.monotonic() + retry_after_s)
            if attempt == self._retries:
                raise failure
            time.sleep(min(FIRST_WAIT_S * 2**attempt, LONGEST_WAIT_S) * random.uniform(0.5, 1))
            attempt += 1

    def _parse(self, content: bytes) -> dict[str, Any]:
        try:
            parsed = json.loads(content)
        except ValueError as error:
            raise self._build_format_error(content.decode(errors="replace")) from error
        if not isinstance(parsed, dict):
            raise self._build_format_error(parsed)
        if parsed.get("error"):
            raise EndpointError(f"{self.url} reported an error: {self._format_excerpt(parsed['error'])}")
        return parsed

    def _build_status_error(self, response: httpx.Response) -> EndpointError:
        key = f"Put a valid key in the environment variable {self._key_variable}." if self._key_variable else ""
        remedies = {
            401: key,
            403: "Check that the key may use this model and these options." if self._key else key,
            404: "Check the URL and the model's name.",
            429: "Go on later, or more slowly.",
        }
        status = response.status_code
        remedy = "Redirects are not followed: give the final URL." if 300 <= status < 400 else remedies.get(status, "")
        return EndpointError(
            f"{self.url} replied {status}: {self._format_excerpt(response.text)} {remedy}".strip(), status
        )

    def _build_connection_error(self, error: httpx.RequestError) -> EndpointError:
        if isinstance(error, httpx.TimeoutException):
            return EndpointError(f"{self.url} was silent for {self._timeout_s:g} s. Raise the time-out, or send less.")
        return EndpointError(
            f"No reply from {self.url} ({self._format_excerpt(error)}). Check that the server is running."
        )

    def _build_format_error(self, reply: object) -> EndpointError:
        return EndpointError(
            f"{self.url} did not reply as the OpenAI API does: {self._format_excerpt(reply)} Check the URL."
        )

    def _format_excerpt(self, content: object) -> str:
        """Return one short, printable line with the API key redacted, because servers echo a rejected key."""
        text = str(content).replace(self._key, "<key>") if self._key else str(content)
        return "".join(filter(str.isprintable, " ".join(text[:300].split())))


def map_concurrently(function: Callable[[Item], Result], items: Iterable[Item], concurrency: int) -> Iterator[Result]:
    """Like `map`, with at most `concurrency` concurrent calls. A failure or Ctrl-C cancels the pending calls."""
    require(concurrency > 0, f"The concurrency is {concurrency}; it must be above zero.")
    pool = ThreadPoolExecutor(concurrency)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 16 * concurrency:  # enough queued calls that a slow one leaves no thread idle
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _parse_api_root(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise CtxToLoraError(f"The server's URL is malformed ({error}). Write it as http://localhost:8000") from error
    require(not parsed.userinfo and not parsed.query, f"Give the server's URL alone, and its key in {KEY_VARIABLE}.")
    require(parsed.scheme in ("http", "https") and parsed.host, f"{url} is no URL. Write it as http://localhost:8000")
    return parsed.copy_with(path=parsed.path.rstrip("/").removesuffix("/chat/completions") or "/v1")


def _parse_retry_after(response: httpx.Response) -> float:
    """The header holds seconds or a date."""
    value = response.headers.get("Retry-After", "0")
    try:
        return max(0.0, float(value))
    except ValueError:
        date = parsedate_tz(value)
        return mktime_tz(date) - time.time() if date else 0.0
