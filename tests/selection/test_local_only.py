import random
from contextlib import suppress

import httpx
import pytest

import registry
from registry import ExecutionContext
from registry.selection.explain import exits
from registry.testing import ScriptedModel, faults
from tests.fleet import chain, dead, runtime

CLOUD = {"on-b": {"local": False}}


@pytest.mark.parametrize(
    ("layer", "top", "context"),
    [
        ({"local-only": True}, {}, {"tier": 1}),
        ({"local-only": True}, {}, {"tier": 1, "preferred_model": "b", "local_only": False}),
        ({"local-only": True}, {}, {"preferred_model": "a"}),
        ({"local-only": False}, {"local-only": True}, {"tier": 1}),
        ({}, {}, {"tier": 1, "local_only": True}),
    ],
)
def test_with_local_models_down_not_one_byte_leaves(connect, serve, layer, top, context):
    cloud = serve()
    client = connect(
        chain(dead(serve()), cloud, layer=layer, runtimes=CLOUD, **{"default-model": "b"}, **top)
    )
    with pytest.raises(registry.ConnectionFailedError, match="local-only"):
        client.chat("private", ExecutionContext(**context))
    assert cloud.connections_made == 0


def test_it_binds_embeddings_and_an_applications_models(connect, serve):
    cloud, bean = serve(), ScriptedModel("hi", local=False)
    settings = chain(serve(), cloud, runtimes=CLOUD, **{"local-only": True})
    client = connect(settings, chat_models={"mine": bean})
    with pytest.raises(registry.ModelSelectionError):
        client.embed("private", ExecutionContext(preferred_model="on-b/embedder"))
    assert client.chat("private", ExecutionContext(preferred_model="mine")).model_id == "a"
    assert (cloud.connections_made, bean.requests) == (0, [])


@pytest.mark.parametrize("own_client", [False, True])
def test_a_local_runtime_never_goes_through_the_environments_proxy(connect, serve, monkeypatch, own_client):
    proxy, local = serve("from the proxy"), serve("direct")
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    clients = {"http_client": httpx.Client(), "async_http_client": httpx.AsyncClient()} if own_client else {}
    client = connect(chain(local, serve(), runtimes=CLOUD), **clients)
    assert client.chat("private").text == "direct" and proxy.connections_made == 0
    assert client.chat("public", ExecutionContext(preferred_model="b")).text == "from the proxy"


def test_every_path_out_is_listed(connect, serve):
    cloud = serve()
    settings = chain(
        serve(), cloud, runtimes=CLOUD, layer={"local-only": True}, layer2={"model": "a", "backup": "b"}
    )
    found = exits(connect(settings).container.registry().snapshot())
    assert [(each.request, each.model_id) for each in found if each.model_id] == [("layer 2", "b")]
    assert found[0].destination.startswith(cloud.url)
    assert exits(connect({**settings, "local-only": True}).container.registry().snapshot()) == []


def test_no_random_configuration_or_fault_leaks_a_local_only_prompt(connect, serve):
    chance = random.Random(7)
    mishaps = [
        faults.answer(),
        faults.error(),
        faults.drop(),
        faults.cut(2),
        faults.error(401),
        faults.content_filter(),
    ]
    inside = [serve().always(lambda request: chance.choice(mishaps)) for _ in range(2)]
    outside = serve()
    runtimes = {
        "ollama": runtime(*inside, provider="ollama"),
        "said": runtime(inside[0], provider="openai", local=True),
        "denied": runtime(outside, local=False),
        "doubtful": runtime(outside, provider="openai"),
        "openai": runtime(outside, provider="openai"),
    }
    names = ["q:1", "q:2", "said/m", "denied/m", "doubtful/m", "gpt-4o", "alias", "q:1-cloud", "mystery"]

    def layer():
        models = chance.sample(names, 3)
        recovery = chance.choice(["error", "continue", "restart"])
        policy = {
            "local-only": chance.random() < 0.5,
            "stream-recovery": recovery,
            "retries": chance.randrange(2),
        }
        return {
            "model": models[0],
            "backups": models[1:],
            "fail-over-on": "authentication,content_filter",
            **policy,
        }

    for _ in range(40):
        settings = {
            "runtimes": runtimes,
            "layer1": layer(),
            "layer2": layer(),
            "local-only": chance.random() < 0.2,
        }
        settings |= {"default-model": chance.choice([None, *names]), "health-interval-ms": 0}
        client = connect({**settings, "models": {"far": {"runtime": "denied", "aliases": "alias"}}})
        for _ in range(8):
            tier, asked = chance.choice([None, 1, 2, 3]), chance.random() < 0.3
            bound = (
                asked or settings["local-only"] or (tier and settings[f"layer{min(tier, 2)}"]["local-only"])
            )
            context = ExecutionContext(
                tier=tier, local_only=asked, preferred_model=chance.choice([None, *names])
            )
            prompt = "PRIVATE" if bound else "public"
            with suppress(registry.RegistryError), client.stream(prompt, context) as stream:
                list(stream.events()) if chance.random() < 0.5 else client.chat(prompt, context)
        client.close()

    local = [request.body for server in inside for request in server.requests]
    left = str(
        [request.body for request in outside.requests] + [each for each in local if "cloud" in each["model"]]
    )
    assert "PRIVATE" not in left
    assert "public" in left and "PRIVATE" in str(local)


def test_a_local_only_configuration_does_not_even_check_a_cloud(connect, serve):
    local, cloud = serve(models=["a"]), serve(models=["b"])
    client = connect(chain(local, cloud, runtimes={"on-b": {"local": False}}, **{"local-only": True}))
    assert [(check.model_id, check.problem) for check in client.container.directory().check()] == [
        ("a", None)
    ]
    assert cloud.connections_made == 0


@pytest.mark.parametrize(("status", "is_sent"), [(503, False), (429, False), (404, True)])
def test_no_prompt_goes_to_an_ollama_that_is_too_busy_to_list_its_models(
    connect, serve, monkeypatch, status, is_sent
):
    """Its list shows which models it forwards to a cloud. A proxy may offer no list at all."""
    monkeypatch.setattr(
        "registry.testing.fault_server.FaultHandler.do_GET", lambda self: self.send_error(status)
    )
    first = serve()
    client = connect(chain(first, serve(), runtimes={"on-a": {"provider": "ollama", "base-url": first.url}}))
    reply = client.chat("hi", ExecutionContext(local_only=True))
    prompts = [request for request in first.requests if "messages" in request.body]
    assert (reply.model_id, len(prompts)) == (("a", 1) if is_sent else ("b", 0))
