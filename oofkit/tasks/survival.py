"""Censored times to an event. Every prediction is a risk: higher means an earlier event.

The labels are risk scores, on which any regression model, encoder or ensembler can be fitted. They
are derived from the columns `time` and `event` of the rows that a fit may use. The metric reads
those columns, and not the scores.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import ClassVar, override

import numpy as np

from oofkit.arrays import EPSILON, Array
from oofkit.tasks.labels import TargetPart, TargetTransform, TrainingTarget
from oofkit.tasks.learning_tasks import RegressionTask, TargetColumn
from oofkit.tasks.objectives import Logistic, Objective, SquaredError

TIME_COLUMN = "time"
EVENT_COLUMN = "event"
STRATUM_COUNT = 5  # Balances early and late events, and leaves a small table several rows in each.
MIN_STRATUM_ROWS = 20  # Twice the folds of the usual schemes, so that each fold has every stratum.


def encode_time_order(times: Array, events: Array) -> Array:
    """Return integers by which an event is less than exactly the rows that outlived it.

    A row that is censored at the time of an event has outlived that event.
    """
    return 2 * np.unique_inverse(times).inverse_indices + (events == 0)


def compute_risk_scores(times: Array, events: Array) -> Array:
    """Return Gehan's scores: the fraction of rows that outlived a row, less those it outlived.

    Their expectation ranks rows by their chance of a concordant pair, whatever the hazards' shape.
    """
    keys = encode_time_order(times, events)
    later_counts = len(keys) - np.bincount(keys).cumsum()
    event_counts = np.bincount(keys, events)
    earlier_counts = event_counts.cumsum() - event_counts
    return (events * later_counts[keys] - earlier_counts[keys]) / max(len(keys), 1)


@dataclass(frozen=True)
class RiskScoreError(SquaredError):
    """The squared error of `compute_risk_scores`."""

    needs_events = True

    @override
    def derive_labels(self, y: Array, columns: Mapping[str, Array]) -> Array:
        return compute_risk_scores(columns[TIME_COLUMN], columns[EVENT_COLUMN])


@dataclass(frozen=True)
class CensoredLikelihood(Objective):
    """A likelihood of positive times, which are negated where the row is censored."""

    predicts_margin = True

    @override
    def find_required_rows(self, y: Array) -> Array:
        return np.array([y.argmax()])

    @override
    def simplify(self, y: Array) -> tuple[Objective, Array]:
        return SquaredError(), compute_risk_scores(np.abs(y), y > 0)


@dataclass(frozen=True)
class Cox(CensoredLikelihood):
    """The partial likelihood of proportional hazards. The prediction is a log hazard ratio."""


@dataclass(frozen=True)
class AcceleratedFailureTime(CensoredLikelihood):
    """A log-normal time. The prediction is the mean of its logarithm."""

    @staticmethod
    def get_bounds(y: Array, unbounded: float) -> tuple[Array, Array]:
        """Return the times' lower and upper bounds. The latter is `unbounded` if censored."""
        return np.abs(y), np.where(y > 0, y, unbounded)


def _mix_by_event(censored_score: float, predictions: list[Array]) -> Array:
    event_scores, probabilities = predictions
    return probabilities * event_scores + (1 - probabilities) * censored_score


@dataclass(frozen=True)
class LikelihoodTransform(TargetTransform):
    """Fits `objective`, and maps its margin to the scale of risk scores, so that members blend."""

    objective: CensoredLikelihood

    @override
    def split_target(self, target: TrainingTarget) -> list[TargetPart]:
        times = target.columns[TIME_COLUMN]
        # A time of 0 has no logarithm, so it becomes half of the shortest positive one.
        log_times = np.log(np.maximum(times, times[times > 0].min(initial=np.inf) / 2))
        # The libraries' AFT losses start from a time near 1, and assume a deviation of 1.
        times = np.exp((log_times - log_times.mean()) / max(log_times.std(), EPSILON))
        y = np.where(target.columns[EVENT_COLUMN] == 1, times, -times)
        return [TargetPart(slice(None), replace(target, y=y, objective=self.objective))]


@dataclass(frozen=True)
class TwoPartTransform(TargetTransform):
    """Fits the probability of an event, and the risk score given an event.

    The second model is free of the noise of the first, which dominates where many rows never have
    the event.
    """

    @override
    def split_target(self, target: TrainingTarget) -> list[TargetPart]:
        is_event = target.columns[EVENT_COLUMN] == 1
        if is_event.all():
            return [TargetPart(slice(None), target)]
        events = replace(
            target, y=is_event.astype(np.intp), objective=Logistic(), class_labels=("0", "1")
        )
        return [TargetPart(is_event, target.take(is_event)), TargetPart(slice(None), events)]

    @override
    def fit_combiner(
        self, target: TrainingTarget, predict_parts: Callable[[Array], list[Array]]
    ) -> Callable[[list[Array]], Array]:
        censored = target.take(target.columns[EVENT_COLUMN] == 0)
        if censored.is_empty:
            return itemgetter(0)
        return partial(_mix_by_event, float(np.average(censored.y, weights=censored.sample_weight)))


@dataclass(frozen=True)
class SurvivalTask(RegressionTask):
    """A time to an event, which some rows only bound from below."""

    kind = "survival"
    portfolio = "survival"
    can_forecast = False
    target_transforms: ClassVar = {
        "two-part": TwoPartTransform(),
        "cox": LikelihoodTransform(Cox()),
        "aft": LikelihoodTransform(AcceleratedFailureTime()),
    }

    @classmethod
    @override
    def accepts(cls, column: TargetColumn) -> bool:
        return column.objective.needs_events

    @override
    def parse_columns(self, column: TargetColumn) -> dict[str, Array]:
        return {TIME_COLUMN: column.parse_durations(), EVENT_COLUMN: column.parse_events()}

    @override
    def parse_labels(self, column: TargetColumn) -> Array:
        times, events = self.parse_columns(column).values()
        is_labeled = ~np.isnan(times + events)
        y = np.full(len(times), np.nan)
        y[is_labeled] = compute_risk_scores(times[is_labeled], events[is_labeled])
        return y

    @override
    def compute_strata(self, y: Array) -> Array | None:
        if len(y) < STRATUM_COUNT * MIN_STRATUM_ROWS:
            return None
        ranks = y.argsort(axis=0, kind="stable").argsort(axis=0)
        return ranks * STRATUM_COUNT // len(y)

    @override
    def is_skewed(self, y: Array) -> bool:
        return False  # Risk scores are bounded, and have no logarithm.

    @override
    def describe(self) -> str:
        return f"{self.kind}, where a higher prediction means an earlier event"
