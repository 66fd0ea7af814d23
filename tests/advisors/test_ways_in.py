"""Identifiers and the cache, through the gateway and the command line."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.advisors.support import EMAIL, echo, fleet, prompts
from tests.gateway.support import events, keys

BOTH = {"identifiers": "mask", "cache": {"ttl-ms": 60_000}}
NOTE = f"Mail {EMAIL} now"


@pytest.fixture
def cloud(serve):
    return serve().always(echo)


def test_the_gateway_masks_and_keeps_each_keys_answers_apart(gateway, cloud):
    web = gateway(fleet(cloud, **BOTH, gateway=keys(a={}, b={})))

    def ask(key, **fields):
        return web.chat(key=f"{key}-secret", messages=[{"role": "user", "content": NOTE}], **fields)

    answers = [ask("a"), ask("b"), ask("a"), ask("a", headers={"cache-control": "no-cache"})]
    assert {each.json()["choices"][0]["message"]["content"] for each in answers} == {NOTE}
    assert [each.headers.get("x-modelreg-cache") for each in answers] == [None, None, "hit", None]
    streamed = ask("b", stream=True)
    assert streamed.headers["x-modelreg-cache"] == "hit"
    chunks = [each for each in events(streamed.text) if isinstance(each, dict)]
    assert (
        "".join(choice["delta"].get("content") or "" for each in chunks for choice in each["choices"]) == NOTE
    )
    assert prompts(cloud) == ["Mail [EMAIL_1] now"] * 3


def test_a_gateway_request_names_its_own_identifiers(gateway, cloud):
    web = gateway(fleet(cloud, identifiers="mask"))
    assert web.chat(identifiers=["hello"]).json()["choices"][0]["message"]["content"] == "Hello"
    assert web.chat(identifiers="hello").status_code == 400
    assert prompts(cloud) == ["[TERM_1]"]


def test_the_commands_explain_a_batch_run_it_and_clear_its_answers(modelreg, cloud):
    Path("application.yml").write_text(json.dumps(fleet(cloud, **BOTH, state="state.db")))
    Path("in.jsonl").write_text(f"{json.dumps({'prompt': NOTE})}\n" * 3)
    assert "would get: Mail [EMAIL_1] now" in modelreg("explain", NOTE).stdout
    assert modelreg("batch", "in.jsonl", "-o", "out.jsonl").exit_code == 0
    assert Path("out.jsonl").read_text().count(NOTE) >= 3
    assert prompts(cloud) == ["Mail [EMAIL_1] now"]
    assert "Deleted 1 cached answer " in modelreg("cache", "clear").stdout
    assert not any(b"[EMAIL_1]" in path.read_bytes() for path in Path().glob("state.db*"))


def test_old_answers_leave_the_file_even_after_the_cache_is_switched_off(connect, cloud, clock):
    for settings in (BOTH, {}):
        client = connect(fleet(cloud, **settings, state=str(Path("state.db").resolve())))
        client.chat("Hi")
        client.container.flush()
        with closing(sqlite3.connect("state.db")) as db:
            assert db.execute("SELECT count(*) FROM cache").fetchone() == (1 if settings else 0,)
        clock.advance(61)
