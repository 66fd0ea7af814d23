"""What each threshold would do to a set of scored outcomes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from registry.routing.tuning import Scored


class Point(NamedTuple):
    """Shares of all prompts, with the lowest scores kept on the weak model."""

    kept: float
    harmed: float
    right: float


def curve(ranked: Sequence[Scored]) -> list[Point]:
    """Point n keeps the first n rows of `ranked`, which runs from the lowest score up."""
    rows, total = [row for _, row in ranked], len(ranked)
    harmed = accumulate((row.harmed_if_kept for row in rows), initial=0)
    right = accumulate(
        (row.weak_ok - row.strong_ok for row in rows), initial=sum(row.strong_ok for row in rows)
    )
    return [
        Point(n / total, h / total, r / total) for n, (h, r) in enumerate(zip(harmed, right, strict=True))
    ]


def apgr(points: Sequence[Point]) -> float | None:
    """RouteLLM's average share of the accuracy gap recovered, over tenths. 0.5 is random."""
    strong, weak = points[0].right, points[-1].right
    if strong <= weak:
        return None
    tenths = [points[round((len(points) - 1) * tenth / 10)].right for tenth in range(11)]
    return (sum((right - weak) / (strong - weak) for right in tenths) - 0.5) / 10
