"""Turns text into the numbers that a policy weighs. Words are hashed, so a policy file holds no text."""

from __future__ import annotations

from zlib import crc32


def features(prompt: str, salt: int = 0) -> set[int]:
    return {crc32(word, salt) for word in prompt.lower().encode(errors="replace").split()}


def answer_features(answer: str) -> set[int]:
    return features(answer, 1)
