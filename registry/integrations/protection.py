"""Takes a call's protection through a framework: into its history, and into the tools that it runs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET, UnsetType, structs

from registry.core.context import ExecutionContext
from registry.core.messages import Message
from registry.core.protection import CarriedProtection, read_protection
from registry.core.reply import Reply
from registry.privacy.inheritance import TOOLS_CALLER, inheriting, tools_caller

PROTECTION = "modelregProtection"
"""The detail that holds an answer's marks. It is a list, since LangChain joins those of a stream's chunks."""

T = TypeVar("T")


class Latest(OrderedDict[bytes, T]):
    """The values that were last put in, by a digest. Threads may share it."""

    def __init__(self, most: int) -> None:
        self._most = most

    def put(self, key: bytes, value: T) -> None:
        self[key] = value
        with suppress(KeyError):  # Another thread may be trimming too.
            self.move_to_end(key)
            while len(self) > self._most:
                self.popitem(last=False)


_callers = Latest[ExecutionContext](4096)


def written_mark(mark: CarriedProtection | UnsetType) -> dict[str, Any]:
    """The detail for an answer, as plain JSON. An unprotected answer has none."""
    return {} if mark is UNSET else {PROTECTION: [msgspec.json.decode(msgspec.json.encode(mark))]}


def marked(message: Message, details: Mapping[str, Any] | None) -> Message:
    """The message, with the protection that its framework has kept in `details`."""
    return structs.replace(message, protection=joined(marks)) if (marks := _marks(details)) else message


def joined(marks: Collection[CarriedProtection]) -> CarriedProtection:
    rules = dict.fromkeys(rule for mark in marks for rule in mark.rules)
    identifiers = dict.fromkeys(text for mark in marks for text in mark.identifiers)
    return CarriedProtection(1, tuple(rules), tuple(identifiers))


def remember_tool_calls(reply: Reply[Any], context: ExecutionContext) -> None:
    """Keeps the context for the tools that this reply calls, since a framework passes them none."""
    for call in reply.tool_calls:
        _callers.put(_key(call.id, call.name, call.arguments), tools_caller(context, reply))


def caller_of(
    call_id: str, name: str, arguments: Any, details: Mapping[str, Any] | None
) -> ExecutionContext | None:
    """The context of the call that asked for this tool. The answer's `details` outlast a restart."""
    caller, marks = _callers.get(_key(call_id, name, arguments)), _marks(details)
    return inheriting(caller or ExecutionContext(), marks, TOOLS_CALLER) if marks else caller


def _marks(details: Mapping[str, Any] | None) -> list[CarriedProtection]:
    if not details or PROTECTION not in details:
        return []
    written = details[PROTECTION]
    return list(map(read_protection, written if isinstance(written, list | tuple) else [written]))


def _key(call_id: str, name: str, arguments: Any) -> bytes:
    """An ID alone will not do: some servers number their calls from 0 in each conversation."""
    return sha256(msgspec.json.encode((call_id, name, arguments), enc_hook=repr, order="sorted")).digest()
