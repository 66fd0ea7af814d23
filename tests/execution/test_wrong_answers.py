"""An answer that is cut, empty or only a repeat never passes as whole."""

import json

import pytest
from pydantic_core import to_json

import registry
from registry import Message, ToolCall
from registry.core.errors import TruncatedAnswerError
from registry.testing import faults
from tests.fleet import chain, dead, kinds

CUT = faults.answer("The dose is", finish_reason="length")
ADVICE = "Take warfarin with food in the evening but never together with aspirin."
SHOWN = ADVICE.removesuffix(" aspirin.")


def paid(*servers, **more):
    return chain(*servers, models={"a": {"price": {"input": 1, "output": 100}}}, **{"monthly-usd": 1}, **more)


def read(client, seen, **options):
    with client.stream("hi", **options) as stream:
        seen.extend(stream)
    return stream.reply


def test_a_cut_by_our_own_limit_is_an_error_with_the_partial_text(connect, serve):
    client = connect(paid(serve().always(CUT)))
    with pytest.raises(TruncatedAnswerError, match="budget") as caught:
        client.chat("hi")
    assert caught.value.partial_text == "The dose is" and "dose" not in str(caught.value)
    with pytest.raises(registry.StreamInterruptedError) as caught:
        read(client, [])
    assert caught.value.partial_text == "The dose is"


def test_the_partial_text_outlives_a_backup_that_is_down(connect, serve):
    with pytest.raises(registry.ConnectionFailedError) as caught:
        connect(paid(serve().always(CUT), dead(serve()))).chat("hi")
    assert caught.value.partial_text == "The dose is"


def test_a_cut_by_the_users_limit_or_the_models_is_a_reply(connect, serve):
    server = serve().always(CUT)
    assert connect(paid(server)).chat("hi", max_tokens=3).finish_reason == "length"
    assert connect(chain(server)).chat("hi").finish_reason == "length"


@pytest.mark.parametrize("provider", ["vllm", "ollama"])
@pytest.mark.parametrize(
    "empty",
    [
        faults.answer(""),
        faults.answer("\n\n"),
        faults.answer("", reasoning="Let me think."),
        faults.answer("", reasoning="Let me", finish_reason="length"),
    ],
)
def test_an_empty_answer_goes_to_the_next_candidate(connect, serve, provider, empty):
    client = connect(chain(serve().always(empty), serve("Thirty."), provider=provider))
    with client.stream("hi", max_tokens=9) as stream:
        list(stream.events())
    for reply in (client.chat("hi", max_tokens=9), read(client, [], max_tokens=9), stream.reply):
        assert (reply.text, kinds(reply)) == ("Thirty.", [("a", "invalid_output"), ("b", None)])


def test_an_empty_turn_after_tool_results_is_fine(connect, serve):
    history = [
        Message("user", "File it."),
        Message("assistant", tool_calls=(ToolCall("c1", "file", {}),)),
        Message("tool", "done", tool_call_id="c1"),
    ]
    assert connect(chain(serve(""))).chat(history).text == ""


@pytest.mark.parametrize(
    "repeat",
    [
        faults.answer(SHOWN),
        faults.answer(" " + SHOWN + "\n"),
        faults.answer(" together with"),
        faults.answer("Take warfarin", finish_reason="length"),
        faults.answer("Take warfarin"),
        faults.answer(" but", finish_reason="length"),
        faults.answer(" in the evening but never"),
        faults.answer("Take warfarin with food in the evening but not with anything."),
        faults.answer(""),
    ],
)
def test_a_continuation_that_adds_nothing_has_failed(connect, serve, repeat):
    servers = serve(ADVICE).always(faults.cut(11, cleanly=True)), serve().always(repeat)
    layer, seen = {"stream-recovery": "continue"}, []
    reply = read(connect(chain(*servers, serve(" aspirin."), layer=layer)), seen)
    assert "".join(seen).split() == reply.text.split() == ADVICE.split()
    assert kinds(reply)[1:] == [("b", "invalid_output"), ("c", None)]
    servers[0].script(faults.cut(11, cleanly=True)).always(faults.error(400))
    with pytest.raises(registry.StreamInterruptedError) as caught:
        read(connect(chain(*servers, layer=layer)), [])
    assert caught.value.partial_text.strip() == SHOWN


def test_a_continuation_that_starts_over_after_words_of_its_own_is_no_success(connect, serve):
    first, backup = serve(ADVICE).always(faults.cut(11, cleanly=True)), serve()
    rambling = serve().always(faults.answer(f"Of course! {ADVICE}", word_delay=0.02))
    with pytest.raises(registry.StreamInterruptedError, match="started over"):
        read(connect(chain(first, rambling, backup, layer={"stream-recovery": "continue"})), [])
    assert not backup.requests


def test_system_replaces_only_what_an_earlier_system_put_there(connect, serve):
    server = serve()
    client = connect(chain(server))
    first = client.chat([Message("system", "Mine."), Message("user", "hi")], system="One.")
    stored = json.loads(to_json(first.messages))
    for history in (first.messages, stored):
        reply = client.chat([*history, Message("user", "more")], system="Two.")
        assert [each.text for each in reply.messages if each.role == "system"] == ["Two.", "Mine."]
    plain = [{"role": each.role, "content": each.text} for each in first.messages]
    reply = client.chat([*plain, Message("user", "more")], system="One.")
    assert [each.text for each in reply.messages if each.role == "system"] == ["One.", "Mine."]
    assert client.chat([*first.messages, Message("user", "more")]).messages[0].text == "One."


def test_an_empty_answer_does_not_come_back_from_the_cache_as_a_success(connect, serve):
    primary = serve("Five.").script(faults.answer("", reasoning="Let me see."))
    client = connect(chain(primary, serve("Four."), cache={"ttl-ms": 60_000}))
    assert [client.chat("hi").text for _ in range(3)] == ["Four.", "Five.", "Five."]
    assert len(primary.requests) == 2
