"""Recovers the JSON that a model meant as its answer. Where that is in doubt it raises, and never guesses."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, Literal, NamedTuple, TypeVar, overload

from msgspec import Struct

from registry.core.errors import InvalidOutputError
from registry.core.request import OutputSpec
from registry.output.json_scan import MAX_SPANS, Span, find_spans, parse, repair
from registry.output.output_types import MismatchError, OutputType, output_type, words_in
from registry.providers.common.thinking import ThinkTags
from registry.providers.common.wire import MAX_ANSWER_BYTES

T = TypeVar("T")
Source = Literal["strict", "fence", "scan", "repair", "final_answer", "reasoning"]

_FENCE_BEFORE = re.compile(r"(?:```|~~~)\w*\s*\Z")
_OPEN_THINKING = re.compile(r"""(?<![`'"])<think>""")
_SCALAR = re.compile(r'"|[-\d]|true|false|null')
_MEANT_AS_JSON = re.compile(r"^[ \t]*+(?:\{|```json)", re.MULTILINE | re.IGNORECASE)
_MALFORMED = "The JSON is malformed: it is not one whole value."
_NO_JSON = "The answer holds no JSON. Reply with the JSON alone."
_UNFINISHED = "The answer stops inside its thinking."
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
_CLAUSE_END = re.compile(r"[.!?,;:]\s|\n")
_DECORATION = ' \t\r*$`"“”'


class Extracted(Struct, Generic[T], frozen=True):
    """A validated value that was found in an answer."""

    value: T
    source: Source
    """The stage that found it."""


class Found(NamedTuple):
    """A piece of an answer that may be its JSON, and the result of checking it."""

    text: str
    source: Source
    parsed: Any = None
    value: Any = None
    fault: str = ""
    feedback: str = ""


def output_spec(output: Any) -> OutputSpec:
    """The name and schema that a provider is given. Raises `InvalidRequestError` for an unusable `output`."""
    return output_type(output).spec


@overload
def extract_json(text: str, output: type[T], *, reasoning: str = "") -> Extracted[T]: ...
@overload
def extract_json(text: str, output: Any = dict, *, reasoning: str = "") -> Extracted[Any]: ...
def extract_json(text: str, output: Any = dict, *, reasoning: str = "") -> Extracted[Any]:
    """Finds and validates the JSON in `text`, or else at the end of its thinking.

    `output` is a pydantic model or other type, `dict` for any object, or a JSON Schema.
    Pass `reasoning` where the thinking is already apart from the text.
    `InvalidOutputError` says what is wrong without quoting the answer.
    """
    found = find_json(text, output, reasoning)
    return Extracted(found.value, found.source)


def find_json(text: str, output: Any, reasoning: str, can_ask_again: bool = False) -> Found:
    """As `extract_json`. With `can_ask_again`, it refuses prose even if the reasoning ends with the JSON."""
    wanted = output_type(output)
    if len(text) + len(reasoning) > MAX_ANSWER_BYTES:
        raise InvalidOutputError(f"The answer is over the limit of {MAX_ANSWER_BYTES >> 20} MiB.")
    body = text.removeprefix("\ufeff").strip()
    if not reasoning and "think>" in body:
        body, reasoning = _split_thinking(body)
    found = _from_body(body, wanted)
    if found is None and _MEANT_AS_JSON.search(body):
        raise InvalidOutputError(_MALFORMED)
    if found is None and not (body and can_ask_again):
        found = _from_thinking(reasoning, body, wanted)
    if found is None:
        raise InvalidOutputError(_NO_JSON)
    if found.fault:
        error = InvalidOutputError(found.fault)
        error.feedback = found.feedback
        raise error
    return found


def _split_thinking(text: str) -> tuple[str, str]:
    tags = ThinkTags(expected=False)
    tags.add_text(text, [])
    tags.close([], cut=False)
    body = "".join(tags.text).strip()
    if not body and not text.endswith("</think>"):
        raise InvalidOutputError(_UNFINISHED)
    return body, "".join(tags.reasoning)


def _from_body(body: str, wanted: OutputType) -> Found | None:
    if _is_scalar(body):
        return _judge(body, "strict", wanted)
    spans = find_spans(body)
    if spans == [Span(0, len(body))]:
        return _read(body, spans[0], wanted)
    starts, ends = [0, *(span.end for span in spans)], [*(span.start for span in spans), len(body)]
    prose = "{}".join(body[start:end] for start, end in zip(starts, ends, strict=True))
    if _OPEN_THINKING.search(prose, prose.rfind("</think>") + 1):
        raise InvalidOutputError(_UNFINISHED)
    found = _agreed([_read(body, span, wanted) for span in spans])
    if wanted.only_field is None or (found and found.fault):
        return found
    marked = _marked(prose, wanted)
    if found and marked and (marked.fault or marked.value != found.value):
        raise InvalidOutputError("The JSON and the final answer differ. Give one answer.")
    return found or marked or _emphasised(prose, wanted)


def _from_thinking(reasoning: str, answer: str, wanted: OutputType) -> Found | None:
    """The JSON that the reasoning concludes with. Any other may be a draft that the model rejected."""
    spans = find_spans(reasoning)
    if not spans or reasoning[spans[-1].end :].strip(" \t\r\n`~*."):
        return None
    lead_in = reasoning[max(0, spans[-1].start - 200) : spans[-1].start]
    found = _read(reasoning, spans[-1], wanted)
    if found.fault or _DOUBTS.search(_CLAUSE_END.split(lead_in)[-1]):
        return None
    # Prose that names a field, a choice or a number is an answer of its own, and must give the same values.
    said = words_in(answer)
    is_an_answer = said & wanted.vocabulary or any(map(str.isdigit, answer))
    return None if is_an_answer and words_in(found.parsed) - said else found._replace(source="reasoning")


def _agreed(candidates: list[Found]) -> Found | None:
    """The one value that the answer settles on, or the faulty one to complain of."""
    valid = [index for index, candidate in enumerate(candidates) if not candidate.fault]
    if not valid:
        return candidates[-1] if candidates else None
    last = candidates[valid[-1]]
    # As text, since in Python `true` equals `1`.
    if len(valid) > 1 and len({json.dumps(candidates[index].parsed, sort_keys=True) for index in valid}) > 1:
        raise InvalidOutputError("The answer holds different JSON values that all fit. Give one.")
    # A faulty second try at the same fields is a correction, which makes the valid one a draft.
    later = candidates[valid[-1] + 1 :]
    fields = set(last.parsed) if later and isinstance(last.parsed, dict) else set()
    for candidate in later:
        if candidate.text[0] == last.text[0] and (not fields or fields & _keys_in(candidate.text)):
            return candidate
    return last


def _keys_in(text: str) -> set[str]:
    return {
        quoted or bare for quoted, bare in re.findall(r"""["']([^"'\n]*+)["']\s*+:|\b(\w++)\s*+:""", text)
    }


def _read(text: str, span: Span, wanted: OutputType) -> Found:
    piece = text[span.start : span.end]
    if not span.whole:
        return Found(piece, "scan", fault=_MALFORMED)
    is_fenced = _FENCE_BEFORE.search(text[max(0, span.start - 40) : span.start])
    return _judge(piece, "strict" if len(piece) == len(text) else "fence" if is_fenced else "scan", wanted)


def _judge(text: str, source: Source, wanted: OutputType) -> Found:
    try:
        parsed = parse(text)
    except ValueError as error:
        try:
            parsed = parse(mended := repair(text))
        except ValueError:
            return Found(text, source, fault=f"The JSON is malformed: {error}.")
        text, source = mended, "repair"
    try:
        return Found(text, source, parsed, wanted.validate(parsed, text))
    except MismatchError as error:
        fault, feedback = (f"The JSON does not fit the schema: {each}." for each in (error, error.in_full))
        return Found(text, source, parsed, fault=fault, feedback=feedback)


def _marked(prose: str, wanted: OutputType) -> Found | None:
    answers = marked_answers(prose)
    if len(answers) > 1:
        raise InvalidOutputError("The answer gives different final answers. Give one.")
    return _as_field(answers.pop(), wanted) if answers else None


def _emphasised(prose: str, wanted: OutputType) -> Found | None:
    phrases: dict[str, bool] = {}
    for phrase, concludes in bold_phrases(prose, any_text_fits=wanted.takes_any_text):
        phrases[phrase] = concludes
        if len(phrases) > MAX_SPANS:
            raise InvalidOutputError("The answer holds no JSON, and too many bold phrases to choose from.")
    fitting = [
        (found, phrases[phrase]) for phrase in phrases if not (found := _as_field(phrase, wanted)).fault
    ]
    if len(fitting) > 1 or (fitting and not fitting[0][1]):
        raise InvalidOutputError("The answer holds no JSON, and does not settle on one value. Give one.")
    return fitting[0][0] if fitting else None


def _as_field(answer: str, wanted: OutputType) -> Found:
    """The answer as the one field's text or, failing that, as its number or boolean."""
    field = json.dumps(wanted.only_field)
    found = _judge(f"{{{field}: {json.dumps(answer)}}}", "final_answer", wanted)
    if found.fault and _is_scalar(literal := answer.lower()):
        return _judge(f"{{{field}: {literal}}}", "final_answer", wanted)
    return found


def _is_scalar(text: str) -> bool:
    if _SCALAR.match(text):
        with suppress(ValueError):
            parse(text)
            return True
    return False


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
