"""Single calls with large inputs or answers. Each function opens a site, and returns a run for each way."""

import json
import random
from typing import Literal

from pydantic import BaseModel

from registry import ExecutionContext
from tests.benchmarks import replies, stub
from tests.benchmarks.processes import CouldNotRun, check
from tests.benchmarks.scripts.clients import ANSWER, MESSAGES
from tests.benchmarks.wide import inputs

_EMBEDDING_BATCH = 96


class Finding(BaseModel):
    site: str
    size_mm: float
    grade: Literal["low", "high"]


class Report(BaseModel):
    findings: list[Finding]


def expect(found, wanted):
    if found != wanted:
        raise CouldNotRun(f"wrong result: {found!r:.200}")


def history(site, tokens, **settings):
    site.open(replies.answer(), **settings)
    messages = inputs.history(tokens)
    path = site.config.with_name("prompt.jsonl")
    path.write_text(json.dumps({"messages": messages}))
    ways = chats(site, messages) | {"command": lambda: run_batch(site, path, 1)}
    return _sends(site, ways, "messages", messages)


def history_under_budget(site, tokens):
    return history(site, tokens, **{"monthly-usd": 1_000_000})


def image(site, size):
    site.open(replies.answer())
    messages = inputs.image(size)
    return _sends(site, chats(site, messages), "messages", messages)


def document(site, size):
    site.open(replies.answer())
    messages = inputs.document(size)
    return _sends(site, chats(site, messages), "messages", messages)


def agent_history(site, rounds):
    site.open(replies.answer())
    messages, tools = inputs.agent_history(rounds), inputs.tools(1)
    ways = chats(site, messages, fields={"tools": tools}, tools=tools)
    return ways | {"after": lambda: expect(site.last_request()["messages"][-1], messages[-1])}


def tool_schemas(site, count):
    tools = inputs.tools(count)
    return _sends(site, _tool_calls(site, tools, fields={"tools": tools}), "tools", tools)


def tool_functions(site, count):
    ways = _tool_calls(site, inputs.functions(count))
    return {way: ways[way] for way in ("sync", "async")}


def structured(site, count, wrapping="{}"):
    findings = [Finding(site=inputs.prose(40, n), size_mm=n / 10, grade="low") for n in range(count)]
    report = Report(findings=findings)
    site.open(replies.answer(wrapping.format(report.model_dump_json())))
    schema = {"name": "Report", "schema": Report.model_json_schema()}
    return chats(
        site,
        is_right=lambda reply: (
            len(reply.output.findings) == count and reply.output.findings[-1] == findings[-1]
        ),
        message_is_right=lambda message: Report.model_validate_json(message["content"]) == report,
        fields={"response_format": {"type": "json_schema", "json_schema": schema}},
        output=Report,
    )


def structured_in_prose(site, count):
    return structured(site, count, "Here is the report that you asked for: {} Tell me if more is needed.")


def long_answer(site, size):
    text = inputs.prose(size)
    site.open(replies.answer(text))
    ways = chats(site, MESSAGES, lambda reply: reply.text == text, lambda message: message["content"] == text)
    return ways | {"command": lambda: expect(json.loads(site.command("chat", "--json", "Hi"))["text"], text)}


def long_stream(site, size):
    return _streams(site, inputs.pieces(inputs.prose(size), 1000))


def many_chunks(site, count):
    return _streams(site, inputs.chunks(count))


def embeddings(site, count):
    rng = random.Random(0)
    vector = [round(rng.gauss(0, 0.03), 9) for _ in range(768)]
    data = [{"object": "embedding", "index": n, "embedding": vector} for n in range(_EMBEDDING_BATCH)]
    embedder = {"runtime": "at-model0", "name": "text-embedding-3-small", "type": "embedding"}
    reply = stub.whole({"data": data, "usage": {"prompt_tokens": 96, "total_tokens": 96}})
    site.open(reply, models=inputs.models(1) | {"embedder": embedder})
    texts = [inputs.prose(400, n) for n in range(count)]
    body = json.dumps({"model": "embedder", "input": texts})

    def verify(vectors):
        expect((len(vectors), vectors[-1]), (count, vector))

    async def embed():
        verify((await site.async_client.embed(texts, ExecutionContext(preferred_model="embedder"))).vectors)

    return {
        "sync": lambda: verify(
            site.client.embed(texts, ExecutionContext(preferred_model="embedder")).vectors
        ),
        "async": embed,
        "gateway": lambda: verify(
            [item["embedding"] for item in site.post("embeddings", body).json()["data"]]
        ),
    }


def chats(
    site,
    messages=MESSAGES,
    is_right=lambda reply: reply.text == ANSWER,
    message_is_right=lambda message: message["content"] == ANSWER,
    fields=None,
    model="model0",
    **options,
):
    """`options` go to the clients, and `fields` say the same to the gateway."""
    body = json.dumps({"model": model, "messages": messages, **(fields or {})})

    def chat():
        reply = site.client.chat(messages, ExecutionContext(preferred_model=model), **options)
        check(is_right(reply), "wrong reply")

    async def chat_async():
        reply = await site.async_client.chat(messages, ExecutionContext(preferred_model=model), **options)
        check(is_right(reply), "wrong reply")

    def post():
        reply = site.post("chat/completions", body).json()
        check(message_is_right(reply["choices"][0]["message"]), "wrong reply")

    return {"sync": chat, "async": chat_async, "gateway": post}


def run_batch(site, path, rows):
    output = site.bench.folder() / "out.jsonl"
    site.command("batch", path, "-o", output)
    expect([json.loads(line).get("text") for line in output.read_bytes().splitlines()], [ANSWER] * rows)


def _sends(site, ways, field, value):
    """Adds a check of the last request, for after each way has been timed."""
    return ways | {"after": lambda: expect(site.last_request()[field], value)}


def _tool_calls(site, tools, fields=None):
    function = {"name": f"tool{len(tools) - 1}", "arguments": '{"field0": "a"}'}
    site.open(replies.answer(None, tool_calls=[{"id": "call_1", "type": "function", "function": function}]))
    return chats(
        site,
        is_right=lambda reply: reply.tool_calls[0].arguments == {"field0": "a"},
        message_is_right=lambda message: message["tool_calls"][0]["function"]["name"] == function["name"],
        fields=fields,
        tools=tools,
    )


def _streams(site, pieces):
    site.open(replies.stream(pieces))
    text, body = "".join(pieces), json.dumps({"model": "layer1", "messages": MESSAGES, "stream": True})

    def stream():
        with site.client.stream(MESSAGES) as received:
            expect("".join(received), text)

    async def stream_async():
        async with site.async_client.stream(MESSAGES) as received:
            expect("".join([piece async for piece in received]), text)

    def post():
        *events, last = site.post("chat/completions", body).content.strip().split(b"\n\n")
        choices = [choice for event in events for choice in json.loads(event[6:])["choices"]]
        expect(("".join(c["delta"].get("content") or "" for c in choices), last), (text, b"data: [DONE]"))

    return {
        "sync": stream,
        "async": stream_async,
        "command": lambda: expect(site.command("chat", "Hi"), text),
        "gateway": post,
    }
