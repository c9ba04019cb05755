"""Parse target columns: their classes, the positive class and their task."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.arrays import Array
from oofkit.competition.readers import (
    SourceTable,
    normalize_name,
    parsers,
    resolve_column_name,
    split_words,
)
from oofkit.competition.settings import Settings
from oofkit.errors import OofkitError, format_list, make_unknown_name_error
from oofkit.metrics import Metric
from oofkit.paths import SETTINGS_FILENAME
from oofkit.tasks import BINARY_CLASS_COUNT, LearningTask, arrange_outputs

MIN_STEM_LENGTH = 4
MIN_STEM_FRACTION = 0.7
MAX_RATE_ERROR = 0.05
MAX_RATE_ERROR_RATIO = 0.25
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

MAX_VARIANT_FRACTION = 0.05
_CLASS_LIKE_MARKERS = frozenset({"none", "missing", "-"})

MAX_CLASS_COUNT = 1000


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

    def read_train(self, source: SourceTable) -> tuple[tuple[LearningTask, ...], Array]:
        """Return the schemas, and `(rows, targets)` values or class indices with NaN if missing."""
        targets: list[LearningTask] = []
        columns = []
        for name in self.settings.target:
            classes, values = self._read_column(source, name, self.settings.classes)
            if np.isnan(values).all():
                raise OofkitError(
                    f"{name} in {source.file.name} is empty, so there is nothing to learn. "
                    "Check the file."
                )
            self._validate_classes(classes, f"{name} in {source.file.name}")
            task = self.metric.create_task(name, classes)
            if task.has_positive_class and self._find_positive_index(name, classes, values) == 0:
                task = self.metric.create_task(name, classes[::-1])
                values = 1 - values
            targets.append(task)
            columns.append(values)
        self._validate_settings(targets)
        return arrange_outputs(targets), np.column_stack(columns)

    def read_original(self, source: SourceTable, targets: Sequence[LearningTask]) -> Array:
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

    def _validate_classes(self, classes: list[str], location: str) -> None:
        if len(classes) == 1:
            raise OofkitError(f"{location} is always {classes[0]}, so there is nothing to learn.")
        max_count = BINARY_CLASS_COUNT if self.metric.is_binary_only else MAX_CLASS_COUNT
        self._validate_class_count(classes, max_count, location)
        if self.metric.prediction_type != "level":
            return
        strings = parsers.normalize_strings(pa.array(classes))
        is_numeric = parsers.parse_numbers(strings, ".", location) is not None
        if not (is_numeric or self.settings.classes):
            raise OofkitError(
                f"{self.metric.name} needs the order of {location}. List its classes in "
                f"{SETTINGS_FILENAME}."
            )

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

    def _validate_settings(self, targets: list[LearningTask]) -> None:
        task = targets[0]
        settings = self.settings
        conflicts = {
            "task": settings.task not in (None, task.kind),
            "classes": settings.classes and not task.classes,
            "positive_class": settings.positive_class is not None and not task.has_positive_class,
        }
        for setting, is_conflict in conflicts.items():
            if is_conflict:
                raise OofkitError(
                    f"{SETTINGS_FILENAME} sets {setting} = {getattr(settings, setting)!r}, but "
                    f"under {self.metric.name} {task.name} is {task.kind}. Change the metric, "
                    "or delete that line."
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
