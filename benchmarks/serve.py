"""Serving: `ipu-t5 serve` beside one offline `predict`, and beside CTranslate2 behind a minimal server.

    pip install ctranslate2
    IPU_T5_DATA_DIR=... python benchmarks/serve.py

The clients share the machine with the server, on the loopback address. BENCHMARK_MODEL names another model than
t5-small. Run it with nothing else busy.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import functools
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Sequence

import contest
import corpora
import numpy as np
import peer
from decode import with_ctranslate2
from servers import HOST, Client, ipu_t5_command, running

PAUSE = 0.05  # OpenMP's threads spin for a while after their work, and would slow the next process's.


def serve_ctranslate2(folder: str, precision: str, threads: str, port: str) -> None:
    """The minimal server. Whenever the model is free, it translates all the texts that are waiting, as one batch."""
    import fastapi
    import uvicorn

    translate = with_ctranslate2(1, precision, 64, folder, int(threads))
    app, waiting, model = fastapi.FastAPI(), [], ThreadPoolExecutor(1)

    def translate_waiting() -> None:
        batch = [waiting.pop(0) for _ in range(len(waiting))]
        for request, text in zip(batch, translate([request["prompt"] for request in batch])):
            request["loop"].call_soon_threadsafe(request["result"].set_result, text)

    @app.post("/v1/completions")
    async def complete(body: dict) -> Any:
        loop = asyncio.get_running_loop()
        waiting.append({**body, "loop": loop, "result": (result := loop.create_future())})
        model.submit(translate_waiting)
        return {"choices": [{"index": 0, "text": await result}]}

    uvicorn.run(app, host=HOST, port=int(port), access_log=False, timeout_keep_alive=600)


def timed(call: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return call(*arguments, **options), time.perf_counter() - began


def with_clients(port: int, clients: int, texts: Sequence[str], **options: Any) -> tuple[list[str], list[float]]:
    """Each text's output and latency. A client sends its next text as soon as it has an answer."""
    remaining, results = iter(enumerate(texts)), {}

    def ask(_: int) -> None:
        with Client(port) as client:
            for index, text in remaining:
                results[index] = timed(client.complete, text, **options)

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, range(clients)))
    outputs, latencies = zip(*(results[index] for index in range(len(texts))))
    return list(outputs), list(latencies)


def percentiles(seconds: Sequence[float]) -> list[str]:
    return [f"{1000 * value:,.0f}" for value in np.percentile(seconds, [50, 99])] if len(seconds) else ["", ""]


def throughput(model: Any, ports: dict[str, int], texts: list[str], arguments: argparse.Namespace) -> None:
    ask = functools.partial(with_clients, clients=arguments.clients, texts=texts)
    contestants = {
        "One predict": lambda: (model.predict(texts), []),
        "ipu-t5 serve": lambda: ask(ports["ipu-t5 serve"]),
        "ipu-t5 serve, streaming": lambda: ask(ports["ipu-t5 serve"], stream=True),
        "CTranslate2": lambda: ask(ports["CTranslate2"]),
    }
    rounds = [{name: timed(run) for name, run in contestants.items()} for _ in range(arguments.rounds)]
    seconds = {name: statistics.median(each[name][1] for each in rounds) for name in contestants}
    (expected, _), _ = rounds[0]["One predict"]
    rows = [
        (
            name,
            f"{len(texts) / seconds[name]:.1f}",
            f"{seconds['One predict'] / seconds[name]:.0%}",
            *percentiles([latency for each in rounds for latency in each[name][0][1]]),
            str(min(sum(map(str.__eq__, each[name][0][0], expected)) for each in rounds)),
        )
        for name in contestants
    ]
    header = ("Texts a second", "Of predict's", "Median ms", "99th percentile", f"Same text, of {len(texts)}")
    contest.print_table((f"{arguments.clients} clients", *header), rows)


def lone_client(model: Any, ports: dict[str, int], texts: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        calls = {name: stack.enter_context(Client(port)).complete for name, port in ports.items()}
        seconds: dict[str, list[float]] = {name: [] for name in ("predict", *calls)}
        for text in texts:
            for name, call in {"predict": model.predict, **calls}.items():
                time.sleep(PAUSE)
                seconds[name].append(timed(call, text)[1])
    rows = [
        (name, *percentiles(found), f"{1000 * np.median(np.subtract(found, seconds['predict'])):.1f}")
        for name, found in seconds.items()
    ]
    contest.print_table(("One client", "Median ms", "99th percentile", "Median ms over predict"), rows)


def beside_a_long_request(port: int, texts: list[str]) -> None:
    long_requests = {
        "Nothing": None,
        "An output of 2,000 tokens": {"prompt": texts[0], "min_length": 2000, "max_tokens": 2000},
        "4 inputs of about 3,000 tokens": {"prompt": [" ".join(" ".join(texts).split()[:2200])] * 4},
        "256 inputs": {"prompt": (texts * 256)[:256]},
    }
    rows = []
    for name, body in long_requests.items():
        with Client(port) as client:
            with Client(port) as other:
                if body:
                    other.begin("/v1/completions", body)
                time.sleep(0.3)
                latencies = [timed(client.complete, texts[0])[1] for _ in range(5)]
                is_running = client.metric("ipu_t5_queue_depth") > 0
            while client.metric("ipu_t5_running_searches"):
                time.sleep(0.1)
        rows.append((name, *percentiles(latencies), "yes" if is_running else "no"))
    contest.print_table(("A short request beside", "Median ms", "99th percentile", "That still ran afterwards"), rows)


def main() -> None:
    import ctranslate2
    import torch

    import ipu_t5

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--texts", type=int, default=384)
    parser.add_argument("--lone-texts", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    texts = [text for text, _ in corpora.wmt()[: arguments.texts]]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ctranslate2.converters.TransformersConverter(peer.MODEL).convert(f"{folder}/ct2")
        theirs = [sys.executable, __file__, "ctranslate2", folder, arguments.precision, str(torch.get_num_threads())]
        commands = {"ipu-t5 serve": ipu_t5_command(peer.MODEL, arguments.precision), "CTranslate2": theirs}
        ports = {name: stack.enter_context(running(command)) for name, command in commands.items()}
        model = ipu_t5.load(peer.MODEL, precision=arguments.precision)
        model.predict(texts[:8])
        for port in ports.values():
            with_clients(port, 8, texts[:8])
        throughput(model, ports, texts, arguments)
        lone_client(model, ports, texts[: arguments.lone_texts])
        beside_a_long_request(ports["ipu-t5 serve"], texts)


if __name__ == "__main__":
    serve_ctranslate2(*sys.argv[2:]) if sys.argv[1:2] == ["ctranslate2"] else main()
