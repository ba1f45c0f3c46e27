"""A soak test of `ipu-t5 serve`, on the loopback address: good and bad clients at once, for so many minutes.

    IPU_T5_DATA_DIR=... python benchmarks/soak.py

Every answer is compared with the model's own. It prints the statuses, and the server's memory in each tenth of the
run, and fails on a wrong answer or an unexpected status. BENCHMARK_MODEL names another model than t5-small.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import contest
import corpora
import numpy as np
import peer
from servers import JSON, Client, ipu_t5_command, running, texts_of

import ipu_t5

COMPLETIONS = "/v1/completions"
MAX_QUEUE = 64
LABELS = ["ja", "nein", "vielleicht"]
OPTIONS = [{}, {"beam_size": 2}, {"temperature": 0.8, "seed": 1}, {"regex": "[A-Za-z ]{5,40}"}]
MALFORMED = [b"{", b"[]", b"\xff\xfe{", b'{"prompt": 1}', b'{"prompt": "a", "logit_bias": {"1": 2}}', b"[" * 50_000]


class Traffic:
    """The kinds of client. Each makes one request, and returns its status, or "wrong" for a wrong answer."""

    def __init__(self, precision: str):
        model = ipu_t5.load(peer.MODEL, precision=precision)
        self.texts = texts = sorted((text for text, _ in corpora.wmt()[:48]), key=len)[:24]
        self.outputs = [[model.predict(text, max_length=48, **options) for text in texts] for options in OPTIONS]
        self.probabilities, self.embeddings = model.classify(texts, LABELS), model.embed(texts)

    def completion(self, client: Client, draw: random.Random) -> object:
        kind, index = draw.randrange(len(OPTIONS)), draw.randrange(len(self.texts))
        body = {"prompt": self.texts[index], "max_tokens": 48, "stream": draw.random() < 0.5, **OPTIONS[kind]}
        status, data = client.send(COMPLETIONS, body)
        return "wrong" if status == 200 and texts_of(data) != [self.outputs[kind][index]] else status

    def batch(self, client: Client, draw: random.Random) -> object:
        status, data = client.send(COMPLETIONS, {"prompt": self.texts, "max_tokens": 48})
        return "wrong" if status == 200 and texts_of(data) != self.outputs[0] else status

    def classification(self, client: Client, draw: random.Random) -> object:
        index = draw.randrange(len(self.texts))
        status, data = client.send("/classify", {"input": self.texts[index], "labels": LABELS})
        is_right = status != 200 or json.loads(data)["data"][0]["probabilities"] == self.probabilities[index]
        return status if is_right else "wrong"

    def embedding(self, client: Client, draw: random.Random) -> object:
        index = draw.randrange(len(self.texts))
        status, data = client.send("/v1/embeddings", {"input": self.texts[index]})
        is_right = status != 200 or np.allclose(json.loads(data)["data"][0]["embedding"], self.embeddings[index])
        return status if is_right else "wrong"

    def dropped(self, client: Client, draw: random.Random) -> object:
        prompts = self.texts[: draw.choice([1, 20])]
        client.begin(COMPLETIONS, {"prompt": prompts, "min_length": 500, "stream": draw.random() < 0.5})
        time.sleep(draw.random())
        return "left"

    def half_a_body(self, client: Client, draw: random.Random) -> object:
        client.connection.request("POST", COMPLETIONS, b'{"prompt": "', {**JSON, "Content-Length": "1000"})
        return "left"

    def malformed(self, client: Client, draw: random.Random) -> object:
        return client.send(COMPLETIONS, draw.choice(MALFORMED))[0]

    def oversized(self, client: Client, draw: random.Random) -> object:
        return client.send(COMPLETIONS, {"prompt": "word " * draw.choice([5000, 400_000])})[0]

    def new_constraint(self, client: Client, draw: random.Random) -> object:
        choice = str(draw.randrange(10**9))
        status, data = client.send(COMPLETIONS, {"prompt": self.texts[0], "choices": [choice]})
        return "wrong" if status == 200 and texts_of(data) != [choice] else status


ANSWERED = {200, 429}
EXPECTED = {
    **dict.fromkeys(["completion", "batch", "classification", "embedding", "new_constraint"], ANSWERED),
    **{"dropped": {"left"}, "half_a_body": {"left"}, "malformed": {400, 422}, "oversized": {413, 422, 429}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--precision", default="int8")
    arguments = parser.parse_args()
    traffic = Traffic(arguments.precision)
    kinds = [*EXPECTED, *["completion"] * 6]

    def client_loop(seed: int) -> collections.Counter[tuple[str, object]]:
        draw, outcomes = random.Random(seed), collections.Counter[tuple[str, object]]()
        while time.monotonic() < end:
            with Client(port) as client:
                kind = draw.choice(kinds)
                outcomes[kind, getattr(traffic, kind)(client, draw)] += 1
            time.sleep(draw.random() / 5)
        return outcomes

    command = ipu_t5_command(peer.MODEL, arguments.precision, "--max_queue", str(MAX_QUEUE))
    with tempfile.TemporaryFile() as log, running(command, log) as port, ThreadPoolExecutor(arguments.clients) as pool:
        end = time.monotonic() + 60 * arguments.minutes
        results, megabytes = pool.map(client_loop, range(arguments.clients)), []
        with contextlib.ExitStack() as stack:
            for _ in range(10):
                time.sleep(6 * arguments.minutes)
                megabytes.append(stack.enter_context(Client(port)).metric("process_resident_memory_bytes") / 1e6)
            outcomes = sum(results, collections.Counter())
            time.sleep(2)
            left_over = stack.enter_context(Client(port)).metric("ipu_t5_queue_depth")
        log.seek(0)
        failures = log.read().count(b"A request failed")

    contest.print_table(
        ("Client", "Outcome", "Requests"), sorted((k, str(o), f"{n:,}") for (k, o), n in outcomes.items())
    )
    print("MB:", *(f"{each:.0f}" for each in megabytes))
    if failures or left_over or any(outcome not in EXPECTED[kind] for kind, outcome in outcomes):
        sys.exit(f"Failed. The server logged {failures} faults, and {left_over:.0f} inputs are still queued.")


if __name__ == "__main__":
    main()
