"""Draws docs/images/status.png from made-up traffic: python -m tests.gateway.screenshot"""

import logging
import math
import random
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory

from registry import ExecutionContext, RegistryError, create_container
from registry.core.context import Allowance
from registry.gateway import create_app
from registry.testing import FaultServer, ManualClock, faults
from tests.fleet import runtime
from tests.gateway.browser import Browser
from tests.gateway.support import Host, keys

HOUR = 3600
TEAMS = {"triage": None, "radiology": Decimal(40), "analysts": Decimal(35)}


def busy_gateway():
    """A day with two outages of the first model, the second of which is still going on."""
    dice, clock = random.Random(1), ManualClock(datetime(2026, 6, 17, 14, 40, tzinfo=UTC).timestamp())
    start = clock.now()

    def server(name, seconds, size, outages=()):
        def cue(request):
            if any(begin <= (clock.now() - start) / HOUR < end for begin, end in outages):
                return faults.error(503, "the model runner stopped")
            clock.advance(seconds * dice.lognormvariate(0, 0.35))
            return faults.answer(usage=(dice.randrange(size, 4 * size), dice.randrange(size // 8, size // 2)))

        return FaultServer(models=name.split()).always(cue)

    settings = {
        "layer1": {"model": "qwen2.5:7b", "backup": "llama3.1:8b", "local-only": True},
        "layer2": {
            "model": "gpt-4o",
            "backup": "qwen2.5:72b",
            "canary": {"model": "gpt-4o-mini", "percent": 10},
        },
        "runtimes": {
            "gpu1": runtime(server("qwen2.5:7b", 0.4, 300, [(19, 20.2), (23.5, 99)])),
            "gpu2": runtime(server("llama3.1:8b", 0.6, 300, [(19.6, 19.7)])),
            "gpu3": runtime(server("qwen2.5:72b", 3, 2000)),
            "openai": runtime(
                server("gpt-4o gpt-4o-mini", 1.8, 2000, [(3, 3.7)]), provider="openai", **{"api-key": "none"}
            ),
        },
        "models": {
            "qwen2.5:7b": {"runtime": "gpu1"},
            "llama3.1:8b": {"runtime": "gpu2"},
            "qwen2.5:72b": {"runtime": "gpu3"},
        },
        "monthly-usd": 100,
        "gateway": keys(ops={"role": "admin"})
        | {"teams": {name: {"monthly-usd": cap} if cap else {} for name, cap in TEAMS.items()}},
        "state": "memory",
    }
    container = create_container(settings=settings, clock=clock)
    while (hours := (clock.now() - start) / HOUR) < 24:
        [name] = dice.choices(list(TEAMS), [7, 1, 2])
        allowance = Allowance(f"{name}-app", team=Allowance(name, monthly_usd=TEAMS[name]))
        with suppress(RegistryError):
            container.client().chat(
                "Hello", ExecutionContext(tier=2 if TEAMS[name] else 1, allowance=allowance)
            )
        clock.advance(dice.expovariate(0.11 + 0.085 * math.cos((hours + 1.5) / 24 * math.tau)))
    return create_app(container)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    app = busy_gateway()
    with (
        Host() as host,
        TemporaryDirectory(ignore_cleanup_errors=True) as profile,
        Browser(profile) as browser,
    ):
        host.app = app
        browser.open(f"{host.url}/status", height=1400, scale=1.25)
        browser.wait_for("Gateway key")
        browser.submit("ops-secret")
        browser.wait_for("Recent calls")
        (Path(__file__).parents[2] / "docs/images/status.png").write_bytes(browser.screenshot())
