"""Build a `Competition` from a workspace's files. Invalid input is refused here, before any fit."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.arrays import Array
from oofkit.competition.competition import Competition, digest_values
from oofkit.competition.files import find_competition_files, get_file_column, open_data_file
from oofkit.competition.folds import BacktestScheme, ValidationScheme, find_assembled_time
from oofkit.competition.ids import RequestedRows, join_ids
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
from oofkit.competition.submission_schema import build_submission_schema, list_predicted_columns
from oofkit.competition.tables import RowParser, build_table
from oofkit.competition.targets import (
    Targets,
    normalize_unicode,
    read_train,
    read_weights,
    select_metric_variant,
)
from oofkit.competition.times import append_date
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import CVPlan, Evaluator
from oofkit.file_io import read_json
from oofkit.hashing import compute_digest
from oofkit.metrics import Metric, custom_metric, find_metric, list_metric_names
from oofkit.paths import SETTINGS_FILENAME, WorkspacePaths
from oofkit.tasks import TASKS, RegressionTask

MAX_FORECAST_ROWS = 10_000_000  # Each takes about 300 bytes in the parent and in every worker.
MAX_LISTED_METRICS = 50  # More than there are.


class CompetitionLoader:
    """Loads the competition in a workspace. Only `save` writes files."""

    def __init__(self, paths: WorkspacePaths, backtests: BacktestScheme) -> None:
        self._backtests = backtests
        self._paths = paths
        self._inferred: dict[str, Any] = {}
        self._scheme: ValidationScheme | None = None
        self._max_undeclared_rows: int | None = MAX_FORECAST_ROWS

    def load(self, metric: Metric | None = None) -> Competition:
        """Read and validate the competition. A `metric` overrides the one in the settings."""
        return self._load_with(read_settings(self._paths), metric, None)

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
        if self._scheme:
            self._scheme.save()

    def _load_with(
        self, declared: Settings, metric: Metric | None, fold_inference: dict[str, Any] | None
    ) -> Competition:
        self._declared = self._settings = declared
        self._notes: list[str] = []
        rows = self._find_rows()
        sources, columns, targets = self._read_targets(rows, metric)
        train_ids, test_ids = map(self._read_ids, sources[:2])
        schema = build_submission_schema(rows, test_ids, targets)
        self._record_settings(format=schema.format)

        joined = build_table(sources, columns, rows.files.unused_names, self._paths, self._settings)
        if "join" not in declared.model_fields_set:
            self._inferred["join"] = [join.to_toml() for join in joined.joins] or None
        settings = _resolve_column_settings(self._settings, joined.rows.table.columns)
        self._settings = settings = settings.model_copy(update={"join": joined.joins})
        self._notes += joined.notes
        row_parser = joined.row_parser

        is_labeled, is_original_labeled = np.split(~np.isnan(targets.y).all(1), [len(train_ids)])
        row_mask = np.r_[is_labeled, np.ones(len(test_ids), bool), is_original_labeled]
        if not row_mask.all():
            self._notes.append(f"Excluded {(~row_mask).sum():,} rows that have no target.")
        train_rows = np.flatnonzero(is_labeled)
        original_rows = len(train_ids) + np.flatnonzero(is_original_labeled)
        y = targets.y[train_rows]
        train_ids = train_ids.filter(is_labeled)
        known_count = len(y) + len(test_ids)
        table = _select_rows(joined.rows.table, row_mask)
        train_only = [name for name in columns if not sources[1].column_names[name]]
        profiles = profile_columns(table[:known_count].drop(columns=train_only), y)
        profiles = self._exclude_leaking_columns(profiles, table[: len(y)], row_parser)
        # A growing count would pass for a time, and a key's mean for a group.
        aggregate_names = row_parser.aggregate_names
        evidence = {name: profiles[name] for name in profiles if name not in aggregate_names}
        if not (settings.folds and (settings.folds.kind or settings.folds.file)) and (
            name := find_assembled_time(table[:known_count][[*evidence]], evidence, y, settings.id)
        ):
            table = append_date(table, name)
            evidence |= profile_columns(table[:known_count][[name]], y)
        feature_names = _select_features(table, profiles | evidence, settings)

        classes = [list(map(normalize_unicode, task.classes)) for task in targets.tasks]
        rows_key = compute_digest(*map(digest_values, (train_ids, test_ids, y)), classes)
        scheme = ValidationScheme(
            self._paths,
            settings,
            table[:known_count],
            feature_names,
            train_ids,
            targets.tasks,
            y,
            rows_key,
            self._backtests,
            fold_inference,
        )
        plan, fold_notes = scheme.build_plan(evidence)
        if self._is_truncated and not declared.folds and scheme.inference:
            if not scheme.folds.series:
                self._max_undeclared_rows = None
                return self._load_with(declared, metric, None)
            scheme.folds = scheme.folds.model_copy(update={"max_rows": MAX_FORECAST_ROWS})
            scheme.inference["folds"] = scheme.folds.to_toml()
        if scheme.folds.absent == "zero" and scheme.folds != declared.folds:
            # The rows that this setting adds to train are typed and joined like the others.
            declared = declared.model_copy(update={"folds": scheme.folds})
            return self._load_with(declared, metric, scheme.inference)
        new_keys = self._backtests.list_new_keys(scheme.table, scheme.folds, len(y))
        if new_keys := [n for n in new_keys if n in feature_names and n not in settings.keep]:
            feature_names = [name for name in feature_names if name not in new_keys]
            self._notes.append(
                f"Excluded {format_list(new_keys)}: test has new values. `keep` overrides this."
            )
        if scheme.folds.horizon and any(join.time for join in joined.joins):
            training_rows = TrainingRows(table, joined.rows.is_test[row_mask])
            row_parser, table = row_parser.limit_to_origins(training_rows, plan)
            self._notes.append(
                "Side rows with a time count only if their forecast origin knew them."
            )
        settings = settings.model_copy(update={"folds": scheme.folds})

        def read_columns(column_names: Collection[str]) -> dict[str, Array]:
            names = {name: get_file_column(sources[0].file, name) for name in column_names}
            source = replace(sources[0], column_names=names)
            frame = build_typed_frame([source], [*names], settings.date_order).frame
            return {name: frame[name].to_numpy()[train_rows] for name in names}

        metric = targets.metric
        weights = read_weights(scheme.train, targets.tasks, y, settings)
        if metric.scaling:
            weights, metric_columns = _scale_errors(metric, scheme, plan, weights)
        else:
            metric_columns = {name: values[train_rows] for name, values in targets.columns.items()}
            metric_columns |= read_columns([n for n in metric.columns if n not in metric_columns])
        evaluator = Evaluator(metric, tuple(scheme.targets), y, plan, weights, metric_columns)
        evaluator.validate()
        auxiliary_columns = read_columns(settings.auxiliary)
        self._scheme = scheme
        is_used, original_notes = select_original_rows(
            table, feature_names, len(original_rows), plan, settings
        )
        label_rows = np.r_[train_rows, original_rows[is_used]]
        return Competition(
            settings=settings,
            table=_select_rows(table[feature_names], np.r_[np.ones(known_count, bool), is_used]),
            train_ids=train_ids,
            test_ids=test_ids,
            unlabeled_mask=~is_labeled,
            evaluator=evaluator,
            submission_schema=schema,
            original_y=targets.y[original_rows[is_used]],
            label_columns={name: values[label_rows] for name, values in targets.columns.items()},
            auxiliary_columns={
                name: pd.Series(values).reindex(range(len(label_rows))).to_numpy()
                for name, values in auxiliary_columns.items()
            },
            rows_key=rows_key,
            row_parser=row_parser,
            notes=fold_notes + self._notes + original_notes,
        )

    def _record_settings(self, **values: Any) -> None:
        # A later step may fail, and the user then corrects what was inferred so far.
        self._settings = self._settings.model_copy(update=values)
        self._inferred |= {k: values[k] for k in values if getattr(self._declared, k) in (None, [])}

    def _find_rows(self) -> RequestedRows:
        files = find_competition_files(self._paths, self._settings)
        sample_name = files.sample.name if files.sample else None
        self._record_settings(train=files.train.name, test=files.test.name, sample=sample_name)
        self._notes += files.notes
        if files.test.name == sample_name and len(files.test.columns) > 1:
            self._record_settings(id_from=files.test.columns)
        rows = RequestedRows(files, self._settings)
        if len(rows.test_id_names) > 1 or self._declared.id_from:
            self._record_settings(id_from=rows.test_id_names)
        else:
            self._record_settings(id=next(iter(rows.test_id_names), None))
        return rows

    def _read_targets(
        self, rows: RequestedRows, metric: Metric | None
    ) -> tuple[list[SourceTable], list[str], Targets]:
        """Return train, test and any original table, their columns to type, and the targets."""
        declared = self._declared
        previous = read_json(self._paths.inferred_settings_file, {})
        metric = metric or (find_metric(declared.metric) if declared.metric else None)
        train, names, event = read_train(rows, declared, metric, previous.get("target", []))
        self._record_settings(target=names)
        if metric is None:
            raise OofkitError(
                "The metric is never guessed. Find it on the competition's Evaluation page, and "
                f"give it with --metric: {format_list(list_metric_names(), MAX_LISTED_METRICS)}."
            )
        self._settings = settings = self._settings.model_copy(update={"event": event})
        label_names = [*names, *filter(None, [event])]
        string_columns = label_names + rows.test_id_names
        # Until the folds are known, a table of this size is tried as a forecast.
        max_rows = settings.folds.max_rows if settings.folds else self._max_undeclared_rows
        self._is_truncated = False
        if max_rows and (row_count := len(train.table)) > max_rows:
            test_names = resolve_column_names(train.file.columns, rows.files.test)
            test = SourceTable(rows.files.test, rows.test, test_names)
            train = self._backtests.select_latest_rows(train, test, max_rows, settings.date_order)
            if len(train.table) < row_count:
                self._is_truncated = True
                self._notes.append(
                    f"Only the latest {len(train.table):,} of train's {row_count:,} rows are used, "
                    "to bound time and memory. `folds.max_rows` sets this."
                )
        if settings.folds and settings.folds.absent == "zero":
            file = self._backtests.add_zero_rows(train, settings.folds, settings)
            train = read_source_table(file, file.columns, string_columns)
        columns = self._select_columns(rows, label_names)
        if event and not declared.event:
            self._notes.append(f"Event: {event}, where 0 is censored. `event` overrides this.")
        test_names = resolve_column_names(columns + rows.test_id_names, rows.files.test)
        originals = []
        if settings.original:
            file = open_data_file(self._paths, settings.original, settings)
            for name in label_names:
                get_file_column(file, name)
            originals.append(read_source_table(file, columns, string_columns))
        targets = Targets(
            [train, *originals],
            settings,
            select_metric_variant(metric, train, names[0]),
            list_predicted_columns(rows, train, names),
            previous.get("positive_class"),
        )
        self._record_settings(**targets.infer_settings())
        self._notes += targets.notes
        test = SourceTable(rows.files.test, rows.test, test_names)
        return [train, test, *originals], columns, targets

    def _select_columns(self, rows: RequestedRows, label_names: list[str]) -> list[str]:
        """Return the columns of both tables, and those of train that the folds or weights need."""
        train, test = rows.files.train, rows.files.test
        required = resolve_column_names(self._settings.train_columns, train).values()
        names = resolve_column_names([n for n in train.columns if n not in label_names], test)
        train_only = {name: None for name in names if not names[name] and name not in required}
        train_names = resolve_column_names(test.columns, train)
        test_only = [n for n in train_names if not train_names[n] and n != self._settings.id]
        self._notes += [
            f"Not in {file.name}, so not features: {format_list(absent_names)}."
            for file, absent_names in ((test, train_only), (train, test_only))
            if absent_names
        ]
        if len(train_only) == len(names):
            raise OofkitError(f"{train.name} and {test.name} share no column. Check their headers.")
        return [name for name in names if name not in train_only]

    def _read_ids(self, source: SourceTable) -> pa.Array:
        """Return the ids of train or test, or row numbers if it lacks a part of them."""
        columns: list[Any] = [source.column_names[name] for name in self._settings.id_columns]
        columns = columns if all(columns) else []
        return join_ids(source.table, columns, self._settings.id_separator, source.file.name)

    def _exclude_leaking_columns(
        self, profiles: Profiles, train: pd.DataFrame, row_parser: RowParser
    ) -> Profiles:
        """Return the profiles of the columns that models may see."""
        settings = self._settings
        exempt = {settings.id, *settings.keep, *settings.drop}
        if settings.folds and settings.folds.kind == "time":
            exempt.add(settings.folds.column)
        reasons = find_leaking_columns([profiles[name] for name in profiles if name not in exempt])
        for side in row_parser.side_tables:
            keys = train[list(dict.fromkeys(side.key_names))]
            for name in side.output_names.values() if side.settings.aggregates == "all" else ():
                if name not in exempt and is_placeholder_in_test(profiles[name], keys):
                    reasons[name] = "constant in test"
        self._notes += [
            f"Excluded {format_list((n for n in reasons if reasons[n] == reason), 12)}: {reason}. "
            "`keep` overrides this."
            for reason in dict.fromkeys(reasons.values())
        ]
        return {name: profile for name, profile in profiles.items() if name not in reasons}


def _refuse_scoring(*_: object) -> NoReturn:
    raise OofkitError("The metric is defined in recipe.py, which this command does not run.")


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


def _scale_errors(
    metric: Metric, scheme: ValidationScheme, plan: CVPlan, weights: Any
) -> tuple[Array, dict[str, Array]]:
    """Return the row weights divided by their series' scales, and the metric's columns."""
    task, *other_tasks = scheme.targets
    scaling: Any = metric.scaling
    columns = task.compute_error_scales(scaling, scheme.train, scheme.y[:, 0], plan)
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
