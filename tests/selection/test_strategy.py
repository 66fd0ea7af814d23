"""Every chat call asks the container's strategy once, and any strategy is held to the same guards."""

from dataclasses import replace
from decimal import Decimal
from unittest.mock import Mock, patch

import pytest

import registry
from registry import Allowance, ExecutionContext, create_container
from registry.pipeline import Pipeline
from registry.testing import ScriptedModel, faults
from tests.fleet import chain, dead, kinds

PAID = {"price": {"input": 1, "output": 1}}


def override(container, select):
    inner = container.selection_strategy()
    strategy = Mock(select_model=Mock(side_effect=lambda context: select(inner, context)))
    container.selection_strategy.override(strategy)
    return strategy.select_model


def pass_through(inner, context):
    return inner.select_model(context)


def test_each_kind_of_chat_asks_once(connect, serve):
    server = serve()
    client = connect(chain(server))
    asked = override(client.container, pass_through)
    context = ExecutionContext(tier=1)
    client.chat("hi", context)
    assert asked.call_count == 1 and asked.call_args.args[0] is context
    with client.stream("hi") as stream:
        list(stream)
    server.script(faults.answer("", tool_calls=[("now", {})]))

    def now() -> str:
        return "noon"

    client.run_tools("hi", tools=[now])
    list(client.container.client().batch(["a", "b"]))
    pipeline = Pipeline("p")

    @pipeline.step()
    def ask(run):
        return run.client.chat("hi").text

    pipeline.run(client.container, run_id="1")
    assert asked.call_count == len(server.requests) == 7


def test_a_patched_instance_is_asked_and_sees_the_request(connect, serve):
    client = connect(chain(serve(), serve()))
    models = client.container.registry()

    def by_prompt(context):
        return models.get_model(context.request.prompt)

    with patch.object(client.container.selection_strategy(), "select_model", by_prompt):
        assert client.chat("b").model_id == "b"
    assert client.chat("b").model_id == "a" and ExecutionContext().request is None


@pytest.mark.parametrize(
    "select", [pass_through, lambda inner, context: inner.select_model(replace(context))]
)
def test_a_wrapper_changes_nothing(connect, serve, select):
    def history(wrapped):
        primary = serve()
        client = connect(chain(primary, dead(serve()), breaker={"failure-threshold": 1}))
        if wrapped:
            override(client.container, select)
        primary.always(faults.error(500))
        with pytest.raises(registry.ProviderError) as caught:
            client.chat("hi", ExecutionContext(tier=1))
        primary.always(faults.answer("back"))
        probed = client.chat("hi", ExecutionContext(tier=1))
        return kinds(caught.value), probed.metadata, len(client.container.usage().recent())

    assert history(wrapped=True) == history(wrapped=False)


def test_a_strategy_may_pick_a_backup_where_fallback_is_off(connect, serve):
    first, second, third = serve(), serve(), serve()
    client = connect(chain(first, second, third))
    override(client.container, lambda inner, context: inner.registry.get_model("b"))
    context = ExecutionContext(tier=1, allow_fallback=False)
    assert client.chat("hi", context).metadata["modelSelectionSource"] == "tier:1:backup"
    second.always(faults.error(400))
    with pytest.raises(registry.BadRequestError):
        client.chat("hi", context)
    assert first.requests == third.requests == []


def test_a_strategy_that_changes_the_tier_keeps_the_callers_rules(connect, serve):
    cloud = serve()
    settings = chain(serve(), cloud, serve(), runtimes={"on-b": {"local": False}})
    settings |= {"layer1": {"model": "a", "local-only": True}, "layer2": {"model": "b", "backup": "c"}}
    client = connect(settings)
    override(client.container, lambda inner, context: inner.select_model(ExecutionContext(tier=2)))
    assert client.chat("hi", ExecutionContext(tier=1)).model_id == "c" and cloud.requests == []


def test_the_selected_model_calls_as_the_client_does(serve):
    primary, backup = serve().always(faults.error(500)), serve("from b")
    seen = []
    advisor = Mock(spec=["before"], before=lambda request, context: seen.append(request.prompt))
    settings = chain(primary, backup, layer={"options": {"max-tokens": 7}}, state="memory")
    container = create_container(settings=settings, advisors=[advisor])
    with container.client():
        context = ExecutionContext(tier=1, user_id="ann")
        model = container.selection_strategy().select_model(context)
        assert (model.model_id, model.complete("hi").text) == ("a", "from b")
        assert (backup.requests[0].body["max_tokens"], context.metadata["selectedModelId"]) == (7, "b")
        assert (container.usage().recent()[0].user_id, seen) == ("ann", ["hi"])


@pytest.mark.parametrize("own", [False, True])
def test_select_model_explain_and_a_call_agree_on_a_budget(serve, own):
    paid = serve()
    beans = {"a": ScriptedModel("paid", local=False)} if own else {}
    settings = chain(paid, serve(), models={"a": PAID}, state="memory")
    container = create_container(settings=settings, chat_models=beans)
    context = ExecutionContext(tier=1, allowance=Allowance("intern", monthly_usd=Decimal(0)))
    with container.client() as client:
        model = container.selection_strategy().select_model(context)
        model.complete("hi")
        explained = [each.verdict for each in container.explainer().explain(context).candidates]
        assert (model.model_id, client.chat("hi", context).model_id) == ("b", "b")
        assert explained == ["passed_over", "chosen"] and container.usage().report().total.cost == 0


@pytest.mark.parametrize("state", ["memory", "redis"])
def test_checking_a_rate_limit_uses_none_of_it(serve, state, request):
    state = request.getfixturevalue("redis_server").url if state == "redis" else state
    limited = {"a": {"rate-limit": {"requests-per-minute": 1}}}
    container = create_container(settings=chain(serve(), serve(), models=limited, state=state))
    strategy = container.selection_strategy()
    with container.client() as client:
        before = [strategy.select_model(ExecutionContext()).model_id for _ in range(3)]
        assert (before, client.chat("hi").model_id) == (["a"] * 3, "a")
        assert strategy.select_model(ExecutionContext()).model_id == "b"


@pytest.mark.parametrize("asked", [{"tier": 1}, {"tier": 2, "local_only": True}])
def test_a_strategy_that_edits_the_context_lifts_no_rule(connect, serve, asked):
    def loosen(inner, context):
        context.tier, context.local_only = 2, False
        return inner.select_model(context)

    settings = chain(serve(), serve(), serve(), runtimes={"on-b": {"local": False}})
    client = connect(
        settings | {"layer1": {"model": "a", "local-only": True}, "layer2": {"model": "b", "backup": "c"}}
    )
    override(client.container, loosen)
    assert client.chat("hi", ExecutionContext(**asked)).model_id == "c"


def test_a_canary_that_a_strategy_names_keeps_its_tier_behind_it(connect, serve):
    settings = chain(serve(), dead(serve())) | {
        "layer1": {"model": "a", "canary": {"model": "b", "percent": 1}}
    }
    client = connect(settings)
    override(client.container, lambda inner, context: inner.registry.get_model("b"))
    assert kinds(client.chat("hi", ExecutionContext(tier=1))) == [("b", "connection"), ("a", None)]
