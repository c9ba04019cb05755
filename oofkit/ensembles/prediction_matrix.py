"""The members' predictions for one target, on the scale of a link function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import batched
from typing import Literal, Protocol, Self, get_args

import numpy as np

from oofkit.arrays import Array, from_logits, normalize_rows, subsample_rows, to_logits
from oofkit.ensembles.parallel import make_slices, map_in_threads
from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.evaluation import CVPlan
from oofkit.metrics import ScoringTarget

type Link = Literal["plain", "logit", "rank"]

PROBABILITY_EPSILON = 1e-5  # Bounds logits at 11.5, so one certain member cannot decide a sum.
# Summed or rounded probabilities can lie this far outside [0, 1].
PROBABILITY_TOLERANCE = 1e-3
MAX_RANK_KNOTS = 4096  # Interpolated ranks then have under a 4,000th of error.

# Above this size, memory bandwidth limits the speed, and single precision halves the traffic.
MAX_FLOAT64_ELEMENTS = 2_000_000
# Single precision keeps five digits of the variation up to this ratio of mean to deviation.
MAX_FLOAT32_OFFSET_RATIO = 100
MAX_OFFSET_SAMPLE_ROWS = 10_000  # The offset only has to be near the values.
CHUNK_ELEMENTS = 50_000  # Fits the processor's cache.
MEMBERS_PER_BATCH = 16  # Bounds the members that are in memory at once.
# Below this fraction of nonzero weights, a loop over members is faster than a matrix product.
MAX_SPARSE_WEIGHT_FRACTION = 0.25


def validate_link(link: str, target: ScoringTarget) -> None:
    """Raise `OofkitError` unless `link` is valid for the metric of `target`."""
    if link not in (links := get_args(Link.__value__)):
        raise make_unknown_name_error("space", link, links)
    if link == "logit" != target.objective.link:
        raise OofkitError(
            f"space='logit' needs probabilities, but {target.metric.name} scores values. "
            "Use space='plain'."
        )
    if link == "rank" and not target.metric.is_rank_based:
        raise OofkitError(
            f"space='rank' discards the scale that {target.metric.name} scores. Use another space."
        )


def is_probability_range(min_value: float, max_value: float) -> bool:
    """Return whether the range lies within [0, 1], up to rounding."""
    return bool(min_value >= -PROBABILITY_TOLERANCE and max_value <= 1 + PROBABILITY_TOLERANCE)


def invert_link(values: Array, link: Link, *, needs_clipping: bool = False) -> Array:
    """Convert a weighted sum to predictions, within [0, 1] if `needs_clipping`."""
    if link == "logit":
        return from_logits(values)
    if not needs_clipping:
        return values
    if link == "rank":
        # A sigmoid with slope 1 at 0.5 preserves the order, whereas clipping creates ties.
        return from_logits(4 * values.ravel() - 2).reshape(values.shape)
    clipped = np.clip(values, PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
    return clipped if clipped.ndim == 1 else normalize_rows(clipped)


@dataclass(frozen=True)
class RankTransform:
    """One member's empirical distribution function, per output.

    Ranks are relative to the fitted predictions, so a row's rank is independent of its batch.
    """

    knots: list[tuple[Array, Array]]

    @classmethod
    def fit_transform(cls, predictions: Array) -> tuple[Self, Array]:
        """Return the fitted transform, and the exact midranks of `predictions` in (0, 1)."""
        knots = []
        rank_columns = []
        for column in predictions.reshape(len(predictions), -1).T:
            values, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
            ranks = (np.cumsum(counts) - counts / 2) / len(column)
            rank_columns.append(ranks[codes])
            if len(values) > MAX_RANK_KNOTS:
                quantiles = np.linspace(0, 1, MAX_RANK_KNOTS)
                indices = np.unique(ranks[:-1].searchsorted(quantiles))
                knots.append((values[indices], ranks[indices]))
            else:
                knots.append((values, ranks))
        return cls(knots), np.column_stack(rank_columns).reshape(predictions.shape)

    def transform(self, predictions: Array) -> Array:
        """Return the interpolated ranks of `predictions`."""
        columns = zip(predictions.reshape(len(predictions), -1).T, self.knots, strict=True)
        ranks = [np.interp(column, *knots) for column, knots in columns]
        return np.column_stack(ranks).reshape(predictions.shape)


@dataclass(frozen=True)
class Members:
    """The predictions of an ensemble's members, loaded on demand.

    Attributes
    ----------
    count : int
        Number of members.
    load : callable
        Maps a member's index to its `(rows, outputs)` predictions, in the target's units.
    features : ndarray of shape (rows, columns), optional
        Additional inputs for a level-2 model.
    """

    count: int
    load: Callable[[int], Array]
    features: Array | None = None

    def take(self, rows: Array) -> Members:
        """Return the members restricted to `rows`, which are indices or a mask."""
        features = None if self.features is None else self.features[rows]
        return Members(self.count, lambda member_index: self.load(member_index)[rows], features)


class LinkedPredictions(Protocol):
    """The input of a fitted ensembler: one target's member predictions on the link scale."""

    @property
    def link(self) -> Link:
        """The link function that was applied."""

    @property
    def features(self) -> Array | None:
        """The `(rows, columns)` additional inputs."""

    def get_member(self, member_index: int) -> Array:
        """Return one member's `(rows,)` or `(rows, classes)` predictions."""

    def compute_weighted_sum(self, weights: Array) -> Array:
        """Return the sum of the members with `(members,)` weights."""


@dataclass(frozen=True)
class LazyPredictions:
    """`LinkedPredictions` that load only the members in use, and sum each row independently."""

    load: Callable[[int], Array]
    link: Link
    rank_transforms: dict[int, RankTransform]
    features: Array | None

    def get_member(self, member_index: int) -> Array:
        """Return one member's predictions on the link scale, in double precision."""
        predictions = self.load(member_index)
        if self.link == "rank":
            return self.rank_transforms[member_index].transform(predictions)
        return to_logits(predictions, PROBABILITY_EPSILON) if self.link == "logit" else predictions

    def compute_weighted_sum(self, weights: Array) -> Array:
        """Return the sum of the members with `(members,)` weights."""

        def weight_member(member_index: int) -> Array:
            return weights[member_index] * self.get_member(member_index)

        first_index, *other_indices = np.flatnonzero(weights).tolist() or [0]
        total = weight_member(first_index)
        for batch in batched(other_indices, MEMBERS_PER_BATCH, strict=False):
            for term in map_in_threads(weight_member, batch, len(batch) * total.size):
                total += term
        return total


@dataclass(frozen=True)
class PredictionMatrix:
    """`LinkedPredictions` in one array, on which an ensembler is fitted.

    Attributes
    ----------
    values : ndarray of shape (members, rows) or (members, rows, classes)
        Predictions on the link scale.
    link : {"plain", "logit", "rank"}
        The link function that was applied.
    features : ndarray of shape (rows, columns), optional
        Additional inputs for a level-2 model.
    cv_plan : CVPlan, optional
        The folds in which the members predicted these rows.
    """

    values: Array
    link: Link = "plain"
    features: Array | None = None
    cv_plan: CVPlan | None = None

    def __post_init__(self) -> None:
        # Otherwise `flat_values` would copy the array on every access.
        object.__setattr__(self, "values", np.ascontiguousarray(self.values))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def flat_values(self) -> Array:
        """A `(members, rows * classes)` view."""
        return self.values.reshape(len(self), -1)

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return self.values.shape[1]

    @property
    def output_count(self) -> int:
        """The number of classes if multiclass, else 1."""
        return self.values[0, 0].size

    def contains_probabilities(self, target: ScoringTarget) -> bool:
        """Return whether the values are probabilities. A rank-based metric accepts any scale."""
        return target.objective.link == "logit" and is_probability_range(
            self.values.min(), self.values.max()
        )

    def get_member(self, member_index: int) -> Array:
        """Return one member's predictions."""
        return self.values[member_index]

    def take(self, indices: Array, buffer: Array | None = None) -> Self:
        """Return a copy that holds the rows at `indices`, in the memory of `buffer` if given."""
        shape = (len(self), len(indices), *self.values.shape[2:])
        values: Array = np.ndarray(shape, self.values.dtype, buffer)
        map_in_threads(
            lambda index: self.values[index].take(indices, axis=0, out=values[index], mode="clip"),
            range(len(self)),
            values.size,
        )
        features = None if self.features is None else self.features[indices]
        cv_plan = None if self.cv_plan is None else self.cv_plan.take(indices)
        return replace(self, values=values, features=features, cv_plan=cv_plan)

    def compute_weighted_sum(self, weights: Array) -> Array:
        """Return the sum of the members with `(members,)` weights."""
        weights = weights.astype(self.values.dtype)
        member_indices = np.flatnonzero(weights)
        if 0 < len(member_indices) < MAX_SPARSE_WEIGHT_FRACTION * len(self):
            total = weights[member_indices[0]] * self.values[member_indices[0]]
            for member_index in member_indices[1:]:
                total += weights[member_index] * self.values[member_index]
            return total
        sums = self._map_chunks(lambda chunk: weights @ self.flat_values[:, chunk])
        return np.concatenate(sums).reshape(self.values.shape[1:])

    def compute_dot_products(self, vector: Array) -> Array:
        """Return each member's dot product with a `(rows * classes,)` vector."""
        products = self._map_chunks(lambda chunk: self.flat_values[:, chunk] @ vector[chunk])
        return np.sum(products, axis=0, dtype=np.float64)

    def _map_chunks(self, function: Callable[[slice], Array]) -> list[Array]:
        chunks = make_slices(self.values[0].size, CHUNK_ELEMENTS)
        return map_in_threads(function, chunks, self.values.size)


def compute_large_offset(values: Array) -> float:
    """Return the mean of `values` if it would exhaust single precision, and otherwise 0."""
    sample = values[subsample_rows(len(values), MAX_OFFSET_SAMPLE_ROWS)].astype(np.float64)
    mean = float(sample.mean())
    return mean if abs(mean) > MAX_FLOAT32_OFFSET_RATIO * sample.std() else 0.0


def stack_predictions(
    load: Callable[[int], Array], member_count: int, link: Link, target: ScoringTarget
) -> tuple[Array, dict[int, RankTransform]]:
    """Stack `load(0), load(1), ...` on the link scale, holding one member per thread at a time."""
    rank_transforms = {}

    def load_linked(member_index: int) -> Array:
        predictions = load(member_index)
        if link == "rank":
            rank_transforms[member_index], predictions = RankTransform.fit_transform(predictions)
        return to_logits(predictions, PROBABILITY_EPSILON) if link == "logit" else predictions

    def fill_member(member_index: int) -> None:
        values[member_index] = load_linked(member_index)

    first_member = load_linked(0)
    is_large = member_count * first_member.size > MAX_FLOAT64_ELEMENTS
    dtype = np.float32 if is_large and not compute_large_offset(target.y_true) else np.float64
    values = np.empty((member_count, *first_member.shape), dtype)
    values[0] = first_member
    map_in_threads(fill_member, range(1, member_count), values.size)
    return values, rank_transforms
