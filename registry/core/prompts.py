"""Reads what callers pass as a prompt: a string, `Message` values, or OpenAI-style messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from registry.core.errors import InvalidRequestError
from registry.core.messages import Image, Message, Part, Role, ToolCall

Prompt = str | Sequence[Message | Mapping[str, Any]]

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}


def read_messages(prompt: Prompt) -> tuple[Message, ...]:
    if isinstance(prompt, str):
        if not prompt or prompt.isspace():
            raise InvalidRequestError("The prompt is empty.")
        return (Message("user", prompt),)
    if not isinstance(prompt, list | tuple) or not prompt:
        raise InvalidRequestError("A prompt is a string, or a list of at least one message.")
    messages = []
    for position, item in enumerate(prompt):
        try:
            messages.append(_checked(item) if isinstance(item, Message) else _message(item))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"messages[{position}]: {error}") from None
    return tuple(messages)


def _checked(message: Message) -> Message:
    if message.role not in ("user", "assistant", "system", "tool"):
        raise InvalidRequestError("a Message's role is system, user, assistant or tool.")
    if (calls := message.tool_calls) != () and not (
        isinstance(calls, tuple | list) and all(isinstance(call, ToolCall) for call in calls)
    ):
        raise InvalidRequestError("a Message's tool_calls are ToolCall values.")
    return message


def _message(item: Any) -> Message:
    if type(item) is not dict and not isinstance(item, Mapping):
        raise InvalidRequestError("a message is a Message, or a dict with 'role' and 'content'.")
    written, content = item.get("role"), item.get("content")
    role = _ROLES.get(written) if isinstance(written, str) else None
    if role is None:
        raise InvalidRequestError(f"'role' must be one of: {', '.join(_ROLES)}.")
    if type(content) is str and len(item) == 2 and role != "tool":
        return Message(role, content)

    calls, call_id, name = (
        item.get("tool_calls") or (),
        item.get("tool_call_id") or "",
        item.get("name") or "",
    )
    if not isinstance(calls, list | tuple) or not isinstance(call_id, str) or not isinstance(name, str):
        raise InvalidRequestError("'tool_calls' is a list, and 'tool_call_id' and 'name' are strings.")
    if role == "tool" and not call_id:
        raise InvalidRequestError("a tool's result needs the 'tool_call_id' that it answers.")
    if item.get("function_call") or item.get("audio"):
        raise InvalidRequestError("'function_call' and 'audio' are not supported.")
    if isinstance(content, list | tuple):
        content = tuple(map(_part, content))
    elif not isinstance(content, str) and (content is not None or role != "assistant"):
        raise InvalidRequestError("'content' must be a string or a list of parts.")
    return Message(role, content or "", tuple(map(_tool_call, calls)), call_id, name)


def _part(part: Any) -> Part:
    if isinstance(part, Part):
        return part
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": str(url)}:
            return _image(url, None)
        case {"type": "image_url", "image_url": {"url": str(url)} as image}:
            return _image(url, image.get("detail"))
    raise InvalidRequestError("a part of 'content' must be of type 'text' or 'image_url'.")


def _image(url: str, detail: str | None) -> Image:
    if url.startswith(("https://", "http://")):
        return Image(url=url, detail=detail)
    header, _, data = url.partition(",")
    if not (header.startswith("data:image/") and header.endswith(";base64") and data):
        raise InvalidRequestError(
            "an image's URL is http(s), or data:image/…;base64,…. For a file, use Image.from_file."
        )
    return Image(data, header.removeprefix("data:").partition(";")[0], detail=detail)


def _tool_call(call: Any) -> ToolCall:
    match call:
        case ToolCall():
            return call
        case {"id": str(call_id), "function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
            try:
                arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
            except (ValueError, msgspec.DecodeError, RecursionError):
                arguments = None
            if isinstance(arguments, dict):
                return ToolCall(call_id, name, arguments)
    raise InvalidRequestError(
        "a tool call needs 'id', and a 'function' with 'name' and a JSON object as 'arguments'."
    )
