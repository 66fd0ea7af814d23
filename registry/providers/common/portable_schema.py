"""Rewrites a JSON Schema of any draft, as pydantic or an MCP server writes it, into a form that all take."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from registry.core.errors import BadRequestError
from registry.providers.common.wire import ANY_JSON, MAX_JSON_DEPTH, encode_json

Schema = dict[str, Any]

MAX_SCHEMA_NODES = 50_000
_NAMED = ("properties", "patternProperties", "$defs")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE = ("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")
_LEFT_OUT = frozenset({"$schema", "$id", "$comment", "$defs", "definitions", "discriminator", "nullable"})
_NOT_AT_THE_ROOT = ("anyOf", "oneOf", "allOf", "not", "enum", "const")


def portable(schema: Schema, inline: bool = False) -> Schema:
    """Draft 2020-12, with references only to `$defs`; with `inline`, only those that are recursive.

    The result is shared between calls, so it must not be changed.
    """
    return _portable(encode_json(schema), inline)


@lru_cache(maxsize=512)
def _portable(text: bytes, inline: bool) -> Schema:
    return _Rewriter(ANY_JSON.decode(text), inline).rewritten()


def with_children(node: Schema, change: Callable[[Any], Any]) -> Schema:
    """A copy with each schema directly inside it changed."""
    copy = dict(node)
    for key, value in node.items():
        if key in _NAMED and isinstance(value, dict):
            copy[key] = {name: change(child) for name, child in value.items()}
        elif key in _LISTED and isinstance(value, list):
            copy[key] = [change(child) for child in value]
        elif key in _SINGLE and isinstance(value, dict):
            copy[key] = change(value)
    return copy


def with_rules_in_description(node: Schema, described: Schema) -> Schema:
    """Says in the description what the vendor would refuse or ignore as keywords."""
    if not described:
        return node
    return node | {"description": f"{node.get('description', '')} {encode_json(described).decode()}".lstrip()}


def types_of(node: Schema) -> list[Any]:
    declared = node.get("type")
    return declared if isinstance(declared, list) else [declared]


def as_parameters(schema: Schema) -> Schema:
    """A tool's schema must be an object, with no choice at its top. A choice's keys are all offered."""
    described = {key: schema[key] for key in _NOT_AT_THE_ROOT if key in schema}
    offered: dict[str, list[Any]] = {}
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(branches := described.get(key), list):
            described[key] = [_defined(branch, schema) for branch in branches]
            for branch in described[key]:
                for name, child in _properties(branch).items():
                    if child not in offered.setdefault(name, []):
                        offered[name].append(child)
    properties = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in offered.items()}
    kept = {key: value for key, value in schema.items() if key not in described}
    return with_rules_in_description(
        kept | {"type": "object", "properties": properties | _properties(schema)}, described
    )


def _defined(node: Any, root: Schema) -> Any:
    name = node.get("$ref", "").removeprefix("#/$defs/") if isinstance(node, dict) else ""
    return root.get("$defs", {}).get(name, node)


def _properties(node: Any) -> Schema:
    found = node.get("properties") if isinstance(node, dict) else None
    return found if isinstance(found, dict) else {}


class _Rewriter:
    """Rewrites one schema."""

    def __init__(self, root: Schema, inline: bool) -> None:
        self._root = root
        self._inline = inline
        self._names: dict[str, str] = {}
        """The name in `$defs` of each reference that stays one."""
        self._taken: set[str] = set()
        self._waiting: list[str] = []
        self._nodes_left = MAX_SCHEMA_NODES

    def rewritten(self) -> Schema:
        # Pydantic writes a recursive model as a bare reference, where vendors want an object.
        schema = self._node(self._root, ("#",), 0, inline=True)
        definitions = {}
        for reference in self._waiting:
            definitions[self._names[reference]] = self._node(self._target(reference), (reference,), 0)
        return schema | {"$defs": definitions} if definitions else schema

    def _node(self, node: Any, inside: tuple[str, ...], depth: int, inline: bool = False) -> Schema:
        self._nodes_left -= 1
        if self._nodes_left < 0 or depth > MAX_JSON_DEPTH:
            raise BadRequestError(
                f"A schema is over the limit of {MAX_SCHEMA_NODES:,} parts or {MAX_JSON_DEPTH} levels."
            )
        if not isinstance(node, dict):
            return {"not": {}} if node is False else {}
        own = _modern(node)
        reference = own.pop("$ref", None)
        parts = own.pop("allOf") if isinstance(own.get("allOf"), list) else []
        own = with_children(own, lambda child: self._node(child, inside, depth + 1))
        merging = inline or len(parts) > 1 or "properties" in own
        for part in parts:
            own = _merged(self._node(part, inside, depth + 1, merging), own)
        if isinstance(reference, str):
            if (target := self._target(reference)) is None:
                own = with_rules_in_description(own, {"$ref": reference})
            elif (inline or self._inline) and reference not in inside:
                own = _merged(self._node(target, (*inside, reference), depth + 1, inline), own)
            else:
                own["$ref"] = f"#/$defs/{self._name(reference)}"
        if "array" in types_of(own):
            own.setdefault("items", {})
        return {"anyOf": [own, {"type": "null"}]} if node.get("nullable") is True and depth else own

    def _target(self, reference: str) -> Any:
        """`None` for a reference to another document, which is never fetched, or to nothing."""
        start, *steps = unquote(reference).split("/")
        found: Any = self._root if start == "#" else None
        for step in steps:
            if isinstance(found, list):
                found = {str(place): item for place, item in enumerate(found)}
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found

    def _name(self, reference: str) -> str:
        if reference not in self._names:
            last = reference.rpartition("/")[2].replace("#", "Root")
            name = "".join([each if each.isalnum() else "_" for each in last])
            name = f"{name}_{len(self._names)}_" if name in self._taken else name
            self._names[reference] = name
            self._taken.add(name)
            self._waiting.append(reference)
        return self._names[reference]


def _modern(node: Schema) -> Schema:
    """A copy in which the forms of older drafts are those of 2020-12."""
    own = {key: value for key, value in node.items() if key not in _LEFT_OUT}
    if isinstance(own.get("items"), list):
        own["prefixItems"], own["items"] = own["items"], own.pop("additionalItems", {})
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(own.get(flag), bool) and own.pop(flag) and bound in own:
            own[flag] = own.pop(bound)
    if not isinstance(own.get("required", []), list):
        del own["required"]
    flagged = [
        name
        for name, child in _properties(own).items()
        if isinstance(child, dict) and child.get("required") is True
    ]
    return own | {"required": [*dict.fromkeys([*own.get("required", ()), *flagged])]} if flagged else own


def _merged(base: Schema, own: Schema) -> Schema:
    """One schema that means both. Where they give a rule different values, `allOf` keeps both."""
    merged = base | own
    for key in base.keys() & own.keys() - {"title", "description", "default", "examples"}:
        ours, theirs = own[key], base[key]
        if key == "required":
            merged[key] = [*dict.fromkeys([*theirs, *ours])]
        elif key == "properties" and isinstance(ours, dict) and isinstance(theirs, dict):
            merged[key] = theirs | {name: _merged(theirs.get(name, {}), each) for name, each in ours.items()}
        elif ours != theirs:
            return {"allOf": [base, own]}
    return merged
