"""Gives a tier to a request that names none, from the words of its prompt."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from math import inf
from typing import NamedTuple, Protocol

import yaml

from registry.settings.schema import IntentSettings

MAX_EASY_LENGTH = 400
"""A longer prompt is no plain question, whatever it starts with."""
_READ_AT_EACH_END = 2000
"""Instructions stand before or after a pasted document, so its middle is not read."""


class Intent(NamedTuple):
    """What a prompt asks for, and the tier for that."""

    name: str
    tier: int | str


UNSURE = Intent("unknown", 2)


class IntentClassifier(Protocol):
    """Tells a prompt's intent."""

    def classify(self, prompt: str) -> Intent: ...


def shipped_intents() -> dict[str, IntentSettings]:
    rules = yaml.safe_load(files(__package__).joinpath("intents.yml").read_bytes())
    return {name: IntentSettings(**rule) for name, rule in rules.items()}


class RuleBasedClassifier:
    """Tells a prompt's intent from lists of words."""

    def __init__(self, additions: Mapping[str, IntentSettings]) -> None:
        shipped, nothing = shipped_intents(), IntentSettings()
        rules = []
        for name in {**additions, **shipped}:
            base, added = shipped.get(name, nothing), additions.get(name, nothing)
            if words := (*base.words, *added.words):
                rules.append((Intent(name, added.tier or base.tier or UNSURE.tier), _pattern(words)))
        self._hardest_first = sorted(rules, key=lambda rule: -_difficulty(rule[0].tier))

    def classify(self, prompt: str) -> Intent:
        if len(prompt) > 2 * _READ_AT_EACH_END:
            prompt = f"{prompt[:_READ_AT_EACH_END]}\n{prompt[-_READ_AT_EACH_END:]}"
        text = prompt.casefold().replace("’", "'")
        intent = next((intent for intent, pattern in self._hardest_first if pattern.search(text)), UNSURE)
        return UNSURE if intent.name == "question" and len(text) > MAX_EASY_LENGTH else intent


def _difficulty(tier: int | str) -> float:
    """A named tier is for special work, so its words win over those of the layers."""
    return tier if isinstance(tier, int) else {"layer1": 1, "layer2": 2}.get(tier.lower(), inf)


def _pattern(words: Iterable[str]) -> re.Pattern[str]:
    """Whole words. Korean joins particles and endings to a word, so there only its start must be one."""
    alternatives = []
    for word in filter(None, (word.casefold().strip() for word in words)):
        body = r"\s+".join(map(re.escape, word.split()))
        start = r"(?<!\w)" if word[0].isalnum() else ""
        end = "(?![a-z0-9_])" if word[-1].isascii() and word[-1].isalnum() else ""
        alternatives.append(f"{start}{body}{end}")
    return re.compile("|".join(alternatives) or "(?!)")
