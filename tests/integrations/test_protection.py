"""A call's protection, through the frameworks' histories and into the tools that they run."""

import asyncio
import json
from contextlib import suppress
from functools import partial
from typing import Annotated

import pytest
from fastapi import BackgroundTasks, Depends, FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from langchain_core.caches import InMemoryCache
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    messages_from_dict,
    messages_to_dict,
    trim_messages,
)
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Send
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, Tool, capture_run_messages
from pydantic_ai.messages import ModelMessagesTypeAdapter

import registry
from registry import ExecutionContext, use_context
from registry.integrations import protection
from registry.integrations.langchain import RegistryChatModel, RegistryEmbeddings
from registry.integrations.openai import sdk_client
from registry.integrations.openai.history import memory_of
from registry.integrations.pydantic_ai import RegistryModel
from registry.testing import faults
from tests.fleet import runtime

SECRET = "Zelda Quill"
LOCAL, MASKED = ExecutionContext(local_only=True), ExecutionContext(identifiers=[SECRET])
each_rule = pytest.mark.parametrize("rule", [LOCAL, MASKED], ids=["local", "masked"])


def answer(request):
    """Calls the first tool that it is offered, and then repeats the last question."""
    messages, tools = request.body.get("messages"), request.body.get("tools")
    if not messages:
        return faults.answer()
    if tools and messages[-1]["role"] == "user":
        return faults.answer("", tool_calls=[(tools[0]["function"]["name"], {"query": "notes"})])
    return faults.answer("You said: " + [each for each in messages if each["role"] == "user"][-1]["content"])


@pytest.fixture
def cloud(serve):
    return serve().always(answer)


@pytest.fixture
def local(serve):
    return serve().always(answer)


@pytest.fixture
def container(build, cloud, local):
    """Whatever may leave goes to the cloud."""
    return build(
        {
            "layer1": {"model": "far/big", "backup": "near/small"},
            "layer2": {"model": "far/big", "backup": "near/small"},
            "runtimes": {"far": runtime(cloud, local=False), "near": runtime(local)},
            "models": {
                "vectors": {"runtime": "far", "type": "embedding", "primary": True},
                "own-vectors": {"runtime": "near", "type": "embedding"},
            },
        }
    )


def got(server):
    return json.dumps([request.body for request in server.requests])


def langchain_turns(container, rule, way):
    model, question = RegistryChatModel(container=container, context=rule), HumanMessage(f"About {SECRET}")
    if way == "whole":
        return [question, model.invoke([question])]
    if way == "events":
        return [question, model.stream_events([question], version="v3").output]
    first, *rest = model.stream([question])
    return [question, sum(rest[:-1] if way == "cut short" else rest, first)]


@each_rule
@pytest.mark.parametrize("way", ["whole", "streamed", "events", "cut short"])
def test_langchains_history_keeps_it(container, cloud, local, rule, way):
    history, later = langchain_turns(container, rule, way), RegistryChatModel(container=container)
    for _ in range(2):
        saved = messages_from_dict(json.loads(json.dumps(messages_to_dict(history))))
        history = [*trim_messages(saved, max_tokens=2, token_counter=len), HumanMessage(f"And {SECRET}?")]
        history.append(later.invoke(history))
    assert SECRET not in got(cloud) and "modelreg" not in got(cloud) + got(local)
    assert SECRET in history[-1].text


@each_rule
@pytest.mark.parametrize("way", ["whole", "streamed", "cut short"])
async def test_pydantic_ais_history_keeps_it(container, cloud, local, rule, way):
    first, later = Agent(RegistryModel(container, rule)), Agent(RegistryModel(container))
    if way == "whole":
        result = await first.run(f"About {SECRET}")
    else:
        async with first.run_stream(f"About {SECRET}") as result:
            await (result.get_output() if way == "streamed" else result.cancel())
    for _ in range(2):
        saved = ModelMessagesTypeAdapter.validate_json(result.all_messages_json())
        result = await later.run(f"And {SECRET}?", message_history=saved[-2:])
    assert SECRET not in got(cloud) and "modelreg" not in got(cloud) + got(local)
    assert SECRET in result.output


@each_rule
@pytest.mark.parametrize("way", ["failed", "unread", "left", "left at its end", "left at its output"])
async def test_a_prompt_that_got_no_answer_keeps_it(container, cloud, local, rule, way):
    history = []
    for context in rule, None:
        agent = Agent(RegistryModel(container, context))
        for server in cloud, local:
            server.always(faults.error(400) if way == "failed" else answer)
        with capture_run_messages() as messages, suppress(registry.BadRequestError):
            if way == "failed":
                await agent.run(f"About {SECRET}", message_history=history)
            async with agent.run_stream(f"About {SECRET}", message_history=history) as result:
                if way == "left at its output":
                    await anext(result.stream_output(debounce_by=5))
                elif way != "unread":
                    await anext(result.stream_text(delta=True, debounce_by=None if way == "left" else 5))
        history = ModelMessagesTypeAdapter.validate_json(ModelMessagesTypeAdapter.dump_json(messages))
    for server in cloud, local:
        server.always(answer)
    await Agent(RegistryModel(container)).run("Well?", message_history=history)
    assert SECRET not in got(cloud) and "modelreg" not in got(cloud) + got(local)
    assert history[0].kind == "request"


async def test_an_answered_prompt_is_saved_as_it_was_written(container):
    agent = Agent(RegistryModel(container, LOCAL))
    async with agent.run_stream("hi") as streamed:
        await streamed.get_output()
    for result in streamed, await agent.run("hi"):
        assert result.all_messages()[0].parts[0].content == "hi"


def test_an_unprotected_turn_has_no_mark_and_a_damaged_mark_is_refused(container, cloud):
    model = RegistryChatModel(container=container)
    assert protection.PROTECTION not in model.invoke("hi").response_metadata
    assert (
        protection.PROTECTION not in Agent(RegistryModel(container)).run_sync("hi").response.provider_details
    )
    with pytest.raises(registry.InvalidRequestError, match="damaged"):
        model.invoke([AIMessage(SECRET, response_metadata={protection.PROTECTION: "local"}), "hi"])
    assert len(cloud.requests) == 2


def test_langchains_cache_gives_no_unmarked_answer_to_a_protected_call(container):
    cache = InMemoryCache()
    for rule in None, MASKED:
        message = RegistryChatModel(container=container, context=rule, cache=cache).invoke(SECRET)
    assert protection.PROTECTION in message.response_metadata


TOOL = {"name": "search", "parameters": {"type": "object"}}


def sdk_turn(client, api, messages, way="whole"):
    """The answer, as a program would add it to its history."""
    if api == "responses":
        if way == "whole":
            return client.responses.create(model="auto", input=messages).to_dict()["output"]
        tools = [{"type": "function", **TOOL}] if way == "call" else []
        with client.responses.stream(model="auto", input=messages, tools=tools) as stream:
            response = stream.get_final_response()
        if way == "call":
            call = response.output[0].to_dict()
            return [call, {"type": "function_call_output", "call_id": call["call_id"], "output": SECRET}]
        return [{"role": "assistant", "content": response.output_text}]
    create = partial(client.chat.completions.create, model="auto", messages=messages)
    if way == "call":
        [call] = create(tools=[{"type": "function", "function": TOOL}]).choices[0].message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": SECRET}
        return [{"role": "assistant", "tool_calls": [call.to_dict()]}, result]
    if way == "whole":
        return [create().choices[0].message.to_dict()]
    text = "".join([chunk.choices[0].delta.content or "" for chunk in create(stream=True)])
    return [{"role": "assistant", "content": text}]


@each_rule
@pytest.mark.parametrize("way", ["whole", "text", "call"])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_openai_sdks_history_keeps_it(container, cloud, local, rule, api, way):
    messages = [{"role": "user", "content": f"About {SECRET}"}]
    messages += sdk_turn(sdk_client(container, rule), api, messages, way)
    for _ in range(2):
        if way == "whole":  # As in another process, and trimmed.
            memory_of(container).clear()
            messages = messages[-1:]
        messages.append({"role": "user", "content": f"And {SECRET}?"})
        messages += sdk_turn(sdk_client(container), api, messages, "whole" if way == "whole" else "text")
    assert SECRET not in got(cloud) and "protection" not in got(cloud) + got(local)
    assert SECRET in json.dumps(messages[-1]["content"])


def test_the_sdks_other_conversations_are_free_and_never_see_anothers_identifiers(container, cloud):
    hello, public = {"role": "user", "content": "Hello"}, sdk_client(container)
    [said] = sdk_turn(sdk_client(container, MASKED), "chat", [hello], "text")
    [unrelated] = sdk_turn(public, "chat", [{"role": "user", "content": "Hi"}, said, hello])
    [alike] = sdk_turn(public, "chat", [hello, said, {"role": "user", "content": "Thanks"}])
    assert "protection" not in unrelated and SECRET not in json.dumps(alike) and len(cloud.requests) == 3


def searcher(container, is_async=False):
    def search(query: str) -> str:
        """Asks a model about the patient."""
        return container.client().chat(f"{query} of {SECRET}").model_id

    async def search_later(query: str) -> str:
        """The same, through an agent of its own."""
        return (await Agent(RegistryModel(container)).run(f"{query} of {SECRET}")).response.model_name

    return search_later if is_async else search


def graph_of(model, search, **options):
    def each_call(state):
        return [Send("tools", [call]) for call in state["messages"][-1].tool_calls]

    bound, graph = model.bind_tools([search]), StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [bound.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([search]))
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", each_call if options else tools_condition)
    return graph.compile(**options)


async def with_pydantic_ai(container, rule, search):
    await Agent(RegistryModel(container, rule), tools=[search]).run("Check")


async def with_pydantic_ai_streamed(container, rule, search):
    async with Agent(RegistryModel(container, rule), tools=[search]).run_stream("Check") as result:
        await result.get_output()


async def with_a_graph(container, rule, search):
    graph = graph_of(RegistryChatModel(container=container, context=rule), search)
    async for _ in graph.astream({"messages": ["Check"]}, stream_mode="messages"):
        pass


async def with_a_loop(container, rule, search):
    [call] = (
        RegistryChatModel(container=container, context=rule).bind_tools([search]).invoke("Check").tool_calls
    )
    await tool(search).ainvoke(call) if asyncio.iscoroutinefunction(search) else tool(search).invoke(call)


@each_rule
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("run", [with_pydantic_ai, with_pydantic_ai_streamed, with_a_graph, with_a_loop])
async def test_a_tools_calls_inherit_it_and_later_calls_do_not(container, cloud, local, rule, is_async, run):
    await run(container, rule, searcher(container, is_async))
    assert SECRET not in got(cloud) and "notes of" in got(cloud) + got(local)
    assert container.client().chat("hi").model_id == "far/big"
    await run(container, None, searcher(container, is_async))
    assert f"notes of {SECRET}" in got(cloud)


@pytest.mark.parametrize("run", [with_pydantic_ai, with_a_graph])
async def test_a_tools_calls_are_the_users(container, run):
    await run(container, ExecutionContext(user_id="dr-lee"), searcher(container))
    assert [record.user_id for record in container.usage().recent()] == ["dr-lee"] * 3


async def test_a_task_that_outlives_its_tool_still_inherits_it(container, cloud):
    ended, tasks = asyncio.Event(), []

    async def index():
        await ended.wait()
        return await container.async_client().chat(SECRET)

    async def search(query: str) -> str:
        """Starts the work."""
        tasks.append(asyncio.create_task(index()))
        return "started"

    for run in with_pydantic_ai, with_a_graph, with_a_loop:
        await run(container, LOCAL, search)
    ended.set()
    assert [reply.model_id for reply in await asyncio.gather(*tasks)] == ["near/small"] * 3


def test_a_graph_that_another_process_resumes_keeps_it_for_its_tools(container, cloud, local):
    saver, thread = InMemorySaver(), {"configurable": {"thread_id": "1"}}
    for rule, given in (LOCAL, {"messages": ["Check"]}), (None, None):
        protection._callers.clear()
        model = RegistryChatModel(container=container, context=rule)
        graph_of(model, searcher(container), checkpointer=saver, interrupt_before=["tools"]).invoke(
            given, thread
        )
    assert not cloud.requests and f"notes of {SECRET}" in got(local)


async def test_a_tool_that_is_approved_later_keeps_it(container, cloud, local):
    tools = [Tool(searcher(container), requires_approval=True)]
    agent = Agent(RegistryModel(container), tools=tools, output_type=[str, DeferredToolRequests])
    asked = await agent.run("Check", model=RegistryModel(container, LOCAL))
    protection._callers.clear()
    approved = DeferredToolResults(approvals={call.tool_call_id: True for call in asked.output.approvals})
    await agent.run(message_history=asked.all_messages(), deferred_tool_results=approved)
    assert not cloud.requests and f"notes of {SECRET}" in got(local)


def test_a_web_service_sends_nothing_protected_and_its_public_route_uses_the_cloud(container, cloud, local):
    app, saved, refusals = FastAPI(), {}, []

    def search(query: str) -> str:
        """Finds similar notes."""
        with pytest.raises(registry.ModelSelectionError) as refused:  # The usual embedder is in the cloud.
            RegistryEmbeddings(container).embed_query(f"{query} of {SECRET}")
        refusals.append(refused.value)
        container.client().embed(f"{query} of {SECRET}", ExecutionContext(preferred_model="own-vectors"))
        return f"{SECRET} has asthma"

    agent = Agent(RegistryModel(container), tools=[search])

    def ward():
        with use_context(ExecutionContext(local_only=True, user_id="dr-lee")) as context:
            yield context

    async def answer_to(text, agent):
        history = ModelMessagesTypeAdapter.validate_json(saved.get("chat", "[]"))
        async with agent.run_stream(text, message_history=history) as result:
            async for piece in result.stream_text(delta=True):
                yield piece
        saved["chat"] = result.all_messages_json()

    @app.post("/ward")
    async def ask(text: str, tasks: BackgroundTasks, _: Annotated[ExecutionContext, Depends(ward)]):
        tasks.add_task(container.client().chat, f"Summarize: {text}")
        return StreamingResponse(answer_to(text, agent))

    public = RegistryModel(container, ExecutionContext(local_only=False))

    @app.post("/follow-up")
    async def follow_up():
        return StreamingResponse(answer_to("Say more", Agent(public, tools=[search])))

    @app.get("/public")
    async def opening_hours():
        return (await Agent(public).run("Opening hours?")).response.model_name

    with TestClient(app) as web:
        assert web.get("/public").json() == "far/big"
        assert SECRET in web.post("/ward", params={"text": f"About {SECRET}"}).text
        assert web.post("/follow-up").text == "You said: Say more"
        assert web.get("/public").json() == "far/big"
    assert len(cloud.requests) == 2 and SECRET not in got(cloud) and len(refusals) == 2
    assert f"Summarize: About {SECRET}" in got(local) and got(local).count(f"notes of {SECRET}") == 2
