"""`escalate:` and `accept=`."""

import asyncio
from decimal import Decimal

import pytest

import registry
from registry import Allowance, ExecutionContext, ModelSwitched
from registry.testing import faults
from tests.fleet import chain, dead, kinds
from tests.routing.support import write_policy

UNSURE, SURE = faults.answer("Maybe five.", confidence=0.3), faults.answer("Five.", confidence=0.9)
ESCALATED = [("a", "escalated"), ("b", None)]


def layers(weak, strong, *, rule=None, layer=None, **top):
    """Model a, on the premises, escalates to b, which is paid and not local."""
    rule = {"below-confidence": 0.6} if rule is None else rule
    return chain(
        weak,
        strong,
        layer={"backups": [], "escalate": {"to": "layer2", **rule}, **(layer or {})},
        models={"a": {"price": {"input": 1, "output": 1}}, "b": {"price": {"input": 100, "output": 100}}},
        runtimes={"on-a": {"local": True}, "on-b": {"local": False}},
        **{"layer2": {"model": "b"}, **top},
    )


def is_sure(reply):
    return "Maybe" not in reply.text


def test_low_confidence_is_sent_on_and_both_attempts_are_charged(connect, serve):
    weak, strong, heard = serve().script(SURE, UNSURE), serve("Four."), []
    client = connect(layers(weak, strong), observers=[heard.append])
    assert kinds(client.chat("hi")) == [("a", None)] and weak.requests[0].body["logprobs"] is True
    reply = client.chat("hi", ExecutionContext(tier=1, request_id="r"))
    assert (reply.text, kinds(reply), reply.cost) == ("Four.", ESCALATED, Decimal("0.001515"))
    assert strong.requests[0].body["messages"] == [{"role": "user", "content": "hi"}]
    assert "logprobs" not in strong.requests[0].body
    assert reply.metadata["escalatedFrom"] == "a" and "0.3" in reply.metadata["escalationReason"]
    assert reply.metadata["modelSelectionCandidates"] == ["a", "b"]
    assert [each for each in heard if isinstance(each, ModelSwitched)] == [
        ModelSwitched("r", "a", "b", "escalated")
    ]
    [record] = client.container.usage().find("r")
    assert (record.tier, record.model_id, dict(record.counts)) == ("layer1", "b", {"escalations": 1})


def test_a_policy_decides_and_its_score_is_shown(connect, serve, tmp_path):
    write_policy(tmp_path / "cascade.json", "maybe", kind="cascade")
    weak = serve().script(faults.answer("Five."), faults.answer("Maybe five."))
    client = connect(layers(weak, serve(), rule={"policy": str(tmp_path / "cascade.json")}))
    kept, sent_on = client.chat("hi"), client.chat("hi")
    assert (kinds(kept), kinds(sent_on)) == ([("a", None)], ESCALATED)
    assert kept.metadata["routingScore"] < sent_on.metadata["routingScore"]


def test_a_stream_shows_nothing_of_an_answer_until_it_is_accepted(connect, serve):
    client = connect(layers(serve().script(UNSURE, SURE), serve("It is four.")))
    for pieces in (["It", " is", " four."], ["Five."]):
        with client.stream("hi") as stream:
            assert [event.text for event in stream.events()] == pieces
        assert stream.reply.text == "".join(pieces)


def test_accept_escalates_and_judges_the_stronger_answer_too(connect, serve):
    async def is_sure_later(reply):
        return is_sure(reply)

    strong = serve("Four.")
    client = connect(layers(serve("Maybe five."), strong, rule={}))
    assert client.chat("hi").model_id == "a"
    assert kinds(client.chat("hi", accept=is_sure_later)) == ESCALATED
    strong.text = "Maybe four."
    with pytest.raises(registry.InvalidOutputError, match="accept") as caught:
        client.chat("hi", accept=is_sure)
    assert caught.value.raw_answer == "Maybe four."


def test_without_escalate_accept_moves_to_the_next_candidate(connect, serve):
    client = connect(chain(serve('{"n": 1}'), serve('{"n": 2}')))
    with client.stream("hi", output=dict, accept=lambda reply: reply.output["n"] == 2) as stream:
        assert "".join(stream) == '{"n": 2}'
    assert kinds(stream.reply) == [("a", "invalid_output"), ("b", None)]


def test_what_accept_raises_reaches_the_caller_and_the_attempt_is_recorded(connect, serve):
    client = connect(chain(serve()))
    with pytest.raises(ZeroDivisionError):
        client.chat("hi", ExecutionContext(request_id="r"), accept=lambda reply: 1 / 0)
    assert len(client.container.usage().find("r")[0].attempts) == 1
    with pytest.raises(registry.InvalidRequestError, match="accept"):
        client.chat("hi", accept="yes")


@pytest.mark.parametrize(
    ("layer", "context"),
    [
        ({"local-only": True}, {}),
        ({}, {"local_only": True}),
        ({}, {"allowance": Allowance("ward", frozenset({1}))}),
        ({"identifiers": "keep-local"}, {"identifiers": ["Jane Roe"]}),
    ],
)
def test_escalation_keeps_the_requests_own_rules_and_says_so(connect, serve, layer, context):
    strong = serve()
    client = connect(layers(serve().always(UNSURE), strong, layer=layer))
    reply = client.chat("Is Jane Roe well?", ExecutionContext(**context))
    assert kinds(reply) == [("a", None)] and reply.metadata["escalationRefused"].startswith("b: ")
    with pytest.raises(registry.InvalidOutputError):
        client.chat("Is Jane Roe well?", ExecutionContext(**context), accept=is_sure)
    assert not strong.requests


@pytest.mark.parametrize("context", [{"preferred_model": "a"}, {"tier": 1, "allow_fallback": False}])
def test_a_call_for_one_model_is_not_escalated(connect, serve, context):
    assert (
        connect(layers(serve().always(UNSURE), serve())).chat("hi", ExecutionContext(**context)).model_id
        == "a"
    )


def test_a_budget_or_an_outage_in_the_stronger_tier_is_an_error_that_keeps_the_answer(connect, serve):
    weak, strong = serve().always(UNSURE), serve()
    with pytest.raises(registry.BudgetExceededError, match="a's answer was escalated") as caught:
        connect(layers(weak, strong, **{"monthly-usd": 0.001})).chat("hi", max_tokens=100)
    assert (caught.value.raw_answer, kinds(caught.value)) == ("Maybe five.", [("a", "escalated")])
    with pytest.raises(registry.ConnectionFailedError) as caught:
        connect(layers(weak, dead(strong))).chat("hi")
    assert caught.value.raw_answer == "Maybe five."


def test_an_answer_without_log_probabilities_is_escalated(connect, serve):
    reply = connect(layers(serve(), serve())).chat("hi")
    assert kinds(reply) == ESCALATED and "log probabilities" in reply.metadata["escalationReason"]


def test_two_tiers_that_escalate_to_each_other_stop(connect, serve):
    back = {"model": "b", "escalate": {"to": "layer1", "below-confidence": 0.6}}
    client = connect(layers(serve().always(UNSURE), serve().always(UNSURE), layer2=back))
    assert kinds(client.chat("hi")) == ESCALATED


def test_the_deadline_covers_the_escalation(connect, serve, clock):
    strong = serve()
    client = connect(layers(serve(), strong, rule={}))
    with pytest.raises(registry.RequestTimeoutError):
        client.chat("hi", ExecutionContext(timeout_ms=5000), accept=lambda reply: clock.advance(6) and False)
    assert not strong.requests


def test_a_cached_answer_is_judged_like_any_other(connect, serve):
    cache = {"cache": {"ttl-ms": 60_000}}
    client = connect(layers(serve().always(UNSURE), serve("Four."), **cache))
    assert [client.chat("hi").text for _ in range(3)] == ["Four."] * 3
    client = connect(chain(serve("Five.").script(UNSURE), **cache))
    assert client.chat("hi").text == client.chat("hi").text == "Maybe five."
    assert client.chat("hi", accept=is_sure).text == "Five."


def test_in_a_tool_loop_accept_judges_only_the_final_answer(connect, serve):
    def count() -> int:
        return 5

    weak = serve("Five.").script(faults.answer("", tool_calls=[("count", {})]))
    client = connect(layers(weak, serve(), rule={}))
    reply = client.run_tools("hi", tools=[count], accept=lambda reply: reply.text == "Five.")
    assert kinds(reply) == [("a", None)] * 2


@pytest.mark.parametrize("masks", ["layer1", "layer2"])
def test_an_escalated_stream_is_masked_where_either_tier_asks_for_it(connect, serve, masks):
    strong = serve().always(lambda request: faults.answer(request.body["messages"][-1]["content"]))
    settings = layers(serve().always(UNSURE), strong)
    settings[masks]["identifiers"] = "mask"
    with connect(settings).stream("Is Jane Roe well?", ExecutionContext(identifiers=["Jane Roe"])) as stream:
        assert "".join(stream) == "Is Jane Roe well?"
    assert "Jane" not in str(strong.requests[0].body)


def test_an_async_accept_is_awaited_and_held_to_the_deadline(connect, serve):
    async def judge(reply):
        await asyncio.sleep(30 if reply.text == "Hard." else 0)
        return is_sure(reply)

    client = connect(layers(serve("Hard.").script(UNSURE), serve(), rule={}))
    assert kinds(client.chat("hi", accept=judge)) == ESCALATED
    with pytest.raises(registry.RequestTimeoutError):
        client.chat("hi", ExecutionContext(timeout_ms=300), accept=judge)
