"""Teams, roles, users and keys that are not stored."""

import json

import pytest
import yaml
from click.testing import CliRunner

from registry import ConfigError, create_container
from registry.cli import main
from registry.testing import faults
from tests.fleet import chain
from tests.gateway.support import PAID, bearer, keys, refusal, write_config


@pytest.fixture
def paid(gateway, serve):
    """A gateway on which each call with `max_tokens=1000` costs a dollar."""

    def start(callers, **top):
        upstream = serve().always(faults.answer(usage=(10, 1000)))
        web = gateway(chain(upstream, models={"a": PAID}, gateway=callers, **top))
        web.pays = lambda name, **more: web.chat(key=f"{name}-secret", max_tokens=1000, **more).is_success
        return web

    return start


@pytest.mark.parametrize("name", ["kim", "kim.user@example.org", "007", "null", "김"])
def test_a_new_key_works_by_its_printed_line_and_its_digest_is_no_key(gateway, serve, tmp_path, name):
    printed = CliRunner().invoke(main, ["key", "new", name]).stdout
    key, line = (each.strip() for each in printed.splitlines() if each.startswith(" "))
    file = tmp_path / "live.yml"
    file.write_text(f"{yaml.safe_dump(chain(serve()))}gateway:\n  keys:\n    {line}\n", "utf-8")
    web = gateway(file=file)
    assert web.get("/status.json", headers=bearer(key)).json()["key"] == name
    assert key not in line and web.chat(key=line.split('"')[-2]).status_code == 401


@pytest.mark.parametrize(
    ("key", "complaint"),
    [
        ({}, "key' is missing"),
        ({"key-sha256": "pasted-secret"}, "64 hex digits"),
        ({"key": "pasted-secret", "key-sha256": "a" * 64}, "Keep one"),
        ({"key": "k", "team": "wrad"}, "Did you mean 'ward'"),
        ({"key": "k", "team": "${NO_TEAM}"}, "empty variable"),
        ({"key": "k", "role": "root"}, "admin"),
        ({"key": "k", "user": "kim", "user-header": "X-User"}, "Keep one"),
        ({"key": "k", "user-header": "Authorization"}, "holds a secret"),
    ],
)
def test_a_mistaken_key_is_refused_with_its_cause(key, complaint, monkeypatch, tmp_path):
    monkeypatch.setenv("NO_TEAM", "")
    file = write_config(tmp_path / "keys.yml", {"gateway": {"keys": {"kim": key}, "teams": {"ward": {}}}})
    with pytest.raises(ConfigError, match=complaint) as caught:
        create_container(file).registry()
    assert "pasted-secret" not in str(caught.value)


def test_a_call_must_fit_its_keys_budget_and_its_teams(paid):
    callers = keys(one={"team": "ward", "daily-usd": 1}, two={"team": "ward"}, ward={}, ops={"role": "admin"})
    web = paid(callers | {"teams": {"ward": {"monthly-usd": 2}, "lab": {"daily-usd": 9}}})
    assert [web.pays(name) for name in ("one", "one", "two", "two", "ward")] == [
        True,
        False,
        True,
        False,
        True,
    ]

    seen = web.get("/status.json", headers=bearer("two-secret")).json()
    assert [(each["scope"], float(each["spent"])) for each in seen["budgets"]] == [("team:ward", 2)]
    assert web.metric("budget_limit_usd", "ops-secret", scope="team:lab") == 9
    assert web.metric("cost_usd_total", "ops-secret", team="ward") == 2
    teams = web.get("/status.json", headers=bearer("ops-secret")).json()["month"]["by_team"]
    assert [(team["name"], float(team["cost"])) for team in teams] == [("ward", 2)]


@pytest.mark.parametrize(
    ("limit", "outcomes"),
    [
        ({"layers": [1]}, [403, 403]),
        ({"models": ["a"]}, [403, 403]),
        ({"local-only": True}, [403, 403]),
        ({"expires": "2020-01-01"}, [401, 401]),
        ({"rate-limit": {"requests-per-minute": 1}}, [200, 429]),
    ],
    ids=str,
)
def test_a_teams_limits_bind_its_keys_whatever_their_own(gateway, serve, limit, outcomes):
    settings = chain(serve(), serve(), layer={"backups": []}, layer2="b", runtimes={"on-b": {"local": False}})
    callers = keys(one={"team": "ward", "layers": [1, 2]}, two={"team": "ward", "role": "admin"})
    web = gateway(settings | {"gateway": callers | {"teams": {"ward": limit}}})
    assert [web.chat("b", key=key).status_code for key in ("one-secret", "two-secret")] == outcomes


def test_auto_is_the_one_tier_that_a_key_and_its_team_share(gateway, serve):
    callers = keys(app={"team": "lab", "layers": [1, 2]}) | {"teams": {"lab": {"layers": [2]}}}
    web = gateway(chain(serve(), serve(), layer={"backups": []}, layer2="b", gateway=callers))
    assert web.chat("auto", key="app-secret").json()["model"] == "b"


def test_each_role_sees_and_does_only_its_own(paid):
    web = paid(
        keys(dev={}, app={}, eye={"role": "monitor"}, ops={"role": "admin"}), **{"per-user": {"daily-usd": 1}}
    )
    assert web.pays("app", user="olga")
    pages = {
        name: web.get("/status.json", headers=bearer(f"{name}-secret")) for name in ("dev", "eye", "ops")
    }
    assert ["olga" in page.text for page in pages.values()] == [False, False, True]
    assert ["month" in page.json() for page in pages.values()] == [False, True, True]
    assert [web.get("/metrics", headers=bearer(f"{name}-secret")).status_code for name in pages] == [
        403,
        200,
        200,
    ]
    for response in web.chat(key="eye-secret"), web.embed(key="eye-secret"):
        assert refusal(response) == (403, "role_not_allowed")


def test_nobody_sheds_a_users_budget_or_spends_anothers(paid):
    team = {"team": "ward"}
    callers = keys(
        one={}, two={}, red=team, blue=team, kim={"user": "kim"}, ui={"user-header": "X-User-Email"}
    )
    web = paid(callers | {"teams": {"ward": {}}}, **{"per-user": {"daily-usd": 1}})

    assert [web.pays("one"), web.pays("one", user="")] == [True, False]
    assert [web.pays(name, user="kim") for name in ("one", "two", "red", "blue")] == [True, True, True, False]
    assert [web.pays("kim", user=claimed) for claimed in ("x", "y")] == [True, False]
    assert [web.pays("ui", headers={"x-user-email": name}) for name in ("kim", "lee")] == [False, True]
    assert [web.pays("ui", user=claimed) for claimed in ("x", "y")] == [True, False]
    assert not web.pays("one", headers={"x-user-email": "ann"})


@pytest.mark.parametrize(
    "user_id",
    [
        lambda session: f"user_{'ab' * 32}_account__session_{session}",
        lambda session: json.dumps({"device_id": "ab" * 32, "session_id": session, "cc_entrypoint": session}),
    ],
    ids=["suffix", "json"],
)
def test_a_new_session_of_claude_code_is_the_same_user(paid, user_id):
    web = paid(keys(dev={}), **{"per-user": {"daily-usd": 1}})
    body = {"model": "layer1", "max_tokens": 1000, "messages": [{"role": "user", "content": "Hello"}]}
    responses = [
        web.post(
            "/v1/messages", json=body | {"metadata": {"user_id": user_id(n)}}, headers=bearer("dev-secret")
        )
        for n in ("1-a", "2-b")
    ]
    assert [each.status_code for each in responses] == [200, 429]
    assert web.container.usage().recent()[0].user_id == "key:dev/claude-code:abababababab"
