"""Find the calendar terms that time folds cannot validate.

Within one year, the month only measures time, and a model learns a trend from it as a season. No
fold shows the harm, which begins when test starts the next year.
"""

import numpy as np
import pandas as pd

from oofkit.evaluation import CVPlan
from oofkit.metrics import Array
from oofkit.sampling import subsample_rows

MIN_CYCLE_COVERAGE = 0.9
"""Nearly a whole cycle suffices, so that 52 weeks count as a year."""
CYCLE_DAYS_BY_FIELD = {
    "month": 365,
    "week": 365,
    "day of year": 365,
    "day": 31,
    "weekday": 7,
    "hour": 1,
}
# A phase takes from three values to as many as a year has days, or as names the weeks.
MIN_PHASE_COUNT = 3
MAX_PHASE_NUMBER = 366
MAX_NAMED_PHASE_COUNT = 53
MAX_INSPECTED_ROWS = 5000


def find_unvalidated_terms(table: pd.DataFrame, cv_plan: CVPlan) -> list[str]:
    """Return the terms of the cycles that the median fold's training rows do not cover.

    Parameters
    ----------
    table : DataFrame
        The training rows, and then any others.
    cv_plan : CVPlan
        The folds of the training rows. No term is returned unless they follow time.

    Returns
    -------
    list of str
        Columns that hold a phase, such as `month`, and fields of dates, such as `date month`.
    """
    if cv_plan.times is None:
        return []
    split = cv_plan.median_split
    early_rows = np.r_[split.train_indices, split.validation_indices]
    early_rows = early_rows[subsample_rows(len(early_rows), MAX_INSPECTED_ROWS)]
    early_rows = early_rows[cv_plan.times[early_rows].argsort(kind="stable")]
    is_late = cv_plan.times > cv_plan.times[early_rows[-1]]
    late_rows = np.r_[np.flatnonzero(is_late), len(is_late) : len(table)]
    late_rows = late_rows[subsample_rows(len(late_rows), MAX_INSPECTED_ROWS)]
    terms = []
    for name, column in table.items():
        if column.dtype.kind == "M":
            dates = column.iloc[split.train_indices]
            days = (dates.max() - dates.min()) / pd.Timedelta(days=1)
            fields = CYCLE_DAYS_BY_FIELD.items()
            terms += [f"{name} {field}" for field, n in fields if days < MIN_CYCLE_COVERAGE * n]
        elif _restarts_later(column.array[early_rows], column.array[late_rows]):
            terms.append(str(name))
    return terms


def _restarts_later(early_values: Array, late_values: Array) -> bool:
    """Return whether no phase recurs among the time-ordered `early_values`, yet a cycle ends."""
    early = pd.Series(early_values).dropna()
    runs = early[early != early.shift()]
    if not MIN_PHASE_COUNT <= len(runs) <= MAX_PHASE_NUMBER or not runs.is_unique:
        return False
    late = pd.Series(late_values).dropna()
    if runs.dtype.kind not in "iuf":
        return len(runs) <= MAX_NAMED_PHASE_COUNT and bool(late.isin(runs.iloc[:-1]).any())
    is_phase = ((runs % 1 == 0) & runs.between(0, MAX_PHASE_NUMBER)).all()
    descent_count = (runs.astype(float).diff() < 0).sum()
    return bool(is_phase and descent_count <= 1 and (descent_count or (late < runs.iloc[-1]).any()))
