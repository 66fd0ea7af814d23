"""What a model is asked."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from registry.core.descriptors import NO_OPTIONS, ModelOptions
from registry.core.errors import InvalidOutputError
from registry.core.messages import CacheMarker, Message, ToolCall


class ToolSpec(Struct, frozen=True):
    """A tool as a model is told of it."""

    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool | None = None
    cache: CacheMarker | None = None
    hidden: tuple[str, ...] = ()
    """The function's parameters that the application fills. No model is told of them, or may set them."""


class OutputSpec(Struct, frozen=True):
    """The JSON that an answer should be."""

    name: str
    schema: dict[str, Any] | None
    """`None` asks for any JSON object."""


class ChatRequest(Struct, frozen=True):
    """The messages, options and tools that a model is given."""

    messages: tuple[Message, ...]
    options: ModelOptions = NO_OPTIONS
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: str | None = None
    """`auto`, `none`, `required`, or a tool's name."""
    output: OutputSpec | None = None

    @property
    def prompt(self) -> str:
        """The text of the last user message."""
        return next((message.text for message in reversed(self.messages) if message.role == "user"), "")

    def check_calls(self, calls: Iterable[ToolCall]) -> None:
        """Raises if a call sets a hidden argument, since a caller may run `function(**call.arguments)`."""
        hidden = {tool.name: tool.hidden for tool in self.tools if tool.hidden}
        for call in calls if hidden else ():
            if named := [name for name in hidden.get(call.name, ()) if name in call.arguments]:
                raise InvalidOutputError(
                    f"the model set '{named[0]}' of {call.name}, which is not its to set"
                )


class EmbeddingRequest(Struct, frozen=True):
    """The texts that a model is asked to embed."""

    texts: tuple[str, ...]
    dimensions: int | None = None
