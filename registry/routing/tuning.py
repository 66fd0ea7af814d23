"""Learns a policy from outcomes, and picks its threshold on rows that it did not learn from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import NamedTuple

from msgspec import Struct, structs

from registry.core.errors import InvalidRequestError
from registry.routing import binomial
from registry.routing.features import as_typed, of_answer, of_prompt
from registry.routing.policy import Kind, Policy
from registry.routing.training import TrainingSet

HELD_OUT_SHARE = 0.3
MOST_HELD_OUT_SHARE = 2 / 3
MIN_TRAINING_ROWS = 50
MIN_ROWS_OF_A_LABEL = 5
FORGIVEN_ROWS = 2
"""The test should allow this many harmed rows. If it allows none, one odd row can leave nothing kept."""


class Outcome(Struct, frozen=True):
    """How a weak and a strong model did on one prompt."""

    prompt: str
    weak_ok: bool
    strong_ok: bool
    weak_answer: str | None = None
    weak_confidence: float | None = None
    weak_model: str | None = None
    strong_model: str | None = None
    weak_cost: float | None = None
    strong_cost: float | None = None
    labels: tuple[str, ...] = ()
    """Its right answer, or each field of that."""

    @property
    def harmed_if_kept(self) -> bool:
        return self.strong_ok and not self.weak_ok


class Scored(NamedTuple):
    """An outcome with a policy's score for it."""

    score: float
    outcome: Outcome


class LabelHarm(Struct, frozen=True):
    """What a policy does to the rows with one recurring label, whether it trained on them or not."""

    label: str
    rows: int
    kept: float
    harmed: float
    lowered_threshold: bool
    """Its harm would else be clearly over the bound."""


class Tuning(NamedTuple):
    """A policy, with the evidence for its threshold."""

    policy: Policy
    max_harm: float
    trained_on: int
    held_out: list[Scored]
    """From the lowest score up."""
    labels: Sequence[LabelHarm] = ()
    """The most harmed first."""

    @property
    def kept(self) -> int:
        """How many of the held-out rows stay on the weak model."""
        return sum(not self.policy.needs_strong(score) for score, _ in self.held_out)

    @property
    def allowed(self) -> int:
        """How many of the held-out rows the test lets be harmed."""
        return binomial.most_allowed(len(self.held_out), self.max_harm)


def tune(outcomes: Sequence[Outcome], kind: Kind, max_harm: float) -> Tuning:
    rows = _distinct(outcomes)
    least = binomial.rows_needed(max_harm)
    if len(rows) < least + MIN_TRAINING_ROWS:
        raise InvalidRequestError(
            f"Too few rows: a bound of {max_harm * 100:g}% needs at least {least + MIN_TRAINING_ROWS:,} "
            f"different prompts, and there are {len(rows):,}. Add rows, or raise --max-harm."
        )
    held = _held_out_count(len(rows), max_harm)
    policy = train(rows[held:], kind)
    held_out = scored(policy, rows[:held])
    threshold = pick_threshold(held_out, max_harm)
    if len(outcomes) > len(rows):
        # A repeat is no evidence of safety, but a common prompt that is harmed is harmed each time.
        threshold = min(threshold, pick_threshold(scored(policy, outcomes), max_harm))
    labelled = _by_label([*held_out, *scored(policy, (row for row in rows[held:] if row.labels))])
    # The policy does best on the rows that it trained on, so the others are also tested alone.
    groups = [*labelled.items(), *_by_label(held_out).items()]
    over = [each for each in groups if _is_clearly_over(each[1], threshold, max_harm, len(labelled))]
    lowered = {name for name, _ in over}
    limits = (_limit(group, max_harm) for name, group in groups if name in lowered)
    policy = structs.replace(policy, threshold=min([threshold, *limits]))
    labels = [_label_harm(name, group, policy, name in lowered) for name, group in labelled.items()]
    labels.sort(key=lambda each: (not each.lowered_threshold, -each.harmed, -each.rows))
    return Tuning(policy, max_harm, len(rows) - held, held_out, labels)


def train(rows: Sequence[Outcome], kind: Kind) -> Policy:
    """A policy with no threshold yet. It reads confidence if most rows have it."""
    confident = [row for row in rows if row.weak_confidence is not None]
    if uses_confidence := kind == "cascade" and len(confident) > len(rows) / 2:
        rows = confident
    features = [
        of_prompt(row.prompt)
        if kind == "router"
        else of_answer(row.prompt, row.weak_answer or "", row.weak_confidence if uses_confidence else None)
        for row in rows
    ]
    training = TrainingSet(features)
    return Policy(
        kind=kind,
        threshold=-1.0,
        uses_confidence=uses_confidence,
        weak=training.fit([row.weak_ok for row in rows]),
        strong=training.fit([row.strong_ok for row in rows]),
    )


def scored(policy: Policy, rows: Iterable[Outcome]) -> list[Scored]:
    """Scores the rows, and sorts them from the lowest score up."""
    pairs = (
        Scored(policy.score(row.prompt, row.weak_answer or "", row.weak_confidence), row) for row in rows
    )
    return sorted(pairs, key=lambda pair: pair.score)


def pick_threshold(held_out: Sequence[Scored], max_harm: float) -> float:
    """The highest threshold that passes an exact binomial test of its harm.

    Harm only grows with the threshold, so testing each in turn needs no correction for their number.
    That is Learn then Test with a fixed sequence (Angelopoulos et al., arXiv 2110.01052).
    """
    allowed = binomial.most_allowed(len(held_out), max_harm)
    harmful = sorted(score for score, outcome in held_out if outcome.harmed_if_kept)
    return harmful[allowed] if allowed < len(harmful) else 1.0


def _by_label(rows: Iterable[Scored]) -> dict[str, list[Scored]]:
    groups = defaultdict(list)
    for row in rows:
        for label in row.outcome.labels:
            groups[label].append(row)
    return {label: group for label, group in groups.items() if len(group) >= MIN_ROWS_OF_A_LABEL}


def _is_clearly_over(rows: Sequence[Scored], threshold: float, max_harm: float, labels: int) -> bool:
    harmed = sum(score < threshold and outcome.harmed_if_kept for score, outcome in rows)
    return binomial.shows_more_than(max_harm, harmed, len(rows), labels)


def _limit(rows: Sequence[Scored], max_harm: float) -> float:
    """The highest threshold at which no more than the share `max_harm` of these rows is harmed."""
    harmful = sorted(score for score, outcome in rows if outcome.harmed_if_kept)
    return next(iter(harmful[int(max_harm * len(rows)) :]), 1.0)


def _label_harm(label: str, rows: Sequence[Scored], policy: Policy, lowered: bool) -> LabelHarm:
    kept = [outcome.harmed_if_kept for score, outcome in rows if not policy.needs_strong(score)]
    return LabelHarm(label, len(rows), len(kept) / len(rows), sum(kept) / len(rows), lowered)


def _held_out_count(rows: int, max_harm: float) -> int:
    """How many rows to hold out. It ignores their grades, since looking would void the bound."""
    most = min(rows * MOST_HELD_OUT_SHARE, rows - MIN_TRAINING_ROWS)
    least, *forgiving = (binomial.rows_needed(max_harm, harmed) for harmed in range(FORGIVEN_ROWS + 1))
    return max(least, round(HELD_OUT_SHARE * rows), *(size for size in forgiving if size <= most))


def _distinct(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """One row for each prompt, shuffled by its hash. A repeat would be learned by heart."""
    first: dict[bytes, Outcome] = {}
    for outcome in outcomes:
        words = " ".join(as_typed(outcome.prompt).casefold().split())
        first.setdefault(sha256(words.encode(errors="replace")).digest(), outcome)
    return [first[digest] for digest in sorted(first)]
