"""What selection would do and why, and every way that a prompt could leave the premises."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from msgspec import Struct, structs

from registry.core.blocking import run_blocking
from registry.core.blocks import read_context
from registry.core.context import ExecutionContext, TierId
from registry.core.ports import Driver
from registry.core.prompts import Prompt, read_messages
from registry.core.request import ChatRequest
from registry.models.entry import ModelEntry
from registry.models.model_registry import DynamicModelRegistry
from registry.models.snapshot import Snapshot
from registry.selection.guards import Guards, Rewrite, Verdict
from registry.selection.plan import CallPolicy, Candidate, Plan, SelectionRequest, make_plan, tier_request
from registry.selection.planner import Planner
from registry.selection.strategy import NO_REQUEST, Selector
from registry.upstream.routes import Routes
from registry.usage.writer import UsageWriter


class ExplainedCandidate(Struct, frozen=True):
    """One candidate, with whether it would answer and why."""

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
    would_send: list[str] | None = None
    """The text of each message, where masking or safe mode would change any."""
    policy: CallPolicy | None = None
    """Where its own timeouts or retries differ from the request's."""
    local_only_source: str | None = None
    """The rule by which it must be local, if there is one."""
    identifiers: str = "off"
    identifiers_source: str | None = None


class Exit(Struct, frozen=True):
    """One path by which a prompt could leave the premises."""

    request: str
    model_id: str | None
    destination: str


class Explanation(Struct, frozen=True):
    """What selection would do with one request."""

    layer: TierId | None
    policy: CallPolicy
    candidates: list[ExplainedCandidate]
    exits: list[Exit]
    canary: str | None
    routing_score: float | None
    routing_threshold: float | None


class Explainer(Struct, eq=False):
    """Explains a request, and calls no model. It reads the store, so it sees running services' state."""

    _registry: DynamicModelRegistry
    _planner: Planner
    _selector: Selector
    _guards: Guards
    _routes: Routes
    _usage_writer: UsageWriter
    _driver: Driver
    _safe_mode: Rewrite

    def explain(self, context: ExecutionContext, prompt: Prompt | None = None) -> Explanation:
        snapshot, asked = (
            self._registry.snapshot(),
            ChatRequest(read_messages(prompt)) if prompt else NO_REQUEST,
        )
        context, asked = self._planner.inherit(snapshot, read_context(context), asked)
        request = asked if prompt else None
        plan, _ = run_blocking(self._selector.select(snapshot, context, request, self._driver, canary=False))
        for candidate in plan.candidates:
            if not candidate.refusal:
                self._routes.of(candidate.entry)
        # Brings in the breakers that other processes opened, for the routes that exist by now.
        self._usage_writer.flush()
        # A call without a user may be drawn for the canary, so its model counts among the exits.
        may_draw = plan.group is not None and context.user_id is None
        canary = plan.tier.settings.canary if plan.tier and may_draw else None
        widest = make_plan(plan.snapshot, structs.replace(plan.selection, canary=True)) if canary else plan
        verdicts = self._verdicts(plan, context, asked)
        every = verdicts if widest is plan else self._verdicts(widest, context, asked)
        reached = [each.candidate for each in every if each.sent or each.candidate.refusal]
        policy = plan.snapshot.routing_policy
        return Explanation(
            layer=plan.selection.tier,
            policy=plan.policy,
            candidates=list(_candidates(plan, verdicts, asked)),
            exits=_exits_of("this request", reached),
            canary=f"{canary.model} gets {canary.percent:g}% of calls without a user." if canary else None,
            routing_score=plan.routing_score,
            routing_threshold=policy.threshold if policy and plan.routing_score is not None else None,
        )

    def _verdicts(self, plan: Plan, context: ExecutionContext, asked: ChatRequest) -> list[Verdict]:
        return list(self._guards.dry_run(plan, context, asked, rewrite=self._safe_mode))


def exits(snapshot: Snapshot) -> list[Exit]:
    """Each way out of the premises, over every kind of request that this configuration allows."""
    requests = {
        f"{'layer' if isinstance(tier, int) else 'tier'} {tier}": tier_request(tier, canary=True)
        for tier in snapshot.tiers
    }
    requests |= {"no tier": SelectionRequest(canary=True), "embeddings": SelectionRequest(embedding=True)}
    found = [
        each
        for request, selection in requests.items()
        for each in _exits_of(request, make_plan(snapshot, selection).candidates)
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


def _exits_of(request: str, candidates: Iterable[Candidate]) -> list[Exit]:
    # A model that only lacks its key is listed too: the key may be present where the service runs.
    usable = (each.entry for each in candidates if not each.refusal or each.refusal.cause == "credentials")
    return [Exit(request, entry.id, _destination(entry)) for entry in usable if not entry.local]


def _destination(entry: ModelEntry) -> str:
    if entry.runtime is None:
        return "the application's own ChatModel"
    places = (server.url + (" through a proxy" if server.proxy else "") for server in entry.runtime.servers)
    forwarded = ", and from there to a cloud" if entry.forwarded else ""
    keyless = " (once it has a key)" if entry.refusal else ""
    return f"{', '.join(places) or entry.runtime.id}{forwarded}{keyless}"


def _candidates(plan: Plan, verdicts: list[Verdict], asked: ChatRequest) -> Iterator[ExplainedCandidate]:
    winner = next((each for each in verdicts if not each.refusal), None)
    for each in verdicts:
        candidate, entry, sent = each.candidate, each.candidate.entry, each.sent or asked
        if each.refusal:
            verdict, reason = "passed_over", each.refusal.reason
        elif each is winner:
            verdict, reason = "chosen", "the first that passes every guard"
        else:
            verdict, reason = "standby", "answers if those before it fail"
        yield ExplainedCandidate(
            model_id=entry.id,
            source=candidate.source,
            verdict=verdict,
            reason=reason,
            provider=entry.descriptor.provider,
            provider_rule=entry.rule,
            runtime=entry.runtime_id,
            servers=[server.url for server in entry.runtime.servers] if entry.runtime else [],
            local=entry.local,
            would_send=None if sent.messages == asked.messages else [turn.text for turn in sent.messages],
            policy=None if candidate.policy == plan.policy else candidate.policy,
            local_only_source=candidate.protection.local_only or None,
            identifiers=candidate.protection.identifiers,
            identifiers_source=candidate.protection.identifiers_source or None,
        )
