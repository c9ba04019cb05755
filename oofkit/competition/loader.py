"""Build a `Competition` from a workspace's files. Invalid input is refused here, before any fit."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.arrays import Array
from oofkit.competition.competition import Competition, digest_values
from oofkit.competition.cv_inference import BacktestScheme, find_assembled_time
from oofkit.competition.duplicates import select_original_rows
from oofkit.competition.files import find_competition_files, get_file_column, open_data_file
from oofkit.competition.folds import FoldAssigner
from oofkit.competition.ids import Identification, identify_rows, join_ids
from oofkit.competition.leakage import find_leaking_columns
from oofkit.competition.readers import (
    MARKER_COLUMN_SUFFIX,
    SourceTable,
    build_typed_frame,
    normalize_strings,
    parse_numbers,
    read_source_table,
    require_column,
    resolve_column_name,
)
from oofkit.competition.schema_inference import find_targets, select_columns
from oofkit.competition.settings import FoldSettings, read_settings, write_settings
from oofkit.competition.submission_schema import build_submission_schema, list_predicted_columns
from oofkit.competition.tables import build_table
from oofkit.competition.targets import TargetReader, normalize_unicode
from oofkit.competition.times import append_date
from oofkit.competition.weights import read_weights
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import Evaluator
from oofkit.file_io import read_json
from oofkit.hashing import compute_digest
from oofkit.metrics import Metric, find_metric, list_metric_names
from oofkit.paths import SETTINGS_FILENAME, WorkspacePaths
from oofkit.tasks import BINARY_CLASS_COUNT, LearningTask

MAX_LISTED_METRICS = 50


class CompetitionLoader:
    """Loads the competition in a workspace. Only `save` writes files."""

    def __init__(self, paths: WorkspacePaths, backtests: BacktestScheme) -> None:
        self._backtests = backtests
        self._paths = paths
        self._inferred: dict[str, Any] = {}
        self._fold_assigner: FoldAssigner | None = None

    def load(self, metric: Metric | None = None) -> Competition:
        """Read and validate the competition. A `metric` overrides the one in the settings."""
        self._declared = read_settings(self._paths)
        self._settings = self._declared
        self._previous = read_json(self._paths.inferred_settings_file, {})
        self._notes: list[str] = []
        rows = self._identify_columns()
        metric = metric or self._find_declared_metric()
        columns, notes = select_columns(rows.files, self._settings.target, self._settings)
        self._notes += notes
        sources = self._read_sources(rows, columns)
        metric = _select_metric_variant(metric, sources[0], self._settings.target[0])
        examples = list_predicted_columns(rows, self._settings.target)
        targets, y, original_y = self._read_targets(sources, metric, examples)
        train_ids, test_ids = (self._read_ids(source, rows) for source in sources[:2])
        schema = build_submission_schema(rows, examples, test_ids, targets, metric, self._settings)
        self._record_inferred(format=schema.format)
        table, row_parser, notes = build_table(sources, columns, self._paths, self._settings)
        self._notes += notes
        table = append_date(table, (self._settings.folds or FoldSettings()).column)
        self._resolve_column_settings(table)

        labeled_mask = ~np.isnan(y).all(axis=1)
        original_mask = ~np.isnan(original_y).all(axis=1)
        table = _select_rows(
            table, np.r_[labeled_mask, np.ones(len(test_ids), bool), original_mask]
        )
        if unlabeled_count := (~labeled_mask).sum() + (~original_mask).sum():
            self._notes.append(f"Excluded {unlabeled_count:,} rows that have no target.")
            y = y[labeled_mask]
            original_y = original_y[original_mask]
            train_ids = train_ids.filter(labeled_mask)
        known_rows = table.iloc[: len(y) + len(test_ids)]
        train_only = [name for name in columns if not sources[1].column_names[name]]
        unusable_names = train_only + self._find_leaking_columns(known_rows, train_only, y)
        table = append_date(table, self._infer_assembled_time(known_rows, unusable_names, y))
        known_rows = table.iloc[: len(known_rows)]
        feature_names = self._select_features(table, unusable_names)

        classes = [list(map(normalize_unicode, target.classes)) for target in targets]
        rows_key = compute_digest(*map(digest_values, (train_ids, test_ids, y)), classes)
        assigner = FoldAssigner(
            self._paths,
            self._settings,
            known_rows,
            feature_names,
            train_ids,
            targets,
            y,
            rows_key,
            self._backtests,
        )
        validation = assigner.build_validation(unusable_names)
        settings = self._settings.model_copy(update={"folds": validation.folds})
        weights = read_weights(table.iloc[: len(y)], targets, y, settings)
        metric_columns = _read_metric_columns(metric, sources[0], labeled_mask, settings.date_order)
        evaluator = Evaluator(
            metric, validation.targets, y, validation.cv_plan, weights, metric_columns
        )
        evaluator.validate()
        self._fold_assigner = assigner
        original_mask, notes = select_original_rows(
            table, feature_names, len(original_y), validation.cv_plan, settings
        )
        row_mask = np.r_[np.ones(len(known_rows), bool), original_mask]
        return Competition(
            settings=settings,
            table=_select_rows(table[feature_names], row_mask),
            train_ids=train_ids,
            test_ids=test_ids,
            unlabeled_mask=~labeled_mask,
            evaluator=evaluator,
            submission_schema=schema,
            original_y=original_y[original_mask],
            rows_key=rows_key,
            row_parser=row_parser,
            notes=[*validation.notes, *self._notes, *notes],
        )

    def save(self) -> None:
        """Store the settings that were inferred and the folds that were assigned so far."""
        if self._inferred:
            write_settings(self._paths, self._inferred, is_inferred=True)
        if self._fold_assigner:
            self._fold_assigner.save()

    def _record_inferred(self, **values: Any) -> None:
        self._inferred |= {k: v for k, v in values.items() if not getattr(self._declared, k)}
        self._settings = self._settings.model_copy(update=values)

    def _identify_columns(self) -> Identification:
        files = find_competition_files(self._paths, self._settings)
        self._record_inferred(
            train=files.train.name, test=files.test.name, sample=files.sample and files.sample.name
        )
        was_numbered = "format" in self._previous and not self._previous.get("id")
        rows = identify_rows(files, self._settings, prefers_row_numbers=was_numbered)
        if len(rows.test_columns) > 1 or self._settings.id_from:
            self._record_inferred(id_from=list(rows.test_columns))
        else:
            self._record_inferred(id=next(iter(rows.test_columns), None))
        self._record_inferred(
            target=find_targets(rows, self._settings, self._previous.get("target", []))
        )
        return rows

    def _find_declared_metric(self) -> Metric:
        if self._settings.metric is None:
            raise OofkitError(
                "The metric is never guessed. Find it on the competition's Evaluation page, and "
                f"give it with --metric: {format_list(list_metric_names(), MAX_LISTED_METRICS)}."
            )
        return find_metric(self._settings.metric)

    def _read_sources(self, rows: Identification, columns: list[str]) -> list[SourceTable]:
        settings = self._settings
        string_columns = [*settings.target, *rows.test_columns]
        test_names = set(rows.files.test.columns)
        names = {n: resolve_column_name(n, test_names) for n in (*columns, *string_columns)}
        sources = [
            read_source_table(rows.files.train, columns, string_columns),
            SourceTable(rows.files.test, rows.test, names),
        ]
        if settings.original:
            file = open_data_file(self._paths, settings.original, settings)
            for name in settings.target:
                get_file_column(file, name)
            sources.append(read_source_table(file, columns, string_columns))
        return sources

    def _read_targets(
        self, sources: list[SourceTable], metric: Metric, examples: dict[str, list[str]]
    ) -> tuple[tuple[LearningTask, ...], Array, Array]:
        # A workspace that was scored with one class order keeps it. Format 1 did not record it
        # as `positive_class`.
        has_class_order = self._previous.get("positive_class", True)
        previous_classes = self._previous.get("classes", []) if has_class_order else []
        reader = TargetReader(metric, self._settings, examples, previous_classes)
        targets, y = reader.read_train(sources[0])
        original_y = np.empty((0, len(targets)))
        if self._settings.original:
            original_y = reader.read_original(sources[2], targets)
        self._notes += reader.notes
        distinct_classes = {target.classes for target in targets}
        classes = list(distinct_classes.pop()) if len(distinct_classes) == 1 else []
        is_binary = classes and targets[0].has_positive_class
        self._record_inferred(
            task=targets[0].kind,
            classes=classes,
            positive_class=classes[1] if is_binary and reader.needs_positive_class else None,
        )
        return targets, y, original_y

    def _read_ids(self, source: SourceTable, rows: Identification) -> pa.Array:
        columns = [column for name in rows.test_columns if (column := source.column_names[name])]
        columns = columns if len(columns) == len(rows.test_columns) else []
        return join_ids(source.table, columns, self._settings.id_separator, source.file.name)

    def _resolve_column_settings(self, table: pd.DataFrame) -> None:
        """Replace the column names in the settings with the table's spellings."""
        settings = self._settings

        def resolve_name(setting: str, name: str) -> str:
            if resolve_column_name(name, settings.target):
                raise OofkitError(
                    f"In {SETTINGS_FILENAME}, {setting} names {name!r}, which is the target and "
                    "never a feature. Delete it there."
                )
            return require_column(name, table.columns, f"column in {setting}")

        values: dict[str, Any] = {
            setting: [resolve_name(setting, name) for name in getattr(settings, setting)]
            for setting in ("drop", "keep", "categorical", "text")
        }
        values["id"] = resolve_column_name(settings.id or "", table.columns) or settings.id
        if folds := settings.folds:
            names = {
                "column": folds.column and resolve_name("folds.column", folds.column),
                "series": folds.series and [resolve_name("folds.series", n) for n in folds.series],
            }
            values["folds"] = folds.model_copy(update={k: v for k, v in names.items() if v})
        self._settings = settings.model_copy(update=values)

    def _infer_assembled_time(
        self, table: pd.DataFrame, unusable_names: list[str], y: Array
    ) -> str | None:
        """Return the time column to add. The stored folds name it from then on."""
        settings = self._settings
        if settings.folds and (settings.folds.kind or settings.folds.file):
            return None
        return find_assembled_time(table.drop(columns=unusable_names), y, settings.id)

    def _select_features(self, table: pd.DataFrame, unusable_names: list[str]) -> list[str]:
        excluded = {*self._settings.drop, *unusable_names}
        excluded |= {name + MARKER_COLUMN_SUFFIX for name in excluded} & set(table)
        if names := [name for name in table if name not in excluded]:
            return names
        raise OofkitError(
            f"No feature remains without {format_list(sorted(excluded))}. Change `drop` or "
            f"`keep` in {SETTINGS_FILENAME}."
        )

    def _find_leaking_columns(
        self, table: pd.DataFrame, train_only: list[str], y: Array
    ) -> list[str]:
        settings = self._settings
        exempt = {settings.id, *settings.keep, *settings.drop, *train_only}
        if settings.folds and settings.folds.kind == "time":
            exempt.add(settings.folds.column)
        candidates = table[[name for name in table if name not in exempt]]
        reasons = find_leaking_columns(candidates.iloc[: len(y)], candidates.iloc[len(y) :], y)
        for reason in dict.fromkeys(reasons.values()):
            names = [name for name in reasons if reasons[name] == reason]
            self._notes.append(
                f"Excluded {format_list(names, 12)}: {reason}. `keep` overrides this."
            )
        return list(reasons)


def _select_metric_variant(metric: Metric, train: SourceTable, target_name: str) -> Metric:
    """Return the regression form of a metric such as Gini, if the target is continuous."""
    if not metric.regression_variant:
        return metric
    labels = normalize_strings(train.get_column(target_name).cast(pa.string()).unique())
    numbers = parse_numbers(labels, train.file.decimal, f"{target_name} in {train.file.name}")
    is_continuous = numbers is not None and len(numbers.drop_null().unique()) > BINARY_CLASS_COUNT
    return find_metric(metric.regression_variant) if is_continuous else metric


def _read_metric_columns(
    metric: Metric, train: SourceTable, labeled_mask: Array, date_order: str | None
) -> dict[str, Array]:
    if not metric.columns:
        return {}
    names = {name: get_file_column(train.file, name) for name in metric.columns}
    frame = build_typed_frame([replace(train, column_names=names)], [*names], date_order).frame
    return {name: frame[name].to_numpy()[labeled_mask] for name in names}


def _select_rows(table: pd.DataFrame, mask: Array) -> pd.DataFrame:
    return table if mask.all() else table[mask].reset_index(drop=True)
