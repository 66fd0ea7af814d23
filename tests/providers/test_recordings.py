"""Real replies that other projects recorded, through the public client. They are not part of this project."""

import base64
import json
import random
import re
from pathlib import Path

import pytest

from registry import Message
from registry.core.errors import ContentFilterError, InvalidOutputError, ProviderError
from registry.core.request import ToolSpec
from registry.testing import faults
from tests.providers.support import cut, settings_for

FOLDER = Path(__file__).parents[3] / "shared" / "recordings" / "cases"
RESPONSES = sorted(FOLDER.parent.glob("responses/*.json"))
CASES = [pytest.param(path, id=path.stem) for path in sorted(FOLDER.glob("*/*.json"))]
CASES += [pytest.param(path, id=f"responses_{path.stem}") for path in RESPONSES]
LOOPS = [pytest.param(path, id=path.stem) for path in RESPONSES if b'"next_request"' in path.read_bytes()]
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="no recordings in ../shared/recordings"))
LENGTH = ("length", "max_tokens", "MAX_TOKENS", "max_output_tokens")
TRANSPORT_HEADERS = ("content-length", "content-encoding", "transfer-encoding", "connection")


@pytest.mark.parametrize("path", CASES or [ABSENT])
def test_a_recording_gives_the_right_result_whole_and_in_packets(path, connect, serve):
    case = json.loads(path.read_text(encoding="utf-8"))
    (body, head), server = recorded(case), serve()
    kind = "embedding" if case["kind"] == "embedding" else "chat"
    client = None
    for packets in ([body], cut(body, random.Random(path.stem))):
        server.always(faults.raw(*packets, **head))
        if client is None or "error" in case["expected"]:  # An error may open a breaker.
            client = connect(settings_of(case, server.url, kind))
        (check_embedding if kind == "embedding" else check_chat)(client, case)


@pytest.mark.parametrize("path", LOOPS or [ABSENT])
def test_our_second_tool_round_holds_what_the_accepted_one_did(path, connect, serve):
    case = json.loads(path.read_text(encoding="utf-8"))
    body, head = recorded(case)
    server = serve().script(faults.raw(body, **head))
    client = connect(settings_of(case, server.url))
    names = {each["name"] for each in case["expected"]["tool_calls"]}
    tools = [ToolSpec(name, "", {"type": "object", "properties": {}}) for name in names]
    first = call(client, case["stream"], tools=tools)
    results = [Message("tool", "Done.", tool_call_id=each.id) for each in first.tool_calls]
    client.chat([*first.messages, *results], tools=tools)

    ours, accepted = server.requests[-1].body["input"][1:], case["next_request"]["input"]
    if case["next_request"].get(
        "previous_response_id"
    ):  # The server kept the turn, so only the result shows.
        assert essence(ours[-1]) == essence(accepted[0])
        return
    assert [*map(essence, ours)] == [*map(essence, accepted[-len(ours) :])]
    assert essence(accepted[-len(ours) - 1])["type"] in ("user", "function_call_output")
    sent_ids = [item["call_id"] for item in ours if "call_id" in item]
    assert sent_ids == [each.id for each in first.tool_calls] * 2
    assert not any("id" in item for item in ours if item.get("content") is None)


def essence(item):
    """An item without what the accepted requests show to be optional."""
    kept = {key: item.get(key) for key in ("name", "encrypted_content", "phase")}
    kind, content = item.get("role") or item["type"], item.get("content") or ""
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    words = re.findall(r"\w+", text)  # One recording's quotation marks were changed as it was saved.
    return kept | {"type": kind, "words": words, "arguments": json.loads(item.get("arguments", "null"))}


def recorded(case):
    response = case["response"]
    body = response["body"].encode() if "body" in response else base64.b64decode(response["body_base64"])
    headers = {name: value for name, value in response["headers"].items() if name not in TRANSPORT_HEADERS}
    return body, {"status": response["status"], "headers": headers}


def settings_of(case, url, kind="chat"):
    if case["protocol"] != "responses":
        return settings_for(case["protocol"], url, "recorded", kind)
    model = (case["request"].get("body") or {}).get("model")
    return settings_for("openai", url, model or "recorded", api="responses")


def call(client, stream, **options):
    if not stream:
        return client.chat("Hello", **options)
    with client.stream("Hello", **options) as pieces:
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
        with pytest.raises(InvalidOutputError, match=r"before it had any text|cut the model's tool calls"):
            call(client, case["stream"])
    else:
        check_reply(call(client, case["stream"]), expected, case["kind"] == "phase")


def check_reply(reply, expected, has_commentary):
    reasoning, text = expected["reasoning"], expected["text"]
    if tagged := re.fullmatch(r"<think>\s*(.*?)\s*</think>\s*(.*)", text, re.DOTALL):
        reasoning, text = tagged.groups()
    if has_commentary and not reply.tool_calls:  # The SDK leaves it in the text, where we call it reasoning.
        assert text.endswith(reply.text) and 0 < len(reply.text) < len(text)
        assert text[:40] in reply.reasoning and reasoning[:40] in reply.reasoning
    else:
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
