"""What calls have shown about each server. It lives outside the snapshot, so it survives a reload."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from hashlib import sha256
from math import inf
from threading import RLock
from weakref import WeakValueDictionary

from msgspec import Struct

from registry.core.clock import Clock
from registry.core.errors import ConnectionFailedError, ProviderError
from registry.core.forking import reset_after_fork
from registry.core.observers import BreakerChanged, Observers
from registry.core.refusal import Refusal
from registry.core.request import ChatRequest
from registry.health.affinity import Affinity, Conversation
from registry.health.outcomes import OutcomeLog
from registry.health.pool import Cooldown, Endpoint, Pool, ServerState, State
from registry.models.entry import ModelEntry
from registry.settings.schema import BreakerSettings

log = logging.getLogger("modelreg")

QUOTA_COOLDOWN_SECONDS = 300.0
MAX_RETRY_AFTER_SECONDS = 3600.0
_COUNTED_KINDS = ("connection", "server", "timeout")


class ServerLease(Struct, frozen=True):
    """One call's place on a server. Every lease is given back to `release`."""

    pool: Pool
    position: int
    endpoint: Endpoint
    epoch: int
    probe: bool
    taken_at: float
    conversation: Conversation | None


class HealthBoard:
    """Hands out places on servers, and learns from how each call ends."""

    def __init__(self, clock: Clock, observers: Observers) -> None:
        self._clock = clock
        self._observers = observers
        self.outcomes = OutcomeLog()
        self.in_flight = 0
        """This process's attempts, on all servers."""
        self._lock = RLock()
        # Weak, so that state is kept for just as long as a cached route or a call refers to it.
        self._servers: WeakValueDictionary[tuple[str, str], ServerState] = WeakValueDictionary()
        self._endpoints: WeakValueDictionary[str, Endpoint] = WeakValueDictionary()
        self._cooldowns: WeakValueDictionary[str, Cooldown] = WeakValueDictionary()
        self._affinities: WeakValueDictionary[tuple[str, ...], Affinity] = WeakValueDictionary()
        self._unshared: dict[str, float] = {}
        self._heeded: dict[str, float] = {}
        self._exchanged_at = -inf
        reset_after_fork(self)

    def pool_for(self, entry: ModelEntry, is_in: Callable[[frozenset[str]], bool] | None) -> Pool:
        """Builds a model's pool. `is_in` finds the model in a server's list, where that list is complete."""
        runtime = entry.runtime
        urls = [server.url for server in runtime.servers] if runtime else ["the application"]
        credential = (runtime.api_key or "") if runtime else entry.id
        with self._lock:
            endpoints = tuple(self._endpoint(entry, url, pooled=len(urls) > 1) for url in urls)
            for endpoint in endpoints:
                endpoint.is_in = is_in if len(urls) > 1 else None
            affinity = self._affinities.setdefault(tuple(each.key for each in endpoints), Affinity(urls))
            return Pool(endpoints, self._cooldown(_key("quota", entry.runtime_id, credential)), affinity)

    def refusal(self, pool: Pool, settings: BreakerSettings) -> Refusal | None:
        """What `acquire` would say now. It takes nothing."""
        with self._lock:
            choice = pool.choose(self._clock.monotonic(), settings)
        return choice if isinstance(choice, Refusal) else None

    def acquire(
        self,
        pool: Pool,
        settings: BreakerSettings,
        tried: Collection[int],
        last_resort: bool,
        request: ChatRequest | None = None,
        user_id: str | None = None,
    ) -> ServerLease | Refusal:
        """A place on a server that is not among `tried`. As a `last_resort`, it probes an open breaker."""
        now = self._clock.monotonic()
        conversation = None
        if len(pool.endpoints) > 1 and request and request.messages:
            conversation = Conversation(request.messages, user_id)
        with self._lock:
            choice = pool.choose(now, settings, tried, conversation)
            forced = False
            if type(choice) is Refusal:
                if not last_resort or (position := pool.choose_probe(now)) is None:
                    return choice
                choice, forced = position, True
            if len(pool.endpoints) > 1:
                pool.take_turn(choice, conversation)
            endpoint = pool.endpoints[choice]
            self.in_flight += 1
            endpoint.server.in_flight += 1
            breaker, before = endpoint.breaker, endpoint.breaker.state
            probe = forced or before != "closed"
            lease = ServerLease(pool, choice, endpoint, breaker.epoch, probe, now, conversation)
            if not probe:
                return lease
            breaker.probes += 1
            breaker.enter(now)
            after = breaker.state
        self._announce(endpoint, before, after)
        return lease

    def release(self, lease: ServerLease, settings: BreakerSettings, outcome: ProviderError | bool) -> None:
        """Gives a place back. `outcome` is True for an answer, and False if it says nothing of the server."""
        endpoint = lease.endpoint
        server, breaker = endpoint.server, endpoint.breaker
        with self._lock:
            self.in_flight -= 1
            server.in_flight -= 1
            breaker.probes -= lease.probe
            before = breaker.state
            if outcome is True:
                now = self._clock.monotonic()
                server.answered_at = endpoint.answered_at = lease.pool.credential.answered_at = now
                server.kept_alive, server.unreachable_until = True, -inf
                if lease.epoch == breaker.epoch and (breaker.failures or before != "closed"):
                    breaker.succeeded(settings)
                if lease.conversation:
                    lease.pool.affinity.answered(lease.conversation, lease.position)
            elif outcome:
                self._blame(lease, settings, outcome)
            after = breaker.state
        if after != before:
            self._announce(endpoint, before, after)

    def record_check(
        self,
        server: ServerState,
        settings: BreakerSettings,
        outcome: frozenset[str] | ProviderError,
    ) -> None:
        """Notes the names that a health check found, or its error."""
        with self._lock:
            if isinstance(outcome, frozenset):
                server.listed, server.unreachable_until = outcome, -inf
                return
            # Some servers have no list of models, so only a failure to connect tells against one.
            unreached = isinstance(outcome, ConnectionFailedError) and not outcome.sent
            if unreached and server.answered_at < server.checked_at:
                server.unreachable_until = self._clock.monotonic() + settings.recovery_timeout_ms / 1000

    def exchange_cooldowns(self, share: Callable[[Mapping[str, float], float], Mapping[str, float]]) -> None:
        """Tells other processes which breakers opened here and which cooldowns began, and heeds theirs."""
        now = self._clock.now()
        offset = now - self._clock.monotonic()
        with self._lock:
            sent = self._unshared.copy()
        ours = {key: until + offset for key, until in sent.items()}
        known = share(ours, now)
        with self._lock:  # Only now, so that what a store in trouble did not take is sent again.
            self._unshared = dict(self._unshared.items() - sent.items())
        self._heeded = {key: until for key, until in (self._heeded | ours).items() if until > now}
        for key, until in known.items():
            # Heeded once, or a breaker that a probe has since closed would open again.
            if until > self._heeded.get(key, 0) + 0.01 and self._heed(key, until - offset):
                self._heeded[key] = until
        self._exchanged_at = now - offset

    def after_fork(self) -> None:
        self._lock = RLock()
        self.in_flight = 0
        for endpoint in list(self._endpoints.values()):
            endpoint.breaker.probes = endpoint.server.in_flight = 0

    def _heed(self, key: str, until: float) -> bool:
        with self._lock:
            if cooldown := self._cooldowns.get(key):
                cooldown.until = max(cooldown.until, until)
            if (endpoint := self._endpoints.get(key)) is None:
                return cooldown is not None
            before = endpoint.breaker.state
            if (
                before == "closed"
                and not endpoint.breaker.failures
                and endpoint.answered_at > self._exchanged_at
            ):
                return True  # Our own news is as fresh, and good.
            endpoint.breaker.open(until, "failures in another process")
        # The process that met the failures has warned of them.
        self._announce(endpoint, before, "open", warn=False)
        return True

    def _blame(self, lease: ServerLease, settings: BreakerSettings, error: ProviderError) -> None:
        endpoint, kind, now = lease.endpoint, error.error_kind, self._clock.monotonic()
        server, breaker = endpoint.server, endpoint.breaker
        until = now + settings.recovery_timeout_ms / 1000
        if kind == "rate_limit" and error.retryable and error.retry_after:
            self._extend(endpoint.cooldown, now + min(error.retry_after, MAX_RETRY_AFTER_SECONDS))
        elif kind == "quota":
            self._extend(lease.pool.credential, now + QUOTA_COOLDOWN_SECONDS)
        elif lease.epoch == breaker.epoch and error.blames_server:
            # A server that answered others meanwhile is busy, not gone.
            unreachable = isinstance(error, ConnectionFailedError) and error.unreachable
            if gone := unreachable and server.answered_at < lease.taken_at:
                server.unreachable_until = until
            if gone or kind == "model_not_found" or (kind in _COUNTED_KINDS and breaker.failed(settings)):
                breaker.open(until, f"{kind} errors" if kind in _COUNTED_KINDS else kind)
                self._unshared[endpoint.key] = breaker.open_until
        server.kept_alive = False

    def _extend(self, cooldown: Cooldown, until: float) -> None:
        self._unshared[cooldown.key] = cooldown.until = max(cooldown.until, until)

    def _announce(self, endpoint: Endpoint, before: State, after: State, warn: bool = True) -> None:
        if after != before:
            level = logging.WARNING if warn and after == "open" else logging.INFO
            log.log(level, "The breaker of %s at %s is now %s", endpoint.model_id, endpoint.server.url, after)
            self._observers.notify(BreakerChanged(endpoint.model_id, endpoint.server.url, after))

    def _endpoint(self, entry: ModelEntry, url: str, pooled: bool) -> Endpoint:
        key = _key("breaker", entry.runtime_id, url, entry.name)
        # A pool is checked at its first use; a lone server's first call says all that a check would.
        fresh = ServerState(url, checked_at=-inf if pooled else self._clock.monotonic())
        server = self._servers.setdefault((entry.runtime_id, url), fresh)
        return self._endpoints.setdefault(
            key, Endpoint(key, entry.id, server, self._cooldown(_key("rest", key)))
        )

    def _cooldown(self, key: str) -> Cooldown:
        return self._cooldowns.setdefault(key, Cooldown(key))


def _key(kind: str, *parts: str) -> str:
    """A digest that is safe to put in the store, although one of its parts may be an API key."""
    return f"{kind}:{sha256(repr(parts).encode()).hexdigest()[:24]}"
