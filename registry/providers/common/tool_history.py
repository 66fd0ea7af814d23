"""Makes a conversation's tool calls and results into the pairs that every provider requires."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from itertools import count

from msgspec.structs import replace

from registry.core.messages import INVALID_JSON, Message, Part, Thought, ToolCall
from registry.providers.common.wire import allowed_name, encode_json

_NO_RESULT = "[The tool gave no result.]"


def with_paired_calls(messages: Sequence[Message], allowed_id: str, notes: list[str]) -> Sequence[Message]:
    """Each call gets a unique ID that matches `allowed_id`, and one result, straight after its message.

    A new ID is nine letters and digits, which all providers take, and it stays as the conversation grows.
    """
    fits = re.compile(allowed_id, re.ASCII).fullmatch
    results: dict[str, Message | None] = {}
    fresh = (name for number in count(1) if (name := f"call{number:05}") not in results)
    unanswered: dict[str, deque[ToolCall]] = {}
    others: list[Message] = []
    owner_of: dict[str, int] = {}
    for message in messages:
        if message.role == "tool" and (waiting := unanswered.get(message.tool_call_id)):
            call = waiting.popleft()
            is_paired = message.tool_call_id == call.id and message.name == call.name
            results[call.id] = (
                message if is_paired else replace(message, tool_call_id=call.id, name=call.name)
            )
            if owner_of[call.id] != len(others):
                notes.append("moved a tool's result up to its call")
        elif message.role == "tool":
            notes.append("sent a tool's result that answers no call as user text")
            others.append(tools_as_text(message))
        elif message.tool_calls:
            calls = []
            unanswered |= {call.id: deque() for call in message.tool_calls}
            for call in message.tool_calls:
                call_id = call.id if fits(call.id) and call.id not in results else next(fresh)
                calls.append(_fitted(call, call_id, notes))
                results[call_id], owner_of[call_id] = None, len(others) + 1
                unanswered[call.id].append(calls[-1])
            others.append(message if tuple(calls) == message.tool_calls else _with_calls(message, calls))
        else:
            others.append(message)

    paired = []
    for message in others:
        paired.append(message)
        for call in message.tool_calls:
            if results[call.id] is None:
                notes.append("added a result for a tool call that had none")
            paired.append(results[call.id] or Message("tool", _NO_RESULT, (), call.id, call.name))
    return paired


def tools_as_text(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", (f"[Result of {message.name or 'the tool'}]", *message.parts))
    if not message.tool_calls:
        return message
    return message.with_parts(
        f"[Called {part.name} with {encode_json(part.arguments).decode()}]"
        if isinstance(part, ToolCall)
        else part
        for part in message.parts
        if not isinstance(part, Thought)
    )


def _fitted(call: ToolCall, call_id: str, notes: list[str]) -> ToolCall:
    if INVALID_JSON in call.arguments:
        notes.append(f"sent an earlier call's unreadable arguments as the value of {INVALID_JSON}")
    # A model may have made up a name that no provider takes back.
    if (name := allowed_name(call.name) or "tool") != call.name:
        notes.append("changed the tool's name in an earlier call")
    return call if (call_id, name) == (call.id, call.name) else ToolCall(call_id, name, call.arguments)


def _with_calls(message: Message, calls: Sequence[ToolCall]) -> Message:
    new_ids = {old.id: new.id for old, new in zip(message.tool_calls[::-1], calls[::-1], strict=True)}
    in_order = iter(calls)

    def renamed(part: Part) -> Part:
        if isinstance(part, Thought) and part.tool_call_id:
            return replace(part, tool_call_id=new_ids.get(part.tool_call_id, ""))
        return next(in_order) if isinstance(part, ToolCall) else part

    return message.with_parts(map(renamed, message.parts))
