"""OpenAI's /v1/chat/completions: reads a request, and writes its answer."""

from __future__ import annotations

from msgspec import json

from registry.gateway.errors import ApiError
from registry.gateway.exchange import Answer, Json, Request
from registry.gateway.protocols import fields, openai_values
from registry.gateway.protocols.base import Question, Writer, custom_input, json_text
from registry.gateway.protocols.conversation import read_conversation
from registry.gateway.protocols.response_format import read_format

_FIELDS = fields.COMMON.union(
    ("messages", "stream_options", "user", "safety_identifier", "response_format", "max_completion_tokens"),
    ("thinking", "reasoning"),
)


def read(request: Request, body: Json) -> Question:
    question = fields.begin_question(body, _FIELDS)
    question.user = body.get("user") or body.get("safety_identifier")
    fields.set_option(question, "max_tokens", body.get("max_completion_tokens"))
    fields.flag(fields.section(question, "stream_options", ("include_usage",)), "include_usage")
    reasoning = fields.section(question, "reasoning", ("effort", "max_tokens"))  # OpenRouter's.
    fields.set_option(question, "reasoning_effort", reasoning.get("effort"))
    fields.set_option(question, "reasoning_budget", reasoning.get("max_tokens"))
    fields.read_thinking(question)
    if (wanted := body.get("response_format")) is not None:
        question.schema = read_format("response_format", wanted)
    read_conversation(question, request, fields.objects(body, "messages"), "messages")
    return question


class ChatWriter(Writer):
    """Writes a chat completion, or its chunks."""

    _calls = 0

    def whole(self, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text, "refusal": answer.refusal}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            message["tool_calls"] = [self._call(c.id, c.name, json_text(c.arguments)) for c in answer.calls]
        if not answer.text and (answer.calls or answer.refusal):
            message["content"] = None
        completion = self._envelope("chat.completion", answer.model)
        completion["choices"] = [_last_choice(answer, "message", message)]
        completion["usage"] = _usage(answer)
        return answer.with_notes(completion)

    def begin(self, model: str) -> bytes:
        envelope = json.encode(self._envelope("chat.completion.chunk", model))
        self._opening = b'data: %b,"choices":[{"index":0,"delta":' % envelope[:-1]
        return self._chunk({"role": "assistant", "content": ""})

    def reasoning(self, piece: str) -> bytes:
        return self._chunk({"reasoning_content": piece})

    def text(self, piece: str) -> bytes:
        return self._chunk({"content": piece})

    def call(self, call_id: str, name: str, piece: str) -> bytes:
        self._calls += 1
        return self._chunk({"tool_calls": [{"index": self._calls - 1, **self._call(call_id, name, piece)}]})

    def arguments(self, piece: str) -> bytes:
        return self._chunk({"tool_calls": [{"index": self._calls - 1, "function": {"arguments": piece}}]})

    def end(self, answer: Answer) -> bytes:
        envelope = answer.with_notes(self._envelope("chat.completion.chunk", answer.model))
        delta: Json = {"refusal": answer.refusal} if answer.refusal else {}
        ending = _frame(envelope | {"choices": [_last_choice(answer, "delta", delta)]})
        if (self._question.body.get("stream_options") or {}).get("include_usage"):
            ending += _frame(envelope | {"choices": [], "usage": _usage(answer)})
        return ending + b"data: [DONE]\n\n"

    def error(self, error: ApiError) -> bytes:
        return _frame(openai_values.error_body(error))

    def _call(self, call_id: str, name: str, arguments: str) -> Json:
        tool = self._question.tool(name)
        if tool.kind == "custom":
            custom = {"name": tool.name, "input": custom_input(arguments)}
            return {"id": call_id, "type": "custom", "custom": custom}
        return {"id": call_id, "type": "function", "function": {"name": tool.name, "arguments": arguments}}

    def _envelope(self, kind: str, model: str) -> Json:
        return {
            "id": f"chatcmpl-{self._request.id}",
            "object": kind,
            "created": self._created,
            "model": model,
        }

    def _chunk(self, delta: Json) -> bytes:
        return b'%b%b,"finish_reason":null}]}\n\n' % (self._opening, json.encode(delta))


def _last_choice(answer: Answer, field: str, message: Json) -> Json:
    if answer.annotations and (cited := openai_values.url_citations(answer)):
        message["annotations"] = [{"type": "url_citation", "url_citation": each} for each in cited]
    logprobs = {"content": openai_values.logprobs(answer), "refusal": None} if answer.logprobs else None
    finish_reason = "stop" if answer.ending == "refusal" else answer.ending
    return {"index": 0, field: message, "logprobs": logprobs, "finish_reason": finish_reason}


def _usage(answer: Answer) -> Json:
    return openai_values.usage(answer, "prompt_tokens", "completion_tokens")


def _frame(value: Json) -> bytes:
    return b"data: %b\n\n" % json.encode(value)
