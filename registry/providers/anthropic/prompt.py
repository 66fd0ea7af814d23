"""A request's messages, tools and schema, as Anthropic's protocol and Bedrock's both need them."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar
from zlib import crc32

from msgspec import Struct, structs

from registry.core.forking import lazy_property
from registry.core.messages import CacheMarker, Message, ToolCall
from registry.core.request import ChatRequest
from registry.core.runtime import Target
from registry.models.families import ModelQuirks, quirks_of
from registry.providers.anthropic.claude import BoundThinking
from registry.providers.common.base import JsonCodec
from registry.providers.common.cache_markers import with_allowed_markers
from registry.providers.common.history import HistoryRules
from registry.providers.common.portable_schema import Schema
from registry.providers.common.reader import Reader
from registry.providers.common.schemas import ask_for_json, note_tool_markers, tool_declaration
from registry.providers.common.strict_schemas import CLAUDE_RULES, StrictSchemas

_ALLOWED = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_NOT_ALLOWED = re.compile(r"[^a-zA-Z0-9_.-]")

Renames = dict[str, dict[str, str]]
"""For each tool's name, the new name of each argument that has one."""


class FittedPrompt(Struct, frozen=True):
    """All that the model reads."""

    messages: Sequence[Message]
    tools: list[tuple[Schema, CacheMarker | None]]
    schema: Schema | None
    """Of the answer, where the provider can enforce it."""
    binding: BoundThinking | None
    """Set for a model whose reasoning is bound to the prompt before it."""
    renames: Renames


class PromptReader(Reader):
    """Reads the answer to a fitted prompt, which is worked out again only for a reply that needs it."""

    fit: Callable[[], FittedPrompt]
    binds_thinking = False

    @lazy_property
    def _prompt(self) -> FittedPrompt:
        return self.fit()

    @lazy_property
    def _original_names(self) -> Renames:
        renames = self._prompt.renames
        return {tool: {new: old for old, new in names.items()} for tool, names in renames.items()}

    def _maker_of_blocks(self) -> str:
        binding = self._prompt.binding if self.binds_thinking else None
        return binding.maker() if binding else super()._maker_of_blocks()

    def _for_caller(self, call: ToolCall) -> ToolCall:
        return _renamed_call(call, self._original_names)

    def _streams_arguments(self, name: str) -> bool:
        return name not in self._original_names


class PromptCodec(JsonCodec):
    """The base of the codecs that serve Claude."""

    reader_class: ClassVar[type[PromptReader]]
    lists_every_model = False
    passes_pdfs = True

    @abstractmethod
    def prompt(self, target: Target, request: ChatRequest, notes: list[str]) -> FittedPrompt: ...

    def maker(self, target: Target) -> str:
        """Whose signed reasoning this model takes."""
        return self.runtime.id

    def reader(self, target: Target, request: ChatRequest, stream: bool) -> Reader:
        reader = self.new_reader(self.reader_class, self.maker(target), target, request, stream)
        reader.fit = lambda: self.prompt(target, request, [])
        reader.binds_thinking = quirks_of(target.name).binds_thinking
        return reader

    def accepts_prefill(self, target: Target) -> bool:
        return quirks_of(target.name).prefill


def fit_prompt(
    target: Target,
    request: ChatRequest,
    model: ModelQuirks,
    rules: HistoryRules,
    strict: bool,
    notes: list[str],
) -> FittedPrompt:
    """`strict`: the provider can enforce schemas for this model."""
    messages, tools, schema = rules.fit(request.messages, target, notes), request.tools, None
    # The answer's schema is first in line for what the limits allow.
    schemas = StrictSchemas(CLAUDE_RULES) if strict and (tools or request.output) else None
    if (output := request.output) and not (schemas and (schema := schemas.fit(output.schema))):
        messages = ask_for_json(messages, output, notes)
    if not model.caches_tools and any(tool.cache for tool in tools):
        note_tool_markers(tools, notes)
        tools = tuple([structs.replace(tool, cache=None) for tool in tools])
    marked, messages = with_allowed_markers(tools, messages, rules.content.cache_ttls, notes)
    declarations = [
        tool_declaration(tool, "input_schema", schemas, model.inline_references, notes) for tool in marked
    ]
    renames = _rename_arguments(declarations, notes) if model.family == "claude" else {}
    if renames:
        messages = [_with_renamed_calls(message, renames) for message in messages]
    binding = BoundThinking(rules.content.maker, declarations) if model.binds_thinking else None
    if binding:
        messages = binding.kept(messages, notes)
    markers = [tool.cache for tool in marked]
    return FittedPrompt(messages, list(zip(declarations, markers, strict=True)), schema, binding, renames)


def _rename_arguments(declarations: Sequence[Schema], notes: list[str]) -> Renames:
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


def _with_renamed_calls(message: Message, renames: Renames) -> Message:
    return message.with_parts(
        _renamed_call(part, renames) if isinstance(part, ToolCall) else part for part in message.parts
    )


def _renamed_call(call: ToolCall, renames: Renames) -> ToolCall:
    return structs.replace(call, arguments=_renamed(call.arguments, renames.get(call.name, {})))


def _renamed(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in values.items()}


def _allowed(name: str) -> str:
    """An argument's name in the allowed characters. The checksum keeps `$top` apart from `@top`."""
    return f"{_NOT_ALLOWED.sub('_', name)[:55]}_{crc32(name.encode()):08x}"
