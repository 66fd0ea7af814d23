"""How long one large call keeps the event loop from everybody else.

    python -m tests.benchmarks.stalls [PROVIDER [PART OF A CASE'S NAME]]

A second task wakes every millisecond. The figure is the most CPU time that the process spent between two of
its turns, so other programs on the machine do not change it. The server runs in a process of its own.
"""

import asyncio
import json
import multiprocessing
import random
import sys
import tempfile
import time
import zlib
from functools import cache, partial

from pydantic import BaseModel

from registry import Document, Image, Message, ToolCall, TrimHistory, create_container
from registry.gateway.api import Api
from registry.gateway.exchange import Request
from registry.testing import FaultServer, faults

MB = 2**20
CODES = [f"C{n:05}" for n in range(10_000)]
CONTAINERS = {}
PROSE = "The patient rested well, and ate a little. "


class Row(BaseModel):
    n: int
    code: str


class Table(BaseModel):
    rows: list[Row]


def table(rows):
    return json.dumps({"rows": [{"n": n, "code": CODES[n % len(CODES)]} for n in range(rows)]})


def rows_of(item, **more):
    return {"type": "object", "properties": {"rows": {"type": "array", "items": item, **more}}}


ANSWERS = {
    "rows": lambda: faults.answer(table(8000)),
    "many rows": lambda: faults.answer(table(70_000)),
    "most rows": lambda: faults.answer(table(83_000)),
    "loose rows": lambda: faults.answer("Here:\n" + table(70_000).replace('"', "'")),
    "prose": lambda: faults.answer(PROSE * (2 * MB // len(PROSE)) + table(1)),
    "codes": lambda: faults.answer(json.dumps({"rows": CODES})),
    "call": lambda: faults.answer("", tool_calls=[("save", json.loads(table(70_000)))]),
}


def serve(address):
    made = cache(lambda name: ANSWERS[name]() if name in ANSWERS else faults.answer("Fine."))

    def answer(request):
        if texts := request.body.get("input"):
            vector = [random.random() for _ in range(3072)]
            data = [{"index": n, "embedding": vector} for n in range(len(texts))]
            return faults.raw(json.dumps({"data": data}).encode())
        server.requests.clear()
        if not request.path.endswith(("/completions", "/api/chat")):
            return faults.error(400)  # It speaks no other protocol, so only their requests are measured.
        turn = str(request.body["messages"][-1])
        return made(next((name for name in ANSWERS if f"<{name}>" in turn), ""))

    server = FaultServer().always(answer)
    address.put(server.url)
    time.sleep(3600)


def history(rounds):
    turns = [Message("user", "Check them all.")]
    for n in range(rounds):
        turns.append(Message("assistant", "", (ToolCall(f"c{n}", "save", {"n": n}),)))
        turns.append(Message("tool", PROSE * 20, tool_call_id=f"c{n}"))
    return [*turns, Message("user", "Go on.")]


def tools(count, fields):
    properties = {f"f{n}": {"type": "string", "description": PROSE} for n in range(fields)}
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    return [{"name": f"t{n}", "parameters": parameters, "strict": True} for n in range(count)]


def pdf(megabytes):
    page = b"<< /Type /Page >>\nstream\n" + random.randbytes(30_000) + b"\nendstream\n"
    return Document.from_bytes(b"%PDF-1.7\n" + page * (megabytes * MB // len(page)))


def deflated_pdf(megabytes):
    text = zlib.compress(b"BT (word) Tj ET " * (megabytes * MB // 16))
    return Document.from_bytes(b"<< /Type /Page >> obj /FlateDecode stream\n" + text + b"endstream")


def chat(prompt, **options):
    return lambda client: client.chat(prompt, max_tokens=100, **options)


def partials(prompt):
    async def read(client):
        async with client.stream(prompt, output=Table, max_tokens=100) as stream:
            async for _ in stream.partials():
                pass

    return read


def embed(texts):
    return lambda client: client.embed(texts)


def post(path, **fields):
    body = json.dumps(fields, ensure_ascii=False).encode()

    async def send(client):
        request = Request("POST", f"/v1/{path}", {b"content-type": b"application/json"}, body)
        response = await Api(CONTAINERS[client]).respond(request)
        if response.status != 200:
            raise request.error
        if response.rest:
            async for _ in response.rest:
                pass

    return send


def ask(path, text, turns=1, functions=(), **fields):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n in range(turns | 1)]
    fields["input" if path == "responses" else "messages"] = messages
    fields["max_output_tokens" if path == "responses" else "max_tokens"] = 100
    shapes = {
        "chat/completions": lambda tool: {"type": "function", "function": tool},
        "responses": lambda tool: {"type": "function", **tool},
        "messages": lambda tool: {"name": tool["name"], "input_schema": tool.get("parameters", {})},
    }
    return post(path, model="big", tools=[*map(shapes[path], functions)], **fields)


def save(rows: list[Row]):
    """Saves rows."""


CASES = {
    "uniqueItems, 8,000 objects": lambda: chat("<rows>", output=rows_of({}, uniqueItems=True)),
    "uniqueItems, 2 MB": lambda: chat("<many rows>", output=rows_of({}, uniqueItems=True)),
    "an enum of 10,000, 2 MB": lambda: chat(
        "<many rows>", output=rows_of({"properties": {"code": {"enum": CODES}}})
    ),
    "oneOf of 10,000, 10,000 times": lambda: chat(
        "<codes>", output=rows_of({"oneOf": [{"const": code} for code in CODES]})
    ),
    "70,000 errors inside anyOf": lambda: chat(
        "<many rows>", output={"anyOf": [rows_of({"type": "string"}), {"type": "null"}]}
    ),
    "a pydantic model, 2 MB": lambda: chat("<many rows>", output=Table),
    "a pydantic model, at its limit": lambda: chat("<most rows>", output=Table),
    "the same, all wrong": lambda: chat("<most rows>", output=dict[str, list[int]]),
    "JSON to repair, 2 MB": lambda: chat("<loose rows>", output=Table),
    "JSON after 2 MB of prose": lambda: chat("<prose>", output=Table),
    "partial values, 2 MB": lambda: partials("<many rows>"),
    "a tool call of 2 MB": lambda: chat("<call>", tools=[save]),
    "a tool run with 2 MB": lambda: lambda client: client.run_tools("<call>", tools=[save], max_tokens=100),
    "8 tools of 3,000 fields": lambda: chat("hi", tools=tools(8, 3000)),
    "a schema of 10,000 fields": lambda: chat("<rows>", output=tools(1, 10_000)[0]["parameters"]),
    "500 tools of 40 fields": lambda: chat("hi", tools=tools(500, 40)),
    "a history of 20,000 messages": lambda: chat(history(10_000)),
    "the same as dicts": lambda: chat([{"role": "user", "content": PROSE * 10}] * 20_000),
    "a prompt of 30 MB": lambda: chat(PROSE * (30 * MB // len(PROSE))),
    "a Korean prompt of 10 MB": lambda: chat("환자는 잘 쉬었다. " * 400_000),
    "a deflated PDF, 15 MB of text": lambda: chat([Message("user", (deflated_pdf(15),))]),
    "an image of 20 MB": lambda: chat([Message("user", (Image.from_bytes(bytes(20 * MB), "image/png"),))]),
    "a PDF of 20 MB": lambda: chat([Message("user", (pdf(20),))]),
    "2,048 texts to embed": lambda: embed([f"{n} {PROSE * 40}" for n in range(2048)]),
    "gateway: 2 MB streamed under a schema": lambda: ask(
        "chat/completions",
        "<many rows>",
        stream=True,
        response_format={"type": "json_schema", "json_schema": {"schema": rows_of({})}},
    ),
    "gateway: 2,048 texts": lambda: post("embeddings", model="vectors", input=[*map(str, range(2048))]),
    "gateway: 2,048 texts, base64": lambda: post(
        "embeddings", model="vectors", input=[*map(str, range(2048))], encoding_format="base64"
    ),
}
for path in ("chat/completions", "responses", "messages"):
    CASES |= {
        f"gateway {path}: 29,000 turns, 28 MB": partial(ask, path, PROSE * 22, turns=29_000),
        f"gateway {path}: 30 MB in one": partial(ask, path, "é, [\n" * (4 * MB + MB // 4)),
        f"gateway {path}: 2 MB of tools": partial(ask, path, "hi", functions=tools(8, 2500)),
        f"gateway {path}: a call of 2 MB": partial(ask, path, "<call>", functions=[{"name": "save"}]),
        f"gateway {path}: 2 MB streamed": partial(ask, path, "<many rows>", stream=True),
    }


async def longest_stall(work):
    task, longest = asyncio.ensure_future(work), 0.0
    while not task.done():
        before = time.process_time()
        await asyncio.sleep(0.001)
        longest = max(longest, time.process_time() - before)
    return f"{longest:.2f}" + (f" ({type(task.exception()).__name__})" if task.exception() else "")


async def measure(url, folder, provider="openai", wanted=""):
    paid = {"runtime": "far", "price": {"input": 0.001, "output": 0.001}}
    plain = {
        "state": f"{folder}/state.db",
        "retries": 0,
        "default-model": "big",
        "runtimes": {"far": {"provider": provider, "base-url": url, "api-key": "unused", "local": False}},
        "models": {"big": paid, "vectors": paid | {"type": "embedding", "primary": True}},
    }
    window = {"models": {"big": paid | {"capabilities": {"context-window": 1_000_000}}}}
    setups = {
        "plain": create_container(settings=plain),
        "budget": create_container(settings=plain | {"monthly-usd": 10_000}),
        "cache": create_container(settings=plain | {"cache": {"ttl-ms": 60_000}}),
        "trimmed": create_container(
            settings=plain | {"models": plain["models"] | window["models"]}, advisors=[TrimHistory()]
        ),
    }
    CONTAINERS.update({container.async_client(): container for container in setups.values()})
    clients = list(CONTAINERS)
    for client in clients:
        await longest_stall(client.chat("<rows>", output=rows_of({}), max_tokens=100))
    print("| seconds |", " | ".join(setups), "|")
    for name, make in CASES.items():
        if wanted in name:
            call = make()
            print(
                "|",
                name,
                "|",
                " | ".join([await longest_stall(call(each)) for each in clients]),
                "|",
                flush=True,
            )
    for client in clients:
        await client.aclose()


if __name__ == "__main__":
    address = multiprocessing.Queue()
    multiprocessing.Process(target=serve, args=(address,), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(address.get(), folder, *sys.argv[1:]))
