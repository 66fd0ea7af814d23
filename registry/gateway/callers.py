"""Makes callers of the configured keys and teams, and says which user a request counts for."""

from __future__ import annotations

import re
from collections import Counter
from datetime import UTC
from hashlib import sha256
from math import inf

from registry.core.context import Allowance
from registry.core.limits import allowance_scope, team_scope
from registry.gateway.errors import invalid
from registry.gateway.exchange import Caller, Request
from registry.settings.schema import GatewayKeySettings, GatewaySettings, RateLimitSettings, Settings
from registry.settings.schema.gateway import CallerLimits

MAX_USER_CHARACTERS = 256
SIGNED_IN = "sign-in:"
"""With a team's name after it, what records have in place of a key's name for a call with a token."""

_CLAUDE_CODE_DEVICE = re.compile(r'(?:^user_|"device_id": ?")([0-9a-f]{64})(?:_account_|")')


def digest_of(secret: bytes) -> bytes:
    """Keys are looked up by digest, so the time taken tells nothing of how near a guess was."""
    return sha256(secret.strip()).digest()


def names_by_digest(settings: GatewaySettings) -> dict[bytes, str]:
    """Without empty keys, and without one that two names share, since it could have either's limits."""
    digests = {name: _key_digest(key) for name, key in settings.keys.items()}
    uses = Counter([*digests.values(), digest_of(b"")])
    return {digest: name for name, digest in digests.items() if uses[digest] == 1}


def _key_digest(key: GatewayKeySettings) -> bytes:
    if key.key_sha256:
        return bytes.fromhex(key.key_sha256.get_secret_value())
    return digest_of(key.key.get_secret_value().encode() if key.key else b"")


def key_caller(name: str, settings: GatewaySettings) -> Caller:
    key = settings.keys[name]
    team = settings.teams[key.team] if key.team else CallerLimits()
    return Caller(
        _allowance(name, key, _allowance(key.team, team) if key.team else None),
        key.local_only or team.local_only,
        min(expiry_of(key), expiry_of(team)),
        key.role,
        key.user,
        key.user_header.lower().encode() if key.user_header else None,
        priority=key.priority,
    )


def person_caller(user: str, team_name: str, expires_at: float, settings: GatewaySettings) -> Caller:
    team = settings.teams[team_name]
    allowance = Allowance(SIGNED_IN + team_name, team=_allowance(team_name, team))
    return Caller(allowance, team.local_only, min(expires_at, expiry_of(team)), user=user, signed_in=True)


def expiry_of(limits: CallerLimits) -> float:
    end = limits.expires
    return end.replace(tzinfo=end.tzinfo or UTC).timestamp() if end else inf


def _allowance(name: str, limits: CallerLimits, team: Allowance | None = None) -> Allowance:
    rates = limits.rate_limit or RateLimitSettings()
    return Allowance(
        name,
        None if limits.layers is None else frozenset(limits.layers),
        limits.monthly_usd,
        daily_usd=limits.daily_usd,
        models=None if limits.models is None else frozenset(limits.models),
        requests_per_minute=rates.requests_per_minute,
        tokens_per_minute=rates.tokens_per_minute,
        concurrent_calls=rates.concurrent_calls,
        team=team,
    )


def user_for(request: Request, claimed: object, settings: Settings) -> str | None:
    """The user that a key, a token or a trusted header gives, or else the one that the body claims.

    Under `per-user`, a claimed name is put under its team or key, so that it reaches no other's budget.
    """
    caller = request.caller
    if caller and caller.user:
        return caller.user
    if caller and caller.user_header:
        if named := request.headers.get(caller.user_header, b"").strip():
            return _checked(named.decode(errors="backslashreplace"))
        claimed = None
    user = None if claimed is None else _checked(_without_session(claimed))
    if not (settings.per_user and caller and caller.allowance):
        return user
    key = allowance_scope(caller.allowance.name)
    return f"{team_scope(caller.team) if caller.team else key}/{user}" if user else key


def _checked(user: object) -> str:
    if not (isinstance(user, str) and len(user) <= MAX_USER_CHARACTERS):
        raise invalid("user", f"user must be a string of at most {MAX_USER_CHARACTERS} characters.")
    return user


def _without_session(user: object) -> object:
    """Names a user of Claude Code by their machine. Its own ID changes with the session and the front end."""
    found = isinstance(user, str) and "session" in user and _CLAUDE_CODE_DEVICE.search(user)
    return f"claude-code:{found[1][:12]}" if found else user
