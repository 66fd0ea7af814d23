"""All that is worked out once for a model and then reused by each call to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from hashlib import sha256
from math import inf
from typing import TypeVar

from msgspec import structs

from registry.core.forking import building
from registry.core.http import Signer
from registry.core.limits import RateLimit
from registry.core.runtime import Runtime, Target
from registry.health.board import HealthBoard
from registry.health.pool import Pool
from registry.models.entry import ModelEntry
from registry.providers.codec import Codec
from registry.upstream.locality import LocalityCheck

_CACHED_ROUTES = 4096
_CACHED_RUNTIMES = 256

Source = TypeVar("Source", ModelEntry, Runtime)
Built = TypeVar("Built")


@dataclass(frozen=True, slots=True)
class RuntimeLink:
    """All that is needed to send requests to one runtime."""

    runtime: Runtime
    codec: Codec
    headers: tuple[Mapping[str, str], ...]
    """For each of its servers."""
    signer: Signer | None
    places: tuple[str, ...]
    """Names each server together with the key that it is sent, and gives neither away."""
    as_configured: set[int] = field(default_factory=set)
    """The servers that are known not to be an Ollama under another provider's name: see `hidden_ollama`."""
    native: dict[int, RuntimeLink] = field(default_factory=dict)
    """For each server that is such an Ollama, the link to its own API."""


@dataclass(slots=True, eq=False)
class Route:
    """One model's way to its servers: its codec, pool and rate limits."""

    entry: ModelEntry
    link: RuntimeLink | None
    """`None` for an application's own model."""
    target: Target
    pool: Pool
    limits: tuple[RateLimit, ...]
    refused_max_tokens: int | None = None
    """The lowest limit of our own that the server has refused as too large."""
    stated_limits: tuple[float, int | None, int | None] = (0, None, None)
    """Until when to believe them, and the longest answer and the window that a refusal has stated."""
    locality_checks: dict[int, LocalityCheck] = field(default_factory=dict)
    """By the server's position."""
    next_check: float = -inf
    """No health check of its servers is due before this."""


def _cached_by_id(build: Callable[[Source], Built], size: int) -> Callable[[Source], Built]:
    """Builds once for each ID, and anew after a reload, so that no old configuration or key stays in memory.

    The old value is kept until the new one is built, so that the health that both refer to survives.
    """
    slot_of: Callable[[str], list[tuple[Source, Built]]] = lru_cache(size)(lambda _: [])

    def cached(source: Source) -> Built:
        slot = slot_of(source.id)
        if slot and (kept := slot[0])[0] is source:
            return kept[1]
        with building:
            slot = slot_of(source.id)
            if not (slot and slot[0][0] is source):
                slot[:] = [(source, build(source))]
            return slot[0][1]

    return cached


class Routes:
    """Builds and keeps each model's `Route`."""

    def __init__(
        self,
        health: HealthBoard,
        load_codec: Callable[[Runtime], Codec],
        signer_for: Callable[[Runtime], Signer | None],
    ) -> None:
        self._health = health
        self._load_codec = load_codec
        self._signer_for = signer_for
        self.link = _cached_by_id(self._link, _CACHED_RUNTIMES)
        self.of = _cached_by_id(self._route, _CACHED_ROUTES)

    def _link(self, runtime: Runtime) -> RuntimeLink:
        codec = self._load_codec(runtime)
        common = {"user-agent": "modelreg", "accept-encoding": "identity", **codec.headers()}
        return RuntimeLink(
            runtime,
            codec,
            tuple({**common, **server.headers, **runtime.headers} for server in runtime.servers),
            self._signer_for(runtime) if runtime.identity else None,
            tuple(_place(runtime, server.url) for server in runtime.servers),
        )

    def _route(self, entry: ModelEntry) -> Route:
        runtime = entry.runtime
        link = self.link(runtime) if runtime else None
        if link:
            self._health.outcomes.name_places(link.runtime, link.places)
        is_in = partial(link.codec.is_listed, entry.name) if link and link.codec.lists_every_model else None
        return Route(
            entry,
            link,
            _target(entry),
            self._health.pool_for(entry, is_in),
            tuple(filter(None, (entry.rate_limit, runtime.rate_limit if runtime else None))),
        )


def _target(entry: ModelEntry) -> Target:
    stated = entry.descriptor.capabilities
    known = entry.learned.merged(stated) if entry.learned else stated
    return Target(
        entry.name,
        known,
        api=entry.api or (entry.runtime.api if entry.runtime else None),
        extra_body=entry.extra_body,
        described=frozenset(
            name for name, value in structs.asdict(known).items() if value != getattr(stated, name)
        ),
    )


def _place(runtime: Runtime, url: str) -> str:
    """Names a server together with its key, so that what was known of it goes when either changes."""
    return sha256(repr((runtime.id, url, runtime.api_key, sorted(runtime.secrets))).encode()).hexdigest()[:16]
