"""Rate limits, and the names of the scopes that limits and budgets count in."""

from msgspec import Struct

TOTAL_SCOPE = "total"


def model_scope(model_id: str) -> str:
    return f"model:{model_id}"


def allowance_scope(name: str) -> str:
    return f"key:{name}"


class RateLimit(Struct, frozen=True):
    """Limits over any 60 seconds, for the runtime or model that `scope` names."""

    scope: str
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrent_calls: int | None = None
