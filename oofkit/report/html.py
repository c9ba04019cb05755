"""The report's content: comparisons of the records, and where the selection's errors are."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from oofkit.arrays import Array, squeeze_outputs, subsample_rows
from oofkit.competition import Competition
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import Evaluator, PostProcessor
from oofkit.evaluation.score import MIN_Z_SCORE
from oofkit.features import Features
from oofkit.features.steps import apply_function
from oofkit.file_io import write_bytes
from oofkit.formatting import format_number
from oofkit.report import plots
from oofkit.report.forecasts import make_forecast_sections
from oofkit.report.plots import Section
from oofkit.store import PredictionRecord, PredictionStore, RecordKind
from oofkit.submissions import SubmissionHistory, describe_score
from oofkit.training import EnsembleBuilder

logger = logging.getLogger("oofkit")

MAX_PLOTTED_ROWS = 20  # As many records or bars as one figure holds.
MAX_LABELED_ITEMS = 8  # More labels would overlap.
MAX_LEGEND_FOLDS = 10  # The color cycle then repeats.
MIN_DRIFT_TEST_ROWS = 20  # Two rows for each bin.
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
DRIFT_BIN_COUNT = 10  # More bins would show sampling noise as drift.
# The end of the template's title element. It identifies the files that oofkit may overwrite.
REPORT_SIGNATURE = " · oofkit</title>".encode()


def write_report(
    competition: Competition,
    store: PredictionStore,
    features: Features,
    records: Sequence[PredictionRecord],
    notes: Mapping[str, str],
    selected_name: str,
) -> Path:
    """Write report.html, or oofkit-report.html if that name holds another file.

    Parameters
    ----------
    competition : Competition
        The data that the records were scored on.
    store : PredictionStore
        Holds the records' arrays.
    features : Features
        The recipe's. The columns of its functions are analyzed with the raw ones.
    records : sequence of PredictionRecord
        The leaderboard, best first.
    notes : mapping of str to str
        Each record's leaderboard note, by name.
    selected_name : str
        The record in submission.csv, or an empty string.

    Returns
    -------
    Path
        The written file.
    """
    if not records:
        raise OofkitError("There is nothing to report yet. Train a model with `oofkit run`.")
    path = _choose_path(store.paths.report_file)
    selected = next((record for record in records if record.name == selected_name), None)
    eligible = [record for record in records if not record.exclusion_reason] or list(records)
    analyzed = selected or eligible[0]
    if not analyzed.is_scored:
        analyzed = next(record for record in records if record.name in analyzed.members)
    ensemble = next((record for record in (analyzed, *eligible) if record.members), None)
    table = _build_feature_table(competition, features)
    tree_models, importance = _compute_importance(eligible)
    column_names = sorted(
        table.columns.drop(competition.id_feature_name, errors="ignore"),
        key=lambda name: -importance.get(name, 0),
    )
    with plots.use_style():
        errors = list(_make_error_sections(competition, store, analyzed, table[column_names]))
        comparisons = [
            *_make_score_sections(eligible, analyzed),
            ensemble and _make_weight_section(ensemble),
            _make_climb_section(competition, store, records),
            _make_public_score_section(store),
            _make_correlation_section(competition.evaluator, store, eligible, ensemble),
            _make_importance_section(tree_models, importance) if importance else None,
            _make_drift_section(competition, table),
        ]
    source = Path(__file__).with_name("report.html.jinja").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        competition=competition,
        records=records,
        notes=notes,
        selected=selected,
        sections_by_heading={
            "Models and data": list(filter(None, comparisons)),
            f"Out-of-fold errors of {analyzed.name}": errors,
        },
        format_number=format_number,
        describe_score=describe_score,
    )
    write_bytes(path, page.encode())
    return path


def _choose_path(default_path: Path) -> Path:
    alternative_path = default_path.with_stem(f"oofkit-{default_path.stem}")
    for path in (default_path, alternative_path):
        if not path.exists() or (path.is_file() and REPORT_SIGNATURE in path.read_bytes()):
            return path
        logger.warning("oofkit did not write %s, so it is left unchanged.", path)
    raise OofkitError(f"Move or rename {default_path}, and run `oofkit report` again.")


def _build_feature_table(competition: Competition, features: Features) -> pd.DataFrame:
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


def _make_score_sections(
    records: Sequence[PredictionRecord], selected: PredictionRecord
) -> Iterator[Section]:
    records = [r for index, r in enumerate(records) if index < MAX_PLOTTED_ROWS or r is selected]
    names = [record.name for record in records]
    axes = plots.create_row_axes(names, selected.cv_score.metric)
    for row, record in enumerate(records):
        error = record.cv_score.error
        axes.errorbar(record.score, row, xerr=error, fmt="o", color=plots.COLORS[record.kind])
    caption = "Bars span one standard error each way. Ensembles are orange."
    yield Section("Cross-validated scores", caption, plots.to_data_url(axes))

    axes = plots.create_row_axes(names, selected.cv_score.metric)
    scores = np.array([record.cv_score.folds for record in records])
    lines = axes.plot(scores, range(len(records)), "o-", linewidth=0.6, markersize=3.5)
    if len(lines) <= MAX_LEGEND_FOLDS:
        labels = list(map(str, range(len(lines))))
        axes.figure.legend(lines, labels, title="fold", loc="outside right upper")
    caption = "A gain that appears in every fold is less likely to be noise."
    yield Section("Fold scores", caption, plots.to_data_url(axes))


def _make_weight_section(ensemble: PredictionRecord) -> Section:
    weights = pd.Series(ensemble.weights, dtype=float)
    weights = weights[weights != 0].sort_values(key=abs, ascending=False, kind="stable")
    return Section(
        f"Weights of {ensemble.name}",
        f"Members with a nonzero weight: {len(weights)} of {len(ensemble.weights)}.",
        plots.plot_bars(dict(weights[:MAX_PLOTTED_ROWS]), "weight", RecordKind.ENSEMBLE),
    )


def _make_climb_section(
    competition: Competition, store: PredictionStore, records: Sequence[PredictionRecord]
) -> Section | None:
    """Plot the members' absolute weights after each hill-climbing step, stacked."""
    if climb := next((record for record in records if record.climb_path), None):
        caption = f"The weights after each step of {climb.name}, over {len(climb.members)} members."
        steps = climb.climb_path
    else:
        caption = "The weights after each step. The climb command stores this ensemble."
        steps = EnsembleBuilder(competition, store).compute_climb_path(store.get_eligible_records())
    if not steps:
        return None
    weights = pd.DataFrame(steps).fillna(0).sort_index(axis=1)
    weights = weights.sort_values(len(steps) - 1, axis=1, ascending=False, kind="stable").abs()
    labels = list(map(plots.truncate_label, weights.columns[:MAX_LABELED_ITEMS]))
    layers = weights.T.groupby(np.minimum(range(weights.shape[1]), MAX_LABELED_ITEMS)).sum()
    axes = plots.create_axes(xlabel="step", ylabel="weight", xmargin=0, ymargin=0)
    bands = axes.stackplot(weights.index + 1, layers, step="mid", alpha=0.9)
    axes.figure.legend(bands, [*labels, "others"][: len(bands)], loc="outside right upper")
    return Section("Hill-climbing path", caption, plots.to_data_url(axes))


def _make_public_score_section(store: PredictionStore) -> Section:
    title = "Cross-validated against public scores"
    history = SubmissionHistory.read(store.paths)
    if not (scored := [item for item in history if None not in (item.cv_score, item.public)]):
        return Section(title, "This figure appears after the first scored submission.")
    points = np.array([(item.cv_score, item.public) for item in scored])
    axes = plots.create_axes(xlabel="cross-validated score", ylabel="public score")
    axes.scatter(points[:, 0], points[:, 1], color=plots.COLORS[RecordKind.ENSEMBLE])
    for item, point in zip(scored[:MAX_LABELED_ITEMS], points, strict=False):
        axes.annotate(plots.truncate_label(item.name), point, (4, 4), textcoords="offset points")
    return Section(title, "They should rise together.", plots.to_data_url(axes))


def _make_correlation_section(
    evaluator: Evaluator,
    store: PredictionStore,
    records: Sequence[PredictionRecord],
    ensemble: PredictionRecord | None,
) -> Section | None:
    """Correlate the residuals, because all accurate predictions correlate with the target."""
    weights = ensemble.weights if ensemble else {}
    members = [record for record in records if not record.members]
    members.sort(key=lambda record: -abs(weights.get(record.name, 0)))
    members = [record for record in members[:MAX_PLOTTED_ROWS] if store.verify(record)]
    if len(members) <= 1:
        return None
    residuals = [
        _compute_residuals(store.load(r, is_verified=True).oof, evaluator) for r in members
    ]
    with np.errstate(all="ignore"):
        matrix = np.nan_to_num(np.corrcoef(residuals), nan=1)
    axes = plots.create_row_axes([f"{r.name} ({index})" for index, r in enumerate(members, 1)])
    axes.figure.colorbar(axes.imshow(matrix, cmap="YlGnBu", aspect="auto"))
    axes.set_xticks(range(len(members)), map(str, range(1, len(members) + 1)), fontsize=7)
    caption = "An accurate prediction set with low correlations adds the most to an ensemble."
    return Section("Correlation of errors", caption, plots.to_data_url(axes))


def _compute_residuals(oof: Array, evaluator: Evaluator) -> Array:
    residuals = []
    for target_index, target in enumerate(evaluator.targets):
        y_true = evaluator.scoring_targets[target_index].y_true
        rows = subsample_rows(len(y_true), MAX_SAMPLED_ROWS)
        predictions = evaluator.select_oof(oof, target_index)[rows]
        expected = squeeze_outputs(target.objective.encode_outputs(y_true[rows]))
        residuals.append(np.ravel(predictions - expected))
    return np.concatenate(residuals)


def _compute_importance(records: Sequence[PredictionRecord]) -> tuple[list[str], dict[str, float]]:
    """Return the models that are not far worse than the best, and their top fractions of gain.

    The margin is the unpaired error, since a paired one would separate nearly equal models.
    """
    models = [record for record in records if record.importance and not record.members]
    if not models:
        return [], {}
    best = max((record.cv_score for record in models), key=lambda score: score.signed_score)
    min_score = best.signed_score - MIN_Z_SCORE * best.error
    models = [record for record in models if record.cv_score.signed_score >= min_score]
    gains = sum((Counter(record.importance) for record in models), Counter())
    fractions = {name: gain / gains.total() for name, gain in gains.most_common(MAX_PLOTTED_ROWS)}
    return [record.name for record in models], fractions


def _make_importance_section(model_names: list[str], importance: Mapping[str, float]) -> Section:
    caption = f"The mean over the best tree models: {format_list(model_names)}."
    return Section("Feature importance", caption, plots.plot_bars(importance, "fraction of gain"))


def _make_drift_section(competition: Competition, table: pd.DataFrame) -> Section:
    title = "Drift from train to test"
    if (row_count := len(competition.test_ids)) < MIN_DRIFT_TEST_ROWS:
        return Section(title, f"The test file has too few rows to measure it ({row_count}).")
    return Section(
        title,
        "On a small table, a few percent is sampling noise.",
        plots.plot_bars(compute_drift(competition, table), "total variation distance"),
    )


def compute_drift(competition: Competition, table: pd.DataFrame) -> dict[str, float]:
    """Return the largest total variation distances between train and test, by column of `table`."""
    train_count = len(competition.train_ids)
    train = table.iloc[:train_count]
    test = table.iloc[train_count:].iloc[: len(competition.test_ids)]
    train, test = (part.iloc[subsample_rows(len(part), MAX_SAMPLED_ROWS)] for part in (train, test))
    distances = {}
    for name in train.columns.drop(competition.settings.id, errors="ignore"):
        values = pd.concat([train[name], test[name]], ignore_index=True)
        codes = _assign_bins(values, DRIFT_BIN_COUNT)
        train_frequencies, test_frequencies = (
            np.bincount(part, minlength=codes.max() + 1) / len(part)
            for part in np.split(codes, [len(train)])
        )
        distances[name] = float(np.abs(train_frequencies - test_frequencies).sum() / 2)
    return dict(sorted(distances.items(), key=lambda item: -item[1])[:MAX_PLOTTED_ROWS])


def _assign_bins(values: pd.Series, bin_count: int) -> Array:
    """Return consecutive codes of quantile bins or frequent categories, and of missing values."""
    if values.nunique() > bin_count:
        if values.dtype.kind in "iufM":
            values = (values.rank(method="min") - 1) * bin_count // values.count()
        else:
            frequent_values = values.value_counts().index[:bin_count]
            values = pd.Series(frequent_values.get_indexer(values)).where(values.notna().to_numpy())
    return pd.factorize(values, use_na_sentinel=False)[0]


def _make_error_sections(
    competition: Competition, store: PredictionStore, record: PredictionRecord, table: pd.DataFrame
) -> Iterator[Section]:
    """Yield the error analysis. `table` starts with the training rows and the main columns."""
    if not store.verify(record):
        return
    predictions = store.load(record, is_verified=True)
    yield from make_forecast_sections(competition, predictions)
    targets = competition.evaluator.targets
    post_processor = PostProcessor.fit(competition.evaluator, predictions.oof)
    for index, target in enumerate(targets[:MAX_ANALYZED_TARGETS]):
        analysis = _ErrorAnalysis(competition.evaluator, post_processor, predictions.oof, index)
        for section in (
            analysis.plot_confusion_matrix() if target.classes else analysis.plot_residuals(),
            analysis.plot_calibration(),
            analysis.list_worst_segments(table),
            analysis.list_worst_rows(competition, table.iloc[:, :MAX_LISTED_COLUMNS]),
        ):
            suffix = f" for {target.name}" if len(targets) > 1 else ""
            yield replace(section, title=section.title + suffix)


class _ErrorAnalysis:
    """One target's scored rows. The arrays are `(rows,)`, except multiclass `predictions`.

    `decisions` are class indices or values. `errors` are 1 minus the true class's probability, or
    errors on the training scale, which are relative if the metric is.
    """

    def __init__(
        self, evaluator: Evaluator, post_processor: PostProcessor, oof: Array, target_index: int
    ) -> None:
        self.metric = evaluator.metric
        self.target = evaluator.targets[target_index]
        self.indices = np.flatnonzero(evaluator.get_scored_mask(target_index))
        self.y_true = evaluator.y[self.indices, target_index]
        self.predictions = oof[self.indices][:, self.target.output_columns].astype(np.float64)
        decisions = post_processor.transform(oof[self.indices], target_index)
        decisions = self.target.select_submitted(
            "label", self.metric.prediction_type, self.predictions, decisions
        )
        self.decisions = decisions.reshape(len(decisions), -1)[:, 0]  # The first of a ranking.
        self.errors, self.error_name = self.target.compute_errors(
            self.y_true, self.predictions, self._compute_value_errors
        )

    def plot_residuals(self) -> Section:
        sample = subsample_rows(len(self.y_true), MAX_SCATTER_POINTS)
        predictions = self.predictions[sample]
        axes = plots.create_axes(xlabel="predicted", ylabel="residual")
        axes.plot(predictions, self.y_true[sample] - predictions, ".", markersize=3, alpha=0.5)
        axes.axhline(0, color="black", linewidth=0.7)
        caption = "Actual minus predicted values. They should center on zero throughout."
        return Section("Residuals", caption, plots.to_data_url(axes))

    def plot_confusion_matrix(self) -> Section:
        classes = self.target.classes
        pairs = np.array([self.y_true, self.decisions], np.intp)
        error_counts = np.bincount(pairs[:, pairs[0] != pairs[1]].ravel(), minlength=len(classes))
        shown_classes = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_CONFUSION_CLASSES])
        labels = [classes[index] for index in shown_classes]
        labels += ["others"] * (len(classes) > MAX_CONFUSION_CLASSES)
        positions = np.full(len(classes), len(shown_classes))
        positions[shown_classes] = range(len(shown_classes))
        counts = np.zeros((len(labels), len(labels)), int)
        np.add.at(counts, tuple(positions[pairs]), 1)
        caption = "Row counts, shaded by their fraction of the actual class."
        return Section("Confusion matrix", caption, plots.plot_confusion_matrix(labels, counts))

    def plot_calibration(self) -> Section:
        points = self.target.get_calibration_points(self.y_true, self.predictions)
        values = pd.DataFrame({"predicted": points.predicted, "actual": points.actual}, dtype=float)
        bins = values.groupby(_assign_bins(values.predicted, CALIBRATION_BIN_COUNT))
        means = bins.mean()
        x_label = points.predicted_name[:MAX_AXIS_LABEL_LENGTH]
        axes = plots.create_axes(xlabel=x_label, ylabel=points.actual_name)
        center = means.predicted.mean()
        axes.axline((center, center), slope=1, color="black", linewidth=0.7)
        axes.errorbar(means.predicted, means.actual, 2 * bins.actual.sem().fillna(0), fmt="o")
        note = "The diagonal is ideal."
        if self.metric.needs_calibration:
            note = "This metric's optimum can lie off the diagonal."
        caption = f"Means by decile of the prediction, with two standard errors. {note}"
        return Section("Calibration", caption, plots.to_data_url(axes))

    def list_worst_segments(self, table: pd.DataFrame) -> Section:
        """List each column's worst bin, ranked by the z-score of its mean error."""
        sample = subsample_rows(len(self.indices), MAX_SEGMENT_SAMPLE_ROWS)
        errors = self.errors[sample]
        segments = []
        for name, values in table.iloc[self.indices[sample]].items():
            codes = _assign_bins(values, SEGMENT_BIN_COUNT)
            counts = np.bincount(codes)
            means = np.bincount(codes, errors) / counts
            z_scores = (means - errors.mean()) * np.sqrt(counts) / (errors.std() or 1)
            z_scores[counts < MIN_SEGMENT_ROWS] = 0
            if z_scores[code := z_scores.argmax()] >= MIN_Z_SCORE:
                cells = [
                    name,
                    _describe_bin(values[codes == code]),
                    f"{counts[code] / len(errors):.1%}",
                    format_number(means[code]),
                    f"{means[code] / errors.mean():.2f}×",
                ]
                segments.append((-z_scores[code], cells))
        title = "Segments with the most error"
        mean_error = format_number(self.errors.mean())
        caption = f"The error is {self.error_name}, and its mean is {mean_error}."
        if not segments:
            return Section(title, f"{caption} No segment's mean is significantly higher.")
        header = ["column", "values", "rows", "mean error", "against all rows"]
        rows = [cells for _, cells in sorted(segments)[:MAX_LISTED_ROWS]]
        return Section(title, caption, rows=[header, *rows])

    def list_worst_rows(self, competition: Competition, columns: pd.DataFrame) -> Section:
        rows = [["id", "actual", "predicted", "error", *columns.columns]]
        for position in np.argsort(-self.errors, kind="stable")[:MAX_LISTED_ROWS]:
            index = int(self.indices[position])
            outcomes = (self.y_true[position], self.decisions[position])
            rows.append(
                [
                    str(competition.train_ids[index]),
                    *map(self.target.format_label, outcomes),
                    format_number(self.errors[position]),
                    *(_format_value(column.iloc[index]) for _, column in columns.items()),
                ]
            )
        caption = "The largest errors often reveal wrong labels or a missing feature."
        return Section("Worst rows", caption, rows=rows)

    def _compute_value_errors(self) -> tuple[Array, str]:
        convert = self.metric.to_training_scale
        errors = np.abs(convert(self.y_true) - convert(self.predictions))
        if not self.metric.relative_power:
            return errors, "the absolute error" + " of log(1 + y)" * self.metric.is_logarithmic
        magnitudes = (np.abs(self.y_true) + np.abs(self.predictions)) / 2
        name = "the absolute error over the mean magnitude of the actual and predicted values"
        return errors / np.where(magnitudes > 0, magnitudes, 1), name


def _describe_bin(values: pd.Series) -> str:
    if values.nunique(dropna=False) == 1:
        return _format_value(values.iloc[0])
    if values.dtype.kind in "iufM":
        return f"{_format_value(values.min())} to {_format_value(values.max())}"
    return "infrequent values"


def _format_value(value: object) -> str:
    if pd.isna(value):
        return "missing"
    if isinstance(value, float | np.floating):
        return f"{value:.7g}"
    return plots.truncate_label(str(value).removesuffix(" 00:00:00"))
