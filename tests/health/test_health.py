"""Breakers, rests, pools and health checks."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

import registry
from registry import BreakerChanged, ExecutionContext, create_container
from registry.testing import faults
from tests.fleet import chain, dead, kinds


def answerers(client, count):
    return "".join(client.chat("hi").model_id for _ in range(count))


def held(gate):
    """An answer that waits until the test lets it go."""
    return lambda request: gate.wait(10) and faults.answer()


def finish_health_checks():
    for thread in threading.enumerate():
        if thread.name == "modelreg-health":
            thread.join()


def test_the_breaker_opens_probes_and_closes(connect, serve, clock):
    primary, heard = serve().always(faults.error()), []
    client = connect(chain(primary, serve()), observers=[heard.append])
    assert (answerers(client, 8), len(primary.requests)) == ("b" * 8, 5)

    context = ExecutionContext(tier=1)
    client.container.selection_strategy().select_model(context)
    assert "breaker open" in context.metadata["modelSelectionFailure"]
    client.container.registry().refresh_models()
    assert client.container.explainer().explain(context).candidates[0].verdict == "passed_over"

    clock.advance(60)
    assert (answerers(client, 3), len(primary.requests)) == ("bbb", 6)
    primary.always(faults.answer())
    clock.advance(60)
    assert answerers(client, 4) == "aaaa"
    states = [event.state for event in heard if isinstance(event, BreakerChanged)]
    assert states == ["open", "half_open", "open", "half_open", "closed"]


@pytest.mark.parametrize("fault", [faults.error(400), faults.error(400, code="context_length_exceeded")])
def test_a_requests_own_fault_does_not_count_against_the_server(connect, serve, fault):
    primary = serve().always(fault)
    answerers(connect(chain(primary, serve())), 7)
    assert len(primary.requests) == 7


@pytest.mark.parametrize(
    ("fault", "seconds", "neighbour_answers"),
    [
        (faults.error(429, retry_after=40), 40, True),
        (faults.error(404, code="model_not_found"), 60, True),
        (faults.error(429, code="insufficient_quota"), 300, False),
    ],
)
def test_a_rest_lasts_as_long_and_reaches_as_far_as_its_cause(
    connect, serve, clock, fault, seconds, neighbour_answers
):
    client = connect(chain(serve().script(fault), serve()))
    assert answerers(client, 2) == "bb"
    neighbour = client.chat("hi", ExecutionContext(tier=1, preferred_model="on-a/other"))
    assert (neighbour.model_id == "on-a/other") is neighbour_answers
    clock.advance(seconds - 10)
    assert answerers(client, 1) == "b"
    clock.advance(10)
    assert answerers(client, 1) == "a"


def test_a_slow_success_does_not_close_a_breaker_that_opened_meanwhile(connect, serve):
    gate = threading.Event()
    primary = serve().script(held(gate), faults.error())
    client = connect(chain(primary, serve(), breaker={"failure-threshold": 1, "success-threshold": 1}))
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(client.container.client().chat, "hi")
        primary.wait_for_requests(1)
        assert answerers(client, 1) == "b"
        gate.set()
    assert (slow.result().model_id, answerers(client, 1)) == ("a", "b")


def test_of_two_cooldowns_the_later_wins(connect, serve, clock):
    gate = threading.Event()
    late_and_short = lambda request: gate.wait(10) and faults.error(429, retry_after=1)  # noqa: E731
    primary = serve().script(late_and_short, faults.error(429, retry_after=100))
    client = connect(chain(primary, serve()))
    with ThreadPoolExecutor() as threads:
        threads.submit(client.container.client().chat, "hi")
        primary.wait_for_requests(1)
        client.chat("hi")
        gate.set()
    clock.advance(50)
    assert answerers(client, 1) == "b"


def test_with_every_breaker_open_one_probe_goes_and_others_get_the_wait(connect, serve):
    gate = threading.Event()
    primary, backup = serve().script(faults.error(), held(gate)), serve().always(faults.error())
    client = connect(chain(primary, backup, breaker={"failure-threshold": 1}))
    with pytest.raises(registry.ServerError):
        client.chat("hi")
    with ThreadPoolExecutor() as threads:
        probe = threads.submit(client.container.client().chat, "hi")
        primary.wait_for_requests(2)
        with pytest.raises(registry.ModelSelectionError) as caught:
            client.chat("hi")
        gate.set()
    assert 50 < caught.value.retry_after <= 60 and len(backup.requests) == 1
    assert probe.result().model_id == "a"


def test_a_failed_probe_does_not_hide_a_backup_that_has_recovered(connect, serve):
    backup = serve().script(faults.error())
    client = connect(chain(dead(serve()), backup, breaker={"failure-threshold": 1}))
    with pytest.raises(registry.ServerError):
        client.chat("hi")
    assert kinds(client.chat("hi")) == [("a", "connection"), ("b", None)]


def test_when_the_backup_goes_down_a_resting_primary_gets_one_probe(connect, serve):
    backup = serve()
    client = connect(chain(serve().script(*[faults.error()] * 6), backup))
    assert answerers(client, 5) == "bbbbb"
    backup.always(faults.error())
    with pytest.raises(registry.ServerError) as caught:
        client.chat("hi")
    assert [model for model, _ in kinds(caught.value)] == ["b", "b", "b", "a"]
    assert answerers(client, 1) == "a"


def test_a_request_that_the_backup_rejects_sends_no_probe(connect, serve):
    primary, backup = serve().script(faults.error()), serve().script(faults.answer(), faults.error(400))
    client = connect(chain(primary, backup, breaker={"failure-threshold": 1}))
    client.chat("hi")
    with pytest.raises(registry.BadRequestError):
        client.chat("hi")
    assert len(primary.requests) == 1


def test_another_process_does_not_shut_a_server_that_has_just_answered(connect, serve, tmp_path):
    servers = serve().script(faults.error()), serve()
    settings = chain(*servers, breaker={"failure-threshold": 1}, state=str(tmp_path / "state.db"))
    earlier, later = connect(settings), connect(settings)
    assert answerers(earlier, 1) == "b"
    earlier.container.flush()
    for _ in range(3):
        assert answerers(later, 1) == "a"
        later.container.flush()
        later.container.flush()


def test_half_open_lets_only_so_many_probes_through(connect, serve, clock):
    gate = threading.Event()
    primary = serve().script(faults.error()).always(held(gate))
    client = connect(chain(primary, serve(), breaker={"failure-threshold": 1}))
    client.chat("hi")
    clock.advance(60)
    with ThreadPoolExecutor(3) as threads:
        for _ in range(3):
            threads.submit(client.container.client().chat, "hi")
        primary.wait_for_requests(4)
        assert answerers(client, 2) == "bb"
        gate.set()


def test_a_breaker_that_opens_is_heeded_by_another_process(connect, serve, tmp_path):
    primary = serve().always(faults.error())
    settings = chain(primary, serve(), state=str(tmp_path / "s.db"))
    first, second = connect(settings), connect(settings)
    second.chat("hi")
    answerers(first, 5)
    first.container.flush()
    second.container.flush()
    assert kinds(second.chat("hi")) == [("b", None)]


def test_a_pool_spreads_calls_evenly(connect, serve):
    pool = [serve(models=["a"]) for _ in range(3)]
    answerers(connect(chain(pool)), 12)
    assert [len(server.requests) for server in pool] == [4, 4, 4]


def test_a_pool_prefers_the_least_busy(connect, serve):
    pool = [serve(models=["a"]).always(faults.stall(1)) for _ in range(2)]
    client = connect(chain(pool))
    with client.stream("hi") as stream:
        next(texts := iter(stream))
        busy, idle = pool if pool[0].requests else pool[::-1]
        idle.always(faults.answer())
        answerers(client, 4)
        texts.close()
    assert len(busy.requests) == 1


def test_another_server_of_the_model_comes_before_a_weaker_model(connect, serve):
    sick, backup = serve(models=["a"]).always(faults.error()), serve()
    assert answerers(connect(chain([sick, serve(models=["a"])], backup)), 20) == "a" * 20
    assert len(sick.requests) == 5 and not backup.requests


def test_health_checks_keep_calls_from_servers_that_are_down_or_lack_the_model(connect, serve, clock):
    good, lacking = serve(models=["a:latest"]), serve(models=["other"])
    client = connect(chain([good, lacking, dead(serve())], provider="ollama"))
    lacking.always(faults.error())
    client.chat("hi")
    finish_health_checks()
    assert {(each.server, each.error_kind) for _ in range(6) for each in client.chat("hi").attempts} == {
        (good.url, None)
    }
    assert good.listings == 1
    clock.advance(300)
    client.chat("hi")
    finish_health_checks()
    assert good.listings == 2


def test_check_reports_each_problem_with_its_fix(serve):
    settings = chain(serve(models=["a:latest"]), serve(models=["x"]), dead(serve()), provider="ollama")
    checks = create_container(settings={**settings, "layer2": "gpt-4o"}).directory().check()
    assert [check.problem is None for check in checks] == [True, False, False, False]
    assert "ollama pull b" in checks[1].fix and "ollama serve" in checks[2].fix
    assert "OPENAI_API_KEY" in checks[3].problem


def test_warm_up_loads_local_primaries_on_every_server_and_pays_for_nothing(connect, serve):
    pool, cloud = [serve(), serve()], serve()
    settings = chain(pool, cloud, provider="ollama", runtimes={"on-b": {"local": False}}, layer2="b")
    assert [check.problem for check in connect(settings).warm_up()] == [None, None]
    assert [server.requests[0].body["messages"] for server in pool] == [[], []] and not cloud.requests


def test_with_nothing_configured_a_local_ollamas_first_chat_model_answers(connect, serve, monkeypatch):
    with pytest.raises(registry.ConfigError, match=r"(?s)no Ollama answers.*modelreg init"):
        connect().chat("hi")
    monkeypatch.setenv("OLLAMA_HOST", serve(models=["big:120b-cloud", "nomic-embed-text", "qwen:7b"]).url)
    assert connect().chat("hi").model_id == "qwen:7b"


def test_reloads_leave_no_old_configuration_in_memory(connect, serve):
    client, old = connect(chain(serve().always(faults.error()), serve())), []
    for _ in range(8):
        answerers(client, 1)
        old.append(weakref.ref(client.container.registry().snapshot()))
        client.container.registry().refresh_models()
    assert kinds(client.chat("hi")) == [("b", None)]
    gc.collect()
    assert [snapshot() for snapshot in old] == [None] * 8


def test_a_breaker_is_shared_after_the_store_was_away_and_only_its_own_process_warns(connect, serve, caplog):
    settings = chain(serve().script(faults.answer()).always(faults.error()), serve(), state="s.db")
    first, second = connect(settings), connect(settings)
    second.chat("hi")
    second.container.flush()  # Or its own good answer would be news as fresh as the other's breaker.
    with patch.object(first.container.store(), "share_cooldowns", side_effect=registry.StoreError("away")):
        answerers(first, 5)
        first.container.flush()
    first.container.flush()
    second.container.flush()
    assert kinds(second.chat("hi")) == [("b", None)]
    assert caplog.text.count("is now open") == 1
