"""Record, account, insurance, licence and passport numbers, and dates of birth.

They have no shape of their own, so by default only their label shows them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from registry.privacy.identifiers.dates import WHOLE_DATE
from registry.privacy.identifiers.numbers import UNIT
from registry.privacy.identifiers.spans import Span

_LABELS = {
    "record_number": (
        r"mrn|m\.r\.n|mr(?= ?#)|uhid|emr|ehr|csn|med(?:ical|\.)? rec(?:ord)?|nhs|(?:환자|(?<!주민)(?<!외국인)"
        r"(?<!주민\s)(?<!외국인\s)등록|차트|병록|병력|기록|진료|접수|처방전?|검체|식별) 번호",
        r"record|chart|patient|pt|hospital|encounter|admission|visit|accession|specimen|prescription|rx|case",
    ),
    "account_number": (r"acct|a/c|계좌|통장", r"account|routing"),
    "insurance_number": (
        r"medicare|medicaid|mbi|hicn|(?:보험증?|가입자|증권|증) 번호|건강보험증?",
        r"insurance|insurer|ins|policy|member(?:ship)?|subscriber|beneficiary|(?:health )?plan|claim|hmo"
        r"|group",
    ),
    "licence_number": (
        r"npi|dea|driv(?:er'?s?|ing) licen[cs]e|면허증?|차량 번호",
        r"licen[cs]e|lic|dl|certificate|plate",
    ),
    "passport_number": (r"passport|여권", r"travel document"),
}
"""For each kind: labels that say enough alone, and common words that need "number", "ID" or a long code."""
_BANK = r"(?:[가-힣A-Z]{1,8}(?:은행|뱅크|금고)|농협|수협|신협|우체국)"
_BIRTH = (
    r"dob|d\.o\.b|date of birth|birth (?:date|day)|born|생년월일|생일|출생일?|geburtsdatum|date de naissance"
    r"|fecha de nacimiento|data d[ei] nasci(?:mento|ta)|生年月日|出生日期|дата рождения"
)
_KIND = {
    f"{kind}{sure}": labels
    for kind, both in _LABELS.items()
    for sure, labels in zip(("", "_"), both, strict=True)
}
_LABEL = re.compile(
    r"(?=[a-z가-힣生出д])(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))(?:"
    + "|".join(f"(?P<{kind}>{labels})" for kind, labels in {"birth_date": _BIRTH, **_KIND}.items())
    .replace(" ?#", "\\s?#")
    .replace(" ", "[ _-]?")
    + r")(?-i:(?![a-z]))",
    re.I,
)
_MARKS = r"[\s:=#.,\"'*`|(>_\\-]"
_ASIDE = r"\([^()\d\n]{1,20}\)"
_TO_THE_CODE = re.compile(
    rf"(?:(?P<numbered>#|№|번호|(?:number|num|nbr|no|id|identifier|code)(?![a-z]{{2}}))|{_ASIDE}"
    rf"|(?![,.]\s){_MARKS}|(?<=no)\."
    rf"|(?<=acct)\.|(?<=ins|lic|rec|num)\.|(?:is|was|card|policy|member)\b|{_BANK}|[은는이가]|[가-힣]{{2}}"
    r"(?= \d\d-"
    rf"|\s\d{{3,6}}-)){{0,24}}",
    re.I,
)
_CODE = re.compile(
    r"(?:[A-Z]{1,4} (?=\d{4}))?[A-Za-z0-9]{1,40}+(?:[-/][A-Za-z0-9]{1,20}+|\.\d{3,9}+){0,8}+"
    rf"(?:(?<=\d)(?:(?<!\d{{5}}) \d{{1,8}}+|(?<!\d{{6}}) \d)(?![\w/]|[.:-]\w|{UNIT}| ?(?:y|day|week"
    rf"|month))){{0,5}}"
)
_NO_CODE = re.compile(
    rf"{WHOLE_DATE}|(?:19|20)\d\d(?:[/-]\d{{2,4}})?$|\d+(?:st|nd|rd|th|s|k|-[a-z-]+)$|\d+0000$"
)
_AMOUNT = re.compile(rf"{UNIT}|[.,]\d{{1,3}}\b(?![,-])| ?(?:%|dollars|USD|euros?|원|만|명|건)")
_TO_THE_DATE = re.compile(rf"(?:{_ASIDE}|{_MARKS}|(?:is|was|on)\b|[은는이]){{0,24}}", re.I)
_BIRTH_DATE = re.compile(
    rf"{WHOLE_DATE}|\d\d?[ /.-]\d\d?[ /.-]\d{{2,4}}(?!\d)|\d{{4}} \d\d \d\d|(?:\d{{8}}|\d{{6}})(?![\d-])"
)
_BORN_IN_KOREAN = re.compile(
    rf"(?=\d)(?<!\d)(?:(?:{WHOLE_DATE}|\d{{6}})\.? ?|(?:\d\d){{1,2}}년)생(?![산성활존검리긴겼])"
)
_AT_A_BANK = re.compile(
    r"(?:은행|뱅크|금고|농협|수협|신협|우체국) ?(\d{2,6}(?:-\d{2,8}){2,4}|\d{11,14})(?![\d원])"
)

_UNLABELLED = re.compile(
    r"(?<![\w.-])(?!NCT|ISRCTN|PMC|CVE|RFC|ISO)(?:(?:[A-Z]{1,6}-?){1,2}(?:\d{5,}|\d{2,4}(?=-\d{3}))"
    r"(?:-?[A-Z0-9]+)*"
    rf"|(?<!PMID )(?<!PMID: )(?!1[5-9]\d{{8}}(?:\d{{3}})?\b)(?:\d+-)*\d{{6,}}(?<!000)(?:-[A-Z0-9]+)*"
    rf"(?![\d.]\d|[A-Za-z]|{_AMOUNT.pattern})"
    r"|\d{4,}-[A-Z]{2,}\b|\d{3}-\d\d-\d{5}|(?:[0-9A-F]{2}:){5}[0-9A-F]{2}|[A-HJ-NPR-Z0-9]{11}\d{6}"
    r"|\d{2,3}[가-마거-머고-모구-무버서어저보소오조부수우주바사아자배하허호]"
    r"(?<=[가나다라마거너더러머고노도로모구누두루무버서어저보소오조부수우주바사아자배하허호]) ?\d{4}(?!\d))"
    r"|(?:\b(?i:id|identifier|serial|s/n|sn|ref|reference|badge)\b\.?(?i: number| no\.?| code)?|번호|사번"
    r"|학번)[ :#]{1,4}"
    r"(?:is )?((?=[A-Z-]*\d[A-Z\d-]{3})[A-Z\d-]+)"
)
_URL = re.compile(r"\b(?:https?://|www\.)[!#-&(*-;=?-Z_a-z~]*[A-Za-z0-9/]")


def find_unlabelled(text: str) -> Iterator[Span]:
    """Whatever looks like the code of a record, a device or a vehicle, and web addresses."""
    for match in _UNLABELLED.finditer(text):
        yield Span(*match.span(match.lastindex or 0), "record_number")
    for match in _URL.finditer(text):
        yield Span(*match.span(), "url", True)


def find_labelled(text: str) -> Iterator[Span]:
    for label in _LABEL.finditer(text):
        kind = label.lastgroup or ""
        between = (_TO_THE_DATE if kind == "birth_date" else _TO_THE_CODE).match(text, label.end())
        assert between
        if kind == "birth_date":
            if date := _BIRTH_DATE.match(text, between.end()):
                yield Span(*date.span(), kind)
        elif (code := _CODE.match(text, between.end())) and _is_a_code(code, label, between):
            yield Span(*code.span(), kind.rstrip("_"))
    if not text.isascii():
        yield from (Span(*match.span(), "birth_date") for match in _BORN_IN_KOREAN.finditer(text))
        yield from (Span(*match.span(1), "account_number") for match in _AT_A_BANK.finditer(text))


def _is_a_code(code: re.Match[str], label: re.Match[str], between: re.Match[str]) -> bool:
    digits = sum(map(str.isdigit, code[0]))
    if not digits or _AMOUNT.match(code.string, code.end()):
        return False
    is_sure, is_numbered = not (label.lastgroup or "").endswith("_"), bool(between["numbered"])
    if is_numbered or (is_sure and (":" in between[0] or label.lastgroup == "record_number")):
        return digits >= 3 or (digits >= 2 and len(code[0]) >= 6)
    is_beside = "\n" not in between[0] and (is_sure or bool(between[0]))
    return digits >= 5 and is_beside and not _NO_CODE.match(code[0])
