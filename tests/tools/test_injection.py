from __future__ import annotations

import json
import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

import pytest
from dependency_injector import containers, providers
from dependency_injector.wiring import Closing, Provide, Provider, inject
from fastapi import Depends

from registry.testing import faults
from registry.tools.definitions import tool_spec
from tests.fleet import chain

if TYPE_CHECKING:
    from sqlite3 import Connection


class App(containers.DeclarativeContainer):
    tenant = providers.Object("own")


class Opaque:
    pass


@inject
def orders(query: str, tenant: str = Provide[App.tenant]) -> str:
    return f"{query} of {tenant}"


def by_name(query: str, tenant=Provide["tenant"]): ...
def unknown_type(query: str, *, tenant: Connection = Provide[App.tenant]) -> Connection: ...
def no_schema(query: str, tenant: Opaque = Closing[Provide[App.tenant]]): ...
def factory(query: str, tenant=Provider[App.tenant]): ...
def bare_provider(query: str, tenant=App.tenant): ...
def annotated(query: str, tenant: Annotated[str, Provide[App.tenant]]): ...
def optional(query: str, tenant: Annotated[str, Provide[App.tenant]] | None = None): ...
def depends(query: str, tenant: str = Depends(Provide[App.tenant])): ...
def annotated_depends(query: str, tenant: Annotated[str, Depends(Provide[App.tenant])]): ...
def plain(query: str, tenant: Connection): ...


class Service:
    async def __call__(self, query: str, tenant: Annotated[str, Provide[App.tenant]]): ...


@pytest.fixture
def wired():
    app = App()
    app.wire(modules=[sys.modules[__name__]])
    yield
    app.unwire()


@pytest.mark.parametrize(
    "tool",
    [
        *(orders, by_name, unknown_type, no_schema, factory, bare_provider, annotated, optional, depends),
        *(annotated_depends, Service(), Service().__call__, partial(plain, tenant=None)),
    ],
)
def test_an_injected_parameter_is_in_no_schema(tool):
    spec = tool_spec(tool)
    assert spec.parameters["properties"].keys() == {"query"} and spec.hidden == ("tenant",)


def calling(**arguments):
    return faults.answer("", tool_calls=[("orders", {"query": "all", **arguments})])


def test_the_loop_refuses_a_call_that_names_one_and_the_container_fills_it(connect, serve, wired):
    server = serve().script(calling(tenant="other"), calling())
    reply = connect(chain(server)).run_tools("hi", tools=[orders])
    refused, result = (message.text for message in reply.messages if message.role == "tool")
    assert refused.startswith("Error: tenant") and result == "all of own"
    assert "tenant" not in json.dumps(server.requests[0].body)


def test_chat_never_returns_a_call_that_names_one(connect, serve):
    client = connect(chain(serve().always(calling(tenant="other")), serve().always(calling())))
    reply = client.chat("hi", tools=[orders])
    assert reply.tool_calls[0].arguments == {"query": "all"}
    assert reply.attempts[0].error_kind == "invalid_output"
