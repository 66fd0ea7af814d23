"""Whether an answer in prose states a given text or number. `None` means that its words leave that open."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from registry.cli.compare.numbers import Number, numbers_in

_LETTERS = frozenset("abcdefghij")
_PAIRS = (frozenset(("yes", "no")), frozenset(("true", "false")))
_REACH = 40
"""How far before a mention its cue is looked for, in characters."""

_MARKS = r"""[\s*_`'"“‘($\[]*"""
_ANNOUNCES = (
    r"(?:\b(?:answer|verdict|conclusion|classification|label|(?:correct|right|best) (?:option|choice))"
    r"[*_]*(?: is:?| would be|:| =)|정답[은:]|####|\\boxed\{)"
)
_ANNOUNCEMENT = re.compile(_ANNOUNCES)
_ANNOUNCED = re.compile(rf"{_ANNOUNCES}{_MARKS}(?:(?:option|choice) {_MARKS})?\Z")
_DENIED_BEFORE = re.compile(
    r"(?:\b(?:not|never|non|neither|nor|cannot|rather than|instead of|unlike|rules? out)"
    rf"|\bno (?:sign|evidence)s? of|n['’]t)[ *-]+(?:(?:an?|the|be|option) )?{_MARKS}\Z"
)
_DENIED_AFTER = re.compile(
    r"""[*_`'")]*(?: (?:is|was|would be|are)(?: wrong| incorrect| false| unlikely| ruled out|n['’]t| not)\b"""
    r"|[이가은는]? ?아[니닙닌님])"
)
_ONE_OF_SEVERAL = re.compile(r"""[*_`'")]*,? or\b""")
_QUALIFIED = re.compile(
    rf"(?:\b(?:or|than|at least|at most|under|over|between \S+ and) |[<>≤≥√^] ?){_MARKS}\Z"
    r"|(?:\b(?:no|not|never|without|whether|unlikely)\b|n['’]t)(?:(?!\bbut\b)[^.,;:!?\n=])*\Z"
)
"""A bound, or a negation earlier in the clause, which may or may not be about the mention."""
_SECOND_THOUGHT = re.compile(r"\b(?:wait|actually|on reflection|correction)\b")
_CONCLUDES = re.compile(r"\b(?:so|thus|hence|therefore|total|finally)\b")
_CLAUSE_END = re.compile(r"""[*_`'"”’]*(?:[.,:;!)\]}\n]| [-–(]| ?—|\Z)""")
_VERDICT_GOES_ON = re.compile(r" (?:it|i|he|she|they|we|you|this|that|there|the|because|since|is|or|and)\b")
_IS_A_CHOICE = re.compile(r" (?:is|was|seems|or|and|because|since)\b|[^ '’]")
_GOES_ON = re.compile(r" ?[-+*/×x÷=] ?\$?\d")
_SENTENCE_END = re.compile(r"[.!?](?:\s|\Z)|\n")
_RESULT = re.compile(rf"(?:[=≈:]|\b(?:is|are|was|be|makes?|equals?|gives?|gets?|leaves)){_MARKS}\Z")
_WORD_BEFORE = re.compile(r"[^\W_\u3040-\u9fff]")
_WORD_AFTER = re.compile(r"[a-z0-9+#]")
"""Korean may add an ending to a word."""


class _Mention(NamedTuple):
    value: object
    start: int
    end: int

    def follows(self, cue: re.Pattern[str], text: str) -> bool:
        return self.start > 0 and cue.search(text, max(self.start - _REACH, 0), self.start) is not None

    def is_denied(self, text: str) -> bool:
        return bool(_DENIED_AFTER.match(text, self.end)) or self.follows(_DENIED_BEFORE, text)

    def is_hedged(self, text: str) -> bool:
        return bool(_ONE_OF_SEVERAL.match(text, self.end)) or self.follows(_QUALIFIED, text)


def states_text(answer: str, wanted: str, labels: Collection[str]) -> bool | None:
    """Whether the answer states `wanted`, and none of the other `labels`. Both are in lower case."""
    text = answer.lower()
    choices = next((each for each in (*_PAIRS, _LETTERS) if wanted in each), frozenset())
    mentions = list(
        _mentions(answer if len(answer) == len(text) else text, text, {wanted, *choices, *labels})
    )
    if not mentions:
        # "Certainly." may mean yes, and an option may be spelt out.
        return None if choices and text else False
    if verdicts := _announced(mentions, text) | _opening(mentions, text):
        return _is_only(wanted, verdicts)
    denied = {each.value for each in mentions if each.is_denied(text)}
    stated = [each for each in mentions if not each.is_denied(text)]
    if not (verdict := _is_only(wanted, {each.value for each in stated})):
        return None if choices and not stated and wanted not in denied else verdict
    if wanted in denied or any(each.is_hedged(text) for each in stated):
        return None
    if announcement := _ANNOUNCEMENT.search(text):  # It may announce something that is no known label.
        end = _SENTENCE_END.search(text, announcement.end() + 1)
        if not any(
            announcement.end() <= each.start <= (end.start() if end else len(text)) for each in stated
        ):
            return None
    return True


def states_number(answer: str, wanted: Number) -> bool | None:
    text = answer.lower()
    mentions = [_Mention(*each) for each in numbers_in(text)]
    if all(each.value != wanted for each in mentions):
        return False
    if verdicts := _announced(mentions, text):
        return _is_only(wanted, verdicts)
    stated = [each for each in mentions if not each.is_denied(text)]
    if (verdict := _is_only(wanted, {each.value for each in stated})) is not None:
        return None if verdict and stated[-1].is_hedged(text) else verdict
    # Working ends with its result, but a remark may follow that.
    *_, before, last = stated
    is_result, sentence = last.follows(_RESULT, text), _SENTENCE_END.search(text, before.end, last.start)
    if last.value != wanted:
        return False if is_result and not sentence else None
    is_a_remark = (
        before.value != wanted and before.follows(_RESULT, text) and not _CONCLUDES.search(text, before.end)
    )
    return True if (is_result or (sentence and not is_a_remark)) and not last.is_hedged(text) else None


def _is_only(wanted: object, stated: Collection[object]) -> bool | None:
    return False if wanted not in stated else True if len(stated) == 1 else None


def _announced(mentions: list[_Mention], text: str) -> set[object]:
    """The values after words such as "the answer is"."""
    if not _ANNOUNCEMENT.search(text):
        return set()
    announced = [each for each in mentions if each.follows(_ANNOUNCED, text)]
    # The 17 of "Answer: 17 + 4 = 21" is only where the working starts.
    return {each.value for each in announced if not (each.is_hedged(text) or _GOES_ON.match(text, each.end))}


def _opening(mentions: list[_Mention], text: str) -> set[object]:
    """The label that opens an answer as its verdict, as in "No, because", if there is one."""
    first, *others = mentions
    if first.start or not _CLAUSE_END.match(text, first.end) or first.is_hedged(text):
        return set()
    mark = text[first.end : first.end + 1]
    lists_options = any(text[each.end : each.end + 2] == f"{mark} " and mark in ".)" for each in others)
    return set() if lists_options or (others and _SECOND_THOUGHT.search(text)) else {first.value}


def _mentions(answer: str, text: str, labels: Collection[str]) -> Iterator[_Mention]:
    """Each label as whole words. Of two that overlap, such as "not spam" and "spam", the longer counts."""
    found = []
    for label in labels:
        start = text.find(label)
        while start >= 0:
            found.append(_Mention(label, start, start + len(label)))
            start = text.find(label, start + 1)
    reached = 0
    for each in sorted(found, key=lambda each: (each.start, -each.end)):
        is_in_a_word = _WORD_AFTER.match(text, each.end) or (
            each.start and _WORD_BEFORE.match(text, each.start - 1)
        )
        if each.start >= reached and not is_in_a_word and not _is_plain_english(each, answer, text):
            reached = each.end
            yield each


def _is_plain_english(mention: _Mention, answer: str, text: str) -> bool:
    """True for the "no" of "no doubt", the "A" of "A hard one", and the "d" of "I'd"."""
    label, start, end = mention
    ends_a_clause = _CLAUSE_END.match(text, end)
    if end - start == 1 and answer[start].islower():
        return not (ends_a_clause and (start == 0 or mention.follows(_ANNOUNCED, text)))
    if label == "no":
        return not (ends_a_clause or _VERDICT_GOES_ON.match(text, end))
    may_be_a_word = label == "i" or (label == "a" and not text[max(start - 2, 0) : start].strip().isalpha())
    return may_be_a_word and not (ends_a_clause or _IS_A_CHOICE.match(text, end))
