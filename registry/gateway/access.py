"""Who is calling, and whether they may."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass
from hashlib import sha256

from registry.core.context import Allowance, TierId
from registry.core.hosts import is_loopback
from registry.gateway.asgi import Connection
from registry.gateway.errors import ApiError
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.selection.permissions import allowed_tiers, may_use_tier, permission_refusal
from registry.settings.schema import GatewaySettings

log = logging.getLogger("modelreg")

_CHALLENGE = ((b"www-authenticate", b"Bearer"),)
_PROXY_HEADERS = frozenset((b"forwarded", b"x-forwarded-for", b"x-real-ip"))


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request to the gateway, and their limits."""

    allowance: Allowance | None = None
    """`None` for a caller on this machine, of a gateway without keys."""
    local_only: bool = False

    @property
    def limited(self) -> bool:
        """A key with any limit is a tenant's, and sees nothing of other callers."""
        key = self.allowance
        return key is not None and (self.local_only or key.layers is not None or key.monthly_usd is not None)

    def only_tier(self, snapshot: Snapshot) -> TierId | None:
        """What `auto` means for a key that has no choice."""
        layers = self.allowance.layers if self.allowance else None
        tiers = {snapshot.tiers.resolve(tier) for tier in layers or ()}
        return tiers.pop() if len(tiers) == 1 else None

    def may_use_tier(self, tier: TierId | None, snapshot: Snapshot) -> bool:
        return may_use_tier(tier, snapshot, allowed_tiers(self.allowance))

    def may_use(self, entry: ModelEntry, snapshot: Snapshot) -> bool:
        return permission_refusal(entry, snapshot, self.local_only, allowed_tiers(self.allowance)) is None


_LOCAL_CALLER = Caller()


class Gate:
    """Admits or refuses each request by its key, host and origin."""

    def __init__(self, settings: GatewaySettings, keys_required: bool) -> None:
        self._keys_required = keys_required
        self._adopt(settings)

    def is_shut(self, settings: GatewaySettings) -> bool:
        """It needs a key, and has none that works."""
        if settings is not self._settings:
            self._adopt(settings)
        return self._keys_required and not self._callers

    def admit(self, connection: Connection, settings: GatewaySettings) -> Caller:
        if settings is not self._settings:
            self._adopt(settings)
        headers = connection.headers
        host, origin = headers.get(b"host", b""), headers.get(b"origin")
        if origin is not None and origin.partition(b"://")[2] != host:
            raise ApiError(403, "origin_not_allowed", "A page from another origin may not call this gateway.")
        name = _host_name(host)
        listed = name in self._hosts
        # A key stops a page that has pointed its own name at us, so with keys a list is optional.
        if not (listed or is_loopback(name) or (self._keys_required and not self._hosts)):
            raise ApiError(403, "host_not_allowed", "This Host is not under gateway.allowed-hosts.")
        if self._keys_required:
            return self._key_holder(headers.get(b"authorization", b""))
        peer = connection.scope.get("client")
        if not (peer and is_loopback(peer[0])) or not (listed or _PROXY_HEADERS.isdisjoint(headers)):
            raise ApiError(403, "loopback_only", "Without gateway.keys, only this machine is served.")
        return _LOCAL_CALLER

    def _key_holder(self, authorization: bytes) -> Caller:
        scheme, _, secret = authorization.partition(b" ")
        if scheme.lower() == b"bearer" and (caller := self._callers.get(_digest(secret))):
            return caller
        message = "Send a key of this gateway, as the header Authorization: Bearer KEY."
        raise ApiError(401, "invalid_api_key", message, headers=_CHALLENGE)

    def _adopt(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._hosts = {_host_name(host.strip().encode()) for host in settings.allowed_hosts}
        self._callers = callers_by_digest(settings)
        # For good: an edit that loses the keys must shut the gateway, not open it.
        self._keys_required |= bool(settings.keys)
        if self._keys_required and not self._callers:
            log.error("The gateway has no usable key, so it refuses everyone. Set one under gateway.keys.")
        elif unusable := settings.keys.keys() - {
            caller.allowance.name for caller in self._callers.values() if caller.allowance
        }:
            log.error(
                "These gateway keys are empty or shared, and so refused: %s", ", ".join(sorted(unusable))
            )


def callers_by_digest(settings: GatewaySettings) -> dict[bytes, Caller]:
    """Without empty keys, and without one that two names share, since it could have either's limits."""
    digests = {name: _digest(key.key.get_secret_value().encode()) for name, key in settings.keys.items()}
    uses = Counter([*digests.values(), _digest(b"")])
    return {
        digests[name]: Caller(
            Allowance(name, None if key.layers is None else frozenset(key.layers), key.monthly_usd),
            key.local_only,
        )
        for name, key in settings.keys.items()
        if uses[digests[name]] == 1
    }


def _digest(secret: bytes) -> bytes:
    """Keys are looked up by digest, so the time taken tells nothing of how near a guess was."""
    return sha256(secret.strip()).digest()


def _host_name(header: bytes) -> str:
    host = header.decode("latin-1").lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
