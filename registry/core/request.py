"""What a model is asked."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from registry.core.descriptors import NO_OPTIONS, ModelOptions
from registry.core.messages import Message


class ToolSpec(Struct, frozen=True):
    """A tool as a model is told of it."""

    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool | None = None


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


class EmbeddingRequest(Struct, frozen=True):
    """The texts that a model is asked to embed."""

    texts: tuple[str, ...]
    dimensions: int | None = None
