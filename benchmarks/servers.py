"""What the benchmarks of serving share: a server in a process of its own, and a client that costs little."""

from __future__ import annotations

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from typing import IO, Any, Iterator, Sequence

HOST = "127.0.0.1"
JSON = {"Content-Type": "application/json"}


def ipu_t5_command(model: str, precision: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", "ipu_t5", "serve", "--model", model, "--precision", precision, *flags, "--port"]


@contextlib.contextmanager
def running(command: Sequence[str], log: IO[bytes] | None = None) -> Iterator[int]:
    """Runs a server whose last argument is to be its port. Yields that, once it answers."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile() as scratch, subprocess.Popen([*command, str(port)], stderr=log or scratch) as process:
        try:
            while not _answers(port):
                if process.poll() is not None:
                    (log or scratch).seek(0)
                    sys.exit((log or scratch).read().decode())
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def _answers(port: int) -> bool:
    with contextlib.suppress(OSError), Client(port) as client:
        return bool(client.send("/health")[0])
    return False


class Client(contextlib.AbstractContextManager):
    """One kept-alive connection. OpenAI's client would take a share of the cores that are being measured."""

    def __init__(self, port: int):
        self.connection = http.client.HTTPConnection(HOST, port, timeout=600)

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def begin(self, route: str, body: Any = None) -> None:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        self.connection.request("GET" if body is None else "POST", route, data, JSON)

    def send(self, route: str, body: Any = None) -> tuple[int, bytes]:
        self.begin(route, body)
        reply = self.connection.getresponse()
        return reply.status, reply.read()

    def complete(self, prompt: str, **options: Any) -> str:
        status, data = self.send("/v1/completions", {"prompt": prompt, **options})
        assert status == 200, data
        return texts_of(data)[0]

    def metric(self, name: str) -> float:
        lines = self.send("/metrics")[1].decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def texts_of(data: bytes) -> list[str]:
    """Each choice's text, from a whole reply or from a stream."""
    parts = [line[6:] for line in data.splitlines() if line.startswith(b"data: {")] or [data]
    texts: dict[int, str] = {}
    for choice in (choice for part in parts for choice in json.loads(part)["choices"]):
        texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
    return [texts[index] for index in range(len(texts))]
