"""The interface of a model that reads a forecasting competition's history."""

from typing import Any, override

import numpy as np
import pandas as pd

from oofkit.competition import Panel
from oofkit.errors import OofkitError
from oofkit.features import FeatureMatrix, TrainingTarget, Vectorizer
from oofkit.features.history import History
from oofkit.metrics import Array
from oofkit.models.base import Model


class PanelModel(Model):
    """Takes a DataFrame with the panel's columns, and keeps the targets as its history.

    Attributes
    ----------
    panel : Panel or None
        Set before `fit`.
    feature_names : tuple of str
        The names that `get_importance` refers to.
    """

    panel: Panel | None = None
    feature_names: tuple[str, ...] = ()
    fits_quantiles = False

    @override
    def fit(self, X: Any, target: TrainingTarget) -> None:
        if self.panel is None:
            raise OofkitError(
                f"{self.name} needs a forecasting competition, whose folds have series and horizon"
            )
        self.history = History(self.panel, X, target.y)
        self.fit_history(X, target)

    def fit_history(self, X: pd.DataFrame, target: TrainingTarget) -> None:
        """Fit on the training rows, once `history` is set."""
        raise NotImplementedError


class CovariateEncoder:
    """Vectorizes the columns that are known in advance, without any that only measure time."""

    def fit_transform(self, X: pd.DataFrame, steps: Array, panel: Panel) -> FeatureMatrix:
        """Select the columns of the training rows `X`, and convert them."""
        self._time_column = panel.time_column
        order = steps.argsort(kind="stable")
        self._names = [
            name
            for name, column in X.items()
            if name != panel.time_column
            and column.nunique(dropna=False) > 1
            and not _is_time_proxy(column.iloc[order], steps[order])
        ]
        self._vectorizer = Vectorizer()
        return self._vectorizer.fit_transform(self._select_columns(X))

    def transform(self, X: pd.DataFrame) -> FeatureMatrix:
        """Convert other rows."""
        return self._vectorizer.transform(self._select_columns(X))

    def _select_columns(self, X: pd.DataFrame) -> pd.DataFrame:
        frame = X[self._names] if self._names else pd.DataFrame({"constant": 0.0}, X.index)
        times = X[self._time_column]
        date_names = [name for name in frame if frame[name].dtype.kind == times.dtype.kind == "M"]
        return frame.assign(**{name: times - frame[name] for name in date_names})


def _is_time_proxy(column: pd.Series, steps: Array) -> bool:
    """Return whether a column only counts time, as a year does. Both are in time order."""
    if column.dtype.kind not in "Miuf" or not column.is_monotonic_increasing:
        return False
    values = column.to_numpy()
    changes = np.flatnonzero(values[1:] != values[:-1])
    is_indicator = values[0] == 0 and values[-1] == 1
    return not is_indicator and bool((steps[changes] != steps[changes + 1]).all())
