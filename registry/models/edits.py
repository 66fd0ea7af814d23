"""The edits that a running process refuses.

A half-saved file is often valid YAML, so a guard that is merely missing is never taken as switched off.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from registry.core.context import TierId
from registry.core.errors import ConfigError
from registry.models.snapshot import Snapshot, constant_name
from registry.settings.configuration import Configuration, KeyPath
from registry.settings.problems import dotted
from registry.settings.shapes import kebab

_LIMITS = ("monthly_usd", "daily_usd", "requests_per_minute", "tokens_per_minute", "concurrent_calls")
_NEW_VALUE = "give it a new value"
_WAYS_TO_END = {
    "local_only": "set it to false",
    "identifiers": "set it to off",
    "terms": "change the list in some other way too",
    **dict.fromkeys(_LIMITS, "set it to off"),
    **dict.fromkeys(("layers", "models", "expires", "local", "base_url", "runtime"), _NEW_VALUE),
    **dict.fromkeys(("find", "team", "user", "user_header", "role"), _NEW_VALUE),
}


def require_safe_edit(old: Snapshot, new: Snapshot) -> None:
    before, after = old.configuration, new.configuration
    lost = _files(before) - _files(after) if before.profiles == after.profiles else set()
    if not _files(after, models_only=True):
        lost |= _files(before, models_only=True)
    if lost:
        raise ConfigError(f"{min(lost)}: the file is gone, empty or cut short. If that is meant, restart.")
    for key in ("state", "application_name"):
        if getattr(before.settings, key) != getattr(after.settings, key):
            raise after.error((key,), f"changing `{kebab(key)}` needs a restart.")
    for path, origin in before.origins.items():
        if (way := _way_to_end(path)) and _is_left_out(path, old, new) and _still_matters(path, old, new):
            raise _refusal(f"'{dotted(path)}' was set at {origin}, and is now left out", way)
    for path, what in _requests_that_would_leave(old, new):
        problem = f"'{dotted(path)}' was set at {before.origin(*path)}, and is now left out"
        raise _refusal(f"{problem}, so {what} would leave the premises", "say where those should go")


def _refusal(problem: str, way: str) -> ConfigError:
    return ConfigError(f"{problem}. A live edit never drops a guard that way: {way}, or restart.")


def _way_to_end(path: KeyPath) -> str | None:
    """How a live edit can end this guard, in words. `None` for a setting that is no guard."""
    if path == ("audit",):
        return "set it to off"
    if path[:2] == ("identifier_rules", "patterns"):
        return _NEW_VALUE if len(path) == 3 else None
    is_a_users_name = len(path) == 2 and path[0] in ("tiers", "models", "runtimes", "task_types")
    if is_a_users_name or path == ("models",) or {"extra_body", "headers", "replacements"} & set(path[2:]):
        return None
    return _WAYS_TO_END.get(path[-1])


def _is_left_out(path: KeyPath, old: Snapshot, new: Snapshot) -> bool:
    """True if the guard is gone, or has given way to a looser value of a weaker source or a default."""
    was, now = _value(old, path), _value(new, path)
    # `local: false` is the guard, and for `local-only` it is `true`.
    loosest = path[-1] == "local"
    if was is None or was == "off" or was is loosest:
        return False
    if path not in new.configuration.origins:
        return True
    if path[-1] == "terms":
        return len(now) < len(was) and now == was[: len(now)]
    is_stricter = path[-1] in _LIMITS and now is not None and now < was
    has_lost_a_source = new.configuration.mentions.get(path, 0) < old.configuration.mentions.get(path, 0)
    return has_lost_a_source and now != was and not is_stricter and now != "keep_local"


def _value(snapshot: Snapshot, path: KeyPath) -> Any:
    value: Any = snapshot.settings
    for key in path:
        value = value.get(key) if isinstance(value, dict) else getattr(value, key, None)
    return value


def _still_matters(path: KeyPath, old: Snapshot, new: Snapshot) -> bool:
    match path:
        case (*_, "local_only") if new.settings.local_only:
            return False
        case ("gateway", "keys", name, "role") if _value(old, path) != "monitor":
            return False
        case ("gateway", "keys", name, "user" | "user_header") if own := new.settings.gateway.keys.get(name):
            return not (own.user or own.user_header)
        case ("gateway", "keys" | "teams" as kind, name, *_):
            return name in getattr(new.settings.gateway, kind)
        case ("runtimes", name, key, *_):
            was, now = old.runtimes.named(name), new.runtimes.named(name)
            if not (was and now and any(entry.runtime is now for entry in new.entries.values())):
                return False
            return key != "base_url" or (now.servers != was.servers and not now.free)
        case ("models", name, key, *_):
            was_at, now_at = old.resolve(name), new.resolve(name)
            moves_to_a_cloud = was_at.runtime_id != now_at.runtime_id and now_at.runtime and not now_at.free
            return not _was_replaced(name, old, new) and (key != "runtime" or bool(moves_to_a_cloud))
    return True


def _was_replaced(model_id: str, old: Snapshot, new: Snapshot) -> bool:
    """True if a new model replaced it everywhere, so the removal was deliberate."""
    before, after = _places(old), _places(new)
    places = [place for place, models in before.items() if model_id in models]
    return (
        model_id not in new.entries
        and bool(places)
        and all(after.get(place, set()) - before[place] for place in places)
    )


def _places(snapshot: Snapshot) -> dict[object, set[str]]:
    defaults = {(): snapshot.default_model, ("embedding",): snapshot.default_embedding_model}
    places: dict[object, set[str]] = {place: {model} for place, model in defaults.items() if model}
    return places | {tier.id: set(tier.models) for tier in snapshot.tiers.values()}


def _requests_that_would_leave(old: Snapshot, new: Snapshot) -> Iterator[tuple[KeyPath, str]]:
    """Settings that kept some requests on the premises, and that are now absent."""
    if new.settings.local_only:
        return
    gone = old.configuration.origins.keys() - new.configuration.origins.keys()
    kept_in = {tier: _starts_on_the_premises(old, tier) for tier in (None, 1, 2, *old.tiers)}
    goes_out: dict[TierId | None, bool] = {
        tier: not _starts_on_the_premises(new, tier) for tier in (None, 1, 2)
    }
    for path in sorted(gone):
        match path:
            case ("default_model",) if kept_in[None] and goes_out[None]:
                yield path, "calls with no tier"
            case ("layer1" | "layer2" as layer, "model") if (
                kept_in[int(layer[-1])] and goes_out[int(layer[-1])]
            ):
                yield path, f"calls for {layer}"
            case ("task_types", task) if built_in := new.task_tiers.get(constant_name(task)):
                was_kept = kept_in[old.tiers.resolve(old.task_tiers[constant_name(task)])]
                if was_kept and goes_out.get(new.tiers.resolve(built_in)):
                    yield path, "calls for that task"
            case ("intent_routing", "intents", _, "tier") if old.settings.intent_routing.enabled:
                if kept_in[old.tiers.resolve(_value(old, path))] and any(goes_out.values()):
                    yield path, "prompts with that intent"
    for name, path in old.private_names().items():
        is_unknown = new.find(name) is None and new.tiers.id_of(name) is None
        if path[-1] == "aliases" and is_unknown:
            guess, other = new.resolve(name), new.settings.gateway.other_names
            is_taken_out = other and not _starts_on_the_premises(new, new.tiers.resolve(other))
            if is_taken_out or (guess.runtime and not guess.free):
                yield path, f"calls for '{name}'"


def _starts_on_the_premises(snapshot: Snapshot, tier: TierId | None) -> bool:
    own, layer1 = (snapshot.tiers[each].chain if each in snapshot.tiers else () for each in (tier or 0, 1))
    first = next(filter(None, (*own, snapshot.default_model, *layer1)), None)
    return first is None or snapshot.entries[first].free


def _files(configuration: Configuration, models_only: bool = False) -> set[str]:
    """The files that give any setting, or that name a model."""
    return {
        file
        for path, file in configuration.files.items()
        if not models_only or path[0] in ("models", "default_model") or path[-1] == "model"
    }
