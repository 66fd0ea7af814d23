"""Keeps secrets and control characters out of text that came from a server or a library."""

import re
from collections.abc import Iterable
from functools import partial

_MAX_LENGTH = 600
_URL_CREDENTIALS = re.compile(r"://[^/\s]*@")
_KEY_STARTS = r"sk-|xai-|gsk_|AIza|AKIA|ASIA|eyJ|ya29\."
_KEY_SHAPED = re.compile(rf"\b(?:{_KEY_STARTS})[\w*.-]{{8,}}|(?<=Bearer )[\w*./+=-]{{16,}}")
_MAY_HOLD_A_KEY = re.compile(f"{_KEY_STARTS}|Bearer ")
"""Much quicker to search for, and each failed attempt passes here."""
_TELLING_LENGTH = 10
_LONG_WORD = re.compile(rf"\S{{{_TELLING_LENGTH},}}")
_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+")


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """One short line that is safe to log or show."""
    return short_line(without_secrets(text, secrets))


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    secrets = sorted(filter(None, secrets), key=len, reverse=True)
    for secret in secrets:
        # A dummy key such as "x" would otherwise be blanked out of every word.
        text = text.replace(secret, "***") if len(secret) > 5 else _as_word(secret).sub("***", text)
    text = _URL_CREDENTIALS.sub("://***@", text[: _MAX_LENGTH * 8])
    if _MAY_HOLD_A_KEY.search(text):
        text = _KEY_SHAPED.sub("***", text)
    return _LONG_WORD.sub(partial(_unless_part_of, "\n".join(secrets)), text)


def short_line(text: str) -> str:
    is_clean = text.isprintable() and "  " not in text
    text = (text if is_clean else _UNPRINTABLE.sub(" ", text)).strip()
    return text if len(text) <= _MAX_LENGTH else f"{text[:_MAX_LENGTH]}…"


def _unless_part_of(secrets: str, found: re.Match[str]) -> str:
    """Hides a word that holds a long run of a secret, which a server may quote escaped or shortened."""
    word = found[0]
    runs = (word[at : at + _TELLING_LENGTH] for at in range(len(word) - _TELLING_LENGTH + 1))
    return "***" if any(run in secrets for run in runs) else word


def _as_word(secret: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){re.escape(secret)}(?!\w)")
