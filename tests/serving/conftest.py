"""A real server on the loopback address, in a thread, for real clients."""

import contextlib
import json
import socket
import sys
import threading
import time

import pytest

import ipu_t5
from ipu_t5.serving.limits import Limits
from tests import tiny

collect_ignore_glob = ["test_*.py"] if sys.version_info < (3, 10) else []

TEXTS = [source for source, _ in tiny.pairs(12, seed=5)]
ENDLESS = {"min_length": 4000, "max_tokens": 4000}


class Served:
    """A running server, with its clients."""

    def __init__(self, server, service, api_key=None):
        import httpx
        import openai

        self.server, self.service, self.model, self.url = server, service, service.model, server.url
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key or "none", max_retries=0)

    def complete(self, prompt, **body):
        return self.http.post("/v1/completions", json={"prompt": prompt, **body})

    def send(self, body, route="/v1/completions"):
        """Sends a request, and returns its open socket."""
        data = json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        samples = (x for each in text_string_to_metric_families(self.http.get("/metrics").text) for x in each.samples)
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} stayed at {self.metric(name)}."
            time.sleep(0.01)


@contextlib.contextmanager
def serving(model, api_key=None, allowed_hosts=(), **limits):
    from ipu_t5.serving.server import Server
    from ipu_t5.serving.service import Service

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPU_T5_API_KEY", api_key) if api_key else patch.delenv("IPU_T5_API_KEY", raising=False)
        server = Server(port=0, allowed_hosts=allowed_hosts)
    service = Service(model, "tiny", Limits(**limits))
    thread = threading.Thread(target=server.run, args=[service])
    thread.start()
    served = Served(server, service, api_key)
    try:
        yield served
    finally:
        served.http.close()
        served.openai.close()
        server.stop()
        thread.join()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")


@pytest.fixture(scope="session")
def copier(tmp_path_factory, pieces):
    """The folder of a tiny model that has learnt to copy some of its input, and cuts nothing."""
    folder = tmp_path_factory.mktemp("served") / "copier"
    rows = [{"text": source, "copy": source} for source, _ in tiny.pairs(300)]
    model = tiny.model(folder, pieces, learning_rate_schedule=0.03, batch_size=16, sequence_length=None)
    model.train(ipu_t5.Dataset(rows, inputs="text", targets="copy"), 40)
    return folder


@pytest.fixture(scope="session")
def classifier(tmp_path_factory, pieces):
    """The folder of a tiny model with labels, a template of two fields, and a length that cuts."""
    folder = tmp_path_factory.mktemp("served") / "classifier"
    rows = [
        {"query": source, "document": target, "label": "cat" if "cat" in source else "<b>dog</b>"}
        for source, target in tiny.pairs(60)
    ]
    data = ipu_t5.Dataset(rows, inputs="here {query} there {document}", targets="label")
    tiny.model(folder, pieces, sequence_length=24).train(data, 2)
    return folder


@pytest.fixture(scope="session")
def one_pass_rewriter(tmp_path_factory, pieces):
    """The folder of a tiny model that has begun to learn `Rewriting`."""
    folder = tmp_path_factory.mktemp("served") / "one_pass"
    texts = {mark: [f"{mark} {source}" for source, _ in tiny.pairs(60)] for mark in ("red", "green")}
    model = tiny.model(folder, pieces, objective=ipu_t5.Rewriting(), sequence_length=32, learning_rate_schedule=0.03)
    model.train(ipu_t5.add_attribute_task.without_loading_seqio("served_marks", {"train": texts}).name, 20)
    return folder


@pytest.fixture(scope="session")
def rewriter(tmp_path_factory, pieces):
    """The folder of a tiny model that rewrites."""
    folder = tmp_path_factory.mktemp("served") / "rewriter"
    texts = {mark: [f"{mark} {source}" for source, _ in tiny.pairs(60)] for mark in ("red", "green")}
    model = tiny.model(folder, pieces, sequence_length=32, learning_rate_schedule=0.03, batch_size=16)
    model.train(ipu_t5.add_attribute_task.without_loading_seqio("served_marks", {"train": texts}).name, 20)
    return folder


@pytest.fixture(scope="session")
def served(copier):
    with serving(ipu_t5.load(copier, device="cpu")) as running:
        yield running


@pytest.fixture(scope="session")
def served_bytes(tmp_path_factory):
    """A random model whose tokens are bytes, so that it can spell anything."""
    from ipu_t5.tokenizers.vocabulary import ByteVocabulary

    folder = tmp_path_factory.mktemp("served")
    export = ipu_t5.Model(folder / "run", tiny.BYTES, vocabulary=ByteVocabulary()).export(folder / "bytes")
    with serving(ipu_t5.load(export, device="cpu")) as running:
        yield running
