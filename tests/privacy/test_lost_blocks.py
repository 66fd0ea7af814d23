"""Threads and later work that lose a block with no rule of its own: a tool's, a step's, or a tier's."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event, Thread

import pytest

from registry import ExecutionContext, RegistryError, create_container, use_context
from registry.pipeline import Pipeline
from registry.testing import faults
from tests.advisors.support import EMAIL, echo, fleet, prompts, wire

TIERS = {"ward": {"model": "local", "local-only": True}, "desk": {"model": "local", "identifiers": "mask"}}
RULES = [{"local_only": True}, {"identifiers": [EMAIL]}, {"tier": "ward"}, {"tier": "desk"}]


@pytest.fixture
def cloud(serve):
    return serve().always(echo)


@pytest.fixture
def local(serve):
    def answer(request):
        is_first = request.body.get("tools") and request.body["messages"][-1]["role"] == "user"
        return faults.answer("", tool_calls=[("look_up", {})]) if is_first else echo(request)

    return serve().always(answer)


@pytest.fixture
def client(cloud, local):
    with create_container(settings=fleet(cloud, local, tiers=TIERS, state="memory")).client() as client:
        yield client


def on_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(function, *arguments).result()


def run_tool(client, rules, function):
    def look_up():
        function()
        return "found"

    client.run_tools("Hello", ExecutionContext(**{"preferred_model": "local"} | rules), tools=[look_up])


@pytest.mark.parametrize("rules", RULES)
def test_a_thread_that_a_tool_starts_is_protected_and_later_calls_are_not(client, cloud, local, rules):
    ended, replies = Event(), []
    outliving = Thread(target=lambda: ended.wait(30) and replies.append(client.chat(EMAIL)))

    def start_threads():
        replies.append(on_a_thread(client.chat, EMAIL, ExecutionContext(tier=1)))
        replies.append(on_a_thread(lambda: next(iter(client.batch([EMAIL]))).reply))
        outliving.start()

    run_tool(client, rules, start_threads)
    ended.set()
    outliving.join()
    assert [EMAIL in reply.text for reply in replies] == [True] * 3 and EMAIL not in wire(cloud)
    assert not any(reply.messages[-1].protection.identifiers for reply in replies)
    client.chat(EMAIL)
    on_a_thread(client.chat, EMAIL)
    assert prompts(cloud)[-2:] == [EMAIL] * 2


def test_a_protected_tool_leaves_other_callers_alone(client):
    answered = []

    def ask_twice():
        return [client.chat("Hello").model_id, next(iter(client.batch(["Hello"]))).reply.model_id]

    with ThreadPoolExecutor(1) as earlier, ThreadPoolExecutor(1) as shared:
        earlier.submit(int).result()

        def meanwhile():
            answered.extend(earlier.submit(ask_twice).result())
            answered.append(on_a_thread(client.chat, "Hello", ExecutionContext(local_only=False)).model_id)
            shared.submit(int).result()

        run_tool(client, {"local_only": True}, meanwhile)
        answered += shared.submit(ask_twice).result()
    assert answered == ["cloud"] * 5


def test_an_unprotected_tools_thread_is_free(client, cloud):
    cloud.script(faults.answer("", tool_calls=[("look_up", {})]))
    run_tool(client, {"preferred_model": "cloud"}, lambda: on_a_thread(client.chat, EMAIL))
    assert prompts(cloud)[1] == EMAIL


def test_a_thread_that_a_resumed_step_starts_is_protected(cloud, local, tmp_path):
    pipeline, stops = Pipeline("notes"), [OSError()]

    @pipeline.step()
    def summarise(run):
        if stops:
            raise stops.pop()
        return on_a_thread(run.client.chat, run.input).model_id

    settings = fleet(cloud, local, state=str(tmp_path / "state.db"))
    first = create_container(settings=settings)
    with use_context(ExecutionContext(local_only=True)), suppress(RegistryError):
        pipeline.run(first, EMAIL, run_id="1")
    first.release()
    second = create_container(settings=settings)
    assert pipeline.run(second, EMAIL, run_id="1").result == "local"
    second.release()


def test_a_lost_block_that_names_a_local_only_tier_binds_threads_and_later_work(client, caplog):
    ended, replies = Event(), []
    outliving = Thread(target=lambda: ended.wait(30) and replies.append(client.chat("Hello")))
    with ThreadPoolExecutor(1) as earlier:
        earlier.submit(int).result()
        with use_context(ExecutionContext(tier="ward")):
            replies.append(earlier.submit(client.chat, "Hello").result())
            assert earlier.submit(client.chat, "Hello", ExecutionContext(tier=1)).result().model_id == "cloud"
            outliving.start()
            later = (client.chat("Hello") for _ in range(1))
        replies += earlier.submit(client.chat, "Hello").result(), *later
    ended.set()
    outliving.join()
    assert [reply.model_id for reply in replies] == ["local"] * 4
    for context in ExecutionContext(tier=1), ExecutionContext(local_only=False):
        assert client.chat("Hello", context).model_id == "cloud"
    assert caplog.text.count("local_only=False") == 1


def test_a_lost_block_that_names_a_masking_tier_masks_later_calls(client, cloud, local, caplog):
    with use_context(ExecutionContext(tier="desk")):
        on_a_thread(client.chat, EMAIL)
        later = (client.chat(EMAIL) for _ in range(1))
    assert EMAIL in next(later).text
    client.chat(EMAIL, ExecutionContext(local_only=False))
    with create_container(settings=fleet(cloud, local, tiers=TIERS, state="memory")).client() as new:
        new.chat(EMAIL)
    assert prompts(cloud) == ["[EMAIL_1]", "[EMAIL_1]", EMAIL, EMAIL] and "local-only" not in caplog.text


@pytest.mark.parametrize("tier", [1, "misspelt"])
def test_a_block_that_names_no_protecting_tier_binds_nothing(client, cloud, tier):
    with use_context(ExecutionContext(tier=tier)):
        on_a_thread(client.chat, EMAIL)
    client.chat(EMAIL)
    assert prompts(cloud) == [EMAIL] * 2
