"""A runtime's or a model's vendor-specific fields, without those that would get round a guard."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# Compared without case or underscores, since Go and protobuf servers read keys so.
_FIXED = frozenset(
    {"model", "modelid", "models", "messages", "contents", "system", "systeminstruction"}
    | {"stream", "truncate", "shift", "n", "bestof", "candidatecount"}
)
_FIXED_IN_RESPONSES = frozenset(
    {"input", "instructions", "store", "background", "conversation", "previous_response_id", "truncation"}
)
_TOKEN_LIMITS = frozenset(
    {"maxtokens", "maxcompletiontokens", "maxoutputtokens", "maxnewtokens", "maxgenlen"}
    | {"numpredict", "npredict"}
)
_SECTIONS = {
    name.lower(): name
    for name in ("options", "generationConfig", "inferenceConfig", "additionalModelRequestFields")
}


class ExtraBody:
    """Merges `extra-body` into each request."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._uncapped = _pruned(fields, _FIXED)
        self._capped = _pruned(fields, _FIXED | _TOKEN_LIMITS)
        self.sets_limit = self._capped[0] != self._uncapped[0]

    def merge_into(self, body: dict[str, Any], capped: bool, notes: list[str]) -> dict[str, Any]:
        fields, ignored = self._capped if capped else self._uncapped
        notes += ignored
        if "input" in body:  # The Responses API.
            notes += [f"ignored {key} in extra-body" for key in fields if key in _FIXED_IN_RESPONSES]
            fields = {key: value for key, value in fields.items() if key not in _FIXED_IN_RESPONSES}
        return _merged(body, fields)


def _pruned(fields: Mapping[str, Any], banned: frozenset[str]) -> tuple[dict[str, Any], list[str]]:
    kept: dict[str, Any] = {}
    notes = []
    for key, value in fields.items():
        plain = str(key).replace("_", "").lower()
        if plain in _SECTIONS and isinstance(value, Mapping):
            kept[_SECTIONS[plain]], inner = _pruned(value, banned)
            notes += inner
        elif plain in banned or plain in _SECTIONS:
            notes.append(f"ignored {key} in extra-body")
        else:
            kept[key] = value
    return kept, notes


def _merged(base: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in extra.items():
        old = result.get(key)
        result[key] = (
            _merged(old, value) if isinstance(old, Mapping) and isinstance(value, Mapping) else value
        )
    return result
