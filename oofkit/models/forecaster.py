"""Turn any model into a forecaster: lag features, and a target relative to the series' level."""

from dataclasses import replace
from typing import Any, override

import numpy as np
import pandas as pd

from oofkit.competition import Panel
from oofkit.features import FeatureMatrix, TrainingTarget
from oofkit.features.calendar_terms import HolidayEncoder, compute_calendar_features
from oofkit.features.history import PanelRows
from oofkit.features.lags import compute_lag_features, list_windows
from oofkit.metrics import Array
from oofkit.models.base import FitOptions, Model
from oofkit.models.candidate import Candidate
from oofkit.models.panel_model import CovariateEncoder, PanelModel
from oofkit.models.zoo.baselines import Constant, PassthroughModel

MIN_TRAINING_ROWS = 10_000
MAX_TRAINING_ROWS = 150_000
MIN_SCALE_FRACTION = 0.02
MAX_RELATIVE_TARGET_QUANTILE = 0.9995
MAX_WEIGHT_QUANTILE = 0.99


def is_forecast_model(candidate: Candidate, panel: Panel | None) -> bool:
    """Return whether `create_forecaster` builds the candidate's model.

    A baseline, and an estimator that selects its own columns, get the table unchanged.
    """
    if panel is None or candidate.takes_frame:
        return False
    return not issubclass(candidate.model_class, Constant | PassthroughModel)


def create_forecaster(candidate: Candidate, options: FitOptions, panel: Panel) -> PanelModel:
    """Return an unfitted model that takes a DataFrame with the columns of `panel`."""
    model = candidate.create_model(options)
    forecaster = model if isinstance(model, PanelModel) else LagRegressor(model)
    forecaster.panel = panel
    return forecaster


class LagRegressor(PanelModel):
    """Fits `model` on direct forecasts from many earlier origins, for all series at once.

    The target and the lags are measured from each series' level at the origin, in units of its
    scale. The level carries the trend, so that a model that cannot extrapolate need not.
    """

    name = "lag regressor"

    def __init__(self, model: Model) -> None:
        super().__init__({}, model.options)
        self._model = model

    @override
    def fit_history(self, X: pd.DataFrame, target: TrainingTarget) -> None:
        history = self.history
        all_rows = history.locate_rows(X)
        self._holidays = HolidayEncoder(history.panel, X)
        self._covariates = CovariateEncoder()
        covariates = self._covariates.fit_transform(X, all_rows.steps, history.panel)
        indices, origins = self._sample_forecasts(all_rows)
        rows = all_rows.take(indices)
        planned_count = np.clip(target.structure_row_count, MIN_TRAINING_ROWS, MAX_TRAINING_ROWS)
        target = replace(target.take(indices), planned_row_count=int(planned_count))
        levels, ratios = compute_lag_features(history, rows, origins)
        self._min_scale = MIN_SCALE_FRACTION * float(np.mean(np.abs(target.y))) or 1.0
        self._level_name = self._choose_level(levels, target.y)
        center, scale = self._compute_normalization(rows, levels, target.base_margin)
        matrix = self._build_matrix(
            X.iloc[indices], covariates.take(indices), rows, (levels, ratios), center, scale
        )
        self.feature_names = matrix.names
        y = (target.y - center) / scale
        limits = np.quantile(y, [1 - MAX_RELATIVE_TARGET_QUANTILE, MAX_RELATIVE_TARGET_QUANTILE])
        weights = scale if target.uses_absolute_error else np.square(scale)
        weights = weights * (1 if target.sample_weight is None else target.sample_weight)
        weights = np.minimum(weights, np.quantile(weights, MAX_WEIGHT_QUANTILE))
        self._model.fit(
            matrix,
            replace(
                target, y=y.clip(*limits), sample_weight=weights / weights.mean(), base_margin=None
            ),
        )
        self.is_truncated = self._model.is_truncated

    @override
    def predict(self, X: Any, base_margin: Array | None = None) -> Array:
        rows = self.history.locate_rows(X)
        origins = self.history.choose_origins(rows.steps)
        levels, ratios = compute_lag_features(self.history, rows, origins)
        center, scale = self._compute_normalization(rows, levels, base_margin)
        covariates = self._covariates.transform(X)
        matrix = self._build_matrix(X, covariates, rows, (levels, ratios), center, scale)
        predictions = center + scale * np.ravel(self._model.predict(matrix))
        return np.maximum(predictions, 0) if np.nanmin(self.history.values) >= 0 else predictions

    @override
    def get_importance(self) -> Array | None:
        return self._model.get_importance()

    @override
    def get_effective_params(self) -> dict[str, Any]:
        return self._model.get_effective_params()

    def _sample_forecasts(self, rows: PanelRows) -> tuple[Array, Array]:
        """Return training row indices in time order, each with a random origin in the horizon."""
        history = self.history
        panel = history.panel
        rng = np.random.default_rng(self.options.seed)
        first_origin = min(list_windows(history)[-1], history.step_count // 4) - 1
        max_leads = np.minimum(rows.steps - panel.gap - max(first_origin, 0), panel.horizon)
        is_usable = (rows.steps < history.step_count) & (max_leads > 0)
        indices = np.flatnonzero(is_usable if is_usable.any() else rows.steps < history.step_count)
        copy_count = min(-(-MIN_TRAINING_ROWS // len(indices)), panel.horizon)
        indices = np.repeat(indices, copy_count)
        if len(indices) > MAX_TRAINING_ROWS:
            # Recent rows are more like the rows to predict.
            priorities = rng.random(len(indices)) / (rows.steps[indices] + 1)
            indices = indices[priorities.argsort()[:MAX_TRAINING_ROWS]]
        indices = indices[np.lexsort((indices, rows.steps[indices]))]
        leads = rng.integers(1, np.maximum(max_leads[indices], 1), endpoint=True)
        return indices, history.choose_origins(rows.steps[indices], leads)

    def _choose_level(self, levels: dict[str, Array], y: Array) -> str:
        """Return the name of the rolling mean that is the best forecast by itself."""
        names = [f"mean of last {window}" for window in list_windows(self.history)]
        fallback = np.nan_to_num(levels["mean of history"])
        errors = [
            np.abs(y - np.where(np.isnan(levels[n]), fallback, levels[n])).sum() for n in names
        ]
        return names[int(np.argmin(errors))]

    def _compute_normalization(
        self, rows: PanelRows, levels: dict[str, Array], base_margin: Array | None
    ) -> tuple[Array, Array]:
        history = self.history
        long_name = f"mean of last {list_windows(history)[-1]}"
        # Without history before its origin, a row is treated as a series that is new in test.
        unseen_rows = rows._replace(series=np.full(len(rows.series), history.series_count))
        center = history.impute_unseen(history.compute_series_means(), unseen_rows)
        for name in ("mean of history", long_name):
            center = np.where(np.isnan(levels[name]), center, levels[name])
        scale = np.abs(center) + self._min_scale
        center = np.where(np.isnan(levels[self._level_name]), center, levels[self._level_name])
        if not history.is_multiplicative:
            deviations = pd.DataFrame(history.values.T).std()
            typical = np.nan_to_num(deviations.median()) or 1.0
            scale = (
                deviations.fillna(typical).to_numpy()[rows.series] + MIN_SCALE_FRACTION * typical
            )
        return center if base_margin is None else base_margin, scale

    def _build_matrix(
        self,
        X: pd.DataFrame,
        covariates: FeatureMatrix,
        rows: PanelRows,
        lag_features: tuple[dict[str, Array], dict[str, Array]],
        center: Array,
        scale: Array,
    ) -> FeatureMatrix:
        levels, ratios = lag_features
        columns = {name: (values - center) / scale for name, values in levels.items()}
        columns |= ratios
        columns["level"] = np.arcsinh(center / self._min_scale)
        columns |= compute_calendar_features(
            self.history, X[self.history.panel.time_column], rows.steps
        )
        columns |= self._holidays.transform(X)
        matrix = FeatureMatrix.from_columns(columns, len(X), dtype=covariates.values.dtype)
        return covariates.concatenate_columns([matrix])
