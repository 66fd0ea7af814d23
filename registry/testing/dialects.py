"""Writes an answer as an OpenAI-compatible server or as Ollama would."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from math import log
from typing import Any

from registry.testing.faults import Act


def words(text: str) -> list[str]:
    return re.findall(r"\s*\S+|\s+", text)


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def _vector(text: str, dimensions: int | None) -> list[float]:
    return [float(len(text)), *[1.0] * ((dimensions or 3) - 1)]


def _logprobs(act: Act) -> list[dict[str, Any]] | None:
    return [{"token": "answer", "logprob": log(act.confidence)}] if act.confidence else None


class OpenAiDialect:
    """Words a stand-in's replies as OpenAI does."""

    stream_type = "text/event-stream"
    keep_alive = b": keep-alive\n\n"
    failure = _json({"error": {"message": "overloaded", "type": "server_error"}})

    def frame(self, data: bytes) -> bytes:
        return b"data: " + data + b"\n\n"

    def whole(self, act: Act, text: str) -> bytes:
        message = {"role": "assistant", "content": text, "reasoning_content": act.reasoning or None}
        choice = {"index": 0, "message": message | self._calls(act), "finish_reason": self._finish(act)}
        choice["logprobs"] = _logprobs(act) and {"content": _logprobs(act)}
        return _json({"object": "chat.completion", "choices": [choice], **self._usage(act)})

    def opening(self, act: Act) -> list[bytes]:
        thinking = [self._chunk({"reasoning_content": word}) for word in words(act.reasoning)]
        return [self._chunk({"role": "assistant", "content": ""}), *thinking]

    def word(self, word: str) -> bytes:
        return self._chunk({"content": word})

    def ending(self, act: Act) -> list[bytes]:
        usage = self.frame(_json({"choices": [], **self._usage(act)}))
        last = {"index": 0, "delta": self._calls(act), "finish_reason": self._finish(act)}
        last["logprobs"] = _logprobs(act) and {"content": _logprobs(act)}
        return [self.frame(_json({"choices": [last]})), usage, self.frame(b"[DONE]")]

    def models(self, names: Sequence[str], in_cloud: Collection[str]) -> bytes:
        return _json({"object": "list", "data": [{"id": name, "object": "model"} for name in names]})

    def embeddings(self, texts: Sequence[str], dimensions: int | None) -> bytes:
        data = [{"index": n, "embedding": _vector(text, dimensions)} for n, text in enumerate(texts)]
        return _json({"data": data, "usage": {"prompt_tokens": len(texts), "total_tokens": len(texts)}})

    def _chunk(self, delta: dict[str, Any]) -> bytes:
        return self.frame(_json({"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}))

    def _calls(self, act: Act) -> dict[str, Any]:
        functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in act.tool_calls]
        calls = [
            {"index": n, "id": f"call_{n}", "type": "function", "function": f}
            for n, f in enumerate(functions)
        ]
        return {"tool_calls": calls} if calls else {}

    def _finish(self, act: Act) -> str:
        return "tool_calls" if act.tool_calls else act.finish_reason

    def _usage(self, act: Act) -> dict[str, Any]:
        return (
            {"usage": {"prompt_tokens": act.usage[0], "completion_tokens": act.usage[1]}} if act.usage else {}
        )


class ResponsesDialect(OpenAiDialect):
    """Words a stand-in's replies as OpenAI's Responses API does."""

    def whole(self, act: Act, text: str) -> bytes:
        return _json(self._response(act, text))

    def opening(self, act: Act) -> list[bytes]:
        thinking = [self._delta("reasoning_summary_text", 0, word) for word in words(act.reasoning)]
        return [self.frame(_json({"type": "response.created"})), *thinking]

    def word(self, word: str) -> bytes:
        return self._delta("output_text", 1, word)

    def ending(self, act: Act) -> list[bytes]:
        response = self._response(act, "")
        return [self.frame(_json({"type": f"response.{response['status']}", "response": response}))]

    def _delta(self, kind: str, index: int, text: str) -> bytes:
        return self.frame(_json({"type": f"response.{kind}.delta", "output_index": index, "delta": text}))

    def _response(self, act: Act, text: str) -> dict[str, Any]:
        output = [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": act.reasoning}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]},
            *(
                {"type": "function_call", "call_id": call["id"], **call["function"]}
                for call in self._calls(act).get("tool_calls", ())
            ),
        ]
        reason = {"stop": None, "length": "max_output_tokens"}.get(act.finish_reason, act.finish_reason)
        return {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": output,
            "usage": act.usage and {"input_tokens": act.usage[0], "output_tokens": act.usage[1]},
        }


class OllamaDialect:
    """Words a stand-in's replies as Ollama does."""

    stream_type = "application/x-ndjson"
    keep_alive = b"\n"
    failure = _json({"error": "the model runner stopped"})

    def frame(self, data: bytes) -> bytes:
        return data + b"\n"

    def whole(self, act: Act, text: str) -> bytes:
        return self._last(act, {"content": text, "thinking": act.reasoning})

    def opening(self, act: Act) -> list[bytes]:
        return [self._line({"content": "", "thinking": word}) for word in words(act.reasoning)]

    def word(self, word: str) -> bytes:
        return self._line({"content": word})

    def ending(self, act: Act) -> list[bytes]:
        return [self.frame(self._last(act, {"content": ""}))]

    def models(self, names: Sequence[str], in_cloud: Collection[str]) -> bytes:
        hosts = {name: {"remote_host": "https://cloud.example"} for name in in_cloud}
        return _json({"models": [{"name": name, "model": name, **hosts.get(name, {})} for name in names]})

    def embeddings(self, texts: Sequence[str], dimensions: int | None) -> bytes:
        return _json(
            {"embeddings": [_vector(text, dimensions) for text in texts], "prompt_eval_count": len(texts)}
        )

    def _line(self, message: dict[str, Any]) -> bytes:
        return self.frame(_json({"message": {"role": "assistant", **message}, "done": False}))

    def _last(self, act: Act, message: dict[str, Any]) -> bytes:
        calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in act.tool_calls]
        usage = {"prompt_eval_count": act.usage[0], "eval_count": act.usage[1]} if act.usage else {}
        message = {"role": "assistant", **message, "tool_calls": calls}
        scores = {"logprobs": _logprobs(act)} if act.confidence else {}
        return _json({"message": message, **scores, "done": True, "done_reason": act.finish_reason, **usage})
