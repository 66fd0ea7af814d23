"""Ordinary slips that must not take a prompt off the premises, or vectors from a chat model."""

import json

import pytest
import yaml

import registry
from registry import Allowance, ExecutionContext, create_container, use_context
from tests.fleet import chain, dead
from tests.routing.support import write_policy

PRIVATE = {"model": "a", "local-only": True}


def site(local, cloud, **top):
    """Model a is local, and b is not."""
    return {**chain(local, cloud, runtimes={"on-b": {"local": False}}), "layer1": "a", "layer2": "b", **top}


@pytest.mark.parametrize(
    ("top", "name"),
    [
        ({"layer1": PRIVATE | {"backup": "b"}}, "typo"),
        ({"layer1": PRIVATE, "default-model": "b"}, "typo"),
        ({"layer1": PRIVATE, "default-model": "b"}, "qwen2.5"),
        ({"layer1": PRIVATE, "default-model": "b"}, "A"),
        ({"layer1": PRIVATE, "default-model": "b"}, "Layer1"),
        ({"default-model": "b"}, "a"),
    ],
)
def test_a_name_with_no_tier_falls_back_to_no_cloud(connect, serve, top, name):
    cloud = serve()
    with pytest.raises(registry.RegistryError):
        connect(site(dead(serve()), cloud, **top)).chat("hi", ExecutionContext(preferred_model=name))
    assert cloud.requests == []


@pytest.mark.parametrize("on_the_tier", [False, True])
def test_a_slip_in_a_local_alias_is_not_guessed_to_be_a_cloud_model(connect, serve, on_the_tier):
    cloud = serve()
    settings = site(serve(), serve(), layer1={"model": "a"})
    (settings["layer1"] if on_the_tier else settings["models"]["a"])["aliases"] = ["gpt-4o"]
    settings["runtimes"]["openai"] = {"base-url": cloud.url, "api-key": "key"}
    client = connect(settings)
    reply = client.chat("hi", ExecutionContext(preferred_model="gpt-40"))
    assert "Did you mean 'gpt-4o'" in reply.metadata["modelSelectionFailure"] and cloud.requests == []
    assert client.chat("hi", ExecutionContext(preferred_model="openai/gpt-40")).model_id == "openai/gpt-40"


@pytest.mark.parametrize(
    "copy", [dict, lambda m: json.loads(json.dumps(m)), lambda m: yaml.safe_load(yaml.safe_dump(m))]
)
@pytest.mark.parametrize(
    "first", [{"tier": 2}, {"preferred_model": "b"}, {"metadata": {"requestedModelId": "b"}}]
)
def test_a_replys_metadata_is_no_request(connect, serve, copy, first):
    client = connect(site(serve(), serve()))
    reply = client.chat("hi", ExecutionContext(**copy(first)))
    assert (reply.model_id, client.chat("hi", ExecutionContext(metadata=copy(reply.metadata))).model_id) == (
        "b",
        "a",
    )


def test_a_request_put_into_a_reused_context_counts(connect, serve):
    client, context = connect(site(serve(), serve())), ExecutionContext(tier=2, preferred_model="b")
    client.chat("hi", context)
    context.preferred_model, context.metadata["requestedModelId"] = None, "a"
    assert [client.chat("hi", context).model_id for _ in range(2)] == ["a", "a"]


def test_a_context_that_names_nothing_stays_under_the_tier_around_it(serve):
    cloud = serve()
    container = create_container(settings=site(serve(), cloud, layer1=PRIVATE, **{"default-model": "b"}))
    with container.client() as client, use_context(ExecutionContext(tier=1)):
        assert client.chat("hi", ExecutionContext(timeout_ms=5000)).model_id == "a"
        with (
            use_context(ExecutionContext(metadata={"preferredModel": "a"})),
            pytest.raises(registry.RegistryError),
        ):
            client.chat("hi", ExecutionContext(user_id="ann"))
        (row,) = client.batch([("hi", ExecutionContext(tier=2))])
        assert row.error and cloud.requests == []
        assert client.chat("hi", ExecutionContext(tier=2)).model_id == "b"


def test_embed_never_uses_a_chat_model(connect, serve):
    chat = serve()
    settings = site(chat, serve())
    settings["models"]["vectors"] = {"runtime": "on-b", "type": "embedding"}
    client = connect(settings)
    for name in ("a", "layer1"):
        assert client.embed("hi", ExecutionContext(preferred_model=name)).model_id == "vectors"
    with pytest.raises(registry.ModelSelectionError, match="type: embedding"):
        client.embed("hi", ExecutionContext(preferred_model="on-a/llama3.1:8b"))
    with pytest.raises(registry.ModelSelectionError, match="local-only"):
        connect(settings | {"layer1": PRIVATE}).embed("hi", ExecutionContext(preferred_model="a"))
    assert chat.requests == []


def test_an_allowance_with_a_list_of_models_reaches_those_alone(connect, serve):
    client = connect(site(serve(), serve()))
    context = ExecutionContext(tier=2, allowance=Allowance("ward", models={"A"}))
    assert client.chat("hi", context).model_id == "a"


def test_a_cloud_models_window_is_known_unless_the_yaml_says_otherwise():
    models = {"gpt-4o": {}, "gpt-4.1": {"capabilities": {"context-window": 9}}, "llama3.1:8b": {}}
    container = create_container(settings={"models": models})
    container.registry().learn_capabilities("llama3.1:8b", registry.ModelCapabilities(context_window=512))
    container.registry().refresh_models()
    windows = [container.selection_strategy().get_model_capabilities(name).context_window for name in models]
    assert windows == [128_000, 9, 512]


@pytest.fixture
def learned(tmp_path):
    def save(word, **models):
        write_policy(tmp_path / "routing.json", word, **models)
        return {"routing": {"policy": "routing.json"}}

    return save


def test_a_learned_policy_routes_reloads_and_keeps_a_private_history_local(connect, serve, learned, clock):
    client = connect(site(serve(), serve(), layer1=PRIVATE, **learned("theorem")))
    hard, easy = client.chat("theorem"), client.chat("hello")
    assert (hard.model_id, easy.model_id) == ("b", "a")
    assert hard.metadata["routingScore"] > easy.metadata["routingScore"]
    assert client.chat([*easy.messages, {"role": "user", "content": "theorem"}]).model_id == "a"
    assert client.chat("theorem", ExecutionContext(local_only=True)).model_id == "a"
    explained = client.container.explainer().explain(ExecutionContext(), "theorem")
    assert (explained.routing_score, explained.routing_threshold) == (hard.metadata["routingScore"], 0.5)
    learned("hello there")
    for _ in range(3):
        clock.advance(2)
        model = client.chat("hello there").model_id
    assert model == "b"


def test_a_policy_for_other_models_is_refused(serve, learned):
    with pytest.raises(registry.ConfigError, match="cannot be used"):
        create_container(settings=site(serve(), serve(), **learned("x", weak_model="old", strong_model="b")))
