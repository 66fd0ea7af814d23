import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from registry import create_container
from registry.routing.policy import load_policy
from tests.routing.support import outcomes

MODELS = {"weak_model": "small", "strong_model": "big"}


def write(rows, **more):
    Path("outcomes.jsonl").write_text("".join(json.dumps(row | more) + "\n" for row in rows))


@pytest.fixture
def tune(modelreg):
    return lambda *options: modelreg("tune", "outcomes.jsonl", "-o", "policy.json", *options)


def test_a_tuned_policy_routes_live_calls(tune, site):
    write(outcomes(600), **MODELS)
    result = tune("--max-harm", "2.5%")
    assert "at most 2.5% of prompts" in result.stdout
    assert "prompts like those given" in result.stdout
    assert ElementTree.parse("policy.svg").find("{*}polyline") is not None
    tune("--max-harm", "0.1")
    site.configure("routing: {policy: policy.json}")
    with create_container().client() as client:
        assert [client.chat(text).model_id for text in ("greet Ann", "prove it")] == ["small", "big"]
    assert load_policy("policy.json").refusal("router", "spare", "big")


def test_the_policy_holds_no_text_and_no_trace_of_a_rare_word(tune):
    write({**row, "prompt": f"{row['prompt']} Roe"} if n < 4 else row for n, row in enumerate(outcomes(300)))
    tune()
    assert "prove" not in Path("policy.json").read_text()
    bands = 10_000
    assert sum(word > bands for word in load_policy("policy.json").weak.words) == 2


def test_a_cascade_s_saving_counts_layer_1_s_cost_for_every_prompt(tune):
    write(outcomes(300), weak_cost="0.001", strong_cost=0.01, weak_answer="Yes")
    router, cascade = (json.loads(tune("--json", *more).stdout) for more in ((), ("--cascade",)))
    assert router["saving"] == pytest.approx(0.9 * router["kept"])
    assert cascade["saving"] == pytest.approx(cascade["kept"] - 0.1)
    assert load_policy("policy.json").kind == "cascade"


def test_a_spreadsheet_gives_the_same_policy(tune, modelreg):
    write(rows := list(outcomes(200)))
    tune()
    with Path("table.csv").open("w", encoding="utf-8-sig", newline="") as file:
        cells = ([str(value).upper() for value in row.values()] for row in rows)
        csv.writer(file, delimiter=";").writerows([["Prompt", "Weak OK", "strong-ok"], [], *cells])
    modelreg("tune", "table.csv", "-o", "other.json")
    assert load_policy("other.json") == load_policy("policy.json")


@pytest.mark.parametrize(("count", "warns"), [(130, True), (213, False)])
def test_it_says_when_one_row_can_decide_the_result(tune, count, warns):
    write(outcomes(count))
    assert ("one odd row" in tune().stdout) == warns


def test_each_bad_row_is_named_and_no_policy_is_written(tune):
    rows = list(outcomes(200))
    rows[2]["weak_ok"], rows[4]["weak_confidence"] = "maybe", 87
    del rows[6]["strong_ok"]
    write(rows)
    with Path("outcomes.jsonl").open("a") as file:
        file.write("\n{broken\n")
    result = tune()
    assert result.exit_code == 2
    for said in ("line 3: `weak_ok`", "line 5: `weak_confidence`", "line 7: The row has no", "line 202"):
        assert said in result.stderr
    assert not Path("policy.json").exists()


@pytest.mark.parametrize(
    ("rows", "options", "said"),
    [
        (list(outcomes(30)), (), "at least 122"),
        ([], (), "there are 0"),
        (list(outcomes(200)), ("--max-harm", "0.001"), "at least 3,738"),
        (list(outcomes(200)), ("--max-harm", "5"), "such as 0.05"),
        (list(outcomes(200)), ("--max-harm", "nan"), "such as 0.05"),
        (list(outcomes(200)), ("--cascade",), "weak_answer"),
        ([row | {"weak_model": row["prompt"]} for row in outcomes(200)], (), "line 2: `weak_model`"),
        (list(outcomes(200)), ("-o", "outcomes.jsonl"), "other than a policy"),
    ],
    ids=range(8),
)
def test_what_cannot_be_tuned_says_why(tune, rows, options, said):
    write(rows)
    result = tune(*options)
    assert (result.exit_code, said in result.stderr) == (2, True), result.stderr


def test_somebody_else_s_picture_is_not_overwritten(tune):
    write(outcomes(200))
    Path("policy.svg").write_text("<svg>A logo</svg>")
    assert tune().exit_code == 2
    assert Path("policy.svg").read_text() == "<svg>A logo</svg>"


def test_a_table_s_mistakes_get_remedies_that_tune_has(modelreg):
    Path("table.csv").write_text("question,weak_ok,strong_ok\nHi,1,1\n")
    assert "--column" not in modelreg("tune", "table.csv", "-o", "policy.json").stderr
    Path("table.csv").write_text("prompt,weak_ok,strong_ok,Weak OK\nHi,0,1,1\n")
    assert "line 2: `Weak OK` is given twice" in modelreg("tune", "table.csv", "-o", "policy.json").stderr


@pytest.mark.parametrize("has_a_sign", [True, False])
def test_no_policy_is_clearly_over_the_bound_on_a_rare_label(tune, has_a_sign):
    def row(number, label, weak_ok):
        word = "fever" if has_a_sign and label == "Sepsis" else "note"
        return {
            "prompt": f"{word} {number}",
            "expected": {"risk": label},
            "weak_ok": weak_ok,
            "strong_ok": True,
        }

    write(
        [
            *(row(n, "none", True) for n in range(970)),
            *(row(n, "Sepsis", n % 5 < 3) for n in range(970, 1000)),
        ]
    )
    found = json.loads(tune("--json").stdout)
    rare = found["labels"][0]
    assert (rare["label"], rare["rows"], rare["lowered_threshold"]) == ("risk: sepsis", 30, True)
    assert rare["harmed"] <= 0.05 and (found["kept"] > 0.9) is has_a_sign
    assert "clearly over the bound for: risk: sepsis" in tune().stdout


@pytest.mark.parametrize("doubt", [{"strong_unsure": True}, {"strong_whole": False}])
def test_an_unsure_grade_or_a_cut_off_strong_answer_counts_as_harm(tune, doubt):
    write(({"prompt": f"note {n}", "weak_ok": False, "strong_ok": False} for n in range(300)), **doubt)
    found = json.loads(tune("--json").stdout)
    assert (found["unsure"], found["kept"] < 0.05) == (300, True)
