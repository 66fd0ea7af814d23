from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

import registry
from registry import ExecutionContext
from registry.testing import faults
from tests.fleet import chain, kinds


class Stage(BaseModel):
    stage: Literal["T1", "T2b"]


def calling(name="dose", **arguments):
    return faults.answer("", tool_calls=[(name, arguments)])


@pytest.fixture
def ran():
    return []


@pytest.fixture
def dose(ran):
    def dose(drug: Annotated[str, Field(description="Generic name")], kg: int = 70) -> dict:
        """Looks up a dose."""
        ran.append((drug, kg))
        return {"mg": kg * 2}

    return dose


def test_chat_describes_a_function_and_returns_the_call_without_running_it(connect, serve, dose, ran):
    server = serve().script(calling(drug="x"))
    reply = connect(chain(server)).chat(
        "hi", tools=[dose, {"type": "function", "function": {"name": "other"}}]
    )
    assert (reply.finish_reason, reply.tool_calls[0].arguments, ran) == ("tool_calls", {"drug": "x"}, [])
    function = server.requests[0].body["tools"][0]["function"]
    assert (function["description"], function["parameters"]["required"]) == ("Looks up a dose.", ["drug"])
    assert function["parameters"]["properties"]["drug"]["description"] == "Generic name"


def test_a_failover_in_mid_loop_runs_no_tool_twice(connect, serve, dose, ran):
    primary, backup = serve().script(calling(drug="x", kg=10), faults.error()), serve("20 mg")
    settings = chain(primary, backup, runtimes={"on-b": {"provider": "ollama"}})
    reply = connect(settings).run_tools("hi", tools=[dose], tool_choice="required")
    assert (reply.text, ran, reply.usage.output_tokens) == ("20 mg", [("x", 10)], 10)
    assert kinds(reply) == [("a", None), ("a", "server"), ("b", None)]
    assert backup.requests[0].body["messages"][-1]["content"] == '{"mg":20}'


def test_the_model_hears_of_its_own_mistakes(connect, serve, dose, ran):
    server = serve().script(calling("absent"), calling(kg="many"))
    reply = connect(chain(server)).run_tools("hi", tools=[dose])
    first, second = (message.text for message in reply.messages if message.role == "tool")
    assert "no such tool" in first and "drug: Field required" in second and ran == []


def test_the_loop_is_bounded_and_its_error_can_be_resumed(connect, serve, dose, ran):
    server = serve().always(calling(drug="x"))
    client = connect(chain(server))
    with pytest.raises(registry.ToolLoopError) as caught:
        client.run_tools("hi", tools=[dose], max_rounds=2)
    server.always(faults.answer("done"))
    assert client.run_tools(caught.value.messages, tools=[dose]).text == "done"
    assert (len(ran), len(caught.value.attempts)) == (2, 3)


def test_async_tools_run_and_bound_arguments_stay_the_applications(connect, serve):
    async def chart(ward: str, page: int):
        return f"{ward} {page}"

    server = serve().script(calling("chart", ward="other", page=1), calling("chart", page=1))
    reply = connect(chain(server)).run_tools("hi", tools=[partial(chart, ward="own")])
    refused, result = (message.text for message in reply.messages if message.role == "tool")
    assert refused.startswith("Error: ward") and result == "own 1"


def test_a_tools_exception_reaches_the_caller_and_not_the_model(connect, serve):
    def broken():
        raise ValueError("a password")

    server = serve().always(calling("broken"))
    with pytest.raises(ValueError, match="a password"):
        connect(chain(server)).run_tools("hi", tools=[broken])
    assert len(server.requests) == 1


def test_a_model_known_to_lack_a_capability_is_passed_over(connect, serve, dose):
    client = connect(
        chain(serve(), serve(), models={"a": {"capabilities": {"tool-calling": False, "multimodal": False}}})
    )
    picture = registry.Message("user", ("What is this?", registry.Image.from_bytes(b"png", "image/png")))
    answered = [client.chat("hi"), client.chat("hi", tools=[dose]), client.chat([picture])]
    assert [reply.model_id for reply in answered] == ["a", "b", "b"]


def test_output_is_found_validated_and_says_how(connect, serve):
    server = serve().script(
        faults.answer('```json\n{"stage": "T1"}\n```'), faults.answer("Final Answer: T2b")
    )
    client = connect(chain(server))
    replies = [client.chat("hi", output=Stage) for _ in range(2)]
    assert [(each.output.stage, each.output_source) for each in replies] == [
        ("T1", "fence"),
        ("T2b", "final_answer"),
    ]
    assert server.requests[0].body["response_format"]["type"] == "json_schema"


def test_invalid_output_gets_one_correction_and_then_the_next_model(connect, serve):
    primary, backup = serve('{"stage": "T9"}'), serve('{"stage": "T1"}')
    reply = connect(chain(primary, backup)).chat("hi", output=Stage)
    assert kinds(reply) == [("a", "invalid_output"), ("a", "invalid_output"), ("b", None)]
    assert "stage" in primary.requests[1].body["messages"][-1]["content"]
    assert backup.requests[0].body["messages"] == primary.requests[0].body["messages"]


@pytest.mark.parametrize("cut", [{"text": '{"dose": 12'}, {"text": "", "reasoning": 'Perhaps {"dose": 12}'}])
def test_output_cut_by_the_token_limit_is_an_error(connect, serve, cut):
    client = connect(chain(serve().always(faults.answer(**cut, finish_reason="length"))))
    with pytest.raises(registry.InvalidOutputError, match="max_tokens"):
        client.chat("hi", ExecutionContext(), output=dict)


def test_a_tool_that_raises_stop_iteration_does_not_hang(connect, serve):
    def first():
        return next(iter([]))

    with pytest.raises(RuntimeError, match="StopIteration"):
        connect(chain(serve().always(calling("first")))).run_tools("hi", tools=[first])
