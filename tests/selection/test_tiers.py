"""Tiers by name, and canaries."""

import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import registry
from registry import Allowance, ExecutionContext, create_container
from registry.cli import main
from registry.testing import faults
from tests.fleet import chain, dead


def tiered(*servers, vision=None, **top):
    tier = {"model": "b", "backups": ["c"], "aliases": ["gpt-4o"], "options": {"seed": 4}, **(vision or {})}
    return {**chain(*servers), "layer1": "a", "tiers": {"vision": tier}, **top}


@pytest.mark.parametrize(
    ("fields", "source"),
    [
        ({"tier": "vision"}, "tier:vision"),
        ({"tier": " Vision"}, "tier:vision"),
        ({"tier": "gpt-4o"}, "tier:vision"),
        ({"preferred_model": "gpt-4o"}, "tier:vision"),
        ({"preferred_model": "b"}, "tier:vision"),
        ({"security_task_type": "scan-reading"}, "security_task_type:SCAN_READING"),
        ({}, "intent:scan"),
    ],
)
def test_a_named_tier_has_its_own_backups_and_rules(connect, serve, fields, source):
    backup = serve()
    routing = {"enabled": True, "intents": {"scan": {"tier": "vision", "words": ["x-ray"]}}}
    more = {"task-types": {"scan-reading": "vision"}, "intent-routing": routing}
    client = connect(tiered(serve(), dead(serve()), backup, **more))
    reply = client.chat("Analyse this x-ray", ExecutionContext(**fields))
    assert (reply.model_id, reply.metadata["modelSelectionSource"]) == ("c", f"{source}:backup")
    assert backup.requests[0].body["seed"] == 4
    assert [(row.name, row.calls) for row in client.container.usage().report().by_tier] == [("vision", 1)]


def test_the_layers_have_names_too_and_an_unknown_name_is_refused(connect, serve):
    client = connect(tiered(serve(), serve(), serve()))
    assert client.chat("hi", ExecutionContext(tier="layer1")).model_id == "a"
    with pytest.raises(registry.InvalidRequestError, match="Did you mean 'vision'"):
        client.chat("hi", ExecutionContext(tier="vison"))


def test_an_allowance_takes_names(connect, serve):
    client = connect(tiered(serve(), serve(), serve()))
    context = ExecutionContext(tier="vision", allowance=Allowance("ward", {"Vision"}))
    assert client.chat("hi", context).model_id == "b"
    context.tier = 1
    with pytest.raises(registry.ModelSelectionError, match="no tier that this caller may use"):
        client.chat("hi", context)
    assert [(row.name, row.calls) for row in client.container.usage().report().by_caller] == [("ward", 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layer3: a:1", "under `tiers:`"),
        ("tiers: {layer1: a:1}", "stand at the top level"),
        ("tiers: {auto: a:1}", "means no tier"),
        ("tiers: {'3': a:1}", "starts with a letter"),
        ("tiers: {x: {backups: [a:1]}}", "has backups but no 'model'"),
        ("tiers: {x: a:1, y: {model: a:1, aliases: [X]}}", "names both the tiers"),
        ("tiers: {code: a:1}\nmodels: {b:1: {aliases: [code]}}", "and the model 'b:1'"),
        ("tiers: {vision: a:1}\ntask-types: {scan: vison}", "Did you mean 'vision'"),
        ("gateway: {keys: {k: {key: x, layers: [3]}}}", "no tier 'layer3'"),
        ("layer1: {model: a:1, canary: b:1}", "percent"),
        ("layer1: {model: a:1, canary: {model: a:1, percent: 5}}", "needs another model"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message):
    Path("application.yml").write_text(text)
    with pytest.raises(registry.ConfigError, match=r"application\.yml:\d") as caught:
        create_container()
    assert message in str(caught.value)


def test_a_variable_sets_a_named_tier(monkeypatch):
    Path("application.yml").write_text("tiers: {long-read: {model: a:1, backup: b:1}}")
    monkeypatch.setenv("MODELREG_TIERS__LONG_READ__BACKUPS", "c:1,d:1")
    assert create_container().registry().snapshot().tiers["long-read"].chain == ("a:1", "c:1", "d:1")


def canary_users(percent):
    settings = {"layer1": {"model": "old:1", "canary": {"model": "new:1", "percent": percent}}}
    strategy = create_container(settings=settings).selection_strategy()
    contexts = (ExecutionContext(tier=1, user_id=f"user{n}") for n in range(2000))
    return {each.user_id for each in contexts if strategy.select_model(each).model_id == "new:1"}


def test_a_canary_keeps_its_users_as_its_share_grows():
    few, more = canary_users(5), canary_users(20)
    assert few == canary_users(5) and few < more
    assert 70 < len(few) < 130 and 340 < len(more) < 460 and not canary_users(0)


def test_the_tier_stands_behind_its_canary_and_the_report_shows_both(connect, serve):
    trial = serve()
    client = connect(
        tiered(serve(), serve(), serve(), trial, vision={"canary": {"model": "d", "percent": 50}})
    )
    replies = [client.chat("hi", ExecutionContext(tier="vision")) for _ in range(60)]
    sources = [reply.metadata["modelSelectionSource"] for reply in replies]
    assert set(sources) == {"tier:vision", "tier:vision:canary"}
    trial.script(faults.error(500))
    extra = 0
    while len(trial.requests) == sources.count("tier:vision:canary"):
        assert client.chat("hi", ExecutionContext(tier="vision")).model_id == "b"
        extra += 1
    primary, canary = client.container.usage().report().canaries
    assert (primary.role, primary.usage.name, canary.role, canary.usage.name) == (
        "primary",
        "b",
        "canary",
        "d",
    )
    assert (primary.usage.calls + canary.usage.calls, canary.usage.fallbacks) == (60 + extra, 1)


def test_a_cloud_canary_gets_no_local_only_prompt(connect, serve):
    cloud = serve()
    rules = {"local-only": True, "canary": {"model": "d", "percent": 100}}
    settings = tiered(serve(), serve(), serve(), cloud, vision=rules)
    settings["runtimes"]["on-d"]["local"] = False
    assert (
        connect(settings).chat("hi", ExecutionContext(tier="vision")).model_id == "b" and not cloud.requests
    )


def test_commands_take_and_show_named_tiers(serve):
    servers = [serve(), serve(), serve(), serve("from the canary")]
    settings = tiered(*servers, vision={"canary": {"model": "d", "percent": 100}})
    Path("application.yml").write_text(yaml.safe_dump(settings))
    Path("rows.jsonl").write_text('{"prompt": "hi", "tier": "vision"}')

    def run(*words):
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    assert run("chat", "--tier", "vision", "hi").strip() == "from the canary"
    run("batch", "rows.jsonl", "-o", "out.jsonl")
    assert json.loads(Path("out.jsonl").read_text())["model_id"] == "d"
    assert "d gets 100% of calls" in run("explain", "--tier", "vision")
    assert "vision canary" in run("models") and "Canaries" in run("usage")
    assert run("usage", "--by", "tier", "--csv").splitlines()[1].startswith("vision,2,")
