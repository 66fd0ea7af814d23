"""What the status board answers with. Only a `detail` or a `url` ever holds an address."""

from __future__ import annotations

from decimal import Decimal
from typing import Literal

from msgspec import Struct

from registry.core.refusal import Refusal
from registry.status.words import in_words

Health = Literal["healthy", "unchecked", "degraded", "down"]


class Finding(Struct, frozen=True):
    """How something is doing, and why."""

    health: Health
    problem: str | None = None
    detail: str | None = None
    """For the operator."""
    cause: str | None = None
    """The guard, or the `error_kind`."""
    failing: bool = False
    """Its calls keep failing, though they are still sent."""
    on_trial: bool = False
    """It was down at its last calls, and only another call can tell whether it still is."""

    @classmethod
    def of_refusal(cls, refusal: Refusal) -> Finding:
        return cls("down", in_words(refusal.cause), refusal.reason, refusal.cause)

    @property
    def in_trouble(self) -> bool:
        return self.health in ("down", "degraded")

    @property
    def is_own_fault(self) -> bool:
        """A budget is flagged by itself, and a model that local-only rules out is as the operator wants."""
        return self.in_trouble and self.cause not in ("budget", "local_only")


class ServerStatus(Struct, frozen=True):
    """How one model is doing on one server."""

    url: str
    breaker: str
    in_flight: int
    finding: Finding


class ModelStatus(Struct, frozen=True):
    """How one model is doing on all its servers."""

    id: str
    runtime: str
    local: bool
    finding: Finding
    servers: list[ServerStatus]

    @property
    def health(self) -> Health:
        return self.finding.health


class LastCall(Struct, frozen=True):
    """Who answered a tier's last call, and why nobody did or why it fell back."""

    at: float
    model_id: str | None
    cause: str


class TierStatus(Struct, frozen=True):
    """How one tier is doing, and who answered its latest calls."""

    name: str
    title: str
    local_only: bool
    health: Health
    models: list[ModelStatus]
    """The primary and its backups."""
    canary: ModelStatus | None
    canary_percent: float | None
    shares: dict[str, float]
    """From 0 to 1, where the tier has weights."""
    last_call: LastCall | None
    answered: list[tuple[str | None, int]]
    """How many of its latest calls each model answered, most first. `None` stands for no answer."""


class BudgetState(Struct, frozen=True):
    """One budget, and whether it lets calls through."""

    scope: str
    title: str
    period: str
    health: Health
    problem: str | None
    refused_at: float | None
    cap: Decimal | None
    spent: Decimal | None
    refused_models: frozenset[str]
    """Those that it has refused since it last let a call through."""


class Alert(Struct, frozen=True):
    """One thing that is wrong."""

    health: Health
    subject: Literal["configuration", "store", "tier", "budget", "model"]
    text: str
    details: tuple[str, ...] = ()
    """For the operator."""


class StatusReport(Struct, frozen=True):
    """The status of all that one caller may use."""

    at: float
    alerts: list[Alert]
    tiers: list[TierStatus]
    models: list[ModelStatus]
    budgets: list[BudgetState]
    checking: bool
    """Some server's first health check has not ended yet."""

    @property
    def ready(self) -> bool:
        """A model on trial counts, since a gateway that gets no calls could never show its recovery."""
        return any(model.health != "down" or model.finding.on_trial for model in self.models)
