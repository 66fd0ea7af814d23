"""What counts as an identifier, and what does not. Every value here is made up."""

import json
import random

import pytest

from registry.privacy.identifiers.finder import Rules
from registry.privacy.identifiers.pieces import PIECE
from registry.privacy.identifiers.spans import SearchText, value_at
from registry.privacy.identifiers.terms import Terms

PEM = "-----BEGIN RSA PRIVATE KEY-----\nMIIBOgIBAAJBAKj34\nGkxFhD90vcNLYL=\n-----END RSA PRIVATE KEY-----"
BY_SHAPE = {
    "email": [
        *("jane.roe+lab@mail.example.org", "o'brien@example.ie", "josé@example.es", "иван@пример.рф"),
        *("jane%40example.org", "jane [at] example [dot] org", "jane＠example．org", "J_R@EXAMPLE.COM"),
        *("jane&#64;example.org", "jane\\_roe@example.org"),
    ],
    "phone": [
        *("+1 415 555 0134", "+14155550134", "(415) 555-0134", "415.555.0134", "1-800-555-0134", "555-0134"),
        *("415-555-0134x2201", "415-555-0134 ext. 12", "+44 (0)20 7946 0958", "020 7946 0958", "4155550134"),
        *("+33 1 23 45 67 89", "01.23.45.67.89", "01 23 45 67 89", "+49 30/901820", "030/9018202"),
        *("010-1234-5678", "01012345678", "02)784-1120", "010 - 1234 - 5678", "010-****-5678", "1588-0042"),
        *("０１０－１２３４－５６７８", "415\u2011555\u20110134", "(+351) 282 430 050", "98765 43210"),
        *("001-415-555-0134", "+1.415.555.0134", "699 956 915", "60-56-85-91", "(08) 8747 6301"),
        *("937/555/0177", "937  555  0166", "010ㅡ9876ㅡ5432", "010·9876·5432", "010_9876_5432"),
    ],
    "card": [
        *("4111111111111111", "4111 1111 1111 1111", "4111-1111-1111-1112", "3782 822463 10005"),
        *("4000 0000 0000 0002", "5302-****-****-0166", "180012345678905", "6011 0009 9013 9424 123"),
        *("1234567890123456", "1234 5678 9012 3456"),
    ],
    "iban": [
        *("DE89370400440532013000", "DE89 3704 0044 0532 0130 00", "gb82west12345698765432"),
        *("DE00 3704 0044 0532 0130 00", "FR14 2004 1010 0505 0001 3M02 606", "NO93 8601 1117 947"),
        "DE8937040044053201300",
    ],
    "ip_address": ["203.0.113.7", "10.0.0.1", "203[.]0[.]113[.]7", "2001:db8::8a2e:370:7334", "fe80::1"],
    "us_ssn": ["123-45-6789", "000-12-3456", "123 45 6789", "123/45/6789", "123—45—6789"],
    "kr_resident_number": ["900101-1234567", "9001011234567", "900101-1******", "901399-2234567"],
    "kr_foreigner_number": ["950822-6128374", "950822 - 6128374"],
    "api_key": [
        *("sk-proj-" + "aB3" * 12, "sk-ant-api03-" + "x_Y-9" * 9, "AKIA" + "IOSFODNN7EXAMPLE", PEM),
        *("ghp_" + "a1" * 18, "AIza" + "Sy0" * 12, "xoxb-" + "1234567890-" * 2 + "abc", "sk-" + "a" * 40),
        "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJlLXNpZw",
    ],
}
HEX = "9f8e7d6c" * 4
NAMED_KEYS = ["API_KEY    = '{}'", "'token' => '{}'", "<apiKey>{}</apiKey>", "?key={}", "인증키는 `{}`입니다"]
FRAMES = ["{}", "See {}.", "See {}, and then go on", "['{}']", "a\n{}\nb", "저는{}입니다", "x|{}|y", "v={};"]


def found(text, label="", **rules):
    return [(span.kind, value_at(text, span)) for span in spans_in(text, label, **rules)]


def spans_in(text, label="", terms=(), patterns=None):
    steps = Rules(terms, patterns or {}).search(text, label)
    try:
        while True:
            next(steps)
    except StopIteration as done:
        return done.value


@pytest.mark.parametrize(("kind", "value"), [(kind, v) for kind, values in BY_SHAPE.items() for v in values])
def test_a_value_is_found_whole_wherever_it_stands(kind, value):
    for frame in FRAMES if value[0].isascii() or kind != "email" else FRAMES[:5]:
        assert found(frame.format(value)) == [(kind, value)], frame


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("My SSN is 123456789", "us_ssn", "123456789"),
        ("Call me on 5550134.", "phone", "5550134"),
        ("20 30 40 50 (mobile)", "phone", "20 30 40 50"),
        ("card no. 112345678901", "card", "112345678901"),
        ("연락처 12345678", "phone", "12345678"),
        ("Authorization: Bearer a1b2c3d4e5f6a7b8c9", "api_key", "a1b2c3d4e5f6a7b8c9"),
        ('{"client_secret": "a1b2c3d4e5f6a7b8c9"}', "api_key", "a1b2c3d4e5f6a7b8c9"),
        ("DB_PASSWORD=a1b2c3d4e5f6a7b8c9.", "api_key", "a1b2c3d4e5f6a7b8c9"),
        ("http://10.0.0.1:8080/x", "ip_address", "10.0.0.1"),
        ("1.010-1234-5678", "phone", "010-1234-5678"),
        ("Tel.010-1234-5678", "phone", "010-1234-5678"),
        ("TEL4155550134", "phone", "4155550134"),
        ("SSN123-45-6789", "us_ssn", "123-45-6789"),
        ("7,4111111111111111,12/27", "card", "4111111111111111"),
        ("7,699 956 915,12", "phone", "699 956 915"),
        ("7,4155550134,12,x", "phone", "4155550134"),
        ("4111 1111 1111 1111 12/27", "card", "4111 1111 1111 1111"),
        ("On 2026-03-04 415-555-0134 rang", "phone", "415-555-0134"),
        ("DE89 3704 0044 0532 0130 00 and more", "iban", "DE89 3704 0044 0532 0130 00"),
        (json.dumps("a\njane@example.org"), "email", "jane@example.org"),
        (json.dumps("a\n415-555-0134"), "phone", "415-555-0134"),
        (json.dumps("josé@example.es"), "email", "josé@example.es"),
        ("|9375550199^WPN|", "phone", "9375550199"),
        ("?q=call%20937%20555%200188%20now", "phone", "937%20555%200188"),
        ("\\u003e937-555-0188\\u003c", "phone", "937-555-0188"),
        ("\x1b[35m10.1.2.3\x1b[0m", "ip_address", "10.1.2.3"),
        ("IP 192.168.1.20.51234 > gateway", "ip_address", "192.168.1.20.51234"),
        ("ip-10-1-2-3.ec2.internal", "ip_address", "10-1-2-3"),
        ("Ann,9375550188.0,52", "phone", "9375550188"),
        ("patient287-65-4321.pdf", "us_ssn", "287-65-4321"),
        ("SS# 287654321", "us_ssn", "287654321"),
        (f"ssn,note\n{'-,none' * 20}\n287654321,seen", "us_ssn", "287654321"),
        (f"연락처,비고\n{'-,없음' * 20}\n1098765432,내원", "phone", "1098765432"),
        ("HP010-9876-5432", "phone", "010-9876-5432"),
        ("ID750312-1234567", "kr_resident_number", "750312-1234567"),
        ("%B4539148803436467^DOE/ANN", "card", "4539148803436467"),
        ("IBANGB29NWBK60161331926819", "iban", "GB29NWBK60161331926819"),
        ("redis://:s3cret@cache:6379", "api_key", "s3cret"),
        *[(form.format(HEX), "api_key", HEX) for form in NAMED_KEYS],
        ("jane@exa\u200bmple.org", "email", "jane@example.org"),
        ("딸(010-5550-1423)에게", "phone", "010-5550-1423"),
        ("MRN: #SG-920311, 45 yo", "record_number", "SG-920311"),
        ("MRN 4482913 45 years old", "record_number", "4482913"),
        ("NHS no. 943 476 5919", "record_number", "943 476 5919"),
        ('{"patientId": "A7731"}', "record_number", "A7731"),
        ("환자 번호는 20481937입니다", "record_number", "20481937"),
        ("Acct# 77-31902", "account_number", "77-31902"),
        ("계좌(본인): 신한은행 110-482-779013", "account_number", "110-482-779013"),
        ("Her policy number is XYZ-987.", "insurance_number", "XYZ-987"),
        ("Medicare 1EG4-TE5-MK73", "insurance_number", "1EG4-TE5-MK73"),
        ("driver's licence D4429107", "licence_number", "D4429107"),
        ("운전면허: 경기 22-114455-08", "licence_number", "22-114455-08"),
        ("Passport No:\nM58249103", "passport_number", "M58249103"),
        ("D.O.B. 14 March 1952, seen 3/4/2024", "birth_date", "14 March 1952"),
        ("date_of_birth=1952-03-14", "birth_date", "1952-03-14"),
        ("생년월일: 1958년 3월 14일", "birth_date", "1958년 3월 14일"),
        ("주민등록번호 1803053123456", "kr_resident_number", "1803053123456"),
        ("Teléfono: 5550134", "phone", "5550134"),
        ("电话 62345678", "phone", "62345678"),
        ("Kreditkarte 112345678901", "card", "112345678901"),
        ("número de seguro social 287654321", "us_ssn", "287654321"),
        (f"mot de passe : {HEX}", "api_key", HEX),
        ("Glucose is high, so call 800-500-1000", "phone", "800-500-1000"),
    ],
)
def test_the_words_and_marks_around_a_value(text, kind, value):
    assert found(text) == [(kind, value)]


def test_a_fields_name_is_a_cue_for_its_value():
    assert found("123456789") == []
    assert found("A00917", "mrn") == [("record_number", "A00917")]
    assert found("123456789", "patient_ssn") == [("us_ssn", "123456789")]
    assert found("a1b2c3d4e5f6a7b8c9", "api_key") == [("api_key", "a1b2c3d4e5f6a7b8c9")]


def test_neighbours_are_told_apart():
    values = ["010-1234-5678", "010-2222-3333", "10.0.0.1", "10.0.0.2", "a@b.co", "c@d.co"]
    for gap in (" ", ", ", "/", "\n", ";"):
        assert [value for _, value in found(gap.join(values))] == values, gap


@pytest.mark.parametrize(
    "text",
    [
        *("2026-03-04", "04.03.2026 10:15", "2026-03-04T10:15:30.123456+09:00", "2026.03.04", "03-04-2026"),
        *("Call on 2026-03-04 10:15:30", "1939-1945", "2019 2020 2021 2022", "pages 1234-1260", "1000-2000"),
        *("3.14159265358979", "0.00012345678", "$1,234,567.89", "1 000 000", "12345678", "37.5665 126.9780"),
        *("1767225600", "1767225600123", "10 20 30 40 50", "1000 2000 3000 4000", "5+12345678", "x[100::2]"),
        *("12 15 18 21", "1 2 3 4 5 6 7 8 9", "BP 120/80, 36.6, 98%", "5000000000", "1234567 * 7654321"),
        *("ISBN 978-3-16-148410-0", "v1.2.3.4", "1.2.3", "std::vector", "12:30:45", "@property", "a @ b.co"),
        *("react@18.2.0", "sk-learn-compatible-model", "token = read_token_from_file", "CVE-2024-123456"),
        *("de89ab12cd34ef56ab78cd90ef12ab34", "123e4567-e89b-12d3-a456-426614174000", "문의 금액 12345678원"),
        *("00:1A:2B:3C:4D:5E", "+12.3456789", "20260304", "123 - 4567 = x", "ICD E11.9, 500-1000 mg"),
        *("glucose 110 145 182 131", "doses at 0800 1200 1600 2000", "shift 0700-1900", "20260304101530"),
        *("cache_key=users_by_last_login_30d", "1.2.840.10008.5.1.4.1.1.2", "https://example.org:8443/a"),
        *("metformin 500-500-1000 mg", "500-850-1000", "insulin 12-14-16-18 units", "platelets 245 198 176"),
        *("CK 850 625 1204", "troponin trend: 125-452-1208", "version 10.2.3.4", "Chrome/120.0.0.0"),
        *("License: Apache-2.0", "a record 12000 dollars", "the patient 2024-03-04", "account for 25000000"),
        *("policy 2024", "Medicare 2025", "patient 3 of 12", "case 1000 mg", "born in 1952"),
    ],
)
def test_ordinary_numbers_and_code_are_left_alone(text):
    assert found(text) == []


def test_timestamps_are_left_alone():
    draw = random.Random(5)
    for _ in range(500):
        seconds = draw.randrange(1_700_000_000, 1_900_000_000)
        stamps = [seconds * scale + draw.randrange(scale) for scale in (10**3, 10**6, 10**9)]
        assert found("tool call at {}, {} and {}".format(*stamps)) == []


def test_terms_match_whole_words_in_any_case_spacing_and_encoding():
    terms = ["Jane Roe", "홍길동", "José", "tom", "48213", " "]
    text = (
        f"JANE\n roe, Janet Roebuck, 홍길동은 {json.dumps('홍길동')} Jose\u0301 C:\\tom atom MRN48213 148213"
    )
    values = [value for _, value in found(text, terms=terms)]
    assert values == ["JANE\n roe", "홍길동", "홍길동", "Jose\u0301", "tom", "48213"]


@pytest.mark.parametrize("form", ["jane_roe", "jane.roe", "Jane-Roe", "JANE^ROE", "Jane+Roe", "Jane%20Roe"])
def test_a_term_matches_with_marks_for_its_spaces(form):
    assert found(f"scans/{form}.pdf", terms=["Jane Roe", "_"]) == [("term", form)]


def test_a_pattern_gives_its_name_as_the_kind():
    patterns = {"Patient ID": r"P-\d{3}-\d{4}", "empty": "z*"}
    assert found("P-555-0134 came", patterns=patterns) == [("patient_id", "P-555-0134")]


def test_a_pattern_with_anchors_matches_inside_a_text():
    assert found("See P123, not P1234", patterns={"id": r"^P\d{3}$"}) == [("id", "P123")]
    assert found("Hi\nBed: 4\nBye", patterns={"bed": "^Bed: .*"}) == [("bed", "Bed: 4")]


def test_terms_cover_just_what_a_plain_search_does():
    draw = random.Random(1)

    def words(most):
        return " ".join(draw.choices("abc", k=draw.randint(1, most)))

    for _ in range(300):
        terms, text = [words(4) for _ in range(3)], words(20)
        starts = [(at, term) for term in terms for at in range(len(text)) if text.startswith(term, at)]
        spans = Terms((term, "term") for term in terms).find(SearchText(text))
        assert {at for span in spans for at in range(span.start, span.end)} == {
            at for start, term in starts for at in range(start, start + len(term))
        }


def test_replacing_leaves_all_else_as_it_was_written():
    draw = random.Random(2)
    for _ in range(300):
        before, after = (
            "".join(draw.choices(["\\u00e9", "\u200b", "\\\\", "\\n", "５", " "], k=5)) for _ in "ab"
        )
        [span] = spans_in(text := f"{before} jos\\u00e9@example.es {after}")
        assert (text[: span.start], text[span.end :]) == (f"{before} ", f" {after}")


@pytest.mark.parametrize(
    "value", ["jane.roe@example.org", "4111 1111 1111 1111", "Jane Roe", PEM.replace("\nGk", "\nGk" * 9000)]
)
def test_nothing_is_lost_where_a_long_text_is_cut(value):
    for before in range(PIECE - 24, PIECE + 4, 3):
        text = f"{'.' * before} {value} {'word ' * 300}"
        assert [each for _, each in found(text, terms=["Jane Roe"])] == [value]


def test_a_heading_and_a_pattern_reach_across_the_pieces_of_a_long_text():
    rows = [str(287654321 + row) for row in range(2000)]
    assert [value for _, value in found("ssn,note\n" + ",seen\n".join(rows))] == rows
    secret = f"BEGIN {'word ' * 3000}END"
    assert found("." * 60_000 + secret, patterns={"block": "BEGIN.*?END"}) == [("block", secret)]


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\n    "])
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("phone", "415-555-|0134"),
        ("us_ssn", "123-|45-6789"),
        ("card", "4111-1111-|1111-1111"),
        ("kr_resident_number", "900101-|1234567"),
        ("email", "jane.roe@|example.org"),
    ],
)
def test_an_identifier_is_found_where_a_line_wraps_inside_it(kind, value, line_break):
    value = value.replace("|", line_break)
    assert found(f"It is {value} now. Take 1-{line_break}2 tablets.") == [(kind, value)]
