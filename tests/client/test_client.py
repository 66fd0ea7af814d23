"""Inputs, an application's own parts, and the places that one container must work in."""

import asyncio
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from dependency_injector import providers

import registry
from registry import DynamicModelSelectionStrategy, ExecutionContext, create_container
from registry.testing import Rehearsal, ScriptedModel, faults
from tests.fleet import chain, dead, kinds


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (" ", {}, "empty"),
        ([], {}, "at least one"),
        ([{"role": "robot", "content": "x"}], {}, r"messages\[0\].*role"),
        ([{"role": "user"}], {}, "content"),
        ([{"role": "tool", "content": "x"}], {}, "tool_call_id"),
        (
            [{"role": "user", "content": [{"type": "image_url", "image_url": "file:///x"}]}],
            {},
            "not its path",
        ),
        ("\ud800", {}, "JSON|Unicode"),
        ("hi", {"max_token": 5}, "Did you mean 'max_tokens'"),
        ("hi", {"model": "b"}, "preferred_model"),
        ("hi", {"temperature": "hot"}, "temperature"),
        ("hi", {"max_tokens": 0}, "max_tokens must be"),
        ("hi", {"tools": [{"name": "a b"}]}, "tool name"),
        ("hi", {"tool_choice": "required"}, "tool_choice"),
        ("hi", {"context": {"tier": 1}}, "ExecutionContext"),
    ],
)
def test_bad_input_is_named_and_nothing_is_sent(connect, serve, prompt, options, message):
    server = serve()
    with pytest.raises(registry.InvalidRequestError, match=message):
        connect(chain(server)).chat(prompt, **options)
    assert not server.requests


def test_a_replys_messages_carry_the_conversation_on(connect, serve):
    client = connect(chain(server := serve("one")))
    client.chat([*client.chat("hi", system="Be brief.").messages, {"role": "user", "content": "more"}])
    assert [each["content"] for each in server.requests[1].body["messages"]] == [
        "Be brief.",
        "hi",
        "one",
        "more",
    ]


def test_an_applications_models_take_part_in_failover_and_streams(connect):
    released = threading.Event()

    class Slow:
        def complete(self, request):
            released.wait(30)

    class Awaited:
        async def complete(self, request):
            return request.prompt.upper()

    beans = {"slow": Slow(), "broken": ScriptedModel(KeyError("x")), "awaited": Awaited()}
    layer = {"model": "slow", "backups": ["broken", "awaited"]}
    settings = {"layer1": layer, "models": {"slow": {"timeout-ms": 50}}}
    with connect(settings, chat_models=beans).stream("hi") as stream:
        assert list(stream) == ["HI"]
    released.set()
    assert kinds(stream.reply) == [("slow", "timeout"), ("broken", "server"), ("awaited", None)]


def test_a_replaced_strategy_chooses_and_the_guards_still_hold(connect, serve):
    client = connect(
        chain(
            serve(), dead(serve()), serve(), runtimes={"far": {"provider": "openai", "base-url": serve().url}}
        )
    )

    class ByUser:
        def select_model(self, context):
            return client.container.registry().get_model(context.user_id)

    client.container.selection_strategy.override(providers.Object(ByUser()))
    assert kinds(client.chat("hi", ExecutionContext(tier=1, user_id="b"))) == [
        ("b", "connection"),
        ("c", None),
    ]
    assert (
        client.chat("hi", ExecutionContext(user_id="far/m")).metadata["modelSelectionSource"]
        == "custom_strategy"
    )
    with pytest.raises(registry.ModelSelectionError, match="local-only"):
        client.chat("hi", ExecutionContext(user_id="far/m", local_only=True))


def test_a_strategy_can_extend_the_usual_one(connect, serve):
    class Careful(DynamicModelSelectionStrategy):
        def select_model(self, context):
            context.tier = 2
            return super().select_model(context)

    client = connect(chain(serve(), serve(), layer2="b"))
    client.container.selection_strategy.set_provides(Careful)
    assert client.chat("hi").metadata["modelSelectionSource"] == "tier:2"


def test_a_live_model_answers_for_itself_alone(serve):
    models = create_container(settings=chain(dead(serve()), serve("from b"), state="memory")).registry()
    assert models.get_model("b").complete("hi").text == "from b"
    with pytest.raises(registry.ConnectionFailedError) as caught:
        models.get_model("a").complete("hi")
    assert kinds(pickle.loads(pickle.dumps(caught.value))) == [("a", "connection")] * 3
    models.shutdown()


def test_one_container_serves_loops_threads_and_sync_calls_inside_a_loop(serve):
    server = serve("ok")
    container = create_container(settings=chain(server, state="memory"))

    async def both():
        return (await container.async_client().chat("hi")).text + container.client().chat("hi").text

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda _: asyncio.run(both()), range(16))) == {"okok"}
    assert container.usage().report().total.calls == 32
    container.client().close()
    assert server.wait_until_idle()


FORKING = """
import asyncio, multiprocessing, sys
from registry import create_container

model = {"price": {"input": 1, "output": 1}, "runtime": "vllm"}
settings = {"models": {"m": model}, "runtimes": {"vllm": {"base-url": sys.argv[1]}}}
container = create_container(settings=settings | {"monthly-usd": 5, "state": "s.db"})

def work():
    for _ in range(5):
        container.client().chat("hi")
        asyncio.run(container.async_client().chat("hi"))

work()
children = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
for child in children:
    child.start()
work()
for child in children:
    child.join()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_forked_children_call_on_and_every_record_is_written_once_at_exit(serve):
    subprocess.run([sys.executable, "-c", FORKING, (server := serve()).url], check=True, timeout=120)
    ledger = create_container(settings={"state": "s.db"}).usage()
    total = ledger.report().total
    assert len({record.request_id for record in ledger.recent(50)}) == 50
    assert (total.calls, total.failures, len(server.requests)) == (50, 0, 50)


def test_an_outage_can_be_rehearsed_against_real_yaml_with_no_keys(root):
    with Rehearsal(root / "config/local-with-cloud-backup.yml") as rehearsal:
        rehearsal.server("qwen2.5:14b").always(faults.error(503))
        client = rehearsal.container.async_client()
        reply = asyncio.run(client.chat("hi", ExecutionContext(tier=2)))
        assert (reply.model_id, reply.cost > 0) == ("anthropic/claude-haiku-5-5", True)
        rehearsal.server("anthropic").stop()
        assert rehearsal.container.client().chat("hi", ExecutionContext(tier=2)).model_id == "gpt-5.4-mini"
        assert "authorization" not in rehearsal.server("openai").requests[0].headers
