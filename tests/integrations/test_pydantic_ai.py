import pickle
from decimal import Decimal

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    BinaryContent,
    DocumentUrl,
    ModelRetry,
    NativeOutput,
    PromptedOutput,
    exceptions,
)
from pydantic_ai.direct import model_request
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelRequest
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.settings import ToolOrOutput
from pydantic_ai.tools import ToolDefinition

import registry
from registry import Document, ExecutionContext, Image, use_context
from registry.integrations.pydantic_ai import RegistryModel
from registry.testing import ManualClock, ScriptedModel, faults
from tests.fleet import chain


class Stage(BaseModel):
    stage: str


@pytest.fixture
def server(serve):
    return serve("Rest and fluids.")


@pytest.fixture
def model(build, server):
    return RegistryModel(build(chain(server, models={"a": {"price": {"input": 1, "output": 2}}})))


@pytest.fixture(params=["whole", "streamed"])
def run(request):
    async def run(agent, *args, **options):
        if request.param == "whole":
            result = await agent.run(*args, **options)
            return result.output, result
        async with agent.run_stream(*args, **options) as result:
            return await result.get_output(), result

    return run


async def test_the_response_has_thinking_usage_cost_and_who_answered(model, server, run):
    server.script(faults.answer("Rest.", reasoning="It is a cold."))
    settings = {"thinking": "high", "max_tokens": 50, "stop_sequences": ["END"]}
    agent = Agent(model, instructions="Be brief.", model_settings=settings)
    output, result = await run(agent, "Advice?")
    response, sent = result.response, server.requests[0].body
    assert (output, response.thinking, response.model_name) == ("Rest.", "It is a cold.", "a")
    assert (response.usage.input_tokens, response.usage.cost) == (10, Decimal("0.00002"))
    assert response.provider_details["selectedModelId"] == "a" and response.finish_reason == "stop"
    assert (sent["messages"][0]["content"], sent["reasoning_effort"], sent["stop"]) == (
        "Be brief.",
        "high",
        ["END"],
    )


@pytest.mark.parametrize(
    ("output_type", "answer"),
    [
        (Stage, faults.answer("", tool_calls=[("final_result", {"stage": "T1"})])),
        (NativeOutput(Stage), faults.answer('{"stage": "T1"}')),
        (NativeOutput(Stage), faults.answer('It is {"stage": "T1"} here.')),
        (PromptedOutput(Stage), faults.answer('{"stage": "T1"}')),
    ],
)
async def test_each_kind_of_typed_output(model, server, run, output_type, answer):
    server.script(answer)
    assert (await run(Agent(model, output_type=output_type), "Stage it"))[0] == Stage(stage="T1")
    assert "stage" in str(server.requests[0].body) and len(server.requests) == 1


async def test_retries_of_a_tool_and_of_the_output_reach_the_model(model, server):
    def find() -> str:
        raise ModelRetry("Give an ID.")

    server.script(faults.answer("", tool_calls=[("find", {})]), faults.answer("No."))
    server.script(faults.answer("", tool_calls=[("final_result", {"stage": "T1"})]))
    await Agent(model, tools=[find], output_type=Stage).run("Stage it")
    sent = server.requests[-1].body
    assert "Give an ID." in sent["messages"][-3]["content"] and sent["tool_choice"] == "required"
    assert sent["messages"][-1]["role"] == "user" and "tool call" in str(sent["messages"][-1])


async def test_text_arrives_before_the_answer_ends_and_cancelling_hangs_up(model, server):
    server.script(faults.stall(after=2))
    async with Agent(model).run_stream("Advice?") as result:
        async for text in result.stream_text(delta=True, debounce_by=None):
            assert text.startswith("Rest") or text == " and"
            await result.cancel()
    assert result.response.state == "interrupted"


@pytest.mark.parametrize("recovery", ["error", "restart"])
async def test_a_broken_stream_is_an_error_that_keeps_its_kind(build, serve, recovery):
    settings = chain(serve().script(faults.error_event(after=2)), serve())
    agent = Agent(
        RegistryModel(build(settings | ({"stream-recovery": recovery} if recovery != "error" else {})))
    )
    with pytest.raises(registry.StreamInterruptedError) as caught:
        async with agent.run_stream("hi") as result:
            await result.get_output()
    assert (caught.value.error_kind, caught.value.partial_text) == ("server", "This is")


def test_the_blocking_methods_obey_the_context_in_use(build, server):
    agent = Agent(RegistryModel(build(chain(server, runtimes={"on-a": {"local": False}}))))
    assert agent.run_sync("hi").output == agent.run_stream_sync("hi").get_output() == "Rest and fluids."
    for call in (agent.run_sync, lambda prompt: agent.run_stream_sync(prompt).get_output()):
        with use_context(ExecutionContext(local_only=True)), pytest.raises(registry.ModelSelectionError):
            call("hi")
    assert len(server.requests) == 2


async def test_signed_reasoning_survives_pydantic_ais_own_json(build, signing_claude):
    def weight(patient: str) -> int:
        return 70

    container = build(chain(signing_claude, provider="anthropic", runtimes={"on-a": {"api-key": "test"}}))
    agent = Agent(RegistryModel(container), tools=[weight])
    saved = (await agent.run("Weight?")).all_messages_json()
    await agent.run("Sure?", message_history=ModelMessagesTypeAdapter.validate_json(saved))
    assert signing_claude.requests[-1].body["messages"][1]["content"][0]["signature"] == "c2lnbmVk"


async def test_files_are_sent_and_no_address_is_fetched(build, server):
    own = ScriptedModel("Seen.")
    agent = Agent(RegistryModel(build({"default-model": "own"}, chat_models={"own": own})))
    files = [BinaryContent(b"1", media_type="image/png"), BinaryContent(b"2", media_type="application/pdf")]
    await agent.run(["Look", *files])
    assert own.requests[0].messages[-1].parts == (
        "Look",
        Image.from_bytes(b"1", "image/png"),
        Document.from_bytes(b"2"),
    )
    with pytest.raises(registry.InvalidRequestError, match="BinaryContent"):
        await agent.run([DocumentUrl(f"{server.url}/a.pdf")])
    assert not server.connections_made


@pytest.mark.parametrize(
    ("choice", "offered", "sent"),
    [
        ("auto", "xy", None),
        ("required", "xy", "required"),
        ("none", "xy", "none"),
        (["y"], "y", "required"),
        (ToolOrOutput(function_tools=["x"]), "x", None),
    ],
)
async def test_tool_choice(build, choice, offered, sent):
    own = ScriptedModel(registry.Completion(tool_calls=(registry.ToolCall("1", "y", {}),)))
    await model_request(
        RegistryModel(build({"default-model": "own"}, chat_models={"own": own})),
        [ModelRequest.user_text_prompt("hi")],
        model_settings={"tool_choice": choice},
        model_request_parameters=ModelRequestParameters(
            function_tools=[ToolDefinition(name=n) for n in "xy"]
        ),
    )
    assert ([tool.name for tool in own.requests[0].tools], own.requests[0].tool_choice) == ([*offered], sent)


async def test_prose_in_place_of_typed_output_goes_to_the_backup(build, serve, server, run):
    backup = serve().always(faults.answer("", tool_calls=[("final_result", {"stage": "T1"})]))
    output, _ = await run(Agent(RegistryModel(build(chain(server, backup))), output_type=Stage), "Stage?")
    assert (output.stage, len(server.requests)) == ("T1", 1)


async def test_an_error_is_pydantic_ais_as_well_as_ours(model, server, run):
    server.always(faults.error(400, code="context_length_exceeded"))
    with pytest.raises(exceptions.ModelContextWindowExceededError) as caught:
        await run(Agent(model), "hi")
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert isinstance(error, registry.ContextLengthError) and isinstance(error, exceptions.ModelHTTPError)
        assert (error.status_code, error.model_name, error.attempts[0].model_id) == (400, "a", "a")
        assert str(error).startswith("No model answered.")


async def test_a_fallback_model_steps_around_an_outage_but_not_a_rule(build, serve, model, run):
    settings = chain(serve().always(faults.error(503)), runtimes={"on-a": {"local": False}}, retries=0)
    down = build(settings, clock=ManualClock())
    for _ in range(8):  # Also once the breaker is open.
        assert (await run(Agent(FallbackModel(RegistryModel(down), model)), "hi"))[0] == "Rest and fluids."
    with pytest.raises(registry.ModelSelectionError):
        await run(Agent(FallbackModel(RegistryModel(down, ExecutionContext(local_only=True)), model)), "hi")


async def test_typed_output_that_a_model_writes_as_text_still_counts(model, server, run):
    server.always(faults.answer('{"stage": "T2"}'))
    output, _ = await run(Agent(model, output_type=Stage), "Stage?")
    assert (output.stage, len(server.requests)) == ("T2", 1)
