"""Phone, card, social security, Korean registration and IPv4 numbers.

A checksum never rules a number out, since a mistyped number still identifies someone.
Each pattern reads a bounded stretch from any one place, so the time is linear in the text.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from stdnum import luhn

from registry.advisors.identifiers.spans import Span

_START = (
    r"(?=[\d(+])(?:(?<![A-Za-z0-9])|(?<=(?i:tel|fax|ssn))|(?<=(?i:hone|card)))"  # Not inside a word,
    r"(?:(?<!\d\.)|(?=0\d\d?-))"  # or a fraction.
)
_END = r"(?![0-9]|\.\d)"
_GAP = r"(?: ?\(|\)[ .-]?| - |[ .-])"
_EXTENSION = r"(?: ?(?:x|ext\.? ?)\d{1,6})?"
_OCTET = r"(?:25[0-5]|2[0-4]\d|[01]?\d?\d)"
_HIDDEN = r"[\d*xX●•]"
_YEAR = r"(?:1[5-9]|20)\d\d"
_DATE = (
    rf"(?:{_YEAR}[ .-][01]?\d[ .-][0-3]?\d|[0-3]?\d[ .-][0-3]?\d[ .-]{_YEAR}"
    r"|\d\d[.-]\d\d[.-]\d\d(?![.-]\d))(?!\d)"
)


def _korean(seventh_digit: str) -> str:
    """A birth date, then a digit that tells residents from foreigners. Forms often hide the last six."""
    with_hyphen = rf"\d{{6}} ?- ?{seventh_digit}(?:{_HIDDEN}{{6}}|\*{{1,7}})"
    return rf"{with_hyphen}|\d\d(?:0[1-9]|1[0-2])[0-3]\d ?{seventh_digit}{_HIDDEN}{{6}}"


_CARD_IN_FOURS = (
    rf"(?!(?:{_YEAR}.){{3}}|(?:[1-9]\d00.){{3}})"  # Not a row of years or of round amounts.
    rf"\d{{4}}([ .-]| - )(?:{_HIDDEN}{{4}}\1){{2}}(?:{_HIDDEN}{{4}}(?:\1\d{{3}})?|\d{{1,3}})"
)
_OTHER_CARD = (
    r"\d{4}([ -])\d{6}\1\d{4,5}|1800\d{11}|(?!1[6-9])\d{16}"  # Not a time in microseconds,
    r"|(?<![0-9a-f]{4}-)[2-6]\d{11,18}(?<!00000)"  # or the end of a UUID.
)
_WITH_COUNTRY_CODE = (
    r"(?<!\))\(?\+ ?[1-9](?!\d*\.\d+(?![\d.-])(?<!\d{9}))"  # Not a sum, or a decimal fraction.
    # Where the number shows its own end, a count that follows it is left out.
    rf"(?:\d{{9,14}}|\d{{0,2}}(?:-\d{{1,4}}){{2,3}}-\d{{4}}|(?<=1)(?:{_GAP}\d{{3}}){{2}}{_GAP}\d{{4}}"
    rf"|(?:(?:{_GAP}|/)?\d){{7,15}})(?<!000000){_EXTENSION}"
)
_NORTH_AMERICAN = rf"(?:(?:00)?1[ .-]?)?(?:\(\d{{3}}\)[ -]?|\d{{3}}[ ./-])\d{{3}}[ .-]\d{{4}}{_EXTENSION}"
_WITH_LEADING_ZERO = (
    r"0\d{1,3}-\d{3,4}-\d{4}"
    rf"|(?<!\d[:/-])(?!{_DATE})\(?00?[1-9]\d{{0,4}}(?:{_GAP}\d{{2,8}}){{1,4}}(?<=[\d ().-]{{10}})"
)

_STRETCH = re.compile(r"(?:\(?\+ ?|\()?\d[\d ().\[\]*xX●•/-]{6,}+(?:ext\.? ?\d{1,6})?")
"""Where the shapes are tried. Most of a text is outside any."""
_SHAPES = [
    (kind, re.compile(f"{_START}(?:{shape}){_END}"))
    for kind, shape in (
        ("ip_address", rf"{_OCTET}(?:(?:\.|\[\.\]){_OCTET}){{3}}"),
        ("kr_foreigner_number", _korean("[5-8]")),
        ("kr_resident_number", _korean("[0-49]")),
        ("us_ssn", r"\d{3}([ .-])\d\d\1\d{4}(?![.-]\d)"),
        ("card", _CARD_IN_FOURS),
        ("card", _OTHER_CARD),
        ("phone", _WITH_COUNTRY_CODE),
        ("phone", _NORTH_AMERICAN),
        ("phone", _WITH_LEADING_ZERO),
        ("phone", r"\(\d{2,5}\)[ -]?\d{3,5}[ -]\d{3,4}|0\d{1,4}/\d{6,8}|0[1-9]\d{7,10}"),
        ("phone", rf"0\d\d?[ .-]{_HIDDEN}{{3,4}}[ .-]{_HIDDEN}{{4}}"),
    )
]
"""Of two that match the same characters, the first gives the kind."""

_GROUPED = re.compile(rf"{_START}(?<!\d[:-])(?:\(\d++\) ?)?\d++(?:{_GAP}\d++)*+{_EXTENSION}")
"""A whole run of digit groups, in no known shape. The words beside it may tell what it is."""
_NOT_A_PHONE = re.compile(
    rf"{_DATE}|(?:{_YEAR}\D{{0,3}})+$|97[89]-"  # A date, years, an ISBN.
    r"|\d{1,3}(?:\.\d{3})*\.000$|\d+\.\d+(?:$|[ (-])|.*[ (-]\d+\.\d+$"  # Amounts and fractions.
)
_NOT_A_PHONE_AFTER = re.compile(r"[$€£₩*×÷^] ?$|CVE-$")
_UNIT = re.compile(r" ?(?:[%=*×÷^원]|[.:]\d\d?\b|(?:USD|EUR|KRW|dollars|km|kg|ms|bytes)\b)")
_CUES = re.compile(
    r"(?=[acdfhmprstvwy주외카전연휴핸팩직문센])"  # Only for speed.
    r"(?:(?P<us_ssn>ssn|social.?sec)|(?P<kr_resident_number>주민|rrn)|(?P<kr_foreigner_number>외국인)"
    r"|(?P<card>card|(?<![a-z])(?:cc|visa|amex)(?![a-z])|카드)"
    r"|(?P<phone>phone|mobile|fax|whatsapp|contact|messages? to|전화|연락|휴대|핸드폰|팩스|직통|문의|센터"
    r"|(?<![a-z])(?:tel|ph|cell|call(?:ed|ing)?|dial|ring|sms|(?:text|reach) (?:me|us|him|her|them)"
    r"|(?:my|his|her|your) number)(?![a-z])))"
)
_DIGITS = {
    "us_ssn": range(9, 10),
    "kr_resident_number": range(13, 14),
    "kr_foreigner_number": range(13, 14),
    "card": range(12, 20),
    "phone": range(7, 16),
}
_BEFORE, _AFTER = 48, 12
"""How far from a number its cue may stand, in characters."""


def find_numbers(text: str, label: str) -> Iterator[Span]:
    """`label` counts as words before the text, as a key does before its value."""
    for stretch in _STRETCH.finditer(text):
        start, end = stretch.span()
        shaped: dict[tuple[int, int], str] = {}
        for kind, shape in _SHAPES:
            for match in shape.finditer(text, start, end):
                shaped.setdefault(match.span(), kind)
            if (start, start + len(stretch[0].rstrip(" .)"))) in shaped:
                break
        else:
            edges = {at for place in shaped for at in place}
            for match in _GROUPED.finditer(text, start, end):
                is_new = 7 <= len(match[0]) <= 40 and edges.isdisjoint(match.span())
                if is_new and (found := _judged(match, label)):
                    yield found
        yield from (Span(*place, kind, True) for place, kind in shaped.items())


def _judged(match: re.Match[str], label: str) -> Span | None:
    text, (start, end) = match.string, match.span()
    number = re.split(" ?[ex]", match[0])[0]
    groups = re.findall(r"\d+", number)
    digits, before = "".join(groups), text[max(start - _BEFORE, 0) : start]
    if not 7 <= len(digits) <= 19 or _NOT_A_PHONE.match(number) or _UNIT.match(text, end):
        return None
    # The nearest cue before the number wins, and one after it counts last.
    for cue in reversed([*_CUES.finditer(f"{text[end : end + _AFTER]}|{label} {before}".lower())]):
        if len(digits) in _DIGITS[kind := cue.lastgroup or ""] and not digits.endswith("00000"):
            return Span(start, end, kind)
    if _NOT_A_PHONE_AFTER.search(before[-4:]) or (text[end : end + 1].isalpha() and text[end].isascii()):
        return None
    if len(digits) in (14, 15, 16) and len(groups) == 1 and luhn.is_valid(digits) and digits[0] != "0":
        return Span(start, end, "card", True)
    return Span(start, end, "phone", True) if _is_grouped_as_a_phone(groups) else None


def _is_grouped_as_a_phone(groups: list[str]) -> bool:
    """Without a cue, only where it does not look like an amount, a range or a list of small numbers."""
    digits = "".join(groups)
    if len(groups) == 1:
        return len(digits) == 10 and digits[0] > "1" and digits[3] > "1" and not digits.endswith("000")
    if len(digits) > 13 or min(map(len, groups[1:])) < 2 or all(each.endswith("0") for each in groups):
        return False
    if len(groups) == 2:
        is_range = 0 < int(groups[1]) - int(groups[0]) < 150
        return len(groups[0]) >= 2 and len(groups[1]) >= 4 and not is_range
    in_order = groups == sorted(groups, key=int)
    return len(digits) >= 8 and groups[-1] != "000" and not (in_order and len(digits) == 2 * len(groups))
