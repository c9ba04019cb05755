"""Cross-validated scores, as plain numbers that are stored in records."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

MIN_Z_SCORE = 2  # Noise alone exceeds it, in one direction, about once in 40 comparisons.


@dataclass(frozen=True)
class ScoreDifference:
    """The paired difference of two scores.

    Attributes
    ----------
    gain : float
        Positive if the first score is better, whatever the metric's direction.
    error : float
        Paired standard error of `gain`.
    """

    gain: float
    error: float

    @property
    def is_significant(self) -> bool:
        """Whether the first score is better by more than two standard errors."""
        return self.gain > MIN_Z_SCORE * self.error

    def __str__(self) -> str:
        if not self.gain:
            return "no difference"
        direction = "better" if self.gain >= 0 else "worse"
        qualifier = "" if abs(self.gain) > MIN_Z_SCORE * self.error else ", within noise"
        return f"{abs(self.gain):.3g} ± {self.error:.2g} {direction}{qualifier}"


@dataclass(frozen=True, repr=False)
class Score:
    """A cross-validated score.

    Attributes
    ----------
    metric : str
        Name of the metric.
    greater_is_better : bool
        Direction of the metric.
    value : float
        The score, in the metric's units and sign.
    perfect : float
        The score of predictions that equal the labels.
    folds : list of float
        Each fold's score. It is NaN where undefined, such as AUC on one class.
    deviations : list of float
        Differences between the scores of fixed subsamples and `value`, scaled to the full row
        count. Their standard deviation is the standard error.
    period_count : int
        The number of time folds that `value` averages, or 0 for other folds.
    """

    metric: str
    greater_is_better: bool
    value: float
    perfect: float
    folds: list[float]
    deviations: list[float]
    period_count: int = 0

    @property
    def error(self) -> float:
        """The standard error of `value`. Under time folds, as a forecast of one more period."""
        return _compute_standard_deviation(self.deviations) * math.sqrt(1 + self.period_count)

    @property
    def signed_score(self) -> float:
        """`value`, signed so that greater is better."""
        return self.value if self.greater_is_better else -self.value

    def compare(self, other: Score) -> ScoreDifference:
        """Return the gain over `other`, which must be scored on the same rows."""
        differences = (a - b for a, b in zip(self.deviations, other.deviations, strict=True))
        gain = self.signed_score - other.signed_score
        return ScoreDifference(gain, _compute_standard_deviation(differences))

    def __repr__(self) -> str:
        return f"{self.metric} {self.value:.5g} ± {self.error:.2g}"


def _compute_standard_deviation(values: Iterable[float]) -> float:
    # `statistics.stdev` uses exact fractions, which is too slow for a leaderboard of hundreds.
    finite_values = [value for value in values if math.isfinite(value)]
    if len(finite_values) <= 1:
        return 0.0
    mean = sum(finite_values) / len(finite_values)
    return math.sqrt(sum((value - mean) ** 2 for value in finite_values) / (len(finite_values) - 1))
