"""Latency and throughput of any OpenAI-compatible endpoint. Give it an `Endpoint` with `retries=0`."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.files import write_atomically
from ctx_to_lora.formatting import format_number, format_table
from ctx_to_lora.openai_client import Endpoint, EndpointError, map_concurrently

PERCENTILES = (5, 10, 25, 50, 75, 90, 95, 99)
_TOPICS = (
    "rivers, bread, clocks, bees, bridges, chess, glass, tides, maps, violins, comets, libraries, wool, trains, salt, "
    "deserts, lighthouses"
)
PROMPTS = tuple(f"Write a long story about {topic}." for topic in _TOPICS.split(", "))


@dataclass(frozen=True)
class Sweep:
    concurrency: Sequence[int] = (1, 3, 5, 6, 8, 10)
    requests: int = 3  # per client, at each concurrency
    stress_requests: int = 5
    max_tokens: int = 64
    latency_limit_seconds: float = 5.0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            require(np.size(value) and np.min(value) > 0, f"{name} is {value}; it must be above zero.")


@dataclass(frozen=True)
class Workload:
    """Closed-loop load: client i uses `models[i % len(models)]`, and sends a request when its previous one ends."""

    models: Sequence[str]
    prompts: Sequence[str] = PROMPTS
    max_tokens: int = Sweep.max_tokens
    body: Mapping[str, Any] = field(default_factory=dict)  # extra fields of each request


@dataclass(frozen=True)
class Timing:
    seconds: float
    first_token_seconds: float | None = None  # None if the answer was empty
    tokens: int | None = None  # None if the server did not count them
    error: str | None = None


@dataclass(frozen=True)
class Level:
    """The measurements at one concurrency. Rates and latencies cover only the successful requests."""

    clients: int
    requests: int
    errors: dict[str, int]  # counts by error message
    requests_per_second: float
    tokens_per_second: float | None
    tokens_per_request: float | None
    latency_seconds: dict[str, float]  # "mean", "p50" and so on; empty if nothing succeeded
    first_token_seconds: dict[str, float]

    @classmethod
    def from_timings(cls, clients: int, timings: Sequence[Timing], seconds: float) -> "Level":
        succeeded = [timing for timing in timings if timing.error is None]
        counts = [timing.tokens for timing in succeeded if timing.tokens is not None]
        has_token_counts = succeeded and len(counts) == len(succeeded)
        return cls(
            clients,
            len(timings),
            dict(Counter(timing.error for timing in timings if timing.error is not None)),
            len(succeeded) / seconds,
            sum(counts) / seconds if has_token_counts else None,
            sum(counts) / len(succeeded) if has_token_counts else None,
            _summarize_distribution([timing.seconds for timing in succeeded]),
            _summarize_distribution(
                [timing.first_token_seconds for timing in succeeded if timing.first_token_seconds is not None]
            ),
        )

    @property
    def failed(self) -> int:
        return sum(self.errors.values())


@dataclass(frozen=True)
class Profile:
    stress: Level
    levels: list[Level]
    latency_limit_seconds: float

    @property
    def best(self) -> Level | None:
        """The fastest level that had no errors and kept its p90 latency within the limit."""
        error_free = [level for level in self.levels if not level.errors]
        within_limit = [level for level in error_free if level.latency_seconds["p90"] <= self.latency_limit_seconds]
        return max(within_limit, key=lambda level: level.requests_per_second, default=None)

    @property
    def errors(self) -> Counter[str]:
        return sum((Counter(level.errors) for level in [self.stress, *self.levels]), Counter())

    def require_no_errors(self) -> None:
        require(not self.errors, f"{self.errors.total()} requests failed. The first: {next(iter(self.errors), '')}")

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "best": self.best and asdict(self.best), "errors": dict(self.errors)}

    def __str__(self) -> str:
        latencies = self.stress.latency_seconds
        parts = [f"Stress check: {self.stress.requests} requests one after another, {self.stress.failed} failed."]
        if latencies:
            parts.append(
                format_table(
                    ["", *latencies], [["Latency (s)", *(format_number(value, 3) for value in latencies.values())]]
                )
            )
        if self.levels:
            times = [f"{name} (s)" for name in ("First token p50", "Mean", "p50", "p90", "p99")]
            header = ["Clients", "Requests", "Errors", "Requests/s", "Tokens/s", *times]
            parts.append(format_table(header, map(_format_row, self.levels)))
            verdict = "no level that was measured, or none without errors"
            if best := self.best:
                verdict = f"{best.requests_per_second:.2f} requests/s, at concurrency {best.clients}"
            parts.append(f"Within a p90 latency of {self.latency_limit_seconds:g} s: {verdict}.")
        parts += [f"{count} failed: {message}" for message, count in self.errors.most_common()]
        return "\n\n".join(parts)

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(11, 3.4), layout="constrained")
        rate, latency, first_token = figure.subplots(1, 3, sharex=True)
        clients = [level.clients for level in self.levels]
        has_token_counts = all(level.tokens_per_second for level in self.levels)
        rates = [level.tokens_per_second if has_token_counts else level.requests_per_second for level in self.levels]
        rate.plot(clients, np.array(rates), "o-")
        rate.set(title="Throughput", ylabel="output tokens/s" if has_token_counts else "requests/s")
        for level, height in zip(self.levels, rates, strict=True):
            if level.errors:
                rate.annotate(f"{level.failed} failed", (level.clients, height or 0), color="firebrick", va="bottom")
        for name in ("p50", "p90", "p99"):
            latency.plot(clients, [lv.latency_seconds.get(name, np.nan) for lv in self.levels], "o-", label=name)
            first_token.plot(clients, [lv.first_token_seconds.get(name, np.nan) for lv in self.levels], "o-")
        latency.axhline(self.latency_limit_seconds, color="gray", linestyle="--", label="limit")
        latency.set(title="Latency", ylabel="seconds")
        latency.legend()
        first_token.set(title="Time to first token", ylabel="seconds")
        for axes in figure.axes:
            axes.set(xlabel="clients", xticks=clients, ylim=(0, axes.get_ylim()[1] * 1.05))
            axes.grid(alpha=0.3)
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, dpi=130)


def wait_until_ready(endpoint: Endpoint, seconds: float) -> None:
    """Poll for up to `seconds` until the server lists its models. A wrong key or URL fails immediately."""
    deadline = time.monotonic() + seconds
    with tqdm(desc=f"Waiting for {endpoint.url}", bar_format="{desc}: {elapsed}", delay=1, leave=False) as bar:
        while True:
            try:
                endpoint.list_models()
                return
            except EndpointError as error:
                if error.status is not None and error.status < 500 and error.status != 429:
                    raise
                if time.monotonic() >= deadline:
                    raise CtxToLoraError(f"The server was not ready in {seconds:g} s. {error}") from error
            time.sleep(0.2)
            bar.update()


def time_request(endpoint: Endpoint, workload: Workload, model: str, prompt: str) -> Timing:
    body = {"max_tokens": workload.max_tokens, "stream_options": {"include_usage": True}, **workload.body}
    start = time.perf_counter()
    first_token_seconds = None
    tokens = None
    error = None
    try:
        for chunk in endpoint.stream_chat([{"role": "user", "content": prompt}], **body | {"model": model}):
            deltas = [choice.get("delta") or {} for choice in chunk.get("choices") or []]
            if first_token_seconds is None and any(
                value for delta in deltas for key, value in delta.items() if key != "role"
            ):
                first_token_seconds = time.perf_counter() - start
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    except EndpointError as failure:
        error = str(failure)
    return Timing(time.perf_counter() - start, first_token_seconds, tokens, error)


def measure_level(endpoint: Endpoint, workload: Workload, clients: int, requests_each: int) -> Level:
    cancelled = Event()

    def run_client(index: int) -> list[Timing]:
        model = workload.models[index % len(workload.models)]
        timings = []
        for request_index in range(index, clients * requests_each, clients):
            if not cancelled.is_set():
                timings.append(
                    time_request(endpoint, workload, model, workload.prompts[request_index % len(workload.prompts)])
                )
                bar.update()
        return timings

    bar = tqdm(total=clients * requests_each, desc=f"Concurrency {clients}", unit="request", delay=1, leave=False)
    with closing(bar):
        start = time.perf_counter()
        try:
            timings = [
                timing
                for client_timings in map_concurrently(run_client, range(clients), clients)
                for timing in client_timings
            ]
        finally:
            cancelled.set()  # after Ctrl-C, the clients must stop sending
        return Level.from_timings(clients, timings, time.perf_counter() - start)


def profile_endpoint(endpoint: Endpoint, workload: Workload, sweep: Sweep) -> Profile:
    """Run the stress check, which also warms up the server, and then the sweep unless every request failed."""
    stress = measure_level(endpoint, workload, 1, sweep.stress_requests)
    concurrency = sweep.concurrency if stress.failed < stress.requests else ()
    levels = [measure_level(endpoint, workload, clients, sweep.requests) for clients in concurrency]
    return Profile(stress, levels, sweep.latency_limit_seconds)


def _summarize_distribution(values: Sequence[float]) -> dict[str, float]:
    if not values:
        return {}
    return {"mean": float(np.mean(values))} | {f"p{p}": float(np.percentile(values, p)) for p in PERCENTILES}


def _format_row(level: Level) -> list[str]:
    times = [level.first_token_seconds.get("p50"), *map(level.latency_seconds.get, ("mean", "p50", "p90", "p99"))]
    counts = map(str, (level.clients, level.requests, level.failed))
    rates = [format_number(level.requests_per_second, 2), format_number(level.tokens_per_second, 1)]
    return [*counts, *rates, *(format_number(seconds, 3) for seconds in times)]
