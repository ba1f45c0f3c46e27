"""Who may use a server, its limits, what it logs, and how it starts and stops."""

import http.client
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import openai
import pydantic
import pytest

import ipu_t5
from ipu_t5.core.errors import UserError
from ipu_t5.serving import bodies, middleware
from ipu_t5.serving.server import Server
from tests.conftest import PYTHONPATH
from tests.serving.conftest import ENDLESS, TEXTS, serving

JSON = {"Content-Type": "application/json"}


def with_schema(schema):
    return {"prompt": "cat", "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]", "[::1]:8000")),
        *((host, 400) for host in ("example.com", "localhost.example.com", "localhost:1@example.com", "")),
    ],
)
def test_the_host_header_must_be_the_loopbacks(served, host, status):
    assert served.http.get("/v1/models", headers={"Host": host}).status_code == status


def test_a_key_guards_all_but_the_page_and_health(copier):
    with serving(ipu_t5.load(copier, device="cpu"), api_key="s3cret", allowed_hosts=["T5.example.com"]) as served:
        assert served.openai.embeddings.create(model="any", input="cat").data
        with pytest.raises(openai.AuthenticationError):
            served.openai.with_options(api_key="s3cre").models.list()
        for header in (b"", b"s3cret", b"Basic s3cret", b"Bearer", "Bearer ż".encode()):
            assert served.http.post("/classify", headers={"Authorization": header}).status_code == 401
        routes = ("/", "/health", "/metrics", "/v1/models", "/openapi.json")
        assert [served.http.get(route).status_code for route in routes] == [200, 200, 401, 401, 401]
        assert served.http.get("/health", headers={"Host": "t5.example.com"}).status_code == 200


def test_another_address_needs_a_key_or_to_be_told(monkeypatch, command):
    listened = []  # The socket itself stays on the loopback address.
    listen = socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda at, **_: (listened.append(at), listen(("127.0.0.1", 0)))[1])
    monkeypatch.delenv("IPU_T5_API_KEY", raising=False)
    message = command("serve", "--model", "not/loaded", "--host", "0.0.0.0", status=2)
    assert "IPU_T5_API_KEY" in message and "--allow_unauthenticated" in message
    monkeypatch.setenv("IPU_T5_API_KEY", " ")
    with pytest.raises(UserError, match="IPU_T5_API_KEY is empty"):
        Server("0.0.0.0")
    assert listened == []
    monkeypatch.setenv("IPU_T5_API_KEY", "s3cret")
    with Server("0.0.0.0"):
        monkeypatch.delenv("IPU_T5_API_KEY")
    with Server("0.0.0.0", allow_unauthenticated=True):
        assert listened == [("0.0.0.0", 8000)] * 2


def test_mistakes_in_the_command_come_before_loading(served, command, monkeypatch):
    assert "Give another --port" in command("serve", "--model", "not/loaded", "--port", served.port, status=2)
    assert "--max_queue" in command("serve", "--model", "not/loaded", "--max_queue", 0, status=2)
    assert "Give --model" in command("serve", status=2)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "ipu_t5[serve]" in command("serve", "--model", "not/loaded", status=2)


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/completions", {"prompt": ["cat"] * 257}, "257 inputs, and the limit is 256"),
        ("/v1/completions", {"prompt": ["cat"] * 2, "n": 10**9}, "limit is 256"),
        ("/v1/completions", {"prompt": ["cat", "cat " * 4096]}, "Input 1 has 4,097 tokens"),
        ("/v1/completions", {"prompt": "cat", "max_tokens": 4097}, "max_tokens is over the limit of 4,096"),
        ("/v1/completions", {"prompt": "cat", "regex": "a" * 20_000}, "limit is 16,384"),
        ("/v1/completions", {"prompt": "cat", "inputs": "{0}" * 9}, "8 fields"),
        ("/v1/completions", with_schema({"enum": list(range(5000))}), "limit is 16,384"),
        ("/v1/completions", with_schema({"$ref": "other.json"}), "no other document is ever fetched"),
        ("/v1/completions", with_schema(__file__), "valid dictionary"),
        ("/v1/completions", {"prompt": "cat", "json_schema": __file__}, "doesn't support"),
        ("/v1/embeddings", {"input": "cat", "dimensions": 3}, "32 dimensions"),
        ("/classify", {"input": "cat"}, "Give labels"),
        ("/classify", {"input": "cat", "labels": ["dog " * 3000, "cat " * 3000]}, "6,002 tokens in all"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "cat"}] * 65}, "at most 64 items"),
        ("/v1/completions", {"prompt": "cat", **dict.fromkeys(map(str, range(300)), 1)}, "over 256 keys"),
        ("/rerank", {"query": "cat", "documents": ["dog"] * 300}, "limit is 256"),
        ("/rerank", {"query": "cat", "documents": ["dog " * 5000], "words": ["cat", "dog"]}, "limit is 4,096"),
    ],
)
def test_limits_give_422(served, route, body, words):
    reply = served.http.post(route, json=body)
    assert reply.status_code == 422 and words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (bodies.RerankBody, {"query": "cat", "documents": [1] * 99, "words": [1] * 99}),
        (bodies.ChatBody, {"messages": [{}] * 50}),
        (bodies.CompletionBody, {"prompt": [1] * 99, "choices": [1] * 99}),
        (bodies.ClassifyBody, {"input": [{}] * 99, "labels": [1] * 99}),
    ],
)
def test_a_list_is_checked_only_up_to_its_first_error(kind, body):
    with pytest.raises(pydantic.ValidationError) as caught:
        kind.model_validate(body)
    assert caught.value.error_count() == 2


def test_a_files_name_is_only_text(served, tmp_path):
    (path := tmp_path / "texts.txt").write_text("red green\nblue\n")
    for prompt in (str(path), [str(path)], {"text": str(path)}):
        assert [each["text"] for each in served.complete(prompt).json()["choices"]] == served.model.predict([str(path)])


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b'{"prompt": ', 400),
        (b'{"prompt": "\xff"}', 400),
        (b"[" * 100_000, 400),
        (b'{"prompt": "cat", "n": 1' + b"0" * 5000 + b"}", 400),
        (b"", 422),
        (b"[]", 422),
        (b'{"prompt": "cat", "temperature": NaN}', 422),
        (rb'{"prompt": "\ud800"}', 422),
        (rb'{"prompt": "cat", "\ud800": 1}', 422),
        (rb'{"prompt": "cat", "regex": "\ud800"}', 422),
        (json.dumps(with_schema({"const": "\ud800"})).encode(), 422),
        (json.dumps(with_schema("X")).replace('"X"', '{"items":' * 700 + "{}" + "}" * 700).encode(), 422),
        (b" " * (2**20 + 1), 413),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_malformed_bodies(served, content, status):
    reply = served.http.post("/v1/completions", content=content, headers=JSON)
    assert reply.status_code == status and reply.json()["error"]["message"]


def test_a_body_is_refused_by_its_declared_size_its_real_size_its_type_or_its_slowness(served, monkeypatch):
    monkeypatch.setattr(middleware, "BODY_SECONDS", 0.05)
    for size, status in ((10**10, 413), (10, 408)):
        connection = http.client.HTTPConnection("127.0.0.1", served.port)
        connection.request("POST", "/classify", headers={**JSON, "Content-Length": size})
        assert connection.getresponse().status == status
        connection.close()
    monkeypatch.setattr(middleware, "BODY_SECONDS", 60)
    assert served.http.post("/classify", content=iter([b" " * 2**19] * 3), headers=JSON).status_code == 413
    assert served.http.post("/v1/completions", content=b'{"prompt": "cat"}').status_code == 415


def test_metrics_count_requests_and_tokens(served):
    names = ("ipu_t5_input_tokens_total", "ipu_t5_output_tokens_total", "ipu_t5_request_seconds_count")
    labels = ({}, {}, {"route": "/v1/completions"})
    before = [served.metric(name, **each) for name, each in zip(names, labels)]
    usage = served.complete(TEXTS).json()["usage"]
    after = [served.metric(name, **each) for name, each in zip(names, labels)]
    assert [new - old for old, new in zip(before, after)] == [usage["prompt_tokens"], usage["completion_tokens"], 1]


def test_logs_and_metrics_hold_no_users_text(served, caplog):
    caplog.set_level(logging.DEBUG, "ipu_t5")
    served.complete("☃ secret", max_tokens=1)  # `predict` would warn of the character, and of the cap.
    served.complete("secret", secret=1)
    served.http.get("/secret?secret")
    served.http.get("/v1/models/secret")
    metrics = served.http.get("/metrics").text
    ours = [record.getMessage() for record in caplog.records if record.name.startswith(("ipu_t5", "uvicorn"))]
    assert [line.rsplit(" ", 2)[0] for line in ours[-4:]] == [
        "/v1/completions 200",
        "/v1/completions 422",
        "other 404",
        "other 200",
    ]
    assert not re.search("secret|☃", "".join(ours) + metrics)


def test_a_request_that_outlasts_the_drain_gets_a_503(copier, monkeypatch):
    monkeypatch.setattr("ipu_t5.serving.server._DRAIN_SECONDS", 0.01)
    with serving(ipu_t5.load(copier, device="cpu")) as served, served.send({"prompt": TEXTS * 9, **ENDLESS}) as sent:
        served.wait_for("ipu_t5_queue_depth", len(TEXTS) * 9)
        assert served.http.head("/health").status_code == 200
        served.server.stop()
        assert sent.recv(1000).startswith(b"HTTP/1.1 503")


@pytest.mark.slow
def test_the_command_serves_and_drains_on_sigterm(copier):
    command = [sys.executable, "-m", "ipu_t5", "serve", "--model", str(copier), "--port", "0", "--precision", "int8"]
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving copier at ")).split()[-1]
            assert str(copier.parent) not in httpx.get(f"{url}/v1/models").text
            body = {"prompt": "cat", "stream": True, "min_length": 3000, "max_tokens": 3000}
            with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=120) as reply:
                process.send_signal(signal.SIGTERM)
                *events, last = (line[6:] for line in reply.iter_lines() if line)
            assert last == "[DONE]" and process.wait(60) == 0
            expected = ipu_t5.load(copier, precision="int8").predict("cat", min_length=3000, max_length=3000)
            assert "".join(json.loads(each)["choices"][0]["text"] for each in events) == expected
        finally:
            process.kill()


@pytest.mark.slow
def test_schemathesis_finds_no_crash(served_bytes, run_python):
    arguments = ["run", f"{served_bytes.url}/openapi.json", "--checks", "not_a_server_error", "--seed", "0"]
    arguments += ["--max-examples", "25", "--phases", "fuzzing", "--generation-database", "none"]
    printed = run_python("-c", "from schemathesis.cli import schemathesis; schemathesis()", *arguments).stdout
    assert re.search(r"Tested: 9\b", printed), printed
    assert served_bytes.metric("ipu_t5_requests_total", status="500") == 0
