"""What /metrics reports, for Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mindtrain.server.worker import Worker

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, worker: Worker) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace="mindtrain", registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(name, text, namespace="mindtrain", buckets=_SECONDS, registry=registry)

        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            Gauge(name, text, namespace="mindtrain", registry=registry).set_function(read)

        self.requests = counter("requests", "Completion requests; 499 if the client left", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts")
        self.cached_tokens = counter("cached_prompt_tokens", "Those that the KV cache held already")
        self.new_tokens = counter("generated_tokens", "Tokens that were generated")
        self.first_token = seconds(
            "time_to_first_token_seconds", "From a request to its first token"
        )
        self.duration = seconds("request_duration_seconds", "From a request to its last token")
        scheduler = worker.engine.scheduler
        gauge("sequences_running", "Sequences in the batch", lambda: len(scheduler.running))
        gauge("sequences_waiting", "Sequences in the queue", lambda: worker.waiting)
        gauge(
            "kv_cache_usage_ratio",
            "The KV cache's share in use",
            lambda: 1 - scheduler.pool.free / scheduler.pool.size,
        )
        gauge(
            "preemptions",
            "Times that a sequence had to give up its cache",
            lambda: scheduler.preemptions,
        )
