"""Names and places in English: what the model finds, what a title or a form shows, and what is spared."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from registry.privacy.identifiers import name_models
from registry.privacy.identifiers.dates import MONTH, WEEKDAY
from registry.privacy.identifiers.name_models import Word, large_places
from registry.privacy.identifiers.numbers import UNIT
from registry.privacy.identifiers.people import TITLE
from registry.privacy.identifiers.spans import Span, found_after, merged

_PERSON, _PERSON_IN_A_NOTE = 0.04, 0.1
"""The chance from which a word is a name. A miss costs much, but notes are full of words like names."""
_LIKELY, _SURE = 0.5, 0.9


_UPPER = "A-ZÀ-ÖØ-Þ"
_WORD = (
    rf"(?!(?:{MONTH}\.? \d|{WEEKDAY}|{TITLE}\b))"
    rf"[{_UPPER}][^\W\d_가-힣]*+(?:['-](?!s\b)[^\W\d_가-힣]++)*+(?!\d)"
)
_NO_NAME = (
    r"(?:M\.?D|D\.?O|RN|NP|PA|Ph\.?D|MRN|DOB|SSN|ID|Age|Sex|Date|Phone|Room|The|He|She|I(?!\.)|A(?!\.)|No"
    r"|None|Not|Unknown|Self"
    r"|Practitioner|Male|Female|Patient|Name|Pt|All|Team|Sir|Madam|Colleagues?|There)\b"
)
_NAME_WORD = rf"(?!{_NO_NAME})(?:(?:[A-Z]\.){{1,2}}|{_WORD}(?!:))"
_NAME = (
    rf"{_NAME_WORD}(?: (?:(?:de|van|von|der|la|al|bin) )*"
    rf"(?:(?<!\. )|(?<=\. [A-Z]\. )|(?<![a-z] [A-Z]\. )|(?=\w+[,.])){_NAME_WORD}){{0,3}}"
)
_RELATIVE = (
    r"(?:grand)?(?:mother|father|son|daughter)|wife|husband|spouse|partner"
    r"|sister|brother|niece|nephew|\w*friend"
)
_ROLE = (
    r"(?:patient|pt|attending|physician|surgeon|provider|pcp|resident|nurse|author|guardian|contact|kin"
    r"|caregiver"
    rf"|(?:signed|dictated|reviewed|referred|seen|prepared) by|{_RELATIVE})"
)
_OF_A_PERSON = (
    r"(?:(?:patient|pt|first|last|full|given|family|middle|maiden|sur)[ _]?name|(?<![\w\"] )(?<![\w\"])name)"
)
_NAMED = (
    re.compile(rf"\b(?:{TITLE}(?:\. ?| )|(?:DR|MRS)\.? |MR\. )({_NAME})"),
    re.compile(
        r"\b(?:[Dd]r|[Mm]rs?)\.? ((?!and\b|or\b|is\b|to\b|in\b|of\b|with\b|said\b|who\b|was\b"
        r"|has\b)[a-z]{3,})\b"
    ),
    re.compile(rf"(?i:{_OF_A_PERSON})[\"*]*:[ \t\"*]*({_WORD}, {_NAME}|{_NAME})"),
    re.compile(rf"\b(?i:{_ROLE})[\"*]*:[ \t\"*]*((?=\S+ [A-Z])(?:{_WORD}, {_NAME}|{_NAME}))(?! [a-z]{{3}})"),
    re.compile(rf"\b(?:named|[Nn]ame is|(?i:{_RELATIVE}),?|Dear|Hi|Hello|Good [Mm]orning) ({_NAME})"),
    re.compile(rf"\b(?:{TITLE}\.? |initials:? )([A-Z](?:\.?[A-Z])?\.?)(?![\w'])"),
    re.compile(rf"\b({_NAME_WORD}(?: {_NAME_WORD}){{1,2}}), (?:M\.?D|D\.?O|RN|NP|PA-C|PharmD|MBBS)\b"),
    re.compile(r"\b([A-Z][A-Za-z'-]+(?:\^[A-Z][A-Za-z'-]*){1,2})\b"),  # As in HL7.
)
_INITIAL = re.compile(r" [A-Z](?:\.|(?=[,)]))")
_JOINS_A_NAME = re.compile(r"[ '-]|\. ?| (?:[A-Z]\.?|de|van|von|al|bin)[ -]")
_FIRST_HALF = re.compile(r"\b(?:[A-Z][a-z]*[-'])+$")
_SECOND_HALF = re.compile(r"(?:(?:-| & )[A-Z][a-z]+)+")
_REQUEST = (
    r"Admit|Advise|Alert|Ask|Assess|Assign|Call|Check|Congratulate|Contact|Describe|Discharge|E-?mail"
    r"|Evaluate|Fax|Find|Give|Help|Inform|Invite|Message|Notify|Phone|Prescribe|Refer|Register|Remind"
    r"|Reschedule|Review|Schedule|Send|Summari[sz]e|Tell|Text|Thank|Transfer|Update|Warn|Write"
)
"""The model takes a prompt's verb for a first name, and is as sure of "Remind" as of "Hope"."""
_LEADING_TITLE = re.compile(
    rf"(?:(?:{_REQUEST}) )?(?:{TITLE}\b\.?|(?:Patient|Pt|No|Husband|Wife|Daughter|Mother|Father)\b|\W)*"
)

_AFTER_AN_OWNER = (
    r"disease|syndrome|palsy|lymphoma|sarcoma|o?esophagus|thyroiditis|phenomenon|sign|triad|cyst|aphasia"
    r"|encephalopathy"
    r"|ataxia|chorea|angina|contracture|neuroma|diverticulum|criteria|man(?:oe|e)uv(?:er|re)|lactate|solution"
)
_NAMED_AFTER_SOMEONE = re.compile(
    rf"'s? (?i:{_AFTER_AN_OWNER})s?\b|(?:[ -][A-Z][\w-]*){{0,3}}"
    r"(?: (?:risk|coma|depression|anxiety|heart|prognostic|performance|fall|ankle|knee|muscular|spotted"
    r"|sleepiness|stool))?"
    rf" (?i:{_AFTER_AN_OWNER}|reflex|tumou?r|ulcer|fracture|dementia|an(?:a)?emia|disorder|dystrophy|virus"
    r"|fever|score|scale|index"
    r"|classification|class|stag(?:e|ing)|grade|test|trial|study|procedure|operation|repair|catheter|tube"
    r"|drain|stain|smear|bod(?:y|ies)"
    r"|cells?|rule|formula|equation|protocol|regimen|guideline|recommendation|questionnaire|inventory|monitor"
    r"|breathing|respiration"
    r"|position|incision|fundoplication|diet|node|calculator|model|chromosome)s?\b"
)
_NEVER_A_PERSON = re.compile(
    r"Alzheimer|Parkinson|Crohn|Hodgkin|Huntington|Hashimoto|Sj[oö]gren|Cushing|Raynaud|M[eé]ni[eè]re|Foley"
    r"|Doppler|Holter"
    r"|Apgar|Gleason|Babinski|Romberg|Coombs|Gram|Pap|Lyme|Whipple|Guillain-Barr[eé]|Gehrig|Lou Gehrig|Ringer"
    r"|Roux-en-Y"
    r"|Braxton[ -]Hicks|Child-Pugh|Wolff-Parkinson-White|Hi|Hello|Hey|Dear|Regards|Thanks|MD|RN|NP|DPT"
    r"|MRN|DOB|SSN|NHS|NPI|IBAN"
)
_DRUG = re.compile(
    r"\w{2,}(?:pril|sartan|olol|statin|mab|nib|formin|gli(?:ptin|flozin)|glutide|prazole|azole|cillin|mycin"
    r"|floxacin|cycline"
    r"|xaban|parin|farin|dipine|semide|thiazide|oxetine|azepam|s?olone|isone|[ao]vir|profen|codone)"
)
_GERM = re.compile(
    r"[A-Z]\.? (?:coli|diff(?:icile)?|aureus|pylori|[a-z]{4,}(?:ae|osa|ans|is))\b"
    r"|(?:\w+(?:coccus|bacter|monas)|(?:Salmon|Klebsi|Legion|Shig|Rub|Varic)ella)\b"
)
_DOSE = re.compile(
    rf"(?: (?:[CESX]R|XL|DS|HCl))? \(?[\d.,/-]+{UNIT}| (?:PO|IV|IM|SC|PRN|BID|TID|QID|drip|inhaler)\b"
)
_BEFORE_A_DRUG = re.compile(
    r"\b(?:on|taking|takes|start(?:ed)?|continued?|hold|held|stop(?:ped)?|prescribed|allergic to|dose of) $",
    re.I,
)
_BEFORE_A_PLACE = re.compile(r"(?:\b(?:in|at|to|from|of|near|the|and|or|visited|rural)|@) $", re.I)

_PLACE_WORD = (
    rf"(?!(?:The|At|In|From|To|On|For|What|Does|Is|A|An)\b)(?:(?:St|Mt|Ft|Med|Univ)\.|{_WORD}(?:'s?)?)"
)
_PLACE = rf"{_PLACE_WORD}(?:(?: (?:of|and|&))? {_PLACE_WORD}){{0,5}}"
_FACILITY_WORD = (
    r"(?:Hospitals?|Hosp\b\.?|Clinics?|Cent(?:er|re)|Ce?n?tr|Infirmary|Hospice|Institute|Health(?:care| Care"
    r"| System)?|General"
    r"|Medical(?: Group)?|Med|Memorial|Nursing (?:Home|Facility)|Rehab(?:ilitation)?|Pharmacy|Practice"
    r"|Associates|University|(?:Pres|S)chool|County|Manor)"
)
_FACILITY = re.compile(
    rf"\b{_PLACE_WORD}(?:(?: (?:of|and|&))? {_PLACE_WORD}){{0,4}} (?:{_FACILITY_WORD}|HOSPITAL|CLINIC"
    rf"|CENTER)\b(?: (?:of|for) {_PLACE})?"
)
_CARED_FOR_AT = re.compile(
    r"(?:\b(?:at|(?:admitted|presented|transferred|referred|discharged|moved|came|brought) (?:to|from)"
    r"|visited"
    rf"|(?:lives|living|resides|residing) in|resident of)|@) (?:the |our )?({_PLACE})"
)
_GENERIC = re.compile(
    r"(?:(?:[A-Z]?[IC]CU|E[DR]|OR|PACU|SNF|OSH|PCP|HS|[QBT]I?D|[RL]{1,2}[ULS]{1,2}[QBLE]|RA|PT|OT|GI|ENT"
    r"|[A-Z]|I+V?|[AP]M"
    r"|\w+(?:olog|iatr|p(?:a)?edic|surg)\w*|Emergency|Department|Room|Urgent|Intensive|Primary|Palliative"
    r"|Care|Unit|Ward|Surgery"
    r"|Internal|Family|Medicine|Physical|Therapy|Home|Heart|Failure|Cardiac|Pulmonary|Renal|Pain|Wound"
    r"|Diabetes|Anticoagulation"
    r"|Outpatient|Inpatient|Acute|Skilled|Mental|Behavioral|Public|World|National|Past|Prior|Brief|Current"
    r"|Best|Clinical|Admission|Discharge"
    r"|Week|Day|Month|Stage|Grade|Level|Baseline|Risk|High|Low|Rest|Night|Bedtime|Follow-?[Uu]p|and"
    r"|of|for"
    r"|Hospital|Clinic|Center|Health|Medical|Med|Practice|Rehab\w*|Pharmacy|Hospice|Nursing|Facility"
    rf"|{MONTH})(?: |$))+"
)
"""A kind of place, or no place at all."""
_STREET = re.compile(
    rf"\b(?:\d{{1,6}}[A-Z]? )?(?:(?:[NSEW]\.?|\d+(?:st|nd|rd|th)|{_PLACE_WORD}) ){{1,4}}"
    r"(?:(?i:street|avenue|boulevard)|Road|Lane|Drive|Court|Place|Terrace|Way|Circle|Parkway|Highway|Trail"
    r"|Close|Crescent|Square|ROAD|LANE|DRIVE"
    r"|(?:St|Ave|Rd|Blvd|Ln|Ct|Pl|Pkwy|Hwy|AVE|RD|Dr(?!\.? [A-Z]))(?:\.(?=,))?)\b(?: [NS][EW]\b)?"
    r"(?:\.?,? (?:(?i:apt|apartment|suite|ste|unit|flat)\.? #?|#)\w{1,5})?"
    rf"(?:\.?, {_PLACE}(?=,? [A-Z]{{2}}\b|[,.]))?|\bP\.? ?O\.? Box \d+"
)
_POSTCODE = re.compile(
    rf"\b(?i:zip|post(?:al)? ?code)(?i: ?code)?(?: is)?[ :#\"]*(\d{{5}}(?:-\d{{4}})?)"
    rf"|\b({_PLACE}, [A-Z]{{2}} \d{{5}}(?:-\d{{4}})?)\b"
    r"|\b([A-Z]{1,2}\d[A-Z\d]? \d[ABD-HJLNP-UW-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d)\b(?<![M][LG])"
)
_REST_OF_A_PLACE = re.compile(
    rf"(?:'s)?(?: (?:(?i:{_FACILITY_WORD})|office|facility|branch|campus|VA|ER|ED)\b)*"
    rf"(?:, (?!MRN|DOB|ID|DM|HF|AF|MS|RA)[A-Z]{{2}}\b(?!:))?(?:,? \d{{5}}(?:-\d{{4}})?\b(?!{UNIT}))?"
)
_STATE = re.compile(r", ((?:(?:New|North|South|West|Rhode) )?[A-Z][a-z]+)(?: \d{5}\b)?")
_JOINS_A_PLACE = re.compile(r",? (?:in |of )?(?:the |downtown )?|-|\. |'s ")

_IN_CAPITALS = re.compile(
    r"\b(?=[A-Z ,'-]{0,20}?[A-Z]{5})[A-Z][A-Z'-]+(?:,? [A-Z][A-Z'-]+\b)+|\b[A-Z]{4,}(?=, [A-Z][a-z])"
)
_IN_SMALL_LETTERS = re.compile(r"(?:^|(?<=[.!?] ))[a-z][ -\-/-@\[-~]{8,}+(?=\.|$)", re.M)
"""A whole sentence."""
_CLINICAL = re.compile(
    rf"\d{UNIT}|\b(?:patient|pt|dos(?:e|ing)|treat|therap|medic|drug|prescri|diagnos|symptom|clinic|allerg|hx"
    r"|rx|side effect|\w+-year-old)",
    re.I,
)
"""In such a text, a brand is a drug or a device."""
_KOREAN_STRETCH = re.compile(r"[가-힣](?:[^A-Za-z]++|[A-Za-z]++(?!,? [A-Za-z]))*+")
"""With the single Latin words in it, which are mostly drugs and tests."""


def find_in_english(text: str, label: str, folder: Path) -> Iterator[Span]:
    """Spans of the kinds `name` and `place`."""
    # The model knows names by their capital, and reads only English.
    read = _IN_CAPITALS.sub(lambda match: match[0].title(), text)
    read = _IN_SMALL_LETTERS.sub(lambda match: match[0].title(), read)
    read = _KOREAN_STRETCH.sub(lambda match: ".".ljust(len(match[0])), read)
    words = name_models.words(folder, read) if re.search("[A-Za-z]{2}", read) else []
    found = list(_entities(text, words))
    places = [span for span in found if span.kind == "place"] + list(_places_by_form(text))
    places = _whole_places(text, places)
    yield from places
    names_a_person = "name" in label.lower() and label.lower() != "name"
    yield from found_after(label if names_a_person else "", text, _names_by_form)
    yield from (span for span in found if span.kind == "name")


def _kind_of(word: Word, written: str, is_clinical: bool) -> str:
    if written.islower():
        return "name" if word.person > _SURE else ""
    if word.person > max(_PERSON_IN_A_NOTE if is_clinical else _PERSON, word.place):
        return "name"
    if word.person + word.place + word.organisation < _LIKELY:
        return ""
    return "place" if word.place > word.organisation else "organisation"


def _entities(text: str, words: list[Word]) -> Iterator[Span]:
    """The model's names and places, without the diseases, scores and drugs that it takes for them."""
    is_clinical = bool(_CLINICAL.search(text))
    sure = {word.start for word in words if word.person > _SURE}
    for span in _joined(text, words, is_clinical):
        start, end = _bounds(text, span)
        value, before = text[start:end], text[max(start - 14, 0) : start]
        if len(value) < 2 or _is_medical(text, start, end, span.kind):
            continue
        is_acronym = value.isupper() and len(value) < 5
        is_located = span.kind == "place" and bool(
            _BEFORE_A_PLACE.search(before) or (before.endswith(", ") and not is_acronym)
        )
        is_doubtful = is_acronym or text.startswith((":", " #"), end) or _BEFORE_A_DRUG.search(before)
        if start not in sure and (
            _GENERIC.fullmatch(value) or (is_clinical and is_doubtful and " " not in value and not is_located)
        ):
            continue
        initial = _INITIAL.match(text, end - 2 * (value[-2] == " "))
        if initial and (span.kind == "name" or value.istitle()):
            yield Span(start, initial.end(), "name")
        elif span.kind == "organisation":  # It may be a hospital, or a person that the model mistook.
            if (value.istitle() and " " in value) if is_clinical else not value.isupper():
                yield Span(start, end, "place")
        elif not (is_located and value in large_places()):  # Elsewhere, Georgia may be a person.
            yield Span(start, end, span.kind)


def _joined(text: str, words: list[Word], is_clinical: bool) -> list[Span]:
    spans: list[Span] = []
    for word in words:
        if (kind := _kind_of(word, text[word.start : word.end], is_clinical)) and text[word.start].isalpha():
            if spans and _goes_on(text, last := spans[-1], word):
                spans[-1] = Span(last.start, word.end, "name" if kind == "name" else last.kind)
            else:
                spans.append(Span(word.start, word.end, kind))
    return spans


def _bounds(text: str, span: Span) -> tuple[int, int]:
    """Without a title or an 's, and with both halves of Mary-Anne where the model knows only one."""
    title = _LEADING_TITLE.match(text, span.start, span.end)
    start, end = title.end() if title else span.start, span.end
    if first_half := _FIRST_HALF.search(text, max(start - 30, 0), start):
        start = first_half.start()
    if second_half := _SECOND_HALF.match(text, end):
        end = second_half.end()
    return start, end - 2 * text.endswith("'s", start, end)


def _goes_on(text: str, last: Span, word: Word) -> bool:
    """A full stop ends a name, unless it follows an initial or a short form such as St."""
    if not (gap := _JOINS_A_NAME.fullmatch(text, last.end, word.start)):
        return False
    return gap[0][0] != "." or bool(re.search(r"\b(?:[A-Z]|St|Mt|Dr|Mrs?|Ms)$", text[last.start : last.end]))


def _is_medical(text: str, start: int, end: int, kind: str) -> bool:
    value = text[start:end]
    if _NEVER_A_PERSON.fullmatch(value) or _GERM.match(text, start) or _DRUG.fullmatch(value.lower()):
        return True
    if kind == "name" and " " in value:  # A full name is a person's, whatever follows.
        return False
    last_word = start + value.find(" ") if " " in value else end
    return bool(
        _DOSE.match(text, end)
        or _NAMED_AFTER_SOMEONE.match(text, end)
        or _NAMED_AFTER_SOMEONE.match(text, last_word)
    )


def _names_by_form(text: str) -> Iterator[Span]:
    return (Span(*match.span(1), "name") for form in _NAMED for match in form.finditer(text))


def _places_by_form(text: str) -> Iterator[Span]:
    for form in (_FACILITY, _CARED_FOR_AT, _STREET, _POSTCODE):
        for match in form.finditer(text):
            start, end = match.span(match.lastindex or 0)
            value = text[start:end]
            is_generic = _GENERIC.fullmatch(value) or _GENERIC.fullmatch(value.title())
            if form is _CARED_FOR_AT and value.endswith((" Center", " Hospital")):
                is_generic = None
            is_an_eponym = form is _CARED_FOR_AT and _NAMED_AFTER_SOMEONE.match(text, end)
            if not (is_generic or is_an_eponym or value in large_places()):
                yield Span(start, end, "place")


def _whole_places(text: str, places: list[Span]) -> list[Span]:
    """Makes one place of "Mercy Hospital in Toledo, OH 43608"."""
    whole: list[Span] = []
    for span in merged(places):
        rest = _REST_OF_A_PLACE.match(text, span.end)
        start, end = span.start, rest.end() if rest else span.end
        if (state := _STATE.match(text, end)) and state[1] in large_places():
            end = state.end()
        if whole and (start <= whole[-1].end or _JOINS_A_PLACE.fullmatch(text, whole[-1].end, start)):
            last = whole.pop()
            start, end = last.start, max(end, last.end)
        whole.append(Span(start, end, "place"))
    return whole
