"""A learned policy: its file, and the score that it gives a prompt or an answer."""

from __future__ import annotations

from itertools import repeat
from math import sqrt
from pathlib import Path
from typing import Literal

import msgspec

from registry.core.errors import ConfigError
from registry.routing.features import answer_features, features

FORMAT = 1
Kind = Literal["router", "cascade"]


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """Tells which requests need the strong model. `modelreg tune` learns one."""

    modelreg_policy: int = FORMAT
    kind: Kind
    """A router reads the prompt. A cascade also reads the weak model's answer and confidence."""
    weak_model: str | None = None
    strong_model: str | None = None
    threshold: float
    bias: float = 0.0
    confidence_weight: float = 0.0
    weights: dict[int, float]

    @property
    def uses_confidence(self) -> bool:
        return self.confidence_weight != 0

    def score(self, prompt: str, answer: str = "", confidence: float | None = None) -> float:
        """Higher where the strong model is needed more."""
        score = self.bias + self._weigh(features(prompt))
        if self.kind == "cascade":
            score += self._weigh(answer_features(answer)) + self.confidence_weight * (confidence or 0)
        return max(score, self.threshold) if self.uses_confidence and confidence is None else score

    def needs_strong(self, score: float) -> bool:
        return score >= self.threshold

    def refusal(self, kind: Kind, weak_model: str | None, strong_model: str | None) -> str | None:
        """Why this policy can't serve as `kind` between these models, if it can't."""
        if kind != self.kind:
            place = "`routing.policy`" if self.kind == "router" else "a tier's `escalate.policy`"
            return f"it is a {self.kind}, which belongs in {place}"
        for role, tuned, used in (
            ("weak", self.weak_model, weak_model),
            ("strong", self.strong_model, strong_model),
        ):
            if tuned is not None and tuned != used:
                return (
                    f"it was tuned with {tuned} as the {role} model, so its bound does not hold for {used}. "
                    "Run `modelreg compare` and `modelreg tune` again"
                )
        return None

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.encode(self) + b"\n")

    def _weigh(self, found: set[int]) -> float:
        return sum(map(self.weights.get, found, repeat(0.0))) / sqrt(len(found) or 1)


class _Header(msgspec.Struct):
    modelreg_policy: int


def load_policy(path: str | Path) -> Policy:
    """Reads a file that `modelreg tune` wrote."""
    try:
        text = Path(path).read_text("utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Header).modelreg_policy) != FORMAT:
            raise ConfigError(
                f"The policy {path} has format {version}, and this modelreg reads format {FORMAT}"
            )
        return msgspec.json.decode(text, type=Policy)
    except OSError as error:
        raise ConfigError(f"The policy {path} can't be read: {error.strerror}") from None
    except (UnicodeError, msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not a policy from `modelreg tune`: {error}") from None
