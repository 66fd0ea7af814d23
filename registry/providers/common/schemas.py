"""Fits a JSON Schema to a vendor's rules. What a vendor cannot enforce is told to the model in words."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from registry.core.messages import Message
from registry.core.request import ChatRequest, OutputSpec, ToolSpec
from registry.providers.common.history import with_instruction
from registry.providers.common.wire import MAX_JSON_DEPTH, encode_json

Schema = dict[str, Any]

_EVERYWHERE = frozenset({"type", "title", "description", "enum", "required", "$ref"})
_UNSAID = frozenset({"$schema", "$id", "$comment", "discriminator"})
_TYPED_BY = frozenset({"type", "enum", "const", "$ref", "anyOf", "oneOf"})
_INEXPRESSIBLE = frozenset({"allOf", "patternProperties", "definitions"})
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")


class _UnfitError(Exception):
    pass


class SchemaRules(Struct, frozen=True):
    """What one vendor accepts in a JSON Schema."""

    keywords: frozenset[str] = frozenset()
    """Those that the vendor enforces, beyond types and structure."""
    closed: bool = True
    """Every value must have a type, and every object a fixed set of keys."""
    all_required: bool = False
    recursive: bool = True

    def fit(self, schema: Schema | None) -> Schema | None:
        """A copy that the vendor takes, or `None` where that would forbid a right answer."""
        if schema is None:
            return None
        try:
            if not self.recursive:
                _refuse_cycles(schema)
            return self._fit(_with_root_inlined(schema), 0)
        except _UnfitError:
            return None

    def _fit(self, node: Any, depth: int) -> Schema:
        if not isinstance(node, dict) or depth > MAX_JSON_DEPTH or not _INEXPRESSIBLE.isdisjoint(node):
            raise _UnfitError
        if self.closed and (_TYPED_BY.isdisjoint(node) or "prefixItems" in node):
            raise _UnfitError
        if "$ref" in node:
            # Nothing may stand beside a reference.
            reference = {"$ref": node["$ref"]}
            described = "description" in node
            return {"anyOf": [reference], "description": node["description"]} if described else reference
        fitted: Schema = {}
        told = {}
        for key, value in node.items():
            if key in ("properties", "$defs") and isinstance(value, dict):
                fitted[key] = {name: self._fit(child, depth + 1) for name, child in value.items()}
            elif key in ("anyOf", "oneOf", "prefixItems") and isinstance(value, list):
                fitted[key.replace("one", "any")] = [self._fit(child, depth + 1) for child in value]
            elif key in ("items", "additionalProperties"):
                fitted[key] = value if isinstance(value, bool) else self._fit(value, depth + 1)
            elif key == "const":
                fitted["enum"] = [value]
            elif key in _EVERYWHERE or key in self.keywords or (key == "format" and value in _FORMATS):
                fitted[key] = value
            elif key not in _UNSAID:
                told[key] = value
        if told:
            fitted["description"] = f"{fitted.get('description', '')} {encode_json(told).decode()}".lstrip()
        return self._closed(fitted) if self.closed else fitted

    def _closed(self, node: Schema) -> Schema:
        declared = node.get("type")
        types = declared if isinstance(declared, list) else [declared]
        if "array" in types and not isinstance(node.get("items"), dict):
            raise _UnfitError
        if "object" in types:
            if node.get("additionalProperties", not node.get("properties")) is not False:
                raise _UnfitError
            node["additionalProperties"] = False
            node.setdefault("properties", {})
            if self.all_required:
                node["required"] = list(node["properties"])
        return node


_BOUNDS = frozenset({"minimum", "maximum", "minItems", "maxItems"})
OPENAI_RULES = SchemaRules(
    _BOUNDS | {"pattern", "multipleOf", "exclusiveMinimum", "exclusiveMaximum"}, all_required=True
)
CLAUDE_RULES = SchemaRules(recursive=False)
GEMINI_RULES = SchemaRules(_BOUNDS, closed=False, recursive=False)


def _with_root_inlined(schema: Schema) -> Schema:
    """Pydantic writes a recursive model as a bare reference, where vendors want an object."""
    if "$ref" not in schema:
        return schema
    definitions = schema.get("$defs", {})
    root = definitions.get(str(schema["$ref"]).removeprefix("#/$defs/"))
    if not isinstance(root, dict):
        raise _UnfitError
    return {**root, "$defs": definitions}


def _refuse_cycles(schema: Schema) -> None:
    from graphlib import CycleError, TopologicalSorter

    if b'"$ref":"#"' in encode_json(schema):
        raise _UnfitError
    uses = {
        name: re.findall(r'"\$ref":"#/\$defs/([^"/]+)', encode_json(definition).decode())
        for name, definition in schema.get("$defs", {}).items()
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        raise _UnfitError from None


def ask_for_json(messages: Sequence[Message], output: OutputSpec, notes: list[str]) -> Sequence[Message]:
    notes.append("asked for JSON in the prompt")
    wanted = "one JSON object"
    if output.schema is not None:
        wanted = f"JSON that is valid under this JSON Schema: {encode_json(output.schema).decode()}"
    return with_instruction(messages, f"Give your final answer as nothing but {wanted}")


def may_call_tools(request: ChatRequest) -> bool:
    return bool(request.tools) and request.tool_choice != "none"


def schema_name(output: OutputSpec) -> str:
    return re.sub(r"[^a-zA-Z0-9_-]", "_", output.name)[:64] or "output"


def declared(tool: ToolSpec, schema_key: str, strict_rules: SchemaRules | None, notes: list[str]) -> Schema:
    """A tool's name, description and schema. `strict_rules` is `None` where there is no strict mode."""
    # Most vendors refuse the empty schema of a tool that takes nothing.
    schema = (
        tool.parameters
        if "type" in tool.parameters
        else {"type": "object", "properties": {}} | tool.parameters
    )
    declaration: Schema = {"name": tool.name, schema_key: schema}
    if tool.description:
        declaration["description"] = tool.description
    if tool.strict:
        if strict_rules and (fitted := strict_rules.fit(schema)):
            return declaration | {schema_key: fitted, "strict": True}
        notes.append(f"dropped strict from the tool {tool.name}")
    return declaration
