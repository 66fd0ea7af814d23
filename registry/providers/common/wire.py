"""JSON and paths as they travel, within the limits that docs/providers.md states."""

from __future__ import annotations

import json
import re
from typing import Any, AnyStr, TypeVar
from urllib.parse import quote

import msgspec
from msgspec.json import Decoder

from registry.core.errors import BadRequestError

T = TypeVar("T")

MAX_EVENT_BYTES = 32 * 2**20
MAX_JSON_DEPTH = 100
MAX_TOOL_CALLS = 1024
MAX_WRITTEN_MARKS = 250_000
"""Commas and brackets: more than a model writes. Other callers wait for as long as a value is being built."""
MAX_REPLY_MARKS = 500_000
"""The same for all of a reply or an event."""
MAX_ANSWER_BYTES = 16 * 2**20
"""Of what is decoded or searched at once: some four million tokens."""

FOREIGN_SIGNATURE = "skip_thought_signature_validator"
"""Google's own stand-in for the signature of a call that it did not make."""

_WINDOW = 1 << 16
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")

UNREADABLE = (ValueError, RecursionError, msgspec.MsgspecError)
ANY_JSON: Decoder[Any] = Decoder()

encode_json = msgspec.json.Encoder().encode


class CamelCase(msgspec.Struct, rename="camel", gc=False):
    """A part of a reply from Google or AWS, whose keys are in camel case."""


def decoder(shape: type[T]) -> Decoder[T]:
    """Not strict, since some servers write a count as `12.0` or `"12"`."""
    return Decoder(shape, strict=False)


def fix_surrogates(text: str) -> str:
    """Joins surrogate pairs and replaces lone halves, so that the text can be printed and stored."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def count_marks(text: AnyStr) -> int:
    """The commas and opening brackets in JSON, which are no fewer than its values."""
    marks = (",", "[", "{") if isinstance(text, str) else (b",", b"[", b"{")
    # `find` is many times faster than `count`, and base64 has none of these.
    return sum(
        text.count(mark, found, start + _WINDOW)
        for start in range(0, len(text), _WINDOW)
        for mark in marks
        if (found := text.find(mark, start, start + _WINDOW)) >= 0
    )


def has_more_marks(text: AnyStr, most: int) -> bool:
    return len(text) > most and count_marks(text) > most


def parse_arguments(text: str) -> dict[str, Any] | None:
    """A tool call's arguments, or `None` unless they are one whole JSON object of a sane size and depth."""
    if has_more_marks(text, MAX_WRITTEN_MARKS):
        return None
    try:
        try:
            value = ANY_JSON.decode(text)
        except UNREADABLE:
            value = ANY_JSON.decode(fix_surrogates(json.dumps(json.loads(text), ensure_ascii=False)))
    except UNREADABLE:
        return None
    if value is None:
        return {}
    return value if isinstance(value, dict) and not _too_deep(value) else None


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)  # type: ignore[attr-defined]
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True


def allowed_name(name: str) -> str:
    """A tool's or a schema's name in the characters and length that every provider takes."""
    return _NOT_IN_A_NAME.sub("_", name)[:64]


def url_segment(name: str) -> str:
    """A name as one piece of a path or query, from which it cannot break out."""
    if not name.strip("."):
        raise BadRequestError(f"'{name}' cannot be a name in an address.")
    return quote(name, safe="", errors="replace")
