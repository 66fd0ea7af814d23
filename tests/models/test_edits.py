"""A live edit never drops a guard by leaving it out."""

import asyncio
import os
from pathlib import Path

import pytest

from registry import ConfigError, create_container
from registry.testing import ScriptedModel

BASE = "layer1:\n  model: qwen2.5:7b\n"


def edited(before, after):
    Path("application.yml").write_text(before)
    registry = create_container().registry()
    Path("application.yml").write_text(after)
    registry.refresh_models()
    return registry.snapshot().settings


@pytest.mark.parametrize(
    ("kept", "lost"),
    [
        ("", "  local-only: true"),
        ("", "local-only: true"),
        ("", "monthly-usd: 5"),
        ("", "per-user: {daily-usd: 1}"),
        ("", "identifiers: mask"),
        ("", "tiers: {ward: {model: 'a:1', local-only: true}}"),
        ("", "runtimes: {ollama: {local: false}}"),
        ("", "runtimes: {ollama: {rate-limit: {concurrent-calls: 2}}}"),
        ("layer2: gpt-4o\n", "models: {gpt-4o: {monthly-usd: 5}}"),
        ("layer2: gpt-4o\n", "models: {gpt-4o: {runtime: ollama}}"),
        ("layer2: gpt-4o\n", "runtimes: {openai: {base-url: 'http://127.0.0.1:9'}}"),
        ("local-only: false\n---\n", "local-only: true"),
        ("monthly-usd: 500\n---\n", "monthly-usd: 5"),
        ("identifier-rules:\n  terms:\n  - Ann\n", "  - Bob"),
        ("", "  aliases: [gpt-4o]"),
        ("", "models: {'qwen2.5:7b': {aliases: [gpt-4o]}}"),
        ("layer2: gpt-4o\n", "task-types: {forensic-analysis: 1}"),
        ("layer2: gpt-4o\nintent-routing:\n  enabled: true\n", "  intents: {ward: {tier: 1, words: [bed]}}"),
        ("default-model: gpt-4o\n", "layer2: llama3.1:70b"),
        ("gateway:\n  keys:\n    ward:\n      key: secret\n", "      layers: [1]"),
    ],
)
def test_a_save_that_stops_short_of_a_guard_is_refused(kept, lost):
    with pytest.raises(ConfigError, match=r"was set at application\.yml:\d+, and is now left out"):
        edited(BASE + kept + lost, BASE + kept)


@pytest.mark.parametrize(
    ("line", "variable"),
    [
        ("", "MODELREG_LOCAL_ONLY"),
        ("local-only: false", "MODELREG_LOCAL_ONLY"),
        ("local-only: ${SAFE:false}", "SAFE"),
    ],
)
def test_a_deleted_dotenv_keeps_its_guard(clock, caplog, line, variable):
    Path("application.yml").write_text(BASE + line)
    Path(".env").write_text(f"{variable}=true")
    registry = create_container(clock=clock).registry()
    Path(".env").unlink()
    clock.advance(2)
    assert registry.snapshot().settings.local_only and "set it to false, or restart" in caplog.text


def test_a_guard_ends_when_it_is_switched_off_in_so_many_words():
    settings = edited(BASE + "local-only: true\nmonthly-usd: 5", BASE + "local-only: false\nmonthly-usd: Off")
    assert (settings.local_only, settings.monthly_usd) == (False, None)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("local-only: false\nmonthly-usd: off\nretries: 2", ""),
        ("layer2: gpt-4o\nmodels: {gpt-4o: {monthly-usd: 5}}", "layer2: gpt-4.1"),
        (
            "default-model: gpt-4o\nmodels: {gpt-4o: {monthly-usd: 5, runtime: ollama}}",
            "default-model: gpt-4.1",
        ),
        ("  local-only: true", "local-only: true"),
        ("monthly-usd: 5\n---\nmonthly-usd: 50", "monthly-usd: 5"),
        ("gateway: {keys: {a: {key: x, layers: [1]}, b: {key: y}}}", "gateway: {keys: {b: {key: y}}}"),
    ],
)
def test_what_guards_nothing_may_go(before, after):
    assert edited(BASE + before, BASE + after) == create_container().registry().snapshot().settings


def test_a_key_in_a_file_is_read_and_followed_when_it_is_rotated(clock):
    Path("application.yml").write_text("layer1: gpt-4o\nruntimes:\n  openai:\n    api-key: ${file:key.txt}")
    with pytest.raises(ConfigError, match=r"needs the file .*key\.txt"):
        create_container()
    Path("key.txt").write_text("first-key\r\n", encoding="utf-8-sig")
    registry = create_container(clock=clock).registry()
    assert registry.snapshot().runtimes.named("openai").api_key == "first-key"
    Path("key.txt").write_text("the-second-key\n")
    for _ in range(2):
        clock.advance(2)
        key = registry.snapshot().runtimes.named("openai").api_key
    assert key == "the-second-key"


def test_a_large_edit_is_read_beside_the_event_loop_and_a_new_call_waits_for_it(clock):
    def save(model):
        others = "".join(f"  m{n}:1: {{aliases: [other{n}]}}\n" for n in range(2000))
        Path("application.yml").write_text(f"state: memory\nlayer1: {model}\nmodels:\n{others}")
        os.utime("application.yml", (1, 1))
        clock.advance(2)

    async def ask():
        save("newer")
        assert container.registry().snapshot().tiers[1].chain == ("old",)
        return (await container.async_client().chat("hi")).model_id

    save("old")
    container = create_container(
        clock=clock, chat_models={"old": ScriptedModel("a"), "newer": ScriptedModel("b")}
    )
    container.registry()
    assert asyncio.run(ask()) == "newer"
