"""AWS's binary event stream, turned into JSON events of the form `{"eventType": payload}`."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from zlib import crc32

from registry.core.errors import ServerError
from registry.providers.common.framing import check_event_size
from registry.providers.common.wire import encode_json

_PRELUDE = struct.Struct(">III")
_CHECKSUM_BYTES = 4
_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
"""By header type. The other two, bytes and strings, state their length."""
_DAMAGED = "The stream holds a damaged frame."


class EventStream:
    """Cuts AWS's binary stream into events."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def frames(self, head: bytes) -> bool | None:
        # The top byte of a frame's length; text starts with nothing so low.
        return head[0] < 9

    def feed(self, data: bytes) -> Iterator[bytes]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _PRELUDE.size:
            length, header_length, checksum = _PRELUDE.unpack_from(buffer)
            body_at = _PRELUDE.size + header_length
            if checksum != crc32(buffer[:8]) or length < body_at + _CHECKSUM_BYTES:
                raise ServerError(_DAMAGED)
            check_event_size(length)
            if len(buffer) < length:
                return
            frame = bytes(buffer[: length - _CHECKSUM_BYTES])
            if int.from_bytes(buffer[len(frame) : length]) != crc32(frame):
                raise ServerError(_DAMAGED)
            del buffer[:length]
            yield _event(_headers(frame[_PRELUDE.size : body_at]), frame[body_at:] or b"{}")

    def close(self) -> tuple[()]:
        return ()


def _event(headers: dict[bytes, str], payload: bytes) -> bytes:
    if headers.get(b":message-type", "event") == "event":
        return b"{%b:%b}" % (encode_json(headers.get(b":event-type", "")), payload)
    kind = headers.get(b":exception-type") or headers.get(b":error-code", "")
    if message := headers.get(b":error-message"):
        payload = encode_json(message)
    return b'{"error":{"type":%b,"error":%b}}' % (encode_json(kind), payload)


def _headers(block: bytes) -> dict[bytes, str]:
    headers = {}
    at = 0
    while at < len(block):
        type_at = at + 1 + block[at]
        if type_at >= len(block):
            raise ServerError(_DAMAGED)
        name, value_at = block[at + 1 : type_at], type_at + 1
        size = _VALUE_BYTES.get(block[type_at])
        if size is None:
            size = int.from_bytes(block[value_at : value_at + 2])
            value_at += 2
        at = value_at + size
        headers[name] = block[value_at:at].decode(errors="replace")
    return headers
