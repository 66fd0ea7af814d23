"""The usage ledger's records and contract. No prompt or answer text is ever part of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import UTC, tzinfo
from typing import NamedTuple, Protocol

from msgspec import Struct

from registry.core.serializable import Serializable

SLOT_SECONDS = 300
"""The timeline's step. Midnight in every time zone falls on one."""


Mark = tuple[str, int]
"""A writer, and the number of one of its writes. A store skips a write with that writer's last mark."""
Group = tuple[str, str, str]
"""A tier with a canary, `canary` or `primary`, and that model."""


class Usage(Struct, Serializable, frozen=True, gc=False):
    """`input_tokens` includes both cache figures, and `output_tokens` includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    estimated: bool = False
    hour_cache_write_tokens: int = 0
    """The part of `cache_write_tokens` that is kept for an hour, and costs more."""
    service_tier: str | None = None
    """As the provider reports it, such as `priority`."""
    billed_nanos: int | None = None
    """What the provider says that it charged, in billionths of a US dollar."""

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.estimated or other.estimated,
            self.hour_cache_write_tokens + other.hour_cache_write_tokens,
            other.service_tier or self.service_tier,
            sum(billed)
            if (billed := [u.billed_nanos for u in (self, other) if u.billed_nanos is not None])
            else None,
        )


NO_USAGE = Usage()


class Attempt(Struct, Serializable, frozen=True, gc=False):
    """The record of one try of one model."""

    model_id: str
    runtime: str
    latency_ms: float
    error_kind: str | None = None
    error: str | None = None
    provider: str = ""
    server: str = ""
    started_at: float = 0.0
    """Seconds since the epoch."""
    usage: Usage = NO_USAGE
    cost_nanos: int | None = 0
    """Billionths of a US dollar; `None` where the model has no known price."""
    adjustments: tuple[str, ...] = ()
    """What was renamed, dropped or added to suit this model."""
    local: bool | None = None
    """The prompt stayed on the premises. `None` in a record of modelreg 0.2 or older."""
    masked: bool = False
    """It left after a search for identifiers, with a placeholder for each one found."""
    audited: bool = False
    """It could leave only with an audit record."""
    ending: str | None = None
    """`cut` if it ended while the caller was reading it, or `hedged` if another attempt was quicker."""

    @property
    def locality(self) -> str | None:
        """`local`, or how the prompt left: `masked` or `clear`."""
        if self.local is None:
            return None
        return "local" if self.local else "masked" if self.masked else "clear"

    @property
    def reported_nanos(self) -> int:
        """Its cost if that is the provider's own figure, and 0 if modelreg worked it out."""
        return self.cost_nanos or 0 if self.cost_nanos == self.usage.billed_nanos else 0


class CallRecord(Struct, frozen=True, gc=False):
    """What the ledger keeps of one call."""

    request_id: str
    started_at: float
    operation: str
    """`chat`, `stream` or `embed`."""
    user_id: str | None
    allowance: str | None
    layer: int | None = None
    """1 or 2, where the request asked for that layer."""
    requested_model: str | None = None
    model_id: str | None = None
    """Who answered; `None` for a failed call."""
    source: str | None = None
    """Why that model was chosen, as in `modelSelectionSource`."""
    fallback_cause: str | None = None
    """The guard or `error_kind` by which the first candidate lost, if a later one was tried."""
    error_kind: str | None = None
    """`None` for an answered call, and `cancelled` where the caller left."""
    finish_reason: str | None = None
    latency_ms: float = 0.0
    usage: Usage = NO_USAGE
    cost_nanos: int | None = 0
    attempts: tuple[Attempt, ...] = ()
    """Stored without `error`, since a provider may quote the prompt in it."""
    passed_over: tuple[tuple[str, str], ...] = ()
    """Each model that a guard refused, with that guard's name."""
    tier: str | None = None
    """The name of the tier whose models and rules served it, such as `layer1`."""
    group: tuple[str, str] | None = None
    """In a tier with a canary: `canary` or `primary`, and that model. It stays if a backup answers."""
    counts: tuple[tuple[str, int], ...] = ()
    """What a feature counted in this call, by name. Reports add these up."""
    team: str | None = None
    labels: dict[str, str] | None = None
    priority: str = "interactive"
    waited_ms: float = 0
    """The part of `latency_ms` that it spent in queues."""
    refused_by: tuple[tuple[str, str], ...] = ()
    """Each model that a budget refused, with its scope, such as `key:ward` or `day:2026-12-31:total`."""
    requested_tier: str | None = None
    """`None` where the request named no tier, even if it was routed to one."""


class Tally(NamedTuple):
    """Counters over some calls. Stores keep them in this order."""

    calls: int = 0
    failures: int = 0
    fallbacks: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cost_nanos: int = 0
    unpriced: int = 0
    estimated: int = 0
    reported_nanos: int = 0
    """The part of `cost_nanos` that providers reported."""

    @classmethod
    def total(cls, tallies: Sequence[Sequence[int]]) -> Tally:
        return cls(*map(sum, zip(*tallies, strict=True)))


class MonthTotals(Struct, frozen=True):
    """The sums from which a month's report is made."""

    timeline: Mapping[int, Tally]
    by_model: Mapping[str, Tally]
    """These count attempts, so that each model bears what it cost."""
    by_user: Mapping[str, Sequence[int]]
    """Calls without a user are under the empty name, as are those with no caller, team or tier."""
    by_caller: Mapping[str, Tally]
    by_team: Mapping[str, Tally]
    by_tier: Mapping[str, Tally]
    by_group: Mapping[Group, Tally]
    group_latencies_ms: Mapping[Group, Mapping[float, int]]
    counts: Mapping[str, int]
    fallbacks_by_cause: Mapping[str, int]
    latencies_ms: Mapping[float, int]
    """How many answered calls took each time, to within 1%."""
    answered_chats: Tally
    """The tokens of their successful attempts, and the cost of all their attempts."""
    cancelled: Mapping[int, int]
    """How many calls their callers left, by the timeline's slots."""
    destinations: Mapping[tuple[str, str], int]
    """How many attempts there were, by their server and their locality."""
    unaudited: Mapping[int, int]
    """How many attempts left the premises while `audit` was off, by the timeline's slots."""
    parts: Mapping[str, Mapping[str, Sequence[int]]]
    """Each name's cache hits, and its share that is no answered chat. Empty if some calls predate these."""


class Ledger(Protocol):
    """Keeps call records and their totals."""

    def append_calls(
        self, records: Sequence[CallRecord], mark: Mark | None = None, zone: tzinfo = UTC
    ) -> None:
        """Atomic for up to 1,000 records. More are written in steps of that size."""

    def find_calls(self, request_id: str, limit: int) -> list[CallRecord]:
        """The last `limit` written under this ID, latest start first."""

    def recent_calls(self, limit: int, caller: str | None = None) -> list[CallRecord]:
        """The last `limit` written, or the last of one caller; latest start first."""

    def calls_between(
        self, start: float, end: float, wanted: Callable[[CallRecord], bool] = bool, text: str = ""
    ) -> Iterator[CallRecord]:
        """Those that began from `start` up to `end`, oldest batch first. It holds only a page of them.

        `wanted` picks them by their plain fields. A batch that holds `text` nowhere is skipped unread.
        """

    def timeline(self, start: int, end: int) -> Mapping[int, Tally]:
        """The slots that begin from `start` up to `end` and hold a call, by their beginning."""

    def cancellations(self, start: int, end: int) -> Mapping[int, int]:
        """How many calls were cancelled in each of those slots."""

    def unaudited(self, start: int, end: int) -> int:
        """How many attempts in those slots left the premises while `audit` was off."""

    def month_totals(self, start: int, end: int, without: Collection[str] = ()) -> MonthTotals:
        """`start` and `end` are where a calendar month begins and ends, in any time zone."""
