"""Paired comparison of two records, from their manifests alone."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import override

from oofkit.errors import OofkitError, format_list
from oofkit.evaluation.score import ScoreDifference
from oofkit.formatting import Table, format_number
from oofkit.store.records import PredictionRecord
from oofkit.store.store import PredictionStore, list_changed_components

MAX_LISTED_ITEMS = 12
# Scores can be paired across a change of the feature columns, but not of these.
_SCORING_COMPONENTS = ("rows", "folds", "metric")
_VERSION_PATTERN = re.compile(r"(.+)~(\d+)")
_DISPLAYED_COMPONENTS = {"model", "model class", "parameters", "fit parameters", "arrays"}


@dataclass(frozen=True, repr=False)
class Comparison(Table):
    """How `first` differs from `second`. A positive gain means that `first` is better.

    Attributes
    ----------
    first, second : PredictionRecord
        The compared records.
    labels : tuple of str
        Their names as requested, such as `("lightgbm", "lightgbm~1")`.
    """

    first: PredictionRecord
    second: PredictionRecord
    labels: tuple[str, str]

    @property
    def difference(self) -> ScoreDifference:
        """The `gain` of `first` over `second`, with its paired standard `error`."""
        return self.first.cv_score.compare(self.second.cv_score)

    @property
    def fold_gains(self) -> list[float]:
        """The gain in each fold; NaN where the score is undefined."""
        sign = 1 if self.first.cv_score.greater_is_better else -1
        pairs = zip(self.first.cv_score.folds, self.second.cv_score.folds, strict=True)
        return [sign * (first - second) for first, second in pairs]

    @override
    def get_rows(self) -> list[list[str]]:
        records = (self.first, self.second)
        gains = self.fold_gains
        rows = [
            ["", *self.labels, f"gain of {self.labels[0]}"],
            [
                self.first.cv_score.metric,
                *(format_number(record.score) for record in records),
                str(self.difference),
            ],
        ]
        for index, gain in enumerate(gains):
            scores = (format_number(record.cv_score.folds[index]) for record in records)
            rows.append([f"fold {index}", *scores, f"{gain:+.3g}" if gain else "0"])
        win_counts = (sum(sign * gain > 0 for gain in gains) for sign in (1, -1))
        rows.append(["folds won", *map(str, win_counts), ""])
        first, second = map(_describe_record, records)
        for label in list_changed_components(second, first):
            rows.append([label, first.get(label, "-"), second.get(label, "-"), ""])
        if all(record.feature_names for record in records):
            rows += _list_exclusive_items("features", *(r.feature_names for r in records))
        rows += _list_exclusive_items("members", *(list(r.members) for r in records))
        if changes := self._list_other_changes():
            rows.append(["also differs", "", "", format_list(changes, MAX_LISTED_ITEMS)])
        return rows

    def _list_other_changes(self) -> list[str]:
        first, second = (
            record.context
            | record.key_components
            | {f"file {path}": checksum for path, checksum in record.input_files.items()}
            | {f"version of {name}": key for name, key in record.members.items()}
            for record in (self.first, self.second)
        )
        return [
            label
            for label in list_changed_components(second, first)
            if label in first.keys() & second.keys() - _DISPLAYED_COMPONENTS
        ]


def compare_records(store: PredictionStore, name: str, other_name: str | None = None) -> Comparison:
    """Compare two records on the same rows and folds.

    Parameters
    ----------
    store : PredictionStore
        The records.
    name, other_name : str
        A name on the leaderboard, or `NAME~N` for its N-th earlier version. `other_name` is by
        default the previous version of `name`.

    Returns
    -------
    Comparison
    """
    labels = (name, other_name or f"{name}~1")
    records = store.get_current_records()
    first, second = (_resolve_version(store, records, label) for label in labels)
    for record in (first, second):
        if not record.is_scored:
            raise OofkitError(
                f"{record.name} includes a test-only file, so it has no score to compare. "
                f"Use {next(iter(record.members))} instead."
            )
    return Comparison(first, second, labels)


def list_earlier_versions(
    store: PredictionStore, records: Mapping[str, PredictionRecord], name: str
) -> list[PredictionRecord]:
    """Return the versions of `name` that are comparable but not in `records`, the latest first."""
    current_record = records.get(name)
    return [
        version
        for version in store.list_versions(name)
        if not (current_record and version.key == current_record.key)
        and all(version.context[label] == store.context[label] for label in _SCORING_COMPONENTS)
    ]


def _resolve_version(
    store: PredictionStore, records: Mapping[str, PredictionRecord], label: str
) -> PredictionRecord:
    match = _VERSION_PATTERN.fullmatch(label)
    name = match[1] if match else label
    age = int(match[2]) if match else 0
    if not age or name not in store.list_names():
        return records.get(name) or store.get_record(name)
    versions = list_earlier_versions(store, records, name)
    if age > len(versions):
        raise OofkitError(
            f"{label} does not exist: {name} has {len(versions)} earlier version(s) with the same "
            "rows, folds and metric. Name another record to compare with."
        )
    return versions[age - 1]


def _describe_record(record: PredictionRecord) -> Mapping[str, str]:
    return {
        "method": record.method,
        "folds": "verified" if record.verified_folds else "unverified",
        **{f"parameter {name}": value for name, value in record.params.items()},
    }


def _list_exclusive_items(label: str, first: list[str], second: list[str]) -> list[list[str]]:
    shared_items = set(first) & set(second)
    cells = [
        format_list([item for item in items if item not in shared_items], MAX_LISTED_ITEMS) or "-"
        for items in (first, second)
    ]
    return [[f"{label} not shared", *cells, ""]] if set(first) != set(second) else []
