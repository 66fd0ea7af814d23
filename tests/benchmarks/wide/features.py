"""A long history with one feature on, and through the gateway's other protocols."""

import json

from registry import TrimHistory
from tests.benchmarks import replies
from tests.benchmarks.processes import check
from tests.benchmarks.scripts.clients import ANSWER, KEY
from tests.benchmarks.wide import inputs
from tests.benchmarks.wide.calls import chats, expect


def masked(site, tokens):
    site.open(replies.answer(), identifiers="mask")
    messages = [*inputs.history(tokens)[:-1], {"role": "user", "content": "Write to jane@example.org."}]
    return chats(site, messages) | {
        "after": lambda: check("jane@" not in site.last_request()["messages"][-1]["content"], "not masked")
    }


def cached(site, tokens):
    site.open(replies.answer(), cache={"ttl-ms": 3_600_000})
    return chats(site, inputs.history(tokens)) | {
        "after": lambda: check(site.bench.stub.take(site.upstream)[0] <= 1, "the cache missed")
    }


def pooled(site, tokens):
    urls = [site.bench.stub.add(replies.answer()) for _ in range(3)]
    runtime = {"provider": "openai", "api-key": KEY, "local": False, "base-url": urls}
    site.open(replies.answer(), runtimes={"at-model0": runtime})
    return chats(site, inputs.history(tokens))


def hedged(site, tokens):
    layer = {"model": "model0", "backups": ["model1"], "hedge-after-ms": 5000}
    site.open(replies.answer(), layer1=layer, models=inputs.models(2))
    return chats(site, inputs.history(tokens), model="layer1")


def escalated(site, tokens):
    tiers = {"layer1": {"model": "model0", "escalate": {"to": "layer2"}}, "layer2": {"model": "model1"}}
    site.open(replies.answer(), models=inputs.models(2), **tiers)

    def is_strong(reply):
        return reply.model_id == "model1"

    ways = chats(site, inputs.history(tokens), is_strong, model="layer1", accept=is_strong)
    return {way: ways[way] for way in ("sync", "async")}


def trimmed(site, tokens):
    model = inputs.models(1)["model0"] | {"capabilities": {"context-window": 16_000}}
    site.open(replies.answer(), advisors=[TrimHistory()], models={"model0": model})
    ways = chats(site, inputs.history(tokens), lambda reply: reply.metadata["trimmedMessages"])
    return {way: ways[way] for way in ("sync", "async")}


def through_responses(site, tokens):
    return _posts(site, "responses", {"input": inputs.history(tokens)})


def through_messages(site, tokens):
    return _posts(site, "messages", {"messages": inputs.history(tokens), "max_tokens": 100})


def advisors(site, count):
    class Passing:
        def before(self, request, context):
            return None

    site.open(replies.answer(), advisors=[Passing() for _ in range(count)])
    ways = chats(site)
    return {way: ways[way] for way in ("sync", "async")}


def tiers(site, count):
    named = {f"tier{n}": {"model": f"model{n}"} for n in range(count)}
    site.open(replies.answer(), models=inputs.models(count), tiers=named)
    last = count - 1
    return chats(site, is_right=lambda reply: reply.model_id == f"model{last}", model=f"tier{last}")


def _posts(site, path, fields):
    site.open(replies.answer())
    body = json.dumps({"model": "model0", **fields})
    return {"gateway": lambda: expect(ANSWER in site.post(path, body).text, True)}
