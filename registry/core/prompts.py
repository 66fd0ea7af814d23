"""Reads what callers pass as a prompt: a string, `Message` values or their JSON, or OpenAI-style messages."""

from __future__ import annotations

import mimetypes
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from registry.core.errors import InvalidRequestError
from registry.core.messages import (
    INVALID_JSON,
    CacheMarker,
    Document,
    Image,
    Message,
    Part,
    Role,
    Thought,
    ToolCall,
)
from registry.core.protection import CarriedProtection, read_protection

Prompt = str | Sequence[Message | Mapping[str, Any]]

_Typed = Image | Document | Thought | ToolCall | CacheMarker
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
            messages.append(_checked(item) if isinstance(item, Message) else read_message(item))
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
    if (mark := message.protection) is not msgspec.UNSET and not isinstance(mark, CarriedProtection):
        raise InvalidRequestError("a Message's protection is one from a reply. Pass saved messages as dicts.")
    return message


def read_message(item: Any) -> Message:
    if type(item) is not dict and not isinstance(item, Mapping):
        raise InvalidRequestError("a message is an object with 'role' and 'content'.")
    written, content = item.get("role"), item.get("content")
    role = _ROLES.get(written) if isinstance(written, str) else None
    if role is None:
        raise InvalidRequestError(f"'role' must be one of: {', '.join(_ROLES)}.")
    if type(content) is str and len(item) == 2 and role != "tool":
        return Message(role, content)

    calls = item.get("tool_calls") or ()
    call_id, name = item.get("tool_call_id") or "", item.get("name") or ""
    if not isinstance(calls, list | tuple) or not isinstance(call_id, str) or not isinstance(name, str):
        raise InvalidRequestError("'tool_calls' is a list, and 'tool_call_id' and 'name' are strings.")
    if role == "tool" and not call_id:
        raise InvalidRequestError("a tool's result needs the 'tool_call_id' that it answers.")
    if item.get("function_call") or item.get("audio"):
        raise InvalidRequestError("'function_call' and 'audio' are not supported.")
    if isinstance(content, list | tuple):
        content = tuple([each for part in content for each in _parts(part)])
    elif not isinstance(content, str) and (content is not None or role != "assistant"):
        raise InvalidRequestError("'content' must be a string or a list of parts.")
    if marker := cache_marker(item):
        content = (*(content if isinstance(content, tuple) else filter(None, [content])), marker)
    replaceable = item.get("replaceable") is True
    mark = msgspec.UNSET if item.get("protection") is None else read_protection(item["protection"])
    return Message(role, content or "", tuple(map(_tool_call, calls)), call_id, name, replaceable, mark)


def _parts(part: Any) -> tuple[Part, ...]:
    if isinstance(part, Part):
        return (part,)
    read, marker = read_part(part), cache_marker(part)
    return (read, marker) if marker else (read,)


def read_part(part: Any) -> Part:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": str(url)}:
            return read_media(url)
        case {"type": "image_url", "image_url": {"url": str(url)} as image}:
            return read_media(url, detail=image.get("detail"))
        case {"type": "file", "file": {"file_data": str(data)} as file}:
            return read_file(data, str(file.get("filename") or ""))
        case {"type": "file"}:
            raise InvalidRequestError(
                "a file needs its content as 'file_data'. A 'file_id' is known to one provider alone."
            )
        case {"type": "image" | "document" | "thought" | "tool_call" | "cache_marker"}:
            return _own_part(part)
    raise InvalidRequestError("a part of 'content' must be of type 'text', 'image_url' or 'file'.")


def _own_part(written: Mapping[str, Any]) -> Part:
    """A part as we write it in JSON."""
    try:
        part: _Typed = msgspec.convert(written, _Typed)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"a part of type '{written.get('type')}' is not valid: {error}") from None
    if unknown := written.keys() - {"type", "cache_control", *part.__struct_fields__}:
        name = str(min(unknown, key=str))[:80]
        raise InvalidRequestError(
            f"a part has the unknown key {name!r}. Send images as 'image_url', and documents as 'file'."
        )
    return part


def cache_marker(holder: Mapping[str, Any]) -> CacheMarker | None:
    match holder.get("cache_control"):
        case None:
            return None
        case {"ttl": str(ttl)}:
            return CacheMarker(ttl)
        case {}:
            return CacheMarker()
    raise InvalidRequestError("""'cache_control' is an object, such as {"type": "ephemeral"}.""")


def read_media(url: str, name: str = "", detail: str | None = None) -> Image | Document:
    """An image's address, or the data URL of an image, a PDF or a text file."""
    if url[:8].lower().startswith(("https://", "http://")):
        return Image(url=url, detail=detail)
    header, _, data = url.partition(",")
    header = header.lower()
    if not (header.startswith("data:") and header.endswith(";base64") and data):
        raise InvalidRequestError(
            "an image's URL is http(s), or data:image/…;base64,…. Send a file's content, not its path."
        )
    return media_part(data, header.removeprefix("data:").partition(";")[0], name, detail)


def read_file(data: str, name: str) -> Image | Document:
    """OpenAI's `file_data`: a data URL, or bare base64 whose type follows from the file's name."""
    if not data or data[:8].lower().startswith(("https://", "http://")):
        raise InvalidRequestError("a file's data is base64, or data:application/pdf;base64,….")
    if data[:5].lower() == "data:":
        return read_media(data, name)
    return media_part(data, mimetypes.guess_type(name)[0] or "application/pdf", name)


def media_part(data: str, media_type: str, name: str = "", detail: str | None = None) -> Image | Document:
    """The image or document of this base64 `data`."""
    if media_type.startswith("image/"):
        return Image(data, media_type, detail=detail)
    if media_type == "application/pdf" or media_type.startswith("text/"):
        return Document(data, media_type, name)
    raise InvalidRequestError(f"a file is an image, a PDF or text, and not {media_type[:80]!r}.")


def _tool_call(call: Any) -> ToolCall:
    match call:
        case ToolCall():
            return call
        case {"id": str(call_id), "function": {"name": str(name)} as function}:
            return ToolCall(call_id, name, past_arguments(function.get("arguments")))
        case {"id": str(call_id), "name": str(name), "arguments": arguments}:
            return ToolCall(call_id, name, past_arguments(arguments))
    raise InvalidRequestError("a tool call needs 'id', and a 'function' with 'name' and 'arguments'.")


def past_arguments(arguments: Any) -> dict[str, Any]:
    """Reads a past call's arguments. It wraps text that is no JSON object, so the conversation can go on."""
    if not arguments or isinstance(arguments, dict):
        return arguments or {}
    if not isinstance(arguments, str):
        raise InvalidRequestError("a tool call's 'arguments' are a JSON object, or its text.")
    try:
        return msgspec.json.decode(arguments, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {INVALID_JSON: arguments}
