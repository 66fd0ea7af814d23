"""The locality rule, stated apart from the code and held against random configurations and requests.

A prompt goes to a model that is not local only because the YAML or the caller chose that for it.
"""

import asyncio
import json
import os
import random
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import httpx
import pytest
import yaml

from registry import ExecutionContext, RegistryError, create_container
from registry.gateway import create_app
from registry.testing import faults

LOCAL, CLOUD = ["ward-a", "ward-b", "ward-c"], ["far-x", "far-y", "far-z"]
MODELS, TIERS = LOCAL + CLOUD, ["layer1", "layer2", "scans"]
TURNS = {"Summarize this: the notes": "layer1", "thanks": "layer2", "Read this x-ray": "scans"}
PHONE = "+1 415 555 0134"
TURNS[f"Please ring {PHONE}"] = "layer2"


@dataclass
class Ask:
    tier: str | None
    name: str | None
    local_only: bool
    turns: list[str]


def may_leave_for(config, ask):
    """The models outside the premises that somebody chose for this request."""
    tiers = {"layer1": config["layer1"], "layer2": config["layer2"], "scans": config["tiers"]["scans"]}
    chains = {name: [tier["model"], *tier["backups"]] for name, tier in tiers.items()}
    private = {name for name, tier in tiers.items() if tier["local-only"]}
    members = {name: {*chains[name], tier.get("canary", {}).get("model")} for name, tier in tiers.items()}
    layer1 = set() if "layer1" in private else members["layer1"]
    default = {config["default-model"]} if "default-model" in config else layer1
    name = ask.name and ask.name.lower()
    asked = {ask.tier, name} & set(TIERS)
    if not (asked or name) and config["intent-routing"]["enabled"]:
        asked = ({TURNS[turn] for turn in ask.turns} & private) or {TURNS[ask.turns[-1]]}
    if ask.local_only or config["local-only"] or asked & private:
        return set()
    if asked:
        return default.union({name}, *(members[tier] for tier in asked))
    if name is None:
        return default
    if name not in MODELS:
        return set() if private else default
    own = [tier for tier in TIERS if name in chains[tier]]
    backups = set().union(*(chains[tier][chains[tier].index(name) :] for tier in own if tier not in private))
    if name in LOCAL:
        return set() if any(name in members[tier] for tier in private) else backups
    return {name} | backups | default


def random_config(chance, near, far):
    def tier():
        model, canary, *backups = chance.sample(MODELS, chance.randint(2, 4))
        trial = {"canary": {"model": canary, "percent": 50}} if chance.random() < 0.3 else {}
        rules = {"identifiers": chance.choice(["off", "off", "mask", "keep-local"])}
        rules["cache"] = {"ttl-ms": chance.choice([0, 60_000])}
        return {"model": model, "backups": backups, "local-only": chance.random() < 0.4, **trial, **rules}

    return {
        "state": "memory",
        "health-interval-ms": 0,
        "breaker": {"failure-threshold": 10**6},
        "runtimes": {
            "near": {"provider": "vllm", "base-url": near.url},
            "far": {"provider": "vllm", "base-url": far.url, "local": False},
        },
        "models": {name: {"runtime": "near" if name in LOCAL else "far"} for name in MODELS},
        "layer1": tier(),
        "layer2": tier(),
        "tiers": {"scans": tier()},
        "local-only": chance.random() < 0.05,
        "intent-routing": {
            "enabled": chance.random() < 0.5,
            "intents": {"scan": {"tier": "scans", "words": ["x-ray"]}},
        },
        **({"default-model": chance.choice(MODELS)} if chance.random() < 0.5 else {}),
    }


def random_ask(chance):
    name = chance.choice([None] * 5 + MODELS + ["WARD-A", "Far-X", "ward", "wrad-b", "Scans", "layer1"])
    turns = chance.choices(list(TURNS), k=chance.randint(1, 3))
    return Ask(chance.choice([None] * 4 + TIERS), name, chance.random() < 0.1, turns)


def messages(ask):
    pairs = [
        [{"role": "user", "content": turn}, {"role": "assistant", "content": "Done."}] for turn in ask.turns
    ]
    return [message for pair in pairs for message in pair][:-1]


def by_client(container, ask, context):
    container.client().chat(messages(ask), context)


def by_stream(container, ask, context):
    list(container.client().stream(messages(ask), context))


def by_selected_model(container, ask, context):
    container.selection_strategy().select_model(context).complete(messages(ask))


def by_batch(container, ask, context):
    list(container.client().batch([(messages(ask), context)]))


def by_gateway(container, ask, context):
    async def post():
        transport = httpx.ASGITransport(create_app(container), client=("127.0.0.1", 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            body = {
                "model": ask.tier or ask.name or "auto",
                "messages": messages(ask),
                "user": context.user_id,
            }
            await client.post("/v1/chat/completions", json=body)

    asyncio.run(post())


@pytest.mark.parametrize("way", [by_client, by_stream, by_selected_model, by_batch, by_gateway])
@pytest.mark.parametrize("seed", range(2))
def test_no_prompt_leaves_unless_chosen_and_explain_predicts_each_answer(serve, clock, way, seed):
    chance, down, asked, told = random.Random(f"{way.__name__}{seed}"), set(), [], []

    def act(request):
        asked.append(model := request.body["model"])
        if model in CLOUD and PHONE in str(request.body):
            told.append(model)
        return faults.error(chance.choice([400, 503])) if model in down else faults.answer("Done.")

    near, far, file = serve().always(act), serve().always(act), Path("application.yml")

    moments = count(1)

    def save(text):
        file.write_text(text)
        os.utime(file, (next(moments),) * 2)
        clock.advance(2)

    save(yaml.safe_dump(config := random_config(chance, near, far)))
    container, earlier, left, stayed = create_container(clock=clock), {}, 0, 0
    container.registry()
    for _ in range(12):
        save(yaml.safe_dump(edit := random_config(chance, near, far), sort_keys=False))
        container.registry().snapshot()
        if refused := container.registry().reload_error:
            assert "'default-model' was set" in refused
        text = yaml.safe_dump(config := config if refused else edit, sort_keys=False)
        if config["local-only"]:  # A save that stops short of a guard changes nothing.
            save(text.rpartition("\nlocal-only")[0])
        for _ in range(12):
            ask = random_ask(chance)
            if way is by_gateway:
                known = (ask.name or "auto").lower() in (*MODELS, *TIERS, "auto")
                ask = Ask(ask.tier, ask.name if known and not ask.tier else None, False, ask.turns)
            fields = {"tier": ask.tier, "preferred_model": ask.name, "local_only": ask.local_only}
            context = ExecutionContext(**fields, user_id=str(chance.random()), metadata=dict(earlier))
            (
                down.clear(),
                down.update(chance.sample(MODELS, chance.randint(0, 5))),
                asked.clear(),
                told.clear(),
            )
            explained = container.explainer().explain(context, messages(ask)).candidates
            usable = [each.model_id for each in explained if each.verdict != "passed_over"]
            try:
                way(container, ask, context)
            except RegistryError:
                # Without the prompt, select_model may find nothing where routing would.
                usable = usable if asked or way is not by_selected_model else []
            assert set(asked) & set(CLOUD) <= may_leave_for(config, ask), (ask, text)
            tier = config["tiers"].get(ask.tier) or config.get(ask.tier) or {"identifiers": "off"}
            assert not told or tier["identifiers"] == "off", (ask, text)
            if tier["identifiers"] == "keep-local" and PHONE in str(ask.turns):
                assert not set(asked) & set(CLOUD), (ask, text)
            answered = [model for model in asked if model not in down]
            assert answered == [model for model in usable if model not in down][:1], (ask, text)
            tried = list(asked)
            left, stayed = left + bool(set(asked) & set(CLOUD)), stayed + (not may_leave_for(config, ask))
            if asked and way is by_client:  # A cached answer from afar is none for a local-only request.
                with suppress(RegistryError):
                    again = container.client().chat(
                        messages(ask), replace(context, local_only=True, metadata={})
                    )
                    assert again.metadata["selectedModelId"] not in CLOUD and set(asked[len(tried) :]) <= set(
                        LOCAL
                    )
            earlier = json.loads(json.dumps(context.metadata))
    container.release()
    assert left > 20 and stayed > 20
