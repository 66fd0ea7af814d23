"""Ollama reads a tool's schema into a few fixed fields, and discards the rest unseen."""

from __future__ import annotations

from registry.providers.common.portable_schema import Schema, with_children, with_rules_in_description
from registry.providers.common.strict_schemas import plain_choices

_ANYWHERE = frozenset(
    {"type", "properties", "required", "items", "title", "additionalProperties", "description"}
)
_AT_THE_ROOT, _INSIDE = _ANYWHERE | {"$defs"}, _ANYWHERE | {"anyOf", "enum"}


def for_ollama(node: Schema, known: frozenset[str] = _AT_THE_ROOT) -> Schema:
    """With all that it would discard moved into descriptions."""
    plain = plain_choices(node)
    kept = {key: value for key, value in plain.items() if key in known}
    described = {key: value for key, value in plain.items() if key not in known}
    if isinstance(others := kept.get("additionalProperties"), dict):
        described["additionalProperties"] = others
    return with_rules_in_description(with_children(kept, lambda child: for_ollama(child, _INSIDE)), described)
