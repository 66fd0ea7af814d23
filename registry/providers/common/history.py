"""Reshapes a conversation that any provider may have made, without changing the caller's messages."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import count, groupby
from typing import Any

from msgspec.structs import replace

from registry.core.errors import BadRequestError
from registry.core.messages import CacheMarker, Document, Image, Message, Part, Thought, ToolCall
from registry.providers.common.wire import encode_json

Block = dict[str, Any]


def with_tool_ids(messages: Sequence[Message], allowed: str) -> Sequence[Message]:
    """Every call gets an ID that matches `allowed` and is unique; every result its call's ID, name and order.

    A new ID is nine letters and digits, which all providers take, and it stays as the conversation grows.
    """
    for message in messages:
        if message.tool_calls:
            break
    else:
        return messages
    fits = re.compile(allowed, re.ASCII).fullmatch
    places: dict[str, int] = {}
    fresh = (name for number in count(1) if (name := f"call{number:05}") not in places)
    unanswered: dict[str, deque[ToolCall]] = defaultdict(deque)

    def rewrite(message: Message) -> Message:
        if message.role == "tool" and (waiting := unanswered.get(message.tool_call_id)):
            call = waiting.popleft() if len(waiting) > 1 else waiting[0]
            return replace(message, tool_call_id=call.id, name=call.name)
        if not message.tool_calls:
            return message
        calls = []
        for call in message.tool_calls:
            unanswered.pop(call.id, None)
        for call in message.tool_calls:
            calls.append(call if fits(call.id) and call.id not in places else replace(call, id=next(fresh)))
            places[calls[-1].id] = len(places)
            unanswered[call.id].append(calls[-1])
        renamed = iter(calls)

        def with_new_id(part: Part) -> Part:
            if isinstance(part, Thought) and (signed := unanswered.get(part.tool_call_id)):
                return replace(part, tool_call_id=signed[0].id) if part.tool_call_id else part
            return next(renamed) if isinstance(part, ToolCall) else part

        return message.with_parts(map(with_new_id, message.parts))

    result: list[Message] = []
    for _, run in groupby([rewrite(message) for message in messages], lambda m: m.role == "tool"):
        result += sorted(run, key=lambda m: places.get(m.tool_call_id, len(places)))
    return result


def tools_as_text(message: Message) -> Message:
    """For a protocol that refuses calls in the history of a request that offers no tools."""
    if message.role == "tool":
        return Message("user", (f"[Result of {message.name or 'the tool'}]", *parts(message)))
    calls = [
        f"[Called {call.name} with {encode_json(call.arguments).decode()}]" for call in message.tool_calls
    ]
    return Message(message.role, (*parts(message), *calls)) if calls else message


def with_instruction(messages: Sequence[Message], instruction: str) -> Sequence[Message]:
    """Many chat templates take only one system message, so an existing one is extended."""
    if messages and messages[0].role == "system":
        return (replace(messages[0], content=f"{text_only(messages[0])}\n\n{instruction}"), *messages[1:])
    return (Message("system", instruction), *messages)


def without_trailing_space(messages: Sequence[Message]) -> Sequence[Message]:
    """Claude refuses to continue an answer that ends in space."""
    if messages and (last := messages[-1]).role == "assistant" and text_only(last)[-1:].isspace():
        return (*messages[:-1], last.with_parts([*last.thoughts, last.text.rstrip(), *last.tool_calls]))
    return messages


def own_thoughts(message: Message, maker: str) -> list[Thought]:
    return [thought for thought in message.thoughts if thought.maker == maker]


def own_reasoning(message: Message, maker: str) -> str:
    return "".join(thought.text for thought in own_thoughts(message, maker))


def ordered_parts(message: Message, maker: str | None) -> list[str | Image | Thought | ToolCall]:
    """Without blank text, which several protocols refuse, or the reasoning of anyone but `maker`."""
    kept: list[str | Image | Thought | ToolCall] = []
    for part in message.parts:
        if isinstance(part, Document):
            raise BadRequestError("This provider takes no document.")
        if isinstance(part, str):
            if part and not part.isspace():
                kept.append(part)
        elif not isinstance(part, CacheMarker) and not (isinstance(part, Thought) and part.maker != maker):
            kept.append(part)
    # A turn of reasoning alone is refused too.
    return [] if all(isinstance(part, Thought) for part in kept) else kept


def parts(message: Message) -> list[str | Image]:
    return [part for part in ordered_parts(message, None) if isinstance(part, str | Image)]


def text_only(message: Message) -> str:
    if message.images or message.documents:
        raise BadRequestError(f"This provider takes no image or document in a {message.role} message.")
    return message.text


def inline_data(image: Image, provider: str) -> str:
    if not image.data:
        raise BadRequestError(
            f"{provider} takes no image by URL, and modelreg fetches none. Use Image.from_bytes."
        )
    return image.data


def system_text(messages: Sequence[Message]) -> str:
    return "\n\n".join(text_only(message) for message in messages if message.role == "system").strip()


def turns(
    messages: Sequence[Message], blocks_of: Callable[[Message], list[Block]]
) -> list[tuple[str, list[Block]]]:
    """Strictly alternating `user` and `assistant` turns, none of them empty, without the system messages."""
    result: list[tuple[str, list[Block]]] = []
    for message in messages:
        if message.role != "system" and (blocks := blocks_of(message)):
            role = "assistant" if message.role == "assistant" else "user"
            if result and result[-1][0] == role:
                result[-1][1].extend(blocks)
            else:
                result.append((role, blocks))
    return result
