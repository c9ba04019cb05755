"""Find the target columns, and read them as numbers, as classes or as sample weights."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.arrays import Array
from oofkit.competition.files import get_file_column
from oofkit.competition.ids import RequestedRows
from oofkit.competition.readers import (
    SourceTable,
    normalize_name,
    parsers,
    require_column,
    resolve_column_name,
    split_words,
)
from oofkit.competition.settings import Settings
from oofkit.errors import OofkitError, format_list, make_unknown_name_error
from oofkit.metrics import Metric, find_metric
from oofkit.paths import SETTINGS_FILENAME
from oofkit.tasks import BINARY_CLASS_COUNT, TASKS, LearningTask, MultilabelTask, arrange_outputs
from oofkit.tasks.label_lists import ListStyle
from oofkit.tasks.survival import RiskScoreError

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


# Which columns are the targets.


def list_target_candidates(rows: RequestedRows, settings: Settings) -> list[str]:
    """Return the columns of train that `find_targets` chooses from, whose text it needs."""
    train = rows.files.train
    if settings.target:
        return [get_file_column(train, name) for name in settings.target]
    named_targets = _match_requested_columns(rows)
    names = _list_absent_columns(rows)
    if not _has_shadowed_columns(rows):
        names = [] if named_targets else _exclude_declared_columns(names, settings)
    names = [name for name in names if name not in train.nested_columns] or names
    return list(dict.fromkeys(named_targets + names))


def find_targets(
    rows: RequestedRows, candidates: pa.Table, settings: Settings, previous: list[str]
) -> list[str]:
    """Return the targets among `candidates`, the columns that `list_target_candidates` names.

    If several columns could be the target, the `previous` inference stands.
    """
    files = rows.files
    if settings.target:
        return candidates.column_names
    absent_names = [name for name in _list_absent_columns(rows) if name in candidates.column_names]
    if class_target := find_shadowed_class_target(rows, candidates.select(absent_names)):
        return [class_target]
    if named_targets := _match_requested_columns(rows):
        return named_targets
    predicted = _list_unfilled_requests(rows)
    if not absent_names:
        detail = f" {format_list(predicted)}, which the sample asks for" if predicted else ""
        raise OofkitError(
            f"{files.train.name} has no target column{detail}: all its columns are also in "
            f"{files.test.name}. Check the file, or name the target with --target."
        )
    names = _exclude_declared_columns(absent_names, settings)
    names = _narrow_candidates(candidates.select(names), predicted, files.test.columns)
    if len(previous) == 1 and previous[0] in names:
        return previous
    if len(names) > 1:
        raise OofkitError(
            f"The target could be {' or '.join(names[:6])}: each has values in "
            f"{files.train.name} and none in {files.test.name}. Choose with --target."
        )
    return names


def find_shadowed_class_target(rows: RequestedRows, candidates: pa.Table) -> str | None:
    """Return the candidate whose classes are the sample's columns, if test has such a name too.

    A sample column that test also has is otherwise copied, not predicted.
    """
    names = rows.requested_columns
    for name in candidates.column_names if _has_shadowed_columns(rows) else ():
        labels = parsers.normalize_strings(pc.unique(candidates[name]))
        classes = pc.unique(parsers.mask_missing_markers(labels)).drop_null()
        if len(classes) == len(names) and match_class_columns(names, classes.to_pylist()):
            return name
    return None


def _has_shadowed_columns(rows: RequestedRows) -> bool:
    names = rows.requested_columns
    test_names = set(rows.files.test.columns)
    return len(names) > 1 and any(resolve_column_name(name, test_names) for name in names)


def _list_absent_columns(rows: RequestedRows) -> list[str]:
    """Return the columns of train that test lacks or leaves empty."""
    return [n for n in rows.files.train.columns if not resolve_column_name(n, rows.filled_columns)]


def _list_unfilled_requests(rows: RequestedRows) -> list[str]:
    """Return the sample's columns that test has no values for, or else a placeholder value."""
    test = rows.test
    names = rows.requested_columns
    return (
        [name for name in names if not resolve_column_name(name, rows.filled_columns)]
        or [n for n in names if len(test[resolve_column_name(n, test.column_names)].unique()) == 1]
        or names
    )


def _match_requested_columns(rows: RequestedRows) -> list[str]:
    train_names = set(rows.files.train.columns)
    names = _list_unfilled_requests(rows)
    return [column for name in names if (column := resolve_column_name(name, train_names))]


def _exclude_declared_columns(names: list[str], settings: Settings) -> list[str]:
    """Omit the columns of folds, weights, events and auxiliary targets, unless no other remains."""
    return [
        name
        for name in names
        if not _FOLD_NAME_PATTERN.fullmatch(normalize_name(name))
        and not resolve_column_name(name, [*settings.train_columns, *settings.auxiliary])
        and name != settings.event
    ] or names


def _narrow_candidates(
    candidates: pa.Table, predicted: list[str], test_names: list[str]
) -> list[str]:
    names = candidates.column_names
    if sum(not resolve_column_name(name, test_names) for name in names) <= 1:
        # The others are empty in test, as both a blanked target and a leaking feature are.
        names = [name for name in names if normalize_name(name) in _TARGET_NAMES] or names
    sample_names = {normalize_name(name) for name in predicted}
    names = [
        name
        for name in names
        if all(column.startswith(normalize_name(name)) for column in sample_names)
    ] or names
    if len(names) == 1 or len(predicted) <= 1:
        return names
    return [
        name
        for name in names
        if sample_names == set(map(normalize_name, candidates[name].unique().drop_null().tolist()))
    ] or names


# Which column says whether a time ended in an event.


def list_event_candidates(
    rows: RequestedRows, settings: Settings, metric: Metric | None
) -> list[str]:
    """Return the columns that could be `event`: none unless `metric` scores censored times."""
    train = rows.files.train
    needs_event = metric is not None and isinstance(metric.objective, RiskScoreError)
    if settings.event and metric and not needs_event:
        raise OofkitError(
            f"{SETTINGS_FILENAME} sets event = {settings.event!r}, which {metric.name} ignores. "
            'Set metric = "concordance", or delete that line.'
        )
    if settings.event:
        return [get_file_column(train, settings.event)]
    names = _exclude_declared_columns(_list_absent_columns(rows), settings) if needs_event else []
    excluded_names = [*settings.target, *train.nested_columns]
    return [name for name in names if not resolve_column_name(name, excluded_names)]


def find_event_column(
    train: SourceTable, candidates: list[str], settings: Settings
) -> tuple[str | None, list[str]]:
    """Return the declared or the only binary one of `candidates`, and notes for the summary."""
    if settings.event or not candidates:
        return next(iter(candidates), None), []
    invalid_cells = {name: _encode_events(train.get_column(name))[1] for name in candidates}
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
    return names[0], [f"Event: {names[0]}, where 0 is censored. `event` overrides this."]


def _encode_events(cells: pa.ChunkedArray) -> tuple[Array, list[str]]:
    """Return each cell as 1, 0 or NaN, and the distinct cells that are neither nor missing."""
    distinct = pc.unique(cells := cells.cast(pa.string()))
    labels = parsers.mask_missing_markers(parsers.normalize_strings(distinct)).to_pylist()
    values = [_EVENT_VALUES.get(normalize_label(label or ""), np.nan) for label in labels]
    invalid = [label for label, v in zip(labels, values, strict=True) if label and np.isnan(v)]
    return np.array(values)[pc.index_in(cells, distinct).to_numpy()], invalid


# Which of two classes is positive.


def get_polarity(label: str) -> int:
    """Return 1 for a label such as `yes`, -1 for one such as `no`, and otherwise 0."""
    key = label.casefold()
    return (key in _POSITIVE_LABELS) - (key in _NEGATIVE_LABELS)


def infer_positive_class(
    classes: Sequence[str],
    target_name: str,
    sample_name: str | None,
    sample_mean: float,
    second_rate: float,
) -> int | None:
    """Return the index of the positive class, or None if the evidence does not determine it.

    Parameters
    ----------
    classes : sequence of str
        The two labels. Numbers are in ascending order.
    target_name : str
        The target's name in train.
    sample_name : str or None
        The name of the sample's column for the target.
    sample_mean : float
        The mean of that column's values, or NaN. A sample often holds the positive class's rate.
    second_rate : float
        The fraction of training rows that have the second class.
    """
    target_words = split_words(target_name)
    sample_words = split_words(sample_name or target_name)
    is_renamed = sample_words != target_words
    if is_renamed:
        # `Status_C` names the class C, also if the target's name resembles the other class.
        added_words = [word for word in sample_words if word not in target_words]
        for words in (added_words, sample_words):
            if (index := _find_named_class(classes, words)) is not None:
                return index
    index = _find_affirmative_class(classes)
    named_index = _find_named_class(classes, [word for word in target_words if len(word) > 1])
    is_boolean = all(map(get_polarity, classes)) or all(map(parsers.is_number, classes))
    if not is_boolean:
        if (rate_index := _find_class_by_rate(sample_mean, second_rate)) is not None:
            return rate_index
        index = index if named_index is None else named_index
    if index is not None and is_renamed and _is_negation(sample_words, target_words):
        return 1 - index
    return index


def _find_class_by_rate(sample_mean: float, second_rate: float) -> int | None:
    if sample_mean in _PLACEHOLDER_PROBABILITIES:
        return None
    errors = abs(sample_mean - (1 - second_rate)), abs(sample_mean - second_rate)
    is_match = min(errors) < min(MAX_RATE_ERROR, MAX_RATE_ERROR_RATIO * max(errors))
    return errors.index(min(errors)) if is_match else None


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
    first, second = map(get_polarity, classes)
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


@dataclass(frozen=True)
class LabelEncoding:
    """The classes in order, each distinct label's class index, and notes for the run summary."""

    classes: list[str]
    indices: dict[str, int]
    notes: list[str]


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


def encode_labels(
    counts: Mapping[str, int],
    *,
    declared: list[str],
    sample_labels: Collection[str],
    requires_binary: bool,
    decimal: str | None,
    location: str,
) -> LabelEncoding:
    """Map a target's labels to classes.

    Parameters
    ----------
    counts : mapping of str to int
        The row count of each distinct, non-empty label.
    declared : list of str
        The declared classes, if any. They are never merged or treated as missing.
    sample_labels : collection of str
        The cells and column names of the sample, which are evidence of real classes.
    requires_binary : bool
        The metric or the submission format allows only two classes.
    decimal : str or None
        The file's decimal separator.
    location : str
        The column and file, for messages.
    """
    protected = {label for label in counts if label in (declared or sample_labels)}
    markers = [
        label
        for label in counts
        if label.lower() in parsers.MISSING_VALUE_MARKERS and label not in protected
    ]
    labels = {label: count for label, count in counts.items() if label not in markers}
    numbers = _parse_numbers(list(labels), decimal, location)
    spellings = _merge_variants(labels, numbers, protected)
    missing = markers
    if not declared:
        missing = _find_missing_markers(
            markers, set(spellings.values()), is_closed=requires_binary or bool(numbers)
        )
    spellings |= {label: label for label in markers if label not in missing}
    classes = declared or sorted(
        set(spellings.values()),
        key=lambda label: (numbers.get(label, np.inf), normalize_unicode(label).casefold(), label),
    )
    indices = _match_classes(spellings, classes, location)
    merged = [f"{label!r} as {classes[i]!r}" for label, i in indices.items() if label != classes[i]]
    kept_markers = [label for label in classes if label.lower() in parsers.MISSING_VALUE_MARKERS]
    similar = Counter(_strip_decoration(normalize_label(label)) for label in classes)
    kept_variants = [c for c in classes if similar[_strip_decoration(normalize_label(c))] > 1]
    findings = (
        ("read {}", merged),
        ("read {} as missing, not as a class", list(map(repr, missing))),
        ("read {} as a class, not as missing", [] if declared else list(map(repr, kept_markers))),
        ("kept {} as separate classes", [] if declared else list(map(repr, kept_variants))),
    )
    notes = [
        f"In {location}, {text.format(format_list(items, 4))}. `classes` overrides this."
        for text, items in findings
        if items
    ]
    return LabelEncoding(classes, indices, notes)


def _parse_numbers(labels: list[str], decimal: str | None, location: str) -> dict[str, float]:
    """Return each label's value, or nothing unless all of them are numbers or booleans."""
    strings = pa.array(map(normalize_unicode, labels), pa.string())
    parsed = parsers.parse_numbers(strings, decimal, location)
    if parsed is None:
        return {}
    values = parsed.cast(pa.float64()).to_pylist()
    return {label: value for label, value in zip(labels, values, strict=True) if value is not None}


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
    if is_closed or all(map(get_polarity, classes)):
        return markers
    # `None` is a common level of a scale, and `NA` a common code among other codes.
    has_codes = all(re.fullmatch(r"[A-Z]{2}", label) for label in classes)
    return [
        label
        for label in markers
        if label.lower() not in _CLASS_LIKE_MARKERS and not (has_codes and label == "NA")
    ]


def _match_classes(
    spellings: Mapping[str, str], classes: list[str], location: str
) -> dict[str, int]:
    lookup = {normalize_label(_strip_decoration(c)): index for index, c in enumerate(classes)}
    lookup |= {label: index for index, label in enumerate(classes)}
    indices = {
        label: lookup.get(spelling, lookup.get(normalize_label(_strip_decoration(spelling)), -1))
        for label, spelling in spellings.items()
    }
    if unknown_labels := [label for label, index in indices.items() if index < 0]:
        raise OofkitError(
            f"{location} holds {format_list(unknown_labels)}, which the classes in "
            f"{SETTINGS_FILENAME} lack."
        )
    return indices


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


@dataclass(frozen=True, eq=False)
class Targets:
    """A competition's tasks and labels.

    Attributes
    ----------
    y, original_y : ndarray of shape (rows, tasks)
        The labels of train and of the original table, with NaN where one is missing.
    columns, original_columns : dict of str to ndarray of shape (rows,)
        The arrays from which the tasks derive those labels.
    settings : dict
        The values of the settings that describe the tasks.
    """

    tasks: tuple[LearningTask, ...]
    y: Array
    original_y: Array
    columns: dict[str, Array]
    original_columns: dict[str, Array]
    settings: dict[str, Any]
    notes: list[str]


@dataclass(frozen=True, eq=False)
class TargetContext:
    """What decides, besides its own cells, how a target column is read.

    Attributes
    ----------
    names : list of str
        All target columns.
    sample_values : mapping of str to list of str
        Distinct cells of each of the sample's columns, other than its id and copied columns.
    fallback_classes : list of str
        The class order to keep if the positive class is ambiguous.
    """

    names: list[str]
    metric: Metric
    settings: Settings
    sample_values: Mapping[str, list[str]]
    fallback_classes: list[str]

    @property
    def has_probability_columns(self) -> bool:
        """Whether the submission has one column per target, holding one class's probability."""
        if self.settings.format:
            return self.settings.format == "probability"
        is_per_target = len(self.sample_values) <= len(self.names)
        return self.metric.prediction_type == "probability" and is_per_target

    @property
    def needs_positive_class(self) -> bool:
        """Whether the submission or the score of a binary target depends on the class order."""
        is_multilabel = self.metric.multilabel_variant is not None and len(self.names) > 1
        return self.has_probability_columns or self.metric.is_binary_only or is_multilabel

    @property
    def requires_binary(self) -> bool:
        """Whether the metric or the sample allows only two classes."""
        has_sample = bool(self.sample_values)
        return self.metric.is_binary_only or (has_sample and self.has_probability_columns)

    def list_sample_labels(self, target_name: str) -> set[str]:
        """Return the sample's cells or column names that are evidence of real classes."""
        is_per_class = len(self.sample_values) > len(self.names)
        if self.metric.prediction_type == "probability" or is_per_class:
            names = {name.removeprefix(f"{target_name}_") for name in self.sample_values}
            return names if len(names) > len(self.names) else set()
        # R and pandas write these as placeholders, so they are no evidence of a class.
        return {cell for cells in self.sample_values.values() for cell in cells} - {"NA", "nan"}


class LabelColumn:
    """The `TargetColumn` of the column `name` of a file. It collects notes for the run summary."""

    def __init__(
        self, source: SourceTable, name: str, declared_classes: list[str], context: TargetContext
    ) -> None:
        self.name = name
        self.prediction_type = context.metric.prediction_type
        self.objective = context.metric.objective
        self.strings = source.get_column(name).cast(pa.string())
        self.location = f"{name} in {source.file.name}"
        self.notes: list[str] = []
        self._source = source
        self._decimal = source.file.decimal
        self._declared_classes = declared_classes
        self._context = context
        self._metric = context.metric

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
        context = self._context
        if len(context.names) > 1 or self._declared_classes:
            return False
        if context.settings.task:
            return context.settings.task == MultilabelTask.kind
        style, all_cells, _ = self._list_cells
        cells = [cell for cell in all_cells if cell]
        if self._decimal == "," and all(re.fullmatch(r"\d+(,\d+)?", cell) for cell in cells):
            return False
        is_expected = (
            self._metric.multilabel_variant is not None
            or (bool(style.brackets) and not self._metric.is_accuracy)
            or self._cell_indices.keys() == context.sample_values.keys()
        )
        return is_expected and style.are_lists(cells)

    def describe_lists(self) -> tuple[list[str], ListStyle]:
        """Return the distinct labels of the cells' lists, and the submission's style."""
        style, cells, _ = self._list_cells
        labels = sorted(self._cell_indices, key=lambda label: (label.isdigit() * len(label), label))
        if not 1 < len(labels) <= MAX_CLASS_COUNT:
            raise OofkitError(
                f"The lists in {self.location} have {len(labels):,} different labels "
                f"({format_list(labels, 4)}), and a multi-label target takes from 2 to "
                f"{MAX_CLASS_COUNT:,}. Remove the rarest ones, or check the column."
            )
        empty_note = ", and an empty cell as no label" * ("" in cells)
        self.notes.append(
            f"Read {self.location} as lists of {len(labels):,} labels, such as "
            f'{style.join_labels(labels[:2])!r}{empty_note}. task = "multiclass" overrides this.'
        )
        examples = {
            cell.strip() for cells in self._context.sample_values.values() for cell in cells
        }
        return labels, style.adapt_to_sample(sorted(examples - {""}), labels)

    def encode_membership(self, label: str) -> Array:
        """Return 1 where a row's list has `label`, 0 where it does not, or NaN."""
        _, cells, codes = self._list_cells
        indicators = np.where(pd.isna(cells), np.nan, 0)
        indicators[self._cell_indices.get(label, [])] = 1
        return indicators[codes]

    def parse_values(self) -> Array:
        """Return the `(rows,)` numbers, with NaN where a label is missing."""
        try:
            values = self.strings.cast(pa.float64()).to_numpy() if self._decimal == "." else None
        except pa.ArrowInvalid:
            values = None
        values = self._parse_formatted_values() if values is None else values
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
        if len(self._context.names) > 1 or self.name == self._context.settings.event:
            raise OofkitError(
                f"{self._metric.name} needs one target, the time, and another column as the event; "
                f'got the target {format_list(self._context.names)}. Set target = "TIME" and '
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
        if (name := self._context.settings.event) is None:
            raise OofkitError(
                f"{self._metric.name} needs a column of {filename} that holds {_EVENT_MEANING}. "
                f'Set event = "COLUMN" in {SETTINGS_FILENAME}.'
            )
        events, invalid = _encode_events(self._source.get_column(name))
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
        if not (self._declared_classes or _parse_numbers(list(self.classes), ".", self.location)):
            raise OofkitError(
                f"{self._metric.name} needs the order of {self.location}. List its classes in "
                f"{SETTINGS_FILENAME}."
            )

    def find_positive_index(self) -> int:
        """Return the index of the positive one of two classes, or raise if it is ambiguous."""
        context = self._context
        classes = list(self.classes)
        if (declared := context.settings.positive_class) is not None:
            keys = list(map(normalize_label, classes))
            if normalize_label(declared) not in keys:
                raise make_unknown_name_error(f"positive_class for {self.name}", declared, classes)
            is_exact = declared in classes
            return classes.index(declared) if is_exact else keys.index(normalize_label(declared))
        if self._declared_classes or not context.needs_positive_class:
            return 1
        sample_name = resolve_column_name(self.name, context.sample_values)
        if len(context.sample_values) == len(context.names) == 1:
            sample_name = next(iter(context.sample_values))
        cells = pd.Series(context.sample_values.get(sample_name or "", []), dtype="str")
        sample_mean = pd.to_numeric(cells, errors="coerce").astype(float).mean()
        rate = float(np.nanmean(self.encode_classes(classes)))
        index = infer_positive_class(classes, self.name, sample_name, sample_mean, rate)
        if index is None and classes != context.fallback_classes:
            raise OofkitError(
                f"The positive class of {self.name} could be {classes[0]!r} or {classes[1]!r}, and "
                f"{self._metric.name} depends on it. Find it on the competition's Evaluation page, "
                f'and set positive_class = "LABEL" in {SETTINGS_FILENAME}.'
            )
        return 1 if index is None else index

    @cached_property
    def _distinct_cells(self) -> tuple[list[str], Array]:
        """The distinct cells, stripped, and each row's index in them."""
        encoded = pc.dictionary_encode(self.strings.combine_chunks(), "encode")
        cells = [(cell or "").strip() for cell in encoded.dictionary.to_pylist()]
        return cells, encoded.indices.to_numpy()

    @cached_property
    def _list_cells(self) -> tuple[ListStyle, list[str | None], Array]:
        """The lists' style, and `_distinct_cells` with None where the list is missing."""
        cells, codes = self._distinct_cells
        markers = set(parsers.MISSING_VALUE_MARKERS) - _CLASS_LIKE_MARKERS - {""}
        style = ListStyle.infer([cell for cell in cells if cell and cell.lower() not in markers])
        markers |= {""} if style.brackets else set()  # Brackets have `[]` for no label.
        return style, [None if cell.lower() in markers else cell for cell in cells], codes

    @cached_property
    def _cell_indices(self) -> dict[str, list[int]]:
        """The indices of the distinct cells that list each label."""
        style, cells, _ = self._list_cells
        indices = defaultdict(list)
        for index, cell in enumerate(cells):
            for label in style.split_cell(cell or ""):
                indices[label].append(index)
        return indices

    @cached_property
    def _encoding(self) -> tuple[tuple[str, ...], Array]:
        """The classes, and each row's index in them or -1."""
        labels, codes = self._distinct_cells
        counts: Counter[str] = Counter()
        for label, count in zip(labels, np.bincount(codes).tolist(), strict=True):
            counts[label] += count
        del counts[""]
        # Merging spellings is slow on a continuous column, and cannot remove half of the labels.
        self._validate_class_count(list(counts), 2 * MAX_CLASS_COUNT)
        encoding = encode_labels(
            counts,
            declared=self._declared_classes,
            sample_labels=self._context.list_sample_labels(self.name),
            requires_binary=self._context.requires_binary,
            decimal=self._decimal,
            location=self.location,
        )
        classes = encoding.classes
        if len(classes) <= 1:
            content = f"always {classes[0]}" if classes else "empty"
            raise OofkitError(f"{self.location} is {content}, so there is nothing to learn.")
        is_binary = self._metric.is_binary_only
        self._validate_class_count(classes, BINARY_CLASS_COUNT if is_binary else MAX_CLASS_COUNT)
        self.notes += encoding.notes
        return tuple(classes), np.array([encoding.indices.get(label, -1) for label in labels])[
            codes
        ]

    def _validate_class_count(self, labels: list[str], max_count: int) -> None:
        if len(labels) > max_count:
            raise OofkitError(
                f"{self.location} has {len(labels):,} different values ({format_list(labels, 4)}), "
                f"and {self._metric.name} takes at most {min(max_count, MAX_CLASS_COUNT)} classes. "
                "Choose another metric with --metric, or if a cell lists several labels, set "
                f'task = "multilabel" in {SETTINGS_FILENAME}.'
            )

    def _parse_formatted_values(self) -> Array:
        distinct = pc.unique(self.strings)
        strings = parsers.normalize_strings(distinct)
        numbers = parsers.parse_numbers(strings, self._decimal, self.location)
        if numbers is not None:
            return numbers.cast(pa.float64()).take(pc.index_in(self.strings, distinct)).to_numpy()
        texts = strings.filter(parsers.mask_missing_markers(strings).is_valid()).to_pylist()
        if not texts:
            return np.full(len(self.strings), np.nan)
        invalid_texts = [text for text in texts if not parsers.is_number(text)]
        raise OofkitError(
            f"{self._metric.name} needs numbers, and {self.location} holds "
            f"{format_list(invalid_texts or texts, 3)}. Correct those cells, or choose a "
            "classification metric with --metric."
        )


def read_targets(
    train: SourceTable, original: SourceTable | None, context: TargetContext
) -> Targets:
    """Let the kind of task that accepts each target column parse it."""
    tasks = []
    labels = []
    original_labels = []
    columns = []
    arrays: dict[str, Array] = {}
    original_arrays: dict[str, Array] = defaultdict(partial(np.empty, 0))
    for name in context.names:
        column = LabelColumn(train, name, context.settings.classes, context)
        columns.append(column)
        task_class = next(kind for kind in TASKS.values() if kind.accepts(column))
        column_tasks = task_class.from_column(column)
        if original:
            columns.append(LabelColumn(original, name, list(column_tasks[0].classes), context))
        for task in column_tasks:
            tasks.append(task)
            labels.append(task.parse_labels(column))
            arrays |= task.parse_columns(column)
            if np.isnan(labels[-1]).all():
                raise OofkitError(f"{column.location} is empty, so there is nothing to learn.")
            if original:
                original_labels.append(task.parse_labels(columns[-1]))
                original_arrays |= task.parse_columns(columns[-1])
    return Targets(
        arrange_outputs(tasks),
        np.column_stack(labels),
        np.column_stack(original_labels) if original else np.empty((0, len(tasks))),
        arrays,
        original_arrays,
        _describe_tasks(tasks, context),
        [note for column in columns for note in column.notes],
    )


def _describe_tasks(tasks: list[LearningTask], context: TargetContext) -> dict[str, Any]:
    """Return the settings of `tasks`, and raise if a declared one contradicts them."""
    first = tasks[0]
    values = dict.fromkeys(("classes", "positive_class")) | first.settings
    for name, value in context.settings.model_dump(
        include=set(values), exclude_defaults=True
    ).items():
        if name not in first.settings or (name == "task" and value != first.kind):
            raise OofkitError(
                f"{SETTINGS_FILENAME} sets {name} = {value!r}, but under {context.metric.name} "
                f"{first.name} is {first.kind}. Change the metric, or delete that line."
            )
    has_shared_classes = all(task.classes == first.classes for task in tasks)
    values["classes"] = (has_shared_classes and values["classes"]) or []
    if not (has_shared_classes and context.needs_positive_class):
        values["positive_class"] = None
    return values


def select_metric_variant(metric: Metric, train: SourceTable, target_name: str) -> Metric:
    """Return the regression form of a metric such as Gini, if the target is continuous."""
    if not metric.regression_variant:
        return metric
    labels = parsers.normalize_strings(train.get_column(target_name).unique())
    location = f"{target_name} in {train.file.name}"
    numbers = parsers.parse_numbers(labels, train.file.decimal, location)
    is_continuous = numbers is not None and len(numbers.drop_null().unique()) > BINARY_CLASS_COUNT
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
