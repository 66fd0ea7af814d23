"""OpenAI's /v1/responses: reads a request, and writes its answer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec import json

from registry.core.clock import Clock
from registry.gateway import sealing
from registry.gateway.errors import ApiError, invalid
from registry.gateway.exchange import Answer, Json, Request
from registry.gateway.protocols import fields, openai_values
from registry.gateway.protocols.base import Question, Writer, custom_input, json_text, named_event
from registry.gateway.protocols.builtin_tools import ARGUMENT_FIELDS
from registry.gateway.protocols.conversation import read_conversation
from registry.gateway.protocols.response_format import read_format
from registry.gateway.protocols.toolbox import unwrapped

_FIELDS = fields.COMMON.union(
    ("input", "user", "safety_identifier", "max_output_tokens", "text", "reasoning", "include")
)
_OPENAI_ID_CHARACTERS = 64
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "safety_identifier", "prompt_cache_key")),
    "temperature": 1,
    "top_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "top_logprobs": 0,
    "parallel_tool_calls": True,
    "metadata": {},
}
"""The request's settings that a response repeats, with their defaults."""
_LONGEST_ECHO = 1 << 20
"""A stream repeats the instructions in several events, which other callers wait for."""
_CONSTANT: Json = {
    **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
    **dict.fromkeys(("previous_response_id", "max_tool_calls")),
    "store": False,
    "background": False,
    "truncation": "disabled",
    "service_tier": "default",
}
_STREAMED_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}
_FUNCTION = {"type": "function", "description": None, "parameters": None, "strict": None}


def read(request: Request, body: Json) -> Question:
    question = fields.begin_question(body, _FIELDS)
    _read_settings(question, body)
    if (text := body.get("input")) == "":
        raise invalid("input", "input must be a text, or a list of at least one message.")
    items = [{"role": "user", "content": text}] if isinstance(text, str) else fields.objects(body, "input")
    if any(item.get("type") == "item_reference" for item in items):
        items = list(_without_references(items, request.secret))
    if any("call_id" in item for item in items):
        items = list(_with_whole_ids(items))
    read_conversation(question, request, items, "input")
    return question


def _read_settings(question: Question, body: Json) -> None:
    question.user = body.get("user") or body.get("safety_identifier")
    fields.set_option(question, "max_tokens", body.get("max_output_tokens"))
    reasoning = fields.section(question, "reasoning", ("effort", "summary"))
    fields.set_option(question, "reasoning_effort", reasoning.get("effort"))
    if not isinstance(included := body.get("include") or [], list):
        raise invalid("include", "include must be a list.")
    if "message.output_text.logprobs" in included or body.get("top_logprobs"):
        question.options["logprobs"] = True
    if (wanted := fields.section(question, "text", ("format",)).get("format")) is not None:
        question.schema = read_format("text.format", wanted)


def _with_whole_ids(items: list[Json]) -> Iterator[Json]:
    """Gives back the IDs that a client shortened. See `ResponsesWriter._spare_id`."""
    spares: dict[int, str] = {}
    restored: dict[str, str] = {}
    place = 0
    for item in items:
        kind, call_id = str(item.get("type")), item.get("call_id")
        if kind == "reasoning" and (spare := sealing.spare_id(item.get("encrypted_content"))):
            spares[int(spare[1])] = spare[2]
        elif kind.endswith("_call") and isinstance(call_id, str):
            whole = spares.get(place, call_id)
            is_shortened = len(call_id) <= _OPENAI_ID_CHARACTERS and sealing.is_sealed(whole)
            restored[call_id], place = whole if is_shortened else call_id, place + 1
        elif kind.endswith("_output") or item.get("role") == "user":
            spares, place = {}, 0
        yield item | {"call_id": restored.get(call_id, call_id)} if isinstance(call_id, str) else item


def _without_references(items: list[Json], secret: bytes) -> Iterator[Json]:
    """Puts back the texts of earlier answers, which their IDs hold. See `ResponsesWriter._carrier`."""
    texts: dict[str, str] = {}
    for item in items:
        if item.get("type") == "item_reference":
            texts |= sealing.unseal(str(item.get("id")), secret, dict[str, str])[1] or {}
    for item in items:
        if item.get("type") != "item_reference":
            yield item
        elif (item_id := str(item.get("id"))) in texts:
            # Each is used once, so that a short request cannot stand for a huge one.
            yield {"role": "assistant", "content": texts.pop(item_id)}
        elif not item_id.startswith("rs_"):
            raise invalid("input", fields.NOTHING_IS_STORED, "unsupported_parameter")


class ResponsesWriter(Writer):
    """Writes a response, or its events."""

    _open = ""
    """The kind of the last item's content, while more of it may come."""
    _sequence = -1
    _calls = 0

    def __init__(self, request: Request, question: Question, clock: Clock) -> None:
        super().__init__(request, question, clock)
        self._model = request.model or ""
        self._settings = _echoed_settings(question.body)
        self._items: list[Json] = []
        self._pieces: list[str] = []
        self._place: Json = {}

    def whole(self, answer: Answer) -> Json:
        if answer.reasoning:
            self._add_reasoning()["summary"] = [_summary(answer.reasoning)]
        if answer.signature:
            self._signed(answer.signature)
        if self._is_summary(answer):
            self._add_summary(answer)
        elif answer.refusal:
            self._add_message("completed")["content"] = [_refusal(answer.refusal)]
        elif answer.text or not answer.calls:
            self._add_message(_status(answer))["content"] = [_text(answer.text, answer)]
        for call in answer.calls:
            if spare := self._spare_id(call.id):
                self._signed(spare)
            self._add_call(call.id, call.name, json_text(call.arguments))
        self._carrier()
        return self._final(answer)

    def begin(self, model: str) -> bytes:
        self._model = model
        return self.keep_alive()

    def keep_alive(self) -> bytes:
        """An event, since Codex counts a stream of comments as idle."""
        response = self._response("in_progress") | {"output": ()}
        opening = self._event("created", response=response) if self._sequence < 0 else b""
        return opening + self._event("in_progress", response=response)

    def reasoning(self, piece: str) -> bytes:
        opening = b""
        if self._open != "reasoning_summary_text":
            opening = self._close() + self._start("reasoning_summary_text", self._add_reasoning())
            self._place["summary_index"] = 0
            opening += self._event("reasoning_summary_part.added", **self._place, part=_summary(""))
        return opening + self._delta(piece)

    def text(self, piece: str) -> bytes:
        if self._question.compacts:
            return b""
        opening = b"" if self._open == "output_text" else self._start_message("output_text", _text(""))
        return opening + self._delta(piece, logprobs=())

    def call(self, call_id: str, name: str, piece: str) -> bytes:
        spare = self._spare_id(call_id)
        closing = self._close_signed(spare) if spare else self._close()
        item = self._add_call(call_id, name, piece)
        item["status"] = "in_progress"
        if (field := _STREAMED_FIELDS.get(item["type"])) is None:
            opening, item["status"] = self._start("", item), "completed"
            return closing + opening + self._item_event("done")
        piece, item[field] = item[field], ""
        return closing + self._start(f"{item['type']}_{field}", item) + self._delta(piece)

    def arguments(self, piece: str) -> bytes:
        return self._delta(piece)

    def end(self, answer: Answer) -> bytes:
        events = b""
        if self._is_summary(answer):
            events = self._close() + self._start("", self._add_summary(answer)) + self._item_event("done")
        elif answer.refusal:
            events = self._start_message("refusal", _refusal("")) + self._delta(answer.refusal)
        elif not self._items:
            events = self._start_message("output_text", _text(""))
        events += self._close(answer)
        if answer.signature:
            # The reasoning's item was done before its signature was known. Clients that read only the
            # items' events ask for the signature by name, and get it in an item of its own.
            if "reasoning.encrypted_content" in (self._question.body.get("include") or ()):
                events += self._close_signed(answer.signature)
            elif self._items[0]["type"] == "reasoning":
                self._items[0]["encrypted_content"] = answer.signature
        if carrier := self._carrier():
            events += self._start("", carrier) + self._item_event("done")
        response = self._final(answer)
        return events + self._event(response["status"], response=response)

    def error(self, error: ApiError) -> bytes:
        """The SDKs raise on the nested `error`, and the specification has its fields at the top."""
        nested = openai_values.error_body(error)
        self._sequence += 1
        event = nested["error"] | nested | {"type": "error", "sequence_number": self._sequence}
        code = error.code if error.status < 500 else "server_error"
        failed = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return named_event(event) + self._event("failed", response=failed)

    def _spare_id(self, call_id: str) -> str:
        """OpenAI takes IDs of 64 characters, so some clients shorten ours. A reasoning item has a copy."""
        self._calls += 1
        return f"{self._calls - 1}:{call_id}" if sealing.is_sealed(call_id) else ""

    def _signed(self, signature: str) -> None:
        follows_reasoning = self._items and self._items[-1]["type"] == "reasoning"
        item = self._items[-1] if follows_reasoning else self._add_reasoning()
        item["encrypted_content"] = signature

    def _close_signed(self, signature: str) -> bytes:
        if self._open == "reasoning_summary_text":
            self._signed(signature)
            return self._close()
        closing, item = self._close(), self._add_reasoning()
        item["encrypted_content"] = signature
        return closing + self._start("", item) + self._item_event("done")

    def _carrier(self) -> Json | None:
        """The Vercel AI SDK sends an answer back as its items' IDs alone, so one last ID holds the texts."""
        is_ai_sdk = b"ai-sdk/" in self._request.headers.get(b"user-agent", b"")
        if not is_ai_sdk or self._question.body.get("store") is False:
            return None
        said = [(item["id"], item["content"][0]) for item in self._items if item["type"] == "message"]
        if not said:
            return None
        item = self._add_reasoning()
        texts = {item_id: part.get("text", part.get("refusal")) for item_id, part in said}
        item["id"] = sealing.seal(item["id"], self._request.secret, texts)
        return item

    def _add(self, prefix: str, kind: str, **fields: Any) -> Json:
        self._items.append(
            {"id": f"{prefix}_{self._request.own_id}{len(self._items)}", "type": kind, **fields}
        )
        return self._items[-1]

    def _is_summary(self, answer: Answer) -> bool:
        """One that was cut must not replace the conversation."""
        return self._question.compacts and answer.ending == "stop"

    def _add_summary(self, answer: Answer) -> Json:
        sealed = sealing.seal(sealing.OURS, self._request.summary_secret, answer.text)
        return self._add("cmp", "compaction", encrypted_content=sealed)

    def _add_reasoning(self) -> Json:
        return self._add("rs", "reasoning", summary=[])

    def _add_message(self, status: str) -> Json:
        return self._add("msg", "message", role="assistant", status=status, content=[])

    def _add_call(self, call_id: str, name: str, arguments: str) -> Json:
        tool = self._question.tool(name)
        call: Json = {"call_id": call_id, "status": "completed"}
        if field := ARGUMENT_FIELDS.get(tool.kind):
            call[field] = json.decode(arguments)
            if tool.kind == "tool_search":
                call["execution"] = "client"
            return self._add("tc", f"{tool.kind}_call", **call)
        if tool.namespace:
            call["namespace"] = tool.namespace
        if tool.kind == "custom":
            return self._add("ctc", "custom_tool_call", name=tool.name, input=custom_input(arguments), **call)
        return self._add("fc", "function_call", name=tool.name, arguments=arguments, **call)

    def _start(self, kind: str, item: Json) -> bytes:
        self._open, self._pieces = kind, []
        self._place = {"item_id": item["id"], "output_index": len(self._items) - 1}
        return self._item_event("added")

    def _start_message(self, kind: str, part: Json) -> bytes:
        opening = self._close() + self._start(kind, self._add_message("in_progress"))
        self._place["content_index"] = 0
        return opening + self._event("content_part.added", **self._place, part=part)

    def _delta(self, piece: str, **more: object) -> bytes:
        self._pieces.append(piece)
        return self._event(f"{self._open}.delta", **self._place, delta=piece, **more)

    def _close(self, answer: Answer | None = None) -> bytes:
        if not (kind := self._open):
            return b""
        item, whole, place, self._open = self._items[-1], "".join(self._pieces), self._place, ""
        if kind == "function_call_arguments":
            item.update(arguments=whole, status="completed")
            events = self._event(f"{kind}.done", **place, name=item["name"], arguments=whole)
        elif kind == "custom_tool_call_input":
            item.update(input=whole, status="completed")
            events = self._event(f"{kind}.done", **place, input=whole)
        elif kind == "reasoning_summary_text":
            item["summary"] = [part := _summary(whole)]
            events = self._event(f"{kind}.done", **place, text=whole)
            events += self._event("reasoning_summary_part.done", **place, part=part)
        else:
            part = _refusal(whole) if kind == "refusal" else _text(whole, answer)
            item.update(content=[part], status=_status(answer) if answer else "completed")
            events = b"".join(
                self._event("output_text.annotation.added", **place, annotation_index=n, annotation=each)
                for n, each in enumerate(part.get("annotations", ()))
            )
            said = {key: value for key, value in part.items() if key not in ("type", "annotations")}
            events += self._event(f"{kind}.done", **place, **said)
            events += self._event("content_part.done", **place, part=part)
        return events + self._item_event("done")

    def _item_event(self, stage: str) -> bytes:
        return self._event(f"output_item.{stage}", output_index=len(self._items) - 1, item=self._items[-1])

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence += 1
        return named_event({"type": f"response.{kind}", "sequence_number": self._sequence, **fields})

    def _final(self, answer: Answer) -> Json:
        self._model = answer.model
        response = self._response(_status(answer))
        response["usage"] = openai_values.usage(answer, "input_tokens", "output_tokens")
        if answer.ending in _INCOMPLETE:
            response["incomplete_details"] = {"reason": _INCOMPLETE[answer.ending]}
        else:
            response["completed_at"] = int(self._clock.now())
        return answer.with_notes(response)

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._request.id}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self._model,
            "output": self._items,
            **self._settings,
        }


def _echoed_settings(body: Json) -> Json:
    """The rest of the fields that a response must have, in this protocol's shapes."""
    choice, reasoning = body.get("tool_choice") or "auto", body.get("reasoning")
    if isinstance(choice, dict) and isinstance(choice.get("function"), dict):
        choice = {"type": "function", **choice["function"]}
    text = {"format": {"type": "text"}} | {
        name: each for name, each in (body.get("text") or {}).items() if each
    }
    if text["format"].get("type") == "json_schema":
        text["format"] = {"description": None, "strict": False} | text["format"]
    echoed = {name: usual if body.get(name) is None else body[name] for name, usual in _ECHOED.items()}
    if not isinstance(instructions := echoed["instructions"], str) or len(instructions) > _LONGEST_ECHO:
        echoed["instructions"] = None
    return {
        **_CONSTANT,
        **echoed,
        "tools": [
            _FUNCTION | unwrapped(tool) if tool.get("type", "function") == "function" else tool
            for tool in body.get("tools") or ()
        ],
        "tool_choice": choice,
        "reasoning": {"effort": None, "summary": None} | reasoning if reasoning else None,
        "text": text,
    }


def _status(answer: Answer) -> str:
    return "incomplete" if answer.ending in _INCOMPLETE else "completed"


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def _refusal(text: str) -> Json:
    return {"type": "refusal", "refusal": text}


def _text(text: str, answer: Answer | None = None) -> Json:
    part: Json = {"type": "output_text", "text": text, "annotations": (), "logprobs": ()}
    if answer and answer.annotations:
        part["annotations"] = [{"type": "url_citation", **c} for c in openai_values.url_citations(answer)]
    if answer and answer.logprobs:
        part["logprobs"] = openai_values.logprobs(answer)
    return part
