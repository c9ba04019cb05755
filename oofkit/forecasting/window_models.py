"""Models that all series share, from a window of recent targets to the whole horizon."""

from typing import ClassVar, NamedTuple, override

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from oofkit.arrays import EPSILON, Array
from oofkit.forecasting.forecaster import MAX_WEIGHT_QUANTILE, UnivariateModel
from oofkit.forecasting.history import compute_observed_mean, get_seasonal_steps
from oofkit.models.base import ResourceProfile, register_model
from oofkit.models.zoo.mlp import HUBER_WIDTH, Network, Optimizer
from oofkit.tasks import TrainingTarget

# N-BEATS (Oreshkin et al., 2020) reads two to seven horizons.
CONTEXT_HORIZONS = 4
CONTEXT_SEASONS = 3  # Gives two seasonal differences for each phase.
MIN_CONTEXT_STEPS = 16  # Four quarterly cycles, or enough for a slope.
MAX_CONTEXT_STEPS = 400  # A year of days, or two weeks of hours. The cost is proportional.
MIN_CONTEXT_FRACTION = 1 / 3  # An emptier window is unlike those at the origin.
MAX_WINDOW_ELEMENTS = 15_000_000  # 60 MB for each copy.
SERIES_SCALE_FRACTION = 0.1  # Keeps the scale of a flat window near that of its series.
MIN_RELATIVE_CHANGE = 0.01  # Bounds the logarithm for a flat window.

REWEIGHTING_PASS_COUNT = 4  # Each costs one Gram matrix, and the first few gain the most.
BATCH_WINDOWS = 256  # Amortizes the optimizer's cost for each step.
AVERAGED_STEP_FRACTION = 1 / 8  # The average of the weights spans this last part of the steps.


class Windows(NamedTuple):
    """A model's inputs. A forecast is `baselines + scales * outputs`."""

    inputs: Array
    baselines: Array
    scales: Array


class WindowModel(UnivariateModel):
    """Fitted on as many random windows as the parameter `windows` says.

    With the parameter `differences`, it also reads the changes over the shortest season, and
    predicts the error of the seasonal naive forecast.
    """

    library = "numpy"

    def fit_windows(self, inputs: Array, y: Array, weights: Array) -> None:
        """Fit `(windows, leads)` targets, which are NaN where missing. Each window has a weight."""
        raise NotImplementedError

    def predict_windows(self, inputs: Array) -> Array:
        """Return the `(windows, leads)` outputs."""
        raise NotImplementedError

    @override
    def fit_history(self, X: pd.DataFrame, target: TrainingTarget) -> None:
        history = self.history
        self._lead_count = history.panel.gap + history.panel.horizon
        self._seasons = [season for season in history.seasons if season < history.structure_steps]
        lengths = [CONTEXT_SEASONS * season + 1 for season in self._seasons]
        length = max(MIN_CONTEXT_STEPS, CONTEXT_HORIZONS * self._lead_count, *lengths)
        self._context_steps = min(length, history.structure_steps, MAX_CONTEXT_STEPS)
        self._seasons = [season for season in self._seasons if season < self._context_steps]
        values = history.mask_unlaunched_steps()
        series, origins = self._sample_origins(values)
        windows, futures = self._create_windows(values, series, origins)
        y = (futures - windows.baselines) / windows.scales
        weights = windows.scales ** (2 if self.objective.is_quadratic else 1)
        if target.sample_weight is not None:
            series_weights = pd.Series(target.sample_weight).groupby(history.locate_rows(X).series)
            weights = weights * series_weights.mean().to_numpy()[series, None]
        weights = np.minimum(weights, np.quantile(weights, MAX_WEIGHT_QUANTILE))
        weights = weights / weights.mean() if weights.any() else np.ones_like(weights)
        self.fit_windows(windows.inputs, y.astype(np.float32), weights.astype(np.float32))

    @override
    def forecast(self, series: Array, leads: Array) -> Array:
        values = self.history.mask_unlaunched_steps()
        origins = np.full(len(values), values.shape[1] - 1)
        windows, _ = self._create_windows(values, np.arange(len(values)), origins)
        outputs = self.predict_windows(windows.inputs)
        return self.look_up_forecasts(windows.baselines + windows.scales * outputs, series, leads)

    def _sample_origins(self, values: Array) -> tuple[Array, Array]:
        """Return random series and origins, each followed by an observed step."""
        is_observed = ~np.isnan(values)
        counts = is_observed.cumsum(axis=1, dtype=np.int32)
        totals = counts[:, -1:]
        min_counts = np.minimum(MIN_CONTEXT_FRACTION * self._context_steps, totals // 2)
        series, steps = np.nonzero(is_observed & (counts > min_counts))
        # Late origins are more like the last one, and a long series should not dominate.
        odds = counts[series, steps] / totals[series, 0] ** 1.5
        max_count = MAX_WINDOW_ELEMENTS // (self._context_steps + self._lead_count)
        rng = np.random.default_rng(self.options.seed)
        indices = rng.choice(
            len(series), min(self.params["windows"], max_count), p=odds / odds.sum()
        )
        return series[indices], steps[indices] - 1

    def _create_windows(
        self, values: Array, series: Array, origins: Array
    ) -> tuple[Windows, Array]:
        """Return the normalized windows up to `origins`, and the targets that follow them."""
        length = self._context_steps
        # Single precision would lose the variation around a large mean.
        offsets = np.nan_to_num(compute_observed_mean(values))
        values = (values - offsets).astype(np.float32)
        padded = np.pad(values, ((0, 0), (length, self._lead_count)), constant_values=np.nan)
        spans = sliding_window_view(padded, length + self._lead_count, axis=1)[series, origins + 1]
        context = spans[:, :length]
        season = min(self._seasons, default=1)
        means = compute_observed_mean(context)
        levels = compute_observed_mean(context[:, -season:])
        levels = np.where(np.isnan(levels), means, levels)
        scales = _compute_scales(context - means, values, series)
        normalized = (np.where(np.isnan(context), means, context) - levels) / scales
        angles = 2 * np.pi * origins[:, None] / np.array(self._seasons)
        inputs = [
            normalized,
            np.arcsinh((levels + offsets[series]) / scales) / 2,
            np.isnan(context).mean(axis=1, keepdims=True),
            np.log(compute_observed_mean(np.abs(np.diff(normalized))) + MIN_RELATIVE_CHANGE),
            np.ones_like(levels),
            np.sin(angles),
            np.cos(angles),
        ]
        baselines = levels
        if self._seasons and self.params["differences"]:
            changes, series_changes = (x[:, season:] - x[:, :-season] for x in (context, values))
            change_scales = _compute_scales(changes, series_changes, series)
            change_scales = np.where(np.isnan(change_scales), scales, change_scales)
            inputs += [changes / change_scales, np.log(change_scales / scales)]
            naive = context[
                :, get_seasonal_steps(np.arange(self._lead_count), np.array(-1), season)
            ]
            baselines = np.where(np.isnan(naive), levels, naive)
            scales = change_scales
        matrix = np.nan_to_num(np.hstack(inputs, dtype=np.float32))
        windows = Windows(matrix, baselines + offsets[series], np.nan_to_num(scales, nan=EPSILON))
        return windows, spans[:, length:] + offsets[series]


def _compute_scales(window_deviations: Array, series_deviations: Array, series: Array) -> Array:
    """Return each window's mean absolute deviation, plus a part of its series'."""
    window_scales, series_scales = (
        compute_observed_mean(np.abs(x)) for x in (window_deviations, series_deviations)
    )
    return np.asarray(window_scales + SERIES_SCALE_FRACTION * series_scales[series] + EPSILON)


@register_model
class WindowLinear(WindowModel):
    """One ridge regression for all series, from a window of recent targets to the whole horizon."""

    name = "window-linear"
    defaults: ClassVar = {"alpha": 0.01, "windows": 10_000, "differences": True}
    search_space: ClassVar = {"alpha": (0.001, 1.0), "differences": [True, False]}

    @override
    def fit_windows(self, inputs: Array, y: Array, weights: Array) -> None:
        """Iterate to impute the missing targets, and to approximate an absolute error."""
        penalty = self.params["alpha"] * np.eye(inputs.shape[1])
        is_observed = ~np.isnan(y)
        fitted = np.zeros_like(y)
        pass_weights = weights
        for _ in range(REWEIGHTING_PASS_COUNT):
            roots = np.sqrt(pass_weights / pass_weights.sum())
            design = inputs * roots
            moments = design.T @ (np.where(is_observed, y, fitted) * roots)
            self._coefficients = np.linalg.solve(design.T @ design + penalty, moments)
            fitted = inputs @ self._coefficients.astype(np.float32)
            if not self.objective.is_quadratic:
                errors = np.nan_to_num(compute_observed_mean(np.abs(y - fitted)))
                pass_weights = weights / (errors + HUBER_WIDTH)
        cell_weights = np.broadcast_to(weights, y.shape)[is_observed]
        self._bias = self.objective.fit_constant((y - fitted)[is_observed], cell_weights)

    @override
    def predict_windows(self, inputs: Array) -> Array:
        return np.asarray(inputs @ self._coefficients + self._bias)


@register_model
class WindowMLP(WindowModel):
    """One network for all series, from a window of recent targets to the whole horizon."""

    name = "window-mlp"
    defaults: ClassVar = {
        "steps": 300,
        "width": 96,
        "depth": 2,
        "learning_rate": 0.005,
        "decay": 1.2,
        "windows": 15_000,
        "differences": False,
    }
    search_space: ClassVar = {
        "steps": (200, 3000),
        "decay": (0.1, 2.0),
        "differences": [True, False],
    }
    resources = ResourceProfile(memory_multiplier=10, min_time_fraction=0.5)

    @override
    def fit_windows(self, inputs: Array, y: Array, weights: Array) -> None:
        params = self.params
        rng = np.random.default_rng(self.options.seed)
        weights = weights * ~np.isnan(y) / BATCH_WINDOWS
        y = np.nan_to_num(y)
        network = Network([inputs.shape[1], *[params["width"]] * params["depth"], y.shape[1]])
        network.initialize(rng, 0.0)
        self._network = Network(network.layer_sizes)
        optimizer = Optimizer(network, params["learning_rate"], params["decay"])
        dropout_masks = [np.ones(1, np.float32)] * params["depth"]
        for step in range(1, params["steps"] + 1):
            indices = rng.integers(len(inputs), size=BATCH_WINDOWS)
            batch = inputs[indices]
            layers = network.forward(batch, dropout_masks)
            delta = self.objective.compute_gradient(y[indices], layers[-1], HUBER_WIDTH)
            gradient = network.backward(batch, layers, delta * weights[indices], sparsity=0)
            optimizer.apply_gradient(gradient, step)
            rate = 1 / (1 + AVERAGED_STEP_FRACTION * (step - 1))
            self._network.parameters += rate * (network.parameters - self._network.parameters)
            if self.options.remaining_seconds < 0:
                self.is_truncated = True
                self._effective_params = {"steps": step}
                break

    @override
    def predict_windows(self, inputs: Array) -> Array:
        return self._network.forward(inputs)[-1]
