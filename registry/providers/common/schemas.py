"""How tools and the schema of an answer are put to a model, in every protocol."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

from registry.core.messages import Message
from registry.core.request import ChatRequest, OutputSpec, ToolSpec
from registry.providers.common.history import with_instruction
from registry.providers.common.portable_schema import Schema, as_parameters, portable
from registry.providers.common.strict_schemas import StrictSchemas
from registry.providers.common.wire import ANY_JSON, allowed_name, encode_json

_MANY_MESSAGES, _LARGE_SCHEMA_BYTES = 1000, 32 << 10


def is_slow_to_encode(request: ChatRequest) -> bool:
    """True if it has many messages, or large schemas, which are rewritten part by part."""
    if len(request.messages) > _MANY_MESSAGES:
        return True
    if request.tools or request.output:
        with suppress(UnicodeError, TypeError, RecursionError):  # The codec says what is wrong.
            return len(encode_json((request.tools, request.output))) > _LARGE_SCHEMA_BYTES
    return False


def ask_for_json(messages: Sequence[Message], output: OutputSpec, notes: list[str]) -> Sequence[Message]:
    notes.append("asked for JSON in the prompt")
    wanted = "one JSON object"
    if output.schema is not None:
        wanted = f"JSON that is valid under this JSON Schema: {encode_json(output.schema).decode()}"
    return with_instruction(messages, f"Give your final answer as nothing but {wanted}")


def may_call_tools(request: ChatRequest) -> bool:
    return bool(request.tools) and request.tool_choice != "none"


def forces_tool(request: ChatRequest) -> bool:
    return bool(request.tools) and request.tool_choice not in (None, "auto", "none")


def chosen_tools(request: ChatRequest) -> Sequence[ToolSpec]:
    """For a server that cannot be told which tool to call: only the named one is offered."""
    return [tool for tool in request.tools if tool.name == request.tool_choice] or request.tools


def schema_name(output: OutputSpec) -> str:
    return allowed_name(output.name) or "output"


def tool_declaration(
    tool: ToolSpec,
    schema_key: str,
    strict: StrictSchemas | None,
    inline: bool,
    notes: list[str],
    rewrite: Callable[[Schema], Schema] = dict,
) -> Schema:
    """A tool's name, description and schema. `strict` is `None` where there is no strict mode."""
    schema = _parameters(encode_json(tool.parameters), inline, rewrite)
    declaration: Schema = {"name": tool.name, schema_key: schema}
    if tool.description:
        declaration["description"] = tool.description
    if tool.strict:
        # A tool that takes nothing has no keys, where any other object without properties may have any.
        closed = schema if schema["properties"] else {"additionalProperties": False} | schema
        if strict and (fitted := strict.fit(closed, is_tool=True)):
            return declaration | {schema_key: fitted, "strict": True}
        notes.append(f"dropped strict from the tool {tool.name}")
    return declaration


@lru_cache(maxsize=1024)
def _parameters(text: bytes, inline: bool, rewrite: Callable[[Schema], Schema]) -> Schema:
    """A tool's schema as it is sent. Cached, since an agent sends the same tools with every request."""
    return rewrite(as_parameters(portable(ANY_JSON.decode(text), inline)))


def note_tool_markers(tools: Sequence[ToolSpec], notes: list[str]) -> None:
    """Notes that the tools' cache markers were dropped, for a server that takes none."""
    if any(tool.cache for tool in tools):
        notes.append("dropped a tool's cache marker")
