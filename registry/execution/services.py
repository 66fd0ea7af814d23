"""The long-lived parts that every call shares."""

from __future__ import annotations

from dataclasses import dataclass

from registry.core.observers import Observers
from registry.core.ports import Clock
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
