"""Inputs and results as JSON, and the hashes that stand for them."""

from __future__ import annotations

import json
from hashlib import sha256

from msgspec import Raw

MAX_VALUE_BYTES = 16 * 2**20
MAX_NESTING = 100
_SCALARS = (str, int, float, type(None))


def canonical(value: object) -> bytes:
    return _dump(value, sort_keys=True)


def digest(purpose: str, value: object) -> str:
    """A JSON value's SHA-256. The purpose keeps one kind of hash from passing for another."""
    return sha256(tagged(purpose, value)).hexdigest()


def tagged(purpose: str, value: object) -> bytes:
    return f"modelreg/1/{purpose}\n".encode() + canonical(value)


def freeze(value: object, limit: int) -> Raw:
    """The value as JSON. Raises `ValueError` with words that follow its name and never quote it."""
    _require_json(value, MAX_NESTING)
    try:
        data = _dump(value, sort_keys=False)
    except UnicodeEncodeError:
        raise ValueError("holds text with a lone surrogate, which is not Unicode") from None
    except ValueError:
        raise ValueError("holds a number that JSON cannot, such as NaN or infinity") from None
    if len(data) > limit:
        raise ValueError(
            f"is {len(data):,} bytes of JSON, over the limit of {limit:,}. "
            "Keep large data elsewhere and pass its address"
        )
    return Raw(data)


def thaw(data: Raw) -> object:
    return json.loads(bytes(data))


def _dump(value: object, sort_keys: bool) -> bytes:
    text = json.dumps(value, sort_keys=sort_keys, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    return text.encode()


def _require_json(value: object, levels_left: int) -> None:
    if isinstance(value, _SCALARS):
        return
    if not isinstance(value, dict | list | tuple):
        hint = '. Use its model_dump(mode="json")' if hasattr(value, "model_dump") else ""
        raise ValueError(f"holds a {type(value).__name__}, which is not JSON{hint}")
    if not levels_left:
        raise ValueError(f"nests deeper than {MAX_NESTING} levels, or holds itself")
    # `json` would turn such keys into strings, and 1 would then collide with "1".
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        raise ValueError("holds a dict whose keys are not all strings")
    for item in value.values() if isinstance(value, dict) else value:
        if not isinstance(item, _SCALARS):
            _require_json(item, levels_left - 1)
