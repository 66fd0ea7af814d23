"""Has a further attempt finish the text of a stream that broke off."""

from __future__ import annotations

from registry.core.errors import InvalidOutputError
from registry.core.messages import Message

_INSTRUCTION = (
    "Your answer above was cut off. Continue it from exactly where it stops, with a space first"
    " if one is due. Do not repeat any of it, and add no introduction."
)
_STARTED_OVER = "the continuation started over, in other words"
_LOOK_BACK = 1000
_SURELY_REPEATED = 12
_SURELY_STARTED_OVER = 40
_LONGEST_PREAMBLE = 400


def continuation_messages(shown: str, prefill: bool) -> tuple[Message, ...]:
    if not shown.strip():
        return ()
    # Anthropic refuses a prefill that ends in white space.
    return (
        (Message("assistant", shown.rstrip()),)
        if prefill
        else (Message("assistant", shown), Message("user", _INSTRUCTION))
    )


class OverlapTrimmer:
    """Holds new text back for as long as it may be a repeat of the old text's end, or of all of it."""

    def __init__(self, shown: str) -> None:
        self._kept = [shown]
        # A model that starts over may do so with the space that it was asked for.
        self._shown = " " + shown
        self._held = ""
        self._starts = [0, 1, *range(max(len(self._shown) - _LOOK_BACK, 2), len(self._shown))]
        """Where in the old text a repeat could have begun."""
        self._overlap = 0
        ending = shown[-_SURELY_STARTED_OVER:]
        self._ending = ending if len(ending) == _SURELY_STARTED_OVER and shown.count(ending) == 1 else ""
        """Where this comes again soon, the model has started over after some words of its own."""

    @property
    def text(self) -> str:
        """The old text, and all that was let through."""
        return "".join(self._kept)

    def feed(self, text: str) -> str:
        if self._starts:
            text = self._hold(text)
        if self._ending and text:
            self._watch_for_ending(text)
        self._kept.append(text)
        return text

    def finish(self, is_cut: bool, calls_tools: bool = False) -> str:
        """What was still held back. Raises where the new answer adds nothing to the old text."""
        rest = self._held[self._overlap :] if self._starts else ""
        # A short ending may well occur in the old text too.
        if rest and (
            is_cut or len(rest.strip()) >= _SURELY_REPEATED or (self._starts[0] < 2 and self._has_word(rest))
        ):
            rest = ""
        self._kept.append(rest)
        if not (calls_tools or any(map(str.strip, self._kept[1:]))):
            raise InvalidOutputError("the continuation added nothing to the text that was shown")
        return rest

    def _hold(self, text: str) -> str:
        shown, offset = self._shown, len(self._held)
        self._held += text
        still_open = []
        for start in self._starts:
            if text.startswith(shown[start + offset : start + offset + len(text)]):
                if start + len(self._held) < len(shown):
                    still_open.append(start)
                elif self._is_repeat(start):
                    self._overlap = max(self._overlap, len(shown) - start)
        self._starts = still_open
        if still_open:
            return ""
        opening = self._held.lstrip()[:_SURELY_STARTED_OVER]
        if not self._overlap and len(opening) == _SURELY_STARTED_OVER and shown.lstrip().startswith(opening):
            raise InvalidOutputError(_STARTED_OVER)
        return self._held[self._overlap :]

    def _watch_for_ending(self, text: str) -> None:
        let_through = "".join(self._kept[1:])
        if self._overlap or len(let_through) > _LONGEST_PREAMBLE:
            self._ending = ""
        elif self._ending in let_through + text[:_LONGEST_PREAMBLE]:
            error = InvalidOutputError(_STARTED_OVER)
            # What the caller has seen of it is no text for another model to finish.
            error.retryable = not let_through.strip()
            raise error

    def _is_repeat(self, start: int) -> bool:
        """True if a match is no chance, as `10` + `0` may be: it is long, white space or whole words."""
        overlap = self._shown[start:]
        if start < 2:  # All of the old text, however short.
            if overlap.strip().isdigit():
                raise InvalidOutputError("the continuation may have started over, in the middle of a number")
            return True
        if overlap.isspace() or len(overlap) >= _SURELY_REPEATED:
            return True
        return (overlap[0].isspace() or self._shown[start - 1].isspace()) and self._has_word(overlap)

    @staticmethod
    def _has_word(text: str) -> bool:
        return sum(map(str.isalpha, text)) >= 2
