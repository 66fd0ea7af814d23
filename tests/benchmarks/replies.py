"""Replies with the fields that the real APIs send, as routes for the stub."""

from http import HTTPStatus

from tests.benchmarks import stub
from tests.benchmarks.scripts.clients import ANSWER, MODEL, MODELS

_ENVELOPE = {
    "id": "chatcmpl-0123456789abcdefghijklmnopqrs",
    "created": 1_750_000_000,
    "model": MODEL,
    "service_tier": "default",
    "system_fingerprint": "fp_0123456789",
}
_MESSAGE = {"id": "msg_0123456789abcdefghijklmn", "type": "message", "role": "assistant"}
_USAGE = {
    "prompt_tokens": 20,
    "completion_tokens": 12,
    "total_tokens": 32,
    "prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 0},
    "completion_tokens_details": {"reasoning_tokens": 0, "audio_tokens": 0},
}


def answer(text=ANSWER, delay=0, tool_calls=None):
    message = {"role": "assistant", "content": text, "refusal": None}
    if tool_calls:
        message["tool_calls"] = tool_calls
    choice = _choice("tool_calls" if tool_calls else "stop", message=message)
    body = {**_ENVELOPE, "object": "chat.completion", "choices": [choice], "usage": _USAGE}
    return stub.whole(body, delay=delay)


def stream(pieces, gap=0):
    envelope = {**_ENVELOPE, "object": "chat.completion.chunk"}
    choices = [
        _choice(None, delta={"role": "assistant", "content": ""}),
        *(_choice(None, delta={"content": piece}) for piece in pieces),
        _choice("stop", delta={}),
    ]
    events = [{**envelope, "choices": [choice]} for choice in choices]
    return stub.streamed([*events, {**envelope, "choices": [], "usage": _USAGE}], gap)


def answer_in(protocol):
    """The usual answer, in Chat Completions, the Responses API or Anthropic's Messages."""
    if protocol == "chat":
        return answer()
    if protocol == "responses":
        return response()
    message = {**_MESSAGE, "model": MODELS[protocol], "content": [{"type": "text", "text": ANSWER}]}
    usage = {"input_tokens": 20, "output_tokens": 12}
    return stub.whole({**message, "stop_reason": "end_turn", "stop_sequence": None, "usage": usage})


def response(text=ANSWER):
    return stub.whole(_response(text))


def response_stream(pieces):
    whole = _response("".join(pieces))
    [item] = whole["output"]
    [part] = item["content"]
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    events = [
        ("created", {"response": whole | {"status": "in_progress", "output": [], "usage": None}}),
        ("output_item.added", {"output_index": 0, "item": item | {"status": "in_progress", "content": []}}),
        ("content_part.added", place | {"part": part | {"text": ""}}),
        *(("output_text.delta", place | {"delta": piece, "logprobs": []}) for piece in pieces),
        ("output_text.done", place | {"text": part["text"], "logprobs": []}),
        ("content_part.done", place | {"part": part}),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": whole}),
    ]
    return stub.streamed(
        [{"type": f"response.{kind}", "sequence_number": n, **rest} for n, (kind, rest) in enumerate(events)],
        0,
    )


def failure():
    error = {"message": "The server had an error.", "type": "server_error", "param": None, "code": None}
    return stub.whole({"error": error}, HTTPStatus.INTERNAL_SERVER_ERROR)


def _choice(finish_reason, **content):
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _response(text):
    part = {"type": "output_text", "text": text, "annotations": []}
    message = {**_MESSAGE, "status": "completed", "content": [part]}
    usage = {"input_tokens": 20, "output_tokens": 12, "total_tokens": 32}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    body = {"id": "resp_0123456789abcdefghijklmn", "object": "response", "created_at": 1_750_000_000}
    return body | {
        "status": "completed",
        "model": MODEL,
        "output": [message],
        "error": None,
        "tools": [],
        "usage": usage,
    }
