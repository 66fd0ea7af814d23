"""A request's messages, tools and schema, as Anthropic's protocol and Bedrock's both need them."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct, structs

from registry.core.messages import CacheMarker, Message
from registry.core.request import ChatRequest
from registry.providers.anthropic.claude import BoundThinking
from registry.providers.common.cache_markers import with_allowed_markers
from registry.providers.common.history import HistoryRules
from registry.providers.common.portable_schema import Schema
from registry.providers.common.schemas import (
    CLAUDE_RULES,
    StrictSchemas,
    ask_for_json,
    declared,
    note_tool_markers,
)
from registry.providers.model_quirks import ModelQuirks


class FittedPrompt(Struct, frozen=True):
    """All that the model reads."""

    messages: Sequence[Message]
    tools: list[tuple[Schema, CacheMarker | None]]
    schema: Schema | None
    """Of the answer, where the provider can enforce it."""
    maker: str
    """Of the reasoning in the answer."""


def fit_prompt(
    request: ChatRequest, model: ModelQuirks, rules: HistoryRules, strict: bool, notes: list[str]
) -> FittedPrompt:
    """`strict`: the provider can enforce schemas for this model."""
    messages, tools, schema = rules.fit(request.messages, notes), request.tools, None
    # The answer's schema is first in line for what the limits allow.
    schemas = StrictSchemas(CLAUDE_RULES) if strict and (tools or request.output) else None
    if (output := request.output) and not (schemas and (schema := schemas.fit(output.schema))):
        messages = ask_for_json(messages, output, notes)
    ttls = rules.content.cache_ttls
    if not model.caches_tools and any(tool.cache for tool in tools):
        note_tool_markers(tools, notes)
        tools = tuple([structs.replace(tool, cache=None) for tool in tools])
    marked, messages = with_allowed_markers(tools, messages, ttls, notes)
    declarations = [
        declared(tool, "input_schema", schemas, model.inline_references, notes) for tool in marked
    ]
    maker = rules.content.maker
    if model.binds_thinking:
        binding = BoundThinking(maker, declarations)
        messages = binding.kept(messages, notes)
        maker = binding.maker()
    markers = [tool.cache for tool in marked]
    return FittedPrompt(messages, list(zip(declarations, markers, strict=True)), schema, maker)
