"""How a call ended, in words and as JSON."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

from msgspec import structs

from registry.cli.figures import dollars, duration, exact_dollars
from registry.core.errors import RegistryError
from registry.core.ledger import Attempt, CallRecord
from registry.core.money import to_usd
from registry.core.reply import Reply


def priced(record: Attempt | CallRecord) -> dict[str, Any]:
    """The record's fields, with the cost in dollars like all money that the command prints."""
    fields = structs.asdict(record)
    fields["cost"] = exact_dollars(fields.pop("cost_nanos"))
    return fields


def cost_of(error: RegistryError) -> Decimal | None:
    """What a failed call's attempts cost. `None` where a price is unknown."""
    costs: list[Any] = [attempt.cost_nanos for attempt in error.attempts]
    return None if None in costs else to_usd(sum(costs))


def error_fields(error: RegistryError) -> dict[str, Any]:
    return {"kind": error.error_kind, "message": str(error), "retry_after": error.retry_after}


def who_answered(reply: Reply[Any]) -> str:
    if reply.metadata.get("cacheHit"):
        return f"{reply.model_id} ({reply.metadata['modelSelectionSource']}), from the cache"
    usage, last = reply.usage, reply.attempts[-1]
    about = "about " if usage.estimated else ""
    return (
        f"{reply.model_id} on {last.runtime} ({reply.metadata['modelSelectionSource']}), "
        f"{about}{usage.input_tokens:,} + {usage.output_tokens:,} tokens, {dollars(reply.cost)}, "
        f"{duration(sum(attempt.latency_ms for attempt in reply.attempts))}"
    )


def who_lost(reply: Reply[Any]) -> str | None:
    failure = reply.metadata.get("modelSelectionFailure")
    return f"Fell back from {failure}" if failure else None
