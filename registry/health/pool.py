"""The servers that hold one model, and the choice among them. The health board holds the lock."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from math import ceil, inf
from random import SystemRandom
from typing import Literal

from registry.core.refusal import Refusal
from registry.health.affinity import Affinity, Conversation
from registry.settings.schema import BreakerSettings

State = Literal["closed", "open", "half_open"]


class Breaker:
    """Stops calls to a failing model, and lets probes through after a wait."""

    __slots__ = ("epoch", "failures", "open_until", "probes", "reason", "state", "successes")

    def __init__(self) -> None:
        self.state: State = "closed"
        self.epoch = 0
        """Grows at each opening, so that a call which began before it cannot undo it."""
        self.failures = self.successes = self.probes = 0
        self.open_until = 0.0
        self.reason = ""

    def wait(self, now: float, settings: BreakerSettings) -> float | None:
        """`None` if a call may pass; 0 while it depends on the probes in flight."""
        if self.state == "closed":
            return None
        if self.state == "open" and now < self.open_until:
            return self.open_until - now
        return None if self.probes < settings.half_open_max_calls else 0.0

    def enter(self, now: float) -> None:
        if self.state == "open" and now >= self.open_until:
            self.state = "half_open"

    def succeeded(self, settings: BreakerSettings) -> None:
        self.failures = 0
        if self.state != "closed":
            self.successes += 1
            self.state = "closed" if self.successes >= settings.success_threshold else "half_open"

    def failed(self, settings: BreakerSettings) -> bool:
        """Counts a failure, and says whether it should open the breaker."""
        self.failures += 1
        return self.state != "closed" or self.failures >= settings.failure_threshold

    def open(self, until: float, reason: str) -> None:
        self.open_until = max(until, self.open_until)
        self.state, self.reason = "open", reason
        self.failures = self.successes = 0
        self.epoch += 1


@dataclass(eq=False)
class ServerState:
    """One address of one runtime, whatever the model. Times are monotonic."""

    url: str
    checked_at: float
    in_flight: int = 0
    answered_at: float = -inf
    unreachable_until: float = -inf
    kept_alive: bool = False
    """Its last call succeeded, so the next may go over a connection that the server has since closed."""
    listed: frozenset[str] | None = None


@dataclass(eq=False)
class Cooldown:
    """The time until which a server or a key is left alone."""

    key: str
    until: float = -inf
    answered_at: float = -inf
    """For a key: when it last got an answer."""


@dataclass(eq=False)
class Endpoint:
    """One model on one server."""

    key: str
    model_id: str
    server: ServerState
    cooldown: Cooldown
    """For as long as the server's Retry-After asked."""
    breaker: Breaker = field(default_factory=Breaker)
    is_in: Callable[[frozenset[str]], bool] | None = None
    """Finds the model in a server's list. Unset where the list does not tell, or there is no other server."""
    answered_at: float = -inf
    described_at: float = -inf

    def refusal(self, now: float, settings: BreakerSettings) -> Refusal | None:
        if now < self.cooldown.until:
            wait = self.cooldown.until - now
            return Refusal("rate_limit", f"rate limited by its server for {ceil(wait)} s more", wait, True)
        if self.breaker.state != "closed" and (pause := self.breaker.wait(now, settings)) is not None:
            state = f"open for {ceil(pause)} s more" if pause else "half-open, with its probes in flight"
            return Refusal(
                "breaker", f"breaker {state}, after {self.breaker.reason} at {self.server.url}", pause
            )
        if now < self.server.unreachable_until:
            return Refusal(
                "breaker", f"{self.server.url} is unreachable", self.server.unreachable_until - now
            )
        listed = self.server.listed if self.answered_at < self.server.checked_at else None
        if listed is not None and self.is_in and not self.is_in(listed):
            return Refusal("breaker", f"{self.server.url} does not list this model")
        return None


class Pool:
    """The servers of one model."""

    def __init__(self, endpoints: tuple[Endpoint, ...], credential: Cooldown, affinity: Affinity) -> None:
        self.endpoints = endpoints
        self.credential = credential
        self._turn = SystemRandom().randrange(len(endpoints))
        self.affinity = affinity

    def choose(
        self,
        now: float,
        settings: BreakerSettings,
        tried: Collection[int] = (),
        conversation: Conversation | None = None,
    ) -> int | Refusal:
        """The conversation's own server or else the least busy, by its place in the runtime's list."""
        if now < self.credential.until and (spent := self.quota_refusal(now)):
            return spent
        endpoints = self.endpoints
        if len(endpoints) == 1:
            return endpoints[0].refusal(now, settings) or 0
        refusals = {n: each.refusal(now, settings) for n, each in enumerate(endpoints) if n not in tried}
        if loads := {n: endpoints[n].server.in_flight for n, refusal in refusals.items() if refusal is None}:
            if conversation:
                return self.affinity.choose(conversation, loads)
            fewest = min(loads.values())
            least_busy = [n for n, load in loads.items() if load == fewest]
            # The process ID keeps workers that were forked from one parent out of step.
            return least_busy[(self._turn + os.getpid()) % len(least_busy)]
        waits = filter(None, refusals.values())
        return min(waits, key=lambda refusal: inf if refusal.retry_after is None else refusal.retry_after)

    def quota_refusal(self, now: float) -> Refusal | None:
        if (wait := self.credential.until - now) <= 0:
            return None
        return Refusal("quota", f"its credit is spent; trying again in {ceil(wait)} s", wait)

    def take_turn(self, server: int, conversation: Conversation | None) -> None:
        """Moves the rotation on. `choose` does not, so that a check can call it."""
        self._turn += 1
        if conversation:
            self.affinity.remember(conversation, server)

    def choose_probe(self, now: float) -> int | None:
        """With every breaker open: the server that failed longest ago, unless one is being probed."""
        if now < self.credential.until or any(each.breaker.probes for each in self.endpoints):
            return None
        awake = [n for n, each in enumerate(self.endpoints) if now >= each.cooldown.until]
        return min(awake, key=lambda n: self.endpoints[n].breaker.open_until, default=None)
