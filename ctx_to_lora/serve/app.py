"""The HTTP routes and the uvicorn server."""

import errno
import socket
from dataclasses import asdict
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse

from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.openai_client import KEY_VARIABLE
from ctx_to_lora.serve.adapter_store import Record
from ctx_to_lora.serve.completion import ChatCompletionHandler
from ctx_to_lora.serve.middleware import RequestGuard, is_loopback
from ctx_to_lora.serve.protocol import FILES_ROUTE, ApiError, ChatRequest, DocumentRequest, FileOptions, parse_request
from ctx_to_lora.serve.service import Service

PAGE = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
DRAIN_SECONDS = 10  # the time allowed for in-flight requests after Ctrl-C
IDLE_SECONDS = 75  # longer than clients' keep-alive, so that a connection is not closed as they reuse it


def bind_socket(host: str, port: int, key: str | None) -> socket.socket:
    """Bind a socket for `create_server(...).run([socket])`. Call it before loading the model, to fail early."""
    require(
        key or is_loopback(host),
        f"Other machines could reach {host!r}. Put a key in the environment variable {KEY_VARIABLE}, or drop --host.",
    )
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise CtxToLoraError(f"Cannot listen on {host}, port {port} ({error}). Choose another --port.") from error
    return listener


def create_server(service: Service, key: str | None) -> uvicorn.Server:
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # the API docs page would load scripts from a CDN
    app.add_middleware(RequestGuard, service.limits, service.metrics, key, {*PAGE, "/health"})
    for kind in (CtxToLoraError, HTTPException, OSError):
        app.add_exception_handler(kind, _handle_error)
    for add_routes in (_add_chat_routes, _add_document_routes, _add_status_routes):
        add_routes(app.router, service)
    logging_options: dict[str, Any] = {"log_level": "warning", "access_log": False, "server_header": False}
    timeouts: dict[str, Any] = {"timeout_graceful_shutdown": DRAIN_SECONDS, "timeout_keep_alive": IDLE_SECONDS}
    return uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", **timeouts, **logging_options))


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response
    if isinstance(error, CtxToLoraError):
        return ApiError(400, "invalid_request", str(error)).response
    if isinstance(error, HTTPException):
        message = f"There is no such route for {request.method}. The API is under /v1."
        return ApiError(error.status_code, "unknown_route", message).response
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ApiError(507, "disk_full", "The server's disk is full. Delete some documents.").response
    raise error


def _add_chat_routes(routes: APIRouter, service: Service) -> None:
    def describe_models(names: list[str]) -> list[dict[str, Any]]:
        created = {record.id: record.created for record in service.store.documents}
        return [{"id": n, "object": "model", "created": created.get(n, 0), "owned_by": "ctx-to-lora"} for n in names]

    @routes.post("/v1/chat/completions")
    async def complete_chat(request: Request) -> Response:
        chat_request = parse_request(ChatRequest, await request.body())
        handler = await ChatCompletionHandler.from_request(service, chat_request)
        if chat_request.stream:
            return StreamingResponse(handler.stream_events(), media_type="text/event-stream")
        return JSONResponse(await handler.create_response())

    @routes.get("/v1/models")
    def list_models() -> Response:
        return JSONResponse({"object": "list", "data": describe_models(service.store.models)})

    @routes.get("/v1/models/{model}")
    def get_model(model: str) -> Response:
        service.store.require_model(model)
        return JSONResponse(describe_models([model])[0])


def _add_document_routes(routes: APIRouter, service: Service) -> None:
    store = service.store

    def format_record(record: Record) -> dict[str, Any]:
        return {**asdict(record), "retrieval": record.has_text, "object": "document"}

    @routes.post("/v1/documents")
    async def add_document(request: Request) -> Response:
        document = parse_request(DocumentRequest, await request.body())
        return JSONResponse(format_record(await service.add_document(document.text, document)))

    @routes.post(FILES_ROUTE)
    async def add_file(request: Request) -> Response:
        is_form = request.headers.get("content-type", "").startswith("multipart/")
        require(not is_form, "Send the file's bytes as the request body, not as a multipart form.")
        options = parse_request(FileOptions, dict(request.query_params))
        return JSONResponse(format_record(await service.add_file(await request.body(), options)))

    @routes.get("/v1/documents")
    def list_documents() -> Response:
        return JSONResponse({"object": "list", "data": list(map(format_record, store.documents))})

    @routes.get("/v1/documents/{document}")
    def get_document(document: str) -> Response:
        return JSONResponse(format_record(store.get_record(document)))

    @routes.get("/v1/documents/{document}/adapter")
    async def download_adapter(document: str) -> Response:
        headers = {"Content-Disposition": f'attachment; filename="{store.get_record(document).id}.zip"'}
        return Response(await service.archive_adapter(document), media_type="application/zip", headers=headers)

    @routes.delete("/v1/documents/{document}")
    def delete_document(document: str) -> Response:
        service.delete_document(document)
        return JSONResponse({"id": document, "object": "document", "deleted": True})


def _add_status_routes(routes: APIRouter, service: Service) -> None:
    @routes.get("/health")
    async def get_health() -> Response:
        alive = service.engine.is_alive
        return JSONResponse({"status": "ok" if alive else "failed"}, 200 if alive else 503)

    @routes.get("/metrics")
    def get_metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def get_page(request: Request) -> Response:
        name, media_type = PAGE[request.scope["route"].path]
        return FileResponse(Path(__file__).with_name("page") / name, media_type=media_type)

    for path in PAGE:
        routes.add_api_route(path, get_page)
