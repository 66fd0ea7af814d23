"""Takes a call's protection into the next turn of a conversation that is held with the SDK.

A whole answer carries its mark as a field, which lasts through JSON. But most programs, and all that stream,
build the next turn from the answer's text. So protected answers are also remembered, by a digest.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import UNSET, UnsetType, json, structs

from registry.core.messages import Message, marks_of
from registry.core.protection import CarriedProtection, CarriedRule, read_protection
from registry.core.reply import Reply
from registry.integrations.protection import Latest, joined
from registry.output.structured import bare_text

Memory = Latest[CarriedProtection]

_FIELD = "protection"
_MAX_REMEMBERED = 50_000
_LOCAL_ONLY = CarriedProtection(1, (CarriedRule(local_only=True),))
_memories: WeakKeyDictionary[object, Memory] = WeakKeyDictionary()


def memory_of(container: object) -> Memory:
    """All of a container's clients share one, since a program may make a client for each request."""
    return _memories.setdefault(container, Latest(_MAX_REMEMBERED))


class MarkedHistory:
    """Reads the marks of one request's earlier answers, and keeps that of its own."""

    _question = ""
    _mark: CarriedProtection | UnsetType = UNSET
    _may_show_mark = True

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def marked(self, messages: Sequence[Message], body: dict[str, Any]) -> Sequence[Message]:
        items = body["input"] if isinstance(body.get("input"), list) else ()
        given = {*marks_of(messages), *(read_protection(each[_FIELD]) for each in items if each.get(_FIELD))}
        recalled = set(self._recall(messages))
        # An answer that only looks the same may be somebody else's, whose identifiers a mark would show.
        self._may_show_mark = recalled <= given
        if not (given or recalled):
            return messages
        return [*messages[:-1], structs.replace(messages[-1], protection=joined([*given, *recalled]))]

    def remember(self, reply: Reply[Any]) -> None:
        self._mark = mark = (answer := reply.messages[-1]).protection
        if mark is UNSET:
            return
        for key in self._keys(answer, bare_text(reply)):
            # Two conversations with the same turn can't be told apart.
            self._memory.put(key, mark if self._memory.get(key, mark) == mark else _LOCAL_ONLY)

    def with_mark(self, body: bytes) -> bytes:
        """A whole answer, with the mark on its message or on each of its items."""
        if self._mark is UNSET or not self._may_show_mark:
            return body
        answer = json.decode(body)
        for item in answer.get("output") or [choice["message"] for choice in answer.get("choices", ())]:
            item[_FIELD] = self._mark
        return json.encode(answer)

    def _recall(self, messages: Sequence[Message]) -> Iterator[CarriedProtection]:
        for message in messages:
            if message.role == "user":
                self._question = message.text
            elif message.role == "assistant" and self._memory:
                yield from filter(None, map(self._memory.get, self._keys(message, message.text)))

    def _keys(self, answer: Message, text: str) -> list[bytes]:
        """Each holds the question too, since an answer such as "Yes" may be any conversation's."""
        said = [text.strip(), *(f"{call.id} {call.name}" for call in answer.tool_calls)]
        question = sha256(self._question.encode(errors="replace")).digest()
        return [sha256(question + each.encode(errors="replace")).digest() for each in said if each]
