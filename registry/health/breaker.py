"""The circuit breaker of one model on one server. Its caller holds the lock."""

from __future__ import annotations

from typing import Literal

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
