"""Assemble the leaderboard and the figures into one self-contained HTML file."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jinja2
import pandas as pd

from oofkit.competition import Competition
from oofkit.errors import OofkitError, format_list
from oofkit.features import Features
from oofkit.file_io import write_bytes
from oofkit.formatting import format_number
from oofkit.report import analysis, plots
from oofkit.report.forecasts import make_forecast_sections
from oofkit.report.plots import Section
from oofkit.store import PredictionRecord, PredictionStore, RecordKind
from oofkit.submissions import SubmissionHistory, describe_score
from oofkit.training import EnsembleBuilder

logger = logging.getLogger("oofkit")

MAX_PLOTTED_RECORDS = 20  # As many rows as one figure holds.
MIN_DRIFT_TEST_ROWS = 20  # Two rows for each bin.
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
    scored = selected
    if selected and not selected.is_scored:
        scored = next(record for record in records if record.name in selected.members)
    ensembles = [record for record in eligible if record.members]
    main_ensemble = scored if scored and scored.members else next(iter(ensembles), None)
    analyzed = scored or eligible[0]
    table = analysis.build_feature_table(competition, features)
    tree_models = analysis.select_importance_records(eligible)
    importance = analysis.compute_mean_importance(tree_models)
    column_names = sorted(
        table.columns.drop(competition.id_feature_name, errors="ignore"),
        key=lambda name: -importance.get(name, 0),
    )
    with plots.use_style():
        error_sections = list(
            _make_prediction_sections(competition, store, analyzed, table[column_names])
        )
        comparison_sections = [
            *_make_score_sections(eligible, scored),
            *_make_weight_sections(main_ensemble),
            *_make_climb_sections(competition, store, records),
            _make_public_score_section(SubmissionHistory.read(store.paths)),
            *_make_correlation_sections(competition, store, eligible, main_ensemble),
            *_make_importance_sections(tree_models, importance),
            _make_drift_section(competition, table),
        ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("oofkit", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("report.html.jinja").render(
        competition=competition,
        records=records,
        notes=notes,
        selected=selected,
        sections_by_heading={
            "Models and data": comparison_sections,
            f"Out-of-fold errors of {analyzed.name}": error_sections,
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


def _make_prediction_sections(
    competition: Competition, store: PredictionStore, record: PredictionRecord, table: pd.DataFrame
) -> Iterator[Section]:
    if not store.verify(record):
        return
    predictions = store.load(record, is_verified=True)
    yield from make_forecast_sections(competition, predictions)
    yield from analysis.make_error_sections(competition, predictions.oof, table)


def _make_score_sections(
    records: Sequence[PredictionRecord], selected: PredictionRecord | None
) -> Iterator[Section]:
    plotted = [
        record
        for index, record in enumerate(records)
        if index < MAX_PLOTTED_RECORDS or record is selected
    ]
    yield Section(
        "Cross-validated scores",
        "Bars span one standard error each way. Ensembles are orange.",
        plots.plot_scores(plotted),
    )
    yield Section(
        "Fold scores",
        "A gain that appears in every fold is less likely to be noise.",
        plots.plot_fold_scores(plotted),
    )


def _make_weight_sections(main_ensemble: PredictionRecord | None) -> Iterator[Section]:
    if main_ensemble:
        weights = sorted(
            (item for item in main_ensemble.weights.items() if item[1]),
            key=lambda item: -abs(item[1]),
        )
        yield Section(
            f"Weights of {main_ensemble.name}",
            f"Members with a nonzero weight: {len(weights)} of {len(main_ensemble.weights)}.",
            plots.plot_bars(
                dict(weights[:MAX_PLOTTED_RECORDS]), "weight", plots.COLORS[RecordKind.ENSEMBLE]
            ),
        )


def _make_climb_sections(
    competition: Competition, store: PredictionStore, records: Sequence[PredictionRecord]
) -> Iterator[Section]:
    if climb := next((record for record in records if record.climb_path), None):
        caption = f"The weights after each step of {climb.name}, over {len(climb.members)} members."
        climb_path = climb.climb_path
    else:
        caption = "The weights after each step. The climb command stores this ensemble."
        members = store.get_eligible_records()
        climb_path = EnsembleBuilder(competition, store).compute_climb_path(members)
    if climb_path:
        yield Section("Hill-climbing path", caption, plots.plot_climb_path(climb_path))


def _make_correlation_sections(
    competition: Competition,
    store: PredictionStore,
    records: Sequence[PredictionRecord],
    main_ensemble: PredictionRecord | None,
) -> Iterator[Section]:
    weights = main_ensemble.weights if main_ensemble else {}
    members = sorted(
        (record for record in records if not record.members),
        key=lambda record: -abs(weights.get(record.name, 0)),
    )
    members = [record for record in members[:MAX_PLOTTED_RECORDS] if store.verify(record)]
    if len(members) > 1:
        matrix = analysis.compute_error_correlation(members, store, competition.evaluator)
        yield Section(
            "Correlation of errors",
            "An accurate prediction set with low correlations adds the most to an ensemble.",
            plots.plot_correlation([record.name for record in members], matrix),
        )


def _make_importance_sections(
    records: Sequence[PredictionRecord], importance: Mapping[str, float]
) -> Iterator[Section]:
    if importance:
        names = format_list(record.name for record in records)
        yield Section(
            "Feature importance",
            f"The mean over the best tree models: {names}.",
            plots.plot_bars(importance, "fraction of gain"),
        )


def _make_drift_section(competition: Competition, table: pd.DataFrame) -> Section:
    title = "Drift from train to test"
    if (row_count := len(competition.test_ids)) < MIN_DRIFT_TEST_ROWS:
        return Section(title, f"The test file has too few rows to measure it ({row_count}).")
    return Section(
        title,
        "On a small table, a few percent is sampling noise.",
        plots.plot_bars(analysis.compute_drift(competition, table), "total variation distance"),
    )


def _make_public_score_section(history: SubmissionHistory) -> Section:
    title = "Cross-validated against public scores"
    scored = [item for item in history if None not in (item.cv_score, item.public)]
    if not scored:
        return Section(title, "This figure appears after the first scored submission.")
    return Section(title, "They should rise together.", plots.plot_public_scores(scored))
