"""The settings source: picks each setting's winning assignment, and validates the whole."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import PydanticBaseSettingsSource

from registry.settings.binder import Assignment, Binder
from registry.settings.configuration import KeyPath, nearest_origin
from registry.settings.nodes import Node
from registry.settings.problems import UnusableValueError
from registry.settings.schema import Settings, loading_from
from registry.settings.values import UNSET, ValueReader

_LAYERS: tuple[KeyPath, ...] = (("layer1",), ("layer2",))
_GUARDS = (
    *("local_only", "local", "base_url", "identifiers", "terms", "patterns", "layers", "models", "expires"),
    *("monthly_usd", "daily_usd", "requests_per_minute", "tokens_per_minute", "concurrent_calls"),
    *("team", "user", "user_header", "role"),
)
_REWORDED = {
    "int_parsing": "should be a whole number, with no unit or separator.",
    "float_parsing": "should be a number, such as 0.7.",
    "decimal_parsing": "should be an amount such as 1200 or 0.25, with no currency sign or comma.",
    "datetime_from_date_parsing": "should be a date such as 2027-06-30, or a time such as 2027-06-30T18:00Z.",
    "bool_parsing": "should be true or false.",
}


class _Unprinted(dict[str, Any]):
    """A dict that prints no values: pydantic-settings can log it, and `extra-body` may hold a secret."""

    def __repr__(self) -> str:
        return f"<settings for {', '.join(self)}>"


class LayeredSource(PydanticBaseSettingsSource):
    """The pydantic-settings source that merges files, variables and code."""

    def __init__(self, binder: Binder, values: ValueReader) -> None:
        super().__init__(Settings)
        self.origins: dict[KeyPath, str] = {}
        self.files: dict[KeyPath, str] = {}
        self.mentions: dict[KeyPath, int] = {}
        self._binder = binder
        self._problems = binder.problems
        self._values = values

    def settings(self) -> Settings:
        token = loading_from.set((self,))
        try:
            settings = Settings()
        except ValidationError as error:
            self._report(error)
            self._problems.check()
            raise
        finally:
            loading_from.reset(token)
        self._problems.check()
        return settings

    def names_under(self, path: KeyPath) -> Iterator[str]:
        """The entries of a map so far. A model counts as soon as a layer names it."""
        depth = len(path)
        for known in (*self._binder.named, *self._binder.assignments):
            if len(known) > depth and known[:depth] == path:
                yield known[depth]
            elif path == ("models",) and (known[-1] in ("model", "default_model", "backups")):
                for assignment in self._binder.assignments.get(known, ()):
                    with suppress(UnusableValueError):
                        value = self._values.read(assignment, known)
                        names = [item["model"] for item in value] if isinstance(value, list) else [value]
                        yield from (name for name in names if isinstance(name, str))

    def get_field_value(self, field: FieldInfo, field_name: str) -> tuple[Any, str, bool]:
        return self().get(field_name), field_name, False

    def __call__(self) -> dict[str, Any]:
        assignments = self._binder.assignments
        winners = {path: won for path, rivals in assignments.items() if (won := self._winner(rivals, path))}
        for tier in dict.fromkeys([*_LAYERS, *(path[:2] for path in winners if path[0] == "tiers")]):
            self._settle_backups(winners, tier)
        values = _Unprinted()
        for path, node in self._binder.named.items():
            self._put(values, path, {}, node)
        # Only in `extra-body` can one source's value stand where another has a section.
        for path, (assignment, value) in sorted(winners.items(), key=_json_by_rank):
            self._put(values, path, value, assignment.node)
            for index, item in (assignment.items or {}).items():
                self._note_origin((*path, str(index)), item)
        return values

    def _winner(self, assignments: list[Assignment], path: KeyPath) -> tuple[Assignment, Any] | None:
        """The strongest assignment that is not empty, with its value."""
        for assignment in sorted(assignments, key=lambda assignment: assignment.rank, reverse=True):
            filled = self._values.placeholders.filled
            try:
                value = self._values.read(assignment, path)
            except UnusableValueError as error:
                # Spring's name is often filled in by a build or a platform that we don't run under.
                if path == ("application_name",) and assignment.shape.target:
                    continue
                self._problems.about(assignment.node.origin, path, str(error))
                return None
            if value is not UNSET:
                self.mentions[path] = len(assignments) + self._values.placeholders.filled - filled
                return assignment, value
        node = assignments[-1].node
        is_guard = path[1 if path[0] == "identifier_rules" else -1] in _GUARDS
        if is_guard and node.style != "variable" and re.fullmatch(r"\$\{[^:]*\}", str(node.value)):
            fix = "Give the variable a value, or write ${NAME:} if the setting may be left out."
            self._problems.about(node.origin, path, f"comes from an empty variable. {fix}")
        # An address that was meant and is missing must not be taken for the provider's usual one.
        return (assignments[-1], []) if path[-1] == "base_url" and path[0] == "runtimes" else None

    def _settle_backups(self, winners: dict[KeyPath, tuple[Assignment, Any]], tier: KeyPath) -> None:
        """`backup` and `backups` are one list, which a later source replaces whole."""
        ranks = {
            p: winners[p][0].rank for p in ((*tier, "backup", "model"), (*tier, "backups")) if p in winners
        }
        for path, rank in ranks.items():
            assignment, value = winners[path]
            if rank < max(ranks.values()):
                del winners[path]
            elif value and (*tier, "model") not in winners and not self._problems.any_under(tier):
                self._problems.about(
                    assignment.node.origin, tier, "has backups but no 'model'. Name its primary model."
                )

    def _put(self, values: dict[str, Any], path: KeyPath, value: Any, node: Node) -> None:
        for depth, key in enumerate(path[:-1], 1):
            if not isinstance(values.get(key), dict):
                values[key] = {}
                self._note_origin(path[:depth], self._binder.sections.get(path[:depth], node))
            values = values[key]
        values[path[-1]] = value
        self._note_origin(path, node)

    def _note_origin(self, path: KeyPath, node: Node) -> None:
        self.origins[path] = node.origin
        if node.line:
            self.files[path] = node.source
        else:
            self.files.pop(path, None)

    def _report(self, error: ValidationError) -> None:
        for detail in error.errors(include_url=False, include_input=False, include_context=False):
            path = tuple(map(str, detail["loc"]))
            if detail["type"] == "missing":
                if self._problems.any_under(path):
                    continue
                message = "is missing or empty."
            else:
                message = (
                    _REWORDED.get(detail["type"]) or detail["msg"].replace("Input should", "should") + "."
                )
            self._problems.about(nearest_origin(self.origins, path), path, message)


def _json_by_rank(winner: tuple[KeyPath, tuple[Assignment, Any]]) -> int:
    assignment = winner[1][0]
    return assignment.rank[0] if assignment.shape.kind == "json" else 0
