"""What follows an answer that should be JSON: the JSON alone, a tool call, or a request to correct it."""

from __future__ import annotations

from typing import Any

from msgspec import structs
from pydantic_core import to_json

from registry.core.errors import InvalidOutputError
from registry.core.ids import new_id
from registry.core.messages import Message, ToolCall
from registry.core.reply import Completion, Reply
from registry.core.request import ChatRequest
from registry.output.json_scan import parse
from registry.providers.common.schemas import chosen_tools


def bare_text(reply: Reply[Any]) -> str:
    """The reply's text, but JSON comes without any fence or prose, for readers that parse it themselves."""
    is_bare = reply.output_source is None or (reply.output_source == "strict" and reply.text[:1] in "{[")
    return reply.text if is_bare else to_json(reply.output).decode()


def as_required_call(completion: Completion, request: ChatRequest) -> Completion | None:
    """The call that a model meant, if its whole text is JSON with the arguments of just one tool."""
    text = completion.text.strip().removeprefix("```json").strip("`\r\n ")
    try:
        arguments = parse(text) if text.startswith("{") else {}
    except (ValueError, RecursionError):
        return None
    names = [
        tool.name
        for tool in chosen_tools(request)
        if set(tool.parameters.get("required", ()))
        <= arguments.keys()
        <= set(tool.parameters.get("properties", ()))
    ]
    if not arguments or len(names) != 1:
        return None
    call = ToolCall(f"call_{new_id()}", names[0], arguments)
    return structs.replace(completion, tool_calls=(call,), finish_reason="tool_calls")


def correction(error: InvalidOutputError, needs_tool: bool) -> tuple[Message, ...]:
    """The turns that ask for a better answer. They leave out signed reasoning, which could be refused."""
    reason = error.feedback or error
    wanted = "a tool call" if needs_tool else "the corrected JSON"
    complaint = f"That answer cannot be used: {reason}\nAnswer again with {wanted} and nothing else."
    return Message("assistant", (error.raw_answer or "").strip() or "(no answer)"), Message("user", complaint)
