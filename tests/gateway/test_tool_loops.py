"""Real client libraries, given only a base URL, a key and a model's name, stream a tool loop in an outage."""

import asyncio
import json
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import anthropic
import openai
import pytest

from registry.testing import faults
from tests.gateway.support import keys
from tests.gateway.upstreams import FINAL, MAKERS, PREAMBLE, SIGNATURE, behind

KEY = "app-secret"
QUESTION = {"role": "user", "content": "Weather?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def weather(city: str) -> str:
    """Today's weather."""
    return f"4 in {city}"


def openai_chat(url):
    """It sends back only the standard fields."""
    tools, messages = (
        [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
        [QUESTION],
    )
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, _strict_response_validation=True) as client:
        while True:
            with client.chat.completions.stream(model="layer1", messages=messages, tools=tools) as stream:
                message = stream.get_final_completion().choices[0].message
            if not message.tool_calls:
                return message.content
            [call] = message.tool_calls
            function = {"name": call.function.name, "arguments": call.function.arguments}
            echoed = [{"id": call.id, "type": "function", "function": function}]
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "assistant", "content": message.content, "tool_calls": echoed})
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def openai_responses(url):
    tools, items = [{"type": "function", "name": "weather", "parameters": SCHEMA}], [QUESTION]
    with openai.OpenAI(base_url=url, api_key=KEY, _strict_response_validation=True) as client:
        while True:
            with client.responses.stream(model="layer1", input=items, tools=tools) as stream:
                response = stream.get_final_response()
            if (call := response.output[-1]).type != "function_call":
                return response.output_text
            result = weather(**json.loads(call.arguments))
            items += [
                *response.output,
                {"type": "function_call_output", "call_id": call.call_id, "output": result},
            ]


def anthropic_messages(url):
    ask = {"model": "layer1", "max_tokens": 4000, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    messages = [QUESTION]
    with anthropic.Anthropic(base_url=url, api_key=KEY, _strict_response_validation=True) as client:
        while True:
            with client.messages.stream(messages=messages, **ask) as stream:
                message = stream.get_final_message()
            if message.stop_reason != "tool_use":
                return message.content[0].text
            call = message.content[-1]
            result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
            messages += [
                {"role": "assistant", "content": message.content},
                {"role": "user", "content": [result]},
            ]


async def agents_sdk(url):
    agents = pytest.importorskip("agents")

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
        config = agents.RunConfig(
            model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True
        )
        agent = agents.Agent("forecaster", model="layer1", tools=[agents.function_tool(weather)])
        result = agents.Runner.run_streamed(agent, "Weather?", run_config=config)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def pydantic_ai_agent(provider, url):
    from pydantic_ai import Agent

    async def read_all(_, events):
        async for _ in events:
            pass

    async with Agent(f"{provider}:layer1", tools=[weather]) as agent:
        return (await agent.run("Weather?", event_stream_handler=read_all)).output


def langchain(url, **settings):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    runnable, messages = tool(weather), [QUESTION]
    model = ChatOpenAI(model="layer1", base_url=f"{url}/v1", api_key=KEY, **settings).bind_tools([runnable])
    while True:
        first, *rest = model.stream(messages)
        message = sum(rest, first)
        if not message.tool_calls:
            return message.text
        messages += [message, *map(runnable.invoke, message.tool_calls)]


def vercel(provider, url):
    folder, node = os.environ.get("MODELREG_TEST_AI_SDK"), shutil.which("node")
    if not (folder and node):
        pytest.skip(
            "needs a real server: Node.js, and the Vercel AI SDK in MODELREG_TEST_AI_SDK (see .ci/run)"
        )
    command = [node, Path(__file__).with_name("ai_sdk_loop.mjs"), folder, provider, f"{url}/v1", KEY]
    finished = subprocess.run(command, capture_output=True, text=True, env={"AI_SDK_LOG_WARNINGS": "false"})
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.splitlines()[-1]


CLIENTS = {
    "openai chat": openai_chat,
    "openai responses": openai_responses,
    "anthropic": anthropic_messages,
    "agents": agents_sdk,
    "pydantic-ai": partial(pydantic_ai_agent, "openai"),
    "pydantic-ai anthropic": partial(pydantic_ai_agent, "anthropic"),
    "langchain": langchain,
    "langchain responses": partial(langchain, use_responses_api=True),
    **{f"vercel {each}": partial(vercel, each) for each in ("responses", "chat", "messages")},
}
OF_EACH_PROTOCOL = ("openai chat", "openai responses", "anthropic")


@pytest.mark.parametrize(
    ("client", "provider"),
    [
        (client, provider)
        for client in CLIENTS
        for provider in MAKERS
        if provider == "anthropic" or client in OF_EACH_PROTOCOL
    ],
)
def test_a_streamed_tool_loop_finishes_in_an_outage(gateway, serve, monkeypatch, client, provider):
    stand_in, _, signed = MAKERS[provider]
    primary, backup = serve().always(faults.error(503)), serve().always(stand_in)
    web = gateway(behind(primary, backup, provider, gateway=keys(app={})))
    for vendor in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{vendor}_BASE_URL", web.url)
        monkeypatch.setenv(f"{vendor}_API_KEY", KEY)
    for name, value in {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}.items():
        monkeypatch.setenv(name, value)

    answer = CLIENTS[client](web.url)

    assert (asyncio.run(answer) if asyncio.iscoroutine(answer) else answer) == FINAL
    second = json.dumps(backup.requests[1].body)
    assert [each for each in (signed, PREAMBLE, "4 in Oslo") if second.count(each) != 1] == []
    assert not client.startswith("vercel") or FINAL in json.dumps(backup.requests[2].body)
    seen_by_another = json.dumps([each.body for each in primary.requests[1:]])
    assert "4 in Oslo" in seen_by_another
    assert [each for each in (signed, SIGNATURE, "--mr1-") if each in seen_by_another] == []
