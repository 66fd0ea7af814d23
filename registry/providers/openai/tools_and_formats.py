"""A request's tools and the format of its answer, for both of OpenAI's protocols."""

from __future__ import annotations

from registry.core.request import ChatRequest, OutputSpec
from registry.providers.common.content import Block
from registry.providers.common.grammar_schema import for_grammar
from registry.providers.common.portable_schema import portable
from registry.providers.common.schemas import (
    chosen_tools,
    forces_tool,
    may_call_tools,
    note_tool_markers,
    schema_name,
    tool_declaration,
)
from registry.providers.common.strict_schemas import CLAUDE_RULES, OPENAI_RULES, StrictSchemas
from registry.providers.openai.served_model import ServedModel

MODES = ("auto", "none", "required")
"""Any other `tool_choice` is a tool's name."""


def tools_and_choice(
    request: ChatRequest, served: ServedModel, may_think: bool, notes: list[str]
) -> tuple[list[Block], str | None]:
    model, tools, choice = served.model, request.tools, request.tool_choice
    can_force = model.forced_tools and (
        model.forced_tools_while_reasoning or served.grammars or not may_think
    )
    if forces_tool(request) and not can_force:
        notes.append("dropped tool_choice")
        tools, choice = tuple(chosen_tools(request)), None
    elif choice and choice not in MODES and not served.quirks.named_tool_choice:
        notes.append(f"offered only the tool {choice}, and required a call")
        tools, choice = tuple(chosen_tools(request)), "required"
    note_tool_markers(tools, notes)
    strict, inline = _strict_schemas(served), model.inline_references or served.grammars
    rewrite = for_grammar if served.llama_grammars else dict
    return [tool_declaration(tool, "parameters", strict, inline, notes, rewrite) for tool in tools], choice


def response_format(
    request: ChatRequest, output: OutputSpec, served: ServedModel, notes: list[str]
) -> Block | None:
    if may_call_tools(request) and not served.formats_with_tools:
        return None
    schema = None if output.schema is None else portable(output.schema)
    if schema is not None and (schema.get("type") != "object" or _has_choice_at_the_top(schema)):
        return None
    if schema is None or not served.schemas:
        return {"type": "json_object"} if served.json_mode else None
    # A self-hosted server compiles any schema to a grammar, with its optional fields left optional.
    fitted = schema if served.grammars else _strict_schemas(served).fit(output.schema)
    if fitted is None:
        if served.model.family == "claude":
            return None
        notes.append("sent the output's schema without strict mode, which would change its meaning")
    sent = for_grammar(fitted or schema) if served.llama_grammars else fitted or schema
    named = {"name": schema_name(output), "schema": sent, "strict": fitted is not None}
    return {"type": "json_schema", "json_schema": named}


def chat_fields(tools: list[Block], choice: str | None, form: Block | None) -> Block:
    fields: Block = {"response_format": form} if form else {}
    if tools:
        fields["tools"] = [{"type": "function", "function": tool} for tool in tools]
    if choice:
        fields["tool_choice"] = (
            choice if choice in MODES else {"type": "function", "function": {"name": choice}}
        )
    return fields


def _strict_schemas(served: ServedModel) -> StrictSchemas:
    """A proxy passes a schema on to Claude, which has its own rules and no loose mode."""
    return StrictSchemas(CLAUDE_RULES if served.model.family == "claude" else OPENAI_RULES)


def _has_choice_at_the_top(schema: Block) -> bool:
    return not schema.keys().isdisjoint(("anyOf", "oneOf", "allOf", "not", "enum"))
