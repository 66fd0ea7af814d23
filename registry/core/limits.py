"""Rate limits, and the names of the scopes that limits and budgets count in."""

from msgspec import Struct

TOTAL_SCOPE = "total"
USER_PREFIX, DAY_PREFIX = "user:", "day:"
CALLER_PREFIXES = ("key:", "team:")
"""Of the scopes that an `Allowance` names."""
_DAY_LENGTH = len("day:2026-12-31:")


def model_scope(model_id: str) -> str:
    return f"model:{model_id}"


def allowance_scope(name: str) -> str:
    return f"key:{_storable(name)}"


def team_scope(name: str) -> str:
    return f"team:{_storable(name)}"


def user_scope(user_id: object) -> str:
    return f"{USER_PREFIX}{_storable(str(user_id))}"


def day_scope(day: str, scope: str) -> str:
    """One day's part of a scope. It is kept with its month, so that one step reserves in both."""
    return f"{DAY_PREFIX}{day}:{scope}"


def split_day(scope: str) -> tuple[str | None, str]:
    """The reverse of `day_scope`; the day is `None` for a month's scope."""
    if scope.startswith(DAY_PREFIX):
        return scope[len(DAY_PREFIX) : _DAY_LENGTH - 1], scope[_DAY_LENGTH:]
    return None, scope


def queue_name(cause: str, scope: str) -> str:
    """Names a queue by its cause too, since one scope can have both a budget and a rate limit."""
    return f"{cause} {scope}"


def _storable(name: str) -> str:
    """Escapes lone surrogates, so that one caller's name can't fail the store for everyone."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


class RateLimit(Struct, frozen=True):
    """Limits over any 60 seconds, for the runtime, model or caller that `scope` names."""

    scope: str
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrent_calls: int | None = None


class Asker(Struct, frozen=True, gc=False):
    """What decides a call's turn at a limit: its priority, and the scopes of its caller and its user."""

    background: bool = False
    caller: str = ""
    user: str = ""
