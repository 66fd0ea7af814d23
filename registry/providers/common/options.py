"""Fits a request's options to one model, and records every change."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct, structs

from registry.core.descriptors import NO_OPTIONS, ModelOptions
from registry.core.runtime import Target

PENALTIES = ("presence_penalty", "frequency_penalty")

_FIELDS = ModelOptions.__struct_fields__


class OptionProfile(Struct, frozen=True):
    """The options that a model takes, with their names and ranges."""

    names: Mapping[str, str]
    """The name on the wire of each `ModelOptions` field that the model takes. Others are dropped."""
    max_temperature: float = 2.0
    max_stops: int | None = None
    max_output: int | None = None
    efforts: Mapping[str, str] = {}
    """For a reasoning effort that the model lacks, the nearest that it has."""
    temperature_excludes_top_p: bool = False
    notes_renames: bool = False
    """Set where the protocol's own names are those of the fields, so that any other is a rename."""

    def without(self, fields: Iterable[str]) -> OptionProfile:
        dropped = set(fields)
        return structs.replace(
            self, names={key: name for key, name in self.names.items() if key not in dropped}
        )

    def fit(self, options: ModelOptions, target: Target, notes: list[str]) -> dict[str, Any]:
        fitted: dict[str, Any] = {}
        if options is NO_OPTIONS:
            return fitted
        for field, value in zip(_FIELDS, structs.astuple(options), strict=True):
            if value is None or value == ():
                continue
            name = self.names.get(field)
            if (
                name is None
                or (field in target.rejected_options and field != "max_tokens")
                or (field == "top_p" and self.temperature_excludes_top_p and "temperature" in fitted)
            ):
                notes.append(f"dropped {field}")
                continue
            if self.notes_renames and name != field:
                notes.append(f"renamed {field} to {name}")
            fitted[name] = allowed = self._nearest(field, value, target)
            if allowed != value:
                notes.append(
                    f"kept the first {len(allowed)} stop sequences"
                    if field == "stop"
                    else f"changed {field} from {value} to {allowed}"
                )
        return fitted

    def _nearest(self, field: str, value: Any, target: Target) -> Any:
        if field == "max_tokens":
            limit = target.capabilities.max_output_tokens or self.max_output
            return limit if limit and limit < value else value
        if field == "temperature":
            return self.max_temperature if value > self.max_temperature else value
        if field == "stop":
            return value[: self.max_stops]
        if field == "reasoning_effort":
            return self.efforts.get(value, value)
        return max(-2.0, min(value, 2.0)) if field in PENALTIES else value


def same_names(*fields: str) -> dict[str, str]:
    return {field: field for field in fields}
