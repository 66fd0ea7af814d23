"""A stream with tools or JSON that outgrows its share of a budget which has room for the rest."""

import json

import pytest

import registry
from registry.testing import faults
from tests.fleet import chain, kinds

TOOLS = [{"name": "write"}]
CALL = ("write", {"text": "all of it"})
SHARE = 25_000
"""A quarter of the 100,000 tokens that the budget pays for."""


def cut(text):
    return faults.answer(text, finish_reason="length", usage=(1, SHARE))


def cut_in_a_call(text):
    call = {"index": 0, "id": "c1", "function": {"name": "write", "arguments": '{"text": "all'}}
    events = [
        {"choices": [{"delta": {"content": text}}]},
        {"choices": [{"delta": {"tool_calls": [call]}}]},
        {
            "choices": [{"delta": {}, "finish_reason": "length"}],
            "usage": {"prompt_tokens": 1, "completion_tokens": SHARE},
        },
    ]
    return faults.raw(*(f"data: {json.dumps(event)}\n\n".encode() for event in events))


@pytest.fixture
def budgeted(connect):
    def build(*servers, **layer):
        priced = {"a": {"price": {"input": 0, "output": 10}}}
        return connect(chain(*servers, models=priced, layer=layer, **{"monthly-usd": 1}))

    return build


def test_text_beside_tools_is_continued_with_what_the_budget_has_left(budgeted, serve):
    server = serve().script(cut("The dose is"), faults.answer(" 5 mg."))
    with budgeted(server).stream("hi", tools=TOOLS) as stream:
        assert "".join(stream) == stream.reply.text == "The dose is 5 mg."
    assert [request.body["max_tokens"] for request in server.requests] == [SHARE, 3 * SHARE]
    assert stream.reply.metadata["streamSeams"][0]["offset"] == len("The dose is")


@pytest.mark.parametrize("again", ["", "I will write it."])
def test_a_cut_call_that_was_not_shown_is_made_again_after_its_text(budgeted, serve, again):
    server = serve().script(cut_in_a_call("I will write it."), faults.answer(again, tool_calls=[CALL]))
    with budgeted(server).stream("hi", tools=TOOLS) as stream:
        assert "".join(stream) == "I will write it."
    turn = stream.reply.messages[-1]
    assert (turn.text, [(call.name, call.arguments) for call in turn.tool_calls]) == (
        "I will write it.",
        [CALL],
    )


def test_no_other_model_continues_text_beside_tools(budgeted, serve):
    server, backup = serve().script(cut("The dose is")).always(faults.error(400)), serve()
    client = budgeted(server, backup, **{"stream-recovery": "continue"})
    with pytest.raises(registry.StreamInterruptedError), client.stream("hi", tools=TOOLS) as stream:
        list(stream)
    assert (len(server.requests), backup.requests) == (2, [])


def test_partial_values_start_again(budgeted, serve):
    server = serve().script(cut('{"drug": "x", "dose": 12'), faults.answer('{"drug": "y", "dose": 125}'))
    with budgeted(server).stream("hi", output=dict) as stream:
        values = list(stream.partials())
    assert values[-1] == stream.reply.output == {"drug": "y", "dose": 125}
    assert kinds(stream.reply) == [("a", "invalid_output"), ("a", None)]


@pytest.mark.parametrize(
    ("act", "options"), [(cut('{"dose": 12'), {"output": dict}), (cut_in_a_call("Now."), {"tools": TOOLS})]
)
def test_json_or_a_call_that_was_shown_fails_with_the_remedy(budgeted, serve, act, options):
    server = serve().always(act)
    with (
        pytest.raises(registry.StreamInterruptedError, match=r"(?i)set (a higher )?max_tokens"),
        budgeted(server).stream("hi", **options) as stream,
    ):
        list(stream.events(tool_deltas=True))
    assert len(server.requests) == 1
