"""Money is counted in whole billionths of a US dollar ("nanos"), so sums are exact."""

from datetime import datetime, tzinfo
from decimal import Decimal
from functools import lru_cache

_NANO = Decimal("1e-9")


def to_nanos(usd: Decimal) -> int:
    return int(usd / _NANO)


def to_usd(nanos: int) -> Decimal:
    return nanos * _NANO if nanos else Decimal(0)


def month_of(timestamp: float, zone: tzinfo) -> str:
    """The calendar month that a budget counts in, as `2026-12`."""
    return day_of(timestamp, zone)[:7]


def day_of(timestamp: float, zone: tzinfo) -> str:
    """As `2026-12-31`."""
    return _day_of_minute(timestamp // 60, zone)


@lru_cache(8)
def _day_of_minute(minute: float, zone: tzinfo) -> str:
    return datetime.fromtimestamp(minute * 60, zone).date().isoformat()
