"""What Ollama says of a model is learned, without a prompt."""

import pytest

import registry
from tests.health.test_health import finish_health_checks

MODEL = "smollm2:135m"


@pytest.mark.parametrize("occasion", ["check", "warm_up", "call", "discovery"])
def test_a_real_ollamas_description_is_learned(real_ollama, monkeypatch, occasion):
    monkeypatch.setenv("OLLAMA_HOST", real_ollama)
    tiers = {} if occasion == "discovery" else {"layer1": f"ollama/{MODEL}"}
    container = registry.create_container(settings={**tiers, "state": "memory"})
    directory = container.directory()
    occasions = {
        "check": directory.check,
        "warm_up": directory.warm_up,
        "call": lambda: container.client().chat("Hi", max_tokens=1),
        "discovery": directory.ensure_a_model,
    }
    occasions[occasion]()
    finish_health_checks()
    (entry,) = container.registry().snapshot().entries.values()
    can = container.selection_strategy().get_model_capabilities(entry.id)
    assert (can.context_window, can.tool_calling, can.multimodal) == (8192, False, False)
    assert "context_window" in container.routes().of(entry).target.described


def test_the_configuration_wins_over_the_server(real_ollama):
    stated = {MODEL: {"capabilities": {"context-window": 2048}}}
    settings = {"layer1": MODEL, "models": stated, "runtimes": {"ollama": {"base-url": real_ollama}}}
    container = registry.create_container(settings={**settings, "state": "memory"})
    container.directory().check()
    can = container.selection_strategy().get_model_capabilities(MODEL)
    assert (can.context_window, can.multimodal) == (2048, False)
    target = container.routes().of(container.registry().snapshot().entries[MODEL]).target
    assert "context_window" not in target.described
