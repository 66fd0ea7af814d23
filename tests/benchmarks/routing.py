"""Learned policies and the keyword rules, on RouteLLM's public outcomes. It takes about five minutes.

python -m tests.benchmarks.routing [FOLDER]

FOLDER holds outcomes-mmlu.jsonl.gz and outcomes-gsm8k.jsonl.gz, with rows as `modelreg tune` reads them.
"""

import gzip
import json
import random
import sys
import time
from hashlib import sha256
from pathlib import Path
from statistics import mean, median, stdev
from tempfile import TemporaryDirectory
from timeit import Timer

from click.testing import CliRunner
from msgspec.structs import replace

from registry.cli.tune import command
from registry.routing.curve import apgr, curve
from registry.routing.intent import RuleBasedClassifier
from registry.routing.tuning import Outcome, Scored, scored, tune

ROOT = Path(__file__).parents[2]
MAX_HARM, FOLDS, RESAMPLES, RESAMPLED_ROWS = 0.05, 10, 500, 480


def read(folder, name):
    with gzip.open(folder / f"outcomes-{name}.jsonl.gz") as file:
        return [Outcome(**json.loads(line)) for line in file]


def is_reserved(row):
    """Choose features and constants on the other rows alone, or the figures of these mean nothing."""
    return sha256(b"dev" + row.prompt.encode()).digest()[0] % 2 == 1


def unseen(rows, kind):
    """Each row scored by a policy that was tuned without it, and whether that policy kept it."""
    rows = random.Random(0).sample(rows, len(rows))
    for fold in range(FOLDS):
        tuning = tune([row for n, row in enumerate(rows) if n % FOLDS != fold], kind, MAX_HARM)
        for pair in scored(tuning.policy, rows[fold::FOLDS]):
            yield pair, not tuning.policy.needs_strong(pair.score)


def ranked(pairs):
    return sorted(pairs, key=lambda pair: pair.score)


def quality(name, pairs, kept=None):
    dice = random.Random(0)
    spread = stdev(apgr(curve(ranked(dice.choices(pairs, k=len(pairs))))) for _ in range(100))
    shares = "- | -"
    if kept:
        harmed = [stays and pair.outcome.harmed_if_kept for pair, stays in zip(pairs, kept, strict=True)]
        shares = f"{mean(kept):.1%} | {mean(harmed):.1%}"
    print(f"| {name} | {apgr(curve(ranked(pairs))):.3f} ± {1.96 * spread:.3f} | {shares} |")


def broken_bounds(rows, kind):
    """Tunes anew on each resample. The rows are the population, so each policy's true harm is known."""
    dice, broken = random.Random(0), 0

    def numbered(row):
        """Makes each draw a different prompt with the same score, since a policy reads digits as 0."""
        return replace(row, prompt=f"{dice.randrange(10**8, 10**9)} {row.prompt}")

    harmful = [numbered(row) for row in rows if row.harmed_if_kept]
    for _ in range(RESAMPLES):
        policy = tune(list(map(numbered, dice.choices(rows, k=RESAMPLED_ROWS))), kind, MAX_HARM).policy
        harmed = sum(not policy.needs_strong(score) for score, _ in scored(policy, harmful))
        broken += harmed / len(rows) > MAX_HARM
    return broken


def microseconds(function, texts):
    """Each text once a round, so that none is warm in the processor's cache."""
    timer = Timer(lambda: [function(text) for text in texts], timer=time.process_time)
    return median(timer.repeat(9, 1)) / len(texts) * 1e6


def tuning_seconds(folder):
    with TemporaryDirectory() as scratch:
        source = Path(scratch, "outcomes.jsonl")
        source.write_bytes(gzip.decompress((folder / "outcomes-mmlu.jsonl.gz").read_bytes()))
        started = time.process_time()
        result = CliRunner().invoke(command, [str(source), "-o", f"{scratch}/policy.json"])
        assert result.exit_code == 0, result.output
        return time.process_time() - started, Path(scratch, "policy.json").stat().st_size


def main(folder):
    if not (folder / "outcomes-mmlu.jsonl.gz").exists():
        return print(f"Skipped: {folder} does not hold the public outcomes.")
    mmlu, gsm8k, rules = read(folder, "mmlu"), read(folder, "gsm8k"), RuleBasedClassifier({})
    print("| method | APGR | kept | harmed |\n| --- | --- | --- | --- |")
    sets = (("MMLU", mmlu, "router"), ("GSM8K", gsm8k, "cascade"))
    for name, rows, kind in sets:
        reserved = list(filter(is_reserved, random.Random(0).sample(rows, len(rows))))
        quality(f"{name}, keyword rules", [Scored(rules.classify(row.prompt).tier, row) for row in reserved])
        every = list(unseen(rows, kind))
        quality(
            f"{name}, {kind}", *zip(*(each for each in every if is_reserved(each[0].outcome)), strict=True)
        )
        quality(f"{name}, {kind}, development rows too", *zip(*every, strict=True))
    seconds, size = tuning_seconds(folder)
    print(f"tune took {seconds:.1f} s of CPU for {len(mmlu):,} rows, and wrote {size / 1000:.0f} kB.\n")

    cases = map(json.loads, (ROOT / "tests/routing/intent_prompts.jsonl").read_text("utf-8").splitlines())
    korean, dice = [case["prompt"] for case in cases if case["language"] == "ko"], random.Random(0)
    texts = {
        "English": [row.prompt[:500] for row in mmlu if len(row.prompt) >= 500][:500],
        "Korean": [" ".join(dice.sample(korean, 50))[:500] for _ in range(500)],
    }
    router, cascade = tune(mmlu, "router", MAX_HARM).policy, tune(gsm8k, "cascade", MAX_HARM).policy
    for name, function in (
        ("keyword rules", rules.classify),
        ("router", router.score),
        ("cascade, with an answer of 300", lambda text: cascade.score(text, text[200:])),
    ):
        times = ", ".join(
            f"{language} {microseconds(function, each):.0f} µs" for language, each in texts.items()
        )
        print(f"500 characters, {name}: {times}")
    for name, rows, kind in sets:
        print(f"{name}: the bound broke in {broken_bounds(rows, kind)} of {RESAMPLES} resamples.")
    return None


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else ROOT.parent / "shared/data")
