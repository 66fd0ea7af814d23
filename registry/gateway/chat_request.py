"""Sorts each field of a chat request: honoured, reported as ignored, or refused."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from registry.core.descriptors import ModelOptions
from registry.core.errors import did_you_mean
from registry.gateway.errors import ApiError, invalid

_OPTIONS = frozenset((*ModelOptions.__struct_fields__, "tools"))
_READ_APART = frozenset(
    ("model", "messages", "stream", "stream_options", "user", "safety_identifier", "response_format")
).union(("max_completion_tokens", "tool_choice"))
_REPORTED: dict[str, tuple[object, ...]] = {
    "metadata": ({},),
    "parallel_tool_calls": (True,),
    "prediction": (),
    "prompt_cache_key": (),
    "prompt_cache_options": (),
    "prompt_cache_retention": (),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "verbosity": ("medium",),
}
"""Hints without which the answer is still right, each with the values that ask for nothing."""
_REFUSED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "function_call": (),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "moderation": (),
    "n": (1,),
    "top_logprobs": (0,),
    "web_search_options": (),
}
_MESSAGE_FIELDS = frozenset(("role", "content", "name", "tool_calls", "tool_call_id"))
_PART_FIELDS = frozenset(("type", "text", "refusal", "image_url"))
_TOOL_FIELDS = frozenset(("type", "function"))
_FUNCTION_FIELDS = frozenset(("name", "description", "parameters", "strict"))


class ChatFields:
    """The checked fields of one chat completions request."""

    __slots__ = ("ignored", "include_usage", "messages", "options", "stream")

    def __init__(self, body: dict[str, Any]) -> None:
        self.options: dict[str, Any] = {}
        self.ignored: list[str] = []
        for name, value in body.items():
            if value is None or name in _READ_APART:
                continue
            if name in _OPTIONS:
                self.options[name] = value
            elif name in _REPORTED:
                if value not in _REPORTED[name]:
                    self.ignored.append(name)
            elif name not in _REFUSED:
                raise unknown_field(name, (*_OPTIONS, *_READ_APART))
            elif value not in _REFUSED[name]:
                raise invalid(
                    name, f"This gateway does not support {name}. Leave it out.", "unsupported_parameter"
                )
        if (limit := body.get("max_completion_tokens")) is not None and (
            self.options.setdefault("max_tokens", limit) != limit
        ):
            raise invalid("max_tokens", "max_tokens and max_completion_tokens differ. Send one of them.")
        if (choice := body.get("tool_choice")) is not None:
            self.options["tool_choice"] = _tool_choice(choice)
        if type(tools := body.get("tools")) is list:
            self._read_tools(tools)
        self.stream = _flag(body, "stream")
        self.include_usage = self._read_stream_options(body.get("stream_options"))
        self.messages = self._read_messages(body.get("messages"))

    def _read_stream_options(self, options: object) -> bool:
        if options is None:
            return False
        if not isinstance(options, dict):
            raise invalid("stream_options", "stream_options must be an object.")
        self._report("stream_options", options, frozenset(("include_usage",)))
        return _flag(options, "include_usage")

    def _read_messages(self, messages: object) -> list[Any]:
        """Only notes what the client's own reading, which checks them, would pass over."""
        if not isinstance(messages, list):
            raise invalid("messages", "messages must be a list of at least one message.")
        for message in messages:
            if type(message) is dict:
                self._report("messages", message, _MESSAGE_FIELDS)
                if type(content := message.get("content")) is list:
                    for part in content:
                        if type(part) is dict:
                            self._report("messages.content", part, _PART_FIELDS)
        return messages

    def _read_tools(self, tools: list[Any]) -> None:
        for tool in tools:
            if type(tool) is dict and type(function := tool.get("function")) is dict:
                self._report("tools", tool, _TOOL_FIELDS)
                self._report("tools.function", function, _FUNCTION_FIELDS)

    def _report(self, place: str, fields: dict[str, Any], known: frozenset[str]) -> None:
        if not known.issuperset(fields):
            self.ignored += [
                f"{place}.{name}" for name, value in fields.items() if value and name not in known
            ]


def unknown_field(name: str, known: Iterable[str]) -> ApiError:
    return invalid(
        name[:100], f"Unknown field {name[:100]!r}.{did_you_mean(name, known)}", "unknown_parameter"
    )


def _flag(fields: dict[str, Any], name: str) -> bool:
    if (value := fields.get(name)) is not None and not isinstance(value, bool):
        raise invalid(name, f"{name} must be true or false.")
    return bool(value)


def _tool_choice(choice: object) -> str:
    match choice:
        case "auto" | "none" | "required":
            return str(choice)
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise invalid("tool_choice", "tool_choice must be auto, none, required, or one function.")
