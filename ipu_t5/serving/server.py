"""`Server`: the socket, the check that it is safe to listen there, and uvicorn beside the batcher."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import signal
import socket
import threading
from typing import Iterator, Sequence

import uvicorn

from ipu_t5.core.checks import check_int
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import setting
from ipu_t5.serving.middleware import Access
from ipu_t5.serving.routes import create_app
from ipu_t5.serving.service import Service

API_KEY_VARIABLE = "IPU_T5_API_KEY"
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_DRAIN_SECONDS = 60
_KEEP_ALIVE_SECONDS = 75  # Longer than load balancers keep an idle connection, so that they close it first.
_BACKLOG = 2048


class Server:
    """Listens from the start, so that a wrong address is refused before a model is loaded. `run` then answers.

    Args:
        host: The address to listen on.
        port: 0 means any that is free.
        allowed_hosts: Further names that a Host header may have. Off the loopback address, none means any.
        allow_unauthenticated: Whether to listen off the loopback address with no API key.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 8000,
        allowed_hosts: Sequence[str] = (),
        allow_unauthenticated: bool = False,
    ):
        check_int("port", port, 0, 65_535)
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise UserError(f"{setting('host', host)} is no known address. Give one such as 127.0.0.1.") from None
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        api_key = _api_key()
        if not (is_loopback or api_key or allow_unauthenticated):
            raise UserError(
                f"With {setting('host', host)}, other machines could use the model. Set {API_KEY_VARIABLE} to a secret "
                f"that clients must send, or to let anyone in, add {setting('allow_unauthenticated')}."
            )
        names = {name.lower().strip("[]") for name in (*_LOOPBACK_NAMES, host, str(address[0]), *allowed_hosts)}
        self._access = Access(api_key, names if is_loopback or allowed_hosts else None)
        try:
            self._socket = socket.create_server(address, family=family, backlog=_BACKLOG)
        except OSError as error:
            raise UserError(
                f"Can't listen on port {port} of {host}: {os.strerror(error.errno or 0)}. "
                f"Give another {setting('port')} or {setting('host')}."
            ) from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a reply's body waits 40 ms.
        name = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
        self.url = f"http://{name}:{self._socket.getsockname()[1]}"
        self._stopping = threading.Event()
        self._uvicorn: uvicorn.Server | None = None

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def run(self, service: Service) -> None:
        """Answers until it is stopped. The calling thread decodes, so it should be the one that loaded the model."""
        config = uvicorn.Config(
            create_app(service, self._access),
            log_config=None,
            log_level="error",
            access_log=False,  # It would have each request's path and query.
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        self._uvicorn = server = uvicorn.Server(config)
        server.should_exit = self._stopping.is_set()

        def answer() -> None:
            try:
                server.run([self._socket])
            finally:
                service.close()

        with self._stopping_on_signals():
            log.info(f"Serving {service.name} at {self.url}")
            threading.Thread(target=answer, name="ipu_t5 server", daemon=True).start()
            try:
                service.batchers.small.run()
            finally:
                server.should_exit = server.force_exit = True
        if not self._stopping.is_set():
            raise RuntimeError("The server stopped by itself.")

    def stop(self) -> None:
        """Takes no more connections, and ends `run` once those in progress are answered. A second call doesn't wait."""
        if self._uvicorn:
            self._uvicorn.should_exit, self._uvicorn.force_exit = True, self._stopping.is_set()
        self._stopping.set()

    @contextlib.contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for number in (
                (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
            ):
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: self.stop()))
            yield


def _api_key() -> str | None:
    key = os.environ.get(API_KEY_VARIABLE)
    if key is not None and not (key.strip() and key.isascii() and key.strip().isprintable()):
        raise UserError(f"{API_KEY_VARIABLE} is empty, or isn't plain ASCII. Set it to a secret, or unset it.")
    return key and key.strip()
