"""Finds the outermost JSON values in a model's text, in one pass, and mends only their punctuation."""

from __future__ import annotations

import json
import math
import re
from typing import Any, NamedTuple

from registry.core.errors import InvalidOutputError
from registry.providers.common.wire import MAX_JSON_DEPTH

MAX_SPANS = 1000
MAX_OPEN_BRACKETS = 250_000

_NEARBY = 200
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_SINGLE_QUOTED = r"(?<=[\s{\[,:])'(?:[^'\\\n]++|\\.)*+'"
_COMMENT = r"(?<!:)//[^\n]*+|/\*(?:.*?\*/|.*)"
_BRACKET = re.compile(r"[{}\[\]]")
_NEXT_BRACKET = re.compile(
    rf"""(?:[^"'/{{}}\[\]]++|{_STRING}|{_SINGLE_QUOTED}|{_COMMENT}|['/])*+([{{}}\[\]])""", re.DOTALL
)
_OPENS_JSON = re.compile(r"""\{\s*+(?:["'“]|/[/*]|[\w-]++\s*+:|\Z)|\[\s*+(?:["{\[]|\Z)""")
# `{}` and `[1]` are as likely to be code or a citation, so they count only where they stand apart.
_MAY_OPEN_JSON = re.compile(r"\{\s*+\}|\[\s*+(?:[-\d'\]]|true|false|null)")
_SETS_APART = re.compile(r"(?:\A|[\n:`]|```\w+)[ \t*]*\Z")
_WORD_FOLLOWS = re.compile(r":?[ \t]*\w|\(")
_AFTER_KEY = re.compile(r'(?:\A|[\n,])\s*"[^"\n]*"\s*:\s*\Z')
_MEMBERS_FOLLOW = re.compile(rf"\s*+(?:,\s*+{_STRING}\s*+:|\])")
_LATEX_ARGUMENT = re.compile(r"""(?<=[a-zA-Z])\{(?!\s*+["'][^"'\n]*+["']\s*+:)""")
_LATEX_COMMAND = re.compile(r"\\[a-zA-Z]+\Z")

_LOOSE_TOKEN = re.compile(rf"{_STRING}|{_SINGLE_QUOTED}|{_COMMENT}|[A-Za-z_]\w*+(?:\s*+:)?", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[}}\]])", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Span(NamedTuple):
    """Where one JSON value lies in a text."""

    start: int
    end: int
    whole: bool = True
    """False for a piece of something larger that is not JSON."""


def find_spans(text: str) -> list[Span]:
    """Finds each outermost value. Raises if the text stops inside one, as earlier ones may be drafts."""
    spans: list[Span] = []
    # For each bracket open in prose, how many spans came before it; -1 for a LaTeX command's.
    braces: list[int] = []
    squares: list[int] = []
    position = 0
    while bracket := _BRACKET.search(text, position):
        start, position = bracket.span()
        is_brace = bracket[0] in "{}"
        unclosed = braces if is_brace else squares
        if bracket[0] in "}]":
            # A brace that closes nothing shows that the last value was a piece of something larger.
            first_inside = unclosed.pop() if unclosed else len(spans) - 1 if is_brace else -1
            if 0 <= first_inside < len(spans):
                spans[first_inside:] = [Span(spans[first_inside].start, position, whole=False)]
            continue
        before = text[max(0, start - _NEARBY) : start]
        is_latex = _LATEX_ARGUMENT.match(text, start) and _LATEX_COMMAND.search(before[-20:])
        is_sure = _OPENS_JSON.match(text, start)
        if is_latex or not (is_sure or (_MAY_OPEN_JSON.match(text, start) and _SETS_APART.search(before))):
            unclosed.append(-1 if is_latex else len(spans))
            if len(unclosed) > MAX_OPEN_BRACKETS:
                raise InvalidOutputError(f"The answer leaves more than {MAX_OPEN_BRACKETS:,} brackets open.")
            continue
        position = _end_of_value(text, start)
        if is_sure or not _WORD_FOLLOWS.match(text, position):
            # The characters after which a value is a member of a bracket that is still open.
            leads_in = ":,=[{" if braces and braces[-1] >= 0 else ",[" if squares else ""
            is_member = before.rstrip().endswith(tuple(leads_in)) or _AFTER_KEY.search(before)
            spans.append(Span(start, position, not (is_member or _MEMBERS_FOLLOW.match(text, position))))
            if len(spans) > MAX_SPANS:
                raise InvalidOutputError(f"The answer holds more than {MAX_SPANS:,} JSON values. Give one.")
    return spans


def parse(text: str) -> Any:
    """Strict JSON. Raises `ValueError`, whose message quotes nothing."""
    return _DECODER.decode(text)


def repair(text: str) -> str:
    """Mends quotes, comments, trailing commas and Python's words. No value is added, dropped or changed."""
    return _TRAILING_COMMA.sub(r"\1", _LOOSE_TOKEN.sub(_mend_token, text))


def _end_of_value(text: str, start: int) -> int:
    depth, position = 1, start + 1
    while depth:
        bracket = _NEXT_BRACKET.match(text, position)
        if bracket is None:
            raise InvalidOutputError("The JSON is incomplete: a bracket or a string is never closed.")
        position = bracket.end()
        depth += 1 if bracket[1] in "{[" else -1
        if depth > MAX_JSON_DEPTH:
            raise InvalidOutputError(f"The JSON is nested more than {MAX_JSON_DEPTH} levels deep.")
    return position


def _mend_token(match: re.Match[str]) -> str:
    token = match[0]
    if token[0] == "/":
        # `// ... more` stands for values that were left out, so it stays and fails the parse.
        return token if "..." in token or "…" in token else " "
    if token[0] == "'":
        inner = re.sub(r'\\.|"', lambda found: {"\\'": "'", '"': '\\"'}.get(found[0], found[0]), token[1:-1])
        token = f'"{inner}"'
    if token[0] == '"':
        return token.replace("\n", "\\n").replace("\r", "\\r").replace("\t", "\\t")
    return f'"{token[:-1].rstrip()}":' if token[-1] == ":" else _PYTHON_WORDS.get(token, token)


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError("a number is not finite")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key is repeated")
    return members


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, object_pairs_hook=_without_repeats)
