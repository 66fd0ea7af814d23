import pytest

from registry import ExecutionContext, ModelSelectionError, create_container, use_context
from registry.testing import faults
from tests.fleet import chain


def test_a_tools_own_calls_keep_the_rules_of_a_stream_that_is_read_later(serve):
    local, cloud = serve().script(faults.answer("", tool_calls=[("look_up", {})])), serve()
    settings = chain(local, cloud, runtimes={"on-b": {"local": False}})

    def look_up():
        return client.chat("Jane Roe", ExecutionContext(preferred_model="b", allow_fallback=False)).text

    with create_container(settings=settings | {"state": "memory"}).client() as client:
        with use_context(ExecutionContext(local_only=True)):
            stream = client.stream_tools("hi", tools=[look_up])
        with pytest.raises(ModelSelectionError):
            list(stream)
    assert len(local.requests) == 1 and not cloud.requests
