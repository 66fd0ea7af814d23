"""The edits that a running process refuses. Half of a file is often valid YAML, so silence is no consent."""

from __future__ import annotations

import re

from registry.core.errors import ConfigError
from registry.models.snapshot import Snapshot
from registry.settings.configuration import Configuration, KeyPath
from registry.settings.problems import dotted

_FILE_AND_LINE = re.compile(r"(.+):\d+")
_LIMITS = ("monthly_usd", "daily_usd", "requests_per_minute", "tokens_per_minute", "concurrent_calls")
_WAYS_TO_END = {
    "local_only": "set it to false",
    "identifiers": "set it to off",
    **dict.fromkeys(_LIMITS, "set it to off"),
    **dict.fromkeys(
        ("layers", "models", "expires", "terms", "local", "base_url", "runtime"), "give it a new value"
    ),
}


def require_safe_edit(old: Snapshot, new: Snapshot) -> None:
    before, after = old.configuration, new.configuration
    lost = _yaml_files(before) - _yaml_files(after) if before.profiles == after.profiles else set()
    if not _yaml_files(after, models_only=True):
        lost |= _yaml_files(before, models_only=True)
    if lost:
        raise ConfigError(f"{min(lost)}: the file is gone, empty or cut short. If that is meant, restart.")
    for key in ("state", "application_name"):
        if getattr(before.settings, key) != getattr(after.settings, key):
            raise after.error((key,), f"changing `{key.replace('_', '-')}` needs a restart.")
    for path, origin in before.origins.items():
        if path not in after.origins and (way := _way_to_end(path)) and _still_matters(path, old, new):
            raise ConfigError(
                f"'{dotted(path)}' was set at {origin}, and is now left out. A live edit never drops a guard "
                f"that way: {way}, or restart."
            )


def _way_to_end(path: KeyPath) -> str | None:
    """`None` for a setting that is no guard."""
    if path[:2] == ("identifier_rules", "patterns"):
        return _WAYS_TO_END["terms"] if len(path) == 3 else None
    is_a_users_name = len(path) == 2 and path[0] in ("tiers", "models", "runtimes", "task_types")
    if is_a_users_name or path == ("models",) or {"extra_body", "headers", "replacements"} & set(path[2:]):
        return None
    return _WAYS_TO_END.get(path[-1])


def _still_matters(path: KeyPath, old: Snapshot, new: Snapshot) -> bool:
    value: object = old.settings
    for key in path:
        value = value.get(key) if isinstance(value, dict) else getattr(value, key, None)
    if value is None or value == "off" or value is (path[-1] == "local"):
        return False
    match path:
        case ("gateway", "keys", name, *_):
            return name in new.settings.gateway.keys
        case ("runtimes", name, key, *_):
            was, now = old.runtimes.named(name), new.runtimes.named(name)
            if not (was and now and any(entry.runtime is now for entry in new.entries.values())):
                return False
            return key != "base_url" or (now.servers != was.servers and not now.free)
        case ("models", name, "runtime"):
            was_at, now_at = old.resolve(name), new.resolve(name)
            return was_at.runtime_id != now_at.runtime_id and now_at.runtime is not None and not now_at.free
        case ("models", name, *_):
            return not _was_replaced(name, old, new)
    return True


def _was_replaced(model_id: str, old: Snapshot, new: Snapshot) -> bool:
    """Its tiers have other models now, which no cut-off save would give them."""
    tiers = [tier.id for tier in old.tiers.values() if model_id in tier.models]
    return (
        model_id not in new.entries
        and bool(tiers)
        and all(
            each in new.tiers and set(new.tiers[each].models) - set(old.tiers[each].models) for each in tiers
        )
    )


def _yaml_files(configuration: Configuration, models_only: bool = False) -> set[str]:
    """The files that give any setting, or that name a model."""
    return {
        place[1]
        for path, origin in configuration.origins.items()
        if not models_only or path[0] in ("models", "default_model") or path[-1] == "model"
        if (place := _FILE_AND_LINE.fullmatch(origin))
    }
