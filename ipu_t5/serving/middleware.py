"""What every request passes through: the checks of its host, key and size, its cancellation, its metrics and log."""

from __future__ import annotations

import asyncio
import dataclasses
import secrets
import time
from typing import Collection

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ipu_t5.core.logging import log
from ipu_t5.serving.metrics import Metrics
from ipu_t5.serving.replies import error_reply

BODY_SECONDS = 60
STREAM_STATUS = "stream_status"  # In a scope: the status of an error that came after the reply had begun.
_WITHOUT_KEY = ("/", "/health")  # The page holds nothing of the model's, and asks for the key.
_NOT_LOGGED = ("/health", "/metrics")
_CLIENT_LEFT = 499  # As in nginx's logs.


@dataclasses.dataclass(frozen=True)
class Access:
    """Who may use a server.

    Attributes:
        api_key: What a request must bear, if anything.
        hosts: The names that its Host header may have. None means any.
    """

    api_key: str | None = dataclasses.field(repr=False)
    hosts: Collection[str] | None

    def check(self, path: str, headers: Headers) -> None:
        # A web page can point its own domain at the loopback address, but can't hide that domain from this header.
        if self.hosts is not None and _host_name(headers.get("host", "")) not in self.hosts:
            raise HTTPException(
                400, "The Host header isn't this server's. Use localhost, or start it with --allowed_host NAME."
            )
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self.api_key is None or path in _WITHOUT_KEY:
            return
        if not secrets.compare_digest(key.strip().encode(), self.api_key.encode()) or scheme.lower() != "bearer":
            message = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def _host_name(header: str) -> str:
    name, colon, port = header.lower().rpartition(":")
    return (name if colon and port.isdigit() else header.lower()).strip("[]")


@dataclasses.dataclass
class Guard:
    """ASGI middleware that refuses a request before its body is read, and cancels one whose client has left."""

    app: ASGIApp
    access: Access
    max_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def begin_and_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            request = Request(scope, receive)
            self.access.check(scope["path"], request.headers)
            body = await self._read_body(request) if request.method == "POST" else b""
            await self._answer(scope, body, receive, begin_and_send)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # The drain is over. uvicorn would log a traceback and send a 500.
            if not has_begun:
                await error_reply(HTTPException(503, "The server is stopping. Try again."))(scope, receive, send)
        except Exception as error:
            await error_reply(error)(scope, receive, send)

    async def _read_body(self, request: Request) -> bytes:
        too_large = f"The body is over the limit of {self.max_body_bytes:,} bytes. Send fewer or shorter texts."
        if int(request.headers.get("content-length", 0)) > self.max_body_bytes:
            raise HTTPException(413, too_large)
        # Another site's page can post a form or plain text here unasked, but not JSON.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "Send JSON, with the header 'Content-Type: application/json'.")
        body = bytearray()

        async def read() -> None:
            async for chunk in request.stream():
                body.extend(chunk)
                if len(body) > self.max_body_bytes:
                    raise HTTPException(413, too_large)

        try:
            await asyncio.wait_for(read(), BODY_SECONDS)
        except asyncio.TimeoutError:
            raise HTTPException(408, f"The body took over {BODY_SECONDS} seconds.", {"Connection": "close"}) from None
        return bytes(body)

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        async def disconnection() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        answer = asyncio.ensure_future(self.app(scope, messages.get, send))
        watch = asyncio.ensure_future(disconnection())
        try:
            await asyncio.wait([answer, watch], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            watch.cancel()


@dataclasses.dataclass
class Recorder:
    """ASGI middleware that counts, times and logs each request, by its route if that is one of `routes`."""

    app: ASGIApp
    metrics: Metrics
    routes: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["path"] if scope["path"] in self.routes else "other"  # Any other path is a user's text.
        began, status = time.perf_counter(), _CLIENT_LEFT
        has_ended = False

        async def record_and_send(message: Message) -> None:
            nonlocal status, has_ended
            if message["type"] == "http.response.start":
                if (status := message["status"]) == 200:
                    self.metrics.first_byte.labels(route).observe(time.perf_counter() - began)
            elif has_ended := not message.get("more_body"):
                self._record(route, scope.get(STREAM_STATUS, status), time.perf_counter() - began)
            await send(message)

        try:
            await self.app(scope, receive, record_and_send)
        finally:
            if not has_ended:
                self._record(route, _CLIENT_LEFT, time.perf_counter() - began)

    def _record(self, route: str, status: int, seconds: float) -> None:
        self.metrics.requests.labels(route, status).inc()
        if status == 200:
            self.metrics.latency.labels(route).observe(seconds)
        if route not in _NOT_LOGGED:
            log.info(f"{route} {status} {1000 * seconds:.0f} ms")
