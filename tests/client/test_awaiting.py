"""An async call that is made inside `use_context`, and awaited after the block."""

import asyncio
import inspect
from unittest.mock import AsyncMock, create_autospec

import pytest

from registry import AsyncClient, ExecutionContext, ModelSelectionError, create_container, use_context
from tests.fleet import chain

CLOUD = {"local": False}


@pytest.fixture
def cloud(serve):
    return serve()


@pytest.fixture
def container(cloud):
    settings = chain(cloud, cloud, runtimes={"on-a": CLOUD, "on-b": CLOUD}, state="memory")
    settings["layer1"]["backups"] = []
    settings["models"]["b"] |= {"type": "embedding", "primary": True}
    return create_container(settings=settings)


def weight():
    return 70


@pytest.mark.parametrize(
    ("method", "options"), [("chat", {}), ("run_tools", {"tools": [weight]}), ("embed", {})]
)
async def test_calls_that_are_gathered_later_each_keep_their_own_rules(container, cloud, method, options):
    async with container.async_client() as client:
        calls = []
        for text, local_only in ("private", True), ("public", False):
            with use_context(ExecutionContext(local_only=local_only, user_id=text)):
                calls.append(getattr(client, method)(text, **options))
        refused, answered = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(refused, ModelSelectionError)
    assert [record.user_id for record in container.usage().find(answered.request_id)] == ["public"]
    assert len(cloud.requests) == 1 and "private" not in str(cloud.requests[0].body)


async def test_the_block_that_awaits_a_call_binds_it_too(container, cloud):
    async with container.async_client() as client:
        with use_context(ExecutionContext(user_id="lee")):
            call = client.chat("private")
        with use_context(ExecutionContext(local_only=True)), pytest.raises(ModelSelectionError):
            await call
    assert not cloud.requests


async def test_the_methods_are_still_coroutine_functions(container):
    chat = container.async_client().chat
    assert inspect.iscoroutinefunction(chat) and next(iter(inspect.signature(chat).parameters)) == "prompt"
    for mock in AsyncMock(spec=AsyncClient), create_autospec(AsyncClient, instance=True):
        mock.chat.return_value = "reply"
        assert await mock.chat("Hi") == "reply"
