"""A month with outages and a restart, and the two questions that are asked of it."""

import csv
import io
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from registry import Allowance, ExecutionContext, create_container
from registry.testing import ManualClock, faults
from tests.audit.conftest import local_and_cloud, sql

OUTAGES = (3, 4, 17, 30, 31)
ODD_USER = "=cmd|\x1b[2J\u202e\n9 forged"


@pytest.fixture
def month(serve):
    """From 30 May to 1 July 2026, each of two teams makes a call a day. Gives the cloud's host."""
    local, cloud = serve(), serve()
    settings = local_and_cloud(local, cloud, identifiers="mask", **{"health-interval-ms": 0})
    Path("application.yml").write_text(yaml.safe_dump(settings))
    clock = ManualClock(datetime(2026, 5, 30, 12, tzinfo=UTC).timestamp())
    for days in range(-1, 15), range(15, 32):
        with create_container(clock=clock).client() as client:
            for day in days:
                local.always(faults.error(400) if day in (0, *OUTAGES) else faults.answer())
                for team, user in ("ward", "ann"), ("lab", ODD_USER):
                    caller = Allowance(f"{team}-app", team=Allowance(team))
                    context = ExecutionContext(tier=1, allowance=caller, user_id=user, labels={"use": team})
                    client.chat(f"Day {day}: write to ann@example.org", context)
                clock.advance(86_400)
    return cloud.url.split("//")[1]


def lines(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def table(result):
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_one_command_says_what_left_and_whether_the_list_is_whole(modelreg, month):
    result = modelreg("audit", "--month", "2026-06")
    assert (result.exit_code, lines(result)[:2]) == (
        0,
        ["2026-06: 8 sends to 1 host", "The chain is whole: 13 records."],
    )
    assert f"{month} 8 0 8 2026-06-03 2026-06-30 b" in lines(result)
    assert len(lines(result)) == 7 + 1 + 8 and not {"\x1b", "\u202e"} & set(result.stdout)
    sql("UPDATE audit SET record = replace(record, 'ann', 'bob') WHERE number = 6")
    for command in ["--verify"], ["--month", "2026-06"]:
        result = modelreg("audit", *command)
        assert result.exit_code == 1 and "broken at record 6" in result.stderr
    assert json.loads(modelreg("audit", "--verify", "--json").stdout)["number"] == 6


def test_one_command_gives_each_teams_bill_by_model(modelreg, month):
    by = ("usage", "--month", "2026-06", "--by", "Team, model")
    bills = [(row["team"], row["model"], row["calls"], row["cost"]) for row in table(modelreg(*by, "--csv"))]
    assert bills == [
        (team, *bill) for team in ("lab", "ward") for bill in [("b", "4", "0.08"), ("a", "30", "0")]
    ]
    assert "ward b 4 0 40 20 $0.08" in lines(modelreg(*by))
    by_label = json.loads(modelreg("usage", "--from", "2026-07-01", "--by", "label:use", "--json").stdout)
    assert [(row["label:use"], row["cost"]) for row in by_label] == [("lab", "0.02"), ("ward", "0.02")]
    assert any(line.endswith(" 0 8 0") for line in lines(modelreg("usage", "--month", "2026-06")))


def test_exports_hold_each_send_and_call_and_users_text_stays_text(modelreg, month):
    days = ("--from", "2026-06-30", "--to", "2026-07-01")
    result = modelreg("audit", *days, "--json")
    sends = [json.loads(line) for line in result.stdout.splitlines()]
    assert [each["user_id"] for each in sends] == ["ann", ODD_USER] * 2 and result.stdout.isascii()
    assert {"time", "request_id", "model_id", "host", "sha256"} < sends[0].keys()
    calls = table(modelreg("usage", "--calls", *days, "--csv"))
    assert [(row["request_id"], row["locality"]) for row in calls] == [
        (s["request_id"], "local, masked") for s in sends
    ]
    for rows in calls, table(modelreg("audit", *days, "--label", "use=lab", "--csv")):
        assert rows[1]["user_id"].startswith("'=cmd|\\x1b")
    every = [json.loads(line) for line in modelreg("usage", "--calls", "--json").stdout.splitlines()]
    assert len(every) == len(lines(modelreg("usage", "--calls"))) - 1 == 66
    assert [(each["locality"], each["cost"]) for each in every[-1]["attempts"]] == [
        ("local", "0"),
        ("masked", "0.02"),
    ]


def test_heads_are_saved_signed_and_checked_after_pruning(modelreg, month, monkeypatch):
    monkeypatch.setenv("MODELREG_RECEIPT_KEY", "a key of some length")
    Path("heads.txt").write_text("\ufeff" + modelreg("audit", "--verify").stdout, newline="\r\n")
    assert lines(modelreg("audit", "--prune-before", "2026-06-01")) == [
        "Deleted 3 records from before 2026-06-01."
    ]
    assert "pruning" in lines(modelreg("audit", "--changes"))[1]
    assert lines(modelreg("audit", "--verify", "--head", "heads.txt"))[:2] == [
        "The chain is whole: 11 records, after 3 that were pruned.",
        "It agrees with 1 saved head.",
    ]
    sql("DELETE FROM audit; DELETE FROM audit_ends")
    assert [modelreg("audit", "--verify", *head).exit_code for head in ([], ["--head", "heads.txt"])] == [
        0,
        1,
    ]


def test_a_record_that_cannot_be_read_hides_no_other(modelreg, month):
    sql("UPDATE audit SET record = 'gone' WHERE number = 4")
    result = modelreg("audit", "--csv")
    assert (result.exit_code, len(table(result))) == (1, 11) and "record 4" in result.stderr


def test_what_left_while_audit_was_off_or_is_no_longer_kept_is_owned_up_to(modelreg, month):
    with create_container(settings={"audit": "off"}).client() as client:
        client.chat("Hi", ExecutionContext(tier=2))
    assert "Not listed: 1 attempt that left while `audit` was off." in lines(modelreg("audit"))
    sql("DELETE FROM chunks WHERE id = (SELECT min(id) FROM chunks)")
    for form in ["--calls"], ["--by", "team,label:use"]:
        result = modelreg("usage", "--from", "2026-05-01", *form)
        assert result.exit_code == 1 and "ledger-retention-days" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("audit --from 31/12/2026", "A day is written like"),
        ("audit --from 2026-06-02 --to 2026-06-01", "is after the last"),
        ("audit --label purpose", "NAME=VALUE"),
        ("audit --verify --user ann", "take no filter"),
        ("audit --verify --head application.yml", "holds no head"),
        ("usage --by team,model,day", "by two different ones"),
        ("usage --by teams", "Did you mean 'team'?"),
        ("usage --calls --month 2026-06 --to 2026-06-03", "not both"),
    ],
)
def test_a_bad_argument_is_named(modelreg, site, arguments, words):
    result = modelreg(*arguments.split())
    assert (result.exit_code, result.stdout) == (2, "") and words in result.stderr
