"""How long a person waits behind a batch, and what pacing costs the batch.

python -m tests.benchmarks.waiting [--only ollama|stand-ins]

The first part needs `ollama` on PATH, and a folder with smollm2:135m in MODELREG_TEST_OLLAMA_MODELS.
"""

import argparse
import asyncio
import heapq
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from threading import Lock

from registry import ExecutionContext, create_container
from registry.testing import FaultServer, faults
from tests.benchmarks.affinity_client import MODEL
from tests.benchmarks.environments import program, versions
from tests.benchmarks.pages import machine, table
from tests.benchmarks.processes import ROOT, CouldNotRun, check, running
from tests.benchmarks.waiting_client import RESULTS, ROWS
from tests.fleet import chain
from tests.ollama_server import OllamaServer

IDLE, UNPACED, PACED, LITELLM = "none", "8 calls at once", "`modelreg batch`", "LiteLLM's Router, 8 at once"
QUESTIONS = 60
SECONDS_A_QUESTION_AND_TOKEN = 0.02
"""A question comes about once for each answer of the batch."""
TOPICS = ("rivers", "bridges", "vaccines", "chess", "bread", "volcanoes", "railways")

LENGTHS = (5, 10, 20, 400)
SECONDS_A_PROMPT, SECONDS_A_TOKEN = 0.02, 0.003
CEILING = 64


def client_command(subject, role, tokens):
    python, library = (program("litellm"), "litellm") if subject == LITELLM else (sys.executable, "modelreg")
    return [python, "-P", Path(__file__).with_name("waiting_client.py"), library, role, tokens]


def batch_command(subject, tokens):
    if subject != PACED:
        return client_command(subject, "batch", tokens)
    return [sys.executable, "-m", "registry", "batch", ROWS, "-o", RESULTS, "--max-tokens", tokens]


def printed_line(process):
    if not (line := process.stdout.readline()):
        raise CouldNotRun(process.output())
    return line


def start_batch(command, start, folder):
    """Returns as its first calls leave, which is when it has made its results file."""
    prompts = (f"Write a long essay, number {n}, on {TOPICS[n % len(TOPICS)]}." for n in range(2000))
    (folder / ROWS).write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    process = start(command, folder)
    while not (folder / RESULTS).exists():
        check(process.poll() is None, process.output())
        time.sleep(0.01)
    return process


def tokens_a_second(results, until):
    """From the first answer to the last, so that a part of an answer counts at neither end."""
    answers = []
    with results.open() as lines:
        while not until.done():
            answers += [(time.perf_counter(), json.loads(line)) for line in lines]
            time.sleep(0.01)
    check(len(answers) > 2, "the batch had too few answers")
    check(all(row["usage"] for _, row in answers), "a row of the batch failed")
    return sum(row["usage"]["output_tokens"] for _, row in answers[1:]) / (answers[-1][0] - answers[0][0])


def behind(subject, moments, tokens):
    """A person's waits, and the batch's throughput. The server is new, since an ended batch may hang it."""
    with ExitStack() as stack:
        stack.callback((server := OllamaServer(os.environ["MODELREG_TEST_OLLAMA_MODELS"])).kill)
        versions["Ollama"] = server.wait_until_ready().json()["version"]
        variables = {"MODELREG_MODEL": MODEL, "OLLAMA_HOST": server.url, "OLLAMA_API_BASE": server.url}
        person_folder, batch_folder = (Path(stack.enter_context(TemporaryDirectory())) for _ in range(2))
        reader = stack.enter_context(ThreadPoolExecutor(1))

        def start(command, folder, stdout=None):
            return stack.enter_context(running(command, folder, stdout, PYTHONPATH=str(ROOT), **variables))

        person = start(client_command(subject, "person", 1), person_folder, subprocess.PIPE)
        printed_line(person)
        batch = subject != IDLE and start_batch(batch_command(subject, tokens), start, batch_folder)
        print(json.dumps(moments), file=person.stdin, flush=True)
        waits = reader.submit(printed_line, person)
        if not batch:
            return json.loads(waits.result()), None
        throughput = tokens_a_second(batch_folder / RESULTS, until=waits)
        check(batch.poll() is None, f"the batch ended early: {batch.output()}")
        return json.loads(waits.result()), throughput


def on_ollama(tokens):
    """Each subject is asked at the same random moments, from the batch's start."""
    os.environ["OLLAMA_NUM_PARALLEL"] = "1"
    chance = random.Random(1)
    moments = [(n + chance.random()) * tokens * SECONDS_A_QUESTION_AND_TOKEN for n in range(QUESTIONS)]
    results = {
        subject: behind(subject, moments[:10] if subject == IDLE else moments, tokens)
        for subject in (IDLE, UNPACED, PACED, LITELLM)
    }
    p95 = {subject: quantiles(waits, n=20, method="inclusive")[-1] for subject, (waits, _) in results.items()}
    rows = [
        (
            subject,
            str(len(waits)),
            *(f"{each:.2f} s" for each in (median(waits), p95[subject], max(waits))),
            f"{p95[subject] / p95[PACED]:.1f}x" if throughput else "",
            f"{throughput:.1f} ({throughput / results[UNPACED][1]:.0%})" if throughput else "",
        )
        for subject, (waits, throughput) in results.items()
    ]
    heads = (
        "batch",
        "questions",
        "first token, median",
        "p95",
        "longest",
        "p95 against ours",
        "tokens a second",
    )
    return table(heads, rows)


def on_stand_in(slots, rows_a_slot, provider, concurrency, priority):
    """A batch's seconds, and its usual number of calls at a server that takes them in order."""
    lengths = list(LENGTHS) * (slots * rows_a_slot // len(LENGTHS))
    random.Random(1).shuffle(lengths)
    lock, free_at, ends, at_server = Lock(), [0.0] * slots, [], []

    def answer(request):
        tokens = int(request.body["messages"][-1]["content"])
        with lock:
            now = time.perf_counter()
            end = max(free_at[0], now) + SECONDS_A_PROMPT + tokens * SECONDS_A_TOKEN
            heapq.heapreplace(free_at, end)
            ends[:] = [each for each in (*ends, end) if each > now]
            at_server.append(len(ends))
        return faults.answer(usage=(30, tokens), delay=end - now)

    async def timed(server):
        container = create_container(settings=chain(server, provider=provider, state="memory"))
        async with container.async_client() as client:
            await client.chat("1")  # It imports the transport.
            began, context = time.perf_counter(), ExecutionContext(priority=priority)
            async for each in client.batch(
                map(str, lengths), context, concurrency=concurrency, in_order=False
            ):
                check(each.reply, str(each.error))
            return time.perf_counter() - began

    with FaultServer(models=["a"]) as server:
        return asyncio.run(timed(server.always(answer))), median(at_server)


def on_stand_ins(rows_a_slot):
    """All runs go at once, since they mostly sleep."""
    sizes, providers = (4, 32), ("ollama", "vllm")
    with ProcessPoolExecutor(len(sizes) * (len(providers) + 2)) as pool:

        def run(slots, *how):
            return pool.submit(on_stand_in, slots, rows_a_slot, *how)

        fixed = {slots: [run(slots, "vllm", n, "interactive") for n in (slots, CEILING)] for slots in sizes}
        paced = {
            (slots, name): run(slots, name, CEILING, "background") for slots in sizes for name in providers
        }
    rows = []
    for (slots, provider), outcome in paced.items():
        (seconds, at_server), best = outcome.result(), min(each.result()[0] for each in fixed[slots])
        rows.append((str(slots), provider, f"{at_server:.0f} of {CEILING}", f"{best / seconds:.0%}"))
    return table(("slots", "provider", "calls at the server", "throughput against the best fixed"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("ollama", "stand-ins"))
    parser.add_argument("--tokens", type=int, default=96, help="in each answer of a batch on Ollama")
    parser.add_argument("--rows", type=int, default=100, help="for each slot of a stand-in")
    options = parser.parse_args()
    if options.only != "stand-ins":
        print(on_ollama(options.tokens), versions, "", sep="\n", flush=True)
    if options.only != "ollama":
        print(on_stand_ins(options.rows))
    print(machine())


if __name__ == "__main__":
    main()
