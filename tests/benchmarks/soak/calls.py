"""Each kind of call, sync and async. One returns whether its answer was right, or `None` if it left early."""

import asyncio
import logging
import random

from pydantic import BaseModel

from tests.benchmarks.availability import ANSWER
from tests.benchmarks.soak.stub import PLANTED


class Staging(BaseModel):
    stage: str


def double(number: int) -> int:
    """Twice the number."""
    return 2 * number


def email(name):
    return f"{name}.{PLANTED}@example.org"


def prompt(context):
    return f"{context.request_id} for {email('jane')}"


def logged(reply):
    """Few calls fail outright, so the errors that they survive are searched with the log too."""
    for attempt in reply.attempts:
        if attempt.error:
            logging.warning(attempt.error)
    return reply


def whole(client, context):
    return logged(client.chat(prompt(context), context)).text == ANSWER


def streamed(client, context):
    with client.stream(prompt(context), context) as stream:
        return "".join(stream) == stream.reply.text == ANSWER


def left(client, context):
    with client.stream(prompt(context), context) as stream:
        next(iter(stream))


def forgotten(client, context):
    next(iter(client.stream(prompt(context), context)))


def tools(client, context):
    return client.run_tools(prompt(context), context, tools=[double]).text == ANSWER


def streamed_tools(client, context):
    with client.stream_tools(prompt(context), context, tools=[double]) as stream:
        return "".join(stream) == ANSWER


def repeated(client, context):
    """Once masked, the two requests are the same. Each must still get its own address back."""
    emails = [email("ann"), email("bob")]
    return [client.chat(f"{context.request_id} echo {each}", context).text for each in emails] == emails


def output(client, context):
    return client.chat(f"{prompt(context)} staging", context, output=Staging).output.stage == "T2"


def embedded(client, context):
    return client.embed([prompt(context), "four"], context).vectors[1] == [4, 1, 1]


async def async_whole(client, context):
    return logged(await client.chat(prompt(context), context)).text == ANSWER


async def async_streamed(client, context):
    async with client.stream(prompt(context), context) as stream:
        return "".join([text async for text in stream]) == stream.reply.text == ANSWER


async def async_left(client, context):
    async with client.stream(prompt(context), context) as stream:
        await anext(aiter(stream))


async def async_forgotten(client, context):
    await anext(aiter(client.stream(prompt(context), context)))


async def async_tools(client, context):
    return (await client.run_tools(prompt(context), context, tools=[double])).text == ANSWER


async def async_streamed_tools(client, context):
    async with client.stream_tools(prompt(context), context, tools=[double]) as stream:
        return "".join([text async for text in stream]) == ANSWER


async def async_repeated(client, context):
    """As `repeated`, but at the same time."""
    emails = [email("ann"), email("bob")]
    calls = [client.chat(f"{context.request_id} echo {each}", context) for each in emails]
    replies = await asyncio.gather(*calls, return_exceptions=True)
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return [reply.text for reply in replies] == emails


async def async_output(client, context):
    return (await client.chat(f"{prompt(context)} staging", context, output=Staging)).output.stage == "T2"


async def async_embedded(client, context):
    return (await client.embed([prompt(context), "four"], context)).vectors[1] == [4, 1, 1]


async def cancelled(client, context):
    call = random.choice(
        [async_whole, async_streamed, async_tools, async_streamed_tools, async_repeated, async_embedded]
    )
    try:
        return await asyncio.wait_for(call(client, context), random.uniform(0, 0.015))
    except TimeoutError:
        return None


SYNC = [whole, streamed, left, forgotten, tools, streamed_tools, repeated, output, embedded]
ASYNC = [
    async_whole,
    async_streamed,
    async_left,
    async_forgotten,
    async_tools,
    async_streamed_tools,
    async_repeated,
    async_output,
    async_embedded,
    cancelled,
]
