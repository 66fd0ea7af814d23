"""Real replies that other projects recorded, through the public client. They are not part of this project."""

import base64
import json
import random
import re
from pathlib import Path

import pytest

from registry.core.errors import ContentFilterError, InvalidOutputError, ProviderError
from registry.testing import faults
from tests.providers.support import cut, settings_for

FOLDER = Path(__file__).parents[3] / "shared" / "recordings" / "cases"
CASES = [pytest.param(path, id=path.stem) for path in sorted(FOLDER.glob("*/*.json"))]
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="no recordings in ../shared/recordings"))
LENGTH = ("length", "max_tokens", "MAX_TOKENS")
TRANSPORT_HEADERS = ("content-length", "content-encoding", "transfer-encoding", "connection")


@pytest.mark.parametrize("path", CASES or [ABSENT])
def test_a_recording_gives_the_right_result_whole_and_in_packets(path, connect, serve):
    case = json.loads(path.read_text(encoding="utf-8"))
    response = case["response"]
    body = response["body"].encode() if "body" in response else base64.b64decode(response["body_base64"])
    headers = {name: value for name, value in response["headers"].items() if name not in TRANSPORT_HEADERS}
    server = serve()
    kind = "embedding" if case["kind"] == "embedding" else "chat"
    for packets in ([body], cut(body, random.Random(path.stem))):
        server.always(faults.raw(*packets, status=response["status"], headers=headers))
        client = connect(settings_for(case["protocol"], server.url, "recorded", kind))
        (check_embedding if kind == "embedding" else check_chat)(client, case)


def call(client, stream):
    if not stream:
        return client.chat("Hello")
    with client.stream("Hello") as pieces:
        assert "".join(pieces) == pieces.reply.text
        return pieces.reply


def check_chat(client, case):
    expected = case["expected"]
    if "error" in expected:
        with pytest.raises(ProviderError) as raised:
            call(client, case["stream"])
        kind = raised.value.attempts[0].error_kind
        # A tool call that the model got wrong is labelled as the caller's fault, with a note that it is not.
        label = "invalid_output" if "the model's fault" in str(case.get("notes")) else expected["error"]
        assert kind == label or f"{kind} is also defensible" in str(case.get("notes"))
    elif case["kind"] in ("refusal", "content_filter"):
        with pytest.raises(ContentFilterError):
            call(client, case["stream"])
    elif expected["finish_reason"] in LENGTH and not expected["text"]:
        # The vendor's SDK reads an empty text, which is no answer.
        with pytest.raises(InvalidOutputError, match="before it had any text"):
            call(client, case["stream"])
    else:
        check_reply(call(client, case["stream"]), expected)


def check_reply(reply, expected):
    reasoning, text = expected["reasoning"], expected["text"]
    if tagged := re.fullmatch(r"<think>\s*(.*?)\s*</think>\s*(.*)", text, re.DOTALL):
        reasoning, text = tagged.groups()
    assert (reply.text, reply.reasoning) == (text, reasoning)
    assert [{"name": c.name, "arguments": c.arguments} for c in reply.tool_calls] == expected["tool_calls"]
    assert len({c.id for c in reply.tool_calls} - {""}) == len(reply.tool_calls)
    usual = "length" if expected["finish_reason"] in LENGTH else "stop"
    assert reply.finish_reason == ("tool_calls" if reply.tool_calls else usual)
    usage = reply.usage
    assert usage.estimated == (expected["input_tokens"] is None)
    if not usage.estimated:
        assert (usage.input_tokens, usage.output_tokens) == (
            expected["input_tokens"],
            expected["output_tokens"],
        )
        # One server reports more cached tokens than it was sent.
        assert usage.cached_tokens == min(expected.get("cache_read_tokens", 0), usage.input_tokens)
        assert usage.cache_write_tokens == expected.get("cache_write_tokens", 0)


def check_embedding(client, case):
    expected = case["expected"]
    result = client.embed(["text"] * expected["embedding_count"])
    assert {len(vector) for vector in result.vectors} == {expected["dimensions"]}
    assert result.vectors[0][:3] == expected["first_values"]
    assert (None if result.usage.estimated else result.usage.input_tokens) == expected["input_tokens"]
