"""Injects a script into the page before Gradio's scripts. Gradio's `head` option runs too late."""

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class EarlyScript:
    def __init__(self, app: ASGIApp, pages: tuple[str, ...], source: str) -> None:
        self._app, self._pages = app, pages
        self._head = f'<head><script src="{source}"></script>'.encode("ascii")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] not in self._pages:
            return await self._app(scope, receive, send)
        del MutableHeaders(scope=scope)["accept-encoding"]  # so that the page is not compressed

        async def send_with_script(message: Message) -> None:
            if message["type"] == "http.response.start":
                del MutableHeaders(scope=message)["content-length"]
            elif message["type"] == "http.response.body":
                message["body"] = message.get("body", b"").replace(b"<head>", self._head, 1)
            await send(message)

        return await self._app(scope, receive, send_with_script)
