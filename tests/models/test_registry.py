import pytest

from registry import (
    ConfigError,
    LlmRuntimeBinding,
    ModelCapabilities,
    ModelDescriptor,
    ModelOptions,
    ModelSelectionError,
    ModelStatus,
    create_container,
)
from registry.testing import ScriptedModel

SETTINGS = {
    "layer1": {"model": "qwen2.5:7b", "backup": "llama3.1:8b"},
    "layer2": {"model": "gpt-4o-mini", "backups": ["anthropic/claude-haiku-4-5", "code"]},
    "runtimes": {"lab": {"provider": "openai", "base-url": "http://gpu3:8000/v1", "local": True}},
    "models": {
        "coder": {
            "runtime": "lab",
            "name": "Qwen/Coder",
            "aliases": ["code"],
            "options": {"temperature": 0.3},
            "capabilities": {"tool-calling": True},
        }
    },
}


def container(settings=SETTINGS, **options):
    return create_container(settings={"state": "memory", **settings}, **options)


def test_descriptors_come_from_bindings_and_then_layers():
    found = [(each.model_id, each.provider, each.tier) for each in container().registry().get_all_models()]
    assert found == [
        ("coder", "openai", 2),
        ("qwen2.5:7b", "ollama", 1),
        ("llama3.1:8b", "ollama", 1),
        ("gpt-4o-mini", "openai", 2),
        ("anthropic/claude-haiku-4-5", "anthropic", 2),
    ]


def test_every_selector_finds_one_descriptor_and_one_live_model():
    registry = container().registry()
    assert {registry.get_descriptor(name).model_id for name in ("coder", "code", "lab")} == {"coder"}
    assert registry.resolve_canonical_model_id("lab/Qwen/Coder") == "coder"
    assert registry.get_model("code") is registry.get_model("coder")
    assert registry.get_descriptor("absent") is None


def test_what_nobody_stated_is_unknown():
    coder = container().registry().get_descriptor("coder")
    assert coder.capabilities == ModelCapabilities(tool_calling=True)
    assert coder.options == ModelOptions(temperature=0.3)
    assert coder.supports_advanced_features()
    assert not ModelDescriptor("plain").supports_advanced_features()


@pytest.mark.parametrize(
    ("name", "why"), [("codr", "Did you mean 'coder'"), ("gpt-4o-mini", "OPENAI_API_KEY")]
)
def test_a_model_that_cannot_be_called_says_why(name, why):
    with pytest.raises(ModelSelectionError, match=why):
        container().registry().get_model(name)


def test_registering_merges_and_outlives_a_refresh():
    registry = container().registry()
    registry.update_model_status("code", ModelStatus.UNAVAILABLE)
    registry.register_model(ModelDescriptor("code", version="2", options=ModelOptions(top_k=5)))
    registry.register_model(ModelDescriptor("mine", provider="ollama"))
    for _ in range(2):
        coder = registry.get_descriptor("coder")
        assert (coder.version, coder.tier, coder.status) == ("2", 2, ModelStatus.UNAVAILABLE)
        assert coder.options == ModelOptions(temperature=0.3, top_k=5)
        assert registry.get_model("mine").model_id == "mine"
        assert [each.model_id for each in registry.get_models_by_provider("OpenAI")] == ["gpt-4o-mini"]
        registry.refresh_models()
    registry.update_model_status("coder", ModelStatus.AVAILABLE)
    registry.refresh_models()
    assert registry.get_descriptor("coder").status is ModelStatus.AVAILABLE


def test_an_applications_bean_is_found_by_all_its_names():
    bean = ScriptedModel("hi")
    binding = LlmRuntimeBinding("house", "houseBean", "inhouse", "house-1", ["h"], primary=True)
    built = container({}, chat_models={"houseBean": bean}, bindings=[binding])
    for name in ("house-1", "house", "houseBean", "h"):
        assert binding.matches(name)
        assert built.registry().get_model(name) is built.catalog().resolve_chat_model(name) is bean
    assert built.registry().get_descriptor("h").provider == "inhouse"
    assert built.client().chat("x").model_id == "house-1"


def test_a_bindings_canonical_id_is_the_first_that_is_set():
    assert LlmRuntimeBinding(runtime_id="r", bean_name="b").canonical_id() == "r"
    assert LlmRuntimeBinding(bean_name="b").canonical_id() == "b"


def test_the_catalog_lists_by_type_and_resolves_a_primary_by_priority():
    models = {"a:1": {"primary": True}, "b": {"runtime": "vllm"}, "e:1": {"type": "embedding"}}
    catalog = container({"models": models}).catalog()
    assert [each.model_id for each in catalog.get_chat_bindings()] == ["a:1", "b"]
    assert [each.model_id for each in catalog.get_embedding_bindings()] == ["e:1"]
    assert catalog.resolve_primary_chat_model().model_id == "a:1"
    assert catalog.resolve_primary_chat_model(["absent", "VLLM"]).model_id == "b"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models:\n  a: {aliases: [x]}\n  b: {aliases: [x]}", ":3: the alias 'x' names both 'a' and 'b'"),
        ("models:\n  a: {aliases: [b]}\n  b: {}", ":2: the alias 'b'"),
        ("models:\n  a:\n    runtime: olama", ":3: .*Did you mean 'ollama'"),
        ("runtimes:\n  lab: {provider: opnai}", ":2: .*Did you mean 'openai'"),
        ("runtimes:\n  lab: {base-url: 'http://x'}", "needs a `provider`"),
        ("runtimes:\n  ollama: {base-url: 'ftp://u:hunter22@x'}", ":2: .*must start with http"),
        ("runtimes:\n  ollama: {base-url: 'http://u:hunter22@x:port'}", "valid host and port"),
        ('runtimes:\n  openai: {api-key: "hunter22\\nx"}', "line break"),
        ("budget-timezone: Mars/Olympus", ":1: .*not a time zone"),
        ("layer1: e\nmodels:\n  e: {type: embedding}", "cannot chat"),
        ("models:\n  a: {price: {input: 1}}", "needs `output`"),
    ],
)
def test_a_mistake_of_meaning_names_its_line_and_no_secret(tmp_path, text, message):
    (tmp_path / "application.yml").write_text(text)
    with pytest.raises(ConfigError, match=message) as caught:
        create_container()
    assert "hunter22" not in str(caught.value)
