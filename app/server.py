"""The server: the API and the page on one port."""

import argparse
import asyncio
import errno
import logging
import os
import secrets
import signal
import socket
import threading
import webbrowser
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp

from app import api, console
from app.access import Guard, is_loopback, origin_of
from app.api import errors
from app.job import Failed
from app.model_choice import ModelChoice
from app.ui import page, storage
from app.worker import Worker
from model import ModelError

DEFAULT_PORT = 7860
_PORTS_TRIED = 50


def build(worker: Worker, key: str | None, origins: Collection[str] = ()) -> ASGIApp:
    application = FastAPI(openapi_url=None)

    @application.exception_handler(ModelError)
    @application.exception_handler(Failed)
    async def refuse(request: Request, error: Exception) -> Response:
        return errors.refusal(error)

    @application.exception_handler(HTTPException)
    async def refuse_http(request: Request, error: HTTPException) -> Response:
        return errors.error_response(error.status_code, error.detail)

    application.include_router(api.routes(worker))  # before the page, which matches every path
    page.mount(application, worker)
    return Guard(application, key, origins)


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port < 65536:
        raise ModelError("The port must lie between 0 and 65535.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for attempt in range(port, min(port + _PORTS_TRIED, 65536)):
        try:
            listener = socket.create_server((host, attempt), family=family)
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES, 10013):  # 10013: reserved by Windows
                continue
            raise ModelError(f"Cannot listen on {host}: {error.strerror}. Check --host.") from None
        if attempt != port:
            console.tell(f"Note: Port {port} is taken; using {attempt}.")
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    raise ModelError(f"Port {port} and those after it are taken. Give another --port.")


def _is_a_fault(record: logging.LogRecord) -> bool:
    """Filters out uvicorn's errors for streams that were dropped as unread or ended by Ctrl-C."""
    cut_off = record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError)
    return not cut_off and "without completing response" not in str(record.msg)


def serve(args: argparse.Namespace) -> int:
    if args.api_key and not (args.api_key.isascii() and args.api_key.isprintable()):
        raise ModelError("The key must fit in an HTTP header. Use Latin letters and digits.")
    origins = list(map(origin_of, args.allow_origin))
    listener = listen(args.host, DEFAULT_PORT if args.port is None else args.port)
    address, port = listener.getsockname()[:2]
    key = args.api_key or (None if is_loopback(address) else secrets.token_urlsafe(18))
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
    link = f"{url}?key={quote(key)}" if key else url

    if "*" in origins and not key:
        listener.close()
        raise ModelError("--allow-origin * lets every site in. Name the site, or add --api-key.")
    if "null" in origins and not key:
        console.tell("Note: Any site can pass itself off as null. To keep them out, add --api-key.")

    worker = Worker(storage.remember_model)
    config = uvicorn.Config(
        build(worker, key, origins), log_level="error", timeout_graceful_shutdown=2, ws="none"
    )
    logging.getLogger("uvicorn.error").addFilter(_is_a_fault)
    worker.load(ModelChoice.from_flags(args))
    console.tell(f"Solotron is at {url if args.api_key else link} (Ctrl-C stops it)")
    if key and not args.api_key:
        console.tell(f"Access key: {key}")
    if not args.no_browser:
        threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()

    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again once it has stopped
    code = 130
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
        code = 0
    if not worker.close():  # a load cannot be interrupted, and nothing is left to save
        os._exit(code)
    return code
