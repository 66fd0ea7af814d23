import json
from pathlib import Path

import pytest

FILE = Path("config/application.yml")


@pytest.fixture
def ollama(serve, monkeypatch):
    server = serve("Hello.")
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    return server


def candidates(modelreg, tier):
    explanation = json.loads(modelreg("explain", "--json", "--tier", tier).stdout)
    return [each["model_id"] for each in explanation["candidates"]]


def test_local_models_fill_the_layers_by_size_and_a_key_adds_no_backup(modelreg, ollama, monkeypatch):
    ollama.models = ["qwen2.5:14b", "gpt-oss:120b-cloud", "nomic-embed-text", "smollm2:135m", "llama3.1:8b"]
    Path(".env").write_text("OPENAI_API_KEY=dummy-hush")
    result = modelreg("init")
    assert "dummy-hush" not in result.output + FILE.read_text()
    assert "api-key: ${OPENAI_API_KEY:}" in FILE.read_text()
    assert candidates(modelreg, 1) == ["smollm2:135m", "llama3.1:8b"]
    assert candidates(modelreg, 2) == ["qwen2.5:14b", "llama3.1:8b", "smollm2:135m"]
    assert json.loads(modelreg("check", "--json").stdout)["exits"] == []
    assert modelreg("chat", "Hi").stdout == "Hello."


@pytest.mark.parametrize(
    "name", ["openai/gpt-4o:latest", "claude", "1.10", "null", 'a: "b" #c', "모델:1b", "*x"]
)
def test_any_name_reaches_ollama_as_it_was_listed(modelreg, ollama, name):
    ollama.models = ["${HOME}", "two\nlines", name]
    modelreg("init")
    modelreg("chat", "--tier", 1, "Hi")
    assert [request.body["model"] for request in ollama.requests] == [name]


def test_a_key_alone_gives_cloud_layers(modelreg, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    modelreg("init")
    assert candidates(modelreg, 1) == ["claude-haiku-5-5"]


def test_with_nothing_found_it_says_what_to_pull(modelreg):
    assert "ollama pull qwen2.5:7b" in modelreg("init").stdout
    assert candidates(modelreg, 1) == ["qwen2.5:7b"]


@pytest.mark.parametrize("existing", [FILE, Path("application.yaml")])
def test_it_neither_overwrites_nor_hides_a_file(modelreg, existing):
    existing.parent.mkdir(exist_ok=True)
    existing.write_text("mine: [")
    assert modelreg("init").exit_code == 2
    assert (existing.read_text(), list(Path().rglob("*.y*ml"))) == ("mine: [", [existing])
    assert modelreg("--config", "a/b.yml", "init").exit_code == 0
    assert modelreg("--config", "a/b.yml", "models").exit_code == 0
