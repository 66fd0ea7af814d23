"""Why a guard passed over a candidate."""

from typing import Literal, final

from msgspec import Struct

Cause = Literal[
    "unknown",
    "unavailable",
    "credentials",
    "local_only",
    "not_allowed",
    "capability",
    "context_length",
    "breaker",
    "rate_limit",
    "quota",
    "budget",
    "store",
    "switched",
]


@final
class Refusal(Struct, frozen=True, gc=False):
    """A guard's reason to pass a candidate over."""

    cause: Cause
    reason: str
    retry_after: float | None = None
    """Seconds until it may lift; 0 where that depends on calls in flight."""
    by_server: bool = False
    """The wait is a server's Retry-After, and not a limit of our own."""
    queue: str | None = None
    """Where the call can wait for the budget or rate limit that refused."""
    budget: str | None = None
    """The scope of the budget that refused."""
