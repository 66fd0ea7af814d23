"""Puts tool calls together from fragments, however a server numbers them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from registry.core.errors import InvalidOutputError, ServerError
from registry.core.messages import ToolCall
from registry.providers.common.wire import (
    MAX_JSON_DEPTH,
    MAX_TOOL_CALLS,
    MAX_WRITTEN_MARKS,
    fix_surrogates,
    parse_arguments,
)

_PLACEHOLDER = re.compile(r"\A\s*(?:\{\s*\}\s*)+(?=\{)")
_EMPTY = re.compile(r"\s*(?:\{\s*(?:\}\s*)?)?")


@dataclass(slots=True)
class Draft:
    """A tool call whose pieces are still arriving."""

    id: str
    name: str
    place: int
    repeats_an_id: bool
    position: tuple[int, int] | None = None
    fragments: list[str] = field(default_factory=list)
    signature: str = ""
    named_again: bool = False
    checks_left: int = 8
    """Each check for wholeness reads all fragments, so their number is bounded."""
    is_empty: bool = True
    """Its arguments are at most `{}`, which some servers send before the real ones."""
    _shown: list[str] = field(default_factory=list)
    """The fragments that the caller has seen."""

    def add(self, text: str) -> None:
        if not self.is_empty:
            self.fragments.append(text)
            return
        text = _PLACEHOLDER.sub("", "".join(self.fragments) + text)
        self.is_empty = bool(_EMPTY.fullmatch(text))
        self.fragments = ["".join(text.split()) if self.is_empty else text]

    def replace(self, text: str) -> None:
        shown, text = "".join(self._shown), _PLACEHOLDER.sub("", text)
        self.is_empty = False
        if text.startswith(shown):
            self.fragments = [*self._shown, text[len(shown) :]]
        else:
            self.fragments, self._shown = [text], [shown]

    def take_unshown(self) -> str:
        unshown = self.fragments[len(self._shown) :]
        self._shown += unshown
        return "".join(unshown)

    def was_misshown(self, arguments: object) -> bool:
        """True if the caller has seen other arguments than these, the final ones."""
        seen = self._shown
        return bool(seen) and seen != self.fragments and parse_arguments("".join(seen)) != arguments

    def is_whole(self) -> bool:
        if not (self.checks_left and self.fragments and self.fragments[-1].rstrip().endswith("}")):
            return False
        self.checks_left -= 1
        return parse_arguments("".join(self.fragments)) is not None


class ToolCalls:
    """The tool calls of one reply, while they arrive."""

    def __init__(self) -> None:
        self.drafts: list[Draft] = []
        self._by_id: dict[str, Draft] = {}
        self._by_index: dict[int | None, Draft] = {}

    def open(self, call_id: str, name: str) -> Draft:
        if len(self.drafts) == MAX_TOOL_CALLS:
            raise ServerError(f"The reply is over the limit of {MAX_TOOL_CALLS} tool calls.")
        self.drafts.append(draft := Draft(call_id, name, len(self.drafts), call_id in self._by_id))
        if call_id:
            self._by_id[call_id] = draft
        return draft

    def add_fragment(self, index: int | None, call_id: str, name: str, arguments: str) -> Draft:
        draft = self._continued(index, call_id, name, arguments)
        if draft is None:
            draft = self.open(call_id, name)
        elif name == draft.name:
            draft.named_again = True
        elif name and draft.name and (draft.fragments or not draft.id):
            draft = self.open("", name)
        else:
            draft.name += name
        # Without IDs, a second call of the same tool shows only in that a second object starts.
        if draft.named_again and not draft.id and arguments.startswith("{") and draft.is_whole():
            draft = self.open("", draft.name)
        if arguments:
            draft.add(arguments)
        self._by_index[None] = draft
        if len(self._by_index) <= 2 * MAX_TOOL_CALLS:
            self._by_index[index] = draft
        return draft

    def at(self, index: int) -> Draft | None:
        return self._by_index.get(index)

    def _continued(self, index: int | None, call_id: str, name: str, arguments: str) -> Draft | None:
        here = self._by_index.get(index)
        if here is None and name and index is not None:
            return None
        if not call_id:
            return here or self._by_index.get(None)
        if known := (here if here and here.id == call_id else self._by_id.get(call_id)):
            return known
        # Some servers give each fragment a new ID. Only a name starts a call, though it may come late.
        if here is None and arguments and (last := self._by_index.get(None)) and not last.is_whole():
            here = last
        return here if here and here.name and not name and (arguments or not here.is_whole()) else None

    def made(self) -> list[Draft]:
        """Without those that were only an ID."""
        return [draft for draft in self.drafts if draft.name or draft.fragments] or self.drafts

    def id_of(self, draft: Draft, turn: int) -> str:
        """An ID that is missing or repeated is made from the call's place in the conversation."""
        if draft.id and not draft.repeats_an_id:
            return fix_surrogates(draft.id)
        call_id = f"call_{turn}_{draft.place}"
        while call_id in self._by_id:
            call_id += "x"
        return call_id

    def finish(self, draft: Draft, turn: int) -> ToolCall:
        if not (name := fix_surrogates(draft.name)):
            raise InvalidOutputError("The model made a tool call that names no tool.")
        arguments = parse_arguments("".join(draft.fragments).strip() or "{}")
        if arguments is None:
            raise InvalidOutputError(
                f"The arguments for the tool '{name[:64]}' are not one whole JSON object "
                f"of at most {MAX_JSON_DEPTH} levels and {MAX_WRITTEN_MARKS:,} commas and brackets."
            )
        if draft.was_misshown(arguments):
            raise InvalidOutputError(
                f"The server changed the arguments that it had streamed for '{name[:64]}'."
            )
        return ToolCall(self.id_of(draft, turn), name, arguments)
