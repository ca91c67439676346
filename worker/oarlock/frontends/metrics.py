"""Prometheus metrics. Nothing is counted for each token: calls report as they end, and the rest is read when asked."""

import time
from collections.abc import Iterator, Sequence

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from oarlock.serving.fleet.fleet import Fleet
from oarlock.serving.fleet.status import replica_statuses
from oarlock.serving.requests.admission import Usage

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]
_TOKENS = [2**power for power in range(21)]
_REPLICA_FIELDS = [  # Each metric's kind, name, field of ReplicaStatus, and help.
    (GaugeMetricFamily, "running_requests", "running_requests", "Requests that hold a slot"),
    (GaugeMetricFamily, "used_pages", "used_pages", "KV pages that requests hold"),
    (GaugeMetricFamily, "total_pages", "total_pages", "KV pages in the pool"),
    (CounterMetricFamily, "restarts", "restarts", "Times that the replica was rebuilt"),
    (CounterMetricFamily, "preemptions", "preemptions", "Times that a running request was paused to make room"),
    (CounterMetricFamily, "guesses", "draft_tokens", "Tokens that speculation guessed"),
    (CounterMetricFamily, "right_guesses", "accepted_tokens", "Guesses that were accepted"),
]


class Metrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._calls = Counter("oarlock_calls", "Calls that ended", ["method", "status"], registry=registry)
        self._prompt = Counter("oarlock_prompt_tokens", "Prompt tokens", registry=registry)
        self._cached = Counter("oarlock_cached_tokens", "Prompt tokens found in the prefix cache", registry=registry)
        self._output = Counter("oarlock_output_tokens", "Generated tokens", registry=registry)
        self._finishes = Counter("oarlock_finishes", "Choices that finished", ["reason"], registry=registry)

        def histogram(name: str, summary: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"oarlock_{name}", summary, buckets=buckets, registry=registry)

        self._queue = histogram("queue_seconds", "From a call's arrival until it has a slot", _SECONDS)
        self._first_token = histogram("first_token_seconds", "From a call's arrival", _SECONDS)
        self._between_tokens = histogram("between_tokens_seconds", "Each call's mean", _SECONDS)
        self._whole_call = histogram("call_seconds", "Of calls that ran the model and ended OK", _SECONDS)
        self._prompt_length = histogram("prompt_length_tokens", "Of each call that ran the model", _TOKENS)
        self._output_length = histogram("output_length_tokens", "Of each choice that finished", _TOKENS)

    def observe(self, method: str, status: str, began: float, usage: Usage) -> None:
        self._calls.labels(method, status).inc()
        self._prompt.inc(usage.prompt_tokens)
        self._cached.inc(usage.cached_tokens)
        self._output.inc(usage.output_tokens)
        if usage.started_at is not None:
            self._queue.observe(usage.started_at - began)
        if usage.first_token_at is not None:
            self._first_token.observe(usage.first_token_at - began)
        if usage.seconds_between_tokens is not None:
            self._between_tokens.observe(usage.seconds_between_tokens)
        if usage.prompt_tokens:
            self._prompt_length.observe(usage.prompt_tokens)
            if status == "OK":
                self._whole_call.observe(time.monotonic() - began)
        for reason, tokens in usage.finishes:
            self._finishes.labels(reason).inc()
            self._output_length.observe(tokens)

    def collect(self) -> Iterator[Metric]:
        replicas = replica_statuses(self._fleet)
        queued = self._fleet.router.waiting + sum(each.open_requests - each.running_requests for each in replicas)
        yield GaugeMetricFamily("oarlock_queued_requests", "Requests that wait for a slot or a replica", queued)
        yield GaugeMetricFamily("oarlock_serving_replicas", "Replicas that are up", len(self._fleet.router.replicas))
        for kind, name, field, summary in _REPLICA_FIELDS:
            family = kind(f"oarlock_{name}", summary, labels=["replica"])
            for index, replica in enumerate(replicas):
                family.add_metric([str(index)], getattr(replica, field))
            yield family

    async def answer(self, request: web.BaseRequest) -> web.Response:
        return web.Response(body=generate_latest(self._registry), headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})
