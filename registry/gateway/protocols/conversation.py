"""Reads a request's conversation. Clients mix the three protocols' shapes, so one reader takes them all."""

from __future__ import annotations

import re
from collections.abc import Sized
from itertools import groupby

from msgspec import structs

from registry.core.errors import InvalidRequestError
from registry.core.messages import Document, Message, Part, Thought, ToolCall
from registry.core.prompts import (
    cache_marker,
    media_part,
    past_arguments,
    read_file,
    read_media,
    read_message,
    read_part,
)
from registry.gateway import sealing
from registry.gateway.errors import ApiError, invalid
from registry.gateway.exchange import Json, Request
from registry.gateway.protocols import fields
from registry.gateway.protocols.base import ClientTool, Question, json_text
from registry.gateway.protocols.builtin_tools import ARGUMENT_FIELDS
from registry.gateway.protocols.response_format import read_format
from registry.gateway.protocols.toolbox import Toolbox
from registry.providers.common.wire import count_marks

Content = str | tuple[Part, ...]

MAX_PARTS = 30_000
"""Messages, their parts and their calls. Each is fitted to a model while other callers wait."""
MAX_ARGUMENT_MARKS = 1_000_000
"""Commas and brackets in calls' arguments, which are JSON inside a string and so pass the body's limits."""

_MESSAGE_FIELDS = frozenset(
    (
        *("role", "content", "name", "tool_calls", "tool_call_id", "cache_control"),
        *("type", "id", "status", "phase", "clear_at", "output_config", "protection"),
    )
)
_PART_FIELDS = frozenset(
    (
        *("type", "text", "refusal", "image_url", "file", "cache_control", "detail", "file_data", "filename"),
        *("annotations", "logprobs", "source", "title", "content", "id", "name", "input", "caller"),
    )
)
_CALLS = {f"{kind}_call": kind for kind in ("function", *ARGUMENT_FIELDS)} | {"custom_tool_call": "custom"}
_BILLING_HEADER = "x-anthropic-billing-header:"
_FERNET = re.compile(r"gAAAAA[\w=-]{50}")
_SUMMARIZE = (
    "This conversation is about to be replaced by a summary, so write that now. Give the task, what has been "
    "done and decided, the files and facts that still matter, and what is left to do."
)


def read_conversation(question: Question, request: Request, items: list[Json], place: str) -> None:
    """Sets the question's messages and tools. `place` is the field that holds the items."""
    toolbox = Toolbox(question)
    question.messages = _Reader(question, request, toolbox, place).read(items)
    toolbox.set_options()
    if question.compacts:
        question.options["tool_choice"] = "none"


class _Reader:
    _parts_read = _marks_read = 0

    def __init__(self, question: Question, request: Request, toolbox: Toolbox, place: str) -> None:
        self._question = question
        self._request = request
        self._toolbox = toolbox
        self._place = place
        self._messages: list[Message] = []
        self._answer: list[Message] = []
        """The items of one answer, which make one message."""
        self._thoughts: list[Thought] = []
        self._until_next_user: list[int] = []
        """The places of system messages that the next user message clears."""

    def read(self, items: list[Json]) -> list[Message]:
        body = self._question.body
        for name in ("system", "instructions"):
            if body.get(name):
                self._add(Message("system", self._content(self._without_billing_header(body[name]))))
        self._count(items)
        for position, item in enumerate(items):
            try:
                if item.get("type") in (None, "message"):
                    self._read_message(item)
                else:
                    self._read_item(item)
            except InvalidRequestError as error:
                raise invalid(self._place, f"{self._place}[{position}]: {error}") from None
        self._end_answer()
        if not (messages := self._messages):
            raise invalid(self._place, f"{self._place} must have at least one message.")
        if marker := cache_marker(body):
            messages[-1] = structs.replace(messages[-1], content=(*_as_parts(messages[-1].content), marker))
        return messages

    def _without_billing_header(self, system: object) -> object:
        """Claude Code opens with a line for Anthropic's servers. It varies, and so spoils prompt caches."""
        match system:
            case [{"text": str(text)}, _, *_] if text.startswith(_BILLING_HEADER) and "\n" not in text:
                return system[1:]
        return system

    def _count(self, parts: Sized) -> None:
        if (total := self._parts_read + len(parts)) > MAX_PARTS:
            raise _too_large(f"{MAX_PARTS:,} messages and parts")
        self._parts_read = total

    def _arguments(self, given: object) -> Json:
        if type(given) is str:
            self._marks_read += count_marks(given)
            if self._marks_read > MAX_ARGUMENT_MARKS:
                raise _too_large(f"{MAX_ARGUMENT_MARKS:,} commas and brackets in its calls' arguments")
        return past_arguments(given)

    def _add(self, message: Message) -> None:
        if self._answer or self._thoughts:
            self._end_answer()
        self._messages.append(message)

    def _end_answer(self) -> None:
        answer, thoughts = self._answer, self._thoughts
        self._answer, self._thoughts = [], []
        if len(answer) == 1 and not thoughts:
            self._messages.append(answer[0])
        elif answer and (parts := [part for each in answer for part in each.parts]):
            self._messages.append(answer[0].with_parts([*thoughts, *parts]))

    def _read_message(self, item: Json) -> None:
        role, content = item.get("role"), item.get("content")
        if len(item) > 2:
            fields.report(self._question, self._place, item, _MESSAGE_FIELDS)
        while role == "user" and self._until_next_user:
            del self._messages[self._until_next_user.pop()]
        if role == "assistant":
            self._read_answer(item)
        elif role == "system":
            self._read_system(item)
        elif type(content) is not list or not content:
            self._add(read_message(item))
        else:
            for are_results, run in groupby(content, _is_result):
                if not are_results:
                    self._add(read_message(item | {"content": self._content(list(run))}))
                for block in run if are_results else ():
                    self._count((block,))
                    self._add(self._tool_result(block))

    def _read_system(self, item: Json) -> None:
        """It may hold no more than a change of effort or of tools."""
        if isinstance(config := item.get("output_config"), dict):
            self._change_effort(config)
        if content := self._content(item.get("content") or ""):
            self._add(read_message(item | {"content": content}))
            if item.get("clear_at") == "next_user_message":
                self._until_next_user.append(len(self._messages) - 1)

    def _read_answer(self, item: Json) -> None:
        if self._answer and self._place != "input":  # Only Responses splits an answer into messages.
            self._end_answer()
        if type(content := item.get("content")) is list:
            item = item | {"content": self._content(content)}
        if type(calls := item.get("tool_calls")) is list:
            self._count(calls)
            item = item | {"tool_calls": list(map(self._chat_call, calls))}
        message = read_message(item)
        if message.tool_calls:
            message = message.with_parts(map(self._renamed, message.parts))
        self._answer.append(message)

    def _chat_call(self, call: object) -> object:
        match call:
            case {"id": str(call_id), "function": {"name": str(name), "arguments": arguments}}:
                return ToolCall(call_id, name, self._arguments(arguments))
            case {"id": str(call_id), "custom": {"name": str(name), "input": str(text)}}:
                return ToolCall(call_id, name, {"input": text})
        return call

    def _renamed(self, part: Part) -> Part:
        if not isinstance(part, ToolCall):
            return part
        return structs.replace(part, name=self._toolbox.name_of(ClientTool("function", part.name)))

    def _tool_result(self, block: Json) -> Message:
        if not (isinstance(call_id := block.get("tool_use_id"), str) and call_id):
            raise InvalidRequestError("a tool_result needs the tool_use_id that it answers.")
        content = self._content(block.get("content") or "")
        if block.get("is_error"):  # No other protocol has a field for it.
            content = f"Error: {content}" if isinstance(content, str) else ("Error:", *content)
        if marker := cache_marker(block):
            content = (*_as_parts(content), marker)
        return Message("tool", content, (), call_id)

    def _read_item(self, item: Json) -> None:
        """One of the Responses API's items that is no message."""
        match item:
            case {"type": str(kind), "call_id": str(call_id)} if kind in _CALLS:
                self._answer.append(Message("assistant", "", (self._call(_CALLS[kind], call_id, item),)))
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call_id)}:
                self._add(Message("tool", self._content(item.get("output")), (), call_id))
            case {"type": "shell_call_output" | "apply_patch_call_output", "call_id": str(call_id)}:
                result = {name: item[name] for name in ("status", "output") if item.get(name)}
                self._add(Message("tool", json_text(result), (), call_id))
            case {"type": "tool_search_output", "call_id": str(call_id)}:
                self._add(Message("tool", self._offer(fields.objects(item, "tools")), (), call_id))
            case {"type": "additional_tools" | "tool_search_output"}:
                self._offer(fields.objects(item, "tools"))
            case {"type": "reasoning"}:
                if (signature := item.get("encrypted_content")) and not sealing.spare_id(signature):
                    self._read_signature(signature)
            case {"type": "agent_message", "author": str(author)}:
                content = _as_parts(self._content(item.get("content")))
                self._add(Message("user", (f"[Message from the agent {author}]", *content)))
            case {"type": "compaction_trigger"}:
                self._question.compacts = True
                self._add(Message("user", _SUMMARIZE))
            case {"type": "compaction", "encrypted_content": str(sealed)}:
                if (summary := sealing.unseal(sealed, self._request.summary_secret, str)[1]) is None:
                    raise InvalidRequestError("this summary was made by another server, or for another key.")
                self._add(Message("user", f"[A summary of the conversation so far]\n{summary}"))
            case {"type": "configuration_update"}:
                self._configure(item)
            case {"type": "web_search_call" | "tool_search_call" as kind}:
                # The vendor ran it, and the item has none of what it found.
                self._question.ignored.append(f"{self._place}.{kind}")
            case _:
                raise _unreadable("an item", item, "a message, a tool's call or its output")

    def _read_signature(self, signature: object) -> None:
        self._thoughts += sealing.thoughts_in(signature, self._request.secret, self._question.ignored)

    def _call(self, kind: str, call_id: str, item: Json) -> ToolCall:
        if kind in ARGUMENT_FIELDS:
            tool, arguments = ClientTool(kind, kind), item.get(ARGUMENT_FIELDS[kind])
        elif isinstance(name := item.get("name"), str):
            tool = ClientTool(kind, name, str(item.get("namespace") or ""))
            arguments = {"input": item.get("input")} if kind == "custom" else item.get("arguments")
        else:
            raise InvalidRequestError("a tool's call needs a name.")
        return ToolCall(call_id, self._toolbox.name_of(tool), self._arguments(arguments))

    def _configure(self, update: Json) -> None:
        if isinstance(reasoning := update.get("reasoning"), dict):
            self._change_effort(reasoning)
        if isinstance(text := update.get("text"), dict):
            fields.report(self._question, "text", text, frozenset(("format",)))
            if text.get("format"):
                self._question.schema = read_format("text.format", text["format"])
        if isinstance(tools := update.get("tools"), dict):
            self._toolbox.withdraw(None if "replace" in tools else fields.objects(tools, "remove"))
            self._offer(fields.objects(tools, "replace") + fields.objects(tools, "add"))

    def _change_effort(self, settings: Json) -> None:
        if effort := settings.get("effort"):
            self._question.options["reasoning_effort"] = effort

    def _offer(self, tools: list[Json]) -> str:
        """Returns what the model is told."""
        names = self._toolbox.offer(tools)
        return f"[You can now call: {', '.join(names)}]" if names else "[No tool was found.]"

    def _content(self, given: object) -> Content:
        if type(given) is str:
            return given
        if type(given) is not list:
            raise InvalidRequestError("content must be a string or a list of parts.")
        self._count(given)
        parts: list[Part] = []
        for each in given:
            if type(each) is not dict:
                raise InvalidRequestError("each part of a message's content must be an object.")
            parts += (read := self._parts(each))
            if read and len(each) > 2:
                fields.report(self._question, f"{self._place}.content", each, _PART_FIELDS)
                if marker := cache_marker(each):
                    parts.append(marker)
        return parts[0] if len(parts) == 1 and type(parts[0]) is str else tuple(parts)

    def _parts(self, part: Json) -> tuple[Part, ...]:
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                return (text,)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                return (ToolCall(call_id, name, arguments),)
            case {"type": "thinking" | "redacted_thinking"}:
                self._read_signature(part.get("signature"))
                return ()
            case {"type": "document", "source": {"type": "content", "content": content}}:
                title = [f"[Document: {part['title']}]"] if part.get("title") else []
                return (*title, *_as_parts(self._content(content)))
            case {"type": "search_result", "source": str(source), "content": content}:
                heading = f"[Search result: {part.get('title') or ''} ({source})]"
                return (heading, *_as_parts(self._content(content)))
            case {"type": "encrypted_content", "encrypted_content": str(text)} if not _FERNET.match(text):
                return (text,)  # An agent's message to another. Only OpenAI's server would have encrypted it.
            case {"type": "tool_reference", "tool_name": str(name)}:
                return (f"[You can now call: {self._toolbox.name_of(ClientTool('function', name))}]",)
            case {"type": "tool_addition", "tool": dict(tool)}:
                definition = tool.get("definition")
                return (self._offer([definition if isinstance(definition, dict) else {"reference": tool}]),)
            case {"type": "tool_removal", "tool": dict(tool)}:
                self._toolbox.withdraw([tool])
                return ()
        return (_media(part),)


def _media(part: Json) -> Part:
    title = str(part.get("title") or "")
    match part:
        case {"type": "input_image", "image_url": str(url)}:
            return read_media(url, detail=part.get("detail"))
        case {"type": "input_file", "file_data": str(data)}:
            return read_file(data, str(part.get("filename") or ""))
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return read_media(url)
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return Document.from_bytes(text.encode(), "text/plain", title)
        case {"type": "image" | "document", "source": {"data": str(data), "media_type": str(media_type)}}:
            return media_part(data, media_type.lower(), title)
        case {"type": "input_image" | "input_file"} | {"source": {"type": "url" | "file"}}:
            message = "This gateway stores and fetches no files. Send the file itself, in base64."
            raise invalid(None, message, "unsupported_parameter")
        case {"type": "refusal" | "image_url" | "file" | "image" | "document"}:
            return read_part(part)
        case {"type": "thought" | "tool_call" | "cache_marker"}:  # As our own messages are saved.
            return read_part(part)
    raise _unreadable("a part", part, "text, an image, a file, a tool's call or its result")


def _is_result(part: object) -> bool:
    return type(part) is dict and part.get("type") == "tool_result"


def _as_parts(content: Content) -> tuple[Part, ...]:
    return content if isinstance(content, tuple) else (content,) if content else ()


def _too_large(most: str) -> ApiError:
    return ApiError(413, "request_too_large", f"A conversation may have at most {most}.")


def _unreadable(what: str, given: Json, known: str) -> InvalidRequestError:
    kind = str(given.get("type"))[:60]
    return InvalidRequestError(f"{what} of type {kind!r} cannot be read. Send {known}, with its fields.")
