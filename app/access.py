"""Who may use the server, decided before any route sees a request."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app import api, console
from app.api.errors import error_response
from model import ModelError

MAX_BODY_BYTES = 40 << 20
_MOST_TOLD = 10
_TOO_LARGE = f"The request is past the limit of {MAX_BODY_BYTES >> 20} MiB. Send less at once."
# Gradio's other routes serve files and relay other sites.
_GRADIO_NEEDS = re.compile(
    r"queue/(join|data)|upload|upload_progress|heartbeat/[\w-]+|info/?|app_id"
)
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"
_SIGN_IN = Path(__file__).with_name("ui") / "static" / "sign_in.html"


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def origin_of(site: str) -> str:
    """Returns the Origin header that a browser sends for any URL on `site`."""
    if site in ("*", "null"):
        return site
    try:
        parts = urlsplit(site.strip().lower())
        usual = {"http": 80, "https": 443}.get(parts.scheme)
        if parts.scheme and parts.hostname and parts.scheme != "file" and "*" not in site:
            host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
            port = "" if parts.port in (None, usual) else f":{parts.port}"
            return f"{parts.scheme}://{host.encode('idna').decode()}{port}"
    except ValueError:
        pass
    raise ModelError(
        f"{site!r} is not a site's address. Give --allow-origin one like http://localhost:8000, "
        "or null for a page that is opened from a file."
    )


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode(errors="replace"))


class Guard:
    """ASGI middleware that checks each request's host, origin, key and size.

    Without a key, only this machine's pages and programs are let in. Pages of the sites in
    `origins` may use the API and nothing else.
    """

    def __init__(self, app: ASGIApp, key: str | None, origins: Collection[str] = ()) -> None:
        self._app, self._key, self._origins = app, key, origins
        self._refused: set[str] = set()
        self._for_guests = CORSMiddleware(
            partial(self._serve, guest=True),
            allow_origins=["*"] if "*" in origins else list(origins),
            allow_methods=["GET", "POST", "PUT"],
            allow_headers=["*"],
            allow_private_network=True,
        )
        self._pass = hashlib.sha256(f"solotron {key}".encode(errors="replace")).hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        origin = Request(scope).headers.get("origin")
        invited = origin is not None and (origin in self._origins or "*" in self._origins)
        if invited and api.PATHS.fullmatch(scope["path"]):
            return await self._for_guests(scope, receive, send)
        return await self._serve(scope, receive, send, guest=False)

    async def _serve(self, scope: Scope, receive: Receive, send: Send, guest: bool) -> None:
        try:
            answer = self._answer(Request(scope), guest)
        except ValueError:
            answer = error_response(400, "The request's address or headers are malformed.")
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _POLICY
            await send(message)

        return await (answer or self._app)(scope, receive_within_limit, send_with_policy)

    def _answer(self, request: Request, guest: bool) -> Response | None:
        """Returns a refusal or a sign-in response, or None to pass the request on."""
        headers, path = request.headers, request.scope["path"]
        host = headers.get("host", "")
        if self._key is None and not is_loopback(urlsplit(f"//{host}").hostname or ""):
            return error_response(403, "This server answers only as localhost. Use 127.0.0.1.")
        opens_page = request.method == "GET" and path in ("/", "/ru", "/ru/")
        foreign = "origin" in headers and urlsplit(headers["origin"]).netloc != host
        linked = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not opens_page
        if (foreign or linked) and not guest:
            if foreign and api.PATHS.fullmatch(path):
                self._tell_of(headers["origin"])
            advice = "To let one use the API, start it with --allow-origin."
            return error_response(403, f"Pages of other sites may not use this server. {advice}")

        if self._key is not None and path != "/health":
            cookie = f"solotron_{self._pass[:6]}"  # cookies are shared by every port of a host
            if opens_page and _same(request.query_params.get("key", ""), self._key):
                return self._signed_in(RedirectResponse(path, 303), cookie)
            bearer = re.sub("(?i)^bearer +", "", headers.get("authorization", ""))
            if path == "/ui/key" and _same(bearer, self._key):
                return self._signed_in(Response(status_code=204), cookie)
            signed_in = not guest and _same(request.cookies.get(cookie, ""), self._pass)
            if opens_page and signed_in and "key" in request.query_params:
                return RedirectResponse(path, 303)
            if not (_same(bearer, self._key) or signed_in):
                if opens_page:
                    return HTMLResponse(_SIGN_IN.read_bytes(), 401)
                advice = "Send the key printed at start, as `Authorization: Bearer KEY`."
                return error_response(401, advice)

        _, gradio, route = path.partition("/gradio_api/")
        if gradio and not _GRADIO_NEEDS.fullmatch(route):
            return error_response(403, "This server hands out no files.")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return error_response(413, _TOO_LARGE)
        return None

    def _signed_in(self, response: Response, cookie: str) -> Response:
        response.set_cookie(cookie, self._pass, max_age=30 * 86400, httponly=True)
        return response

    def _tell_of(self, origin: str) -> None:
        """Reports a refused origin on the console, since a browser does not show the reason."""
        if origin not in self._refused and len(self._refused) < _MOST_TOLD:
            self._refused.add(origin)
            console.tell(
                f"Note: A page at {origin[:100]!r} was refused. If it is yours, add --allow-origin "
                "with that address."
            )
