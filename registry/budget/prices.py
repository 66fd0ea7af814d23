"""What a model costs: its configured price, else nothing on the premises, else genai-prices' figure."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from msgspec import Struct

from registry.core.ports import Clock
from registry.core.reply import Usage
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot

_FEMTOS_A_NANO = 10**6
_PERIOD_SECONDS = 900
"""Published prices change by date or by time of day, so each is looked up again every quarter hour."""


class Rates(Struct, frozen=True):
    """In 10⁻¹⁵ US dollars a token, for prompts of more than `above` tokens."""

    above: int
    input: int
    output: int
    cached: int
    cache_write: int

    @classmethod
    def per_million(cls, above: int, *usd: Decimal | None) -> Rates:
        input_, output, cached, cache_write = (None if each is None else int(each * 10**9) for each in usd)
        plain = input_ or 0
        return cls(above, plain, output or 0, plain if cached is None else cached, cache_write or plain)


class Price(Struct, frozen=True):
    """What one model charges, by the length of the prompt."""

    tiers: tuple[Rates, ...]
    """Highest threshold first."""
    request_nanos: int = 0

    def nanos(self, usage: Usage) -> int:
        for rates in self.tiers:
            if usage.input_tokens > rates.above:
                break
        plain = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
        femtos = plain * rates.input + usage.output_tokens * rates.output
        femtos += usage.cached_tokens * rates.cached + usage.cache_write_tokens * rates.cache_write
        return -(-femtos // _FEMTOS_A_NANO) + self.request_nanos

    def worst_nanos(self, bound: Usage) -> int:
        """The prompt may be written to a cache, which can cost more than reading it plainly."""
        written = Usage(bound.input_tokens, bound.output_tokens, cache_write_tokens=bound.input_tokens)
        return max(self.nanos(bound), self.nanos(written))


FREE = Price((Rates(0, 0, 0, 0, 0),))


class Prices:
    """Finds each model's price."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def of(self, entry: ModelEntry) -> Price | None:
        if price := entry.price:
            return _configured(price.input, price.output, price.cached_input, price.cache_write)
        if entry.free:
            return FREE
        if entry.runtime is None or (source := entry.runtime.provider.price_source) is None:
            return None
        return _published(source, entry.name, int(self._clock.now() // _PERIOD_SECONDS))

    def require_under_budgets(self, snapshot: Snapshot) -> None:
        keys = snapshot.settings.gateway.keys.values()
        binds_all = snapshot.monthly_nanos is not None or any(key.monthly_usd is not None for key in keys)
        for entry in snapshot.entries.values():
            under_budget = binds_all or entry.monthly_nanos is not None
            if under_budget and (entry.runtime or entry.bean) and self.of(entry) is None:
                where = ("models", entry.id) if entry.id in snapshot.settings.models else ("monthly_usd",)
                raise snapshot.configuration.error(where, f"'{entry.id}' {NEEDS_PRICE}.")


NEEDS_PRICE = (
    "is under a budget, and its price is unknown."
    " Give it `price: {input: …, output: …}` under `models:`, in USD per million tokens"
)


@lru_cache(1024)
def _configured(*usd: Decimal | None) -> Price:
    rates = Rates.per_million(0, *usd)
    return FREE if (rates,) == FREE.tiers else Price((rates,))


@lru_cache(1024)
def _published(source: str, name: str, period: int) -> Price | None:
    import genai_prices

    moment = datetime.fromtimestamp(period * _PERIOD_SECONDS, UTC)
    try:
        found = genai_prices.calc_price(
            genai_prices.Usage(), name, provider_id=source, genai_request_timestamp=moment
        ).model_price
    except LookupError:
        return None
    columns = (found.input_mtok, found.output_mtok, found.cache_read_mtok, found.cache_write_mtok)
    # A row without token prices is no proof that the model is free.
    if found.input_mtok is None and not name.endswith(":free"):
        return None
    starts = {0, *(tier.start for column in columns for tier in getattr(column, "tiers", ()))}
    tiers = (Rates.per_million(start, *_at(start, columns)) for start in sorted(starts, reverse=True))
    [per_thousand_requests] = _at(0, [found.requests_kcount])
    return Price(tuple(tiers), int((per_thousand_requests or 0) * 10**6))


def _at(start: int, columns: Sequence[Any]) -> list[Decimal | None]:
    """Each column's price for prompts just over `start` tokens."""

    def price(column: Any) -> Any:
        reached = [tier.price for tier in getattr(column, "tiers", ()) if tier.start <= start]
        return reached[-1] if reached else getattr(column, "base", column)

    return [price(column) for column in columns]
