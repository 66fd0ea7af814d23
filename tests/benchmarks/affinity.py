"""Times follow-up turns on three real Ollama servers: python -m tests.benchmarks.affinity

It needs `ollama` on PATH, and a folder with smollm2:135m in MODELREG_TEST_OLLAMA_MODELS.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import mean

import httpx

from tests.benchmarks.affinity_client import MODEL
from tests.benchmarks.environments import program, versions
from tests.benchmarks.pages import table
from tests.benchmarks.processes import _QUIET, ROOT
from tests.ollama_server import OllamaServer

TITLES = {
    "modelreg": "modelreg",
    "by hand": "pinned by hand",
    "litellm": "LiteLLM's Router, on its defaults",
    "litellm sessions": "LiteLLM with `session_affinity` and a `session_id`",
}
NOTE = "ward night doctor blood test normal pain left right given today stable"


def opening(dice, words=580):
    """About 600 tokens by default, that no server has seen, after a system prompt that all share."""
    notes = " ".join(dice.choices(NOTE.split(), k=words))
    return [
        {"role": "system", "content": "You summarise notes."},
        {"role": "user", "content": f"Notes {dice.random()}: {notes}. What is the first word?"},
    ]


def measure(subject, servers, conversations, at_once, untimed):
    dice = random.Random()
    openings = [opening(dice, 5) for _ in range(untimed)] + [opening(dice) for _ in range(conversations)]
    job = {"subject": subject, "servers": servers, "openings": openings, "at_once": at_once}
    done = subprocess.run(
        [
            program("litellm") if subject.startswith("litellm") else sys.executable,
            "-P",
            Path(__file__).with_name("affinity_client.py"),
        ],
        input=json.dumps(job).encode(),
        stdout=subprocess.PIPE,
        env={**_QUIET, "PYTHONPATH": str(ROOT), "OLLAMA_HOST": servers[0], "OLLAMA_API_BASE": servers[0]},
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])[untimed:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="of three conversations for each subject")
    parser.add_argument("--interleaved", action="store_true", help="open all three before any follows up")
    parser.add_argument("--cold", action="store_true", help="without nine short, untimed conversations first")
    parser.add_argument("--slots", default="1", help="OLLAMA_NUM_PARALLEL, whose default is 1")
    options = parser.parse_args()
    os.environ["OLLAMA_NUM_PARALLEL"] = options.slots
    results = {subject: [] for subject in TITLES}
    with ExitStack() as stack:
        servers = []
        for _ in range(3):
            stack.callback((server := OllamaServer(os.environ["MODELREG_TEST_OLLAMA_MODELS"])).kill)
            server.wait_until_ready()
            load = {
                "model": MODEL,
                "messages": [{"role": "user", "content": "Hi"}],
                "options": {"num_predict": 1},
            }
            httpx.post(f"{server.url}/api/chat", json=load, timeout=300).raise_for_status()
            servers.append(server.url)
        # By turns, so that a busy machine slows all subjects alike.
        for _ in range(options.rounds):
            for subject, found in results.items():
                found += measure(
                    subject, servers, 3, 3 if options.interleaved else 1, 0 if options.cold else 9
                )
    seconds = {subject: mean(each for each, _ in found) for subject, found in results.items()}
    rows = [
        (
            TITLES[subject],
            f"{sum(home for _, home in found)} of {len(found)}",
            f"{seconds[subject]:.2f} s",
            f"{seconds[subject] / seconds['modelreg']:.2f}",
        )
        for subject, found in results.items()
    ]
    print(
        table(("through", "returned to their server", "mean follow-up", "against modelreg"), rows),
        versions,
        sep="\n",
    )


if __name__ == "__main__":
    main()
