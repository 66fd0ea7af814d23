"""OpenRouter's own fields: those that keep a prompt private, whole and in budget, and those of a reply."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from registry.core.messages import Thought
from registry.core.runtime import MaxPrice
from registry.providers.common.content import Block
from registry.providers.common.wire import fix_surrogates

_NO_COMPRESSION: Block = {"id": "context-compression", "enabled": False}
"""Else it drops the middle of a prompt that is too long for a small endpoint."""
_NO_OCR: Block = {"id": "file-parser", "pdf": {"engine": "native"}}
"""Else it sends a PDF that the model can't read to another vendor, for a fee."""
_STREAMED_FIELDS = ("text", "summary", "signature", "data")


def provider_field(extra_body: Mapping[str, Any], max_price: MaxPrice | None) -> Block:
    """The endpoints that may serve a request. `extra-body` can allow data collection, but no higher price."""
    stated = extra_body.get("provider")
    wanted = {"data_collection": "deny", **(stated if isinstance(stated, Mapping) else {})}
    if max_price:
        own = dict(wanted["max_price"]) if isinstance(wanted.get("max_price"), Mapping) else {}
        most = structs.asdict(max_price)
        wanted["max_price"] = own | {key: _lower(most[key], own.get(key)) for key in most}
    return {"provider": wanted}


def plugins_field(extra_body: Mapping[str, Any], has_pdf: bool) -> Block:
    """The plug-ins of `extra-body`, and ours for those that it does not name."""
    stated = extra_body.get("plugins")
    own = [each for each in stated if isinstance(each, Mapping)] if isinstance(stated, list | tuple) else []
    named = [each.get("id") for each in own]
    if extra_body.get("transforms"):  # The older way to ask for compression.
        named.append(_NO_COMPRESSION["id"])
    ours = [_NO_COMPRESSION, _NO_OCR] if has_pdf else [_NO_COMPRESSION]
    return {"plugins": [*own, *(each for each in ours if each["id"] not in named)]}


def _lower(usd: float, stated: Any) -> float:
    try:
        return min(usd, float(stated))
    except (TypeError, ValueError):
        return usd


class StatedCost(Struct, gc=False, kw_only=True):
    """What a reply's usage says of its cost. Other servers use these names for other shapes and units."""

    cost: Any = None
    is_byok: Any = None
    cost_details: Any = None
    cost_in_usd_ticks: Any = None
    """xAI's, in tenths of a billionth of a dollar."""

    def nanos(self, is_openrouter: bool) -> int | None:
        if _is_amount(self.cost_in_usd_ticks, 10**16):
            return -(-int(self.cost_in_usd_ticks) // 10)
        usd = [self.cost]
        if self.is_byok:  # `cost` is then only OpenRouter's fee, and the maker bills the rest.
            details = self.cost_details if isinstance(self.cost_details, dict) else {}
            usd.append(details.get("upstream_inference_cost"))
        if is_openrouter and all(_is_amount(each, 10**6) for each in usd):
            return round(float(sum(usd)) * 1e9)
        return None


def _is_amount(value: Any, limit: int) -> bool:
    return type(value) in (int, float) and 0 <= value < limit


class ReasoningDetails:
    """Gathers one reply's signed reasoning blocks, which a model wants back whole beside its tool calls."""

    def __init__(self, maker: str) -> None:
        self._maker = maker
        self._blocks: list[dict[str, Any]] = []

    def add(self, fragment: dict[str, Any]) -> int:
        """Returns its size. A fragment continues the last block if both have one type, index and ID."""
        last = self._blocks[-1] if self._blocks else {}
        if not (
            fragment.get("index") is not None
            and all(last.get(key) == fragment.get(key) for key in ("type", "index"))
            and fragment.get("id") in (None, last.get("id") or fragment.get("id"))
        ):
            self._blocks.append(last := {})
        for key, value in fragment.items():
            if key in _STREAMED_FIELDS:
                last.setdefault(key, []).append(str(value or ""))
            elif value is not None:
                last[key] = value
        return sum(len(str(value)) for value in fragment.values()) + 1

    def thoughts(self) -> tuple[Thought, ...]:
        return tuple(Thought(self._maker, redacted=json.dumps(_joined(block))) for block in self._blocks)


def _joined(block: dict[str, Any]) -> dict[str, Any]:
    return {
        key: fix_surrogates("".join(value)) if key in _STREAMED_FIELDS else value
        for key, value in block.items()
    }
