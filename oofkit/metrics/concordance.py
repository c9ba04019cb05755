"""Harrell's concordance index of risks with censored times, over all rows or per group."""

from dataclasses import replace
from functools import partial

import numpy as np

from oofkit.arrays import Array
from oofkit.errors import OofkitError
from oofkit.metrics.base import Metric, register_metric, register_metric_family
from oofkit.metrics.regression import compute_squared_derivatives
from oofkit.tasks.survival import EVENT_COLUMN, TIME_COLUMN, RiskScoreError, encode_time_order


def compute_concordance(
    times: Array, events: Array, risks: Array, sample_weight: Array | None = None
) -> float:
    """Return the fraction of comparable pairs in which the earlier event has the higher risk.

    A pair is comparable if one row outlived the other's event. It weighs the product of its rows'
    weights, and counts one half if the risks are equal. Without such a pair, the result is NaN.
    The time is O(n log n).
    """
    keys = encode_time_order(times, events)
    weights = np.ones(len(keys)) if sample_weight is None else sample_weight.astype(np.float64)
    event_weights = weights * events
    pair_weight = event_weights @ (weights.sum() - np.bincount(keys, weights).cumsum()[keys])
    if not pair_weight > 0:
        return np.nan
    order = np.lexsort((-keys, -risks))
    keys, risks, weights, event_weights = (a[order] for a in (keys, risks, weights, event_weights))
    # Among equal risks, the rows that outlived an event now precede it and its equal keys.
    is_new_risk = _mark_run_starts(risks)
    tied_weights = _sum_preceding(weights, is_new_risk)
    tied_weights -= _sum_preceding(weights, is_new_risk | _mark_run_starts(keys))
    concordant_weight = _sum_ascending_pairs(keys, event_weights, weights)
    return float((concordant_weight + event_weights @ tied_weights / 2) / pair_weight)


def _mark_run_starts(values: Array) -> Array:
    return np.concatenate([[True], values[1:] != values[:-1]])


def _sum_preceding(weights: Array, is_run_start: Array) -> Array:
    """Return the sum of the non-negative weights that precede each element within its run."""
    totals = weights.cumsum() - weights
    return totals - np.maximum.accumulate(totals * is_run_start)


def _sum_ascending_pairs(keys: Array, left_weights: Array, right_weights: Array) -> float:
    """Sum `left_weights[i] * right_weights[j]` over the `i < j` with `keys[i] < keys[j]`.

    This is a radix sort from the highest bit, which counts a pair at the first bit that differs.
    Each stable partition keeps the keys that share a prefix adjacent, and in their first order.
    """
    total = 0.0
    for bit in reversed(range(int(keys.max()).bit_length())):
        is_set = (keys & (1 << bit)) != 0
        preceding = _sum_preceding(left_weights * ~is_set, _mark_run_starts(keys >> (bit + 1)))
        total += (preceding * is_set * right_weights).sum()
        order = is_set.argsort(kind="stable")
        keys, left_weights, right_weights = keys[order], left_weights[order], right_weights[order]
    return total


def _score_all_rows(
    _: Array, risks: Array, sample_weight: Array | None, columns: dict[str, Array]
) -> float:
    return compute_concordance(columns[TIME_COLUMN], columns[EVENT_COLUMN], risks, sample_weight)


def _score_groups(
    name: str, _: Array, risks: Array, sample_weight: Array | None, columns: dict[str, Array]
) -> float:
    """Return the mean less the standard deviation, over the groups that have a comparable pair."""
    import pandas as pd

    codes = pd.factorize(columns[name], use_na_sentinel=False)[0]
    weights = np.ones(len(codes)) if sample_weight is None else sample_weight
    arrays = (columns[TIME_COLUMN], columns[EVENT_COLUMN], risks, weights)
    groups = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
    scores = np.array([compute_concordance(*(a[rows] for a in arrays)) for rows in groups])
    scores = scores[~np.isnan(scores)]
    return float(scores.mean() - scores.std()) if len(scores) else np.nan


_CONCORDANCE = register_metric(
    Metric(
        name="concordance",
        function=_score_all_rows,  # type: ignore[arg-type]
        greater_is_better=True,
        prediction_type="value",
        objective=RiskScoreError(),
        derivatives=compute_squared_derivatives,
        is_rank_based=True,
        columns=(TIME_COLUMN, EVENT_COLUMN),
        aliases=("Concordance Index", "C-Index"),
    )
)


def _create_group_metric(name: str) -> Metric:
    if name in _CONCORDANCE.columns:
        raise OofkitError(
            f"COLUMN in concordance@COLUMN must name a column of groups; got {name!r}, which is "
            "reserved for the labels. Rename that column."
        )
    return replace(
        _CONCORDANCE,
        name=f"concordance@{name}",
        function=partial(_score_groups, name),
        columns=(*_CONCORDANCE.columns, name),
        aliases=(),
    )


register_metric_family("concordance", _create_group_metric, example="group")
