"""The long-lived parts that every call shares."""

from __future__ import annotations

from dataclasses import dataclass

from registry.budget.meter import Meter
from registry.budget.prices import Prices
from registry.core.observers import Observers
from registry.core.ports import Clock
from registry.health.board import HealthBoard
from registry.health.monitor import HealthMonitor
from registry.health.routes import Routes
from registry.usage.writer import UsageWriter


@dataclass(frozen=True, slots=True)
class Services:
    clock: Clock
    routes: Routes
    health: HealthBoard
    monitor: HealthMonitor
    prices: Prices
    meter: Meter
    usage_writer: UsageWriter
    observers: Observers
