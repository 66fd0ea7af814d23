"""A conversation in a form that belongs to no provider."""

from __future__ import annotations

import base64
import mimetypes
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType, structs

from registry.core.errors import InvalidRequestError
from registry.core.protection import CarriedProtection
from registry.core.serializable import Serializable

T = TypeVar("T")
Role = Literal["system", "user", "assistant", "tool"]

INVALID_JSON = "INVALID_JSON"
"""The one key of a past call's arguments that were not a JSON object. Its value is their text."""


class Image(Struct, Serializable, frozen=True, tag="image"):
    """Either base64 `data` with its `media_type`, or a `url` that the provider fetches."""

    data: str = ""
    media_type: str = ""
    url: str = ""
    detail: str | None = None

    def __post_init__(self) -> None:
        # Browsers and people write `image/jpg`, which Claude and Bedrock refuse.
        label = str(self.media_type).lower()
        structs.force_setattr(self, "media_type", "image/jpeg" if label == "image/jpg" else label)

    @classmethod
    def from_bytes(cls, content: bytes, media_type: str) -> Image:
        return cls(_base64(content), media_type)

    @classmethod
    def from_file(cls, path: str | Path) -> Image:
        media_type = _media_type(path)
        if not media_type.startswith("image/"):
            raise InvalidRequestError(f"{path} is not named like an image. Use Image.from_bytes.")
        return cls.from_bytes(Path(path).read_bytes(), media_type)

    def __repr__(self) -> str:
        return f"Image({self.media_type or 'url'})"


class Document(Struct, Serializable, frozen=True, tag="document"):
    """A PDF or a text file in a message, as base64 `data`."""

    data: str
    media_type: str
    name: str = ""

    @classmethod
    def from_bytes(cls, content: bytes, media_type: str = "application/pdf", name: str = "") -> Document:
        return cls(_base64(content), media_type, name)

    @classmethod
    def from_file(cls, path: str | Path) -> Document:
        media_type = _media_type(path)
        if media_type != "application/pdf" and not cls("", media_type).is_text:
            raise InvalidRequestError(f"{path} is not named like a PDF or text. Use Document.from_bytes.")
        return cls.from_bytes(Path(path).read_bytes(), media_type, Path(path).name)

    @property
    def is_text(self) -> bool:
        kind = self.media_type
        return kind.startswith("text/") or kind.endswith(("/json", "+json", "/xml", "+xml", "yaml"))

    def __repr__(self) -> str:
        return f"Document({self.media_type})"


class CacheMarker(Struct, Serializable, frozen=True, tag="cache_marker"):
    """Asks the provider to cache the prompt up to this place. `ttl` is the provider's, such as `1h`."""

    ttl: str | None = None


class ToolCall(Struct, Serializable, frozen=True, tag="tool_call"):
    """A model's request to run one tool."""

    id: str
    name: str
    arguments: dict[str, Any]


class Thought(Struct, Serializable, frozen=True, tag="thought"):
    """Reasoning that its maker wants back in the next turn, and that no other provider may get."""

    maker: str
    text: str = ""
    signature: str = ""
    redacted: str = ""
    tool_call_id: str = ""


Part = str | Image | Document | Thought | ToolCall | CacheMarker


class Message(Struct, Serializable, frozen=True):
    """One turn of a conversation. `content` is text, or parts in order."""

    role: Role
    content: str | tuple[Part, ...] = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """They follow `content`, unless it gives them places of their own."""
    tool_call_id: str = ""
    name: str = ""
    replaceable: bool = False
    """True on the system message that `system=` made, which the next `system=` replaces."""
    protection: CarriedProtection | UnsetType = UNSET
    """Set on the messages of a protected call's reply. It binds each call that is given this message."""

    def __post_init__(self) -> None:
        if type(self.content) is str:
            return
        if isinstance(self.content, str):
            structs.force_setattr(self, "content", _plain(self.content))
            return
        if not isinstance(self.content, tuple | list) or not all(isinstance(p, Part) for p in self.content):
            raise InvalidRequestError(
                "A message's content is text, or a tuple of parts such as text and Image."
            )
        structs.force_setattr(self, "content", tuple(map(_plain, self.content)))
        if placed := self._parts_of(ToolCall):
            if self.tool_calls and tuple(self.tool_calls) != placed:
                raise InvalidRequestError(
                    "A message has tool calls in its content, and others in tool_calls."
                )
            structs.force_setattr(self, "tool_calls", placed)

    @property
    def parts(self) -> tuple[Part, ...]:
        """All of the message in order, with its tool calls."""
        if isinstance(self.content, str):
            return (self.content, *self.tool_calls) if self.content else tuple(self.tool_calls)
        return self.content if self._parts_of(ToolCall) else (*self.content, *self.tool_calls)

    def with_parts(self, parts: Iterable[Part]) -> Message:
        """A copy that holds these parts. Where they are one text and then calls, `content` is that text."""
        content = tuple(parts)
        calls = tuple(part for part in content if isinstance(part, ToolCall))
        if calls and content[-len(calls) :] == calls:
            content = content[: -len(calls)]
        held: str | tuple[Part, ...] = content or ""
        if len(content) == 1 and isinstance(content[0], str):
            held = content[0]
        return Message(
            self.role, held, calls, self.tool_call_id, self.name, self.replaceable, self.protection
        )

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(self._parts_of(str))

    @property
    def images(self) -> tuple[Image, ...]:
        return () if isinstance(self.content, str) else self._parts_of(Image)

    @property
    def documents(self) -> tuple[Document, ...]:
        return () if isinstance(self.content, str) else self._parts_of(Document)

    @property
    def thoughts(self) -> tuple[Thought, ...]:
        return () if isinstance(self.content, str) else self._parts_of(Thought)

    def _parts_of(self, kind: type[T]) -> tuple[T, ...]:
        return tuple([part for part in self.content if isinstance(part, kind)])


def marks_of(messages: Iterable[Message]) -> list[CarriedProtection]:
    return [each.protection for each in messages if each.protection is not UNSET]


def with_protection(
    messages: Iterable[Message], protection: CarriedProtection | UnsetType
) -> tuple[Message, ...]:
    return tuple(
        [
            each if each.protection is protection else structs.replace(each, protection=protection)
            for each in messages
        ]
    )


def _plain(part: Part) -> Part:
    """Turns a subclass of `str`, as from numpy or a template engine, into one that msgspec encodes."""
    return str.__str__(part) if isinstance(part, str) else part


def _base64(content: bytes) -> str:
    if not isinstance(content, bytes | bytearray | memoryview):
        raise InvalidRequestError(f"from_bytes takes bytes, not {type(content).__name__}.")
    return base64.b64encode(content).decode()


def _media_type(path: str | Path) -> str:
    if not isinstance(path, str | PathLike):
        raise InvalidRequestError(f"from_file takes a path, not {type(path).__name__}.")
    return mimetypes.guess_type(path)[0] or ""
