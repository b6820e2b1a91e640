"""Middleware for every request: authentication, size and concurrency limits, and disconnect detection."""

import ipaddress
import logging
import re
import secrets
import time
from collections.abc import Collection

import anyio
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ctx_to_lora.serve.config import Limits
from ctx_to_lora.serve.metrics import Metrics
from ctx_to_lora.serve.protocol import FILES_ROUTE, ApiError, build_server_error

log = logging.getLogger(__name__)

BODY_SECONDS = 60.0  # the body read timeout, so that a stalled upload does not hold a request slot
CLIENT_DISCONNECTED = 499
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class RequestGuard:
    """ASGI middleware. The `public` paths hold no data, and need no key."""

    def __init__(
        self, app: ASGIApp, limits: Limits, metrics: Metrics, key: str | None, public: Collection[str]
    ) -> None:
        self._app = app
        self._limits = limits
        self._metrics = metrics
        self._key = key
        self._public = public
        self._open_requests = 0
        metrics.open_requests.set_function(lambda: self._open_requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        status = CLIENT_DISCONNECTED
        begun = False
        ended = False

        async def send_reply(message: Message) -> None:
            nonlocal status, begun, ended
            if message["type"] == "http.response.start":
                status = message["status"]
                begun = True
                MutableHeaders(scope=message).update(_HEADERS)
            else:
                ended = not message.get("more_body")
            await send(message)

        counts_toward_limit = scope["method"] == "POST"
        self._open_requests += counts_toward_limit
        try:
            self._require_allowed(scope)
            if counts_toward_limit and self._open_requests > (limit := self._limits.max_requests):
                raise ApiError(429, "server_busy", f"The server has its limit of {limit} requests. Try again soon.")
            await self._serve(scope, await self._read_body(Request(scope, receive)), receive, send_reply)
        except ClientDisconnect:
            pass
        except ApiError as error:
            await error.response(scope, receive, send_reply)
        except Exception:
            log.exception("A request failed")
            if not begun:
                await build_server_error().response(scope, receive, send_reply)
        finally:
            self._open_requests -= counts_toward_limit
            route = getattr(scope.get("route"), "path", "none")
            self._metrics.requests.labels(route, status if ended else CLIENT_DISCONNECTED).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - start)

    def _require_allowed(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host = headers.get("host", "localhost")
        # DNS rebinding: any site can resolve its name to this host and become same-origin. Only a key would stop it.
        if not self._key and not is_loopback(re.sub(r":\d+$", "", host)):
            raise ApiError(403, "forbidden_host", "Call this server as localhost, or start it with an API key.")
        if scope["path"] in self._public:
            return
        if "sec-fetch-site" in headers:
            same_origin = headers["sec-fetch-site"] in ("same-origin", "none")
        else:
            same_origin = headers.get("origin", f"://{host}").endswith(f"://{host}")
        if not same_origin:
            raise ApiError(403, "forbidden_origin", "Pages of other origins may not call this server.")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), self._key.encode())
        ):
            raise ApiError(401, "invalid_api_key", "Send the server's API key as `Authorization: Bearer KEY`.")

    async def _read_body(self, request: Request) -> bytes:
        limit = self._limits.max_file_bytes if request.scope["path"] == FILES_ROUTE else self._limits.max_body_bytes
        body = bytearray()
        too_large = (413, "request_too_large", f"The request is over the limit of {limit} bytes. Send less.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(*too_large)
        with anyio.move_on_after(BODY_SECONDS):
            async for block in request.stream():
                body += block
                if len(body) > limit:
                    raise ApiError(*too_large)
            return bytes(body)
        raise ApiError(408, "request_timeout", f"The request did not arrive within {BODY_SECONDS:g} s. Send it again.")

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the route, and cancel it if the client disconnects."""
        unread = [{"type": "http.request", "body": body}]

        async def replay_body() -> Message:
            if not unread:
                await anyio.sleep_forever()
            return unread.pop()

        async def watch_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch_disconnect)
            await self._app(scope, replay_body, send)
            tasks.cancel_scope.cancel()
