"""Has a second model finish the text that a first one broke off."""

from __future__ import annotations

from registry.core.messages import Message

_INSTRUCTION = (
    "Your answer above was cut off. Continue it from exactly where it stops, with a space first"
    " if one is due. Do not repeat any of it, and add no introduction."
)
_LOOK_BACK = 1000
_SURELY_REPEATED = 12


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
        self._shown = shown
        self._held = ""
        self._starts = [0, *range(max(len(shown) - _LOOK_BACK, 1), len(shown))]
        """Where in the old text a repeat could have begun."""
        self._overlap = 0

    def feed(self, text: str) -> str:
        if not self._starts:
            return text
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
        return "" if still_open else self.flush()

    def flush(self) -> str:
        held, self._held, self._starts = self._held, "", []
        return held[self._overlap :]

    def _is_repeat(self, start: int) -> bool:
        """A short match may be chance, as in `10` + `0`, unless it is white space or whole words."""
        overlap = self._shown[start:]
        if overlap.isspace() or len(overlap) >= _SURELY_REPEATED:
            return True
        starts_a_word = start == 0 or overlap[0].isspace() or self._shown[start - 1].isspace()
        return starts_a_word and sum(map(str.isalpha, overlap)) >= 2
