"""A user's function as a metric."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from oofkit.arrays import Array
from oofkit.errors import OofkitError, format_list, make_unknown_name_error, wrap_user_errors
from oofkit.metrics.base import Metric
from oofkit.metrics.decision_rules import fit_label_rule, fit_ordinal_rule

_RULE_FITTERS = {
    "value": None,
    "probability": None,
    "label": fit_label_rule,
    "level": fit_ordinal_rule,
}


def custom_metric(
    function: Callable[..., float],
    *,
    greater_is_better: bool,
    needs: Literal["value", "probability", "label", "level"],
    name: str | None = None,
    columns: str | Sequence[str] = (),
) -> Metric:
    """Create a metric from `function(y_true, y_pred)`.

    Parameters
    ----------
    function : callable
        Returns one target's score. Classes are indices from 0. It receives the row weights if it
        has a `sample_weight` parameter.
    greater_is_better : bool
        Direction of the score.
    needs : {"value", "probability", "label", "level"}
        What `y_pred` holds. Probabilities have shape `(rows,)` for two classes and
        `(rows, classes)` for more. For labels and ordinal levels, oofkit fits the threshold,
        class weights or cut points that optimize `function`.
    name : str, optional
        Leaderboard label. The default is the function's name.
    columns : str or sequence of str, optional
        Columns of the training file. `function` must then have a `columns` parameter, which
        receives a dict of their values for the scored rows.

    Returns
    -------
    Metric
        Accepted wherever a metric name is.

    Examples
    --------
    >>> def max_error(y_true, y_pred):
    ...     return abs(y_true - y_pred).max()
    >>> custom_metric(max_error, greater_is_better=False, needs="value").name
    'max_error'
    """
    if needs not in _RULE_FITTERS:
        raise make_unknown_name_error("value of `needs`", needs, _RULE_FITTERS)
    parameters = inspect.signature(function).parameters
    column_names = (columns,) if isinstance(columns, str) else tuple(columns)
    if column_names and "columns" not in parameters:
        raise OofkitError(
            f"columns={columns!r} needs a function with a `columns` parameter; "
            f"got the parameters {format_list(parameters)}."
        )
    return Metric(
        name=name or getattr(function, "__name__", "custom"),
        function=_CustomScoreFunction(function, "sample_weight" in parameters),
        greater_is_better=greater_is_better,
        prediction_type=needs,
        rule_fitter=_RULE_FITTERS[needs],
        needs_calibration=_RULE_FITTERS[needs] is None,
        columns=column_names,
    )


@dataclass(frozen=True)
class _CustomScoreFunction:
    function: Callable[..., float]
    accepts_sample_weight: bool

    def __call__(
        self,
        y_true: Array,
        decisions: Array,
        sample_weight: Array | None,
        columns: dict[str, Array] | None = None,
    ) -> float:
        rows: Array | slice = slice(None)
        options: dict[str, Any] = {}
        if sample_weight is not None and self.accepts_sample_weight:
            options["sample_weight"] = sample_weight
        elif sample_weight is not None:
            counts = sample_weight.astype(np.intp)
            if (counts != sample_weight).any():
                raise OofkitError(
                    "The rows have fractional weights. "
                    "Add a `sample_weight` parameter to the custom metric."
                )
            rows = np.arange(len(counts)).repeat(counts)
        if columns is not None:
            options["columns"] = {name: values[rows] for name, values in columns.items()}
        with wrap_user_errors("The custom metric"):
            return float(self.function(y_true[rows], decisions[rows], **options))
