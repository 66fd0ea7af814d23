"""Claude refuses a tool with an argument such as `$filter` or `page[size]`, so it is given another name."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any
from zlib import crc32

from msgspec import structs

from registry.core.messages import Message, ToolCall
from registry.providers.common.portable_schema import Schema

_ALLOWED = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_NOT_ALLOWED = re.compile(r"[^a-zA-Z0-9_.-]")

Renames = dict[str, dict[str, str]]
"""For each tool's name, the new name of each argument that has one."""


def rename_arguments(declarations: Sequence[Schema], notes: list[str]) -> Renames:
    renames: Renames = {}
    for tool in declarations:
        schema = tool["input_schema"]
        if names := {key: _allowed(key) for key in schema["properties"] if not _ALLOWED.fullmatch(key)}:
            notes.append(f"renamed arguments of the tool {tool['name']}")
            renames[tool["name"]] = names
            tool["input_schema"] = schema | {
                "properties": _renamed(schema["properties"], names),
                "required": [names.get(key, key) for key in schema.get("required", ())],
            }
    return renames


def with_renamed_calls(message: Message, renames: Renames) -> Message:
    return message.with_parts(
        renamed_call(part, renames) if isinstance(part, ToolCall) else part for part in message.parts
    )


def renamed_call(call: ToolCall, renames: Renames) -> ToolCall:
    return structs.replace(call, arguments=_renamed(call.arguments, renames.get(call.name, {})))


def reverse(renames: Renames) -> Renames:
    return {tool: {new: old for old, new in names.items()} for tool, names in renames.items()}


def _renamed(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in values.items()}


def _allowed(name: str) -> str:
    """The checksum keeps `$top` apart from `@top`."""
    return f"{_NOT_ALLOWED.sub('_', name)[:55]}_{crc32(name.encode()):08x}"
