"""Applies an operator's table of term replacements to the prompts of one runtime."""

from __future__ import annotations

import re
from collections.abc import Mapping

from msgspec import structs

from registry.core.messages import Message

_LATIN = "A-Za-z0-9_À-ɏ"


class SafeMode:
    """Whole words in any letter case, the longest term first, in one pass."""

    def __init__(self, replacements: Mapping[str, str]) -> None:
        terms = sorted(filter(str.strip, replacements), key=len, reverse=True)
        self._replacements = [replacements[term] for term in terms]
        groups = ("(" + r"\s+".join(map(re.escape, term.split())) + ")" for term in terms)
        # Only Latin letters end a word here: other scripts attach particles, or have no spaces at all.
        self._pattern = re.compile(f"(?<![{_LATIN}])(?:{'|'.join(groups) or '(?!)'})(?![{_LATIN}])", re.I)

    def apply(self, messages: tuple[Message, ...]) -> tuple[tuple[Message, ...], int]:
        """The messages to send, and how many terms were replaced in them."""
        count = 0

        def replacement(match: re.Match[str]) -> str:
            nonlocal count
            count += 1
            return self._replacements[(match.lastindex or 1) - 1]

        def rewritten(message: Message) -> Message:
            if isinstance(message.content, str):
                return structs.replace(message, content=self._pattern.sub(replacement, message.content))
            parts = (self._pattern.sub(replacement, p) if isinstance(p, str) else p for p in message.content)
            return structs.replace(message, content=tuple(parts))

        return tuple(map(rewritten, messages)), count
