import json
import random

import pytest

from registry.gateway import body
from registry.gateway.errors import ApiError
from registry.gateway.protocols.response_format import is_cheap
from registry.output import output_types
from registry.testing import faults
from tests.fleet import chain
from tests.gateway.support import refusal


def random_text(dice):
    return "".join(dice.choices('[]{}",:\\ a한\u2028', k=dice.randrange(8)))


def nested(dice, depth):
    """A value that is exactly this deep, full of strings that look like structure."""
    if not depth:
        return dice.choice([random_text(dice), 1, -2.5, None, True])
    items = [nested(dice, depth - 1), *(nested(dice, dice.randrange(min(depth, 2))) for _ in range(2))]
    dice.shuffle(items)
    return items if dice.random() < 0.5 else {f"{n}{random_text(dice)}": each for n, each in enumerate(items)}


def test_a_body_is_refused_exactly_when_it_is_too_deep():
    dice = random.Random(7)
    for _ in range(150):
        depth = dice.choice([1, 5, body.MAX_DEPTH - 1, body.MAX_DEPTH, body.MAX_DEPTH + 1, 90])
        value = {random_text(dice): nested(dice, depth - 1)}
        written = json.dumps(value, ensure_ascii=dice.random() < 0.5).encode()
        if depth <= body.MAX_DEPTH:
            assert body.parse(written) == value
        else:
            with pytest.raises(ApiError, match="nested"):
                body.parse(written)


def test_a_damaged_body_is_read_as_json_reads_it_or_refused():
    dice, outcomes = random.Random(11), set()
    for _ in range(1500):
        written = bytearray(json.dumps({"k": nested(dice, dice.choice([2, 30]))}).encode())
        at = dice.randrange(len(written))
        written[at : at + dice.randrange(3)] = dice.choice(
            [b"", b'"', b"\\", b"[" * 200_000, b"\xff", b"\0", b"1"]
        )
        try:
            parsed = body.parse(bytes(written))
        except ApiError as error:
            outcomes.add(error.code)
        else:
            outcomes.add("read")
            assert parsed == json.loads(written)
    assert outcomes == {"read", "invalid_json", "too_deep"}


def test_deep_tool_arguments_are_never_our_failure(gateway, serve):
    web = gateway(chain(serve(), provider="ollama"))
    for depth in range(940, 1000):
        function = {"name": "f", "arguments": '{"a":' * depth + "1" + "}" * depth}
        messages = [{"role": "assistant", "tool_calls": [{"id": "c", "function": function}]}]
        assert web.chat(messages=messages).status_code in (200, 400)


def test_a_large_body_is_refused_before_its_end(gateway, serve):
    web, size = gateway(chain(serve())), body.MAX_BODY_BYTES + 1
    announced = b"content-length: %d\r\n\r\n" % size
    unannounced = b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (size, b" " * size)
    for rest in (announced, unannounced):
        with web.begin_raw(rest) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"


def with_schema(web, schema):
    return web.chat(response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}})


def test_a_schema_that_could_be_slow_to_check_is_refused(gateway, serve):
    upstream = serve()
    web = gateway(chain(upstream))
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}
    for schema in (
        {"$ref": "#/$defs/d0", "$defs": doubling},
        {"anyOf": [{"items": {"$ref": "#"}}, {"items": {"$ref": "#"}}]},
        {"$ref": f"{upstream.url}/schema.json"},
        {"unevaluatedProperties": False},
        {"patternProperties": {"(a+)+$": {}}},
        {"description": "x" * 140_000},
    ):
        assert refusal(with_schema(web, schema)) == (400, "unsupported_schema")
    assert upstream.connections_made == 0


def test_a_tree_is_checked(gateway, serve):
    child = {"anyOf": [{"$ref": "#"}, {"type": "null"}]}
    schema = {"type": "object", "properties": {"left": child, "right": child}}
    upstream = serve().script(faults.answer('{"left": {"left": null}, "right": null}'))
    web = gateway(chain(upstream.always(faults.answer('{"left": {"right": 1}}'))))
    assert with_schema(web, schema).is_success
    assert refusal(with_schema(web, schema)) == (502, "invalid_output")


def test_a_pattern_that_can_backtrack_is_enforced_within_a_time_limit(gateway, serve, monkeypatch):
    upstream = serve()
    web = gateway(chain(upstream, retries=0))

    def ask(name):
        upstream.always(faults.answer(json.dumps({"name": name})))
        return with_schema(web, {"properties": {"name": {"pattern": "^(?!b)(a+)+$"}}})

    assert ask("aaa").is_success
    assert refusal(wrong := ask("aab")) == (502, "invalid_output") and "should match" in wrong.text
    monkeypatch.setattr(output_types, "PATTERN_SECONDS", 0.01)
    assert refusal(slow := ask("a" * 60 + "!")) == (502, "invalid_output") and "in time" in slow.text


def test_everyday_patterns_are_cheap_and_explosive_ones_are_not():
    assert all(
        map(is_cheap, [r"^\d{4}-\d{2}-\d{2}$", r"^[a-z_]+$", r"^T[0-4][a-c]?$", r"^(yes|no)$", r"[(+*]"])
    )
    assert not any(map(is_cheap, [r"(a+)+$", r"^(a|a)*$", r"^a*a*a*b", r"a*b", r"^(a)\1", "^" + "a?" * 30]))
