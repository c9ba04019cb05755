"""Compare cross-validated scores with test scores on generated competitions.

    python benchmarks/calibration.py [FIRST_SEED [COUNT]] [--fixed]

Each seed gives one competition whose test answers are known. A row shows oofkit's test error over
a simple baseline's, and the test error minus the cross-validated one in standard errors. `--fixed`
trains a fixed list of models in place of a timed search. Seeds from 1000 give survival and
multi-label targets.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import print_header, print_row
from scipy import special, stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge

import oofkit

# Row counts at which a model, an encoder or the search changes its method.
ROW_THRESHOLDS = (300, 1500, 2500, 5000, 6000, 10_000, 20_000, 30_000, 40_000, 50_000, 100_000)
# Below a threshold, above it for the refit alone, and above it for the folds too.
ROW_FACTORS = (0.95, 1.05, 1.3)
HISTORY_SEASONS = (0.5, 0.9, 1.0, 1.1, 1.4, 1.9, 2.1, 3.2)
MAX_ERROR_RATIO = 1.25
MAX_Z_SCORE = 3
FEATURE_COUNT = 6
CLASS_COUNT = 4
FIRST_STRUCTURED_SEED = 1000
LABELS = np.array(["p", "q", "r", "s"])
METRICS_BY_TASK = {
    "binary": ("auc", "logloss", "accuracy", "f1", "average_precision"),
    "multiclass": ("logloss", "accuracy", "macro_f1"),
    "regression": ("rmse", "mae", "r2", "rmsle", "spearman", "pinball@0.9"),
    "ordinal": ("qwk",),
}
STRUCTURED_METRICS_BY_TASK = {
    "survival": ("concordance",),
    "multilabel": ("micro_f1", "macro_f1", "samples_f1"),
}
# The pandas frequency, the steps in a year, and the horizons.
CALENDARS = (("D", 365, (14, 28, 56)), ("W", 52, (4, 8, 13)), ("MS", 12, (2, 3)))


def _complement(score: Callable[..., float], **options: object) -> Callable[..., float]:
    return lambda y_true, y_pred: 1 - score(y_true, y_pred, **options)


def _compute_spearman(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    return stats.spearmanr(y_true, y_pred).statistic if np.ptp(y_pred) else 0.0


def _compute_concordance(signed_times: pd.Series, risks: np.ndarray) -> float:
    """Count the pairs directly. A censored row's time is negative."""
    times = np.abs(signed_times.to_numpy())
    event_indices = np.flatnonzero(signed_times > 0)
    signs = (np.sign(risks[index] - risks[times > times[index]]) for index in event_indices)
    sign_total, pair_count = np.sum([(values.sum(), len(values)) for values in signs], axis=0)
    return (1 + sign_total / pair_count) / 2


def _compute_f1(y_true: pd.Series, y_pred: np.ndarray, average: str) -> float:
    """Score classes, or cells that list labels."""
    if not isinstance(y_true.iloc[0], str):
        return metrics.f1_score(y_true, y_pred, average=average)
    return metrics.f1_score(_to_indicators(y_true), _to_indicators(y_pred), average=average)


def _to_indicators(cells: pd.Series | np.ndarray) -> np.ndarray:
    return np.array([[label in cell for label in LABELS] for cell in cells])


def _to_lists(indicators: np.ndarray) -> np.ndarray:
    return np.array([str(LABELS[row].tolist()) for row in indicators], object)


ERROR_FUNCTIONS: dict[str, Callable[..., float]] = {
    "auc": _complement(metrics.roc_auc_score),
    "average_precision": _complement(metrics.average_precision_score),
    "logloss": metrics.log_loss,
    "accuracy": _complement(metrics.accuracy_score),
    "f1": _complement(metrics.f1_score),
    "macro_f1": _complement(_compute_f1, average="macro"),
    "micro_f1": _complement(_compute_f1, average="micro"),
    "samples_f1": _complement(_compute_f1, average="samples"),
    "concordance": _complement(_compute_concordance),
    "qwk": _complement(metrics.cohen_kappa_score, weights="quadratic"),
    "rmse": metrics.root_mean_squared_error,
    "rmsle": metrics.root_mean_squared_log_error,
    "mae": metrics.mean_absolute_error,
    "r2": _complement(metrics.r2_score),
    "spearman": _complement(_compute_spearman),
    "pinball@0.9": partial(metrics.mean_pinball_loss, alpha=0.9),
}


@dataclass(frozen=True)
class Competition:
    """Tables with the target `y`, and the test error of a simple baseline."""

    description: str
    metric: str
    train: pd.DataFrame
    test: pd.DataFrame
    baseline_error: float
    fixed_models: tuple[str, ...]
    repeat_count: int = 1
    has_test_shift: bool = False


@dataclass(frozen=True)
class Outcome:
    """`z_score` counts the sampling error of both scores, and `cv_z_score` that of CV alone."""

    cv_error: float
    test_error: float
    error_ratio: float
    z_score: float
    cv_z_score: float


def generate_competition(seed: int, max_rows: float = np.inf) -> Competition:
    rng = np.random.default_rng(seed)
    layout = rng.choice(["independent", "groups", "time", "forecast"], p=[0.25, 0.15, 0.35, 0.25])
    is_structured = seed >= FIRST_STRUCTURED_SEED
    if layout == "forecast":
        if not is_structured:
            return _generate_forecast(rng)
        layout = "independent"
    thresholds = np.array([count for count in ROW_THRESHOLDS if count <= max_rows])
    odds = thresholds**-0.3  # Large tables take longer, so they are rarer.
    row_count = int(rng.choice(thresholds, p=odds / odds.sum()) * rng.choice(ROW_FACTORS))
    if is_structured:
        task = list(STRUCTURED_METRICS_BY_TASK)[seed % len(STRUCTURED_METRICS_BY_TASK)]
    else:
        task = rng.choice(list(METRICS_BY_TASK), p=[0.35, 0.15, 0.42, 0.08])
    return _generate_table(rng, layout, task, row_count)


def _generate_table(
    rng: np.random.Generator, layout: str, task: str, train_count: int
) -> Competition:
    metric = str(rng.choice((METRICS_BY_TASK | STRUCTURED_METRICS_BY_TASK)[task]))
    test_count = train_count // 5 if layout == "time" else max(train_count // 2, 3000)
    row_count = train_count + test_count
    X = rng.normal(size=(row_count, FEATURE_COUNT)).round(3)
    table = pd.DataFrame(X).add_prefix("x")
    table["kind"] = pd.Series(rng.integers(8, size=row_count)).map("abcdefgh".__getitem__)
    signal = X[:, :3] @ rng.normal(size=3) + rng.normal() * X[:, 3] * X[:, 4]
    signal += rng.normal(0, 0.5, 8)[pd.factorize(table.kind, sort=True)[0]]
    traits = [layout, task, f"{train_count} rows"]
    if rng.random() < 0.12:
        signal[:] = 0
        traits.append("noise")
    has_test_shift = False
    if layout == "groups":
        size = rng.choice([4, 20])
        groups = np.r_[np.arange(train_count), row_count + np.arange(test_count)] // size
        table["patient"] = pd.Series(rng.permutation(10**6)[groups]).map("p{}".format)
        signal += rng.normal(size=groups.max() + 1)[groups]
    elif layout == "time":
        seasons = rng.choice(HISTORY_SEASONS)
        days = np.arange(row_count) * int(365 * seasons) // train_count
        table["date"] = pd.Timestamp("2019-01-01") + pd.to_timedelta(days + rng.integers(365), "D")
        if rng.random() < 0.3:
            table["month"] = table.date.dt.month
        level, time_traits = _generate_levels(rng, days / 365, days[train_count] / 365)
        signal += level[0]
        traits += [f"{seasons} years", *time_traits]
        has_test_shift = "test shift" in time_traits
    table["y"] = _draw_labels(rng, signal, task, metric)
    table.insert(0, "id", rng.permutation(row_count))
    repeat_count = 3 if layout != "time" and train_count < 5000 and rng.random() < 0.3 else 1
    traits += ["repeats"] * (repeat_count > 1)
    train, test = table[:train_count], table[train_count:]
    baseline = _predict_linear(train, test, task, metric)
    error = ERROR_FUNCTIONS[metric](test.y, baseline)
    models = ("ridge", "lightgbm")
    description = ", ".join(traits)
    return Competition(
        description, metric, train, test, error, models, repeat_count, has_test_shift
    )


def _generate_levels(
    rng: np.random.Generator, years: np.ndarray, train_years: float, series_count: int = 1
) -> tuple[np.ndarray, list[str]]:
    """Return `(series, times)` levels, in units of the noise, and the names of their parts."""
    shape = (series_count, 1)
    parts = {
        "trend": rng.choice([-3, 3]) * rng.uniform(0.3, 1, shape) * (years / train_years - 0.5),
        "season": rng.uniform(0.5, 1.5, shape) * np.sin(2 * np.pi * (years + rng.random())),
        "late shift": rng.choice([-2, 2]) * (years > rng.uniform(0.7, 0.95) * train_years),
        "test shift": rng.choice([-2, 2]) * (years >= train_years),
    }
    is_used = rng.random(len(parts)) < [0.5, 0.4, 0.15, 0.06]
    names = [name for name, has_part in zip(parts, is_used, strict=True) if has_part]
    return sum((parts[name] for name in names), np.zeros((series_count, len(years)))), names


def _draw_labels(
    rng: np.random.Generator, signal: np.ndarray, task: str, metric: str
) -> np.ndarray:
    if task == "regression":
        values = signal + rng.normal(size=len(signal))
        return (np.exp(3 + values / 3) if metric == "rmsle" else 100 + 10 * values).round(3)
    if task == "survival":
        times = np.exp(rng.normal(size=len(signal)) - signal)
        limits = rng.exponential(np.median(times) * rng.choice([1, 5]), len(times))
        return np.where(times < limits, times, -limits)
    if task == "multilabel":
        shape = (len(signal), len(LABELS))
        values = signal[:, None] * rng.normal(size=len(LABELS)) + rng.logistic(size=shape)
        cutoffs = map(np.quantile, values.T, np.linspace(0.5, 0.9, len(LABELS)), strict=True)
        values -= list(cutoffs)
        return _to_lists((values > 0) | (values == values.max(axis=1, keepdims=True)))
    values = signal + rng.logistic(size=len(signal))
    if task == "binary":
        return (values > np.quantile(values, rng.choice([0.5, 0.8]))).astype(int)
    return np.digitize(values, np.quantile(values, np.arange(1, CLASS_COUNT) / CLASS_COUNT))


def _predict_linear(train: pd.DataFrame, test: pd.DataFrame, task: str, metric: str) -> np.ndarray:
    """Fit a linear model. With dates, the latest twentieth of train has its own intercept."""
    table = pd.concat([train, test])
    X = pd.get_dummies(table.filter(regex="^x|kind"), dtype=float)
    if "date" in table:
        X["is_recent"] = np.arange(len(X)) >= 0.95 * len(train)
    X_train, X_test = X[: len(train)], X[len(train) :]
    if task == "survival":
        return -Ridge().fit(X_train, np.log(train.y.abs())).predict(X_test)
    if task == "multilabel":
        classifier = LogisticRegression(class_weight="balanced")
        columns = [classifier.fit(X_train, y).predict(X_test) for y in _to_indicators(train.y).T]
        return _to_lists(np.column_stack(columns))
    if task in ("binary", "multiclass"):
        weights = "balanced" if "f1" in metric else None
        classifier = LogisticRegression(class_weight=weights).fit(X_train, train.y)
        if metric in ("accuracy", "f1", "macro_f1"):
            return classifier.predict(X_test)
        probabilities = classifier.predict_proba(X_test)
        return probabilities[:, 1] if task == "binary" else probabilities
    y = np.log1p(train.y) if metric == "rmsle" else train.y
    regressor = Ridge().fit(X_train, y)
    predictions = regressor.predict(X_test)
    if metric == "pinball@0.9":
        return predictions + np.quantile(y - regressor.predict(X_train), 0.9)
    if metric == "qwk":
        return predictions.round().clip(0, CLASS_COUNT - 1).astype(int)
    return np.expm1(predictions) if metric == "rmsle" else predictions


def _generate_forecast(rng: np.random.Generator) -> Competition:
    frequency, year_steps, horizons = CALENDARS[rng.choice(3, p=[0.5, 0.3, 0.2])]
    seasons = rng.choice(HISTORY_SEASONS)
    train_steps = max(int(seasons * year_steps), 12)
    step_count = train_steps + rng.choice(horizons)
    series_count = rng.choice([5, 20, 60])
    steps = np.arange(step_count)
    levels, traits = _generate_levels(
        rng, steps / year_steps, train_steps / year_steps, series_count
    )
    if frequency == "D":
        levels += rng.normal(0, 0.7, 7)[steps % 7]
    scales = rng.uniform(20, 200, (series_count, 1))
    kind = rng.choice(["counts", "amounts", "random walk", "totals"], p=[0.35, 0.35, 0.15, 0.15])
    noise = rng.normal(size=levels.shape)
    values = {
        "counts": lambda: rng.poisson(scales / 10 * np.exp(levels / 4)),
        "amounts": lambda: scales * np.exp((levels + noise) / 10),
        "random walk": lambda: 500 + scales + 3 * (levels + noise.cumsum(axis=1)),
        "totals": lambda: rng.poisson(scales * 2 * special.expit(levels / 3)).cumsum(axis=1),
    }[kind]().round(2)
    dates = pd.date_range("2019-01-01", periods=step_count + 400, freq=frequency)
    dates = dates[rng.integers(year_steps) :][:step_count]
    table = pd.DataFrame(
        {
            "id": np.arange(values.size),
            "date": dates.repeat(series_count),
            "shop": np.tile([f"shop {index}" for index in range(series_count)], step_count),
            "y": values.T.ravel(),
        }
    )
    train, test = table[: train_steps * series_count], table[train_steps * series_count :]
    metric = str(rng.choice(["rmse", "mae", "rmsle"]))
    leads = np.arange(step_count - train_steps)
    periods = [1, 7 if frequency == "D" else year_steps]
    naive_forecasts = (values[:, train_steps - period + leads % period] for period in periods)
    errors = [
        ERROR_FUNCTIONS[metric](test.y, forecast.T.ravel())
        for period, forecast in zip(periods, naive_forecasts, strict=True)
        if period <= train_steps
    ]
    size = f"{series_count} x {train_steps} {frequency}"
    description = ", ".join(["forecast", kind, size, *traits])
    models = ("seasonal-linear", "seasonal-naive", "lightgbm")
    has_test_shift = "test shift" in traits
    return Competition(description, metric, train, test, min(errors), models, 1, has_test_shift)


def run_competition(competition: Competition, directory: Path, *, is_fixed: bool) -> Outcome:
    """Run oofkit in `directory`, and score its submission."""
    source = directory / "source"
    source.mkdir(parents=True)
    train = competition.train
    if competition.metric == "concordance":
        train = train.assign(y=train.y.abs(), event=(train.y > 0).astype(int))
    train.to_csv(source / "train.csv", index=False)
    competition.test.drop(columns="y").to_csv(source / "test.csv", index=False)
    workspace = oofkit.Workspace.create(source, directory / "workspace", metric=competition.metric)
    if competition.repeat_count > 1:
        path = workspace.path / "competition.toml"
        lines = [line for line in path.read_text().splitlines() if not line.startswith("folds")]
        path.write_text("\n".join([*lines, f"folds = {{ repeats = {competition.repeat_count} }}"]))
    if is_fixed:
        selection = workspace.run(models=list(competition.fixed_models))
    else:
        selection = workspace.run(time=6 + len(competition.train) / 5000)
    submission = pd.read_csv(workspace.path / "submission.csv", index_col="id")
    predictions = submission.loc[competition.test.id].squeeze(axis=1).to_numpy()
    test_error = ERROR_FUNCTIONS[competition.metric](competition.test.y, predictions)
    score = selection.record.cv_score
    cv_error = 1 - score.value if score.greater_is_better else score.value
    cv_z_score = (test_error - cv_error) / max(score.error, 1e-12)
    cv_plan = workspace.competition.cv_plan
    # Under time folds the standard error already describes one new period.
    size_ratio = 0 if cv_plan.is_time_ordered else cv_plan.oof_mask.sum() / len(competition.test)
    ratio = test_error / competition.baseline_error
    return Outcome(cv_error, test_error, ratio, cv_z_score / np.sqrt(1 + size_ratio), cv_z_score)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("count", type=int, nargs="?", default=200)
    parser.add_argument("--fixed", action="store_true")
    arguments = parser.parse_args()
    logging.getLogger("oofkit").setLevel(logging.WARNING)
    outcomes: dict[bool, list[Outcome]] = {False: [], True: []}
    print_header("Seed", "Competition", "Metric", "CV error", "Test error", "Ratio", "z", "Failure")
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        competition = generate_competition(seed)
        with tempfile.TemporaryDirectory() as directory:
            outcome = run_competition(competition, Path(directory), is_fixed=arguments.fixed)
        outcomes[competition.has_test_shift].append(outcome)
        failures = ["ratio"] * int(outcome.error_ratio > MAX_ERROR_RATIO)
        failures += ["z"] * int(abs(outcome.z_score) > MAX_Z_SCORE)
        print_row(
            seed,
            competition.description,
            competition.metric,
            f"{outcome.cv_error:.4g}",
            f"{outcome.test_error:.4g}",
            f"{outcome.error_ratio:.2f}",
            f"{outcome.z_score:+.1f}",
            " and ".join(failures),
        )
    print_header("Test level", "Count", "Mean ratio", "Ratio over 1.25", "Within 3 z", "CV's alone")
    for has_test_shift, group in outcomes.items():
        table = pd.DataFrame(map(vars, group))
        if group:
            print_row(
                "shifts" if has_test_shift else "continues",
                len(table),
                f"{stats.gmean(table.error_ratio):.3f}",
                (table.error_ratio > MAX_ERROR_RATIO).sum(),
                (table.z_score.abs() <= MAX_Z_SCORE).sum(),
                (table.cv_z_score.abs() <= MAX_Z_SCORE).sum(),
            )


if __name__ == "__main__":
    main()
