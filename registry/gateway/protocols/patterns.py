"""Tells the regular expressions that Python matches in linear time from those that may take for ever."""

from __future__ import annotations

import re

_MAX_CHARACTERS = 256
_UNBOUNDED = 1000
_MAX_WAYS = 16 * _UNBOUNDED
"""Room for one unbounded repeat and a few options, and never for two such repeats."""
_TOKEN = re.compile(
    r"(?P<repeat>(?:[*+?]|\{(?P<least>\d*)(?:,(?P<most>\d*))?\})\??)"
    r"|\[\^?\]?(?:\\.|[^\]\\])*+\]|\\.|\(\?:|\(\?|.",
    re.DOTALL,
)


def is_cheap(pattern: str) -> bool:
    """Counts, from above, the ways in which a backtracking matcher can try it."""
    if len(pattern) > _MAX_CHARACTERS:
        return False
    groups = [[1]]  # For each open group, the ways of each of its alternatives.
    previous = ""
    for token in _TOKEN.finditer(pattern):
        text = token[0]
        if text == "(?" or (text[0] == "\\" and text[1:].isdigit()):
            return False
        if token["repeat"]:
            if previous == ")" and text[0] != "?":
                return False
            groups[-1][-1] *= _ways(token)
        elif text in ("(", "(?:"):
            groups.append([1])
        elif text == ")" and len(groups) > 1:
            inner = sum(groups.pop())
            groups[-1][-1] *= inner
        elif text == "|":
            groups[-1].append(1)
        previous = text
    is_anchored = pattern.startswith("^") and len(groups[0]) == 1
    return sum(groups[0]) * (1 if is_anchored else _UNBOUNDED) <= _MAX_WAYS


def _ways(repeat: re.Match[str]) -> int:
    if repeat[0][0] != "{":
        return 2 if repeat[0][0] == "?" else _UNBOUNDED
    least = int(repeat["least"] or 0)
    most = least if repeat["most"] is None else int(repeat["most"] or _UNBOUNDED)
    return _UNBOUNDED if most > _MAX_CHARACTERS else max(most - least, 0) + 1
