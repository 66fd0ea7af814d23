"""Names and places in Korean: proper nouns, what a label or a title shows, and addresses."""

from __future__ import annotations

import re
from collections.abc import Iterator

from registry.privacy.identifiers import name_models
from registry.privacy.identifiers.name_models import Morpheme, large_places
from registry.privacy.identifiers.numbers import UNIT
from registry.privacy.identifiers.people import HONORIFIC, PARTICLE, SURNAME
from registry.privacy.identifiers.spans import Span

_END = rf"(?=(?:{HONORIFIC}님?)?{PARTICLE}{{0,2}}(?![가-힣]))"
_NAME = rf"(?<![가-힣])({SURNAME}(?:[가-힣]{{2}}|[가-힣])){_END}"
_POST = (
    r"(?:전문의|전공의|주치의|담당의|집도의|의사|약사|간호사|교수|원장|[과부차팀실소국사회]장|대표|이사|전무"
    r"|상무|대리|주임|사원|선임|책임"
    r"|목사|신부|주무관|사무관|조사관|변호사|판사|검사|의원|위원|장관|대통령|총리|기자|감독|배우|가수|작가"
    r"|선수|코치|상담[사원]|경[위사감장]|순경)"
)
_ROLE = (
    rf"(?:{_POST}|환자|환아|보호자|배우자|남편|아내|부인|아들|딸|자녀|아버지|어머니|[부모]친|누나|언니|오빠"
    r"|형|동생|며느리|사위|손[자녀]"
    r"|고객|담당|전결|서명|저는|[가-힣]{2}[인자의])"
)
_LABELLED = re.compile(
    r"(?:성 *명|성함|이 *름|(?:환자|고객|[가-힣]{2}[자인주])명|예금주)(?:\([가-힣]+\))?(?:[\"*]* *[:"
    r"|][ \"*]*([가-힣]{2,5}?(?: [가-힣]{1,4}?){0,2}?)"
    rf"(?=(?:님|입니다)?(?![가-힣]| [가-힣](?![가-힣])))|[은는]? {_NAME})"
)
_BESIDE_A_ROLE = (
    re.compile(rf"(?:{_ROLE}\)?(?: *[:(] *| +)|[가-힣]장: *){_NAME}"),
    re.compile(
        rf"{_NAME}(?= ?(?:{HONORIFIC}|{_POST}(?<!검사)|귀하|드림|올림|배상)| ?[(/,] ?(?:\d|만 ?\d|[MF남여]\b"
        r"|주민|생년))"
    ),
)
_SURNAME_ALONE = re.compile(
    rf"(?<![가-힣])(?<!\d )(?<!\d)({SURNAME}(?: ?모|[○O*ㅇ]{{2}}|[○*][가-힣])?)(?: ?\(\d+[^)]{{0,6}}\))?"
    rf"(?:(?<=[○O*ㅇ])|(?<=[○*].)| ?씨(?!앗)| (?:전 )?(?:군|양|선생|{_POST})님?{PARTICLE}{{0,2}}(?![가-힣]))"
)
_ADDRESSED = re.compile(rf"(?:\(\d+[^)]{{0,6}}\))? ?(?:{HONORIFIC}|{_POST}(?<!검사))")
_KOREAN_NAME = re.compile(f"{SURNAME}[가-힣]{{2}}")
_GIVEN = (
    "[가강건결겸경계관광교구국권규균근금기길나남다담대덕도동두라란람래렬련령례록룡리"
    "린림만명모목무문미민배백범별병보복봄봉비빈빛"
    "사상새서석선설섭성세소솔송수숙순슬승시식신아안애양언엽연열영예오옥온완용우욱운웅"
    "원유윤율은을익인일자장재정제조종주준중지진"
    "찬창채천철춘충태택평표필하학한해헌혁현형혜호홍화환효후훈휘흠흥희]"
)
"""The syllables of most given names."""
_USUAL_NAME = re.compile(rf"(?<![가-힣]){SURNAME}{_GIVEN}{{2}}{_END}")
_INITIAL = re.compile(r"(?<![A-Za-z])([A-Z])(?:\(\d+[^)]{0,6}\))? ?(?:씨|양\b|군\b)")
_IN_HANJA = re.compile(r"(?<=[가-힣]) ?\(([一-龥]{2,5})(?![一-龥])")
_FOREIGN = re.compile(rf"{_ROLE} *: *([가-힣]{{1,6}}(?: [가-힣]{{1,6}}){{0,2}})(?= ?[(/,]|  |$)", re.M)

_NAMED_AFTER_SOMEONE = re.compile(
    r"(?:[ -][가-힣]{2,4})? ?(?:씨?병(?![원동실])|증후군|척도|점수|지수|분류|기준|징후|반사|림프종|육종"
    r"|갑상선염|치매|마비|수술|술식|카테터"
    r"|호흡|도뇨관|염색|균|바이러스|용액|초음파|검사|연구|등급|식도|궤양|골절)"
)
_MEDICAL = re.compile(
    rf"\d{UNIT}|복용|복약|투[여약]|처방|약[물제]|[원가]약|주사|수액|항생제|요법|알레르기|중단|증량|감량"
    r"|[양음]성|배양|수치|진단|소견|병력|시행|흡입"
)
"""In such a sentence, a foreign word is a drug, a germ or a test."""
_CLINICAL = re.compile("환자|증상|내원|입원|퇴원|진료|판독|검체|혈압")
_SENTENCE = re.compile(r"(?:[^\n.]|\.(?!\s))+")

_CITY = "(?:서울|부산|대구|인천|광주|대전|울산|세종)"
_PROVINCE = (
    "(?:(?:경기|강원|제주|충청[남북]|전라[남북]|경상[남북]|전북)(?:특별자치)?도"
    "|경기|강원|제주|[충전경][남북])"
)
_UNIT_IN_A_BUILDING = r"(?:제|지하 ?)?(?:[A-Z]?\d+(?:-\d+)?|[A-Z가나다라])(?:동|층|호실?|단지|차|관)"
_BUILDING = (
    r"[가-힣A-Za-z0-9]{0,14}(?:아파트|빌라|빌딩|타워|청사|오피스텔|맨션|센터|하우스"
    r"|상가|원룸|고시원|[프플]라자|타운|마을|주택|회관|빌|파크|캐슬|리조트|호텔)"
)
_WORD_END = rf"(?: |(?!로 ?\d)(?={PARTICLE}{{0,2}}(?![가-힣])))"
_ADDRESS = re.compile(
    rf"(?<![가-힣])(?=[가-힣])(?P<region>(?:{_CITY}(?:특별자치시|특별시|광역시|시)?|{_PROVINCE}) )?"
    r"(?P<district>(?:[가-힣]{1,5}[시군구]" + _WORD_END + "){0,3})"
    rf"(?P<town>(?:[가-힣]{{1,5}}\d?(?:[읍면동리]|\d가){_WORD_END}){{0,2}})"
    r"(?P<road>[가-힣][가-힣A-Z0-9·.]{0,12}(?:로|길)(?: ?\d+[가-힣]?번?길)? ?)?"
    rf"(?P<number>(?:산 ?|지하 ?)?\d{{1,5}}(?:-\d{{1,4}})?(?:번지)?(?![\d./]\d|\d|{UNIT}| ?"
    r"(?:[년월일회명개세시분주%]|차례))"
    rf")?(?P<rest>(?:,? ?(?:(?:[가-힣A-Za-z0-9]{{2,14}} ){{0,2}}{_UNIT_IN_A_BUILDING}|{_BUILDING}))*"
    r"(?: ?\([가-힣]{1,6}\d?[동가리](?:, ?[^()\n]{1,20})?\))?)"
)
_POSTCODE = re.compile(
    rf"(?:우편번호|\(우\)|(?<![가-힣])우\)?)[ :]*(\d{{5}})(?!\d)|(?<!\d)(\d{{5}})[)\]]? (?={_CITY}"
    rf"|{_PROVINCE})"
)
_FACILITY = re.compile(
    r"(?<![가-힣])(?!(?:대학|종합|요양|상급|상급종합|외부|인근|지역|동네|개인|재활|정신|전문|협력|연고지|국회"
    r"|치과|한방|내과|[가-힣])(?:병원|의원|약국))"
    r"[가-힣A-Z]{2,14}(?: ?대학교 ?[가-힣]{0,6})?(?:병원|의원|의료원|요양원|보건소|약국|복지관|(?:초등|중"
    r"|고등)학교|아파트)"
)
_PLACE = re.compile(rf"{_CITY}|{_PROVINCE}|.+[시군구읍면동역]$")
_AT_A_PLACE = re.compile(r"[시군구읍면동역]\b|에서|에 (?:사|살|거주|있|위치)| (?:거주|소재|지역|출신|근처)")
_A_READING = re.compile(r"[은는이가]?:? ?\d+(?:\.\d|(?![\d가-힣]))")


def find_in_korean(text: str) -> Iterator[Span]:
    """Spans of the kinds `name` and `place`."""
    if not re.search("[가-힣]", text):
        return
    morphemes = name_models.morphemes(text)
    at = {each.start: each for each in reversed(morphemes)}
    yield from _addresses(text, at)
    yield from (Span(*match.span(match.lastindex or 0), "place") for match in _POSTCODE.finditer(text))
    yield from (Span(*match.span(), "place") for match in _FACILITY.finditer(text))
    yield from (Span(*match.span(match.lastindex or 0), "name") for match in _LABELLED.finditer(text))
    for form in _BESIDE_A_ROLE:
        for match in form.finditer(text):
            if _may_be_a_name(text, *match.span(1), at):
                yield Span(*match.span(1), "name")
    for match in _SURNAME_ALONE.finditer(text):
        first = at.get(match.start())
        if "씨" in match[0] or "님" in match[0] or len(match[1]) > 1 or (first and first.tag == "NNP"):
            yield Span(*match.span(1), "name")
    for match in _FOREIGN.finditer(text):
        first = at.get(match.start(1))
        if first and (first.tag == "NNP" or first.is_unknown) and not _MEDICAL.search(match[1]):
            yield Span(*match.span(1), "name")
    for match in _USUAL_NAME.finditer(text):
        if _is_no_word(*match.span(), at):
            yield Span(*match.span(), "name")
    yield from (
        Span(*match.span(1), "name") for form in (_INITIAL, _IN_HANJA) for match in form.finditer(text)
    )
    yield from _proper_nouns(text, morphemes)


def _addresses(text: str, at: dict[int, Morpheme]) -> Iterator[Span]:
    """Many common words end as a district or a road does, so an address starts with a proper noun."""
    done = 0
    for start in sorted(at):
        if start >= done and (match := _ADDRESS.match(text, start)):
            region, district, town, road, number, rest = match.groups()
            is_proper = region or at[start].tag == "NNP"
            is_a_street = road and (number or "길" in road)
            parts = region, district, town, is_a_street, town and number, rest
            if is_proper and (sum(map(bool, parts)) > 1 or (district or "").count(" ") > 1):
                end = match.start("road") if road and not is_a_street else match.end()
            elif road and number and (rest or "길" in road):
                end = match.end()
            else:
                continue
            done = start + len(text[start:end].rstrip())
            yield Span(start, done, "place")


def _may_be_a_name(text: str, start: int, end: int, at: dict[int, Morpheme]) -> bool:
    """Beside a role or a title. False for a common word that starts as a family name does, such as 상태는."""
    inside = [at[place] for place in range(start, end) if place in at]
    if not inside or any(each.tag == "NNP" or each.is_unknown for each in inside):
        return bool(inside)
    if len(inside) == 1 or inside[-1].tag[0] in "JE":
        return False
    return bool(_USUAL_NAME.match(text, start)) and end - start == 3


def _is_no_word(start: int, end: int, at: dict[int, Morpheme]) -> bool:
    """True if the model could only cut these syllables into pieces that make no common word."""
    inside = [at[place] for place in range(start, end) if place in at]
    if len(inside) < 2 or inside[-1].end != end or any(each.tag[0] in "JEV" for each in inside):
        return False
    return len(inside) == 3 or inside[0].tag in ("NNP", "MM", "IC") or inside[-1].tag == "NNP"


def _proper_nouns(text: str, morphemes: list[Morpheme]) -> Iterator[Span]:
    """The model does not say what a proper noun names, and takes drugs and diseases for them too."""
    medical = [match.span() for match in _SENTENCE.finditer(text) if _MEDICAL.search(match[0])]
    is_clinical = bool(medical or _CLINICAL.search(text))
    last: Span | None = None
    for each in morphemes:
        start, end, value = each.start, each.end, text[each.start : each.end]
        if (
            not (each.tag == "NNP" or (each.tag == "NNG" and each.is_unknown))
            or not "가" <= value[:1] <= "힣"
        ):
            continue
        is_korean_name = _KOREAN_NAME.fullmatch(value) and (
            each.tag == "NNP" or _USUAL_NAME.match(text, start)
        )
        is_a_person = is_korean_name or _ADDRESSED.match(text, end)
        is_a_place = each.tag == "NNP" and (_PLACE.match(value) or _AT_A_PLACE.match(text, end))
        if value in large_places() or (not is_a_person and _A_READING.match(text, end) and medical):
            continue
        if _NAMED_AFTER_SOMEONE.match(text, end) and not _USUAL_NAME.match(text, start):
            continue
        if is_clinical and value[-1] in "종염증암술병" and not _USUAL_NAME.match(text, start):
            continue
        is_medical = any(first <= start < after for first, after in medical) or (
            each.is_unknown and is_clinical
        )
        if is_a_person or is_a_place or not is_medical:
            kind = "place" if is_a_place and not _USUAL_NAME.match(text, start) else "name"
            if last and last.kind == kind and text[last.end : start] in ("", " ") and not is_korean_name:
                start = last.start
            yield (last := Span(start, end, kind))
