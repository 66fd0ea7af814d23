"""The long-lived parts that every call shares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from registry.advisors.chain import AdvisorChain
from registry.core.clock import Clock
from registry.core.observers import Observers
from registry.core.ports import Driver
from registry.health.hedge_history import HedgeHistories
from registry.models.model_registry import DynamicModelRegistry
from registry.privacy.audit import AuditWriter
from registry.privacy.detectors import Detector
from registry.selection.guards import CallScope, Guards
from registry.selection.planner import Planner
from registry.selection.strategy import Selector
from registry.upstream.monitor import HealthMonitor
from registry.upstream.routes import Routes
from registry.usage.writer import UsageWriter


@dataclass(frozen=True, slots=True)
class Services:
    """What a call needs besides its request. The two clients have the same, apart from the driver."""

    driver: Driver
    clock: Clock
    registry: DynamicModelRegistry
    advisors: AdvisorChain
    selector: Selector
    planner: Planner
    detectors: Sequence[Detector]
    guards: Guards
    routes: Routes
    monitor: HealthMonitor
    hedge_histories: HedgeHistories
    usage_writer: UsageWriter
    audit_writer: AuditWriter
    observers: Observers
    scope: CallScope | None = None
    """Set for a pipeline step's own clients, whose calls are the step's from any thread."""
