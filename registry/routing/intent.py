"""Gives a tier to a request that names none, from the words of its prompt."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from math import inf
from typing import NamedTuple, Protocol

import yaml

from registry.routing.features import both_ends
from registry.settings.schema import IntentSettings

MAX_EASY_LENGTH = 400
"""A longer prompt is no plain question, whatever it starts with."""
_LETTERS_AND_DIGITS = bytes(byte if bytes([byte]).isalnum() else ord(" ") for byte in range(256))


class Intent(NamedTuple):
    """What a prompt asks for, and the tier for that."""

    name: str
    tier: int | str


UNSURE = Intent("unknown", 2)


class IntentClassifier(Protocol):
    """Tells a prompt's intent."""

    def classify(self, prompt: str) -> Intent: ...


@cache
def shipped_intents() -> Mapping[str, IntentSettings]:
    rules = yaml.safe_load(files(__package__).joinpath("intents.yml").read_bytes())
    return {name: IntentSettings(**rule) for name, rule in rules.items()}


class RuleBasedClassifier:
    """Tells a prompt's intent from lists of words."""

    def __init__(self, additions: Mapping[str, IntentSettings]) -> None:
        shipped, nothing = shipped_intents(), IntentSettings()
        rules = []
        for name in {**additions, **shipped}:
            base, added = shipped.get(name, nothing), additions.get(name, nothing)
            rules.append((Intent(name, added.tier or base.tier or UNSURE.tier), (*base.words, *added.words)))
        rules.sort(key=lambda rule: -_difficulty(rule[0].tier))
        self._hardest_first = [intent for intent, _ in rules]
        # Each phrase is filed under one piece of it, and only looked for in a prompt that has that piece.
        self._phrases: dict[str, list[tuple[int, re.Pattern[str]]]] = {}
        for rank, (_, words) in enumerate(rules):
            for phrase in filter(None, (_folded(word).strip() for word in words)):
                piece = max(_ascii_words(phrase), key=len, default=phrase[0])
                self._phrases.setdefault(piece, []).append((rank, _pattern(phrase)))

    def classify(self, prompt: str) -> Intent:
        text = _folded(both_ends(prompt))
        best = unmatched = len(self._hardest_first)
        for piece in self._phrases.keys() & {*_ascii_words(text), *text}:
            for rank, pattern in self._phrases[piece]:
                if rank < best and pattern.search(text):
                    best = rank
        intent = UNSURE if best == unmatched else self._hardest_first[best]
        return UNSURE if intent.name == "question" and len(text) > MAX_EASY_LENGTH else intent


def _difficulty(tier: int | str) -> float:
    """Ranks a tier. A named one is for special work, so its words win over those of the layers."""
    return tier if isinstance(tier, int) else {"layer1": 1, "layer2": 2}.get(tier.lower(), inf)


def _folded(text: str) -> str:
    return text.casefold().replace("’", "'")


def _ascii_words(text: str) -> list[str]:
    return text.encode("ascii", "replace").translate(_LETTERS_AND_DIGITS).decode().split()


def _pattern(phrase: str) -> re.Pattern[str]:
    """Matches a phrase as whole words. In Korean, a particle or an ending may follow."""
    first, *rest = map(re.escape, phrase.split())
    # Checked behind the first word, since `re` searches fastest for a pattern that opens with plain text.
    start = rf"(?<!\w{first})" if phrase[0].isalnum() else ""
    end = "(?![a-z0-9_])" if phrase[-1].isascii() and phrase[-1].isalnum() else ""
    return re.compile(r"\s+".join([first + start, *rest]) + end)
