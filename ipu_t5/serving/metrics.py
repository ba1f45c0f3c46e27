"""What `/metrics` reports to Prometheus."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    """One server's metrics. No label takes its value from a request's text."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("ipu_t5_requests", "Requests.", ["route", "status"], registry=registry)
        self.latency = Histogram(
            "ipu_t5_request_seconds", "Time to the end of a 200.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.first_byte = Histogram(
            "ipu_t5_first_byte_seconds", "Time to the start of a 200.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.queue_depth = Gauge("ipu_t5_queue_depth", "Inputs of the requests in progress.", registry=registry)
        self.searches = Gauge("ipu_t5_running_searches", "Inputs that are being decoded or scored.", registry=registry)
        self.input_tokens = Counter("ipu_t5_input_tokens", "Tokens that the model was given.", registry=registry)
        self.truncated_tokens = Counter(
            "ipu_t5_truncated_tokens", "Tokens of inputs that the sequence_length cut off.", registry=registry
        )
        self.output_tokens = Counter("ipu_t5_output_tokens", "Tokens of finished choices.", registry=registry)
