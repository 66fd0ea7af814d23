"""Holds conversations through one library, and prints each follow-up's seconds and whether it came home.

It runs in that library's own environment, so it imports nothing of the tests.
"""

import asyncio
import json
import sys
import time

MODEL = "smollm2:135m"
OPTIONS = {"max_tokens": 4, "temperature": 0}


def modelreg(servers):
    from registry import create_container

    settings = {"layer1": MODEL, "runtimes": {"ollama": {"base-url": servers}}, "state": "memory"}
    client = create_container(settings=settings).async_client()

    async def ask(_number, messages):
        reply = await client.chat(messages, **OPTIONS)
        return reply.text, reply.attempts[-1].server

    return ask


def by_hand(servers):
    each = [modelreg([server]) for server in servers]
    return lambda number, messages: each[number % len(each)](number, messages)


def litellm(servers, sessions=False):
    from litellm import Router

    deployments = [
        {"model_name": "pool", "litellm_params": {"model": f"ollama_chat/{MODEL}", "api_base": server}}
        for server in servers
    ]
    router = Router(deployments, optional_pre_call_checks=["session_affinity"] if sessions else None)

    async def ask(number, messages):
        session = {"metadata": {"session_id": str(number)}} if sessions else {}
        reply = await router.acompletion("pool", messages, **OPTIONS, **session)
        return reply.choices[0].message.content, reply._hidden_params["model_id"]

    return ask


SUBJECTS = {
    "modelreg": modelreg,
    "by hand": by_hand,
    "litellm": litellm,
    "litellm sessions": lambda servers: litellm(servers, sessions=True),
}


async def main(subject, servers, openings, at_once):
    ask, results = SUBJECTS[subject](servers), []
    numbered = list(enumerate(openings))
    for start in range(0, len(numbered), at_once):
        group = [(n, opening, await ask(n, opening)) for n, opening in numbered[start : start + at_once]]
        for number, opening, (text, home) in group:
            turns = [{"role": "assistant", "content": text}, {"role": "user", "content": "And the next?"}]
            began = time.perf_counter()
            _, server = await ask(number, [*opening, *turns])
            results.append((time.perf_counter() - began, server == home))
    print(json.dumps(results))


if __name__ == "__main__":
    asyncio.run(main(**json.load(sys.stdin)))
