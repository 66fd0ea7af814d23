"""Fits a policy's logistic models. Plain Python is quick enough, so tuning needs no extra."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from math import log, sqrt
from operator import mul
from random import Random
from statistics import fmean

from registry.routing.features import Features
from registry.routing.policy import Predictor, logistic

MIN_ROWS_OF_A_WORD = 5
"""A rarer word teaches nothing, and its hash could tell that a name was in the prompts."""
MAX_WORDS = 20_000
_PASSES = 8
_WORD_VARIANCE = 0.38
"""The prior variance of a word's weight, before it is scaled by the word's rarity and the number of rows."""
_MEASURE_VARIANCE = 0.06
"""The same for a measure, in units of its standard deviation."""
_BIAS_VARIANCE = 0.5


class TrainingSet:
    """The features of the training rows, prepared once for both models."""

    def __init__(self, rows: Sequence[Features]) -> None:
        counts = Counter(chain.from_iterable(group for row in rows for group in row.groups))
        common = {word: n for word, n in counts.most_common(MAX_WORDS) if n >= MIN_ROWS_OF_A_WORD}
        variance = _WORD_VARIANCE / sqrt(len(rows))
        self._variances = {word: variance * (1 + log(len(rows) / n)) ** 3 for word, n in common.items()}
        self._groups = [
            [
                ([word for word in group if word in common], 1 / sqrt(len(group)))
                for group in row.groups
                if group
            ]
            for row in rows
        ]
        columns = list(zip(*(row.measures for row in rows), strict=True))
        self._means = [fmean(column) for column in columns]
        self._scales = [_scale(column, mean) for column, mean in zip(columns, self._means, strict=True)]
        self._measures = [self._standardised(row.measures) for row in rows]
        self._steps = [self._step(row) for row in range(len(rows))]

    def fit(self, right: Sequence[bool]) -> Predictor:
        """L2-regularised logistic regression, by dual coordinate ascent (Shalev-Shwartz and Zhang, 2013)."""
        variances = self._variances
        words, measures, bias = dict.fromkeys(variances, 0.0), [0.0] * len(self._means), 0.0
        residuals, order, random = [0.0] * len(right), list(range(len(right))), Random(0)
        for _ in range(_PASSES):
            random.shuffle(order)
            for row in order:
                groups, values = self._groups[row], self._measures[row]
                logit = bias + sum(map(mul, measures, values))
                logit += sum(scale * sum(map(words.__getitem__, group)) for group, scale in groups)
                change = (right[row] - logistic(logit) - residuals[row]) * self._steps[row]
                residuals[row] += change
                bias += change * _BIAS_VARIANCE
                measures = [weight + change * value for weight, value in zip(measures, values, strict=True)]
                for group, scale in groups:
                    for word in group:
                        words[word] += change * scale * variances[word]
        measures = list(map(mul, measures, self._scales))
        return Predictor(
            bias - sum(map(mul, measures, self._means)),
            tuple(measures),
            {word: rounded for word in sorted(words) if (rounded := round(words[word], 2))},
        )

    def _standardised(self, measures: Sequence[float]) -> list[float]:
        triples = zip(measures, self._means, self._scales, strict=True)
        return [(measure - mean) * scale for measure, mean, scale in triples]

    def _step(self, row: int) -> float:
        """The largest step that can't overshoot, since the logistic curve's slope is at most a quarter."""
        words = sum(
            scale**2 * sum(map(self._variances.__getitem__, group)) for group, scale in self._groups[row]
        )
        return 1 / (1 + (_BIAS_VARIANCE + words + sum(value**2 for value in self._measures[row])) / 4)


def _scale(column: Sequence[float], mean: float) -> float:
    variance = fmean((value - mean) ** 2 for value in column)
    return sqrt(_MEASURE_VARIANCE / variance) if variance > 1e-12 else 0.0
