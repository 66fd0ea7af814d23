"""From `response_format` to the client's `output`.

A caller's schema must be cheap to check on any answer, since all callers share the machine.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from msgspec import json

from registry.gateway.errors import ApiError, invalid
from registry.output.output_types import TimedSchema, output_type

MAX_SCHEMA_BYTES = 128 << 10
MAX_SUBSCHEMAS = 5000
MAX_CHECKS_A_VALUE = 200
QUICK_SCHEMA_BYTES = 1024
"""A larger one is prepared off the event loop."""

_DATA = ("const", "enum", "default", "examples", "required", "dependentRequired", "discriminator")
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_COSTLY_KEYWORDS = ("$dynamicRef", "$recursiveRef", "unevaluatedProperties", "unevaluatedItems")
_CHANGES_SCOPE = ("$id", "id", "$schema")
_MAX_PATTERN_CHARACTERS = 256
_UNBOUNDED = 1000
_MAX_WAYS = 16 * _UNBOUNDED
"""Room for one unbounded repeat and a few options, and never for two such repeats."""
_TOKEN = re.compile(
    r"(?P<repeat>(?:[*+?]|\{(?P<least>\d*)(?:,(?P<most>\d*))?\})\??)"
    r"|\[\^?\]?(?:\\.|[^\]\\])*+\]|\\.|\(\?:|\(\?|.",
    re.DOTALL,
)


def read_format(place: str, wanted: Any) -> bytes | None:
    """The schema as JSON, empty for any object, or `None` for plain text. The protocols write it alike."""
    match wanted:
        case {"type": "text"}:
            return None
        case {"type": "json_object", **rest} if not any(rest.values()):
            return b""
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as wrapper} | (
            {"type": "json_schema", "schema": dict(schema)} as wrapper
        ):
            labels = {"title": wrapper.get("name"), "description": wrapper.get("description")}
            text = json.encode(schema | {key: label for key, label in labels.items() if label})
            if len(text) > MAX_SCHEMA_BYTES:
                raise _refusal(f"is larger than {MAX_SCHEMA_BYTES >> 10} KiB")
            return text
    raise invalid(place, f"{place} must have the type text, json_object, or json_schema with a schema.")


@lru_cache(128)
def prepare_output(text: bytes) -> Any:
    """The client's `output` for a schema that `read_format` gave."""
    if not text:
        return dict
    schema = json.decode(text)
    survey = _Survey(schema)
    try:
        survey.visit(schema, ("#",))
    except RecursionError:
        raise _refusal("has too long a chain of $ref") from None
    # Either compiles the schema here, where it may be off the loop.
    return TimedSchema(text.decode(), schema) if survey.has_costly_pattern else output_type(schema)


class _Cost(NamedTuple):
    checks: int
    """The most subschemas that one value can meet."""
    loops: frozenset[str] = frozenset()
    """The enclosing schemas that it refers back to."""


class _Survey:
    """Walks a schema as a validator would, through each `$ref`."""

    has_costly_pattern = False

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._visits = 0

    def visit(self, schema: object, inside: tuple[str, ...]) -> _Cost:
        if not isinstance(schema, dict | list):
            return _Cost(0)
        self._visits += 1
        if self._visits > MAX_SUBSCHEMAS:
            raise _refusal(f"has more than {MAX_SUBSCHEMAS:,} parts, counting each use of a $ref")
        if isinstance(schema, list):
            return _together([self.visit(each, inside) for each in schema])
        self._check_keywords(schema)
        return _together([_Cost(1), *(self._keyword(key, value, inside) for key, value in schema.items())])

    def _keyword(self, key: str, value: object, inside: tuple[str, ...]) -> _Cost:
        if key in _DATA or key in _DEFINITIONS:
            return _Cost(0)
        if key == "$ref":
            return self._follow(str(value), inside)
        if key not in _BY_NAME or not isinstance(value, dict):
            return self.visit(value, inside)
        costs = [self.visit(each, inside) for each in value.values()]
        if key != "properties":
            return _together(costs)
        # Each property is another value, so their costs do not add up.
        loops = frozenset().union(*(cost.loops for cost in costs))
        return _Cost(max((cost.checks for cost in costs), default=0), loops)

    def _follow(self, reference: str, inside: tuple[str, ...]) -> _Cost:
        if reference in inside:
            return _Cost(0, frozenset((reference,)))
        match unquote(reference).split("/"):
            case ["#"]:
                target = self._root
            case ["#", section, name] if section in _DEFINITIONS and isinstance(
                self._root.get(section), dict
            ):
                target = self._root[section].get(name.replace("~1", "/").replace("~0", "~"))
            case _:
                raise _refusal("may refer only to # and to its own #/$defs/NAME")
        cost = self.visit(target, (*inside, reference))
        return _Cost(cost.checks, cost.loops - {reference})

    def _check_keywords(self, schema: dict[str, Any]) -> None:
        for key in _COSTLY_KEYWORDS if schema is self._root else _COSTLY_KEYWORDS + _CHANGES_SCOPE:
            if key in schema:
                raise _refusal(f"may not use {key} here")
        names = schema.get("patternProperties")
        # The validator joins them into one expression, to find the properties that match none.
        if isinstance(names, dict) and (len(names) > 1 or not all(map(is_cheap, names))):
            raise _refusal("may have only one simple pattern in patternProperties")
        if isinstance(pattern := schema.get("pattern"), str) and not is_cheap(pattern):
            del schema["pattern"]  # Many servers can't turn such a pattern into a grammar.
            schema["description"] = f"{schema.get('description', '')} It must match {pattern}".strip()
            self.has_costly_pattern = True


def _together(costs: list[_Cost]) -> _Cost:
    """Of subschemas that may all apply to one value."""
    looping = [cost.loops for cost in costs if cost.loops]
    if len(looping) > 1:
        raise _refusal("recurses through several alternatives, which can take exponential time")
    if (checks := sum(cost.checks for cost in costs)) > MAX_CHECKS_A_VALUE:
        raise _refusal(f"can apply more than {MAX_CHECKS_A_VALUE} subschemas to one value")
    return _Cost(checks, *looping)


def _refusal(problem: str) -> ApiError:
    return invalid("response_format", f"The schema {problem}.", "unsupported_schema")


def is_cheap(pattern: str) -> bool:
    """True if it matches in linear time, by an upper bound on the ways that a matcher can try it."""
    if len(pattern) > _MAX_PATTERN_CHARACTERS:
        return False
    groups = [[1]]  # For each open group, the ways of each of its alternatives.
    previous = ""
    for token in _TOKEN.finditer(pattern):
        text = token[0]
        if text == "(?" or (text[0] == "\\" and text[1:].isdigit()):
            return False
        if token["repeat"]:
            if previous == ")" and text[0] != "?":
                return False
            groups[-1][-1] *= _ways(token)
        elif text in ("(", "(?:"):
            groups.append([1])
        elif text == ")" and len(groups) > 1:
            inner = sum(groups.pop())
            groups[-1][-1] *= inner
        elif text == "|":
            groups[-1].append(1)
        previous = text
    is_anchored = pattern.startswith("^") and len(groups[0]) == 1
    return sum(groups[0]) * (1 if is_anchored else _UNBOUNDED) <= _MAX_WAYS


def _ways(repeat: re.Match[str]) -> int:
    if repeat[0][0] != "{":
        return 2 if repeat[0][0] == "?" else _UNBOUNDED
    least = int(repeat["least"] or 0)
    most = least if repeat["most"] is None else int(repeat["most"] or _UNBOUNDED)
    return _UNBOUNDED if most > _MAX_PATTERN_CHARACTERS else max(most - least, 0) + 1
