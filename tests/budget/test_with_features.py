"""Budgets bind every way to reach a model: hedges, escalations, cached answers, embeddings and handles."""

from decimal import Decimal

import pytest

import registry
from registry import Allowance, ExecutionContext
from registry.testing import faults
from tests.budget.support import PAID, spent
from tests.fleet import chain

ANN = ExecutionContext(tier=1, user_id="ann")


def per_user(usd):
    return {"per-user": {"daily-usd": usd}, "monthly-usd": 9}


def test_a_hedges_loser_keeps_its_reservation(connect, serve, state):
    slow, models = serve().always(faults.hang()), {"a": PAID, "b": PAID}
    client = connect(
        chain(slow, serve(), layer={"hedge-after-ms": 200}, models=models, state=state, **per_user(1))
    )
    reply = client.chat("hi", ANN)
    assert (reply.model_id, reply.cost) == ("b", Decimal("0.15"))
    assert spent(client) == {"total": reply.cost}


def test_no_hedge_starts_that_the_budget_could_not_pay_for(connect, serve, state):
    slow, backup, models = serve().always(faults.hang()), serve(), {"a": PAID, "b": PAID}
    layer = {"hedge-after-ms": 10, "timeout-ms": 300}
    client = connect(chain(slow, backup, layer=layer, models=models, state=state, **per_user("0.15")))
    with pytest.raises(registry.RegistryError):
        client.chat("hi", ANN)
    assert (len(slow.requests), len(backup.requests)) == (1, 0)


def test_an_escalation_is_paid_from_the_same_users_budget(connect, serve, state):
    layer, models = {"backups": [], "escalate": {"to": "layer2"}}, {"a": PAID, "b": PAID}
    settings = chain(serve(), serve(), layer=layer, models=models, state=state, layer2={"model": "b"})
    client = connect(settings | per_user("0.2"))

    def ask():
        return client.chat("hi", ANN, accept=lambda reply: reply.model_id == "b")

    assert ask().cost == Decimal("0.1")
    with pytest.raises(registry.BudgetExceededError) as caught:
        ask()
    assert caught.value.raw_answer
    assert spent(client) == {"total": Decimal("0.15")}


def test_a_cached_answer_is_free_and_outlives_the_budget(connect, serve, state):
    layer = {"cache": {"ttl-ms": 60_000}}
    client = connect(chain(serve(), layer=layer, models={"a": PAID}, state=state, **per_user("0.1")))
    client.chat("hi", ANN)
    with pytest.raises(registry.BudgetExceededError):
        client.chat("another", ANN)
    assert client.chat("hi", ANN).cost == 0
    assert spent(client) == {"total": Decimal("0.05")}


@pytest.mark.parametrize(
    "context", [ExecutionContext(user_id="ann"), ExecutionContext(allowance=Allowance("ward", daily_usd=1))]
)
def test_embeddings_are_reserved_and_counted(connect, serve, state, context):
    server, model = serve(), {"type": "embedding", "price": {"input": 1000, "output": 0}}
    settings = chain(serve(), server, layer={"backups": []}, models={"b": model}, state=state)
    client = connect(settings | per_user(1))
    with pytest.raises(registry.BudgetExceededError):
        client.embed(["x" * 600] * 2, context)
    assert not server.requests
    assert client.embed(["hi"], context).cost == spent(client)["total"] > 0
