"""Reads the replies of Ollama's chat API, whose stream is one JSON object a line."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct

from registry.providers.common.assembly import Ending
from registry.providers.common.failures import error_in_success
from registry.providers.common.framing import JsonLines
from registry.providers.common.logprobs import Logprob, token_logprobs
from registry.providers.common.reader import Reader
from registry.providers.common.wire import decoder


class _Function(Struct, gc=False):
    name: str = ""
    arguments: Any = None


class _Call(Struct, gc=False):
    function: _Function
    id: str | None = None


class _Message(Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None


class _Line(Struct, gc=False):
    message: _Message | None = None
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    logprobs: list[Logprob] | None = None
    error: Any = None


_LINE = decoder(_Line)


class OllamaReader(Reader):
    """Reads one reply of Ollama's chat API."""

    framing = JsonLines
    endings: ClassVar[Mapping[str, Ending]] = {"stop": "stop", "length": "length"}
    keeps_reasoning = True

    def read_event(self, data: bytes) -> None:
        line = self.decode(_LINE, data)
        if line.error or not (line.message or line.done):
            raise error_in_success(data)
        if line.done:
            self.done = True
            self.end(line.done_reason or "stop")
        if message := line.message:
            if message.thinking:
                self.add_reasoning(message.thinking)
            self.add_text(message.content or "")
            for call in message.tool_calls or ():
                self.add_call(call.id or "", call.function.name, call.function.arguments)
        if line.logprobs:
            self.add_logprobs(token_logprobs(line.logprobs))
        # Ollama leaves out a count of zero.
        if line.eval_count is not None or line.prompt_eval_count is not None:
            self.set_usage(line.prompt_eval_count or 0, line.eval_count or 0)

    def read_whole(self, data: bytes) -> bool:
        self.read_event(data)
        return self.done
