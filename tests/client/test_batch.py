import asyncio
import threading
from contextlib import aclosing
from contextvars import ContextVar
from itertools import count, islice

import pytest

from registry import ExecutionContext, InvalidRequestError
from registry.client.batch import LOOK_AHEAD
from registry.testing import faults


def prompt_of(request):
    return request.body["messages"][-1]["content"]


def echo(request):
    return faults.answer(prompt_of(request))


@pytest.fixture
def server(serve):
    return serve().always(echo)


@pytest.fixture
def cloud(serve):
    return serve()


@pytest.fixture
def client(connect, server, cloud):
    runtimes = {
        "ollama": {"base-url": server.url, "rate-limit": {"concurrent-calls": 64}},
        "far": {"provider": "openai", "base-url": cloud.url, "local": False},
    }
    layers = {"layer1": {"model": "tiny:1b"}, "layer2": {"model": "far/big"}}
    return connect({**layers, "runtimes": runtimes, "health-interval-ms": 0})


def batch(face, *args, **options):
    """Either client's batch as a plain generator."""
    if face.mode == "sync":
        yield from face.container.client().batch(*args, **options)
        return
    results = face.container.async_client().batch(*args, **options)
    try:
        while result := face.run(anext(results, None)):
            yield result
    finally:
        face.run(results.aclose())


def test_results_keep_their_order_and_a_failure_costs_one_row(client, server):
    acts = {"slow": faults.answer("slow", delay=0.1), "refused": faults.error(400)}
    server.always(lambda request: acts.get(prompt_of(request)) or echo(request))
    results = list(batch(client, ["slow", "refused", "", None, [{"role": "user", "content": "last"}]]))
    assert [result.index for result in results] == [0, 1, 2, 3, 4]
    outcomes = [result.reply.text if result.reply else result.error.error_kind for result in results]
    assert outcomes == ["slow", "bad_request", "invalid_request", "invalid_request", "last"]


def test_a_rows_wrong_context_or_options_cost_that_row_alone(client, server):
    wrong = [("a", ExecutionContext(identifiers=given)) for given in (None, "Kim Smith")]
    *refused, last = batch(client, [*wrong, ("b", ExecutionContext(), 7), "last"])
    assert [type(each.error) for each in refused] == [InvalidRequestError] * 3
    assert (last.index, last.reply.text, len(server.requests)) == (3, "last", 1)


def test_as_many_calls_run_at_once_as_asked_and_no_more(client, server):
    together = threading.Barrier(4, timeout=30)
    server.always(lambda request: (together.wait(), echo(request))[1])
    assert all(result.reply for result in batch(client, map(str, range(24)), concurrency=4))
    assert server.connections_made == 4


def test_an_endless_source_is_read_only_a_window_ahead_of_a_slow_row(client, server):
    numbers, window = count(), 2 * LOOK_AHEAD

    def slow_first(request):
        if prompt_of(request) == "0":
            server.wait_for_requests(window, 30)
            return faults.answer("0", delay=0.1)
        return echo(request)

    server.always(slow_first)
    results = batch(client, map(str, numbers), concurrency=2)
    assert next(results).index == 0
    results.close()
    assert next(numbers) == window


def test_out_of_order_results_do_not_wait_for_a_slow_row(client, server):
    release = threading.Event()
    server.always(lambda request: (prompt_of(request) != "0" or release.wait(30)) and echo(request))
    results = batch(client, map(str, range(50)), concurrency=2, in_order=False)
    assert [result.index for result in islice(results, 49)] == list(range(1, 50))
    release.set()
    assert [result.reply.text for result in results] == ["0"]


def test_each_row_has_its_own_context_which_cannot_loosen_the_batch(client, cloud):
    shared, own = ExecutionContext(tier=1, local_only=True), ExecutionContext(tier=2)
    results = list(batch(client, ["a", ("b", own)], shared))
    sources = [result.reply.metadata["modelSelectionSource"] for result in results]
    assert sources == ["tier:1", "primary_chat_model"]
    assert (shared.metadata, own.metadata, cloud.requests) == ({}, {}, [])


def test_output_and_options_apply_to_each_row(client, server):
    [result] = batch(client, ['{"a": 1}'], output=dict, temperature=0.5)
    assert (result.reply.output, server.requests[0].body["options"]["temperature"]) == ({"a": 1}, 0.5)


def test_a_source_that_breaks_loses_no_answer(client):
    def prompts():
        yield from "ab"
        raise KeyError("source")

    results = batch(client, prompts())
    assert [result.reply.text for result in islice(results, 2)] == ["a", "b"]
    with pytest.raises(KeyError):
        next(results)


@pytest.mark.parametrize(
    ("prompts", "options"), [("one", {}), (5, {}), (["a"], {"concurrency": 0}), (["a"], {"max_token": 1})]
)
@pytest.mark.parametrize("name", ["client", "async_client"])
def test_a_mistake_in_the_arguments_is_raised_at_once(client, name, prompts, options):
    with pytest.raises(InvalidRequestError):
        getattr(client.container, name)().batch(prompts, **options)


def test_context_variables_reach_each_call(connect):
    tenant = ContextVar("tenant")

    class Model:
        def complete(self, request):
            return tenant.get()

    tenant.set("ward 7")
    results = batch(connect(chat_models={"own": Model()}), ["a", "b"])
    assert [result.reply.text for result in results] == ["ward 7", "ward 7"]


def test_an_async_source_works_and_leaving_early_hangs_up(client, server):
    server.always(lambda request: echo(request) if prompt_of(request) == "0" else faults.hang())

    async def prompts():
        for number in range(3):
            yield str(number)

    async def first():
        async with client.container.async_client() as own, aclosing(own.batch(prompts())) as results:
            return await anext(results)

    assert asyncio.run(first()).reply.text == "0"
    assert [record.error_kind for record in client.container.usage().recent()].count("cancelled") == 2
