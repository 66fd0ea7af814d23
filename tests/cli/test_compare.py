import json
from pathlib import Path

import pytest

from registry.cli.compare.matching import Matcher
from registry.testing import faults


def write(*rows):
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def outcomes():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def grades():
    return [(row["weak_ok"], row["strong_ok"]) for row in outcomes()]


def says(server, **answers):
    def act(request):
        answer = answers[request.body["messages"][-1]["content"]]
        return faults.answer(answer) if isinstance(answer, str) else answer

    server.always(act)


@pytest.fixture
def compare(modelreg, site):
    base = ("compare", "prompts.jsonl", "--weak", "layer1", "--strong", "2", "-o", "out.jsonl")
    return lambda *options: modelreg(*base, *options)


def test_both_are_graded_and_shown_side_by_side(compare, site):
    write(
        {"prompt": "a", "expected": "Paris"}, {"prompt": "b", "Expected": 4}, {"prompt": "c", "expected": 0}
    )
    says(site.small, a="It is Paris.", b="14\x1b[2J", c=faults.answer("0", finish_reason="length"))
    says(site.cloud, a="paris", b="2 + 2 = 4", c="1")
    result = compare()
    assert (result.exit_code, grades()) == (0, [(True, True), (False, True), (False, False)])
    assert "33.3% (0.8% to 90.6%)" in result.stdout
    assert "They differ on 1 row" in result.stdout
    assert "\x1b" not in result.stdout
    assert "Paris" not in json.dumps([request.body for request in site.small.requests])
    assert site.small.requests[0].body["logprobs"] is True
    report = json.loads(compare("--json").stdout)
    assert (report["differing_lines"], report["strong"]["cost"]) == ([2], "0.000000003")
    assert Path("out.jsonl").stat().st_mode & 0o077 == 0


def test_no_backup_or_canary_answers_and_a_rerun_pays_only_for_what_is_missing(compare, site):
    text = Path("application.yml").read_text()
    canary = "backup: spare, canary: {model: spare, percent: 100}"
    Path("application.yml").write_text(text.replace("backup: spare", canary))
    write(*({"prompt": name, "expected": "yes"} for name in "abc"))
    says(site.small, a="yes", b=faults.error(500), c="no")
    says(site.cloud, a="yes", c=faults.error(500))
    result = compare()
    assert (result.exit_code, grades()) == (1, [(True, True)])
    assert "line 2: server" in result.stderr
    site.small.requests.clear()
    site.cloud.requests.clear()
    says(site.small, b="yes")
    says(site.cloud, b="yes", c="yes")
    assert (compare().exit_code, grades()) == (0, [(True, True), (True, True), (False, True)])
    assert [len(server.requests) for server in (site.small, site.cloud, site.spare)] == [1, 2, 0]


def test_a_corrected_expected_answer_costs_no_call_but_another_model_is_refused(compare, site):
    write({"prompt": "a", "expected": "small"})
    compare()
    write({"prompt": "a", "expected": "big"})
    assert (compare().exit_code, grades(), len(site.cloud.requests)) == (0, [(False, True)], 1)
    assert "other options" in compare("--weak", "second").stderr


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("backup: spare", "backup: spare, options: {temperature: 0.9}"),
        ("small: {runtime: gpu1", "small: {runtime: gpu1, options: {max-tokens: 9}"),
        ("small: {runtime: gpu1", "small: {runtime: gpu1, name: smaller"),
        ("small: {runtime: gpu1", "small: {runtime: gpu2"),
    ],
)
def test_answers_from_before_an_edit_of_the_model_are_not_graded_as_its(compare, site, old, new):
    write({"prompt": "a", "expected": "small"})
    assert compare().exit_code == 0
    config = Path("application.yml")
    config.write_text(config.read_text().replace(old, new))
    assert "other options" in compare().stderr


def test_typed_answers_are_graded_by_agreement_and_an_unusable_one_is_wrong(compare, site):
    Path("schema.json").write_text('{"type": "object", "properties": {"risk": {"type": "string"}}}')
    write({"prompt": "a"}, {"prompt": "b"}, {"prompt": "c"}, {"prompt": "d", "expected": "low"})
    site.cloud.always(faults.answer('{"risk": "high"}'))
    site.small.script(*map(faults.answer, ('{"risk": "High"}', '{"risk": "low"}'))).always(
        lambda request: faults.answer('{"risk": "low"}' if '"d"' in json.dumps(request.body) else "Who knows")
    )
    result = compare("--schema", "schema.json", "--concurrency", 1)
    assert grades() == [(True, True), (False, True), (False, True), (True, False)]
    assert [row["model_labelled"] for row in outcomes()] == [True, True, True, False]
    assert (result.exit_code, "model-labelled" in result.stdout) == (0, True)


def test_a_judge_grades_only_the_rows_with_no_expected_answer(compare, site):
    write({"prompt": "a", "expected": "small"}, {"prompt": "b"})
    assert "line 2: The row has no `expected`" in compare().stderr
    site.spare.always(lambda request: faults.answer(json.dumps({"correct": "From big" in str(request.body)})))
    for _ in range(2):
        assert compare("--judge", "spare").exit_code == 0
    assert grades() == [(True, False), (False, True)]
    assert [row["graded_by"] for row in outcomes()] == ["expected", "judge"]
    assert len(site.spare.requests) == 2
    Path("out.strong.jsonl").unlink()
    site.cloud.always(faults.answer("Something else."))
    assert "about other answers" in compare("--judge", "spare").stderr


def test_a_local_only_row_reaches_neither_a_cloud_model_nor_a_cloud_judge(compare, site):
    write(
        {"prompt": "private", "local_only": True}, {"prompt": "private too", "tier": "ward"}, {"prompt": "a"}
    )
    site.cloud.always(faults.answer('{"correct": true}'))
    for options in (("--judge", "spare"), ("--strong", "spare", "--judge", "big", "-o", "other.jsonl")):
        assert compare(*options).exit_code == 1
    assert len(site.cloud.requests) == 3
    assert "private" not in str(site.cloud.requests)


def test_a_budget_stops_the_dear_model(compare, site):
    site.configure("monthly-usd: 0")
    write({"prompt": "a", "expected": "x"})
    result = compare()
    assert (result.exit_code, site.cloud.requests, "budget" in result.stderr) == (1, [], True)


@pytest.mark.parametrize(
    ("row", "options", "said"),
    [
        ({"prompt": "a"}, (), "--schema or --judge"),
        ({"question": "a", "expected": "x"}, (), "line 1: The row has no `prompt`"),
        ({"prompt": "a", "expected": "x"}, ("--strong", "small"), "both mean small"),
        ({"prompt": "a", "expected": "x"}, ("--strong", "nothing"), "nothing"),
        ({"prompt": "a", "expected": "x"}, ("--local-only",), "local"),
        ({"prompt": "a", "expected": "x"}, ("--schema", "application.yml"), "not JSON"),
        ({"prompt": "a", "expected": "x"}, ("-o", "application.yml"), "holds something else"),
    ],
)
def test_a_mistake_ends_it_before_any_call(compare, site, row, options, said):
    write(row)
    result = compare(*options)
    assert (result.exit_code, said in result.stderr, site.small.requests) == (2, True, []), result.stderr


@pytest.mark.parametrize(
    ("answer", "expected", "right"),
    [
        ("**Paris**.", "paris", True),
        ("The Parisian way", "Paris", False),
        ("It is not Paris but Lyon", "Paris", False),
        ("수도는 서울입니다.", "서울", True),
        ("서울이 아닙니다", "서울", False),
        ("That makes $1,250.00.", "1250", True),
        ("12.5", 125, False),
        ("4 and 4 make 8", 4, False),
        ("It is -3", 3, False),
        ("10-3", 3, False),
        ("No, although some would say yes.", "yes", False),
        ("I have no idea.", "no", None),
        ("No it is not", "no", True),
        ("Certainly.", "yes", None),
        ("A good guess is C, since A is wrong.", "A", False),
        ("A good guess is C, since A is wrong.", "C", True),
        ("Both B and D fit. Final answer: **D**", "B", False),
        ("(c) Insulin", "C", True),
        ("B. On reflection, the answer is C.", "B", False),
        ("Bern or Basel", "Bern", None),
        ("The answer is Basel. Bern is smaller.", "Bern", None),
        ("The answer is the city of Bern.", "Bern", True),
        ("Basel rather than Bern", "Bern", False),
        ("About 3/4 of it", 4, False),
        ("About ¾ of it", 0.75, True),
        ("It is \\frac{3}{4}", "3/4", True),
        ("It fell to −12 °C", -12, True),
        ("It fell to −12 °C", 12, False),
        ("At 10:30", 30, False),
        ("Stage T3", 3, False),
        ("Some 2 million", 2, False),
        ("It is 7, not 9", 9, False),
        ("Answer: 17 + 4 = 21", 21, True),
        ("The answer is 21, from 17 and 4.", 21, True),
        ("She has 3 and buys 4.\nSo she owns 7 pens.", 7, True),
        ("21, the sum of 17 and 4", 4, None),
        ("6 or 7", 7, None),
        ("Fewer than 7", 7, None),
        ("2³", 23, False),
        ("1½ tablets", 1.5, True),
        ("Seven.", 7, True),
        ("It is 42. I checked 3 times.", 3, None),
        ("A) Bern\nB) Basel", "A", None),
        ("I see no acute fracture.", "fracture", None),
        ("It is .5", 5, False),
        ("NYC", ["New York", "nyc"], True),
        ('```json\n{"stage": "T2", "note": "x"}\n```', '{"stage": "t2"}', True),
        ('{"note": "x"}', {"stage": "T2"}, False),
        ("True.", True, True),
        ("", "Paris", False),
        ("", "?", False),
    ],
)
def test_an_answer_is_right_if_it_states_what_is_expected(answer, expected, right):
    assert Matcher([expected], exact=False).text(answer, expected) is right


@pytest.mark.parametrize(
    ("labels", "answer", "stated"),
    [
        (["A", "B"], "It is a hard one: B", "B"),
        (["A", "B"], "b", "B"),
        (["A", "B"], "A or B", None),
        (["yes", "no"], "Yes, there is no doubt.", "yes"),
        (["spam", "not spam"], "This is not spam", "not spam"),
        (["benign", "malicious"], "It isn't malicious; it looks benign", "benign"),
        (["benign", "malicious"], "Either benign or malicious", None),
    ],
)
def test_an_answer_to_a_classification_states_at_most_one_label(labels, answer, stated):
    matcher = Matcher(labels * 2, exact=False)
    assert [label for label in labels if matcher.text(answer, label)] == ([stated] if stated else [])


def test_exact_grading_allows_no_other_words():
    matcher = Matcher([], exact=True)
    assert (matcher.text("Paris.", "paris"), matcher.text("It is Paris", "paris")) == (True, False)


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("1.2345E+03", "It is 1,234.5.", "It is 3."),
        (0.00002, "About 2e-5", "About 5"),
        ("1234,5", "It is 1234.5", "It is 12345"),
        ("0,125", "0.125", "125"),
        ("1.234,5", "It is 1234.5", "It is 1.234"),
        ("12\xa0000", "It is 12,000", "It is 12"),
        ("1,2", "Both 1,2", "Both 1,3"),
    ],
)
def test_an_expected_number_may_be_as_a_spreadsheet_saves_it(expected, right, wrong):
    matcher = Matcher([expected], exact=False)
    assert (matcher.text(right, expected), matcher.text(wrong, expected)) == (True, False)


@pytest.mark.parametrize(
    "expected", ["2024-03-15", "15/03/2024", "3/15/2024", "15.03.2024", "2024/3/15", "15-Mar-2024"]
)
def test_an_expected_date_may_be_as_a_spreadsheet_saves_it(expected):
    matcher = Matcher([expected], exact=False)
    for answer in ("On 2024-03-15.", "It was March 15th, 2024", "The 15th of March 2024", f"On {expected}"):
        assert matcher.text(answer, expected) is True
    for answer in ("On 2024-03-16.", "It was not 15 March 2024", "On 31/31/2024", "In March"):
        assert matcher.text(answer, expected) is False
    assert matcher.typed({"day": "2024-03-15"}, expected)


@pytest.mark.parametrize("expected", ["03/04/2024", "4/3/24", "04-Mar-24"])
def test_a_date_that_reads_two_ways_gives_an_unsure_grade(expected):
    answers = (f"On {expected}", "On 2024-03-04", "On 2024-03-05")
    assert [Matcher([expected], exact=False).text(each, expected) for each in answers] == [True, None, False]


def test_a_number_that_reads_two_ways_is_refused_beside_a_decimal_comma(compare, site):
    write({"prompt": "a", "expected": "0,5"}, {"prompt": "b", "expected": "12.000"})
    result = compare()
    assert (result.exit_code, site.small.requests) == (2, [])
    assert "line 2: `expected` 12.000 can be read in two ways" in result.stderr


def test_an_unsure_grade_is_said_and_counted_apart(compare, site):
    write({"prompt": "a", "expected": "B"}, {"prompt": "b", "expected": "B"})
    says(site.small, a="B or C", b="C")
    says(site.cloud, a="B", b="B")
    assert "unsure on 1 line: 1." in compare().stdout
    assert [(row["weak_ok"], row["weak_unsure"]) for row in outcomes()] == [(False, True), (False, False)]
    report = json.loads(compare("--json").stdout)
    assert (report["weak"]["unsure"], report["only_strong_right"]["rows"]) == (1, 1)


@pytest.mark.parametrize(
    "names", [("--weak", "1", "--strong", "ward"), ("--weak", "small", "--strong", "spare")]
)
@pytest.mark.parametrize("ruled", ["layer1", "tiers.ward"])
def test_the_rules_of_either_compared_tier_bind_the_judge(compare, site, names, ruled):
    write({"prompt": "Write to ada@example.org"})
    site.cloud.always(faults.answer('{"correct": true}'))
    site.configure(f"tiers.ward.model: spare\n{ruled}.local-only: true")
    refused = compare(*names, "--judge", "big")
    assert (refused.exit_code, "local-only" in refused.stderr, site.small.requests) == (2, True, [])
    site.configure(f"tiers.ward.model: spare\n{ruled}.identifiers: mask")
    assert compare(*names, "--judge", "big").exit_code == 0
    assert "[EMAIL_1]" in str(site.cloud.requests) and "ada@" not in str(site.cloud.requests)
