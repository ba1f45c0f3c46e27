"""Many requests at once: their answers, their order, their failures and their ends."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ipu_t5
from ipu_t5.decoding.native_decoder import NativeDecoder
from ipu_t5.decoding.scheduler import Scheduler
from tests.serving.conftest import ENDLESS, TEXTS, serving

SEARCHES, QUEUE = "ipu_t5_running_searches", "ipu_t5_queue_depth"


def text_of(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


@pytest.fixture
def steps(monkeypatch):
    """The number of searches in each step."""
    sizes, step = [], Scheduler.step
    monkeypatch.setattr(Scheduler, "step", lambda self: (sizes.append(len(self)), step(self))[1])
    return sizes


@pytest.mark.parametrize("kernels", ["native", "none"])
def test_concurrent_requests_share_steps_and_get_their_own_answers(copier, monkeypatch, steps, kernels):
    if kernels == "none":
        monkeypatch.setenv("IPU_T5_KERNELS", "none")
    kinds = [{}, {"beam_size": 3}, {"temperature": 1.0, "seed": 3}, {"regex": "(cat|dog) [a-z]{3,5}"}]
    jobs = [(text, {**kind, "min_length": 0 if "regex" in kind else 8}) for text in TEXTS[:6] for kind in kinds]
    with serving(ipu_t5.load(copier, device="cpu")) as served, ThreadPoolExecutor(len(jobs)) as pool:
        found = list(pool.map(lambda job: text_of(served.complete(job[0], max_tokens=12, **job[1])), jobs))
        assert max(steps) > 1
        assert found == [served.model.predict(text, max_length=12, **options) for text, options in jobs]


@pytest.mark.parametrize("prompt", ["cat", ["cat"] * 200], ids=["a long output", "many inputs"])
def test_a_short_request_ends_during_a_long_one_whose_client_then_frees_its_rows(served, prompt):
    left = served.metric("ipu_t5_requests_total", status="499")
    with served.send({"prompt": prompt, **ENDLESS}):
        served.wait_for(QUEUE, inputs := 1 if isinstance(prompt, str) else len(prompt))
        assert text_of(served.complete(TEXTS[0])) == served.model.predict(TEXTS[0])
        assert served.metric(QUEUE) == inputs
    served.wait_for(SEARCHES, 0)
    served.wait_for(QUEUE, 0)
    assert served.metric("ipu_t5_requests_total", status="499") == left + 1


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "cat", "n": 16, "max_tokens": 4000, "stop": " "}),
        ("/classify", {"input": "cat", "labels": ["cat " * 300, "dog " * 300]}),
    ],
)
def test_long_outputs_and_labels_stay_out_of_small_requests_way(served, monkeypatch, route, body):
    monkeypatch.setattr(served.service.batchers.small, "submit", None)
    assert served.http.post(route, json=body).status_code == 200


def test_a_constraint_that_would_hold_up_every_step_is_refused(served, monkeypatch):
    monkeypatch.setattr("ipu_t5.serving.completions.CONSTRAINT_SECONDS", 0.05)
    reply = served.complete("cat", regex="[a-z]{1500}", max_tokens=200)
    assert reply.status_code == 422 and "takes too long to enforce" in reply.text
    assert text_of(served.complete("cat", regex="cat|dog")) in ("cat", "dog")


def test_a_short_request_ends_while_a_long_input_is_being_encoded(served, monkeypatch):
    has_begun, may_end, encode = threading.Event(), threading.Event(), NativeDecoder.encode

    def slowly(self, prompts, tables):
        if len(prompts[0].inputs) > 1000:
            has_begun.set()
            may_end.wait(60)
        encode(self, prompts, tables)

    monkeypatch.setattr(NativeDecoder, "encode", slowly)
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(served.complete, "cat " * 1000, max_tokens=3)
        assert has_begun.wait(60)
        assert text_of(served.complete(TEXTS[0])) == served.model.predict(TEXTS[0])
        assert not long.done()
        may_end.set()
        assert text_of(long.result()) == served.model.predict("cat " * 1000, max_length=3)


def test_large_requests_take_turns(served):
    with served.send({"prompt": ["cat"] * 250, "min_length": 100, "max_tokens": 100}):
        served.wait_for(QUEUE, 250)
        found = served.complete(TEXTS * 2, max_tokens=3).json()["choices"]
        assert served.metric(QUEUE) == 250
    assert [each["text"] for each in found] == served.model.predict(TEXTS * 2, max_length=3)
    served.wait_for(QUEUE, 0)


def test_leaving_a_stream_or_reaching_a_stop_ends_its_search(served, steps):
    with served.http.stream("POST", "/v1/completions", json={"prompt": "cat", "stream": True, **ENDLESS}) as reply:
        assert next(reply.iter_lines()).startswith("data: ")
    served.wait_for(SEARCHES, 0)
    assert served.complete("cat", stop=" ", **ENDLESS).json()["usage"]["completion_tokens"] == 2
    served.wait_for(SEARCHES, 0)
    assert len(steps) < ENDLESS["max_tokens"]


def test_a_search_that_fails_in_a_step_fails_alone(served):
    impossible = {"no_repeat_ngram_size": 1, "min_length": 400}  # The vocabulary runs out.
    body = {"prompt": "cat", "stream": True, "min_length": 500, "max_tokens": 500}
    with served.http.stream("POST", "/v1/completions", json=body) as other:
        refused = served.complete("cat", **impossible)
        *_, last = filter(None, served.complete("cat", stream=True, **impossible).text.splitlines())
        events = [json.loads(line[6:]) for line in other.iter_lines() if line.startswith("data: {")]
    assert refused.status_code == 422 and "rule out every next token" in refused.text
    assert json.loads(last[6:]) == refused.json()
    expected = served.model.predict("cat", min_length=500, max_length=500)
    assert "".join(event["choices"][0]["text"] for event in events) == expected


@pytest.mark.parametrize("kind", [RuntimeError, type("Panic", (BaseException,), {})])
def test_a_fault_gives_a_500_that_quotes_nothing_and_the_next_request_works(served, monkeypatch, said, kind):
    def broken(self, prompts, tables):
        raise kind(f"{'secret'.upper()} in /home/me")

    with monkeypatch.context() as patch:
        patch.setattr(NativeDecoder, "encode", broken)
        reply = served.complete("cat")
    assert reply.status_code == 500 and "/" not in reply.text
    assert "RuntimeError" in said() and "in broken" in said() and "SECRET" not in said() + reply.text
    assert text_of(served.complete(TEXTS[0])) == served.model.predict(TEXTS[0])


def test_a_full_queue_gives_429_until_there_is_room(copier):
    with serving(ipu_t5.load(copier, device="cpu"), max_queue=40) as served:
        with served.send({"prompt": ["cat"] * 39, **ENDLESS}):
            served.wait_for(QUEUE, 39)
            refused = served.complete(["cat", "dog"])
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert served.complete("cat").status_code == served.http.get("/health").status_code == 200
        served.wait_for(QUEUE, 0)
        assert served.complete(["cat", "dog"]).status_code == 200
        assert "the limit is 40" in served.complete(["cat"] * 41).text


def test_threads_can_share_a_constraint(served_bytes):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    body = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}, "seed": 0}
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda n: served_bytes.complete("x", temperature=1, n=n, **body), [1, 20, 2, 1] * 6)
        assert all(set(json.loads(text_of(reply))) == {"a"} for reply in replies)
