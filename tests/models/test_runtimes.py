import pytest

from registry import create_container


def entry(name, **runtimes):
    return create_container(settings={"runtimes": runtimes}).registry().snapshot().resolve(name)


@pytest.mark.parametrize(
    ("runtime", "local"),
    [
        ({"provider": "ollama", "base-url": "http://localhost:11434"}, True),
        ({"provider": "vllm", "base-url": ["http://10.1.2.3:8000", "http://[::1]:8000"]}, True),
        ({"provider": "vllm", "base-url": ["http://10.1.2.3:8000", "http://203.0.113.9"]}, False),
        ({"provider": "ollama", "base-url": "http://gpu1:11434"}, False),
        ({"provider": "ollama", "base-url": "http://127.0.0.1.example.com"}, False),
        ({"provider": "ollama", "base-url": "http://localhost@example.com"}, False),
        ({"provider": "ollama", "base-url": "http://100.64.0.1"}, False),
        ({"provider": "openai", "base-url": "http://127.0.0.1:4000"}, False),
        ({"provider": "openai", "base-url": "http://gpu3", "local": True}, True),
        ({"provider": "ollama", "base-url": "http://127.0.0.1", "local": False}, False),
    ],
)
def test_only_what_is_certain_counts_as_local(runtime, local):
    assert entry("r/m", r=runtime).local is local


@pytest.mark.parametrize("name", ["gpt-oss:120b-cloud", "glm-4.6:cloud", "ollama/x:CLOUD"])
def test_ollamas_cloud_models_are_neither_local_nor_free(name):
    found = entry(name, ollama={"local": True})
    assert (found.local, found.free) == (False, False)


@pytest.mark.parametrize(
    ("provider", "typed", "url"),
    [
        ("ollama", "0.0.0.0", "http://127.0.0.1:11434"),
        ("ollama", "gpu1:1234/", "http://gpu1:1234"),
        ("ollama", "HTTP://GPU1:11434/v1", "http://gpu1:11434"),
        ("openai", "llm.example.com", "https://llm.example.com/v1"),
        ("openai", "http://u:p@gpu3:8000/v1/chat/completions", "http://gpu3:8000/v1"),
    ],
)
def test_addresses_are_read_as_people_type_them(provider, typed, url):
    assert entry("r/m", r={"provider": provider, "base-url": typed}).runtime.servers[0].url == url


def test_a_providers_key_never_goes_to_another_server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-real-key")
    lab = {"provider": "openai", "base-url": "http://gpu3:8000"}
    assert entry("lab/m", lab=lab).runtime.api_key is None
    assert entry("gpt-4o", lab=lab).runtime.api_key == "the-real-key"


@pytest.mark.parametrize(
    "text", ["provider: openai\n    base-url: ${LAB:}", "provider: openai\n    local: true"]
)
def test_a_missing_address_never_becomes_the_clouds(tmp_path, monkeypatch, text):
    monkeypatch.setenv("OPENAI_API_KEY", "the-real-key")
    (tmp_path / "application.yml").write_text(f"runtimes:\n  lab:\n    {text}")
    found = create_container().registry().snapshot().resolve("lab/m")
    assert found.runtime.servers == ()
    assert "runtimes.lab.base-url" in found.refusal.reason


@pytest.mark.parametrize("name", ["openai/gpt-oss-20b", "google/gemma-3-4b", "meta-llama/Llama-3.1-8B"])
def test_a_hubs_owner_is_not_a_cloud_prefix(name):
    assert (entry(name).runtime.id, entry(name).name) == ("ollama", name)


def test_a_guess_uses_the_only_ollama_unless_that_is_a_cloud():
    assert entry("qwen:7b", gpu={"provider": "ollama", "base-url": "gpu1"}).runtime.id == "gpu"
    assert (
        entry("qwen:7b", far={"provider": "ollama", "base-url": "https://ollama.com"}).runtime.id == "ollama"
    )


@pytest.mark.parametrize(
    ("no_proxy", "proxied"), [("", True), (".example.com", False), ("ample.com", True), ("*", False)]
)
def test_no_proxy_matches_whole_labels(monkeypatch, no_proxy, proxied):
    monkeypatch.setenv("HTTPS_PROXY", "proxy:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    [server] = entry("r/m", r={"provider": "openai", "base-url": "https://llm.example.com"}).runtime.servers
    assert server.proxy == ("http://proxy:3128" if proxied else None)
