"""Build a `Competition` from a workspace's files. Invalid input is refused here, before any fit."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.arrays import Array
from oofkit.competition.competition import Competition, digest_values
from oofkit.competition.cv_inference import BacktestScheme, find_assembled_time
from oofkit.competition.files import (
    CompetitionFiles,
    find_competition_files,
    get_file_column,
    open_data_file,
)
from oofkit.competition.folds import FoldAssigner, ValidationScheme
from oofkit.competition.ids import RequestedRows, join_ids, read_requested_rows
from oofkit.competition.joins import TrainingRows
from oofkit.competition.leakage import (
    find_leaking_columns,
    is_placeholder_in_test,
    select_original_rows,
)
from oofkit.competition.profiles import Profiles, profile_columns
from oofkit.competition.readers import (
    MARKER_COLUMN_SUFFIX,
    SourceTable,
    build_typed_frame,
    read_source_table,
    require_column,
    resolve_column_name,
    resolve_column_names,
)
from oofkit.competition.settings import Settings, read_settings, write_settings
from oofkit.competition.submission_schema import (
    SubmissionSchema,
    build_submission_schema,
    list_predicted_columns,
)
from oofkit.competition.tables import RowParser, build_table
from oofkit.competition.targets import (
    TargetContext,
    Targets,
    find_event_column,
    find_targets,
    list_event_candidates,
    list_target_candidates,
    normalize_unicode,
    read_targets,
    read_weights,
    select_metric_variant,
)
from oofkit.competition.times import append_date
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import Evaluator
from oofkit.file_io import read_json
from oofkit.hashing import compute_digest
from oofkit.metrics import Metric, custom_metric, find_metric, list_metric_names
from oofkit.paths import SETTINGS_FILENAME, WorkspacePaths
from oofkit.tasks import TASKS, RegressionTask

MAX_LISTED_METRICS = 50  # More than there are.


@dataclass(frozen=True, eq=False)
class _Inputs:
    """What the files say, before any column is typed. `settings` are complete but for the folds."""

    settings: Settings
    metric: Metric
    sources: list[SourceTable]
    columns: list[str]
    unused_names: list[str]
    targets: Targets
    train_ids: pa.Array
    test_ids: pa.Array
    schema: SubmissionSchema
    notes: list[str]


class CompetitionLoader:
    """Loads the competition in a workspace. Only `save` writes files."""

    def __init__(self, paths: WorkspacePaths, backtests: BacktestScheme) -> None:
        self._backtests = backtests
        self._paths = paths
        self._inferred: dict[str, Any] = {}
        self._fold_assigner: FoldAssigner | None = None

    def load(self, metric: Metric | None = None) -> Competition:
        """Read and validate the competition. A `metric` overrides the one in the settings."""
        return self._load_with(read_settings(self._paths), metric, None)

    def _load_with(
        self, declared: Settings, metric: Metric | None, fold_inference: dict[str, Any] | None
    ) -> Competition:
        inputs = self._read_inputs(declared, metric)
        targets = inputs.targets
        joined = build_table(
            inputs.sources, inputs.columns, inputs.unused_names, self._paths, inputs.settings
        )
        if "join" not in inputs.settings.model_fields_set:
            self._inferred["join"] = [join.to_toml() for join in joined.joins] or None
        table = joined.rows.table
        row_parser = joined.row_parser
        table_notes = list(joined.notes)
        settings = _resolve_column_settings(inputs.settings, table.columns)
        settings = settings.model_copy(update={"join": joined.joins})

        is_labeled = ~np.isnan(targets.y).all(axis=1)
        is_original_labeled = ~np.isnan(targets.original_y).all(axis=1)
        row_mask = np.r_[is_labeled, np.ones(len(inputs.test_ids), bool), is_original_labeled]
        table = _select_rows(table, row_mask)
        y = targets.y[is_labeled]
        original_y = targets.original_y[is_original_labeled]
        train_ids = inputs.train_ids.filter(is_labeled)
        if not row_mask.all():
            table_notes.append(f"Excluded {(~row_mask).sum():,} rows that have no target.")

        known_count = len(y) + len(inputs.test_ids)
        train_only = [name for name in inputs.columns if not inputs.sources[1].column_names[name]]
        profiles = profile_columns(table.iloc[:known_count].drop(columns=train_only), y)
        profiles, leak_notes = _exclude_leaking_columns(
            profiles, settings, table[: len(y)], row_parser
        )
        # A growing count would pass for a time, and a key's mean for a group.
        aggregate_names = row_parser.aggregate_names
        evidence = {name: profiles[name] for name in profiles if name not in aggregate_names}
        if not (settings.folds and (settings.folds.kind or settings.folds.file)):
            rows = table.iloc[:known_count][list(evidence)]
            if name := find_assembled_time(rows, evidence, y, settings.id):
                table = append_date(table, name)
                evidence |= profile_columns(table.iloc[:known_count][[name]], y)
                profiles |= evidence
        feature_names = _select_features(table, profiles, settings)

        classes = [list(map(normalize_unicode, task.classes)) for task in targets.tasks]
        rows_key = compute_digest(*map(digest_values, (train_ids, inputs.test_ids, y)), classes)
        assigner = FoldAssigner(
            self._paths,
            settings,
            table.iloc[:known_count],
            feature_names,
            train_ids,
            targets.tasks,
            y,
            rows_key,
            self._backtests,
            fold_inference,
        )
        validation = assigner.build_validation(evidence)
        if validation.folds.absent == "zero" and validation.folds != declared.folds:
            # The rows that this setting adds to train are typed and joined like the others.
            declared = declared.model_copy(update={"folds": validation.folds})
            return self._load_with(declared, metric, assigner.inference)
        if validation.cv_plan.is_backtest and any(join.time for join in joined.joins):
            training_rows = TrainingRows(table, joined.rows.is_test[row_mask])
            row_parser, table = row_parser.limit_to_origins(training_rows, validation.cv_plan)
            table_notes.append(
                "Side rows with a time count only if their forecast origin knew them."
            )
        settings = settings.model_copy(update={"folds": validation.folds})
        weights = read_weights(table.iloc[: len(y)], targets.tasks, y, settings)
        label_columns = {name: values[is_labeled] for name, values in targets.columns.items()}
        if inputs.metric.scaling:
            weights, columns = _scale_errors(inputs.metric, validation, assigner.train, y, weights)
        else:
            names = [name for name in inputs.metric.columns if name not in label_columns]
            columns = label_columns | _read_columns(names, inputs.sources[0], is_labeled, settings)
        evaluator = Evaluator(
            inputs.metric, validation.targets, y, validation.cv_plan, weights, columns
        )
        evaluator.validate()
        auxiliary_columns = _read_columns(
            settings.auxiliary, inputs.sources[0], is_labeled, settings
        )
        self._fold_assigner = assigner
        original_mask, original_notes = select_original_rows(
            table, feature_names, len(original_y), validation.cv_plan, settings
        )
        return Competition(
            settings=settings,
            table=_select_rows(
                table[feature_names], np.r_[np.ones(known_count, bool), original_mask]
            ),
            train_ids=train_ids,
            test_ids=inputs.test_ids,
            unlabeled_mask=~is_labeled,
            evaluator=evaluator,
            submission_schema=inputs.schema,
            original_y=original_y[original_mask],
            label_columns={
                name: np.r_[
                    values, targets.original_columns[name][is_original_labeled][original_mask]
                ]
                for name, values in label_columns.items()
            },
            auxiliary_columns={
                name: pd.Series(values).reindex(range(len(y) + original_mask.sum())).to_numpy()
                for name, values in auxiliary_columns.items()
            },
            rows_key=rows_key,
            row_parser=row_parser,
            notes=[*validation.notes, *inputs.notes, *table_notes, *leak_notes, *original_notes],
        )

    def load_without_metric(self) -> Competition:
        """Read the competition as it was last inferred, for a metric whose code must not run."""
        settings = read_settings(self._paths, include_inferred=True)
        task_class = TASKS.get(settings.task or "", RegressionTask)
        metric = custom_metric(_refuse_scoring, greater_is_better=True, needs="value")
        prediction_type = task_class.infer_prediction_type(settings.format)
        return self.load(replace(metric, prediction_type=prediction_type))

    def save(self) -> None:
        """Store the settings that were inferred and the folds that were assigned so far."""
        if self._inferred:
            write_settings(self._paths, self._inferred, is_inferred=True)
        if self._fold_assigner:
            self._fold_assigner.save()

    def _read_inputs(self, declared: Settings, metric: Metric | None) -> _Inputs:
        """Read the files, and infer each setting from the `declared` ones."""
        found: dict[str, Any] = {}

        def record_settings(**values: Any) -> None:
            # A later step may fail, and the user then corrects what was inferred so far.
            found.update(values)
            self._inferred |= {k: v for k, v in values.items() if not getattr(declared, k)}

        previous = read_json(self._paths.inferred_settings_file, {})
        files = find_competition_files(self._paths, declared)
        record_settings(**files.settings)
        was_numbered = "format" in previous and not previous.get("id")
        if files.sample and files.test.name == files.sample.name and len(files.test.columns) > 1:
            record_settings(id_from=files.test.columns)
        rows = read_requested_rows(
            files, declared.model_copy(update=found), prefers_row_numbers=was_numbered
        )
        id_names = list(rows.id_columns.test)
        if len(id_names) > 1 or declared.id_from:
            record_settings(id_from=id_names)
        else:
            record_settings(id=next(iter(id_names), None))

        candidates = list_target_candidates(rows, declared)
        metric = metric or (find_metric(declared.metric) if declared.metric else None)
        event_names = list_event_candidates(rows, declared, metric)
        train = read_source_table(
            rows.files.train, rows.files.train.columns, candidates + event_names + id_names
        )
        event, event_notes = find_event_column(train, event_names, declared)
        declared = declared.model_copy(update={"event": event})
        names = find_targets(
            rows, train.table.select(candidates), declared, previous.get("target", [])
        )
        label_names = [*names, *filter(None, [event])]
        record_settings(target=names)
        if declared.folds and declared.folds.absent == "zero":
            settings = declared.model_copy(update=found)
            file = self._backtests.add_zero_rows(train, declared.folds, settings)
            train = read_source_table(file, file.columns, candidates + id_names)
        metric = select_metric_variant(metric or _refuse_missing_metric(), train, names[0])
        columns, notes = _select_columns(rows.files, label_names, found.get("id"), declared)
        test = SourceTable(
            rows.files.test, rows.test, resolve_column_names(columns + id_names, rows.files.test)
        )
        original = _read_original(self._paths, declared, columns, label_names, id_names)

        examples = list_predicted_columns(rows, train.table.select(names))
        # A workspace that was scored with one class order keeps it. Format 1 did not record it
        # as `positive_class`.
        previous_classes = previous.get("classes", []) if previous.get("positive_class", 1) else []
        context = TargetContext(names, metric, declared, examples, previous_classes)
        targets = read_targets(train, original, context)
        record_settings(**targets.settings)
        train_ids, test_ids = (_read_ids(source, rows, declared) for source in (train, test))
        schema = build_submission_schema(rows, examples, test_ids, targets.tasks, metric, declared)
        record_settings(format=schema.format)
        return _Inputs(
            settings=declared.model_copy(update=found),
            metric=metric,
            sources=[train, test, original] if original else [train, test],
            columns=columns,
            unused_names=rows.files.unused_names,
            targets=targets,
            train_ids=train_ids,
            test_ids=test_ids,
            schema=schema,
            notes=files.notes + notes + event_notes + targets.notes,
        )


def _refuse_scoring(*_: object) -> NoReturn:
    raise OofkitError("The metric is defined in recipe.py, which this command does not run.")


def _refuse_missing_metric() -> NoReturn:
    raise OofkitError(
        "The metric is never guessed. Find it on the competition's Evaluation page, and "
        f"give it with --metric: {format_list(list_metric_names(), MAX_LISTED_METRICS)}."
    )


def _select_columns(
    files: CompetitionFiles, targets: Collection[str], id_name: str | None, settings: Settings
) -> tuple[list[str], list[str]]:
    """Return the columns to type, and notes on those that are not used.

    The columns are those of both tables, and those of train that the folds or weights need.
    """
    required = resolve_column_names(settings.train_columns, files.train).values()
    names = [name for name in files.train.columns if name not in targets]
    test_names = resolve_column_names(names, files.test)
    train_names = resolve_column_names(files.test.columns, files.train)
    train_only = {name: None for name in names if not test_names[name] and name not in required}
    test_only = [name for name, column in train_names.items() if not column and name != id_name]
    notes = [
        f"Not in {file.name}, so not features: {format_list(absent_names)}."
        for file, absent_names in ((files.test, train_only), (files.train, test_only))
        if absent_names
    ]
    if len(train_only) == len(names):
        raise OofkitError(
            f"{files.train.name} and {files.test.name} share no column. Check their headers."
        )
    return [name for name in names if name not in train_only], notes


def _read_original(
    paths: WorkspacePaths,
    settings: Settings,
    columns: list[str],
    target_names: list[str],
    id_names: list[str],
) -> SourceTable | None:
    if not settings.original:
        return None
    file = open_data_file(paths, settings.original, settings)
    for name in target_names:
        get_file_column(file, name)
    return read_source_table(file, columns, target_names + id_names)


def _read_ids(source: SourceTable, rows: RequestedRows, settings: Settings) -> pa.Array:
    columns = [column for name in rows.id_columns.test if (column := source.column_names[name])]
    columns = columns if len(columns) == len(rows.id_columns.test) else []
    return join_ids(source.table, columns, settings.id_separator, source.file.name)


def _resolve_column_settings(settings: Settings, columns: Collection[str]) -> Settings:
    """Return `settings` with the table's spellings of the column names."""

    def resolve_name(setting: str, name: str) -> str:
        if resolve_column_name(name, [*settings.target, *filter(None, [settings.event])]):
            raise OofkitError(
                f"In {SETTINGS_FILENAME}, {setting} names {name!r}, which is the target and "
                "never a feature. Delete it there."
            )
        return require_column(name, columns, f"column in {setting}")

    values: dict[str, Any] = {
        setting: [resolve_name(setting, name) for name in getattr(settings, setting)]
        for setting in ("drop", "keep", "categorical", "text")
    }
    values["id"] = resolve_column_name(settings.id or "", columns) or settings.id
    if folds := settings.folds:
        names = {
            "column": folds.column and resolve_name("folds.column", folds.column),
            "series": folds.series and [resolve_name("folds.series", n) for n in folds.series],
        }
        values["folds"] = folds.model_copy(update={k: v for k, v in names.items() if v})
    return settings.model_copy(update=values)


def _exclude_leaking_columns(
    profiles: Profiles, settings: Settings, train: pd.DataFrame, row_parser: RowParser
) -> tuple[Profiles, list[str]]:
    """Return the profiles of the columns that models may see, and notes on the others."""
    exempt = {settings.id, *settings.keep, *settings.drop}
    if settings.folds and settings.folds.kind == "time":
        exempt.add(settings.folds.column)
    reasons = find_leaking_columns([profiles[name] for name in profiles if name not in exempt])
    for side in row_parser.side_tables:
        keys = train[list(dict.fromkeys(side.key_names))]
        for name in side.output_names.values() if side.settings.aggregates == "all" else ():
            if name not in exempt and is_placeholder_in_test(profiles[name], keys):
                reasons[name] = "constant in test"
    notes = [
        f"Excluded {format_list((n for n in reasons if reasons[n] == reason), 12)}: {reason}. "
        "`keep` overrides this."
        for reason in dict.fromkeys(reasons.values())
    ]
    return {name: profile for name, profile in profiles.items() if name not in reasons}, notes


def _select_features(
    table: pd.DataFrame, usable_names: Collection[str], settings: Settings
) -> list[str]:
    excluded = {*settings.drop, *(name for name in table if name not in usable_names)}
    excluded |= {name + MARKER_COLUMN_SUFFIX for name in excluded} & set(table)
    if names := [name for name in table if name not in excluded]:
        return names
    raise OofkitError(
        f"No feature remains without {format_list(sorted(excluded))}. Change `drop` or "
        f"`keep` in {SETTINGS_FILENAME}."
    )


def _read_columns(
    column_names: list[str], train: SourceTable, is_labeled: Array, settings: Settings
) -> dict[str, Array]:
    if not column_names:
        return {}
    names = {name: get_file_column(train.file, name) for name in column_names}
    typed = build_typed_frame([replace(train, column_names=names)], [*names], settings.date_order)
    return {name: typed.frame[name].to_numpy()[is_labeled] for name in names}


def _scale_errors(
    metric: Metric, validation: ValidationScheme, train: pd.DataFrame, y: Array, weights: Any
) -> tuple[Array, dict[str, Array]]:
    """Return the row weights divided by their series' scales, and the metric's columns."""
    task, *other_tasks = validation.targets
    scaling: Any = metric.scaling
    columns = task.compute_error_scales(scaling, train, y[:, 0], validation.cv_plan)
    if columns is None or other_tasks or not (scales := columns["scale"]).any():
        raise OofkitError(
            f"{metric.name} needs a forecast of one target whose series vary. Set folds.series "
            f"and folds.horizon in {SETTINGS_FILENAME}, or use mae or rmse."
        )
    # A row without a scale is not scored, but models still need its label as history.
    divisors = np.where(scales > 0, scales, np.median(scales[scales > 0]))
    return (1 if weights is None else weights) / divisors, columns


def _select_rows(table: pd.DataFrame, mask: Array) -> pd.DataFrame:
    return table if mask.all() else table[mask].reset_index(drop=True)
