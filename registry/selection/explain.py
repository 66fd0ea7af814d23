"""What selection would do and why, and every way that a prompt could leave the premises."""

from __future__ import annotations

from msgspec import Struct

from registry.budget.meter import caps_for
from registry.budget.prices import FREE
from registry.client.prompts import Prompt, read_messages
from registry.client.router import Router
from registry.core.blocking import run_blocking
from registry.core.context import ExecutionContext
from registry.core.errors import StoreError
from registry.core.money import month_of
from registry.core.refusal import Refusal
from registry.core.request import ChatRequest
from registry.execution.chat_job import ChatJob
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.selection.plan import CallPolicy, Candidate, Plan, SelectionRequest, make_plan
from registry.stores.contract import Spend, Store


class ExplainedCandidate(Struct, frozen=True):
    model_id: str
    source: str
    verdict: str
    """`chosen`, `standby` or `passed_over`."""
    reason: str
    provider: str | None
    provider_rule: str
    runtime: str
    servers: list[str]
    local: bool


class Exit(Struct, frozen=True):
    """One path by which a prompt could leave the premises."""

    request: str
    model_id: str | None
    destination: str


class Explanation(Struct, frozen=True):
    layer: int | None
    policy: CallPolicy
    candidates: list[ExplainedCandidate]
    exits: list[Exit]


class Explainer:
    """Calls no model. It reads the store, so it sees the breakers and spend of running services too."""

    def __init__(self, router: Router, store: Store) -> None:
        self._router = router
        self._services = router.services
        self._store = store

    def explain(self, context: ExecutionContext, prompt: Prompt | None = None) -> Explanation:
        request = ChatRequest(read_messages(prompt)) if prompt else None
        plan = run_blocking(self._router.plan(context, request))
        for candidate in plan.candidates:
            if not candidate.refusal:
                self._services.routes.of(candidate.entry)
        self._services.usage_writer.flush()
        verdicts: list[ExplainedCandidate] = []
        for candidate in plan.candidates:
            refusal = self._refusal(plan, candidate, context, request)
            has_winner = any(each.verdict == "chosen" for each in verdicts)
            verdicts.append(_verdict(candidate, refusal, has_winner))
        return Explanation(plan.selection.layer, plan.policy, verdicts, _exits_of("this request", plan))

    def _refusal(
        self, plan: Plan, candidate: Candidate, context: ExecutionContext, request: ChatRequest | None
    ) -> Refusal | None:
        return (
            candidate.refusal
            or (ChatJob(request).refusal(candidate) if request else None)
            or self._services.routes.health_refusal(candidate.entry, plan.snapshot.settings.breaker)
            or self._budget_refusal(plan.snapshot, candidate, context, request)
        )

    def _budget_refusal(
        self, snapshot: Snapshot, candidate: Candidate, context: ExecutionContext, request: ChatRequest | None
    ) -> Refusal | None:
        entry, now = candidate.entry, self._services.clock.now()
        caps = {
            scope: cap
            for scope, cap in caps_for(snapshot, entry, context.allowance).items()
            if cap is not None
        }
        if not caps or (price := self._services.prices.of(entry)) is FREE:
            return None
        if price is None:
            return Refusal("budget", "it is under a budget, and its price is unknown")
        try:
            spend = self._store.spend(month_of(now, snapshot.zone), now)
        except StoreError as error:
            return Refusal("store", f"its budget cannot be checked: {error}")
        exchange = ChatJob(request or ChatRequest(())).exchange(
            candidate, self._services.routes.of(entry), True
        )
        worst = price.worst_nanos(exchange.forecast()[0])
        for scope, cap in caps.items():
            if spend.get(scope, Spend()).spent_nanos + worst > cap:
                return Refusal(
                    "budget", f"the monthly budget ({scope}) has less left than this call could cost"
                )
        return None


def exits(snapshot: Snapshot) -> list[Exit]:
    """Over every kind of request that this configuration allows."""
    wishes = {
        f"layer {number}": SelectionRequest(layer=number, layer_source=f"tier:{number}")
        for number in snapshot.chains
    }
    wishes |= {"no tier": SelectionRequest(), "embeddings": SelectionRequest(embedding=True)}
    found = [
        each
        for request, selection in wishes.items()
        for each in _exits_of(request, make_plan(snapshot, selection))
    ]
    if snapshot.settings.local_only:
        return found
    reached = {each.model_id for each in found}
    others = [
        entry
        for entry in snapshot.entries.values()
        if not (entry.local or entry.refusal or entry.id in reached)
    ]
    found += [Exit("a request that names it", entry.id, _destination(entry)) for entry in others]
    return [
        *found,
        Exit("Python code that names another model", None, "any provider whose credentials are set"),
    ]


def _exits_of(request: str, plan: Plan) -> list[Exit]:
    # A model that only lacks its key is listed too: the key may be present where the service runs.
    usable = (
        each.entry for each in plan.candidates if not each.refusal or each.refusal.cause == "credentials"
    )
    return [Exit(request, entry.id, _destination(entry)) for entry in usable if not entry.local]


def _destination(entry: ModelEntry) -> str:
    if entry.runtime is None:
        return "the application's own ChatModel"
    places = (server.url + (" through a proxy" if server.proxy else "") for server in entry.runtime.servers)
    forwarded = ", and from there to a cloud" if entry.forwarded else ""
    return (
        (", ".join(places) or entry.runtime.id)
        + forwarded
        + (" (once it has a key)" if entry.refusal else "")
    )


def _verdict(candidate: Candidate, refusal: Refusal | None, has_winner: bool) -> ExplainedCandidate:
    entry = candidate.entry
    if refusal:
        verdict, reason = "passed_over", refusal.reason
    elif has_winner:
        verdict, reason = "standby", "answers if those before it fail"
    else:
        verdict, reason = "chosen", "the first that passes every guard"
    servers = [server.url for server in entry.runtime.servers] if entry.runtime else []
    provider = entry.descriptor.provider
    return ExplainedCandidate(
        entry.id,
        candidate.source,
        verdict,
        reason,
        provider,
        entry.rule,
        entry.runtime_id,
        servers,
        entry.local,
    )
