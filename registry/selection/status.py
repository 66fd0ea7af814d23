"""How each configured model is doing now, as far as calls and health checks have shown."""

from __future__ import annotations

from math import inf
from typing import Literal

from msgspec import Struct

from registry.core.context import TierId
from registry.core.ports import Clock
from registry.health.board import HealthBoard
from registry.health.monitor import HealthMonitor
from registry.health.pool import Endpoint
from registry.health.routes import Route, Routes
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.models.tiers import Tier
from registry.selection.plan import make_plan, tier_request
from registry.settings.schema import BreakerSettings
from registry.usage.writer import UsageWriter

Health = Literal["healthy", "unchecked", "degraded", "down"]

MAX_OTHER_MODELS = 24


class ServerStatus(Struct, frozen=True):
    """How one model is doing on one server."""

    url: str
    health: Health
    breaker: str
    in_flight: int
    problem: str | None


class ModelHealth(Struct, frozen=True):
    """How one model is doing on all its servers."""

    id: str
    runtime: str
    local: bool
    health: Health
    problem: str | None
    servers: list[ServerStatus]


class ChainStatus(Struct, frozen=True):
    """How one tier's models are doing."""

    layer: TierId | None
    """`None` for the models that are in no tier."""
    local_only: bool
    models: list[ModelHealth]


class StatusBoard:
    """Its methods block. They start the health checks that are due, and wait for none."""

    def __init__(
        self,
        routes: Routes,
        health: HealthBoard,
        monitor: HealthMonitor,
        usage_writer: UsageWriter,
        clock: Clock,
    ) -> None:
        self._routes = routes
        self._health = health
        self._monitor = monitor
        self._usage_writer = usage_writer
        self._clock = clock

    def chains(self, snapshot: Snapshot) -> list[ChainStatus]:
        layered = {model_id for tier in snapshot.tiers.values() for model_id in tier.chain}
        others = [entry for entry in list(snapshot.entries.values()) if entry.id not in layered]
        del others[MAX_OTHER_MODELS:]
        for entry in (*map(snapshot.entries.__getitem__, layered), *others):
            if not entry.refusal:
                self._watch(snapshot, entry)
        # Brings in the breakers that other processes opened, for the routes that exist by now.
        self._usage_writer.flush()
        chains = [self._tier(snapshot, tier) for tier in snapshot.tiers.values() if tier.chain]
        if others:
            chains.append(ChainStatus(None, False, [self._model(snapshot, entry) for entry in others]))
        return chains

    def can_answer(self, snapshot: Snapshot) -> bool:
        """Whether a call to some model would be tried now."""
        return any(
            not entry.refusal
            and not self._health.refusal(self._watch(snapshot, entry).pool, snapshot.settings.breaker)
            for entry in list(snapshot.entries.values())
        )

    def _watch(self, snapshot: Snapshot, entry: ModelEntry) -> Route:
        route = self._routes.of(entry)
        self._monitor.check_if_due(route, snapshot.settings)
        return route

    def _tier(self, snapshot: Snapshot, tier: Tier) -> ChainStatus:
        plan = make_plan(snapshot, tier_request(tier.id))
        models = [
            _barred(each.entry, each.refusal.reason) if each.refusal else self._model(snapshot, each.entry)
            for each in plan.candidates[: len(tier.chain)]
        ]
        return ChainStatus(tier.id, plan.policy.local_only, models)

    def _model(self, snapshot: Snapshot, entry: ModelEntry) -> ModelHealth:
        if refusal := entry.refusal:
            return _barred(entry, refusal.reason)
        route, settings = self._routes.of(entry), snapshot.settings.breaker
        now = self._clock.monotonic()
        servers = [_server(route, endpoint, now, settings) for endpoint in route.pool.endpoints]
        states = {server.health for server in servers}
        health: Health = "degraded" if states & {"down", "degraded"} else "healthy"
        if len(states) == 1:
            health = servers[0].health
        problem = next((server.problem for server in servers if server.problem), None)
        if refusal := self._health.refusal(route.pool, settings):
            health, problem = "down", refusal.reason
        return ModelHealth(entry.id, entry.runtime_id, entry.local, health, problem, servers)


def _barred(entry: ModelEntry, reason: str) -> ModelHealth:
    return ModelHealth(entry.id, entry.runtime_id, entry.local, "down", reason, [])


def _server(route: Route, endpoint: Endpoint, now: float, settings: BreakerSettings) -> ServerStatus:
    health, problem = _diagnosis(route, endpoint, now, settings)
    server, breaker = endpoint.server, endpoint.breaker
    state = "half_open" if breaker.state == "open" and now >= breaker.open_until else breaker.state
    return ServerStatus(server.url, health, state, server.in_flight, problem)


def _diagnosis(
    route: Route, endpoint: Endpoint, now: float, settings: BreakerSettings
) -> tuple[Health, str | None]:
    server, breaker = endpoint.server, endpoint.breaker
    if refusal := endpoint.refusal(now, settings):
        return "down", refusal.reason
    if breaker.state != "closed":
        return "degraded", f"on trial after {breaker.reason}"
    if breaker.failures:
        return (
            "degraded",
            f"{breaker.failures} of the {settings.failure_threshold} failures that open its breaker",
        )
    if endpoint.answered_at >= server.checked_at:
        return "healthy", None
    if server.check_error:
        return "degraded", f"its last health check failed: {server.check_error}"
    if server.listed is None:
        return ("healthy" if endpoint.answered_at > -inf else "unchecked"), None
    codec = route.link.codec if route.link else None
    if codec and codec.lists_every_model and not codec.is_listed(route.entry.name, server.listed):
        return "degraded", "its server does not list this model"
    return "healthy", None
