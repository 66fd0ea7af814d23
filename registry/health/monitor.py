"""Health checks: started by traffic, run beside it, and never more often than the interval."""

from __future__ import annotations

from contextlib import suppress
from threading import Thread

from registry.core.errors import ConfigError, ProviderError
from registry.core.ports import Clock
from registry.health.board import HealthBoard
from registry.health.pool import ServerState
from registry.health.routes import Route
from registry.health.server_probe import ServerProbe
from registry.settings.schema import Settings
from registry.transports.requests import RuntimeLink


class HealthMonitor:
    """Starts the health checks that are due."""

    def __init__(self, probe: ServerProbe, health: HealthBoard, clock: Clock, enabled: bool) -> None:
        self._probe = probe
        self._health = health
        self._clock = clock
        self._enabled = enabled

    def check_if_due(self, route: Route, settings: Settings, *, also_first: bool = False) -> None:
        """`also_first` does not wait out the interval for a server that was never checked."""
        link, interval = route.link, settings.health_interval_ms / 1000
        if link is None or not interval or not self._enabled:
            return
        now = self._clock.monotonic()
        for position, endpoint in enumerate(route.pool.endpoints):
            server = endpoint.server
            if now - server.checked_at >= interval or (also_first and not server.checked):
                server.checked_at, server.checked = now, True
                check = Thread(
                    target=self._check,
                    args=(link, position, server, settings),
                    name="modelreg-health",
                    daemon=True,
                )
                with suppress(RuntimeError):  # The interpreter is ending.
                    check.start()

    def _check(self, link: RuntimeLink, position: int, server: ServerState, settings: Settings) -> None:
        with suppress(ConfigError):  # A missing extra, which the call itself reports.
            found = self._probe.list_models(link, position)
            names = found if isinstance(found, ProviderError) else frozenset(model.name for model in found)
            self._health.record_check(server, settings.breaker, names)
