"""Metrics of probabilities, which have shape `(rows,)` if binary and else `(rows, classes)`."""

from functools import partial

import numpy as np

from oofkit.arrays import Array, compute_mean, encode_one_hot, from_logits, log_loss
from oofkit.metrics.base import (
    DerivativeFunction,
    Metric,
    apply_weights,
    balance_weights,
    register_metric,
)

GRADIENT_EPSILON = 1e-4  # Keeps one certain and wrong row from dominating the gradient.
HESSIAN_SMOOTHING = 0.02  # A fraction of the mean of p(1 - p).


def balanced_log_loss(y_true: Array, probabilities: Array, sample_weight: Array | None) -> float:
    """Return the mean over the classes in `y_true` of each class's log loss."""
    return log_loss(y_true, probabilities, balance_weights(y_true, sample_weight))


def brier_score(y_true: Array, probabilities: Array, sample_weight: Array | None) -> float:
    """Return the mean squared error of the probabilities, summed over classes if multiclass."""
    errors = np.square(probabilities - encode_one_hot(y_true, probabilities))
    return compute_mean(errors if errors.ndim == 1 else errors.sum(axis=1), sample_weight)


def compute_log_loss_derivatives(
    y_true: Array, probabilities: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    """Return the gradient and the expected Hessian. The observed one is too heavy-tailed."""
    clipped = np.clip(probabilities, GRADIENT_EPSILON, 1 - GRADIENT_EPSILON)
    variance = clipped * (1 - clipped) if clipped.ndim == 1 else clipped
    # The Hessian diverges at 0 and 1, but only over a distance far shorter than any step.
    hessian = 1 / (variance + HESSIAN_SMOOTHING * variance.mean())
    gradient = (clipped - encode_one_hot(y_true, clipped)) / variance
    return apply_weights(gradient, hessian, sample_weight)


def compute_logit_derivatives(
    y_true: Array, logits: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    """Return the derivatives of log loss with respect to `logits`."""
    probabilities = from_logits(logits)
    gradient = probabilities - encode_one_hot(y_true, probabilities)
    return apply_weights(gradient, probabilities * (1 - probabilities), sample_weight)


def _compute_balanced_derivatives(
    derivatives: DerivativeFunction, y_true: Array, values: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    return derivatives(y_true, values, balance_weights(y_true, sample_weight))


def _compute_brier_derivatives(
    y_true: Array, probabilities: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    gradient = probabilities - encode_one_hot(y_true, probabilities)
    return apply_weights(gradient, np.ones_like(gradient), sample_weight)


_make_probability_metric = partial(
    Metric,
    prediction_type="probability",
    derivatives=compute_log_loss_derivatives,
    logit_derivatives=compute_logit_derivatives,
)

for _metric in (
    _make_probability_metric(
        name="logloss",
        function=log_loss,
        greater_is_better=False,
        aliases=(
            "Multiclass Loss",
            "Multiclass Log Loss",
            "Cross Entropy",
            "Mean Columnwise Log Loss",
        ),
    ),
    _make_probability_metric(
        name="balanced_logloss",
        function=balanced_log_loss,
        greater_is_better=False,
        derivatives=partial(_compute_balanced_derivatives, compute_log_loss_derivatives),
        logit_derivatives=partial(_compute_balanced_derivatives, compute_logit_derivatives),
        is_class_balanced=True,
        needs_calibration=True,
        aliases=("Balanced Logarithmic Loss",),
    ),
    _make_probability_metric(
        name="brier",
        function=brier_score,
        greater_is_better=False,
        derivatives=_compute_brier_derivatives,
        aliases=("Brier Score", "Brier Score Loss"),
    ),
):
    register_metric(_metric)
