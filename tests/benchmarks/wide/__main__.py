"""Times each kind of work at two sizes, and flags what grows faster than its input."""

import argparse
import gc
import sys
import time
from contextlib import closing
from functools import partial

from tests.benchmarks import pages
from tests.benchmarks.processes import Bench
from tests.benchmarks.wide import calls, features, jobs, protocols
from tests.benchmarks.wide.site import Site, cpu_a_run

LINEAR, FLAT = 12, 2
"""The most growth that passes unflagged."""
WAYS = ("sync", "async", "command", "gateway")
MB = 10**6

WORK = {
    calls.history: ("history, 20k → 200k tokens", 20_000, 200_000, LINEAR),
    calls.history_under_budget: ("the same under a budget", 20_000, 200_000, LINEAR),
    features.masked: ("the same with identifiers masked", 20_000, 200_000, LINEAR),
    features.cached: ("the same from the cache", 20_000, 200_000, LINEAR),
    features.pooled: ("the same to a pool", 20_000, 200_000, LINEAR),
    features.hedged: ("the same with a hedge ready", 20_000, 200_000, LINEAR),
    features.escalated: ("the same escalated", 20_000, 200_000, LINEAR),
    features.trimmed: ("the same trimmed", 20_000, 200_000, LINEAR),
    features.through_responses: ("the same as Responses", 20_000, 200_000, LINEAR),
    features.through_messages: ("the same as Messages", 20_000, 200_000, LINEAR),
    calls.agent_history: ("history of 50 → 500 tool calls", 50, 500, LINEAR),
    calls.document: ("PDF, 0.5 → 5 MB", MB // 2, 5 * MB, LINEAR),
    calls.image: ("image, 0.5 → 5 MB", MB // 2, 5 * MB, LINEAR),
    calls.tool_schemas: ("tools as schemas, 10 → 100", 10, 100, LINEAR),
    calls.tool_functions: ("tools as functions, 10 → 100", 10, 100, LINEAR),
    calls.structured: ("structured output, 200 → 2,000 items", 200, 2000, LINEAR),
    calls.structured_in_prose: ("the same inside prose", 200, 2000, LINEAR),
    calls.embeddings: ("embeddings, 96 → 960 texts", 96, 960, LINEAR),
    calls.long_answer: ("answer, 1 → 10 MB", MB, 10 * MB, LINEAR),
    calls.long_stream: ("the same streamed", MB, 10 * MB, LINEAR),
    calls.many_chunks: ("stream, 2,000 → 20,000 chunks", 2000, 20_000, LINEAR),
    jobs.load: ("load, 1,000 → 10,000 models", 1000, 10_000, LINEAR),
    jobs.reload: ("reload, 1,000 → 10,000 models", 1000, 10_000, LINEAR),
    jobs.selection: ("selection, 10 → 10,000 models", 10, 10_000, FLAT),
    jobs.call_among_models: ("a call, 10 → 10,000 models", 10, 10_000, FLAT),
    features.tiers: ("a call, 10 → 1,000 tiers", 10, 1000, FLAT),
    features.advisors: ("a call, 1 → 10 advisors", 1, 10, LINEAR),
    jobs.batch: ("batch, 200 → 2,000 rows", 200, 2000, LINEAR),
    jobs.pipeline: ("pipeline, 20 → 200 steps", 20, 200, LINEAR),
    jobs.usage: ("usage, 10,000 → 100,000 calls", 10_000, 100_000, LINEAR),
}
CODEC_WORK = {
    "encode 20k → 200k tokens": (partial(protocols.encode, stream=False), 20_000),
    "the same, to stream": (partial(protocols.encode, stream=True), 20_000),
    "decode 1 → 10 MB": (protocols.decode_whole, MB),
    "decode 2,000 → 20,000 chunks": (protocols.decode_streamed, 2000),
}


def cell(small, large, limit):
    growth = f"{large / small:.1f}x"
    growth = f"**{growth} too steep**" if large / small > limit else growth
    return f"{pages.number(small * 1000)} → {pages.number(large * 1000)} ({growth})"


def time_ways(bench, work, size):
    gc.collect()  # What earlier rows left behind is not this one's to free.
    with Site(bench) as site:
        runs, times = work(site, size), {}
        after = runs.pop("after", lambda: None)
        for way, run in runs.items():
            times[way] = site.time(way, run)
            after()
        return times


def work_line(bench, work):
    (title, *sizes, limit), start = WORK[work], time.monotonic()
    small, large = (time_ways(bench, work, size) for size in sizes)
    print(f"{work.__name__}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    return [title, *(cell(small[way], large[way], limit) if way in small else "" for way in WAYS)]


def codec_lines():
    def timed(prepare, size):
        return cell(*(cpu_a_run(prepare(n), span=0.08) for n in (size, size * 10)), LINEAR)

    for provider in protocols.PROVIDERS:
        yield [provider, *(timed(partial(prepare, provider), size) for prepare, size in CODEC_WORK.values())]
    yield ["bare msgspec", timed(protocols.bare_encode, 20_000), "", "", ""]


def main():
    names = [*(work.__name__ for work in WORK), "codecs"]
    parser = argparse.ArgumentParser("python -m tests.benchmarks.wide", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the rows to run")
    arguments = parser.parse_args()
    parts = []
    # First, or the garbage collector would charge the codecs for what the other rows leave behind.
    codecs = list(codec_lines()) if "codecs" in arguments.only else []
    with closing(Bench()) as bench:
        if lines := [work_line(bench, work) for work in WORK if work.__name__ in arguments.only]:
            parts.append(pages.table(["work", *WAYS], lines))
    if codecs:
        parts.append(pages.table(["codec", *CODEC_WORK], codecs))
    parts.append(
        "Milliseconds of CPU at each size, and the growth between them. A command's include starting Python. "
        f"Measured on {pages.machine()}."
    )
    print("\n\n".join(parts))


if __name__ == "__main__":
    main()
