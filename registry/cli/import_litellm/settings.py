"""The settings that hold for the whole proxy."""

from __future__ import annotations

from typing import Any

from registry.cli.import_litellm.amounts import budget, call_keys, milliseconds, present
from registry.cli.import_litellm.source import Section, Source

_CACHE_TTL_MS = 60_000
"""LiteLLM's default for a Redis cache."""


def general_settings(source: Source, wildcards: list[str]) -> dict[str, Any]:
    litellm, router = source.litellm, source.router
    return present(
        {
            **call_keys(litellm),
            **call_keys(router),
            "breaker": _breaker(litellm) | _breaker(router),
            **budget(source.general, "max_budget", "budget_duration"),
            **budget(litellm, "max_budget", "budget_duration"),
            "per-user": budget(litellm, "max_end_user_budget", "budget_duration"),
            "cache": _cache(litellm),
            "state": _redis(router),
            "gateway": present({"keys": _keys(source.general), "wildcards": wildcards}),
        }
    )


def _keys(general: Section) -> dict[str, Any]:
    """The master key, if any. Other keys and the teams are in LiteLLM's database."""
    if not (key := general.secret("master_key", "LITELLM_MASTER_KEY")):
        return {}
    return {
        "master": present({"key": key, "role": "admin", "user-header": general.setting("user_header_name")})
    }


def _breaker(section: Section) -> dict[str, int]:
    allowed = section.number("allowed_fails")
    return present(
        {
            "failure-threshold": None if allowed is None else int(allowed) + 1,
            "recovery-timeout-ms": milliseconds(section, "cooldown_time"),
        }
    )


def _cache(litellm: Section) -> dict[str, int] | None:
    if not litellm.switch("cache"):
        return None
    params = litellm.section("cache_params")
    if params.text("mode") == "default_off":
        params.refuse("mode", "a cache that each request must ask for has no counterpart, so there is none.")
        params.discard()
        return None
    litellm.source.notes.changed(
        litellm.line_of("cache"),
        "the cache matches whole requests, and is in the state store: on disk, or Redis.",
    )
    return {"ttl-ms": milliseconds(params, "ttl") or _CACHE_TTL_MS}


def _redis(router: Section) -> str | None:
    if url := router.secret("redis_url", "REDIS_URL"):
        return url
    if not (host := router.setting("redis_host")):
        return None
    password = router.secret("redis_password", "REDIS_PASSWORD")
    if password:
        router.source.notes.to_do(
            router.line_of("redis_password"), "In a URL, a password's symbols need %-escapes."
        )
    return f"redis://{f':{password}@' if password else ''}{host}:{router.setting('redis_port') or 6379}"
