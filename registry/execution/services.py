"""The long-lived parts that every call shares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from registry.core.observers import Observers
from registry.core.ports import Clock
from registry.execution.hedge_history import HedgeHistory
from registry.health.monitor import HealthMonitor
from registry.selection.guards import Guards
from registry.usage.writer import UsageWriter


@dataclass(frozen=True, slots=True)
class Services:
    """What the attempt loop needs besides its plan and its job."""

    clock: Clock
    guards: Guards
    monitor: HealthMonitor
    usage_writer: UsageWriter
    observers: Observers
    hedge_history: Callable[[str, str], HedgeHistory] = field(
        default_factory=lambda: lru_cache(1024)(lambda _model_id, _operation: HedgeHistory())
    )
    """For each model, and apart for streams, which begin sooner than a whole answer ends."""
