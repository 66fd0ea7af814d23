"""The answer that a reasoning model marks in prose: `Final Answer: X`, `\\boxed{X}` or `**X**`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from registry.core.errors import InvalidOutputError

_MARKED = re.compile(
    r"final\ answer(?:[*_ ]{0,4}(?:\ is)?[*_ ]{0,4}[:：][*_]{0,2}|\ is\b|[*_ ]{0,4}\r?\n)\s*+([^\n]*+)",
    re.IGNORECASE,
)
_POINTS_ELSEWHERE = re.compile(r"^```|^\W*\[|\{|:[\s*]*$|\b(?:above|below)\W*$")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]++|\{[^{}]*+\})*+)\}")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*+)\}")
_BOLD = re.compile(r"\*\*([^*\n]{1,200}+)\*\*")
_INTRODUCES = re.compile(r"(?:\b(?:is|are|be|as)|[:=])[\s*]*\Z")
_ENDS_SENTENCE = re.compile(r"[ \t]*+(?:[.!](?!\S)|\r?\n|\Z)")
_DOUBTS = re.compile(
    r"\b(?:not|no|never|neither|cannot|unlikely|if|whether|either|or|than|rul\w+ out|exclud\w+)\b|n['’]t\b",
    re.IGNORECASE,
)
_DECORATION = ' \t\r*$`"“”'


def marked_answers(text: str) -> set[str]:
    """Each different answer that the text calls final. One written as JSON is left to the scan."""
    boxes = _BOXED.findall(text)
    if len(boxes) < text.count("\\boxed{"):
        raise InvalidOutputError(
            "The final answer's box is incomplete, or too deeply nested. Give plain JSON."
        )
    answers = [line for line in _MARKED.findall(text) if not _POINTS_ELSEWHERE.search(line)]
    answers += [_LATEX_TEXT.sub(r"\1", box) for box in boxes if not box.lstrip().startswith("{")]
    return {answer for answer in map(_plain, answers) if answer and answer not in ("\\[", "\\(")}


def bold_phrases(text: str, *, any_text_fits: bool) -> Iterator[tuple[str, bool]]:
    """Each bold phrase, and whether it reads as a conclusion rather than as a heading or a doubt."""
    end = len(text.rstrip().rstrip(".!"))
    for bold in _BOLD.finditer(text):
        if bold[1].rstrip().endswith(":") or text.startswith(":", bold.end()):
            continue
        sentence = re.split(r"[.!?]\s|\n", text[max(0, bold.start() - 200) : bold.start()])[-1]
        is_introduced = bool(_INTRODUCES.search(sentence)) or (not sentence.strip() and bold.end() >= end)
        is_last = bool(_ENDS_SENTENCE.match(text, bold.end()))
        # Where any text would validate, only the sentence tells an answer from mere emphasis.
        concludes = (is_introduced and is_last) if any_text_fits else (is_introduced or is_last)
        if concludes or not any_text_fits:
            yield _plain(bold[1]), concludes and not _DOUBTS.search(sentence)


def _plain(answer: str) -> str:
    return answer.strip(_DECORATION).removesuffix(".").strip(_DECORATION).replace("**", "")
