"""Fits a JSON Schema to what a vendor can enforce. The rest is told to the model in words."""

from __future__ import annotations

import re
from collections import Counter
from functools import lru_cache

from msgspec import Struct

from registry.providers.common.portable_schema import (
    Schema,
    portable,
    types_of,
    with_children,
    with_rules_in_description,
)
from registry.providers.common.wire import ANY_JSON, encode_json

_EVERYWHERE = frozenset({"type", "title", "description", "enum", "required"})
_STRUCTURE = frozenset({"properties", "$defs", "anyOf", "prefixItems", "items", "additionalProperties"})
_TYPED_BY = frozenset({"type", "enum", "const", "$ref", "anyOf", "oneOf"})
_INEXPRESSIBLE = frozenset({"allOf", "patternProperties"})
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class _UnfitError(Exception):
    pass


class SchemaRules(Struct, frozen=True):
    """What one vendor accepts in a JSON Schema that it enforces."""

    keywords: frozenset[str] = frozenset()
    """Those that the vendor enforces, beyond types and structure."""
    closed: bool = True
    """Every value must have a type, and every object a fixed set of keys."""
    all_required: bool = False
    """Every key must be given, so only one that may be null can be optional."""
    recursive: bool = True
    max_depth: int = 100
    schema_limits: tuple[tuple[str, int], ...] = ()
    """The most `properties`, `enum` values and `characters` of their names in one schema."""
    request_limits: tuple[tuple[str, int], ...] = ()
    """The most strict `tools`, and `optional` and `union` properties, in all the schemas of a request."""


class StrictSchemas:
    """Fits the schemas of one request in turn, for as long as they stay within the vendor's limits."""

    def __init__(self, rules: SchemaRules) -> None:
        self._rules = rules
        self._used: Counter[str] = Counter()

    def fit(self, schema: Schema | None, is_tool: bool = False) -> Schema | None:
        """A form that the vendor takes, or `None` where that would change which answers are right."""
        if schema is None or (found := _strict(self._rules, encode_json(schema))) is None:
            return None
        used = self._used + found[1] + Counter(tools=is_tool)
        if any(used[name] > most for name, most in self._rules.request_limits):
            return None
        self._used = used
        return found[0]


_BOUNDS = frozenset({"minimum", "maximum", "minItems", "maxItems"})
OPENAI_RULES = SchemaRules(
    _BOUNDS | {"pattern", "multipleOf", "exclusiveMinimum", "exclusiveMaximum"},
    all_required=True,
    max_depth=10,
    schema_limits=(("properties", 5000), ("enum", 1000), ("characters", 120_000)),
)
CLAUDE_RULES = SchemaRules(recursive=False, request_limits=(("tools", 20), ("optional", 24), ("union", 16)))
GEMINI_RULES = SchemaRules(_BOUNDS, closed=False, recursive=False)


@lru_cache(maxsize=512)
def _strict(rules: SchemaRules, text: bytes) -> tuple[Schema, Counter[str]] | None:
    schema = portable(ANY_JSON.decode(text))
    # Only a recursive schema has definitions left once the rest are written out.
    if not rules.recursive and "$defs" in schema and "$defs" in portable(schema, inline=True):
        return None
    counts: Counter[str] = Counter()
    try:
        fitted = _fit(rules, schema, 0, counts)
    except _UnfitError:
        return None
    return None if any(counts[name] > most for name, most in rules.schema_limits) else (fitted, counts)


def _fit(rules: SchemaRules, node: Schema, depth: int, counts: Counter[str]) -> Schema:
    depth += "properties" in node
    if not isinstance(node.get("anyOf", node.get("oneOf", [])), list):
        raise _UnfitError
    if depth > rules.max_depth or not _INEXPRESSIBLE.isdisjoint(node) or {"anyOf", "oneOf"} <= node.keys():
        raise _UnfitError
    if rules.closed and (_TYPED_BY.isdisjoint(node) or "prefixItems" in node):
        raise _UnfitError
    kept, described = {}, {}
    for key, value in plain_choices(node).items():
        enforced = key in rules.keywords and not (key == "pattern" and _LOOKAROUND.search(str(value)))
        if enforced or key in _EVERYWHERE or key in _STRUCTURE or (key == "format" and value in _FORMATS):
            kept[key] = value
        elif key != "$ref":
            described[key] = value
    if "$ref" in node:
        # Nothing may stand beside a reference.
        reference = {"$ref": node["$ref"]}
        description = with_rules_in_description(
            {"description": kept["description"]} if "description" in kept else {}, described
        )
        return {"anyOf": [reference], **description} if description else reference
    fitted = with_rules_in_description(
        with_children(kept, lambda child: _fit(rules, child, depth, counts)), described
    )
    if rules.closed:
        _close(rules, fitted, counts)
    return fitted


def plain_choices(node: Schema) -> Schema:
    """`const` and `oneOf` as `enum` and `anyOf`, which more vendors know; and a type for each enum."""
    plain = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
    if "const" in plain:
        plain["enum"] = [plain.pop("const")]
    if "type" not in plain and isinstance(values := plain.get("enum"), list):
        types = [*dict.fromkeys(_JSON_TYPES.get(type(value)) for value in values)]
        if types and None not in types:
            plain["type"] = types[0] if len(types) == 1 else types
    return plain


def _close(rules: SchemaRules, node: Schema, counts: Counter[str]) -> None:
    values = node.get("enum", [])
    if not isinstance(values, list) or any(isinstance(value, dict | list) for value in values):
        raise _UnfitError
    counts.update(enum=len(values), characters=sum([len(str(value)) for value in values]))
    if "object" not in types_of(node):
        if "properties" in node:
            raise _UnfitError
        return
    properties, required = node.setdefault("properties", {}), set(map(str, node.get("required", ())))
    if not isinstance(properties, dict) or "anyOf" in node or not required <= properties.keys():
        raise _UnfitError
    if node.get("additionalProperties", not properties) is not False:
        raise _UnfitError
    node["additionalProperties"] = False
    for name, child in properties.items():
        is_union = "anyOf" in child or len(types_of(child)) > 1
        counts.update(properties=1, characters=len(name), optional=name not in required, union=is_union)
        if rules.all_required and name not in required and not _may_be_null(child):
            raise _UnfitError
    if rules.all_required:
        node["required"] = list(properties)


def _may_be_null(node: Schema) -> bool:
    allowed = "null" in types_of(node) and None in node.get("enum", [None])
    return allowed or any(map(_may_be_null, node.get("anyOf", ())))
