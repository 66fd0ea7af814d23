"""The shipped intent rules against model-labelled prompts that they were not written from.

python -m tests.benchmarks.intent_accuracy
"""

import json
from collections import Counter
from pathlib import Path

from registry.routing.intent import RuleBasedClassifier


def main():
    lines = (Path(__file__).parent.parent / "routing/intent_prompts.jsonl").read_text("utf-8").splitlines()
    classifier, tally = RuleBasedClassifier({}), Counter()
    for case in map(json.loads, lines):
        tally[case["language"], case["tier"], classifier.classify(case["prompt"]).tier] += 1
    print("| language | right layer | hard prompts sent to layer 1 | easy prompts sent to layer 2 |")
    print("| --- | --- | --- | --- |")
    for language in ("en", "ko"):
        (easy, raised), (lowered, hard) = (
            [tally[language, label, got] for got in (1, 2)] for label in (1, 2)
        )
        right = f"{easy + hard} of {easy + hard + raised + lowered}"
        print(f"| {language} | {right} | {lowered} of {lowered + hard} | {raised} of {raised + easy} |")


if __name__ == "__main__":
    main()
