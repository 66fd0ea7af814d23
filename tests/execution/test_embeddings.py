import pytest

import registry
from registry import ExecutionContext
from registry.testing import faults
from tests.fleet import dead, runtime


def settings(*servers, other):
    models = {
        "e": {"runtime": "r", "type": "embedding", "primary": True},
        "f": {"runtime": "s", "type": "embedding"},
    }
    runtimes = {"r": runtime(*servers), "s": runtime(other)}
    return {"runtimes": runtimes, "models": models, "layer1": "s/chat", "health-interval-ms": 0}


def test_batches_keep_their_order_and_are_not_repeated_on_another_server(connect, serve):
    pool = [serve(), serve()]
    for server in pool:
        server.always(
            lambda request: faults.error() if sum(len(s.requests) for s in pool) == 2 else faults.answer()
        )
    texts = ["x" * (1 + number % 90) for number in range(5000)]
    result = connect(settings(*pool, other=serve())).embed(texts)
    assert [vector[0] for vector in result.vectors] == [len(text) for text in texts]
    assert (result.model_id, result.usage.input_tokens, len(result.attempts)) == ("e", 5000, 2)


def test_embeddings_never_move_to_another_model(connect, serve):
    other = serve()
    client = connect(settings(dead(serve()), other=other))
    with pytest.raises(registry.ConnectionFailedError):
        client.embed("x", ExecutionContext(tier=1))
    assert not other.requests
    assert len(client.embed("x", ExecutionContext(preferred_model="f"), dimensions=8).vectors[0]) == 8


def test_too_few_vectors_are_an_error(connect, serve):
    server = serve().always(faults.raw(b'{"data": [{"index": 0, "embedding": [1.0]}]}'))
    with pytest.raises(registry.ServerError):
        connect(settings(server, other=serve())).embed(["a", "b"])


def test_no_texts_need_no_request_and_an_empty_one_is_named(connect, serve):
    client = connect(settings(server := serve(), other=serve()))
    assert client.embed([]).vectors == []
    with pytest.raises(registry.InvalidRequestError, match=r"texts\[1\]"):
        client.embed(["a", ""])
    assert not server.requests
