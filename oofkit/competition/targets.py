"""Find the target columns, and read them as numbers, as classes or as sample weights."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, takewhile
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.arrays import Array
from oofkit.competition.files import get_file_column
from oofkit.competition.ids import RequestedRows
from oofkit.competition.readers import (
    ColumnCells,
    NumberType,
    SourceTable,
    normalize_name,
    parsers,
    read_source_table,
    require_column,
    resolve_column_name,
    resolve_column_names,
    split_words,
)
from oofkit.competition.settings import Settings
from oofkit.errors import OofkitError, format_list, make_unknown_name_error
from oofkit.metrics import Metric, find_metric
from oofkit.paths import SETTINGS_FILENAME
from oofkit.tasks import (
    BINARY_CLASS_COUNT,
    TASKS,
    LearningTask,
    arrange_outputs,
    get_default_format,
)
from oofkit.tasks.label_lists import ListStyle

MAX_CLASS_COUNT = 1000  # Each class is a column of every prediction set, and a tree per round.
MAX_VARIANT_FRACTION = 0.05  # A rarer spelling of a number is a typing error, and not a class.
# These match `churn` with `churned`, but not `class` with `claim`.
MIN_STEM_LENGTH = 4
MIN_STEM_FRACTION = 0.7
# A sample's constant is a class's rate if it is that rate rounded, and far from the other rate.
MAX_RATE_ERROR = 0.05
MAX_RATE_ERROR_RATIO = 0.25
_TARGET_NAMES = ("y", "target", "label", "class", "outcome", "response")
_FOLD_NAME_PATTERN = re.compile(r"(k|cv)?folds?(id)?")
_PLACEHOLDER_PROBABILITIES = (0, 0.5, 1)
_NEGATIONS = frozenset({"no", "not", "non", "never", "without"})
_NEGATING_PREFIXES = ("non", "not", "un", "dis", "in", "im", "il", "ir")
_POSITIVE_LABELS = frozenset(
    {"1", "true", "t", "yes", "y", "positive", "pos", "present", "presence", "+"}
    | {"ja", "oui", "si", "sí", "sim"}
)
_NEGATIVE_LABELS = frozenset(
    {"0", "false", "f", "no", "n", "negative", "neg", "absent", "absence", "-", "none"}
    | {"nein", "non", "nee", "não"}
)
# These are also initials, as in M and F, so they count only as a pair.
_INITIALS = frozenset({"t", "f", "y", "n"})
_EVENT_MEANING = "1 where the event was observed, and 0 where the row is censored"
_EVENT_VALUES = dict.fromkeys(("1.0", "true", "yes", "event"), 1.0) | dict.fromkeys(
    ("0.0", "false", "no", "censored", "censoring"), 0.0
)
_CENSORING_PATTERN = re.compile(r"(?<![a-z])cens|censor|cnsr|alive|surviv", re.IGNORECASE)
_CLASS_LIKE_MARKERS = frozenset({"none", "missing", "-"})


# Which columns are the targets and the event.


def read_train(
    rows: RequestedRows, settings: Settings, metric: Metric | None, previous: list[str]
) -> tuple[SourceTable, list[str], str | None]:
    """Return train, the names of its targets, and that of the event column if `metric` needs one.

    If several columns could be the target, the `previous` inference stands.
    """
    file = rows.files.train
    needs_event = metric is not None and metric.objective.needs_events
    if settings.event and metric and not needs_event:
        raise OofkitError(
            f"{SETTINGS_FILENAME} sets event = {settings.event!r}, which {metric.name} ignores. "
            'Set metric = "concordance", or delete that line.'
        )
    event = settings.event and get_file_column(file, settings.event)
    declared = [get_file_column(file, name) for name in settings.target]
    requests = _list_unfilled_requests(rows)
    named = declared or list(filter(None, resolve_column_names(requests, file).values()))
    # A sample column that test has too is copied and not predicted, unless it names a class.
    is_shadowed = not declared and rows.has_shared_columns
    candidates = []
    if is_shadowed or not named or (needs_event and not event):
        candidates = [name for name in _list_candidates(rows, settings) if name not in declared]
    string_columns = [*named, *candidates, *rows.test_id_names, *filter(None, [event])]
    train = read_source_table(file, file.columns, string_columns)
    if needs_event and not event and candidates:
        event = _find_event_column(train, candidates)
        candidates = [name for name in candidates if name != event] or candidates
    for name in candidates if is_shadowed else ():
        if has_class_columns(train, name, rows.requested_columns):
            return train, [name], event
    return train, named or [_choose_target(rows, train, candidates, previous)], event


def has_class_columns(train: SourceTable, name: str, columns: list[str]) -> bool:
    """Return whether `columns` are named after the classes of the column `name` of train."""
    classes = _get_cells(train, name).tokens.unique().drop_null()
    return len(classes) == len(columns) > 1 and bool(match_class_columns(columns, classes.tolist()))


def _get_cells(source: SourceTable, name: str) -> ColumnCells:
    return ColumnCells(name, source.file, source.get_column(name).cast(pa.string()))


def _list_unfilled_requests(rows: RequestedRows) -> list[str]:
    """Return the sample's columns that test has no values for, or else a placeholder value."""
    test = rows.test
    names = rows.requested_columns
    return (
        [name for name in names if not resolve_column_name(name, rows.filled_columns)]
        or [n for n in names if len(test[resolve_column_name(n, test.column_names)].unique()) == 1]
        or names
    )


def _list_candidates(rows: RequestedRows, settings: Settings) -> list[str]:
    """Return the columns of train that test lacks or leaves empty.

    Those of folds, weights, events, auxiliary targets and lists count only if no other remains.
    """
    train = rows.files.train
    names = [name for name in train.columns if not resolve_column_name(name, rows.filled_columns)]
    declared_names = [*settings.train_columns, *settings.auxiliary, settings.event or ""]
    names = [
        name
        for name in names
        if not _FOLD_NAME_PATTERN.fullmatch(normalize_name(name))
        and not resolve_column_name(name, declared_names)
    ] or names
    return [name for name in names if name not in train.nested_columns] or names


def _choose_target(
    rows: RequestedRows, train: SourceTable, names: list[str], previous: list[str]
) -> str:
    test = rows.files.test
    requests = _list_unfilled_requests(rows)
    if not names:
        detail = f" {format_list(requests)}, which the sample asks for" if requests else ""
        raise OofkitError(
            f"{train.file.name} has no target column{detail}: all its columns are also in "
            f"{test.name}. Check the file, or name the target with --target."
        )
    if sum(not resolve_column_name(name, test.columns) for name in names) <= 1:
        # The others are empty in test, as both a blanked target and a leaking feature are.
        names = [name for name in names if normalize_name(name) in _TARGET_NAMES] or names
    keys = list(map(normalize_name, requests))
    names = [n for n in names if all(key.startswith(normalize_name(n)) for key in keys)] or names
    if len(names) > 1 and len(requests) > 1:
        names = [name for name in names if has_class_columns(train, name, requests)] or names
    names = [name for name in names if [name] == previous] or names
    if len(names) > 1:
        raise OofkitError(
            f"The target could be {' or '.join(names[:6])}: each has values in "
            f"{train.file.name} and none in {test.name}. Choose with --target."
        )
    return names[0]


def _find_event_column(train: SourceTable, candidates: list[str]) -> str:
    """Return the only binary one of `candidates`."""
    invalid_cells = {name: _encode_events(train, name)[1] for name in candidates}
    names = [name for name in candidates if not invalid_cells[name]]
    if not names:
        contents = [f"{name} holds {format_list(invalid_cells[name], 3)}" for name in candidates]
        raise OofkitError(
            f"No column that is only in {train.file.name} is binary: {'; '.join(contents[:4])}. "
            f"The event column must hold {_EVENT_MEANING}. Add or recode one."
        )
    if len(names) > 1:
        raise OofkitError(
            f'The event column could be {" or ".join(names[:6])}. Set event = "COLUMN" in '
            f"{SETTINGS_FILENAME}."
        )
    if _CENSORING_PATTERN.search(names[0]):
        raise OofkitError(
            f"In {names[0]}, 1 could mean an event, or by its name a censored row. If it means an "
            f'event, set event = "{names[0]}" in {SETTINGS_FILENAME}; otherwise invert the column.'
        )
    return names[0]


def _encode_events(source: SourceTable, name: str) -> tuple[Array, list[str]]:
    """Return each cell as 1, 0 or NaN, and the distinct cells that are neither nor missing."""
    cells = _get_cells(source, name)
    labels = cells.tokens.to_pylist()
    values = np.array([_EVENT_VALUES.get(normalize_label(label or ""), np.nan) for label in labels])
    return values[cells.indices], cells.tokens.filter(cells.is_present & np.isnan(values)).tolist()


# Which of two classes is positive.


def _get_polarity(label: str) -> int:
    """Return 1 for a label such as `yes`, -1 for one such as `no`, and otherwise 0."""
    key = label.casefold()
    return (key in _POSITIVE_LABELS) - (key in _NEGATIVE_LABELS)


def _has_same_stem(first: str, second: str) -> bool:
    length = sum(1 for _ in takewhile(bool, map(str.__eq__, first, second, strict=False)))
    min_length = max(MIN_STEM_LENGTH, MIN_STEM_FRACTION * min(len(first), len(second)))
    return first == second or (first.isalpha() and length >= min_length)


def _is_negation(words: list[str], other_words: list[str]) -> bool:
    """Return whether `words` negate `other_words`, as `not fraud` or `unpaid` do."""
    if _NEGATIONS.intersection(words) and not _NEGATIONS.intersection(other_words):
        return any(_has_same_stem(word, other) for word in words for other in other_words)
    return any(
        word.startswith(prefix) and _has_same_stem(word.removeprefix(prefix), other)
        for word in words
        for other in other_words
        for prefix in _NEGATING_PREFIXES
        if word not in other_words and len(other) >= MIN_STEM_LENGTH
    )


def _find_named_class(classes: Sequence[str], name_words: list[str]) -> int | None:
    """Return the class that a column name affirms, or the opposite of the one that it negates."""
    class_words = [split_words(label) for label in classes]
    for index, words in enumerate(class_words):
        if words and words == name_words:
            return index
    matches = set()
    for index, words in enumerate(class_words):
        other_words = class_words[1 - index]
        if _is_negation(words, other_words):
            continue
        if not _is_negation(other_words, words):
            words = [word for word in words if word not in other_words]
        if _is_negation(name_words, words):
            matches.add(1 - index)
        elif any(_has_same_stem(word, name) for word in words for name in name_words):
            matches.add(1 - index if _is_negation(words, name_words) else index)
        elif _is_negation(words, name_words):
            matches.add(1 - index)
    return matches.pop() if len(matches) == 1 else None


def _find_affirmative_class(classes: Sequence[str]) -> int | None:
    if all(map(parsers.is_number, classes)):
        return 1
    first, second = map(_get_polarity, classes)
    has_initial = any(label.casefold() in _INITIALS for label in classes)
    if first != second and (first == -second or not has_initial):
        return int(second > first)
    words = [split_words(label) for label in classes]
    for index in (0, 1):
        is_greater = classes[index].startswith(">") and classes[1 - index].startswith("<")
        if is_greater or _is_negation(words[1 - index], words[index]):
            return index
    return None


# Which labels are one class.


def normalize_unicode(label: str) -> str:
    """Return the NFKC form, in which labels are compared. They are submitted as spelled."""
    return unicodedata.normalize("NFKC", label)


def normalize_label(label: str) -> str:
    """Return the form of `label` that ignores letter case, width and number formatting."""
    label = normalize_unicode(label)
    try:
        return repr(float(label))
    except ValueError:
        return label.strip().casefold()


def _parse_numbers(cells: ColumnCells) -> Array | None:
    """Return each distinct value or NaN, or None unless all are numbers, or all are booleans."""
    if parsers.match_pattern(cells.tokens, "^(true|false)$").sum() == cells.is_present.sum():
        return np.asarray(parsers.parse_booleans(cells.tokens).cast(pa.float64()))
    is_number = cells.numbers.is_valid & (cells.numbers.get_factors({"": 1}) == 1)
    if not is_number[cells.is_present].all():
        return None
    return np.asarray(NumberType().parse_values(cells).cast(pa.float64(), safe=False))


def _is_marker(label: str) -> bool:
    return label.lower() in parsers.MISSING_VALUE_MARKERS


def _get_class_key(label: str) -> str:
    return normalize_label(_strip_decoration(label))


def _strip_decoration(label: str) -> str:
    return re.sub(r"^(['\"])(.+)\1$|^(.*[^\W_])\.$", r"\2\3", label)


def _merge_variants(
    counts: Mapping[str, int], numbers: Mapping[str, float], protected: Collection[str]
) -> dict[str, str]:
    """Map each label to the most frequent spelling of its class."""
    stripped = pa.array(map(_strip_decoration, map(normalize_unicode, counts)), pa.string())
    keys = parsers.merge_case_variants(stripped, np.array(list(counts.values()))).to_pylist()
    spellings = dict(zip(counts, keys, strict=True))
    # `1.1` and `1.10` are one class only if the second is rare, or every class has two spellings.
    key_counts: dict[float, Counter[str]] = defaultdict(Counter)
    for label, value in numbers.items():
        key_counts[value][spellings[label]] += counts[label]
    is_systematic = len(key_counts) > 1 and min(map(len, key_counts.values())) > 1
    for label, value in numbers.items():
        variants = key_counts[value]
        is_rare = variants[spellings[label]] <= MAX_VARIANT_FRACTION * variants.total()
        if is_systematic or is_rare:
            spellings[label] = variants.most_common(1)[0][0]
    groups = defaultdict(list)
    for label in sorted(counts, key=lambda label: (label not in protected, -counts[label])):
        groups[spellings[label]].append(label)
    return {
        label: label if label in protected else group[0]
        for group in groups.values()
        for label in group
    }


def _find_missing_markers(markers: list[str], classes: set[str], *, is_closed: bool) -> list[str]:
    """Return the markers that are missing values, given the other `classes`."""
    if len(classes) < BINARY_CLASS_COUNT:
        return markers if is_closed and len(markers) + len(classes) > BINARY_CLASS_COUNT else []
    if is_closed or all(map(_get_polarity, classes)):
        return markers
    # `None` is a common level of a scale, and `NA` a common code among other codes.
    has_codes = all(re.fullmatch(r"[A-Z]{2}", label) for label in classes)
    return [
        label
        for label in markers
        if label.lower() not in _CLASS_LIKE_MARKERS and not (has_codes and label == "NA")
    ]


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


# Reading the targets.


class Targets:
    """Lets the kind of task that accepts each target column parse it.

    Parameters
    ----------
    sources : list of SourceTable
        Train, and then the original table if there is one.
    sample_values : mapping of str to list of str
        Distinct cells of each of the sample's columns, other than its id and copied columns.
    previous_positive_class : str or None
        The last inference, which stands if the evidence has become ambiguous.

    Attributes
    ----------
    y : ndarray of shape (rows, tasks)
        The labels of the rows of `sources`, with NaN where one is missing.
    columns : dict of str to ndarray of shape (rows,)
        The arrays from which the tasks derive those labels.
    needs_positive_class : bool
        The submission or the score of a binary target depends on the class order.
    requires_binary : bool
        The metric or the sample allows only two classes.
    """

    def __init__(
        self,
        sources: list[SourceTable],
        settings: Settings,
        metric: Metric,
        sample_values: Mapping[str, list[str]],
        previous_positive_class: str | None,
    ) -> None:
        self.settings = settings
        self.metric = metric
        self.sample_values = sample_values
        self.previous_positive_class = previous_positive_class
        self.notes: list[str] = []
        self.has_class_columns = len(sample_values) > len(settings.target)
        default_format = "classes" if self.has_class_columns else self.default_format
        has_probabilities = (settings.format or default_format) == "probability"
        is_multilabel = metric.multilabel_variant is not None and len(settings.target) > 1
        self.needs_positive_class = has_probabilities or metric.is_binary_only or is_multilabel
        self.requires_binary = metric.is_binary_only or (has_probabilities and bool(sample_values))
        tasks = []
        labels = []
        self.columns: dict[str, Array] = {}
        for name in settings.target:
            column = LabelColumn(sources[0], name, settings.classes, self)
            task_class = next(kind for kind in TASKS.values() if kind.accepts(column))
            tasks += (column_tasks := task_class.from_column(column))
            classes = list(column_tasks[0].classes)
            columns = [column, *(LabelColumn(other, name, classes, self) for other in sources[1:])]
            for task in column_tasks:
                parts = list(map(task.parse_labels, columns))
                if np.isnan(parts[0]).all():
                    raise OofkitError(f"{column.location} is empty, so there is nothing to learn.")
                labels.append(np.concatenate(parts))
                arrays = list(map(task.parse_columns, columns))
                self.columns |= {key: np.concatenate([a[key] for a in arrays]) for key in arrays[0]}
        self.tasks = arrange_outputs(tasks)
        self.y = np.column_stack(labels)

    @property
    def default_format(self) -> str:
        """What the metric expects in the submission."""
        return get_default_format(self.metric.prediction_type)

    def infer_settings(self) -> dict[str, Any]:
        """Return the settings of `tasks`, and raise if a declared one contradicts them."""
        first = self.tasks[0]
        values: dict[str, Any] = {"classes": [], "positive_class": None} | first.settings
        declared = self.settings.model_dump(include=set(values), exclude_defaults=True)
        for name, value in declared.items():
            if name not in first.settings or (name == "task" and value != first.kind):
                raise OofkitError(
                    f"{SETTINGS_FILENAME} sets {name} = {value!r}, but under {self.metric.name} "
                    f"{first.name} is {first.kind}. Change the metric, or delete that line."
                )
        if any(task.classes != first.classes for task in self.tasks):
            return values | {"classes": [], "positive_class": None}
        return values if self.needs_positive_class else values | {"positive_class": None}

    def list_sample_labels(self, target_name: str) -> set[str]:
        """Return the sample's cells or column names that are evidence of real classes."""
        if self.has_class_columns:
            return {name.removeprefix(f"{target_name}_") for name in self.sample_values}
        if self.default_format == "probability":
            return set()
        # R and pandas write these as placeholders, so they are no evidence of a class.
        return set(chain(*self.sample_values.values())) - {"NA", "nan"}


class LabelColumn:
    """The `TargetColumn` of the column `name` of a file. Its notes go to those of `targets`."""

    def __init__(
        self, source: SourceTable, name: str, declared_classes: list[str], targets: Targets
    ) -> None:
        self.name = name
        self.prediction_type = targets.metric.prediction_type
        self.objective = targets.metric.objective
        self.declared_kind: str | None = targets.settings.task
        self.location = f"{name} in {source.file.name}"
        self._source = source
        self._cells = _get_cells(source, name)
        self._declared_classes = declared_classes
        self._targets = targets
        self._settings = targets.settings
        self._metric = targets.metric

    @property
    def classes(self) -> tuple[str, ...]:
        """The declared classes, or else the distinct labels in ascending order."""
        return self._encoding[0]

    def encode_classes(self, classes: Sequence[str]) -> Array:
        """Return each row's index in `classes`, a permutation of the column's, or NaN."""
        observed_classes, indices = self._encoding
        return np.array([*map(classes.index, observed_classes), np.nan])[indices]

    @property
    def has_label_lists(self) -> bool:
        """Whether each cell lists labels, rather than naming one class."""
        style, all_cells = self._list_cells
        cells = list(filter(None, all_cells))
        if self._source.file.decimal == "," and all(re.fullmatch(r"\d+(,\d+)?", c) for c in cells):
            return False
        is_expected = (
            self._metric.multilabel_variant is not None
            or (bool(style.brackets) and not self._metric.is_accuracy)
            or self._cell_indices.keys() == self._targets.sample_values.keys()
        )
        return is_expected and style.are_lists(cells)

    @property
    def allows_label_lists(self) -> bool:
        """Whether this is the only target, and has no declared classes."""
        return len(self._settings.target) == 1 and not self._declared_classes

    def describe_lists(self) -> tuple[list[str], ListStyle]:
        """Return the distinct labels of the cells' lists, and the submission's style."""
        style, cells = self._list_cells
        labels = sorted(self._cell_indices, key=lambda label: (label.isdigit() * len(label), label))
        if not 1 < len(labels) <= MAX_CLASS_COUNT:
            raise OofkitError(
                f"The lists in {self.location} have {len(labels):,} different labels "
                f"({format_list(labels, 4)}), and a multi-label target takes from 2 to "
                f"{MAX_CLASS_COUNT:,}. Remove the rarest ones, or check the column."
            )
        empty_note = ", and an empty cell as no label" * ("" in cells)
        self._targets.notes.append(
            f"Read {self.location} as lists of {len(labels):,} labels, such as "
            f'{style.join_labels(labels[:2])!r}{empty_note}. task = "multiclass" overrides this.'
        )
        examples = set(map(str.strip, chain(*self._targets.sample_values.values())))
        return labels, style.adapt_to_sample(sorted(examples - {""}), labels)

    def encode_membership(self, label: str) -> Array:
        """Return 1 where a row's list has `label`, 0 where it does not, or NaN."""
        indicators = np.where(pd.isna(self._list_cells[1]), np.nan, 0)
        indicators[self._cell_indices.get(label, [])] = 1
        return indicators[self._cells.indices]

    def parse_values(self) -> Array:
        """Return the `(rows,)` numbers, with NaN where a label is missing."""
        values = None
        if self._source.file.decimal == ".":
            with suppress(pa.ArrowInvalid):
                values = self._cells.column.cast(pa.float64()).to_numpy()
        if values is None:
            if (numbers := _parse_numbers(self._cells)) is None:
                texts = self._cells.strings.filter(self._cells.is_present).to_pylist()
                raise OofkitError(
                    f"{self._metric.name} needs numbers, and {self.location} holds "
                    f"{format_list([t for t in texts if not parsers.is_number(t)] or texts, 3)}. "
                    "Correct those cells, or choose a classification metric with --metric."
                )
            values = numbers[self._cells.indices]
        if np.isinf(values).any():
            raise OofkitError(
                f"{self.location} holds an infinite value. Correct or empty that cell."
            )
        if self._metric.is_logarithmic and (values < 0).any():
            raise OofkitError(
                f"{self._metric.name} cannot score the negative values of {self.location}. "
                "Use rmse."
            )
        return values

    def parse_durations(self) -> Array:
        """Return `parse_values`, or raise if one is negative."""
        if len(self._settings.target) > 1 or self.name == self._settings.event:
            raise OofkitError(
                f"{self._metric.name} needs one target, the time, and another column as the event; "
                f'got the target {format_list(self._settings.target)}. Set target = "TIME" and '
                f'event = "COLUMN" in {SETTINGS_FILENAME}.'
            )
        if ((values := self.parse_values()) < 0).any():
            raise OofkitError(
                f"{self.location} must hold times of 0 or more; got {np.nanmin(values):g}. Mark a "
                "censored row by a 0 in the event column."
            )
        return values

    def parse_events(self) -> Array:
        """Return 1 where a row's duration ended in an event, 0 where it is censored, or NaN."""
        filename = self._source.file.name
        if (name := self._settings.event) is None:
            raise OofkitError(
                f"{self._metric.name} needs a column of {filename} that holds {_EVENT_MEANING}. "
                f'Set event = "COLUMN" in {SETTINGS_FILENAME}.'
            )
        events, invalid = _encode_events(self._source, name)
        if invalid:
            raise OofkitError(
                f"The event column {name} in {filename} is not binary: it holds "
                f"{format_list(invalid, 4)}. Recode it to {_EVENT_MEANING}."
            )
        if not (events == 1).any():
            raise OofkitError(
                f"The event column {name} in {filename} is never 1, so every row is censored and "
                "there is nothing to learn."
            )
        return events

    def validate_order(self) -> None:
        """Raise unless the order of the classes is numeric or declared."""
        if not self._declared_classes and _parse_numbers(self._cells) is None:
            raise OofkitError(
                f"{self._metric.name} needs the order of {self.location}. List its classes in "
                f"{SETTINGS_FILENAME}."
            )

    def find_positive_index(self) -> int:
        """Return the index of the positive one of two classes, or raise if it is ambiguous."""
        classes = list(self.classes)
        if (declared := self._settings.positive_class) is not None:
            keys = list(map(normalize_label, classes))
            if normalize_label(declared) not in keys:
                raise make_unknown_name_error(f"positive_class for {self.name}", declared, classes)
            is_exact = declared in classes
            return classes.index(declared) if is_exact else keys.index(normalize_label(declared))
        if self._declared_classes or not self._targets.needs_positive_class:
            return 1
        if (index := self._infer_positive_index()) is not None:
            return index
        if (previous := self._targets.previous_positive_class) in classes:
            return classes.index(str(previous))
        raise OofkitError(
            f"The positive class of {self.name} could be {classes[0]!r} or {classes[1]!r}, and "
            f"{self._metric.name} depends on it. Find it on the competition's Evaluation page, "
            f'and set positive_class = "LABEL" in {SETTINGS_FILENAME}.'
        )

    def _infer_positive_index(self) -> int | None:
        """Return the class that the sample, the target's name or the labels single out, if any."""
        classes = self.classes
        sample_values = self._targets.sample_values
        sample_name = resolve_column_name(self.name, sample_values) or self.name
        if len(sample_values) == len(self._settings.target) == 1:
            (sample_name,) = sample_values
        target_words = split_words(self.name)
        sample_words = split_words(sample_name)
        is_renamed = sample_words != target_words
        # `Status_C` names the class C, also if the target's name resembles the other class.
        added_words = [word for word in sample_words if word not in target_words]
        for words in (added_words, sample_words) if is_renamed else ():
            if (index := _find_named_class(classes, words)) is not None:
                return index
        index = _find_affirmative_class(classes)
        if not (all(map(_get_polarity, classes)) or all(map(parsers.is_number, classes))):
            # A sample often holds the positive class's rate.
            cells = pd.Series(sample_values.get(sample_name, []), dtype="str")
            mean = pd.to_numeric(cells, errors="coerce").astype(float).mean()
            rate = np.nanmean(self.encode_classes(classes))
            errors = np.abs(mean - np.array([1 - rate, rate]))
            max_error = min(MAX_RATE_ERROR, MAX_RATE_ERROR_RATIO * errors.max())
            if mean not in _PLACEHOLDER_PROBABILITIES and errors.min() < max_error:
                return int(errors.argmin())
            named_index = _find_named_class(classes, [w for w in target_words if len(w) > 1])
            index = index if named_index is None else named_index
        if index is not None and is_renamed and _is_negation(sample_words, target_words):
            return 1 - index
        return index

    @cached_property
    def _labels(self) -> list[str]:
        """The distinct cells, stripped."""
        return [(cell or "").strip() for cell in self._cells.values.to_pylist()]

    @cached_property
    def _list_cells(self) -> tuple[ListStyle, list[str | None]]:
        """The lists' style, and `_labels` with None where the list is missing."""
        markers = set(parsers.MISSING_VALUE_MARKERS) - _CLASS_LIKE_MARKERS - {""}
        style = ListStyle.infer([c for c in self._labels if c and c.lower() not in markers])
        markers |= {""} if style.brackets else set()  # Brackets have `[]` for no label.
        return style, [None if cell.lower() in markers else cell for cell in self._labels]

    @cached_property
    def _cell_indices(self) -> dict[str, list[int]]:
        """The indices of the distinct cells that list each label."""
        style, cells = self._list_cells
        indices = defaultdict(list)
        for index, cell in enumerate(cells):
            for label in style.split_cell(cell or ""):
                indices[label].append(index)
        return indices

    @cached_property
    def _encoding(self) -> tuple[tuple[str, ...], Array]:
        """The classes, and each row's index in them or -1."""
        counts: Counter[str] = Counter()
        for label, count in zip(self._labels, self._cells.counts.tolist(), strict=True):
            counts[label] += count
        del counts[""]
        # Merging spellings is slow on a continuous column, and cannot remove half of the labels.
        self._validate_class_count(list(counts), 2 * MAX_CLASS_COUNT)
        classes, spellings = self._find_classes(counts)
        lookup = {_get_class_key(label): index for index, label in enumerate(classes)}
        lookup |= {label: index for index, label in enumerate(classes)}
        indices = {
            label: lookup.get(spelling, lookup.get(_get_class_key(spelling), -1))
            for label, spelling in spellings.items()
        }
        if unknown_labels := [label for label, index in indices.items() if index < 0]:
            raise OofkitError(
                f"{self.location} holds {format_list(unknown_labels)}, which the classes in "
                f"{SETTINGS_FILENAME} lack."
            )
        if len(classes) <= 1:
            content = f"always {classes[0]}" if classes else "empty"
            raise OofkitError(f"{self.location} is {content}, so there is nothing to learn.")
        is_binary = self._metric.is_binary_only
        self._validate_class_count(classes, BINARY_CLASS_COUNT if is_binary else MAX_CLASS_COUNT)
        inferred = [] if self._declared_classes else classes
        key_counts = Counter(map(_get_class_key, inferred))
        findings = {
            "read {}": [f"{c!r} as {classes[i]!r}" for c, i in indices.items() if c != classes[i]],
            "read {} as missing, not as a class": [repr(c) for c in counts if c not in indices],
            "read {} as a class, not as missing": [repr(c) for c in inferred if _is_marker(c)],
            "kept {} as separate classes": [
                repr(label) for label in inferred if key_counts[_get_class_key(label)] > 1
            ],
        }
        self._targets.notes += [
            f"In {self.location}, {text.format(format_list(items, 4))}. `classes` overrides this."
            for text, items in findings.items()
            if items
        ]
        label_indices = np.array([indices.get(label, -1) for label in self._labels])
        return tuple(classes), label_indices[self._cells.indices]

    def _find_classes(self, counts: Counter[str]) -> tuple[list[str], dict[str, str]]:
        """Return the classes, and the spelling of the class of each label that is not missing.

        Declared classes, or else those that the sample shows, are never merged or missing.
        """
        declared = self._declared_classes
        protected = counts.keys() & (declared or self._targets.list_sample_labels(self.name))
        markers = [label for label in counts if _is_marker(label) and label not in protected]
        numbers = {}
        if (values := _parse_numbers(self._cells)) is not None:
            pairs = zip(self._labels, values.tolist(), strict=True)
            numbers = {label: value for label, value in pairs if not np.isnan(value)}
        label_counts = {label: count for label, count in counts.items() if label not in markers}
        spellings = _merge_variants(label_counts, numbers, protected)
        if declared:
            return declared, spellings
        is_closed = self._targets.requires_binary or bool(numbers)
        missing = _find_missing_markers(markers, set(spellings.values()), is_closed=is_closed)
        spellings |= {label: label for label in markers if label not in missing}
        classes = sorted(
            set(spellings.values()),
            key=lambda c: (numbers.get(c, np.inf), normalize_unicode(c).casefold(), c),
        )
        return classes, spellings

    def _validate_class_count(self, labels: list[str], max_count: int) -> None:
        if len(labels) > max_count:
            raise OofkitError(
                f"{self.location} has {len(labels):,} different values ({format_list(labels, 4)}), "
                f"and {self._metric.name} takes at most {min(max_count, MAX_CLASS_COUNT)} classes. "
                "Choose another metric with --metric, or if a cell lists several labels, set "
                f'task = "multilabel" in {SETTINGS_FILENAME}.'
            )


def select_metric_variant(metric: Metric, train: SourceTable, target_name: str) -> Metric:
    """Return the regression form of a metric such as Gini, if the target is continuous."""
    if not metric.regression_variant:
        return metric
    numbers = _parse_numbers(_get_cells(train, target_name))
    is_continuous = numbers is not None and pd.Series(numbers).nunique() > BINARY_CLASS_COUNT
    return find_metric(metric.regression_variant) if is_continuous else metric


def read_weights(
    train: pd.DataFrame, targets: Sequence[LearningTask], y: Array, settings: Settings
) -> Array | None:
    """Return the `(rows,)` weights that the settings `weight` and `weight_values` declare."""
    if settings.weight is None:
        return None
    target_names = [target.name for target in targets]
    name = require_column(settings.weight, [*target_names, *train.columns], "weight column")
    if name in target_names:
        index = target_names.index(name)
        column = pd.Series(y[:, index])
        if classes := targets[index].classes:
            if not settings.weight_values:
                raise OofkitError(
                    f"weight = {name!r} is the target, so each class needs a weight. Add "
                    f'weight_values = {{ "{classes[-1]}" = 5 }} or similar to {SETTINGS_FILENAME}.'
                )
            column = column.map(dict(enumerate(classes)))
    else:
        column = train[name]
    if mapping := {normalize_label(key): value for key, value in settings.weight_values.items()}:
        codes, distinct = pd.factorize(column.astype("str"), use_na_sentinel=False)
        keys = [normalize_label(str(value)) for value in distinct]
        if unknown_keys := set(mapping) - set(keys):
            raise make_unknown_name_error(
                f"value of {name} in weight_values", min(unknown_keys), keys
            )
        column = pd.Series([mapping.get(key, 1.0) for key in keys]).take(codes)
    weights = pd.to_numeric(column, errors="coerce").to_numpy(float)
    is_invalid = ~(np.isfinite(weights) & (weights >= 0))
    if is_invalid.any() or not weights.any():
        raise OofkitError(
            f"The weights in {name} must be numbers from 0 up, and not all 0; got "
            f"{column.iloc[is_invalid.argmax()]} in row {is_invalid.argmax() + 1:,}."
        )
    return weights
