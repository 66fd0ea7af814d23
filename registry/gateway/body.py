"""Reads a request's JSON body, within limits that bound the memory and the stack that it takes."""

from __future__ import annotations

import gc
from typing import Any

import msgspec

from registry.gateway.errors import ApiError, invalid
from registry.gateway.exchange import Request
from registry.providers.common.wire import count_marks

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 64
MAX_VALUES = 500_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[{,'))
_decode = msgspec.json.Decoder(dict[str, Any]).decode


def read_json(request: Request) -> dict[str, Any]:
    # A web page can post text or a form without the browser asking us first, but not JSON.
    content_type = request.headers.get(b"content-type", b"")
    if content_type.partition(b";")[0].strip().lower() != b"application/json":
        raise ApiError(415, "unsupported_media_type", "Send the header Content-Type: application/json.")
    body, request.body = request.body, b""  # It may be large, and a stream may last long.
    fields = parse(body)
    user = fields.get("user") or fields.get("safety_identifier")
    if not user and isinstance(metadata := fields.get("metadata"), dict):
        user = metadata.get("user_id")
    request.claims = fields.get("model"), user
    return fields


def parse(body: bytes) -> dict[str, Any]:
    if len(body) > MAX_BODY_BYTES:
        raise too_large()
    # A value takes two bytes at least.
    if len(body) > 2 * MAX_VALUES and count_marks(body) > MAX_VALUES:
        _count_values(body)
    try:
        parsed = _decode(body.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise invalid(None, f"The body must be one JSON object, in UTF-8: {error}.", "invalid_json") from None
    if len(body) > 2 * MAX_DEPTH:
        _check_depth(parsed)
    return parsed


def too_large() -> ApiError:
    return ApiError(413, "request_too_large", f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")


def _count_values(body: bytes) -> None:
    """Counts the marks that stand outside strings."""
    body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A value has at most four quotes, with those of its key.
    pieces = body.translate(None, _NOT_STRUCTURE).split(b'"', 4 * MAX_VALUES)
    if len(pieces) > 4 * MAX_VALUES or sum(map(len, pieces[::2])) > MAX_VALUES:
        raise ApiError(413, "request_too_large", f"The body holds more than {MAX_VALUES:,} values.")


def _check_depth(parsed: object) -> None:
    level = [parsed]
    for _ in range(MAX_DEPTH):
        # All that the level's lists and objects hold, with no loop in Python.
        if not (level := gc.get_referents(*level)):
            return
    if any(isinstance(each, dict | list) for each in level):
        raise _too_deep()


def _too_deep() -> ApiError:
    return invalid(None, f"The body is nested more than {MAX_DEPTH} levels deep.", "too_deep")
