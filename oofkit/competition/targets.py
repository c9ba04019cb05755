"""Parse target columns into values or class indices, and determine their task."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.competition.labels import encode_labels, normalize_label
from oofkit.competition.positive_class import infer_positive_class
from oofkit.competition.readers import SourceTable, normalize_name, parsers, resolve_column_name
from oofkit.competition.settings import Settings
from oofkit.errors import OofkitError, format_list, make_unknown_name_error
from oofkit.metrics import BINARY_CLASS_COUNT, Array, Metric, TargetSchema, TaskType
from oofkit.paths import SETTINGS_FILENAME

MAX_CLASS_COUNT = 1000


@dataclass
class TargetReader:
    """Reads target columns under a metric, and collects notes for the run summary.

    Attributes
    ----------
    sample_values : mapping of str to list of str
        Distinct cells of each of the sample's columns, other than its id and copied columns.
    fallback_classes : list of str
        The class order to keep if the positive class is ambiguous.
    """

    metric: Metric
    settings: Settings
    sample_values: Mapping[str, list[str]]
    fallback_classes: list[str]
    notes: list[str] = field(default_factory=list)

    def read_train(self, source: SourceTable) -> tuple[tuple[TargetSchema, ...], Array]:
        """Return the schemas, and `(rows, targets)` values or class indices with NaN if missing."""
        targets: list[TargetSchema] = []
        columns = []
        for name in self.settings.target:
            classes, values = self._read_column(source, name, self.settings.classes)
            if np.isnan(values).all():
                raise OofkitError(
                    f"{name} in {source.file.name} is empty, so there is nothing to learn. "
                    "Check the file."
                )
            task_type = self._infer_task_type(classes, f"{name} in {source.file.name}")
            if (
                task_type == TaskType.BINARY
                and self._find_positive_index(name, classes, values) == 0
            ):
                classes = classes[::-1]
                values = 1 - values
            start = sum(target.output_count for target in targets)
            targets.append(TargetSchema(name, task_type, tuple(classes), start))
            columns.append(values)
        self._validate_settings(targets)
        return tuple(targets), np.column_stack(columns)

    def read_original(self, source: SourceTable, targets: Sequence[TargetSchema]) -> Array:
        """Return the `(rows, targets)` targets of the original table, encoded as in train."""
        return np.column_stack(
            [self._read_column(source, target.name, list(target.classes))[1] for target in targets]
        )

    def _read_column(
        self, source: SourceTable, name: str, classes: list[str]
    ) -> tuple[list[str], Array]:
        column = source.get_column(name).cast(pa.string())
        location = f"{name} in {source.file.name}"
        if self.metric.prediction_type == "value":
            return [], self._parse_values(column, source.file.decimal, location)
        encoded = pc.dictionary_encode(column.combine_chunks(), "encode")
        codes = encoded.indices.to_numpy()
        labels = [(label or "").strip() for label in encoded.dictionary.to_pylist()]
        counts: Counter[str] = Counter()
        for label, count in zip(labels, np.bincount(codes).tolist(), strict=True):
            counts[label] += count
        del counts[""]
        self._validate_class_count(list(counts), 2 * MAX_CLASS_COUNT, location)
        encoding = encode_labels(
            counts,
            declared=classes,
            sample_labels=self._list_sample_labels(name),
            requires_binary=self._requires_binary,
            decimal=source.file.decimal,
            location=location,
        )
        self.notes += encoding.notes
        indices = np.array([encoding.indices.get(label, np.nan) for label in labels], float)
        return encoding.classes, indices[codes]

    def _parse_values(self, column: pa.ChunkedArray, decimal: str | None, location: str) -> Array:
        try:
            values = pc.cast(column, pa.float64()).to_numpy() if decimal == "." else None
        except pa.ArrowInvalid:
            values = None
        if values is None:
            distinct = pc.unique(column)
            strings = parsers.normalize_strings(distinct)
            numbers = parsers.parse_numbers(strings, decimal, location)
            if numbers is None:
                self._reject_strings(strings.drop_null().to_pylist(), location)
                return np.full(len(column), np.nan)
            values = numbers.cast(pa.float64()).take(pc.index_in(column, distinct)).to_numpy()
        if np.isinf(values).any():
            raise OofkitError(f"{location} holds an infinite value. Correct or empty that cell.")
        if self.metric.is_logarithmic and (values < 0).any():
            raise OofkitError(
                f"{self.metric.name} cannot score the negative values of {location}. Use rmse."
            )
        return values

    def _reject_strings(self, strings: list[str], location: str) -> None:
        strings = [text for text in strings if text.lower() not in parsers.MISSING_VALUE_MARKERS]
        invalid = [text for text in strings if not parsers.is_number(text)]
        if strings:
            raise OofkitError(
                f"{self.metric.name} needs numbers, and {location} holds "
                f"{format_list(invalid or strings, 3)}. Correct those cells, or choose a "
                "classification metric with --metric."
            )

    @property
    def _has_probability_columns(self) -> bool:
        """Whether the submission has one column per target, holding one class's probability."""
        if self.settings.format:
            return self.settings.format == "probability"
        is_per_target = len(self.sample_values) <= len(self.settings.target)
        return self.metric.prediction_type == "probability" and is_per_target

    @property
    def needs_positive_class(self) -> bool:
        """Whether the submission or the score of a binary target depends on the class order."""
        return self._has_probability_columns or self.metric.is_binary_only

    @property
    def _requires_binary(self) -> bool:
        has_sample = bool(self.sample_values)
        return self.metric.is_binary_only or (has_sample and self._has_probability_columns)

    def _list_sample_labels(self, target_name: str) -> set[str]:
        if self.metric.prediction_type == "probability" or len(self.sample_values) > len(
            self.settings.target
        ):
            names = {name.removeprefix(f"{target_name}_") for name in self.sample_values}
            return names if len(names) > len(self.settings.target) else set()
        # R and pandas write these as placeholders, so they are no evidence of a class.
        return {cell for cells in self.sample_values.values() for cell in cells} - {"NA", "nan"}

    def _infer_task_type(self, classes: list[str], location: str) -> TaskType:
        if self.metric.prediction_type == "value":
            return TaskType.REGRESSION
        if len(classes) == 1:
            raise OofkitError(f"{location} is always {classes[0]}, so there is nothing to learn.")
        max_count = BINARY_CLASS_COUNT if self.metric.is_binary_only else MAX_CLASS_COUNT
        self._validate_class_count(classes, max_count, location)
        if self.metric.prediction_type != "level":
            return TaskType.BINARY if len(classes) == BINARY_CLASS_COUNT else TaskType.MULTICLASS
        strings = parsers.normalize_strings(pa.array(classes))
        is_numeric = parsers.parse_numbers(strings, ".", location) is not None
        if not (is_numeric or self.settings.classes):
            raise OofkitError(
                f"{self.metric.name} needs the order of {location}. List its classes in "
                f"{SETTINGS_FILENAME}."
            )
        return TaskType.ORDINAL

    def _validate_class_count(self, labels: list[str], max_count: int, location: str) -> None:
        if len(labels) > max_count:
            raise OofkitError(
                f"{location} has {len(labels):,} different values ({format_list(labels, 4)}), and "
                f"{self.metric.name} takes at most {min(max_count, MAX_CLASS_COUNT)} classes. "
                "Choose another metric with --metric."
            )

    def _find_positive_index(self, name: str, classes: list[str], y: Array) -> int:
        declared = self.settings.positive_class
        if declared is not None:
            keys = list(map(normalize_label, classes))
            if normalize_label(declared) not in keys:
                raise make_unknown_name_error(f"positive_class for {name}", declared, classes)
            return (
                classes.index(declared)
                if declared in classes
                else keys.index(normalize_label(declared))
            )
        if self.settings.classes or not self.needs_positive_class:
            return 1
        sample_name = resolve_column_name(name, self.sample_values)
        if len(self.sample_values) == len(self.settings.target) == 1:
            sample_name = next(iter(self.sample_values))
        cells = pd.Series(self.sample_values.get(sample_name or "", []), dtype="str")
        sample_mean = pd.to_numeric(cells, errors="coerce").astype(float).mean()
        index = infer_positive_class(classes, name, sample_name, sample_mean, float(np.nanmean(y)))
        if index is not None:
            return index
        if classes == self.fallback_classes:
            return 1
        raise OofkitError(
            f"The positive class of {name} could be {classes[0]!r} or {classes[1]!r}, and "
            f"{self.metric.name} depends on it. Find it on the competition's Evaluation page, and "
            f'set positive_class = "LABEL" in {SETTINGS_FILENAME}.'
        )

    def _validate_settings(self, targets: list[TargetSchema]) -> None:
        name = targets[0].name
        task = targets[0].task_type
        settings = self.settings
        conflicts = {
            "task": settings.task not in (None, task),
            "classes": settings.classes and task == TaskType.REGRESSION,
            "positive_class": settings.positive_class is not None and task != TaskType.BINARY,
        }
        for setting, is_conflict in conflicts.items():
            if is_conflict:
                raise OofkitError(
                    f"{SETTINGS_FILENAME} sets {setting} = {getattr(settings, setting)!r}, but "
                    f"under {self.metric.name} {name} is {task}. Change the metric, or delete "
                    "that line."
                )


def match_class_columns(names: list[str], classes: Sequence[str]) -> dict[str, int] | None:
    """Return each column's class index, if `names` are the labels with at most a shared prefix.

    A column for a class that does not occur in train has index -1.
    """
    exact = {label: index for index, label in enumerate(classes)}
    loose = {normalize_name(normalize_label(label)): index for label, index in exact.items()}
    for prefix_length in range(len(min(names, key=len))):
        if len({name[:prefix_length] for name in names}) > 1:
            break
        labels = {name: name[prefix_length:] for name in names}
        indices = {
            name: exact.get(label, loose.get(normalize_name(normalize_label(label)), -1))
            for name, label in labels.items()
        }
        if set(indices.values()) >= set(exact.values()):
            return indices
    return None
