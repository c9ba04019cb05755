"""The return types of `Workspace`. Each displays well in a terminal and in a notebook."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, override

from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import ScoreDifference
from oofkit.formatting import Table, format_number, format_size
from oofkit.search import explain_record_name
from oofkit.store import PredictionRecord, PredictionStore, RecordKind, list_changed_components

# Each list takes a few lines of a terminal.
MAX_LISTED_FEATURES = 40
MAX_LISTED_ITEMS = 12
# Scores can be paired across a change of the feature columns, but not of these.
_SCORING_COMPONENTS = ("rows", "folds", "metric")
_VERSION_PATTERN = re.compile(r"(.+)~(\d+)")
_DISPLAYED_COMPONENTS = {
    "model",
    "model class",
    "parameters",
    "fit parameters",
    "arrays",
    "members",
}


@dataclass(frozen=True, repr=False)
class Result:
    """The outcome of training a model or building an ensemble.

    Attributes
    ----------
    cached : bool
        The record existed already, so nothing was fitted.
    changes : list of str
        Why an earlier record of this name was retrained.
    rival : str
        The name of the best other record.
    against_rival : ScoreDifference or None
        The paired difference from `rival`.
    against_previous : ScoreDifference or None
        The paired difference from the version that this fit superseded.
    adds : ScoreDifference or None
        The default ensemble with this record, compared with the one without it.
    """

    record: PredictionRecord
    cached: bool
    changes: list[str] = field(default_factory=list)
    rival: str = ""
    against_rival: ScoreDifference | None = None
    against_previous: ScoreDifference | None = None
    adds: ScoreDifference | None = None

    @property
    def name(self) -> str:
        """The record's name on the leaderboard."""
        return self.record.name

    @property
    def score(self) -> float:
        """The cross-validated score, in the metric's units and sign."""
        return self.record.score

    @property
    def weights(self) -> dict[str, float]:
        """An ensemble's weight for each member. Empty for a model."""
        return self.record.weights

    def add_comparisons(
        self, store: PredictionStore, records: Mapping[str, PredictionRecord]
    ) -> Self:
        """Return this result with its differences from its previous version and best rival."""
        compare = self.record.cv_score.compare
        result = self
        for previous in (
            [] if self.cached else _list_earlier_versions(store, records, self.name)[:1]
        ):
            result = replace(result, against_previous=compare(previous.cv_score))
        for other in sorted(records.values(), key=_get_sort_key):
            if not (self.name in (other.name, *other.members) or other.exclusion_reason):
                return replace(result, rival=other.name, against_rival=compare(other.cv_score))
        return result

    def __repr__(self) -> str:
        status = "cached" if self.cached else f"fitted in {self.record.seconds:.1f} s"
        lines = [f"{self.name}: cross-validated {self.record.cv_score} ({status})"]
        if self.changes:
            lines.append(f"Retrained because: {format_list(self.changes)}.")
        if self.weights:
            lines.append(f"Weights: {_format_weights(self.record, max_members=8)}.")
        if self.against_rival:
            lines.append(f"Against {self.rival}, the best of the others: {self.against_rival}.")
        if self.against_previous:
            lines.append(f"Against its previous version: {self.against_previous}.")
        if self.adds:
            lines.append(f"The ensemble with it: {self.adds}.")
        return "\n  ".join(lines)


class Leaderboard(list[PredictionRecord], Table):
    """Records, best first. Excluded external predictions come last, whatever their score.

    `notices` explain stored records that have left the leaderboard.
    """

    def __init__(self, store: PredictionStore, selected_name: str) -> None:
        records = store.get_current_records()
        super().__init__(sorted(records.values(), key=_get_sort_key))
        self.selected_name = selected_name
        self.notices = store.describe_stale_records(records)
        self._store = store

    def compute_disk_use(self) -> tuple[int, int]:
        """Return the bytes of all stored records, and of those that are not listed here."""
        total_bytes = self._store.get_size()
        return total_bytes, total_bytes - sum(self._store.get_size(r.name, r.key) for r in self)

    def to_json(self) -> list[dict[str, Any]]:
        """Return the value that `oofkit board --json` prints."""
        return [
            {
                "name": record.name,
                "kind": "outside" if record.kind is RecordKind.EXTERNAL else record.kind.value,
                "score": record.score,
                "error": record.cv_score.error,
                "metric": record.cv_score.metric,
                "picked": record.name == self.selected_name,
                "held_back": record.exclusion_reason,
                "verified_folds": record.verified_folds,
                "weights": record.weights,
                "seconds": record.seconds,
            }
            for record in self
        ]

    def get_rows(self) -> list[list[str]]:
        """Return the header, and a row per record."""
        metric_name = self[0].cv_score.metric if self else "score"
        return [["name", "kind", metric_name, "±", "seconds", "note"]] + [
            [
                record.name,
                record.kind,
                format_number(record.score),
                f"{record.cv_score.error:.2g}",
                f"{record.seconds:.1f}",
                self.format_note(record),
            ]
            for record in self
        ]

    def format_note(self, record: PredictionRecord) -> str:
        """Return the text of the note column for `record`."""
        notes = (
            "selected" if record.name == self.selected_name else "",
            record.exclusion_reason,
            f"{len(record.members)} members" if len(record.members) > 1 else "",
            "unverified folds" if record.is_scored and not record.verified_folds else "",
            _format_optimism(record.optimism),
        )
        return "; ".join(filter(None, notes))

    def __repr__(self) -> str:
        return "\n".join([Table.__repr__(self), *self.notices])


@dataclass(frozen=True, repr=False)
class RecordDetails(Table):
    """One record in full. `size_bytes` is the disk use of all its versions."""

    record: PredictionRecord
    ensemble_names: list[str]
    version_count: int
    size_bytes: int
    model_size_bytes: int

    def get_rows(self) -> list[list[str]]:
        """Return a row per property that the record has."""
        record = self.record
        name_parts = explain_record_name(record)
        disk_use = f"{format_size(self.size_bytes)} in {self.version_count} version(s)"
        rows = {
            "kind": f"{record.kind} ({record.method})",
            "name parts": "; ".join(f"{part} ({text})" for part, text in name_parts.items()),
            "cross-validated": str(record.cv_score),
            "folds": "  ".join(map(format_number, record.cv_score.folds)),
            "excluded": record.exclusion_reason,
            "parameters": _format_params(record.params),
            "fitted with": _format_params(record.effective_params),
            "time limit": _format_time_limit(record),
            "features": format_list(record.feature_names, MAX_LISTED_FEATURES),
            "top features": format_list(record.importance, 8),
            "weights": _format_weights(record, max_members=20),
            "depends on": format_list(record.key_components, 20),
            "in ensembles": format_list(self.ensemble_names),
            "saved models": format_size(self.model_size_bytes) if self.model_size_bytes else "none",
            "on disk": f"{disk_use}; this one is {record.key}",
        }
        if not record.is_scored:
            del rows["cross-validated"], rows["folds"]
        return [["name", record.name], *([label, text] for label, text in rows.items() if text)]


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


def _list_earlier_versions(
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
    versions = _list_earlier_versions(store, records, name)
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


def _get_sort_key(record: PredictionRecord) -> tuple[bool, float, str]:
    is_excluded_external = record.kind == RecordKind.EXTERNAL and bool(record.exclusion_reason)
    return is_excluded_external, -record.cv_score.signed_score, record.name


def _format_optimism(optimism: float | None) -> str:
    if optimism is None:
        return ""
    return f"tuned: optimistic by about {optimism:.2g}" if optimism else "tuned"


def _format_params(params: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in params.items())


def _format_time_limit(record: PredictionRecord) -> str:
    if not (seconds := record.candidate.get("time_limit_seconds")):
        return ""
    return f"{seconds} s per fold" + (", which stopped it" * record.candidate["is_truncated"])


def _format_weights(record: PredictionRecord, max_members: int) -> str:
    ranked = sorted(record.weights.items(), key=lambda item: -abs(item[1]))
    return format_list((f"{name} {weight:z.2f}" for name, weight in ranked if weight), max_members)
