"""Each codec alone, with no socket. Each function returns a run."""

from functools import partial

from msgspec import json

from registry.client.arguments import read_request
from tests.benchmarks.processes import check
from tests.benchmarks.wide import inputs
from tests.benchmarks.wide.calls import expect
from tests.providers import support

# Other presets share OpenAI's codec; Mistral's stands for those with rules of their own.
PROVIDERS = ("openai", "azure", "mistral", "ollama", "anthropic", "gemini", "vertex", "bedrock")
_PACKET_BYTES = 2**14


def encode(provider, tokens, stream):
    """A history, with one tool for every 2,000 tokens."""
    tools = inputs.tools(tokens // 2000)
    request = read_request(inputs.history(tokens), None, {"tools": tools})
    run = partial(support.codec_for(provider).encode, support.target_for(provider), request, stream)
    body = run().body
    check(len(body) > tokens * inputs.CHARACTERS_A_TOKEN, "the history is not all there")
    check(tools[-1]["function"]["name"].encode() in body, "the last tool is missing")
    return run


def decode_whole(provider, size):
    text = inputs.prose(size)
    return _decode(provider, support.whole(provider, text), text, stream=False)


def decode_streamed(provider, chunks):
    pieces = inputs.chunks(chunks)
    body = support.streamed(support.protocol_of(provider), pieces)
    return _decode(provider, body, "".join(pieces), stream=True)


def bare_encode(tokens):
    """What the JSON library alone costs: it too grows faster once an input outgrows the caches."""
    return partial(json.encode, {"messages": inputs.history(tokens), "tools": inputs.tools(tokens // 2000)})


def _decode(provider, body, text, stream):
    packets = support.cut(body, size=_PACKET_BYTES)
    return lambda: expect(support.Reading(provider, packets, stream).finish().text, text)
