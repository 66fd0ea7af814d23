"""One agent with a tool, written once in each framework. Each gives its answer's text and model."""

import asyncio
import json
import subprocess
import sys

import pydantic_ai
import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from registry import ExecutionContext, RegistryError, use_context
from registry.integrations.langchain import RegistryChatModel
from registry.integrations.openai import async_sdk_client, sdk_client
from registry.integrations.pydantic_ai import RegistryModel
from registry.testing import faults
from tests.fleet import chain

QUESTION = "What does patient 17 weigh?"
CALL = faults.answer("", tool_calls=[("weight", {"patient": "17"})])


def with_pydantic_ai(container, context, tool):
    result = asyncio.run(pydantic_ai.Agent(RegistryModel(container, context), tools=[tool]).run(QUESTION))
    return result.output, result.response.model_name


def with_pydantic_ai_streamed(container, context, tool):
    async def run():
        async with pydantic_ai.Agent(RegistryModel(container, context), tools=[tool]).run_stream(
            QUESTION
        ) as run:
            return await run.get_output(), run.response.model_name

    return asyncio.run(run())


def graph(container, context, tool):
    model = RegistryChatModel(container=container, context=context).bind_tools([tool])
    graph = StateGraph(MessagesState)
    graph.add_node(
        "model", (lambda state: state["messages"]) | model | (lambda answer: {"messages": [answer]})
    )
    graph.add_node("tools", ToolNode([tool]))
    graph.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", tools_condition)
    return graph.compile()


def with_langgraph(container, context, tool):
    last = graph(container, context, tool).invoke({"messages": [QUESTION]})["messages"][-1]
    return last.text, last.response_metadata["model_name"]


def with_langgraph_streamed(container, context, tool):
    async def run():
        modes = ["messages", "values"]
        return [
            each
            async for each in graph(container, context, tool).astream(
                {"messages": [QUESTION]}, stream_mode=modes
            )
        ]

    last = asyncio.run(run())[-1][1]["messages"][-1]
    return last.text, last.response_metadata["model_name"]


def openai_agent(container, context, tool, model_class):
    """The SDK's runner, and the arguments of a run."""
    agents = pytest.importorskip("agents")
    model = getattr(agents, model_class)("auto", async_sdk_client(container, context))
    agent = agents.Agent(name="ward", model=model, tools=[agents.function_tool(tool)])
    untraced = agents.RunConfig(tracing_disabled=True)
    return agents.Runner, {"starting_agent": agent, "input": QUESTION, "run_config": untraced}


def with_openai_agents(container, context, tool):
    runner, arguments = openai_agent(container, context, tool, "OpenAIChatCompletionsModel")
    result = asyncio.run(runner.run(**arguments))
    # This model class keeps only the name that it asked for, and the request's ID.
    (record,) = container.usage().find(result.raw_responses[-1].request_id)
    return result.final_output, record.model_id


def with_openai_agents_streamed(container, context, tool):
    runner, arguments = openai_agent(container, context, tool, "OpenAIResponsesModel")

    async def run():
        result = runner.run_streamed(**arguments)
        raw = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        return result.final_output, raw[-1].response.model

    return asyncio.run(run())


def with_the_openai_sdk(container, context, tool):
    client, history = sdk_client(container, context), [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "name": "weight", "parameters": {"type": "object"}}]
    while not (response := client.responses.create(model="auto", input=history, tools=tools)).output_text:
        call = response.output[-1]
        result = str(tool(**json.loads(call.arguments)))
        history += [
            *response.output,
            {"type": "function_call_output", "call_id": call.call_id, "output": result},
        ]
    return response.output_text, response.model


@pytest.fixture(
    params=[
        *(with_pydantic_ai, with_pydantic_ai_streamed, with_langgraph, with_langgraph_streamed),
        *(with_openai_agents, with_openai_agents_streamed, with_the_openai_sdk),
    ]
)
def run_agent(request, build):
    def run(settings, context=None, during_tool=lambda: None):
        def weight(patient: str) -> int:
            """A patient's weight in kg."""
            run.patients.append(patient)
            during_tool()
            return 70

        return request.param(build(settings), context, weight)

    run.patients = []
    return run


def test_it_survives_its_primarys_outage_in_mid_conversation(run_agent, serve):
    primary, backup = serve().script(CALL), serve("70 kg")
    settings = chain(primary, backup, runtimes={"on-b": {"provider": "ollama"}})
    assert run_agent(settings, during_tool=primary.stop) == ("70 kg", "b") and run_agent.patients == ["17"]
    assert [(each["role"], each["content"]) for each in backup.requests[0].body["messages"]] == [
        *(("user", QUESTION), ("assistant", ""), ("tool", "70"))
    ]


@pytest.mark.parametrize("way", ["given", "in use", "in use around a looser one"])
def test_it_obeys_a_local_only_request(run_agent, serve, way):
    local, cloud = serve().script(CALL), serve("70 kg")
    settings = chain(local, cloud, runtimes={"on-b": {"local": False}})
    private = ExecutionContext(local_only=True)
    given = {"given": private, "in use": None}.get(way, ExecutionContext(tier=1))
    with use_context(ExecutionContext() if way == "given" else private), pytest.raises(Exception) as caught:
        run_agent(settings, given, during_tool=lambda: local.always(faults.error(400)))
    assert kind_of(caught.value) == "bad_request" and not cloud.requests
    assert run_agent(settings) == ("70 kg", "b")


def kind_of(error):
    return error.error_kind if isinstance(error, RegistryError) else error.code


def test_signed_reasoning_returns_to_its_maker(run_agent, signing_claude):
    settings = chain(signing_claude, provider="anthropic", runtimes={"on-a": {"api-key": "test"}})
    assert run_agent(settings) == ("70 kg", "a")
    thinking, call = signing_claude.requests[1].body["messages"][1]["content"]
    assert (thinking["signature"], call["input"]) == ("c2lnbmVk", {"patient": "17"})


def test_the_registry_imports_no_framework():
    code = "import sys, registry; [getattr(registry, n) for n in registry.__all__]; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "registry.container" in loaded
    assert not {"pydantic_ai", "langchain_core", "openai", "mcp", "registry.integrations"} & {*loaded.split()}
