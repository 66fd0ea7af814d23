"""The status page: one file that holds no data, and the report that it fetches."""

from __future__ import annotations

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any

from msgspec import structs

from registry.container import RegistryContainer
from registry.core.errors import StoreError
from registry.core.ledger import CallRecord
from registry.core.limits import allowance_scope
from registry.gateway.access import Caller
from registry.gateway.asgi import Headers
from registry.selection.status import ChainStatus

RECENT_CALLS = 20
PRIVATE = (
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
)
_SEARCHED_CALLS = 1000


@cache
def page() -> tuple[bytes, Headers]:
    """Style and script go inline, allowed by their hashes, so the page needs no route that is open to all."""
    folder = files("registry.gateway") / "page"
    html, style, script = ((folder / f"status.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html.encode(), (*PRIVATE, (b"content-security-policy", policy.encode()))


def report(container: RegistryContainer, caller: Caller) -> dict[str, Any]:
    """Blocks on the store. A key with limits gets its own layers, budget and calls, and no addresses."""
    registry = container.registry()
    snapshot, key = registry.snapshot(), caller.allowance.name if caller.allowance else None
    chains = container.status().chains(snapshot)
    found: dict[str, Any] = {"key": key, "limited": caller.limited, "chains": chains, "problems": []}
    found["at"] = container.clock().now()
    if caller.limited:
        usable = {entry.id for entry in list(snapshot.entries.values()) if caller.may_use(entry, snapshot)}
        narrowed = (_narrowed(each, usable) for each in chains if caller.may_use_tier(each.layer, snapshot))
        found["chains"] = [each for each in narrowed if each.models]
    elif registry.reload_error:
        found["problems"].append(f"The last edit was not applied. {registry.reload_error}")
    try:
        found |= _own_usage(container, key) if key and caller.limited else _all_usage(container)
    except StoreError as error:
        found["problems"].append("Usage cannot be read." + ("" if caller.limited else f" {error}"))
    return found


def _all_usage(container: RegistryContainer) -> dict[str, Any]:
    ledger = container.usage()
    month = ledger.report()
    return {
        "month": {
            name: getattr(month, name) for name in ("month", "total", "fallbacks", "latency", "saving")
        },
        "budgets": month.budgets,
        "traffic": ledger.traffic(),
        "calls": [_call(record) for record in ledger.recent(RECENT_CALLS)],
    }


def _own_usage(container: RegistryContainer, key: str) -> dict[str, Any]:
    ledger = container.usage()
    calls = [record for record in ledger.recent(_SEARCHED_CALLS) if record.allowance == key]
    return {
        "budgets": [budget for budget in ledger.report().budgets if budget.scope == allowance_scope(key)],
        "calls": [_call(record) for record in calls[:RECENT_CALLS]],
    }


def _narrowed(chain: ChainStatus, usable: set[str]) -> ChainStatus:
    models = [structs.replace(each, problem=None, servers=[]) for each in chain.models if each.id in usable]
    return structs.replace(chain, models=models)


def _call(record: CallRecord) -> dict[str, Any]:
    failed = [(attempt.model_id, attempt.error_kind) for attempt in record.attempts if attempt.error_kind]
    return structs.asdict(record) | {"attempts": None, "failed": failed}


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
