"""The Prometheus metrics at /metrics. No label contains client-supplied text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ctx_to_lora.engine.scheduler import Scheduler
from ctx_to_lora.serve.adapter_store import AdapterStore
from ctx_to_lora.serve.retriever import Retriever

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)


class Metrics:
    def __init__(self, store: AdapterStore, scheduler: Scheduler, retriever: Retriever) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        options: dict = {"namespace": "ctx_to_lora", "registry": self.registry}
        self.requests = Counter("requests", "By status; 499 is a client disconnect", ["route", "status"], **options)
        self.seconds = Histogram(
            "request_seconds", "Time to the end of the response", ["route"], buckets=_SECONDS, **options
        )
        self.first_token = Histogram("first_token_seconds", "Time to first token", buckets=_SECONDS, **options)
        self.tokens = Counter("tokens", "Tokens of prompts and of completions", ["kind"], **options)
        self.open_requests = Gauge("open_requests", "POST requests queued or running", **options)
        gauges = {
            "waiting_requests": ("Chat requests queued for batch capacity", lambda: len(scheduler.waiting)),
            "batch_rows": ("Answers being decoded", lambda: len(scheduler.batch.sequences)),
            "kv_cache_bytes": ("The batch's keys and values", lambda: scheduler.batch.kv_cache_bytes),
            "documents": ("Documents in the store", lambda: len(store.documents)),
            "adapter_cache_bytes": ("Stored adapters kept in memory", lambda: store.cache.currsize),
            "passage_cache_bytes": ("Passage indexes, summaries and their adapters", lambda: retriever.nbytes),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(name, meaning, **options).set_function(read)
