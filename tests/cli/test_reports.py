import csv
import io
import json
from pathlib import Path

import pytest

from registry import ExecutionContext, create_container
from registry.testing import faults
from tests.fleet import chain


def lines(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_explain_judges_each_candidate_and_calls_none(modelreg, site):
    args = ("explain", "--tier", 2, "--model", "[red]smal", "Some prompt")
    explanation = json.loads(modelreg(*args, "--json").stdout)
    verdicts = [(each["model_id"], each["verdict"]) for each in explanation["candidates"]]
    assert verdicts == [
        ("[red]smal", "passed_over"),
        ("big", "chosen"),
        ("small", "standby"),
        ("spare", "standby"),
    ]
    shown = lines(modelreg(*args))
    assert shown[0] == "big would answer."
    assert "passed over [red]smal (explicit_model)" in shown
    assert f"this request big {site.cloud.url}/v1" in shown
    assert not (site.small.requests or site.cloud.requests)


def test_explain_says_where_each_setting_came_from(modelreg, site, monkeypatch):
    monkeypatch.setenv("MODELREG_LAYER2__TIMEOUT_MS", "1234")
    shown = lines(modelreg("explain", "--tier", 2))
    assert "timeout-ms 1234" in shown
    assert "layer2.timeout-ms 1234 MODELREG_LAYER2__TIMEOUT_MS" in shown
    assert "layer1.backup.model spare application.yml:1" in shown


@pytest.mark.parametrize("command", ["explain", "check", "models"])
@pytest.mark.parametrize("args", [[], ["--json"]])
def test_no_report_shows_a_secret(modelreg, serve, command, args):
    address = serve(models=["m"]).url.replace("//", "//me:hush1@")
    Path("application.yml").write_text(f"""
layer1: {{model: lab/m}}
gateway: {{keys: {{team: {{key: hush2-hush2-hush2-hush2}}}}}}
runtimes:
  lab:
    provider: vllm
    base-url: {address}
    api-key: hush3
    headers: {{x-token: hush4}}
    extra-body: {{token: hush5}}
""")
    result = modelreg(command, *args)
    assert result.exit_code == 0
    assert "lab" in result.output
    assert "hush" not in result.output


def test_a_long_list_keeps_its_columns_and_explain_leaves_out_other_models(modelreg):
    models = {f"m{n}": {"runtime": "vllm"} for n in range(300)}
    Path("application.yml").write_text(json.dumps({"layer1": "m7", "models": models}))
    heading, *rows = modelreg("models").stdout.splitlines()
    assert sorted(row.split()[0] for row in rows) == sorted(models)
    assert {(row.index("vllm"), len(row)) for row in rows} == {(heading.index("Runtime"), len(heading))}
    shown = modelreg("explain", "--tier", 1).stdout
    assert "models.m7.runtime" in shown and "models.m8" not in shown


def test_models_lists_layers_places_and_prices(modelreg, site):
    assert lines(modelreg("models"))[1:] == [
        "small 1 gpu1 yes free",
        "big 2 cloud no 0.0001, 0",
        "spare 1 backup gpu2 yes second free",
    ]
    assert json.loads(modelreg("models", "--json").stdout)[1]["price"] == {"input": "0.0001", "output": "0"}


def test_models_available_asks_the_servers(modelreg, site):
    site.spare.models.append("odd\x1b[2J")
    site.small.stop()
    assert lines(modelreg("models", "--available", "gpu2")) == ["gpu2 spare", r"gpu2 odd\x1b[2J"]
    result = modelreg("models", "--available", "--json")
    assert result.exit_code == 1
    assert [bool(each["problem"]) for each in json.loads(result.stdout)] == [True, False, False]
    assert "Did you mean 'gpu2'?" in modelreg("models", "--available", "gpu22").stderr


def test_check_passes_and_shows_the_ways_out(modelreg, site):
    result = modelreg("check")
    assert (result.exit_code, lines(result)[-1]) == (0, "Ready.")
    assert f"layer 2 big {site.cloud.url}/v1" in lines(result)
    assert not site.small.requests
    assert modelreg("check", "--warm-up").exit_code == 0
    assert (len(site.small.requests), len(site.cloud.requests)) == (1, 0)


def test_check_reports_each_problem_with_its_fix(modelreg, site):
    site.small.models.clear()
    site.spare.stop()
    Path("taken").write_text("This is no database, but it is long enough to look like one. " * 9)
    site.configure("state: taken")
    result = modelreg("check")
    assert (result.exit_code, lines(result)[-1]) == (1, "3 problems.")
    assert "ollama pull small" in result.stdout
    assert "ollama serve" in result.stdout
    assert json.loads(modelreg("check", "--json").stdout)["store"]["problem"]


@pytest.fixture
def used(site):
    site.configure("monthly-usd: 0.00001")
    site.small.script(faults.error(400))
    site.cloud.always(faults.answer(usage=(50_000, 5)))
    with create_container().client() as client:
        client.chat("Hi", ExecutionContext(tier=1, user_id="=1+1", request_id="first"))
        client.chat("Hi", ExecutionContext(tier=2, user_id="ann;@x"))
    return site


def test_usage_shows_the_month(modelreg, used):
    shown = lines(modelreg("usage"))
    assert shown[0].endswith("(UTC): 2 calls, $0.000005")
    assert f"total {'█' * 10}{'░' * 10} 50% $0.000005 of $0.00001" in shown
    assert "big 1 0 50,000 5 $0.000005" in shown
    assert "bad_request 1 call 50.0%" in shown
    assert "Saved $0.000000001: $0.000005 in place of $0.000005001" in shown
    assert any(line.startswith("median ") for line in shown)
    assert json.loads(modelreg("usage", "--json").stdout)["saving"]["saved"] == "0.000000001"
    assert lines(modelreg("usage", "--month", "2020-1"))[0] == "2020-01 (UTC): 0 calls, $0.00"


def test_usage_says_when_it_has_not_found_the_application(modelreg, used):
    assert not modelreg("usage").stderr
    Path("application.yml").rename("elsewhere.yml")
    result = modelreg("usage")
    assert "0 calls" in result.stdout and "--config" in result.stderr


def test_usage_fits_an_ascii_terminal(on_terminal, used):
    assert b"#" * 10 in on_terminal("usage", encoding="ascii")


def test_usage_as_csv_holds_no_formula(modelreg, used):
    rows = csv.DictReader(io.StringIO(modelreg("usage", "--by", "user", "--csv").stdout))
    assert [(row["user"], row["cost"]) for row in rows] == [("ann;'@x", "0.000005"), ("'=1+1", "0")]
    assert ",'=1+1," in modelreg("usage", "--request", "first", "--csv").stdout


def test_a_request_id_finds_its_record(modelreg, used):
    assert "answered by spare (tier:1:backup)" in modelreg("usage", "--request", "first").stdout
    [record] = json.loads(modelreg("usage", "--request", "first", "--json").stdout)
    assert [attempt["error_kind"] for attempt in record["attempts"]] == ["bad_request", None]
    assert modelreg("usage", "--request", "other").exit_code == 1


@pytest.mark.parametrize("args", [["--month", "May"], ["--json", "--csv"], ["--request", "x", "--by", "day"]])
def test_usage_refuses_bad_options(modelreg, site, args):
    assert modelreg("usage", *args).exit_code == 2


def test_usage_rounds_a_cost_that_has_no_last_digit(modelreg, site):
    site.configure("tiers: {trial: {model: big, canary: {model: small, percent: 0}}}")
    site.cloud.script(*[faults.answer(usage=(tokens, 1)) for tokens in (40_000, 30_000, 30_000)])
    with create_container().client() as client:
        for _ in range(3):
            client.chat("Hi", ExecutionContext(tier="trial"))
    assert any(
        line.startswith("trial primary") and line.endswith(" $0.000003333")
        for line in lines(modelreg("usage"))
    )


def test_a_calls_record_says_which_budget_refused_it_and_how_long_it_queued(connect, serve):
    limited = {
        "a": {"price": {"input": 1000, "output": 1000}},
        "b": {"rate-limit": {"requests-per-minute": 1}},
    }
    face = connect(chain(serve(), serve(), models=limited, **{"monthly-usd": 0, "timeout-ms": 90_000}))
    for _ in range(2):
        face.chat("Hi", ExecutionContext(tier=1))
    second, first = face.container.usage().recent()
    assert first.refused_by == second.refused_by == (("a", "total"),) and first.waited_ms == 0
    assert 0 < second.waited_ms <= second.latency_ms
