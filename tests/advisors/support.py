"""Configurations with a stand-in cloud, and ways to read what it got."""

import json

from registry.testing import faults
from tests.fleet import runtime

EMAIL, PHONE = "jane.roe@example.org", "415-555-0134"


def fleet(cloud, local=None, **top):
    """The models `cloud` and `embedder` on a paid server that is not local, and perhaps `local`."""
    price = {"input": 1000, "output": 2000}
    runtimes = {"far": runtime(cloud, local=False)} | ({"near": runtime(local)} if local else {})
    models = {
        "cloud": {"runtime": "far", "price": price},
        "embedder": {"runtime": "far", "type": "embedding", "primary": True, "price": {"input": 1000}},
    } | ({"local": {"runtime": "near"}} if local else {})
    layer1 = {"model": "cloud", "backups": ["local"] if local else []}
    return {"layer1": layer1, "runtimes": runtimes, "models": models, **top}


def echo(request):
    return faults.answer(request.body.get("messages", [{}])[-1].get("content"))


def prompts(server):
    return [request.body["messages"][-1]["content"] for request in server.requests]


def wire(server):
    return json.dumps([request.body for request in server.requests], ensure_ascii=False)


def counts(client, outcome):
    [record] = client.container.usage().find(outcome.request_id)
    return dict(record.counts)
