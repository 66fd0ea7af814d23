"""Times, limits and budgets, in modelreg's units."""

from __future__ import annotations

import re
from decimal import Decimal
from math import ceil
from typing import Any

from registry.cli.import_litellm.source import Section

BUDGET_KEYS = frozenset({"daily-usd", "monthly-usd"})

_DAY = 86_400
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": _DAY, "w": 7 * _DAY, "mo": 30 * _DAY}
_MAX_RETRIES = 10


def present(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None and value not in ({}, [])}


def milliseconds(section: Section, key: str) -> int | None:
    seconds = section.number(key)
    return ceil(seconds * 1000) if seconds else None


def limit(section: Section, key: str) -> int | None:
    """A whole number, or `None` for 0, which LiteLLM takes for no limit."""
    return int(section.number(key) or 0) or None


def call_keys(section: Section) -> dict[str, Any]:
    timeouts = milliseconds(section, "timeout"), milliseconds(section, "request_timeout")
    retries = [int(n) for key in ("num_retries", "max_retries") if (n := section.number(key)) is not None]
    if retries and retries[0] > _MAX_RETRIES:
        section.source.notes.changed(section.line_of("num_retries"), f"retries are at most {_MAX_RETRIES}.")
    return present(
        {
            "timeout-ms": timeouts[0] or timeouts[1],
            "first-token-timeout-ms": milliseconds(section, "stream_timeout"),
            "retries": min(retries[0], _MAX_RETRIES) if retries else None,
        }
    )


def budget(section: Section, key: str, duration_key: str) -> dict[str, Decimal]:
    """A daily or monthly budget. Any other period becomes one of those, at the same rate of spending."""
    usd, duration = section.number(key), (section.known_text(duration_key) or "").lower()
    notes, line = section.source.notes, section.line_of(key)
    if not usd:
        if usd == 0:
            notes.changed(line, f"{key} is left out, since to LiteLLM 0 means no budget.")
        return {}
    named = {"hourly": "1h", "daily": "1d", "weekly": "7d", "monthly": "1mo"}.get(duration, duration)
    if not (found := re.fullmatch(r"([1-9]\d{0,8})(s|m|h|d|w|mo)", named)):
        notes.changed(line, f"{key} has no period that can be read, so it starts again each calendar month.")
        return {"monthly-usd": usd}
    days = Decimal(int(found[1]) * _SECONDS[found[2]]) / _DAY
    name, length = ("monthly-usd", 30) if days >= 28 else ("daily-usd", 1)
    if days == length or 28 <= days <= 31:
        return {name: usd}
    notes.changed(
        line, f"{key} became `{name}` at the same rate of spending, since there is no other period."
    )
    return {name: Decimal(int(usd * length / days * 10**6)) / 10**6}
