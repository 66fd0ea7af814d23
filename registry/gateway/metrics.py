"""Prometheus metrics. Every label's values come from the configuration or from a fixed list."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from registry.container import RegistryContainer
from registry.core.errors import StoreError
from registry.core.ledger import CallRecord
from registry.gateway.callers import SIGNED_IN

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """Counts the gateway's calls for Prometheus."""

    def __init__(self, container: RegistryContainer) -> None:
        self._container = container
        self._registry = container.registry()
        self._own = own = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
            # `labels` costs more than counting does.
            return cache(Counter(f"modelreg_{name}", meaning, labels, registry=own).labels)

        def histogram(name: str, meaning: str, *labels: str) -> Callable[..., Histogram]:
            seconds = Histogram(f"modelreg_{name}_seconds", meaning, labels, registry=own, buckets=_BUCKETS)
            return cache(seconds.labels)

        self._calls = counter("calls", "Finished calls.", "operation", "model", "key", "team", "outcome")
        self._tokens = counter("tokens", "Tokens used.", "model", "type")
        self._cost = counter("cost_usd", "Known cost in US dollars.", "model", "key", "team")
        self._fallbacks = counter("fallbacks", "Calls that went past their first candidate.", "cause")
        self._failures = counter("attempt_failures", "Attempts that gave no answer.", "model", "kind")
        self._errors = counter("gateway_errors", "Error responses and error events.", "status", "code")
        self._duration = histogram("call_duration", "Time of answered calls.", "operation", "model")
        self._waits = histogram("wait", "Waits of the calls that had to wait for their turn.", "priority")

    def count_call(self, record: CallRecord) -> None:
        model, (key, team) = "", self._caller(record)
        for attempt in record.attempts:
            model, usage = self._model(attempt.model_id), attempt.usage
            self._tokens(model, "input").inc(usage.input_tokens)
            self._tokens(model, "output").inc(usage.output_tokens)
            if attempt.cost_nanos:
                self._cost(model, key, team).inc(attempt.cost_nanos / 1e9)
            if attempt.error_kind:
                self._failures(model, attempt.error_kind).inc()
        self._calls(record.operation, model, key, team, record.error_kind or "ok").inc()
        if record.model_id:
            self._duration(record.operation, model).observe(record.latency_ms / 1000)
        if record.waited_ms:
            self._waits(record.priority).observe(record.waited_ms / 1000)
        if record.fallback_cause:
            self._fallbacks(record.fallback_cause).inc()

    def count_error(self, status: int, code: str) -> None:
        self._errors(status, code).inc()

    def render(self) -> bytes:
        """Blocks on the store."""
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        counted = self._own
        if os.environ.get(SHARED_FOLDER_VARIABLE):
            MultiProcessCollector(counted := CollectorRegistry())  # type: ignore[no-untyped-call]
        yield from (metric for metric in counted.collect() if metric.name.startswith("modelreg_"))
        # Read from the store at each scrape, so that every worker gives the same.
        up = GaugeMetricFamily("modelreg_model_up", "0 while its status is down.", labels=["model"])
        for model in self._container.status_board().report().models:
            up.add_metric([model.id], model.health != "down")
        limit = GaugeMetricFamily("modelreg_budget_limit_usd", "The budget.", labels=["scope", "period"])
        spent = GaugeMetricFamily(
            "modelreg_budget_spent_usd", "Spent in this period.", labels=["scope", "period"]
        )
        with suppress(StoreError):
            for budget in self._container.usage().budgets():
                limit.add_metric([budget.scope, budget.period], float(budget.cap))
                spent.add_metric([budget.scope, budget.period], float(budget.spent))
        meaning = "1 while the last edit is refused, and an older configuration is in use."
        refused = GaugeMetricFamily(
            "modelreg_config_edit_refused", meaning, bool(self._registry.reload_error)
        )
        yield from (up, limit, spent, refused)

    def _model(self, model_id: str) -> str:
        """An application that shares the container can call models, and name allowances, without end."""
        return model_id if model_id in self._registry.snapshot().entries else "other"

    def _caller(self, record: CallRecord) -> tuple[str, str]:
        """The labels `key` and `team`."""
        if (key := record.allowance) is None:
            return "", ""
        gateway, team = self._registry.snapshot().settings.gateway, record.team or ""
        if team and team not in gateway.teams:
            team = "other"
        return key if key in gateway.keys or key == SIGNED_IN + team else "other", team
