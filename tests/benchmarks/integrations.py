"""CPU for one call through each framework: with its own OpenAI model, and with modelreg's.

    python -m tests.benchmarks.integrations

Both ask one stub in another process. The two take turns, and each figure is the median of the rounds.
"""

import asyncio
import inspect
import os
import time
from statistics import median

import openai
from langchain_openai import ChatOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from registry import create_container
from registry.integrations.langchain import RegistryChatModel
from registry.integrations.openai import async_sdk_client, sdk_client
from registry.integrations.pydantic_ai import RegistryModel
from tests.benchmarks import replies
from tests.benchmarks.pages import machine, number, table
from tests.benchmarks.processes import Bench
from tests.benchmarks.scripts.clients import KEY, MODEL

ROUNDS, SECONDS = 7, 0.1
PIECES = ["word "] * 100
TEXT = "".join(PIECES)
SHORT = [{"role": "user", "content": "Explain sepsis."}]
LONG = [*[*SHORT, {"role": "assistant", "content": TEXT}] * 50, *SHORT]


async def pydantic_ai_calls(whole, streaming):
    whole, streaming = Agent(whole), Agent(streaming)
    history = None
    for _ in range(50):
        history = (await whole.run("Explain sepsis.", message_history=history)).all_messages()

    async def run(history=None):
        return (await whole.run("Explain sepsis.", message_history=history)).output

    async def stream():
        async with streaming.run_stream("Explain sepsis.") as result:
            return "".join([text async for text in result.stream_text(delta=True, debounce_by=None)])

    return {"async": run, "async, 100 messages": lambda: run(history), "async stream": stream}


def langchain_calls(whole, streaming):
    async def invoke():
        return (await whole.ainvoke(SHORT)).content

    async def stream():
        return "".join([chunk.content async for chunk in streaming.astream(SHORT)])

    return {
        "sync": lambda: whole.invoke(SHORT).content,
        "sync, 100 messages": lambda: whole.invoke(LONG).content,
        "sync stream": lambda: "".join([chunk.content for chunk in streaming.stream(SHORT)]),
        "async": invoke,
        "async stream": stream,
    }


def sdk_calls(model, whole, streaming, async_whole, async_streaming):
    def ask(client, messages=SHORT, **more):
        return client.chat.completions.create(model=model, messages=messages, **more)

    def joined(chunks):
        return "".join([choice.delta.content or "" for chunk in chunks for choice in chunk.choices])

    async def create(messages=SHORT):
        return (await ask(async_whole, messages)).choices[0].message.content

    async def stream():
        return joined([chunk async for chunk in await ask(async_streaming, stream=True)])

    return {
        "sync": lambda: ask(whole).choices[0].message.content,
        "sync, 100 messages": lambda: ask(whole, LONG).choices[0].message.content,
        "sync stream": lambda: joined(ask(streaming, stream=True)),
        "async": create,
        "async, 100 messages": lambda: create(LONG),
        "async stream": stream,
    }


def responses_calls(model, whole, streaming):
    def stream():
        events = streaming.responses.create(model=model, input=SHORT, stream=True)
        return "".join([event.delta for event in events if event.type == "response.output_text.delta"])

    return {
        "sync": lambda: whole.responses.create(model=model, input=SHORT).output_text,
        "sync, 100 messages": lambda: whole.responses.create(model=model, input=LONG).output_text,
        "sync stream": stream,
    }


async def cpu_of(call, containers):
    """Microseconds a call, on all threads, the ledger's included."""
    started, count = time.process_time(), 0
    while time.process_time() - started < SECONDS:
        text = call()
        assert (await text if inspect.isawaitable(text) else text) == TEXT
        count += 1
    for container in containers:
        container.flush()
    return (time.process_time() - started) / count * 1e6


async def compare(bench):
    urls = [bench.stub.add(route) for route in (replies.answer(TEXT), replies.stream(PIECES))]
    containers = [create_container(bench.configure([url])) for url in urls]
    sdks = [kind(base_url=url, api_key=KEY) for kind in (openai.OpenAI, openai.AsyncOpenAI) for url in urls]
    routes = replies.response(TEXT), replies.response_stream(PIECES)
    responses_urls = list(map(bench.stub.add, routes))
    on_responses = [create_container(bench.configure([url], protocol="responses")) for url in responses_urls]
    pairs = {
        "pydantic-ai": (
            await pydantic_ai_calls(
                *[OpenAIChatModel(MODEL, provider=OpenAIProvider(url, KEY)) for url in urls]
            ),
            await pydantic_ai_calls(*map(RegistryModel, containers)),
        ),
        "LangChain": (
            langchain_calls(*[ChatOpenAI(model=MODEL, base_url=url, api_key=KEY) for url in urls]),
            langchain_calls(*[RegistryChatModel(container=each) for each in containers]),
        ),
        "openai SDK": (
            sdk_calls(MODEL, *sdks),
            sdk_calls("auto", *map(sdk_client, containers), *map(async_sdk_client, containers)),
        ),
        "openai SDK, Responses": (
            responses_calls(MODEL, *[openai.OpenAI(base_url=url, api_key=KEY) for url in responses_urls]),
            responses_calls("auto", *map(sdk_client, on_responses)),
        ),
    }
    containers += on_responses
    for framework, sides in pairs.items():
        for row in sides[0]:
            rounds = [[await cpu_of(side[row], containers) for side in sides] for _ in range(ROUNDS + 1)][1:]
            ratio = median([ours / theirs for theirs, ours in rounds])
            yield [
                framework,
                row,
                *[number(median(each)) for each in zip(*rounds, strict=True)],
                f"{ratio:.2f}",
            ]
    for container in containers:
        await container.async_client().aclose()


async def main():
    os.environ.update(LANGSMITH_TRACING="false", LANGSMITH_TRACING_V2="false", LANGCHAIN_TRACING_V2="false")
    bench = Bench()
    try:
        lines = [line async for line in compare(bench)]
    finally:
        bench.close()
    print(
        table(["framework", "call", "its own, µs", "modelreg's, µs", "ratio"], lines), machine(), sep="\n\n"
    )


if __name__ == "__main__":
    asyncio.run(main())
