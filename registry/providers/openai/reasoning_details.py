"""OpenRouter's `reasoning_details`: signed blocks, which a model wants back whole beside its tool calls."""

from __future__ import annotations

import json
from typing import Any

from registry.core.messages import Thought
from registry.providers.common.wire import mend

_STREAMED_FIELDS = ("text", "summary", "signature", "data")


class ReasoningDetails:
    """Gathers the signed reasoning blocks of one OpenRouter reply."""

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
    return {key: mend("".join(value)) if key in _STREAMED_FIELDS else value for key, value in block.items()}
