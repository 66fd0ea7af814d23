"""A request's messages, tools and schema, as Anthropic's protocol and Bedrock's both need them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import ClassVar

from msgspec import Struct, structs

from registry.core.messages import CacheMarker, Message, ToolCall
from registry.core.request import ChatRequest
from registry.core.runtime import Target
from registry.providers.anthropic.argument_names import (
    Renames,
    rename_arguments,
    renamed_call,
    reverse,
    with_renamed_calls,
)
from registry.providers.anthropic.claude import BoundThinking
from registry.providers.common.base import JsonCodec
from registry.providers.common.cache_markers import with_allowed_markers
from registry.providers.common.history import HistoryRules
from registry.providers.common.portable_schema import Schema
from registry.providers.common.reader import Reader
from registry.providers.common.schemas import ask_for_json, note_tool_markers, tool_declaration
from registry.providers.common.strict_schemas import CLAUDE_RULES, StrictSchemas
from registry.providers.model_quirks import ModelQuirks, quirks_of


class FittedPrompt(Struct, frozen=True):
    """All that the model reads."""

    messages: Sequence[Message]
    tools: list[tuple[Schema, CacheMarker | None]]
    schema: Schema | None
    """Of the answer, where the provider can enforce it."""
    maker: str
    """Of the reasoning in the answer."""
    renames: Renames


class PromptReader(Reader):
    """Reads the answer to a fitted prompt, which is worked out again only for a reply that needs it."""

    fit: Callable[[], FittedPrompt]
    binds_thinking = False

    @cached_property
    def _prompt(self) -> FittedPrompt:
        return self.fit()

    @cached_property
    def _original_names(self) -> Renames:
        return reverse(self._prompt.renames)

    def _maker_of_blocks(self) -> str:
        return self._prompt.maker if self.binds_thinking else super()._maker_of_blocks()

    def _for_caller(self, call: ToolCall) -> ToolCall:
        return renamed_call(call, self._original_names)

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
    renames = rename_arguments(declarations, notes) if model.family == "claude" else {}
    if renames:
        messages = [with_renamed_calls(message, renames) for message in messages]
    maker = rules.content.maker
    if model.binds_thinking:
        binding = BoundThinking(maker, declarations)
        messages = binding.kept(messages, notes)
        maker = binding.maker()
    markers = [tool.cache for tool in marked]
    return FittedPrompt(messages, list(zip(declarations, markers, strict=True)), schema, maker, renames)
