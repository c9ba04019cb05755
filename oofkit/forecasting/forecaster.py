"""Turn any model into a forecaster: lag features, and a target relative to the series' level."""

import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, override

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.errors import OofkitError
from oofkit.features import FeatureMatrix, Vectorizer
from oofkit.forecasting.calendar_terms import HolidayEncoder, compute_calendar_features
from oofkit.forecasting.history import (
    PanelRows,
    SeriesHistory,
    compute_lag_features,
    compute_observed_mean,
    get_seasonal_steps,
    list_windows,
)
from oofkit.forecasting.panel import Panel
from oofkit.models.base import Model, ResourceProfile
from oofkit.tasks import (
    ErrorScaling,
    Objective,
    Quantile,
    RegressionTask,
    SquaredError,
    TrainingTarget,
)

MIN_TRAINING_ROWS = 10_000  # A smaller panel repeats its rows, each from other origins.
MAX_TRAINING_ROWS = 150_000  # A booster then fits one fold in a few seconds.
TYPICAL_COLUMN_COUNT = 45  # The lags, ratios and calendar terms of daily series.
MIN_SCALE_FRACTION = 0.02  # Keeps the relative target of a series of zeros finite.
MAX_RELATIVE_TARGET_QUANTILE = 0.9995  # A jump from a level near zero would dominate the loss.
MAX_WEIGHT_QUANTILE = 0.99  # So would the few largest series.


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
    objectives: ClassVar = dict.fromkeys((SquaredError, Quantile))
    shifted_objectives: ClassVar[tuple[type[Objective], ...]] = (Quantile,)

    @override
    def fit(self, X: Any, target: TrainingTarget) -> None:
        if self.panel is None:
            raise OofkitError(
                f"{self.name} needs a forecasting competition, whose folds have series and horizon"
            )
        self.history = SeriesHistory(self.panel, X, target.y)
        self.fit_history(X, target)

    def fit_history(self, X: pd.DataFrame, target: TrainingTarget) -> None:
        """Fit on the training rows, once `history` is set."""
        raise NotImplementedError

    @override
    def predict_after(self, X: Any, observed: Array, **options: Array) -> Array:
        """Forecast the rows that follow their series' last `observed` target from that step."""
        predictions = self.predict(X, **options)
        for is_later, history in self.history.iterate_extensions(X, observed):
            model = copy.copy(self)
            model.advance_origin(history, X)
            later_options = {name: values[is_later] for name, values in options.items()}
            predictions[is_later] = model.predict(X[is_later], **later_options)
        return predictions

    def advance_origin(self, history: SeriesHistory, X: pd.DataFrame) -> None:
        """Adopt a `history` that was extended by targets of `X`, without fitting again."""
        self.history = history


class UnivariateModel(PanelModel):
    """Forecasts each series from the targets in `history` alone."""

    shifted_objectives = ()
    resources = ResourceProfile(memory_multiplier=10)

    @override
    def fit_history(self, X: pd.DataFrame, target: TrainingTarget) -> None:
        pass

    def forecast(self, series: Array, leads: Array) -> Array:
        """Return each of `series` at `leads` steps after the history, or NaN if it is unknown."""
        raise NotImplementedError

    def look_up_forecasts(self, forecasts: Array, series: Array, leads: Array) -> Array:
        """Index `(series, leads)` forecasts. A later lead repeats their last season."""
        lead_count = forecasts.shape[1]
        season = max((s for s in self.history.seasons if s <= lead_count), default=1)
        seasonal_leads = get_seasonal_steps(leads, np.array(lead_count), season)
        return np.asarray(forecasts[series, np.minimum(leads, seasonal_leads) - 1])

    @override
    def predict(self, X: Any) -> Array:
        history = self.history
        rows = history.locate_rows(X)
        leads = rows.steps - history.step_count + 1
        is_forecast = (leads > 0) & (rows.series < history.series_count)
        values = np.full(len(X), np.nan)
        values[is_forecast] = self.forecast(rows.series[is_forecast], leads[is_forecast])
        values = history.fill_missing(values, rows)
        return np.maximum(values, 0) if np.nanmin(history.values) >= 0 else values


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
    if column.dtype.kind == "O":  # A name for each step, such as `d_17`.
        return bool(np.array_equal(pd.factorize(column)[0], pd.factorize(steps)[0]))
    if column.dtype.kind not in "Miuf" or not column.is_monotonic_increasing:
        return False
    values = column.to_numpy()
    changes = np.flatnonzero(values[1:] != values[:-1])
    is_indicator = values[0] == 0 and values[-1] == 1
    return not is_indicator and bool((steps[changes] != steps[changes + 1]).all())


@dataclass(frozen=True, kw_only=True)
class ForecastTask(RegressionTask):
    """A number whose series test continues. Every model becomes a forecaster of `panel`."""

    panel: Panel
    series_count: int = 1
    portfolio = "forecast"
    # Subsampling would break the lags, and mutations would overfit the few origins.
    allows_variants = False
    reads_new_labels = True
    target_transforms: ClassVar = {}

    @property
    @override
    def key_columns(self) -> list[str]:
        return self.panel.columns

    @property
    @override
    def fold_key(self) -> str:
        return repr(self.panel)

    @override
    def compute_error_scales(
        self, scaling: ErrorScaling, train: pd.DataFrame, y: Array, plan: Any
    ) -> dict[str, Array]:
        history = SeriesHistory(self.panel, train[self.panel.columns], y)
        rows = history.locate_rows(train)
        lag = scaling.lag or min(history.seasons, default=1)
        # A row's scale ends at its backtest's origin, so that no fold reads its own labels.
        starts = np.array([plan.times[split.validation_indices].min() for split in plan])
        windows = np.maximum(starts.searchsorted(plan.times, "right") - 1, 0)
        values = history.mask_unlaunched_steps()
        changes = np.abs(values[:, lag:] - values[:, :-lag]) ** scaling.power
        stops = np.maximum(starts - self.panel.gap - lag, 0)
        scales = np.hstack([compute_observed_mean(changes[:, :stop]) for stop in stops])
        return {
            "scale": np.nan_to_num(scales[rows.series, windows]),
            "forecast": windows * history.series_count + rows.series,
        }

    @override
    def adapts(self, model_class: Any) -> bool:
        return bool(model_class.is_adaptable)

    @override
    def adapt_model(self, model: Model, max_rows: int | None) -> PanelModel:
        forecaster = model if isinstance(model, PanelModel) else LagRegressor(model, max_rows)
        forecaster.panel = self.panel
        return forecaster

    @override
    def configure_transformer(self, transformer: Any) -> None:
        if hasattr(transformer, "set_panel"):
            transformer.set_panel(self.panel)

    @override
    def estimate_input_shape(self, row_count: int, column_count: int) -> tuple[int, int]:
        return int(np.clip(row_count, MIN_TRAINING_ROWS, MAX_TRAINING_ROWS)), TYPICAL_COLUMN_COUNT


class LagRegressor(PanelModel):
    """Fits `model` on direct forecasts from many earlier origins, for all series at once.

    The target and the lags are measured from each series' level at the origin, in units of its
    scale. The level carries the trend, so that a model that cannot extrapolate need not.
    """

    name = "lag regressor"

    def __init__(self, model: Model, max_rows: int | None) -> None:
        super().__init__({}, model.options)
        self._max_rows = max_rows or MAX_TRAINING_ROWS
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
        planned_count = np.clip(target.structure_row_count, MIN_TRAINING_ROWS, self._max_rows)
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
        weights = np.square(scale) if target.objective.is_quadratic else scale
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
        if len(indices) > self._max_rows:
            # Recent rows are more like the rows to predict.
            priorities = rng.random(len(indices)) / (rows.steps[indices] + 1)
            indices = indices[priorities.argsort()[: self._max_rows]]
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
