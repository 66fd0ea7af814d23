import asyncio

from registry import create_container


def test_one_of_two_real_servers_is_killed_and_every_stream_is_finished(ollama_pair):
    options = {"max-tokens": 40, "temperature": 0}
    layer = {"model": "smollm2:135m", "stream-recovery": "continue", "local-only": True, "options": options}
    runtimes = {"ollama": {"base-url": [server.url for server in ollama_pair]}}
    client = create_container(
        settings={"layer1": layer, "runtimes": runtimes, "state": "memory"}
    ).async_client()
    flowing = set()

    async def ask(number):
        pieces = []
        async with client.stream(f"Tell a long story about {number + 2} sailors.") as stream:
            async for piece in stream:
                pieces.append(piece)
                flowing.add(number)
                # Each server writes one answer at a time, so the second to flow is on the other server.
                if len(flowing) == 2 and len(pieces) == 2:
                    ollama_pair[0].kill()
        assert "".join(pieces) == stream.reply.text
        return stream.reply

    async def main():
        assert [check.problem for check in await client.warm_up()] == [None, None]
        return await asyncio.gather(*map(ask, range(4)))

    replies = asyncio.run(main())
    assert sorted(reply.attempts[0].server for reply in replies) == sorted([s.url for s in ollama_pair] * 2)
    assert {reply.attempts[-1].server for reply in replies} == {ollama_pair[1].url}
    assert any("streamSeams" in reply.metadata for reply in replies)
    assert all(reply.usage.output_tokens and not reply.usage.estimated for reply in replies)
