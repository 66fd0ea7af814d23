"""Token counts without a tokenizer: a rough guess, and bounds that no tokenizer passes."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from registry.core.reply import Completion
from registry.core.request import ChatRequest

_FRAME_TOKENS = 64
_MESSAGE_FRAME_TOKENS = 8
_TOOL_PREAMBLE_TOKENS = 1000
_MOST_IMAGE_TOKENS = 50_000
"""gpt-4o-mini counts the most: 2,833 tokens and 5,667 for each of up to eight tiles."""
_USUAL_IMAGE_TOKENS = 1000


class Size(Struct, frozen=True):
    """The size of a text, and the token counts that follow from it."""

    utf8_bytes: int
    overhead_tokens: int = 0
    images: int = 0

    @property
    def at_most(self) -> int:
        """No token is shorter than a byte."""
        return self.utf8_bytes + self.overhead_tokens + self.images * _MOST_IMAGE_TOKENS

    @property
    def about(self) -> int:
        return -(-self.utf8_bytes // 4) + self.images * _USUAL_IMAGE_TOKENS

    @property
    def at_least(self) -> int:
        """Ordinary text in any language has fewer than eight bytes a token."""
        return self.utf8_bytes // 8


def utf8_length(texts: Iterable[str]) -> int:
    return sum([len(text) if text.isascii() else len(text.encode(errors="replace")) for text in texts])


def request_size(request: ChatRequest) -> Size:
    messages = request.messages
    size = utf8_length([message.text for message in messages])
    overhead = _FRAME_TOKENS + _MESSAGE_FRAME_TOKENS * len(messages)
    extras = [(each.tool_calls, each.thoughts) for each in messages if each.tool_calls or each.thoughts]
    if extras or request.tools or request.output:
        size += len(msgspec.json.encode((extras, request.tools, request.output)))
        overhead += _TOOL_PREAMBLE_TOKENS
    return Size(size, overhead, sum([len(message.images) for message in messages]))


def answer_size(completion: Completion) -> Size:
    calls = len(msgspec.json.encode(completion.tool_calls)) if completion.tool_calls else 0
    return Size(utf8_length((completion.text, completion.reasoning)) + calls, _MESSAGE_FRAME_TOKENS)
