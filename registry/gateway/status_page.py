"""The status page: one file that holds no data, the report that it fetches, and readiness."""

from __future__ import annotations

import asyncio
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs

from msgspec import structs

from registry.container import RegistryContainer
from registry.core.errors import StoreError
from registry.core.ledger import CallRecord
from registry.core.limits import TOTAL_SCOPE, USER_PREFIX, split_day
from registry.gateway.exchange import Caller, Response
from registry.gateway.status_calls import CallViews
from registry.gateway.status_spend import Spend, destinations, figures
from registry.models.snapshot import Snapshot
from registry.status.board import LATEST_CALLS
from registry.status.budgets import fullest, headline, verdicts_in
from registry.status.canaries import Comparison, compare
from registry.status.report import Alert, BudgetState, Finding, ModelStatus, StatusReport
from registry.status.words import in_words
from registry.stores.contract import QueueState
from registry.usage.report import UsageReport


def beside_page(name: str) -> tuple[str, str]:
    """The paths of a file that the page asks for beside itself, wherever it is mounted."""
    return f"/{name}", f"/status/{name}"


PAGES = ("/", "/status", "/status/")
REPORTS = beside_page("status.json")
PRIVATE = (
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
)
RECENT_CALLS = 20
MAX_BUDGETS = 50
MAX_TEAMS = 20
MAX_QUEUES = 50
MAX_REFUSED_USERS = 10
MAX_SOUND_MODELS = 24
"""Of the models in no tier. Those with a fault are all shown."""

_SCRIPTS = ("dom.js", "cards.js", "calls.js", "spend.js", "status.js")
_TEAM_CALLS_SEARCHED = 1000
"""For the recent calls of one person who signed in."""
_READY_SECONDS = 0.8
"""Under the one second that Kubernetes gives a probe."""


@cache
def page() -> tuple[bytes, Sequence[tuple[bytes, bytes]]]:
    """Style and script go inline, allowed by their hashes, so the page needs no route that is open to all."""
    folder = files("registry.gateway") / "page"
    html, style = ((folder / name).read_text("utf-8") for name in ("status.html", "status.css"))
    script = "\n".join((folder / name).read_text("utf-8") for name in _SCRIPTS)
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html.encode(), (*PRIVATE, (b"content-security-policy", policy.encode()))


async def is_ready(container: RegistryContainer) -> bool:
    """A store that fails makes it unready only if calls are refused without the store."""
    board = container.status_board()
    if container.registry().snapshot().derived[_needs_store]:
        try:
            if await asyncio.wait_for(asyncio.to_thread(container.meter().store_problem), _READY_SECONDS):
                return False
        except TimeoutError:
            return False
    with suppress(TimeoutError):
        return (await asyncio.wait_for(asyncio.to_thread(board.report), _READY_SECONDS)).ready
    return board.report(check_servers=False, with_store=False).ready


def _needs_store(snapshot: Snapshot) -> bool:
    """True if a budget or the audit record may hold calls back. Rate limits do without the store."""
    gateway = snapshot.settings.gateway
    callers = (*gateway.keys.values(), *gateway.teams.values())
    has_budgets = snapshot.has_budgets or any((c.monthly_usd, c.daily_usd) != (None, None) for c in callers)
    is_audited = snapshot.settings.audit != "off"
    return any(
        (has_budgets and (entry.price or not entry.free)) or (is_audited and not entry.local)
        for entry in list(snapshot.entries.values())
    )


def spend(container: RegistryContainer, caller: Caller, query: bytes, as_csv: bool) -> Response:
    """Blocks on the store."""
    found = Spend(container, caller, query)
    if as_csv:
        return Response.of(b"text/csv; charset=utf-8", found.csv().encode(), PRIVATE)
    return Response.of_json(found.view(), PRIVATE)


def report(container: RegistryContainer, caller: Caller, query: bytes = b"") -> dict[str, Any]:
    """Blocks on the store. A caller gets its own part, a monitor no calls, and only an admin addresses."""
    own = caller.allowance if caller.role == "caller" else None
    ledger, snapshot = container.usage(), container.registry().snapshot()
    views, calls = CallViews(caller, snapshot), []
    with suppress(StoreError):  # The board reports a store that fails.
        latest = ledger.recent(_TEAM_CALLS_SEARCHED if caller.signed_in else LATEST_CALLS, views.key)
        calls = [*filter(views.may_see, latest)]
    status = container.status_board().report(own, caller.local_only and own is not None, calls=calls)
    usage: dict[str, Any] = {}
    try:
        if not any(alert.subject == "store" for alert in status.alerts):
            usage["user_budgets"] = _user_budgets(container, caller, calls, status)
            if caller.role != "monitor":
                usage["calls"] = [views.of(record) for record in calls[:RECENT_CALLS]]
                usage |= _searched(container, views, query)
            if caller.role != "caller":
                month, usage["traffic"] = ledger.overview()
                usage["month"] = _totals(month, caller, snapshot)
                usage["canaries"] = _canaries(month, status)
                usage["queues"] = _queues(container, caller.role == "admin")
    except StoreError as error:
        status.alerts.insert(0, Alert("down", "store", "Usage cannot be read", (str(error),)))
    if caller.role != "admin":
        status = _without_details(status)
    budgets, more = status.budgets, max(len(status.budgets) - MAX_BUDGETS, 0)
    return {
        "at": status.at,
        "key": caller.key,
        "team": caller.team,
        "role": caller.role,
        "alerts": sorted(status.alerts, key=lambda alert: alert.health != "down"),
        "checking": status.checking,
        "tiers": status.tiers,
        "budgets": sorted(budgets, key=_urgency)[:MAX_BUDGETS] if more else budgets,
        "more_budgets": more,
        **_other_models(status),
        **usage,
    }


def _searched(container: RegistryContainer, views: CallViews, query: bytes) -> dict[str, Any]:
    for request_id in parse_qs(query.decode(errors="replace")).get("request", []):
        records = [*filter(views.may_see, container.usage().find(request_id))]
        shown = [views.of(record) for record in records[:RECENT_CALLS]]
        return {"request": {"id": request_id, "calls": shown, "more": len(records) - len(shown)}}
    return {}


def _user_budgets(
    container: RegistryContainer, caller: Caller, calls: Sequence[CallRecord], status: StatusReport
) -> list[BudgetState]:
    """Those of the latest calls' users, and of the users refused last. It adds an alert for each refused."""
    users = [*dict.fromkeys(call.user_id for call in calls if call.user_id)]
    found = container.usage().user_budgets(users, 0 if caller.role == "caller" else MAX_REFUSED_USERS)
    budgets = fullest(found, status.at, verdicts_in(calls))
    refusing = [budget for budget in budgets if budget.refused_at and budget.problem]
    if caller.role == "monitor":
        periods = dict.fromkeys(budget.period for budget in refusing)
        texts, budgets = [f"The {period} budget of a user refused a call" for period in periods], []
    else:
        texts = [*map(headline, refusing[:MAX_REFUSED_USERS])]
    status.alerts.extend(Alert("degraded", "budget", text) for text in texts)
    return budgets[:MAX_BUDGETS]


def _canaries(month: UsageReport, status: StatusReport) -> list[Comparison]:
    """It flags in `status` each canary that does worse than its primary."""
    comparisons = []
    for position, tier in enumerate(status.tiers):
        canary = tier.canary
        if canary and (found := compare(month.canaries, tier.name, tier.models[0].id, canary.id)):
            comparisons.append(found)
            if found.worse:
                text = f"The canary {canary.id} does worse than its primary"
                status.alerts.append(Alert("degraded", "model", text))
            if found.worse and not canary.finding.in_trouble:
                flagged = structs.replace(
                    canary, finding=Finding("degraded", "it does worse than its primary")
                )
                status.tiers[position] = structs.replace(tier, canary=flagged)
    return comparisons


def _urgency(budget: BudgetState) -> tuple[bool, bool, Decimal]:
    used = budget.spent / budget.cap if budget.spent and budget.cap else Decimal(0)
    return budget.scope != TOTAL_SCOPE, budget.health != "down", -used


def _totals(month: UsageReport, caller: Caller, snapshot: Snapshot) -> dict[str, Any]:
    tiers = [tier.settings for tier in snapshot.tiers.values()]
    rules = [snapshot.settings, *tiers]
    features = {
        ("Cache hits", "cache_hits"): any(each.cache and each.cache.ttl_ms for each in rules),
        ("Escalations", "escalations"): any(each.escalate for each in tiers),
        ("Hedges", "hedges"): any(each.hedge_after_ms not in (None, "off") for each in rules),
    }
    return {
        "month": month.month,
        **figures(month),
        "by_team": [team for team in month.by_team if team.name][:MAX_TEAMS],
        "destinations": destinations(month.destinations, caller, snapshot),
        "main_cause": in_words(month.fallbacks[0].cause) if month.fallbacks else None,
        "counts": {label: month.counts.get(name, 0) for (label, name), used in features.items() if used},
    }


def _queues(container: RegistryContainer, with_users: bool) -> list[QueueState]:
    queues = container.store().queues(container.clock().now())
    shown = [each for each in queues if with_users or not split_day(each.name)[1].startswith(USER_PREFIX)]
    return shown[:MAX_QUEUES]


def _other_models(status: StatusReport) -> dict[str, Any]:
    in_tiers = {model.id for tier in status.tiers for model in (*tier.models, tier.canary) if model}
    others = [model for model in status.models if model.id not in in_tiers]
    sound = [model for model in others if not model.finding.in_trouble]
    shown = [model for model in others if model.finding.in_trouble] + sound[:MAX_SOUND_MODELS]
    return {"others": shown, "more_models": len(others) - len(shown)}


def _without_details(status: StatusReport) -> StatusReport:
    def plain(model: ModelStatus) -> ModelStatus:
        return structs.replace(model, finding=structs.replace(model.finding, detail=None), servers=[])

    return structs.replace(
        status,
        alerts=[structs.replace(alert, details=()) for alert in status.alerts],
        tiers=[
            structs.replace(
                tier, models=list(map(plain, tier.models)), canary=tier.canary and plain(tier.canary)
            )
            for tier in status.tiers
        ],
        models=list(map(plain, status.models)),
    )


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
