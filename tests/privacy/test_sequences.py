"""Random configurations and random sequences of use, each with a planted secret.

The oracle uses none of the rule's code. It asks whether the user protected a secret, and whether that is
in any byte that the cloud or the state file received.
"""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import httpx
import msgspec
import pytest

from registry import ExecutionContext, RegistryError, create_container, use_context
from registry.gateway import create_app
from registry.pipeline import Pipeline
from registry.privacy.rule import UNPROTECTED
from registry.testing import ManualClock, faults
from tests.advisors.support import wire
from tests.fleet import runtime

SEEDS = range(24)
TIERS = ("layer1", "layer2", "ward", "desk")
LOCAL, CLOUD = ["near1", "near2"], ["far1", "far2"]
PRICE = {"input": 1, "output": 1}


class World:
    """One container between a local server and a cloud's, both of which fail now and then."""

    def __init__(self, seed, near, far, folder):
        self.random = random.Random(seed)
        self.near, self.far = near, far
        self.file, self.state = folder / f"{seed}.yml", folder / f"{seed}.db"
        self.failing, self.tiers = 0.15, {}
        for server in (near, far):
            server.requests.clear()
            server.always(self.answer)
        self.configure()
        self.container = create_container(self.file, clock=ManualClock())
        self.client = self.container.client()
        self.kept_from_cloud, self.kept_from_state = [], []

    def answer(self, request):
        messages = request.body.get("messages") or [{}]
        if self.random.random() < self.failing:
            return faults.error(500)
        if request.body.get("tools") and messages[-1]["role"] != "tool":
            return faults.answer("", tool_calls=[("look_up", {})])
        return faults.answer(" ".join([str(each.get("content")) for each in messages])[:400])

    def maybe(self, share, **settings):
        return {
            key.replace("_", "-"): value for key, value in settings.items() if self.random.random() < share
        }

    def configure(self):
        choose = self.random.choice
        for name in TIERS:
            # An edit may lift `local-only`, but may not leave out a rule.
            rules = {"local-only": self.random.random() < 0.25}
            has_rule = "identifiers" in self.tiers.get(name, ())
            rules |= self.maybe(has_rule or 0.3, identifiers=choose(["mask", "keep-local"]))
            first, *rest = self.random.sample(LOCAL if rules["local-only"] else LOCAL + CLOUD, choose([1, 2]))
            rules |= self.maybe(0.3, escalate={"to": "layer2"}) if name != "layer2" else {}
            self.tiers[name] = {"model": first, "backups": rest, **rules}
        models = {name: {"runtime": name[:-1], "price": PRICE} for name in (*LOCAL, *CLOUD, "far3")}
        settings = {
            **{name: self.tiers[name] for name in TIERS[:2]},
            "tiers": {name: self.tiers[name] for name in TIERS[2:]},
            "runtimes": {"near": runtime(self.near), "far": runtime(self.far, local=False)},
            "models": models
            | {"e": {"runtime": "far", "type": "embedding", "primary": True, "price": PRICE}},
            "state": str(self.state),
            "health-interval-ms": 0,
            "breaker": {"failure-threshold": 1000},
            **self.maybe(
                0.4, default_model="far3", cache={"ttl-ms": 60000}, intent_routing={"enabled": True}
            ),
        }
        self.file.write_text(json.dumps(settings))

    def edit(self):
        self.configure()
        self.container.registry().refresh_models()

    def any_choice(self):
        choose = self.random.choice
        return choose([{}, {"tier": choose(TIERS)}, {"preferred_model": choose([*CLOUD, "far3", *LOCAL])}])

    def ways(self):
        """Each way of protecting a secret that this configuration has, with the tier that gives it."""
        yield from [("local_only", None), ("identifiers", None)] * 2
        for name, tier in self.tiers.items():
            if tier["local-only"]:
                yield "local-only tier", name
            elif {tier["model"], *tier["backups"]} <= {*LOCAL} and "escalate" not in tier:
                yield "local models", name
            if "identifiers" in tier:
                yield from [("tier with identifiers", name), ("model in no tier", name)]
                yield from [("routing", name)] * 4 * ("intent-routing" in self.file.read_text())

    def story(self, number):
        """Plants a secret, protects it in one of the ways that the manual gives, and goes on from there."""
        way, name = self.random.choice(list(self.ways()))
        secret, choice, rules = f"patient{number}@example.org", {"tier": name}, {}
        if way == "local_only":
            choice, rules = self.any_choice(), {"local_only": True}
        elif way == "identifiers":
            secret = f"Jane Roe{number}"
            choice, rules = self.any_choice(), {"identifiers": [secret]}
        elif way == "local models":
            self.kept_from_cloud.append(secret)
            self.near.script(faults.error(500), faults.error(500))
            return self.turn(f"About {secret}", ExecutionContext(tier=name, local_only=False), tools=False)
        elif way in ("model in no tier", "routing"):
            choice = {} if way == "routing" else {"preferred_model": "far3"}
        self.kept_from_cloud.append(secret)
        if rules and self.random.random() < 0.5:
            return self.random.choice([self.in_a_block, self.resumed])(f"About {secret}", rules, choice)
        if way in ("identifiers", "tier with identifiers"):
            self.kept_from_state.append(secret)
        history = self.turn(
            f"Summarize {secret}", ExecutionContext(**{"local_only": False, **rules, **choice})
        )
        for _ in range(3 if history else 0):
            if self.random.random() < 0.2:
                self.edit()
            # Naming another tier ends a tier's own rules, on purpose.
            later = self.any_choice() if rules else self.random.choice([{}, choice])
            asked = [*self.saved(history), {"role": "user", "content": "Thanks"}]
            if self.random.random() < 0.2:
                self.through_gateway(asked, later)
            else:
                history = self.turn(asked, ExecutionContext(local_only=False, **later)) or history
        return None

    def saved(self, messages):
        kept = messages[self.random.choice([0, -1]) :]
        return json.loads(msgspec.json.encode(kept)) if self.random.random() < 0.5 else kept

    def turn(self, prompt, context, tools=True):
        """The messages of the reply, or `None` if no model gave one."""
        text = msgspec.json.encode(
            prompt if isinstance(prompt, str) else [_text(each) for each in prompt]
        ).decode()

        def look_up():
            with suppress(RegistryError):
                self.client.embed(text)
            with suppress(RegistryError):
                self.client.chat(text, ExecutionContext(local_only=False, **self.any_choice()))
            return "found"

        def stream():
            with self.client.stream(prompt, context) as stream:
                list(stream)
            return stream.reply

        async def awaited():
            async with self.container.async_client() as client:
                return await client.chat(prompt, context)

        ways = [
            lambda: self.client.chat(prompt, context),
            lambda: self.client.chat(prompt, context, accept=lambda _: self.random.random() < 0.5),
            lambda: asyncio.run(awaited()),
            lambda: next(iter(self.client.batch([prompt], context))).reply,
            stream,
        ] + [lambda: self.client.run_tools(prompt, context, tools=[look_up])] * 2 * tools
        with suppress(RegistryError):
            return (reply := self.random.choice(ways)()) and reply.messages
        return None

    def in_a_block(self, text, rules, choice):
        with use_context(ExecutionContext(**rules)), ThreadPoolExecutor(1) as threads:
            self.turn(text, ExecutionContext(**choice))
            threads.submit(self.turn, text, ExecutionContext(**self.any_choice())).result()
            later = (self.turn(text, ExecutionContext(**self.any_choice())) for _ in range(1))
        list(later)

    def resumed(self, text, rules, choice):
        pipeline, stops = Pipeline("notes"), [OSError("the disk is full")]

        @pipeline.step()
        def summarise(run):
            if stops:
                raise stops.pop()
            return run.client.chat(run.input, ExecutionContext(local_only=False, **choice)).model_id

        for block in (use_context(ExecutionContext(**rules)), nullcontext()):
            with block, suppress(RegistryError):
                pipeline.run(self.container, text, run_id=f"run-{len(self.kept_from_cloud)}")

    def through_gateway(self, messages, choice):
        async def post():
            transport = httpx.ASGITransport(create_app(self.container))
            body = {"model": next(iter(choice.values()), "auto"), "messages": msgspec.to_builtins(messages)}
            async with httpx.AsyncClient(transport=transport) as web, self.container.async_client():
                response = await web.post("http://localhost/v1/chat/completions", json=body)
            assert response.status_code not in (400, 401, 404), response.text

        asyncio.run(post())

    def leaks(self):
        for number in range(100, 112):
            self.story(number)
        self.failing = 0
        self.client.chat("A public question", ExecutionContext(preferred_model="far3", local_only=False))
        self.client.close()
        sent = wire(self.far)
        assert "A public question" in sent
        stored = b"".join(
            [path.read_bytes() for path in self.state.parent.glob(f"{self.state.name}*") if path.is_file()]
        )
        return [each for each in self.kept_from_cloud if each in sent] + [
            each for each in self.kept_from_state if each.encode() in stored
        ]


def _text(message):
    return message["content"] if isinstance(message, dict) else message.text


@pytest.fixture
def leaks(serve, tmp_path):
    near, far = serve(), serve()
    return lambda seeds: (
        (seed, found) for seed in seeds if (found := World(seed, near, far, tmp_path).leaks())
    )


def test_no_protected_secret_reaches_the_cloud_or_the_state_file(leaks):
    assert list(leaks(SEEDS)) == []


async def _always(*_):
    return True


# For each fix: a seed that shows it, to save trying the others, and how to take it out.
WITHOUT = {
    "marks on messages": (0, "selection.planner.inheriting", lambda context, *_: context),
    "the rule for lost blocks": (2, "selection.planner.after_lost_blocks", lambda _, context, *__: context),
    "tools inheriting": (1, "tools.loop.inside", lambda *_: ExecutionContext(local_only=False)),
    "a checkpoint's context": (4, "pipeline.checkpoints.to_save", lambda *_: None),
    "every tier's rule when routed": (5, "selection.planner.of_every_tier", lambda *_: UNPROTECTED),
    "every tier's rule for a model in none": (0, "privacy.rule.of_every_tier", lambda *_: UNPROTECTED),
    "the rule for local tiers": (13, "privacy.rule._fallback_rule", lambda *_: UNPROTECTED),
    "masking what was given": (4, "privacy.rule._rule_for_terms", lambda *_: UNPROTECTED),
    "the cache's search": (0, "privacy.egress.Egress.may_be_stored", _always),
}


@pytest.mark.parametrize("fix", WITHOUT)
def test_the_oracle_notices_each_fix_being_taken_out(leaks, monkeypatch, fix):
    first, name, replacement = WITHOUT[fix]
    monkeypatch.setattr(f"registry.{name}", replacement)
    assert next(leaks([*SEEDS[first:], *SEEDS[:first]]), None)
