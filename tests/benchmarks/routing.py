"""Learned policies and the keyword rules, on RouteLLM's public outcomes. It takes about a minute.

python -m tests.benchmarks.routing [FOLDER]

FOLDER holds outcomes-mmlu.jsonl.gz and outcomes-gsm8k.jsonl.gz, with rows as `modelreg tune` reads them.
"""

import gzip
import json
import random
import sys
import time
from bisect import bisect_left
from pathlib import Path
from statistics import mean, median, stdev
from tempfile import TemporaryDirectory
from timeit import Timer

from click.testing import CliRunner

from registry.cli.tune import command
from registry.routing.curve import apgr, curve
from registry.routing.intent import RuleBasedClassifier
from registry.routing.tuning import Outcome, Scored, pick_threshold, scored, tune

ROOT = Path(__file__).parents[2]
MAX_HARM, FOLDS, RESAMPLES = 0.05, 10, 500


def read(folder, name):
    with gzip.open(folder / f"outcomes-{name}.jsonl.gz") as file:
        return [Outcome(**json.loads(line)) for line in file]


def unseen(rows, kind):
    """Each row scored by a policy that was tuned without it, and whether that policy kept it."""
    rows = random.Random(0).sample(rows, len(rows))
    for fold in range(FOLDS):
        tuning = tune((row for n, row in enumerate(rows) if n % FOLDS != fold), kind, MAX_HARM)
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


def broken_bounds(pairs):
    """The scored rows are the population, so the true harm of each resample's threshold is known."""
    dice, size = random.Random(0), round(0.3 * len(pairs))
    harmful = sorted(score for score, row in pairs if row.harmed_if_kept)
    thresholds = (pick_threshold(dice.choices(pairs, k=size), MAX_HARM) for _ in range(RESAMPLES))
    return sum(bisect_left(harmful, threshold) / len(pairs) > MAX_HARM for threshold in thresholds)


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
    breaks = {}
    for name, rows, kind in (("MMLU", mmlu, "router"), ("GSM8K", gsm8k, "cascade")):
        shuffled = random.Random(0).sample(rows, len(rows))
        quality(f"{name}, keyword rules", [Scored(rules.classify(row.prompt).tier, row) for row in shuffled])
        pairs, kept = zip(*unseen(rows, kind), strict=True)
        quality(f"{name}, {kind}", pairs, kept)
        breaks[name] = broken_bounds(pairs)
    print(f"\nThe bound broke in {breaks} of {RESAMPLES} resamples.")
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
    return None


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else ROOT.parent / "shared/data")
