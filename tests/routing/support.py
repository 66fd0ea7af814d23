"""Policies with known scores, and outcomes with a known pattern."""

import random

from registry.routing import features
from registry.routing.policy import Policy, Predictor


def write_policy(path, hard_words="prove", kind="router", **fields):
    """It asks for the strong model where one of `hard_words` is in the prompt, or in a cascade's answer."""
    if kind == "router":
        seen = features.of_prompt(hard_words)
        hard = seen.groups[0]
    else:
        seen = features.of_answer("", hard_words, 1.0 if fields.get("uses_confidence") else None)
        hard = seen.groups[2]
    zeros = (0.0,) * len(seen.measures)
    weak, strong = Predictor(3.0, zeros, dict.fromkeys(hard, -100.0)), Predictor(9.0, zeros, {})
    path.write_bytes(Policy(kind=kind, weak=weak, strong=strong, **{"threshold": 0.5, **fields}).encoded())
    return path


def outcomes(count, easy="greet", hard="prove", seed=0):
    """Rows in which the weak model fails most prompts with the word `hard`, and few others."""
    dice = random.Random(seed)
    for _ in range(count):
        is_hard = dice.random() < 0.5
        filler = "".join(dice.choices("bcdfghjklm", k=9))
        weak_ok = dice.random() < (0.2 if is_hard else 0.98)
        yield {"prompt": f"{hard if is_hard else easy} {filler}", "weak_ok": weak_ok, "strong_ok": True}
