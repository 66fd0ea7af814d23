"""Call records as stored: a batch is one MessagePack array of rows, after the number of its format.

An index of request IDs would cost a page write for each call. A chunk carries a four-byte fingerprint
of each ID and each caller instead, and a search reads only those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any
from zlib import crc32

from msgspec import MsgspecError, Raw, Struct, convert, defstruct, msgpack, to_builtins
from msgspec.structs import astuple

from registry.core.errors import StoreError
from registry.core.ledger import Attempt, CallRecord, Usage
from registry.stores.rules import MAX_AMOUNT

# These orders are the stored format, and a new field goes last. A call's row begins with its usage and
# its attempts, and an attempt's with its usage. An attempt's `error` is left out: it may quote the prompt.
_USAGE = (
    *("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens"),
    *("estimated", "hour_cache_write_tokens", "service_tier", "billed_nanos"),
)
_ATTEMPT = (
    *("model_id", "runtime", "latency_ms", "error_kind", "provider", "server", "started_at", "cost_nanos"),
    *("adjustments", "local", "masked", "audited", "ending"),
)
_CALL = (
    *("request_id", "started_at", "operation", "user_id", "allowance", "layer", "requested_model"),
    *("model_id", "source", "fallback_cause", "error_kind", "finish_reason", "latency_ms", "cost_nanos"),
    *("passed_over", "tier", "group", "counts", "team", "labels", "priority", "waited_ms", "refused_by"),
    "requested_tier",
)
_FORMAT = 3
_pack = msgpack.Encoder().encode
_START = _pack((_FORMAT, None))[:-1]


def _picker(kind: type[Struct], fields: Sequence[str]) -> Any:
    """Picks a row from a struct's `astuple`, which is faster than reading its fields by name."""
    return itemgetter(*map(kind.__struct_fields__.index, fields))


_usage_row, _attempt_row = _picker(Usage, _USAGE), _picker(Attempt, _ATTEMPT)
_call_row = _picker(CallRecord, _CALL)


def _row_type(fields: Sequence[str], **nested: Any) -> Any:
    """Reads a row's values by name, so that msgspec can make a record of it without Python's help."""
    typed = [*nested.items(), *[(name, Any) for name in fields]]
    return defstruct("Row", typed, array_like=True, gc=False, namespace={"error": None})


_UsageRow = _row_type(_USAGE)
_CallRow = _row_type(_CALL, usage=_UsageRow, attempts=list[_row_type(_ATTEMPT, usage=_UsageRow)])  # type: ignore[misc]
_Rows: Any = list[_CallRow]  # type: ignore[valid-type]
_unpack = msgpack.Decoder(tuple[int, _Rows]).decode


class Chunk(Struct, frozen=True):
    """A batch of call records as it is stored."""

    size: int
    latest: float
    fingerprints: bytes
    calls: bytes


def encode(records: Sequence[CallRecord]) -> Chunk:
    # Each is encoded at once, since thousands of waiting tuples would set off the garbage collector.
    rows = []
    for record in records:
        attempts = [
            (_usage_row(astuple(each.usage)), *_attempt_row(astuple(each))) for each in record.attempts
        ]
        rows.append(Raw(_pack((_usage_row(astuple(record.usage)), attempts, *_call_row(astuple(record))))))
    callers = {record.allowance for record in records if record.allowance is not None}
    fingerprints = b"".join(map(fingerprint, [*[record.request_id for record in records], *callers]))
    latest = max([record.started_at for record in records])
    return Chunk(len(rows), latest, fingerprints, _pack((_FORMAT, rows)))


def decode(calls: bytes, wanted: Callable[[CallRecord], bool] | None = None) -> list[CallRecord]:
    """A chunk's records in the order written. `wanted` picks them by their plain fields."""
    try:
        if calls.startswith(_START):
            rows = _unpack(calls)[1]
        else:
            rows = convert([_upgraded(row) for row in msgpack.decode(calls)], _Rows)
        return convert(list(filter(wanted, rows)), list[CallRecord], from_attributes=True)
    except (MsgspecError, ValueError, TypeError, LookupError) as error:
        raise StoreError("A call record in the state store is damaged.") from error


def fingerprint(name: str) -> bytes:
    return crc32(name.encode()).to_bytes(4)


def storable(value: Any) -> Any:
    """Escapes lone surrogates and clips absurd numbers, so that one odd record can't lose its batch."""
    match value:
        case Struct():
            return convert(storable(to_builtins(value)), type(value))
        case dict():
            return {storable(name): storable(item) for name, item in value.items()}
        case list() | tuple():
            return [storable(item) for item in value]
        case str():
            return value.encode(errors="backslashreplace").decode()
        case int():
            return max(-MAX_AMOUNT, min(value, MAX_AMOUNT))
    return value


def _upgraded(row: list[Any]) -> list[Any]:
    """A row of format 1 or 2, where usage came after a call's first 15 fields and an attempt's first 9."""
    newer_usage, layer = (0, None, None), row[5]
    attempts = [[[*each[9:], *newer_usage], *each[:9], None, False, False, None] for each in row[-1]]
    since_2 = row[21:-1] or (f"layer{layer}" if layer else None, None, ())
    # A request that named no tier was served by layer 1, or by the tier of the model that it named.
    requested_tier = None if since_2[0] == "layer1" or row[6] else since_2[0]
    since_3 = None, None, "interactive", 0, (), f"layer{layer}" if layer else requested_tier
    return [[*row[15:21], *newer_usage], attempts, *row[:15], *since_2, *since_3]
