"""Anthropic's /v1/messages: reads a request, and writes its answer."""

from __future__ import annotations

from collections.abc import Callable

from registry.gateway.errors import ApiError
from registry.gateway.exchange import Answer, Json, Request
from registry.gateway.protocols import fields
from registry.gateway.protocols.base import Question, Writer, named_event
from registry.gateway.protocols.conversation import read_conversation
from registry.gateway.protocols.response_format import read_format
from registry.gateway.sealing import OURS

_FIELDS = fields.COMMON.union(
    ("messages", "metadata", "stop_sequences", "thinking", "output_config", "output_format", "cache_control")
)
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def read(request: Request, body: Json) -> Question:
    question = fields.begin_question(body, _FIELDS)
    question.user = fields.section(question, "metadata", ("user_id",)).get("user_id")
    fields.set_option(question, "stop", body.get("stop_sequences"))
    config = fields.section(question, "output_config", ("effort", "format"))
    fields.set_option(question, "reasoning_effort", config.get("effort"))
    # Only when asked for, since callers expect the text in the first block.
    question.shows_reasoning = fields.read_thinking(question)
    if (wanted := config.get("format") or body.get("output_format")) is not None:
        question.schema = read_format("output_config.format", wanted)
    read_conversation(question, request, fields.objects(body, "messages"), "messages")
    return question


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    body: Json = {"type": kind, "message": str(error), "code": error.code}
    if error.code == "context_length_exceeded":
        # Claude Code compacts its conversation on these words, and by as much as the counts say.
        counts = ": {} tokens > {} maximum".format(*error.overflow) if error.overflow else ""
        body["message"] = f"prompt is too long{counts}. {error}"
    if error.param == "thread":
        # On this, the SDK's tool runner stops using a thread, and sends the whole conversation each time.
        body["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": body}


class MessagesWriter(Writer):
    """Writes a message, or its events."""

    _open = ""
    _index = -1
    _signature = OURS

    def whole(self, answer: Answer) -> Json:
        content: list[Json] = []
        if answer.reasoning or (answer.signature and self._question.shows_reasoning):
            # Clients send a thinking block that has no signature back as plain text.
            signature = answer.signature or OURS
            content.append({"type": "thinking", "thinking": answer.reasoning, "signature": signature})
        if answer.text or not (answer.calls or answer.refusal):
            content.append({"type": "text", "text": answer.text})
            if answer.annotations and (citations := _citations(answer)):
                content[-1]["citations"] = citations
        content += [self._call(call.id, call.name, call.arguments) for call in answer.calls]
        message = self._message(answer.model, content, _usage(answer))
        message.update(_stop(answer))
        return answer.with_notes(message)

    def begin(self, model: str) -> bytes:
        # The counts are known only at the end, where `message_delta` replaces these.
        message = self._message(model, [], {"input_tokens": 0, "output_tokens": 0})
        return named_event({"type": "message_start", "message": message})

    def reasoning(self, piece: str) -> bytes:
        opening = b""
        if self._open != "thinking":
            opening = self._start({"type": "thinking", "thinking": "", "signature": ""})
        return opening + self._delta({"type": "thinking_delta", "thinking": piece})

    def before_text(self, signature: Callable[[], str]) -> bytes:
        if not (self._question.shows_reasoning and (signed := signature())):
            return b""
        self._signature = signed
        return b"" if self._open == "thinking" else self.reasoning("")

    def text(self, piece: str) -> bytes:
        opening = b"" if self._open == "text" else self._start({"type": "text", "text": ""})
        return opening + self._delta({"type": "text_delta", "text": piece})

    def call(self, call_id: str, name: str, piece: str) -> bytes:
        return self._start(self._call(call_id, name, {})) + self.arguments(piece)

    def arguments(self, piece: str) -> bytes:
        return self._delta({"type": "input_json_delta", "partial_json": piece})

    def end(self, answer: Answer) -> bytes:
        cited = _citations(answer) if self._open == "text" else ()
        events = [self._delta({"type": "citations_delta", "citation": each}) for each in cited]
        ending = answer.with_notes({"type": "message_delta", "delta": _stop(answer), "usage": _usage(answer)})
        return b"".join([*events, self._close(), named_event(ending), named_event({"type": "message_stop"})])

    def error(self, error: ApiError) -> bytes:
        return named_event(error_body(error))

    def keep_alive(self) -> bytes:
        return named_event({"type": "ping"})

    def _call(self, call_id: str, name: str, arguments: Json) -> Json:
        return {"type": "tool_use", "id": call_id, "name": self._question.tool(name).name, "input": arguments}

    def _message(self, model: str, content: list[Json], usage: Json) -> Json:
        return {
            "id": f"msg_{self._request.id}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _start(self, block: Json) -> bytes:
        closing = self._close()
        self._open, self._index = block["type"], self._index + 1
        return closing + named_event(
            {"type": "content_block_start", "index": self._index, "content_block": block}
        )

    def _delta(self, delta: Json) -> bytes:
        return named_event({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _close(self) -> bytes:
        kind, self._open = self._open, ""
        signed = b""
        if kind == "thinking":
            signed = self._delta({"type": "signature_delta", "signature": self._signature})
            self._signature = OURS
        return signed + named_event({"type": "content_block_stop", "index": self._index}) if kind else b""


def _stop(answer: Answer) -> Json:
    if answer.refusal is None:
        return {"stop_reason": _STOP_REASONS[answer.ending], "stop_sequence": None}
    details = {"type": "refusal", "explanation": answer.refusal}
    return {"stop_reason": "refusal", "stop_sequence": None, "stop_details": details}


def _usage(answer: Answer) -> Json:
    used = answer.usage
    return {
        "input_tokens": used.input_tokens - used.cached_tokens - used.cache_write_tokens,
        "output_tokens": used.output_tokens,
        "cache_read_input_tokens": used.cached_tokens,
        "cache_creation_input_tokens": used.cache_write_tokens,
        "cost": answer.cost,
    }


def _citations(answer: Answer) -> list[Json]:
    """Anthropic's own, whose types all end alike. Its clients reject any other."""
    return [each for each in answer.annotations if str(each.get("type")).endswith("_location")]
