"""The cache's storage, on each kind of store."""

import asyncio
import random
from types import SimpleNamespace

from registry.advisors.cache.entries import Entries
from registry.stores.cache import ENTRY_BYTES

NOW = 1_800_000_000.0
ROOMY = 10**6


def test_entries_are_read_until_they_expire(store):
    store.cache.write({b"a": b"\x00\xff", b"b": b"2"}, NOW, 60, ROOMY)
    store.cache.write({b"b": b"3"}, NOW, 120, ROOMY)
    assert store.cache.read([b"x", b"a", b"y", b"b"], NOW + 59) == [None, b"\x00\xff", None, b"3"]
    assert store.cache.read([b"a", b"b"], NOW + 60) == [None, b"3"]
    store.cache.write({b"c": b"4"}, NOW + 61, 60, ROOMY)
    assert store.cache.clear() == 2
    assert store.cache.read([b"b", b"c"], NOW) == [None, None]


def test_the_size_limit_holds_and_those_that_expire_first_go_first(store):
    draw, limit, expected = random.Random(1), 3000, {}
    keys = [bytes([number]) for number in range(12)]
    for step in range(150):
        key, content = draw.choice(keys), b"x" * draw.choice([1, 300, 900, 5000])
        store.cache.write({key: content}, NOW + step, 3600, limit)
        if len(content) < limit:
            expected.pop(key, None)
            expected[key] = content
        while sum(len(each) + ENTRY_BYTES for each in expected.values()) > limit:
            del expected[next(iter(expected))]
        assert store.cache.read(keys, NOW + step) == [expected.get(each) for each in keys]


def test_many_entries_go_in_and_out_at_once(store):
    entries = {str(number).encode(): str(number).encode() for number in range(1100)}
    store.cache.write(entries, NOW, 60, ROOMY)
    assert store.cache.read(list(entries), NOW) == list(entries.values())
    assert store.cache.clear() == 1100


def test_calls_that_wait_share_one_read_and_each_gets_its_own_entry(store):
    def read(keys, now):
        trips.append(len(keys))
        return store.cache.read(keys, now)

    async def query(function, *args):
        await asyncio.sleep(0)
        return function(*args)

    async def read_together():
        driver = SimpleNamespace(query=query)
        return await asyncio.gather(*(entries.read([key], driver) for key in (b"a", b"x", b"b", b"a")))

    trips, remote = [], SimpleNamespace(read=read, read_at_once=lambda key, now: None)
    entries = Entries(remote, SimpleNamespace(now=lambda: NOW), ROOMY)
    store.cache.write({b"a": b"1", b"b": b"2"}, NOW, 60, ROOMY)
    assert (asyncio.run(read_together()), trips) == ([[b"1"], [None], [b"2"], [b"1"]], [4])
