"""Seeded random conversations, in any order of turns, against each vendor's own types and stated rules."""

import copy
import itertools
import random
import re

import pytest

from registry import CacheMarker, Document, Image, Message, ToolCall
from registry.core.messages import Thought
from registry.core.request import ToolSpec
from tests.providers import vendor_schemas
from tests.providers.support import ask, codec_for, encode, target_for

TOOLS = (ToolSpec("look", "Looks.", {"type": "object"}, cache=CacheMarker()),)
IDS = ("a", "a", "b/1", "", "x" * 70, "call00001", "abcDEF123")
MODELS = [
    ("openai", "gpt-4o"),
    ("openai", "gpt-6-sol"),
    ("azure", "a-deployment"),
    ("anthropic", "claude-haiku-4-5"),
    ("anthropic", "claude-opus-5-6"),
    ("gemini", "gemini-3-flash-preview"),
    ("vertex", "gemini-2.5-flash"),
    ("bedrock", "us.anthropic.claude-sonnet-5-6"),
    ("bedrock", "us.amazon.nova-pro-v1:0"),
    ("bedrock", "us.meta.llama4-maverick-17b-instruct-v1:0"),
    ("bedrock", "mistral.mistral-large-3-675b-instruct"),
    ("ollama", "qwen3.5:9b"),
    ("ollama", "ministral-3:8b"),
    ("vllm", "Qwen/Qwen3.5-27B"),
    ("vllm", "mistralai/Devstral-Small-2"),
    ("vllm", "mistralai/Mistral-7B-Instruct-v0.3"),
    ("openrouter", "anthropic/claude-opus-5"),
    ("openai", "gemini-3-pro"),
    ("mistral", "any-of-its-models"),
]


def conversation(rng, pdfs):
    """Each piece of text holds a word such as `w7w`, which no other piece has."""
    words = (f"w{number}w" for number in itertools.count())
    messages, called = [], ["nobody"]
    for _ in range(rng.randrange(1, 10)):
        role = rng.choice(["system", "user", "user", "assistant", "assistant", "tool", "tool"])
        parts = [next(words), next(words), " ", "", CacheMarker(rng.choice([None, "1h"]))]
        if role in ("user", "tool"):
            parts += (
                Image.from_bytes(b"\x89PNG", "image/png"),
                Document.from_bytes(next(words).encode(), "text/plain"),
            )
            parts += [Document.from_bytes(b"%PDF", name="a  scan.pdf")] * pdfs
        if role == "assistant":
            names = rng.choices(["look", "made.up name"], k=3)
            parts += [ToolCall(rng.choice(IDS), name, {"q": next(words)}) for name in names]
            parts.append(Thought("another runtime", "private", "c2ln"))
        message = Message(role, tool_call_id=rng.choice(called[-3:]) if role == "tool" else "")
        messages.append(message.with_parts(rng.sample(parts, rng.randrange(5))))
        called += [call.id for call in messages[-1].tool_calls]
    return messages


def check_chat(body, model):
    """OpenAI's rule for calls, and the chat templates' rules for turns."""
    waiting = []
    for message in body["messages"]:
        if message["role"] == "tool":
            assert message["tool_call_id"] == waiting.pop(0)
        else:
            assert not waiting
            waiting = [call["id"] for call in message.get("tool_calls", ())]
    assert not waiting
    roles = "".join(message["role"][0] for message in body["messages"])
    if re.search("qwen|claude|gemini", model, re.IGNORECASE):
        assert re.fullmatch("s?u[uat]*", roles)
    if re.search("stral|any-of", model):
        # Ollama continues a last turn by the assistant.
        assert re.fullmatch("s?u(at+|au)*" + "a?" * (":" in model), roles)


def check_responses(body):
    calls, results = (
        [item["call_id"] for item in body["input"] if item.get("type") == kind]
        for kind in ("function_call", "function_call_output")
    )
    assert calls == results
    assert len(set(calls)) == len(calls)


def check_turns(turns, call, result):
    """Sides alternate, none is silent, and a turn's results open the next one."""
    assert [turn["role"] == "user" for turn in turns] == [not place % 2 for place in range(len(turns))]
    waiting = 0
    for turn in turns:
        blocks = [block for block in turn.get("content") or turn["parts"] if "cachePoint" not in block]
        kinds = [block.get("type") or next(iter(block)) for block in blocks]
        assert kinds[:waiting] == [result] * kinds.count(result) == [result] * waiting
        assert all(block["text"].strip() for block in blocks if "text" in block)
        assert "document" not in kinds or "text" in kinds or call == "tool_use"
        waiting = kinds.count(call)
    assert not waiting


def check_markers(text):
    lifetimes = re.findall(r'(?:"cache_control"|"cachePoint"):\{"type":"\w+"(,"ttl":"1h")?', text)
    assert len(lifetimes) <= 4
    assert lifetimes == sorted(lifetimes, reverse=True)


@pytest.mark.parametrize(("provider", "model"), MODELS)
def test_any_history_fits_and_loses_no_word(provider, model):
    rng, target = random.Random(model), target_for(provider, model)
    pdfs = codec_for(provider).takes_documents(target) and provider != "mistral"
    for _ in range(120):
        messages = conversation(rng, pdfs)
        request = ask(messages, rng.choice([TOOLS, TOOLS, ()]))
        before = copy.deepcopy(request)
        body, wire = encode(provider, request, target)
        text = wire.body.decode()
        assert request == before
        assert "private" not in text

        # These two add fields of their own to OpenAI's protocol.
        if provider != "openrouter" and model != "gemini-3-pro":
            vendor_schemas.check(provider, body)
        if provider == "anthropic":
            check_turns(body["messages"], "tool_use", "tool_result")
            assert model == "claude-haiku-4-5" or body["messages"][-1]["role"] == "user"
        elif provider == "bedrock":
            check_turns(body["messages"], "toolUse", "toolResult")
            assert "toolConfig" in body or "toolUse" not in text
        elif "contents" in body:
            check_turns(body["contents"], "functionCall", "functionResponse")
        elif "input" in body:
            check_responses(body)
        else:
            check_chat(body, model)
            if provider != "ollama" and re.search("stral|any-of", model):
                vendor_schemas.check_mistral(body)
        check_markers(text)

        said = re.findall(r"w\d+w", repr([(each.text, each.tool_calls) for each in messages]))
        lost = [word for word in said if word not in text]
        assert not lost or "left out text that stood beside tool calls" in wire.adjustments


@pytest.mark.parametrize(("provider", "model"), MODELS)
def test_a_usual_conversation_needs_no_change(provider, model):
    call = ToolCall("abcDEF123", "look", {})
    messages = [Message("system", "S"), Message("user", "U"), Message("assistant", "", (call,))]
    messages += Message("tool", "R", tool_call_id=call.id), Message("assistant", "A"), Message("user", "V")
    request = ask(messages, [ToolSpec("look", "", {})], max_tokens=99)
    assert encode(provider, request, target_for(provider, model))[1].adjustments == ()


def test_openai_gets_an_odd_history_as_it_is_and_mistral_is_told_of_each_change():
    call = ToolCall("abcDEF123", "look", {})
    messages = [Message("user", "U"), Message("assistant", ""), Message("system", "S")]
    messages += (
        Message("assistant", "", (call,)),
        Message("tool", "R", tool_call_id=call.id),
        Message("user", "V"),
    )
    body, wire = encode("openai", ask(messages))
    assert ([each["role"] for each in body["messages"]], wire.adjustments) == (
        [each.role for each in messages],
        (),
    )
    assert encode("mistral", ask(messages))[1].adjustments == (
        "joined the system messages into one at the start",
        "left out an empty message",
        "added an assistant message between a tool's result and a user message",
    )
