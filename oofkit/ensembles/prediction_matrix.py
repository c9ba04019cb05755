"""The members' predictions for one target, on the scale of a link function."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from typing import ClassVar, Literal, Self, override

import numpy as np

from oofkit.arrays import Array, from_logits, normalize_rows, subsample_rows, to_logits
from oofkit.ensembles.parallel import make_slices, map_in_threads
from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.evaluation import CVPlan
from oofkit.metrics import DerivativeFunction, Metric, ScoringTarget
from oofkit.metrics.decision_rules import DEFAULT_THRESHOLD

type LinkName = Literal["plain", "logit", "rank"]

PROBABILITY_EPSILON = 1e-5  # Bounds logits at 11.5, so one certain member cannot decide a sum.
MAX_RANK_KNOTS = 4096  # Interpolated ranks then have under a 4,000th of error.

# Single precision keeps five digits of the variation up to this ratio of mean to deviation.
MAX_FLOAT32_OFFSET_RATIO = 100
MAX_OFFSET_SAMPLE_ROWS = 10_000  # The offset only has to be near the values.
CHUNK_ELEMENTS = 50_000  # Fits the processor's cache.
MEMBERS_PER_BATCH = 16  # Bounds the members that are in memory at once.
# Below this fraction of nonzero weights, a loop over members is faster than a matrix product.
MAX_SPARSE_WEIGHT_FRACTION = 0.25


class Link:
    """The scale on which members are summed. This class is `plain`: the predictions' own scale.

    `threshold` is the margin above which the second of two classes is predicted.
    """

    threshold: ClassVar[float] = DEFAULT_THRESHOLD
    needs_probabilities: ClassVar[bool] = False

    @staticmethod
    def create(name: LinkName, target: ScoringTarget) -> Link:
        """Return the link `name`, or raise `OofkitError` if it does not suit `target`."""
        if name not in LINKS:
            raise make_unknown_name_error("space", name, LINKS)
        link = LINKS[name]()
        link.validate(target)
        return link

    def validate(self, target: ScoringTarget) -> None:
        """Raise `OofkitError` unless this link is valid for the metric of `target`."""

    def fit_transform(self, predictions: Array, member_index: int) -> Array:
        """Fit on one member's OOF predictions, and return them on this scale."""
        return self.transform(predictions, member_index)

    def transform(self, predictions: Array, member_index: int) -> Array:
        """Return one member's predictions on this scale."""
        return predictions

    def invert(self, margin: Array, *, needs_clipping: bool = False) -> Array:
        """Convert a weighted sum to predictions, within [0, 1] if `needs_clipping`."""
        if not needs_clipping:
            return margin
        clipped = np.clip(margin, PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
        return clipped if clipped.ndim == 1 else normalize_rows(clipped)

    def get_derivatives(self, metric: Metric, *, needs_clipping: bool) -> DerivativeFunction | None:
        """Return the derivatives of `metric` by a weighted sum, if it has any."""
        if metric.derivatives and needs_clipping:
            return partial(_compute_clipped_derivatives, metric.derivatives)
        return metric.derivatives


def _compute_clipped_derivatives(
    derivatives: DerivativeFunction, y_true: Array, margin: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    # A small step changes nothing where the sum is clipped.
    clipped = margin.clip(0, 1)
    is_interior = clipped == margin
    gradient, hessian = derivatives(y_true, clipped, sample_weight)
    return gradient * is_interior, hessian * is_interior


class LogitLink(Link):
    """The log odds of two classes, or the log probabilities of more."""

    threshold = 0.0
    needs_probabilities = True

    @override
    def validate(self, target: ScoringTarget) -> None:
        if not target.objective.is_probability_range(0, 1):
            raise OofkitError(
                f"space='logit' needs probabilities, but {target.metric.name} scores values. "
                "Use space='plain'."
            )

    @override
    def transform(self, predictions: Array, member_index: int) -> Array:
        return to_logits(predictions, PROBABILITY_EPSILON)

    @override
    def invert(self, margin: Array, *, needs_clipping: bool = False) -> Array:
        return from_logits(margin)

    @override
    def get_derivatives(self, metric: Metric, *, needs_clipping: bool) -> DerivativeFunction | None:
        return metric.logit_derivatives


class RankLink(Link):
    """Each member's empirical distribution function, as `knots` by member index and output.

    Ranks are relative to the fitted predictions, so a row's rank is independent of its batch.
    """

    def __init__(self) -> None:
        self.knots: dict[int, list[tuple[Array, Array]]] = {}

    @override
    def validate(self, target: ScoringTarget) -> None:
        if not target.metric.is_rank_based:
            raise OofkitError(
                f"space='rank' discards the scale that {target.metric.name} scores. "
                "Use another space."
            )

    @override
    def fit_transform(self, predictions: Array, member_index: int) -> Array:
        """Return the exact midranks of `predictions` in (0, 1), which `transform` interpolates."""
        knots = self.knots[member_index] = []
        rank_columns = []
        for column in predictions.reshape(len(predictions), -1).T:
            values, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
            ranks = (np.cumsum(counts) - counts / 2) / len(column)
            rank_columns.append(ranks[codes])
            indices: Array | slice = slice(None)
            if len(values) > MAX_RANK_KNOTS:
                indices = np.unique(ranks[:-1].searchsorted(np.linspace(0, 1, MAX_RANK_KNOTS)))
            knots.append((values[indices], ranks[indices]))
        return np.column_stack(rank_columns).reshape(predictions.shape)

    @override
    def transform(self, predictions: Array, member_index: int) -> Array:
        columns = predictions.reshape(len(predictions), -1).T
        pairs = zip(columns, self.knots[member_index], strict=True)
        ranks = [np.interp(column, *knots) for column, knots in pairs]
        return np.column_stack(ranks).reshape(predictions.shape)

    @override
    def invert(self, margin: Array, *, needs_clipping: bool = False) -> Array:
        if not needs_clipping:
            return margin
        # A sigmoid with slope 1 at 0.5 preserves the order, whereas clipping creates ties.
        return from_logits(4 * margin.ravel() - 2).reshape(margin.shape)

    @override
    def get_derivatives(self, metric: Metric, *, needs_clipping: bool) -> DerivativeFunction | None:
        return metric.derivatives


LINKS: dict[LinkName, type[Link]] = {"plain": Link, "logit": LogitLink, "rank": RankLink}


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


@dataclass(frozen=True)
class LazyPredictions:
    """One target's members, loaded only if they are used. Each row is summed independently."""

    load: Callable[[int], Array]
    link: Link
    features: Array | None

    def get_member(self, member_index: int) -> Array:
        """Return one member's predictions on the link scale, in double precision."""
        return self.link.transform(self.load(member_index), member_index)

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
    """One target's members in one array, on which an ensembler is fitted.

    Attributes
    ----------
    values : ndarray of shape (members, rows) or (members, rows, classes)
        Predictions on the link scale.
    link : Link
        The link function that was applied.
    features : ndarray of shape (rows, columns), optional
        Additional inputs for a level-2 model.
    cv_plan : CVPlan, optional
        The folds in which the members predicted these rows.
    """

    values: Array
    link: Link = field(default_factory=Link)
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
        return target.objective.is_probability_range(self.values.min(), self.values.max())

    def compute_mean(self) -> Array:
        """Return the mean of the members."""
        return self.compute_weighted_sum(np.full(len(self), 1 / len(self)))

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


type LinkedPredictions = LazyPredictions | PredictionMatrix
"""The input of a fitted ensembler: one target's member predictions on the link scale."""


def compute_large_offset(values: Array) -> float:
    """Return the mean of `values` if it would exhaust single precision, and otherwise 0."""
    sample = values[subsample_rows(len(values), MAX_OFFSET_SAMPLE_ROWS)].astype(np.float64)
    mean = float(sample.mean())
    return mean if abs(mean) > MAX_FLOAT32_OFFSET_RATIO * sample.std() else 0.0
