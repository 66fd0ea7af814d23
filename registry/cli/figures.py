"""Money, counts and times as people read them."""

from decimal import Decimal


def digits(usd: Decimal) -> str:
    """An amount's exact digits, never in the form `1E-9`."""
    return f"{usd.normalize():f}"


def exact_dollars(nanos: int | None) -> str | None:
    """Billionths of a dollar as `digits` writes them, and quick enough for a million rows."""
    return None if nanos is None else f"{nanos // 10**9}.{nanos % 10**9:09}".rstrip("0").rstrip(".")


def dollars(usd: Decimal | None) -> str:
    if usd is None:
        return "price unknown"
    # To the billionth in which money is counted, since an average may have no last digit.
    whole, _, fraction = f"{abs(usd):.9f}".rstrip("0").partition(".")
    return f"{'-' if usd < 0 else ''}${int(whole):,}.{fraction:0<2}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(milliseconds: float) -> str:
    return f"{milliseconds:.0f} ms" if milliseconds < 1000 else f"{milliseconds / 1000:,.1f} s"
