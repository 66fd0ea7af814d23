"""Fits a JSON Schema to llama.cpp's grammar compiler, which Ollama and LM Studio use too.

It refuses or misreads some schemas, and a pattern as plain as a digit class can crash the server.
"""

from __future__ import annotations

import re

from registry.providers.common.portable_schema import Schema, with_children, with_rules_in_description

_ATOM = r"(?:[A-Za-z0-9 _:/@,#-]|\[[A-Za-z0-9 _.:/@,#+-]+\])"
_REPEAT = r"(?:[*+?]|\{\d\d?(?:,\d?\d?)?\})?"
_SAFE_PATTERN = re.compile(rf"\^(?:{_ATOM}{_REPEAT}){{1,50}}\$")
_REPETITIONS = ("minLength", "maxLength", "minItems", "maxItems")
_MOST_REPETITIONS = 200
"""It writes each one out, and gives up at about two thousand rules."""
_TYPED_BY = frozenset({"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "properties"})
_ANY_TYPE = ["string", "number", "boolean", "null", "object", "array"]


def for_grammar(node: Schema) -> Schema:
    """With the rules that it cannot compile moved into descriptions."""
    described = {key: node[key] for key in _REPETITIONS if _is_too_many(node.get(key))}
    if "pattern" in node and not _SAFE_PATTERN.fullmatch(str(node["pattern"])):
        described["pattern"] = node["pattern"]
    kept = with_children({key: value for key, value in node.items() if key not in described}, for_grammar)
    # It reads `items` in place of `prefixItems`, and a schema with no type as any object.
    if "prefixItems" in node and not node.get("items"):
        kept.pop("items", None)
    if _TYPED_BY.isdisjoint(node):
        kept["type"] = _ANY_TYPE
    return with_rules_in_description(kept, described)


def _is_too_many(count: object) -> bool:
    return isinstance(count, int) and count > _MOST_REPETITIONS
