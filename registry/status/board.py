"""Gathers the evidence, and gives the one report that the page, `check`, metrics and readiness all use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import structs

from registry.budget.caps import scoped
from registry.core.clock import Clock
from registry.core.context import Allowance
from registry.core.errors import StoreError
from registry.core.ledger import CallRecord
from registry.core.limits import TOTAL_SCOPE, model_scope
from registry.health.board import HealthBoard
from registry.health.outcomes import Outcomes, read_outcomes
from registry.models.entry import ModelEntry
from registry.models.model_registry import DynamicModelRegistry
from registry.models.snapshot import Snapshot
from registry.selection.permissions import allowed_tiers, may_use_tier, permission_refusal
from registry.selection.plan import Plan, SelectionRequest, make_plan
from registry.status.budgets import headline, judge_budget, name_of, refused_lately, verdicts_in
from registry.status.diagnosis import IN_A_ROW, Evidence, diagnose, of_pool
from registry.status.report import (
    Alert,
    BudgetState,
    Finding,
    LastCall,
    ModelStatus,
    ServerStatus,
    StatusReport,
    TierStatus,
)
from registry.status.words import in_words, tier_title
from registry.stores.contract import Store
from registry.upstream.monitor import HealthMonitor
from registry.upstream.routes import Route, Routes
from registry.usage.ledger import UsageLedger

LATEST_CALLS = 200
"""How many records are read to see what budgets and tiers have just done."""
PATIENCE_SECONDS = 0.5
"""How long a report waits for the health checks that it starts. Slower ones show in the next."""
_CALLS_SHOWN = 20


class StatusBoard:
    """Tells how models, tiers and budgets are doing. Looking never changes where a call goes."""

    def __init__(
        self,
        registry: DynamicModelRegistry,
        routes: Routes,
        health: HealthBoard,
        monitor: HealthMonitor,
        store: Store,
        usage: UsageLedger,
        clock: Clock,
    ) -> None:
        self._registry = registry
        self._routes = routes
        self._health = health
        self._monitor = monitor
        self._store = store
        self._usage = usage
        self._clock = clock

    def report(
        self,
        caller: Allowance | None = None,
        local_only: bool = False,
        *,
        check_servers: bool = True,
        with_store: bool = True,
        calls: Sequence[CallRecord] | None = None,
    ) -> StatusReport:
        """Blocks. For a `caller`, it covers only what that caller may use. `calls` are the latest."""
        snapshot, allowed = self._registry.snapshot(), allowed_tiers(caller)
        entries = [
            entry
            for entry in list(snapshot.entries.values())
            if not permission_refusal(entry, snapshot, local_only, allowed)
        ]
        # Built first, since only a model with a route hears of the breakers of other processes.
        routes = {entry.id: self._routes.of(entry) for entry in entries if not _barred(entry, snapshot)}
        alerts: list[Alert] = []
        budgets: list[BudgetState] = []
        outcomes: Outcomes = {}
        if error := self._registry.reload_error:
            lines = tuple(line.strip() for line in error.splitlines())
            alerts.append(Alert("down", "configuration", "The last edit was refused", lines))
        try:
            if with_store:
                budgets = self._budgets(caller, {*map(model_scope, routes)}, calls)
                outcomes = read_outcomes(self._store)
        except StoreError as failure:
            alerts.append(Alert("down", "store", "The state store cannot be read", (str(failure),)))
        binding = {TOTAL_SCOPE, *dict(scoped(caller))}
        refusing = [budget for budget in budgets if budget.health == "down"]
        if check_servers:
            self._check_servers(list(routes.values()), outcomes, snapshot)
        models = {
            entry.id: self._model(
                entry, routes.get(entry.id), outcomes, _held_back(entry, refusing, binding), snapshot
            )
            for entry in entries
        }
        viewers = SelectionRequest(local_only=local_only, allowed=allowed, canary=True)
        tiers = [
            _judge_tier(make_plan(snapshot, structs.replace(viewers, tier=tier.id)), models, calls or ())
            for tier in snapshot.tiers.values()
            if may_use_tier(tier.id, snapshot, allowed) and not models.keys().isdisjoint(tier.chain)
        ]
        alerts += _alerts(tiers, budgets, list(models.values()))
        return StatusReport(
            self._clock.now(), alerts, tiers, list(models.values()), budgets, self._monitor.awaits_first_check
        )

    def _budgets(
        self, caller: Allowance | None, models: set[str], calls: Sequence[CallRecord] | None
    ) -> list[BudgetState]:
        """Of a budget that is neither its own nor its team's, a caller learns only that it refuses calls."""
        budgets, now = self._usage.budgets(), self._clock.now()
        if calls is None:
            calls = self._usage.recent(LATEST_CALLS) if any(each.refused_at for each in budgets) else ()
        verdicts = verdicts_in(calls)
        if caller is None:
            return [judge_budget(each, now, verdicts) for each in budgets]
        own, shared, states = dict(scoped(caller)), {TOTAL_SCOPE, *models}, []
        for budget in budgets:
            if budget.scope in own:
                states.append(judge_budget(budget, now, verdicts))
            elif budget.scope in shared:
                state = judge_budget(budget, now, verdicts)
                was_refused = any(verdicts.get((budget.scope, budget.period), ())) and refused_lately(
                    budget, now
                )
                if state.health == "down" or was_refused:
                    states.append(structs.replace(state, cap=None, spent=None, refused_at=None))
        return states

    def _check_servers(self, routes: Sequence[Route], outcomes: Outcomes, snapshot: Snapshot) -> None:
        servers = [
            (route.link, position, server.finding.in_trouble)
            for route in routes
            if route.link
            for position, server in enumerate(self._servers(route, outcomes, snapshot))
        ]
        self._monitor.observe(servers, snapshot.settings, PATIENCE_SECONDS)

    def _model(
        self,
        entry: ModelEntry,
        route: Route | None,
        outcomes: Outcomes,
        held_back: Finding | None,
        snapshot: Snapshot,
    ) -> ModelStatus:
        servers = list(self._servers(route, outcomes, snapshot)) if route else []
        finding = _barred(entry, snapshot) or of_pool([server.finding for server in servers])
        if held_back and finding.health != "down":
            finding = held_back
        return ModelStatus(entry.id, entry.runtime_id, entry.local, finding, servers)

    def _servers(self, route: Route, outcomes: Outcomes, snapshot: Snapshot) -> Iterator[ServerStatus]:
        entry, link, settings = route.entry, route.link, snapshot.settings.breaker
        now, monotonic = self._clock.now(), self._clock.monotonic()
        for position, endpoint in enumerate(route.pool.endpoints):
            server, breaker = endpoint.server, endpoint.breaker
            check = self._monitor.latest_check(link, position) if link else None
            listed = None
            if link and link.codec.lists_every_model and check and not check.error:
                listed = link.codec.is_listed(entry.name, check.names)
            evidence = Evidence(
                now=now,
                refusal=route.pool.quota_refusal(monotonic) or endpoint.refusal(monotonic, settings),
                breaker_closed=breaker.state == "closed",
                outcomes=outcomes.get(entry.id, {}).get(link.places[position] if link else server.url, ()),
                answered_at=endpoint.answered_at + now - monotonic,
                check=check,
                listed=listed,
                recovery_seconds=settings.recovery_timeout_ms / 1000,
            )
            # A breaker becomes half-open only at the next call, so its state can lag.
            rested = breaker.state == "open" and monotonic >= breaker.open_until
            state = "half_open" if rested else breaker.state
            yield ServerStatus(server.url, state, server.in_flight, diagnose(evidence))


def _barred(entry: ModelEntry, snapshot: Snapshot) -> Finding | None:
    """Such a model gets no health check either: where no request may leave the premises, none does."""
    refusal = permission_refusal(entry, snapshot, bool(snapshot.settings.local_only), ()) or entry.refusal
    return Finding.of_refusal(refusal) if refusal else None


def _held_back(entry: ModelEntry, refusing: Sequence[BudgetState], binding: set[str]) -> Finding | None:
    """Flags a model that a budget has refused. `binding` are the scopes that count all the viewer's calls."""
    for budget in refusing:
        if entry.id in budget.refused_models and budget.scope in (*binding, model_scope(entry.id)):
            return Finding("degraded", f"{name_of(budget)} refuses its calls", cause="budget", failing=True)
    return None


def _alerts(
    tiers: list[TierStatus], budgets: list[BudgetState], models: list[ModelStatus]
) -> Iterator[Alert]:
    if not models:
        yield Alert("down", "configuration", "No model is configured")
    for tier in (each for each in tiers if each.health == "down"):
        is_over = {model.finding.cause for model in tier.models} == {"budget"}
        yield Alert("down", "tier", f"{tier.title} is {'over budget' if is_over else 'down'}")
    troubled = sorted((each for each in budgets if each.problem), key=lambda each: each.health != "down")
    yield from (Alert(budget.health, "budget", headline(budget)) for budget in troubled)
    for model in models:
        if model.finding.is_own_fault:
            yield Alert(model.health, "model", f"{model.id}: {in_words(model.finding.cause or '')}")


def _judge_tier(plan: Plan, models: Mapping[str, ModelStatus], calls: Sequence[CallRecord]) -> TierStatus:
    """`models` are those that the viewer may use, and `calls` the latest that it may see."""
    tier, placed = plan.tier, dict(models)
    assert tier is not None
    for each in plan.candidates:
        if each.refusal and (model := models.get(each.entry.id)):
            placed[model.id] = structs.replace(model, finding=Finding.of_refusal(each.refusal))
    own = [placed[model_id] for model_id in tier.chain if model_id in placed]
    latest = [call for call in calls if call.tier == tier.name and call.operation != "embed"][:_CALLS_SHOWN]
    failing = {model.id for model in own if model.finding.failing or model.health == "down"}
    # Some failures, such as a refused key, end a call although a backup is well.
    ends = [call.attempts[-1].model_id in failing and call.error_kind for call in latest if call.attempts]
    is_down = len(failing) == len(own) or (len(ends) >= IN_A_ROW and all(ends[:IN_A_ROW]))
    weight = sum(tier.weights.values())
    return TierStatus(
        tier.name,
        tier_title(tier.name),
        plan.policy.local_only,
        "down" if is_down else "healthy",
        own,
        placed.get(tier.canary or ""),
        tier.settings.canary.percent if tier.settings.canary else None,
        {model.id: tier.weights[model.id] / weight for model in own if tier.weights.get(model.id)},
        _last_call(latest[0]) if latest else None,
        Counter([call.model_id for call in latest]).most_common(),
    )


def _last_call(call: CallRecord) -> LastCall:
    was_cut = call.error_kind and any(attempt.ending == "cut" for attempt in call.attempts)
    cause = "cut" if was_cut else call.error_kind or call.fallback_cause or ""
    return LastCall(call.started_at, call.model_id, in_words(cause))
