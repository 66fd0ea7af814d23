import random

import pytest

from registry import Message, ToolCall, create_container
from registry.advisors.trim import TrimHistory, _droppable
from registry.testing import faults
from tests.fleet import chain

LONG = "word " * 120


def window(tokens):
    return {"capabilities": {"context-window": tokens}}


def turns(count):
    return [Message(role, f"{n} {LONG}") for n in range(count) for role in ("user", "assistant")]


def tool_round(name):
    return [Message("assistant", "", (ToolCall(name, "find", {}),)), Message("tool", LONG, tool_call_id=name)]


def sent(server, number=-1):
    return server.requests[number].body["messages"]


@pytest.mark.parametrize("length", [4, 60])
def test_each_model_gets_the_newest_turns_that_fit_its_own_window(connect, serve, length):
    small, large = serve().script(faults.answer(), faults.error()), serve()
    client = connect(
        chain(small, large, models={"a": window(800), "b": window(100_000)}), advisors=[TrimHistory()]
    )
    history = [Message("system", "Be brief."), *turns(length), Message("user", "And now?")]
    reply = client.chat(history)
    assert [each["content"] for each in sent(small)] == [each.text for each in (history[0], *history[-3:])]
    assert reply.metadata["trimmedMessages"] == len(history) - 4 and reply.messages[:-1] == tuple(history)
    assert f"dropped the {len(history) - 4} oldest" in reply.attempts[0].adjustments[0]
    assert "trimmedMessages" not in client.chat(history).metadata and len(sent(large)) == len(history)


@pytest.mark.parametrize(
    "text",
    [
        "The patient is well today. ",
        "Na 139, K 4.1 on 2026-01-03; ",
        '{"a": [1, null]} ',
        "환자는 오늘 퇴원합니다. ",
    ],
)
def test_a_real_tokenizer_finds_that_it_fits(real_ollama, text):
    """Only the prompt's count matters, so the answer is short and the same each time."""
    name = "smollm2:135m"
    settings = {
        "default-model": name,
        "runtimes": {"ollama": {"base-url": real_ollama}},
        "models": {name: {"runtime": "ollama", **window(512)}},
    }
    history = [Message(role, text * 2) for role in ["user", "assistant"] * 40]
    with create_container(settings=settings, advisors=[TrimHistory()]).client() as client:
        reply = client.chat([*history, Message("user", "Hi")], max_tokens=4, temperature=0)
    assert 256 < reply.usage.input_tokens < 512 - 4


def test_max_tokens_is_kept_free_and_a_tokenizer_can_be_given(connect, serve):
    server, trim = serve(), TrimHistory(count_tokens=lambda request: 30 + 100 * len(request.messages))
    client = connect(chain(server, models={"a": window(1000)}), advisors=[trim])
    client.chat([*turns(9), Message("user", "?")], max_tokens=450)
    assert len(sent(server)) == 5


def test_one_long_tool_loop_keeps_its_question_and_its_newest_rounds(connect, serve):
    server = serve()
    history = [Message("user", "Find it"), *(each for n in range(9) for each in tool_round(f"c{n}"))]
    connect(chain(server, models={"a": window(700)}), advisors=[TrimHistory()]).chat(history)
    assert [each.get("tool_call_id", each["role"]) for each in sent(server)] == [
        *("user", "assistant", "c7", "assistant", "c8")
    ]


def test_a_corrective_retry_still_holds_the_question(connect, serve):
    server = serve('{"ok": true}').script(faults.answer(LONG))
    client = connect(chain(server, models={"a": window(400)}), advisors=[TrimHistory()])
    client.chat([*turns(2), Message("user", f"Question {LONG}")], output=dict)
    assert any("Question" in each["content"] for each in sent(server, 1))


def test_no_cut_parts_a_call_from_its_result_or_takes_a_system_message_or_the_question():
    chance = random.Random(1)
    for _ in range(500):
        history = []
        for n in range(chance.randrange(1, 9)):
            call, result = tool_round(f"c{n}")
            between = Message(chance.choice(["user", "system", "assistant"]), "x")
            history += chance.choice([[between], [call, result], [call, between, result], [call]])
        users = [place for place, each in enumerate(history) if each.role == "user"]
        for group in _droppable(history, len(users)):
            inside = [history[place] for place in group]
            rest = [each for place, each in enumerate(history) if place not in group]
            ids = [
                {m.tool_call_id or m.tool_calls[0].id for m in ms if m.text != "x"} for ms in (inside, rest)
            ]
            assert not ids[0] & ids[1] and not set(users[-1:]) & set(group)
            assert all(each.role != "system" for each in inside)
