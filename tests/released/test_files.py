"""The files that the released code itself has written open whole."""

import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from pydantic import TypeAdapter

from registry import Message, Reply, Thought, ToolCall, create_container
from registry.cli import main
from registry.gateway.sealing import with_thoughts
from registry.testing import faults
from tests.fleet import chain
from tests.released.conftest import BOTH
from tests.released.test_state import within
from tests.routing.support import outcomes

COMMANDS = """
import json, sys
from click.testing import CliRunner
from registry.cli import main
commands = json.loads(sys.argv[1])
print([CliRunner().invoke(main, command, catch_exceptions=False).exit_code for command in commands])
"""

SCORES = """
from registry.routing.policy import load_policy
policies = map(load_policy, ["routing.json", "cascade.json"])
print([each.score(prompt, "Yes", 0.9) for each in policies for prompt in ("Prove 12 + 4?", "greet 안녕")])
"""

MESSAGES = """
from pathlib import Path
from pydantic import TypeAdapter
from registry import CacheMarker, Document, Image, Message, Reply, Thought, ToolCall, create_container

call = ToolCall("call-1", "dose", {"kg": 70})
files = Image("aGk=", "image/png"), Document("aGk=", "application/pdf")
history = [
    Message("user", ("See", *files, CacheMarker("1h"))),
    Message("assistant", (Thought("anthropic", "Hm", "signed"), "Wait"), (call,)),
    Message("tool", "5 mg", tool_call_id="call-1", name="dose"),
]
with create_container().client() as client:
    reply = client.chat(history[1:], system="Be brief.")
Path("history.json").write_bytes(TypeAdapter(list[Message]).dump_json([history[0], *reply.messages]))
Path("reply.json").write_bytes(TypeAdapter(Reply).dump_json(reply))
"""

SEALED_ID = """
from registry import Thought
from registry.gateway.sealing import call_id
print(call_id("call-1", b"key", [Thought("anthropic", "Hm", "signed")]))
"""


@pytest.fixture
def server(serve):
    server = serve()
    Path("application.yml").write_text(
        yaml.safe_dump(chain(server, server, layer={"backups": []}, layer2="b"))
    )
    return server


def write_rows(name, rows):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def asked(server):
    return [request.body["messages"][-1]["content"] for request in server.requests if request.body]


@BOTH
def test_a_batch_goes_on_where_it_stopped(server, run_released):
    write_rows("rows.jsonl", [{"prompt": each, "id": each, "local_only": True} for each in "abcd"])
    Path("rows.csv").write_text("id,text\n1,a\n2,b\n3,c\n4,d\n")
    commands = [
        ["batch", "rows.jsonl", "--tier", "1", "-o", "0.jsonl"],
        ["batch", "rows.csv", "--column", "text", "--system", "Hi", "--max-tokens", "9", "-o", "1.jsonl"],
    ]
    server.always(lambda request: faults.error(400) if "'b'" in str(request.body) else faults.answer())
    assert run_released("-c", COMMANDS, json.dumps(commands)) == "[1, 1]\n"
    server.always(faults.answer())
    for command in commands:
        output, before = Path(command[-1]), len(asked(server))
        written = output.read_text().splitlines()
        output.write_text(output.read_text()[:-9])  # As a kill leaves the last row.
        for _ in range(2):
            assert (result := CliRunner().invoke(main, command)).exit_code == 0, result.output
        rows = output.read_text().splitlines()
        assert (rows[::2], sorted(asked(server)[before:])) == (written[::2], ["b", "d"])
        assert [json.loads(row)["error"] for row in rows] == [None] * 4


def test_the_answers_that_compare_saved_are_not_paid_for_again(server, run_released):
    write_rows("prompts.jsonl", [{"prompt": each, "expected": "Yes"} for each in "ab"])
    command = ["compare", "prompts.jsonl", "--weak", "layer1", "--strong", "layer2", "-o", "outcomes.jsonl"]
    run_released("-m", "registry", *command)
    assert (result := CliRunner().invoke(main, command)).exit_code == 0, result.output
    assert sorted(asked(server)) == ["a", "a", "b", "b"]


def test_its_policies_give_the_same_scores(server, run_released, capsys):
    write_rows(
        "outcomes.jsonl", [row | {"weak_answer": "Yes", "weak_confidence": 0.8} for row in outcomes(200)]
    )
    tune = ["tune", "outcomes.jsonl", "--max-harm", "0.05", "-o"]
    commands = [[*tune, "routing.json"], [*tune, "cascade.json", "--cascade"]]
    exits, old = run_released("-c", COMMANDS + SCORES, json.dumps(commands)).splitlines()
    exec(SCORES, {})
    assert (exits, capsys.readouterr().out.strip()) == ("[0, 0]", old)
    with create_container(settings={"routing": {"policy": "routing.json"}}).client() as client:
        assert [client.chat(prompt).model_id for prompt in ("greet me", "prove it")] == ["a", "b"]


def test_its_saved_messages_and_replies_open_and_carry_on(server, run_released):
    run_released("-c", MESSAGES)
    for name, kind in ("history.json", list[Message]), ("reply.json", Reply):
        adapter, saved = TypeAdapter(kind), Path(name).read_bytes()
        opened = adapter.validate_json(saved)
        assert within(json.loads(adapter.dump_json(opened)), json.loads(saved)) == json.loads(saved)
    with create_container().client() as client:
        client.chat([*opened.messages, Message("user", "Thanks")])
    old, new = [request.body["messages"] for request in server.requests if request.body]
    assert new[:-2] == old


def test_the_reasoning_that_its_gateway_put_in_a_clients_history_opens(run_released):
    call = ToolCall(run_released("-c", SEALED_ID).strip(), "dose", {})
    [opened] = with_thoughts([Message("assistant", "", (call,))], b"key", [])
    assert (opened.tool_calls[0].id, *opened.thoughts) == ("call-1", Thought("anthropic", "Hm", "signed"))
