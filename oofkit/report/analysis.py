"""Feature importance, drift, and where out-of-fold predictions are wrong."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from oofkit.arrays import Array, squeeze_outputs, subsample_rows
from oofkit.competition import Competition
from oofkit.evaluation import Evaluator, PostProcessor
from oofkit.evaluation.score import MIN_Z_SCORE
from oofkit.features import Features
from oofkit.features.steps import apply_function
from oofkit.formatting import format_number
from oofkit.report import plots
from oofkit.report.plots import Section
from oofkit.store import PredictionRecord, PredictionStore
from oofkit.tasks import LearningTask

MAX_ANALYZED_TARGETS = 3  # Each adds four sections to the page.
MAX_CONFUSION_CLASSES = 12  # More cells would be unreadable.
MAX_SCATTER_POINTS = 1500  # Each point is an element of the SVG.
MAX_SEGMENT_SAMPLE_ROWS = 100_000  # Every column is ranked, so this bounds the time.
MAX_AXIS_LABEL_LENGTH = 50  # The width of a figure, in characters.
MAX_LISTED_ROWS = 10  # A table that can be read at a glance.
MAX_LISTED_COLUMNS = 6  # The width of the page.
MIN_SEGMENT_ROWS = 20  # The mean error of fewer rows is not near normal.
CALIBRATION_BIN_COUNT = 10  # The caption says deciles.
SEGMENT_BIN_COUNT = 8  # Gives each weekday a segment of its own.
MAX_SAMPLED_ROWS = 20_000  # Estimates a fraction or a correlation to under one percent.
MAX_PLOTTED_COLUMNS = 20  # As many bars as one figure holds.
DRIFT_BIN_COUNT = 10  # More bins would show sampling noise as drift.


def build_feature_table(competition: Competition, features: Features) -> pd.DataFrame:
    """Return the raw columns, and those that the feature functions add or replace.

    The rows are those of `competition.table`. Steps that are fitted in each fold are omitted.
    """
    output: Any = competition.table
    for function in features.shared_steps:
        output = apply_function(function, output)
    if not isinstance(output, pd.DataFrame):
        return competition.table
    output = output.rename(columns=str).set_axis(competition.table.index)
    return pd.concat(
        [competition.table.drop(columns=output.columns, errors="ignore"), output], axis=1
    )


def compute_error_correlation(
    records: Sequence[PredictionRecord], store: PredictionStore, evaluator: Evaluator
) -> Array:
    """Return the `(records, records)` correlation of the verified records' OOF residuals.

    Residuals are used because all accurate predictions correlate with the target.
    """
    residuals = [
        _compute_residuals(store.load(record, is_verified=True).oof, evaluator)
        for record in records
    ]
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.corrcoef(residuals), nan=1)


def select_importance_records(records: Sequence[PredictionRecord]) -> list[PredictionRecord]:
    """Return the models that report importance, unless they are far worse than the best that does.

    The margin is the unpaired error, since a paired one would separate nearly equal models.
    """
    models = [record for record in records if record.importance and not record.members]
    if not models:
        return []
    best = max((record.cv_score for record in models), key=lambda score: score.signed_score)
    min_score = best.signed_score - MIN_Z_SCORE * best.error
    return [record for record in models if record.cv_score.signed_score >= min_score]


def compute_mean_importance(records: Sequence[PredictionRecord]) -> dict[str, float]:
    """Return the top features' mean fraction of gain."""
    gains = Counter[str]()
    for record in records:
        gains.update(record.importance)
    total_gain = gains.total() or 1
    return {name: gain / total_gain for name, gain in gains.most_common(MAX_PLOTTED_COLUMNS)}


def compute_drift(competition: Competition, table: pd.DataFrame) -> dict[str, float]:
    """Return the largest total variation distances between train and test, by column of `table`."""
    train_count = len(competition.train_ids)
    train = table.iloc[:train_count]
    test = table.iloc[train_count:].iloc[: len(competition.test_ids)]
    train, test = (part.iloc[subsample_rows(len(part), MAX_SAMPLED_ROWS)] for part in (train, test))
    distances = {}
    for name in train.columns.drop(competition.settings.id, errors="ignore"):
        values = pd.concat([train[name], test[name]], ignore_index=True)
        codes = assign_bins(values, DRIFT_BIN_COUNT)
        train_frequencies, test_frequencies = (
            np.bincount(part, minlength=codes.max() + 1) / len(part)
            for part in np.split(codes, [len(train)])
        )
        distances[name] = float(np.abs(train_frequencies - test_frequencies).sum() / 2)
    return dict(sorted(distances.items(), key=lambda item: -item[1])[:MAX_PLOTTED_COLUMNS])


def _compute_residuals(oof: Array, evaluator: Evaluator) -> Array:
    residuals = []
    for target_index, target in enumerate(evaluator.targets):
        y_true = evaluator.scoring_targets[target_index].y_true
        rows = subsample_rows(len(y_true), MAX_SAMPLED_ROWS)
        predictions = evaluator.select_oof(oof, target_index)[rows]
        expected = squeeze_outputs(target.objective.encode_outputs(y_true[rows]))
        residuals.append(np.ravel(predictions - expected))
    return np.concatenate(residuals)


def assign_bins(values: pd.Series, bin_count: int) -> Array:
    """Return consecutive codes of quantile bins or frequent categories, and of missing values."""
    if values.nunique() > bin_count:
        if values.dtype.kind in "iufM":
            values = (values.rank(method="min") - 1) * bin_count // values.count()
        else:
            frequent_values = values.value_counts().index[:bin_count]
            values = pd.Series(frequent_values.get_indexer(values)).where(values.notna().to_numpy())
    return pd.factorize(values, use_na_sentinel=False)[0]


@dataclass(frozen=True)
class _ScoredRows:
    """One target's scored rows. The arrays are `(rows,)`, except multiclass `predictions`.

    `decisions` are class indices or values. `errors` are 1 minus the true class's probability, or
    errors on the training scale, which are relative if the metric is.
    """

    target: LearningTask
    indices: Array
    y_true: Array
    predictions: Array
    decisions: Array
    errors: Array
    error_name: str


def make_error_sections(
    competition: Competition, oof: Array, table: pd.DataFrame
) -> Iterator[Section]:
    """Yield the error analysis of `oof`, whose shape is `(rows, outputs)`.

    `table` starts with the training rows. The worst rows are shown with its first few columns.
    """
    targets = competition.evaluator.targets
    post_processor = PostProcessor.fit(competition.evaluator, oof)
    diagonal_note = "The diagonal is ideal."
    if competition.evaluator.metric.needs_calibration:
        diagonal_note = "This metric's optimum can lie off the diagonal."
    for target_index, target in enumerate(targets[:MAX_ANALYZED_TARGETS]):
        rows = _select_scored_rows(competition, post_processor, oof, target_index)
        suffix = f" for {target.name}" if len(targets) > 1 else ""
        if not target.classes:
            yield Section(
                f"Residuals{suffix}",
                "Actual minus predicted values. They should center on zero throughout.",
                _plot_residuals(rows),
            )
        else:
            yield Section(
                f"Confusion matrix{suffix}",
                "Row counts, shaded by their fraction of the actual class.",
                _plot_confusion_matrix(rows),
            )
        yield Section(
            f"Calibration{suffix}",
            f"Means by decile of the prediction, with two standard errors. {diagonal_note}",
            _plot_calibration(rows),
        )
        segment_rows = _build_segment_table(table, rows)
        yield Section(
            f"Segments with the most error{suffix}",
            f"The error is {rows.error_name}, and its mean is {format_number(rows.errors.mean())}."
            + ("" if segment_rows else " No segment's mean is significantly higher."),
            rows=segment_rows,
        )
        yield Section(
            f"Worst rows{suffix}",
            "The largest errors often reveal wrong labels or a missing feature.",
            rows=_build_worst_row_table(competition, rows, table.iloc[:, :MAX_LISTED_COLUMNS]),
        )


def _select_scored_rows(
    competition: Competition, post_processor: PostProcessor, oof: Array, target_index: int
) -> _ScoredRows:
    evaluator = competition.evaluator
    metric = evaluator.metric
    target = evaluator.targets[target_index]
    indices = np.flatnonzero(evaluator.get_scored_mask(target_index))
    y_true = evaluator.y[indices, target_index]
    predictions = np.asarray(oof[indices][:, target.output_columns], np.float64)
    decisions = post_processor.transform(oof[indices], target_index)
    decisions = target.select_submitted("label", metric.prediction_type, predictions, decisions)
    decisions = decisions.reshape(len(indices), -1)[:, 0]  # The first of a ranking.

    def compute_value_errors() -> tuple[Array, str]:
        errors = np.abs(metric.to_training_scale(y_true) - metric.to_training_scale(predictions))
        if not metric.relative_power:
            return errors, "the absolute error" + " of log(1 + y)" * metric.is_logarithmic
        magnitudes = (np.abs(y_true) + np.abs(predictions)) / 2
        name = "the absolute error over the mean magnitude of the actual and predicted values"
        return errors / np.where(magnitudes > 0, magnitudes, 1), name

    errors, name = target.compute_errors(y_true, predictions, compute_value_errors)
    return _ScoredRows(target, indices, y_true, predictions, decisions, errors, name)


def _plot_residuals(rows: _ScoredRows) -> str:
    sample = subsample_rows(len(rows.y_true), MAX_SCATTER_POINTS)
    predictions = rows.predictions[sample]
    axes = plots.create_axes()
    axes.plot(predictions, rows.y_true[sample] - predictions, ".", markersize=3, alpha=0.5)
    axes.axhline(0, color="black", linewidth=0.7)
    axes.set(xlabel="predicted", ylabel="residual")
    return plots.to_data_url(axes)


def _plot_confusion_matrix(rows: _ScoredRows) -> str:
    class_count = len(rows.target.classes)
    y_true = rows.y_true.astype(np.intp)
    decisions = rows.decisions.astype(np.intp)
    is_wrong = y_true != decisions
    error_counts = np.bincount(np.r_[y_true[is_wrong], decisions[is_wrong]], minlength=class_count)
    shown_classes = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_CONFUSION_CLASSES])
    labels = [rows.target.classes[index] for index in shown_classes]
    labels += ["others"] * (class_count > MAX_CONFUSION_CLASSES)
    positions = np.full(class_count, len(shown_classes))
    positions[shown_classes] = range(len(shown_classes))
    counts = np.zeros((len(labels), len(labels)), int)
    np.add.at(counts, (positions[y_true], positions[decisions]), 1)
    return plots.plot_confusion_matrix(labels, counts)


def _plot_calibration(rows: _ScoredRows) -> str:
    points = rows.target.get_calibration_points(rows.y_true, rows.predictions)
    values = pd.DataFrame({"predicted": points.predicted, "actual": points.actual.astype(float)})
    bins = values.groupby(assign_bins(values.predicted, CALIBRATION_BIN_COUNT))
    means = bins.mean()
    axes = plots.create_axes()
    center = means.predicted.mean()
    axes.axline((center, center), slope=1, color="black", linewidth=0.7)
    axes.errorbar(means.predicted, means.actual, 2 * bins.actual.sem().fillna(0), fmt="o")
    axes.set(xlabel=points.predicted_name[:MAX_AXIS_LABEL_LENGTH], ylabel=points.actual_name)
    return plots.to_data_url(axes)


def _build_segment_table(table: pd.DataFrame, rows: _ScoredRows) -> list[list[str]]:
    """Return each column's worst bin, ranked by the z-score of its mean error."""
    sample = subsample_rows(len(rows.indices), MAX_SEGMENT_SAMPLE_ROWS)
    table = table.iloc[rows.indices[sample]]
    errors = rows.errors[sample]
    segments = []
    for name in table.columns:
        codes = assign_bins(table[name], SEGMENT_BIN_COUNT)
        counts = np.bincount(codes)
        means = np.bincount(codes, errors) / counts
        z_scores = (means - errors.mean()) * np.sqrt(counts) / (errors.std() or 1)
        code = np.argmax(z_scores * (counts >= MIN_SEGMENT_ROWS))
        if z_scores[code] >= MIN_Z_SCORE and counts[code] >= MIN_SEGMENT_ROWS:
            cells = [
                name,
                _describe_bin(table[name][codes == code]),
                f"{counts[code] / len(errors):.1%}",
                format_number(means[code]),
                f"{means[code] / errors.mean():.2f}×",
            ]
            segments.append((z_scores[code], cells))
    segments.sort(key=lambda segment: -segment[0])
    header = ["column", "values", "rows", "mean error", "against all rows"]
    return [header, *(cells for _, cells in segments[:MAX_LISTED_ROWS])] if segments else []


def _describe_bin(values: pd.Series) -> str:
    if values.nunique(dropna=False) == 1:
        return _format_value(values.iloc[0])
    if values.dtype.kind in "iufM":
        return f"{_format_value(values.min())} to {_format_value(values.max())}"
    return "infrequent values"


def _build_worst_row_table(
    competition: Competition, rows: _ScoredRows, columns: pd.DataFrame
) -> list[list[str]]:
    table = [["id", "actual", "predicted", "error", *columns.columns]]
    for position in np.argsort(-rows.errors, kind="stable")[:MAX_LISTED_ROWS]:
        index = int(rows.indices[position])
        outcomes = (rows.y_true[position], rows.decisions[position])
        table.append(
            [
                str(competition.train_ids[index]),
                *map(rows.target.format_label, outcomes),
                format_number(rows.errors[position]),
                *(_format_value(column.iloc[index]) for _, column in columns.items()),
            ]
        )
    return table


def _format_value(value: object) -> str:
    if pd.isna(value):
        return "missing"
    if isinstance(value, float | np.floating):
        return f"{value:.7g}"
    return plots.truncate_label(str(value).removesuffix(" 00:00:00"))
