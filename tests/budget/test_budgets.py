import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import registry
from registry import Allowance, BudgetReached, ExecutionContext, create_container
from registry.testing import ManualClock, faults
from tests.budget.support import PAID, spent
from tests.fleet import chain, dead, kinds


def test_cost_is_exact_with_cached_tokens_priced_as_such(connect, serve):
    body = b"""{"choices": [{"message": {"content": "x"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 1000, "completion_tokens": 3,
        "prompt_tokens_details": {"cached_tokens": 400}}}"""
    server = serve().always(faults.raw(body))
    price = {"input": "0.1", "output": "0.2", "cached-input": "0.01"}
    assert connect(chain(server, models={"a": {"price": price}})).chat("hi").cost == Decimal("0.0000646")
    published = connect(chain(server, provider="openai", models={"a": {"name": "gpt-4o-mini"}}))
    assert published.chat("hi").cost == Decimal("0.0001218")


def test_a_local_model_is_free_and_an_unknown_price_is_not(connect, serve):
    assert (
        connect(chain(serve(), provider="ollama", models={"a": {"name": "deepseek-r1:7b"}})).chat("hi").cost
        == 0
    )
    settings = chain(serve(), provider="openai")
    assert connect(settings).chat("hi").cost is None
    with pytest.raises(registry.ConfigError, match=r"'a' is under a budget.*price"):
        connect({**settings, "monthly-usd": 5})
    client = connect(chain(serve(), runtimes={"openai": {"base-url": serve().url}}, **{"monthly-usd": 5}))
    assert client.chat("hi", ExecutionContext(preferred_model="openai/unheard-of")).model_id == "a"


def test_a_spent_budget_refuses_the_paid_backup_and_leaves_free_models_working(connect, serve, caplog):
    free, paid, heard = dead(serve()), serve(), []
    client = connect(
        chain(free, paid, models={"b": PAID}, **{"monthly-usd": "0.50"}), observers=[heard.append]
    )
    assert sum(client.chat("hi").cost for _ in range(9)) == Decimal("0.45")
    with pytest.raises(registry.RegistryError, match="monthly budget"):
        client.chat("hi")
    assert (len(paid.requests), spent(client)) == (9, {"total": Decimal("0.45")})
    assert [event.percent for event in heard if isinstance(event, BudgetReached)] == [80, 100]
    assert "has reached 80%" in caplog.text and "has too little left for a call" in caplog.text
    free.start()
    assert client.chat("hi").model_id == "a"
    explained = client.container.explainer().explain(ExecutionContext(preferred_model="b"))
    assert "budget" in explained.candidates[0].reason


def test_a_models_budget_holds_under_any_of_its_names(connect, serve):
    client = connect(chain(serve(), serve(), models={"a": {**PAID, "name": "real", "monthly-usd": "0.10"}}))
    assert client.chat("hi").model_id == "a"
    with pytest.raises(registry.BudgetExceededError):
        client.chat("hi", ExecutionContext(preferred_model="on-a/real", allow_fallback=False))
    assert client.chat("hi").model_id == "b"


def test_an_allowances_budget_binds_that_caller_alone(connect, serve):
    client = connect(chain(serve(), models={"a": PAID}))
    context = ExecutionContext(allowance=Allowance("intern", monthly_usd=Decimal("0.1")))
    client.chat("hi", context)
    with pytest.raises(registry.BudgetExceededError, match="key:intern"):
        client.chat("hi", context)
    assert client.chat("hi").cost == Decimal("0.05")


@pytest.mark.parametrize(
    ("act", "usd", "estimated"),
    [
        (faults.answer("x", usage=None), "0.09", True),
        (faults.answer(usage=(0, 0)), "0", False),
        (faults.cut(), "0.10", True),
        (faults.hang(), "0.10", True),
        (faults.error(), "0", False),
    ],
)
def test_every_exit_is_settled(connect, serve, act, usd, estimated):
    settings = chain(
        serve().always(act), serve(), models={"a": PAID}, layer={"timeout-ms": 400}, **{"monthly-usd": 9}
    )
    client = connect(settings)
    reply = client.chat("hi")
    assert (reply.cost, reply.attempts[0].usage.estimated) == (Decimal(usd), estimated)
    [budget] = client.container.usage().report().budgets
    assert (budget.spent, budget.reserved) == (Decimal(usd), 0)


def test_cancelling_at_any_moment_leaves_nothing_reserved(serve):
    server = serve().always(faults.hang())
    container = create_container(
        settings=chain(server, models={"a": PAID}, state="memory", **{"monthly-usd": 99})
    )

    async def main():
        for steps in range(40):
            task = asyncio.create_task(container.async_client().chat("hi"))
            for _ in range(steps):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(main())
    [budget] = container.usage().report().budgets
    assert budget.reserved == 0 and budget.spent >= len(server.requests) * Decimal("0.1")


def test_a_call_is_settled_in_the_month_that_it_began(connect, serve):
    clock = ManualClock(datetime(2030, 1, 31, 14, 59, 30, tzinfo=UTC).timestamp())
    server = serve().script(lambda request: clock.advance(60) or faults.answer())
    settings = chain(server, models={"a": PAID}, **{"monthly-usd": "0.10", "budget-timezone": "Asia/Seoul"})
    client = connect(settings, clock=clock)
    client.chat("hi")
    assert (spent(client, "2030-01"), spent(client, "2030-02")) == ({"total": Decimal("0.05")}, {"total": 0})
    assert client.chat("hi").model_id == "a"


def test_a_budget_set_in_mid_month_counts_what_was_spent_before(connect, serve, tmp_path):
    settings = chain(serve(), models={"a": PAID}, state=str(tmp_path / "s.db"))
    before = connect(settings)
    before.chat("hi")
    before.close()
    with pytest.raises(registry.BudgetExceededError):
        connect({**settings, "monthly-usd": "0.12"}).chat("hi")


def test_without_its_store_a_budget_refuses_paid_calls_and_all_else_goes_on(
    connect, serve, redis_server, clock
):
    models = {"a": {**PAID, "monthly-usd": 9}, "b": {"rate-limit": {"requests-per-minute": 2}}}
    client = connect(chain(serve(), serve(), serve(), models=models, state=redis_server.url))
    assert client.chat("hi").model_id == "a"
    client.container.flush()
    redis_server.stop()
    assert [client.chat("hi").model_id for _ in range(3)] == ["b", "b", "c"]
    with pytest.raises(registry.ModelSelectionError, match="budget cannot be checked"):
        client.chat("hi", ExecutionContext(preferred_model="a", allow_fallback=False))
    redis_server.start()
    clock.advance(2)
    assert client.chat("hi").model_id == "a"
    assert spent(client) == {"model:a": Decimal("0.10")}
    assert len(client.container.usage().recent(10)) >= 5


def test_a_call_with_no_budget_or_limit_never_waits_for_the_store(connect, serve):
    client = connect(chain(serve(), models={"a": PAID}))
    store, callers = client.container.store(), set()

    class Spy:
        def __getattr__(self, name):
            if not name.startswith("_"):
                callers.add(threading.current_thread().name)
            return getattr(store, name)

    client.container.store.override(Spy())
    client.chat("hi")
    assert callers <= {"modelreg-ledger"}
    assert client.container.usage().report().total.calls == 1


@pytest.mark.parametrize("limit", [{"requests-per-minute": 2}, {"tokens-per-minute": 35}])
@pytest.mark.parametrize("place", ["models", "runtimes"])
def test_overflow_goes_to_the_next_candidate(connect, serve, clock, limit, place):
    limited = {place: {"a" if place == "models" else "on-a": {"rate-limit": limit}}}
    client = connect(chain(serve(), serve(), **limited))
    assert [client.chat("hi", max_tokens=10).model_id for _ in range(3)] == ["a", "a", "b"]
    clock.advance(61)
    assert client.chat("hi", max_tokens=10).model_id == "a"


def test_with_no_other_candidate_overflow_waits_within_the_deadline(connect, serve, clock):
    client = connect(chain(serve(), models={"a": {"rate-limit": {"requests-per-minute": 1}}}))
    client.chat("hi")
    with pytest.raises(registry.ModelSelectionError, match="rate limit") as caught:
        client.chat("hi", ExecutionContext(timeout_ms=5000))
    assert 50 < caught.value.retry_after <= 61 and not clock.sleeps
    assert kinds(client.chat("hi")) == [("a", None)] and 50 < sum(clock.sleeps) < 62


def test_calls_at_once_never_pass_their_limit(serve):
    lock, busy, seen = threading.Lock(), [], []

    def count(request):
        with lock:
            busy.append(1)
            seen.append(len(busy))
        threading.Event().wait(0.02)
        busy.pop()
        return faults.answer()

    settings = chain(
        serve().always(count), state="memory", models={"a": {"rate-limit": {"concurrent-calls": 2}}}
    )
    with create_container(settings=settings).client() as client, ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(client.chat, ["hi"] * 16))) == 16
    assert max(seen) <= 2


def test_a_ledger_write_whose_reply_was_lost_counts_once(connect, serve, redis_server):
    settings = chain(serve(), models={"a": PAID}, state=redis_server.url)
    client = connect(settings)
    scripts, lost = client.container.store()._redis, {"add_spend", "append"}
    run = scripts.run

    def lose_first_replies(script, operation, *arguments):
        reply = run(script, operation, *arguments)
        if operation in lost:
            lost.remove(operation)
            raise registry.StoreError("timed out")
        return reply

    scripts.run = lose_first_replies
    for _ in range(4):
        client.chat("hi")
        client.container.flush()
    report = connect({**settings, "monthly-usd": 9}).container.usage().report()
    assert (lost, report.total.calls, report.budgets[0].spent) == (set(), 4, Decimal("0.20"))
