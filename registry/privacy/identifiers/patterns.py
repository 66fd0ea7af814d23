"""The kinds of identifier that are found without being told. Numbers have a module of their own."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from ipaddress import IPv6Address

from stdnum import numdb

from registry.privacy.identifiers.numbers import find_numbers
from registry.privacy.identifiers.records import find_labelled
from registry.privacy.identifiers.spans import Span, found_after

_LATIN = "A-Za-z0-9À-ÖØ-öø-ɏ"
_DOT = r"(?:\.| ?[\[(](?:\.|dot)[\])] ?)"
_DOMAIN = re.compile(
    rf"(?:@|%40|&#(?:0?64|x40);|\\u0040|[\[(](?:at|@)[\])] ?)"
    rf"(?:(?:[{_LATIN}_-]{{1,63}}+{_DOT}){{1,8}}[A-Za-z]{{2,24}}"
    r"|(?:[\w-]{1,63}+\.){1,8}(?:[A-Za-z]{2,24}|[^\W\d_]{2,6}))"
)
# Read backwards from the @. Korean and Chinese words may touch a Latin address, and are no part of it.
_MAILBOX = re.compile(rf" ?(?:(?:_\\|[{_LATIN}._%+'-])*[{_LATIN}_]|[\w.+-]*\w)")
_LONGEST_MAILBOX = 128

_IPV6 = re.compile(r"(?<![A-Za-z0-9])(?:[0-9A-Fa-f]{0,4}:){2,7}(?:[0-9A-Fa-f]{1,4}|(?<=::))(?![A-Za-z0-9])")
_IBAN = re.compile(
    r"(?:(?<![A-Za-z0-9])|(?<=IBAN))([A-Za-z]{2})(?:(?<=[A-Z]{2}) )?\d\d(?=((?:[ -]?[A-Za-z0-9]){10,31}))"
)

_KEY_PREFIXES = (
    *("sk-", "[spr]k_(?:live|test)_", "whsec_", "gsk_", "xai-", "pplx-", "nvapi-", "r8_", "hf_", "AIza"),
    *(r"ya29\.", "gh[pousr]_", "github_pat_", "glpat-", "xox[abeprs]-", "xapp-", "npm_", "pypi-", "dop_v1_"),
    *("shp(?:at|ss)_", r"SG\.", r"hvs\.", "ABSK", "GOCSPX-", "eyJ"),
)
_KEY = re.compile(
    rf"(?<![A-Za-z0-9_-])(?:(?:{'|'.join(_KEY_PREFIXES)})[A-Za-z0-9_-]{{16,}}+(?:\.[A-Za-z0-9_-]{{10,}}+)*+"
    r"|A[KS]IA[A-Z0-9]{16})"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,10}-----"
    r"(?:[A-Za-z0-9+/=\s:,]|-(?!-))*+(?:-----END [A-Z ]{11,40}-----)?"
)
_KEY_NAME = (
    r"(?:api|access|account|secret|private|subscription)[ _-]?key|secret|token|password|bearer"
    r"|authorization: basic|key(?=\W{1,9}[a-z0-9]{24})|(?:키|토큰|비밀번호)[는은가]?"
    r"|contraseña|clave|mot de passe|clé(?: api)?|passwort|schlüssel|senha|chave|chiave|密[码碼钥]|パスワード"
    r"|キー|пароль|ключ"
)
_NAMED_KEY = re.compile(
    rf"(?=[abckmpst키토비密パキпк])(?:{_KEY_NAME})(?: is)?[\s\"'\\`*:=>]{{1,40}}+"
    r"([A-Za-z0-9_~+/-]{16,}+(?:\.[A-Za-z0-9_~+/-]++)*+={0,2})",
    re.I,
)
_SECRET_IN_URL = re.compile(
    r"://(?:[^\s:/@]{0,64}+:([^\s/@\"]{1,256}+)@|hooks\.slack\.com/services/([A-Za-z0-9/]{20,}+))"
)
_RANDOM_LOOKING = re.compile(r"\d|[A-Z]{3}|[A-Za-z]{20}")
"""Tells a key from a name such as sk-learn-compatible-model."""


def find_built_in(text: str, label: str, headings: set[str]) -> Iterator[Span]:
    """They may overlap, and come in no order. `label` is the name of the field that holds the text."""
    yield from _emails(text)
    yield from _keys(text)
    yield from found_after(label, text, _named_keys)
    yield from _ibans(text)
    yield from _ipv6_addresses(text)
    yield from found_after(label, text, find_labelled)
    yield from find_numbers(text, label, headings)


def _emails(text: str) -> Iterator[Span]:
    for domain in _DOMAIN.finditer(text):
        at = domain.start()
        mailbox = _MAILBOX.match(text[max(at - _LONGEST_MAILBOX, 0) : at][::-1])
        if mailbox and not (mailbox[0][0] == " " and domain[0][0] in "@%"):
            yield Span(at - mailbox.end(), domain.end(), "email", True)


def _keys(text: str) -> Iterator[Span]:
    for key in _KEY.finditer(text):
        if _RANDOM_LOOKING.search(key[0], 4):
            yield Span(*key.span(), "api_key", True)
    for url in _SECRET_IN_URL.finditer(text):
        yield Span(*url.span(url.lastindex or 0), "api_key", True)


def _named_keys(text: str) -> Iterator[Span]:
    return (Span(*key.span(1), "api_key") for key in _NAMED_KEY.finditer(text) if re.search(r"\d", key[1]))


def _ibans(text: str) -> Iterator[Span]:
    for match in _IBAN.finditer(text):
        account = _account_pattern(match[1].upper())
        if account and (found := account.match(match[2])) and sum(map(str.isdigit, found[0])) >= 6:
            yield Span(match.start(), match.end() + found.end(), "iban", True)


@cache
def _account_pattern(country: str) -> re.Pattern[str] | None:
    """What follows the check digits: as long as the country's accounts are, or mistyped by a character."""
    [(_, entry), *_] = numdb.get("iban").info(country)
    if not (length := sum(map(int, re.findall(r"\d+", entry.get("bban", ""))))):
        return None
    one, end = "[ -]?[A-Za-z0-9]", "(?![A-Za-z0-9])"
    return re.compile(rf"(?:{one}){{{length}}}{end}|(?:{one}){{{length - 2},{length + 2}}}(?<=\d){end}")


def _ipv6_addresses(text: str) -> Iterator[Span]:
    for match in _IPV6.finditer(text) if text.count(":") > 1 else ():
        # Slices such as [1::2] and names such as Face::add are valid addresses too.
        if re.search(r"(?=[A-Fa-f]{0,3}\d)\w{4}", match[0]) or match[0].count(":") > 4:
            try:
                IPv6Address(match[0])
            except ValueError:
                continue
            yield Span(*match.span(), "ip_address", True)
