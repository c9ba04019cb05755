"""The stored records of written and of submitted files, and the choice of two finals."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from enum import StrEnum
from pathlib import Path
from typing import Any, Self, override

from oofkit.errors import format_list
from oofkit.file_io import read_json, write_json
from oofkit.formatting import Table, format_number
from oofkit.hashing import digest_bytes
from oofkit.paths import WorkspacePaths
from oofkit.store import PredictionRecord

logger = logging.getLogger("oofkit")

MAX_OVERLAP = 0.999  # An overlap of 1, apart from rounding, means the same members and weights.
MAX_LISTED_MEMBERS = 3  # As many names as one cell of the table holds.
MINUTE_PRECISION_LENGTH = len("2000-01-01 00:00")
FINAL_REASONS = ("best cross-validated score", "built differently")
# Tokens name files, so a stored one must match this before it is used.
_TOKEN_PATTERN = re.compile(r"[0-9a-f]{8}|kaggle-\d+")
_JSON_KEYS = {"idempotency_token": "mark", "content_digest": "content", "cv_score": "held_out"}


def suggest_finals(
    records: Mapping[str, PredictionRecord], selected_name: str
) -> list[PredictionRecord]:
    """Return the selected record and, if there is one, an alternative for the second final.

    The alternative shares the least weight with the selection, among the records that are not
    significantly worse. If all are worse, it is the best of them.
    """
    if (selected := records.get(selected_name)) is None:
        return []
    selected_weights = get_member_weights(selected)
    overlaps = {
        name: compute_overlap(get_member_weights(record), selected_weights)
        for name, record in records.items()
        if not record.exclusion_reason and record.method != "constant"
    }
    others = sorted(
        (records[name] for name, overlap in overlaps.items() if overlap < MAX_OVERLAP),
        key=lambda record: -record.cv_score.signed_score,
    )
    competitive = [
        record for record in others if not selected.cv_score.compare(record.cv_score).is_significant
    ]
    competitive.sort(key=lambda record: overlaps[record.name])
    return [selected, *(competitive or others)[:1]]


def get_member_weights(record: PredictionRecord) -> dict[str, float]:
    """Return an ensemble's nonzero weights, or the whole weight on a single record."""
    weights = {name: weight for name, weight in record.weights.items() if weight}
    return weights or {record.name: 1.0}


def compute_overlap(first: Mapping[str, float], second: Mapping[str, float]) -> float:
    """Return the fraction of absolute weight that two ensembles share, from 0 to 1."""
    first_total = sum(map(abs, first.values())) or 1
    second_total = sum(map(abs, second.values())) or 1
    return sum(
        min(abs(weight) / first_total, abs(second.get(name, 0)) / second_total)
        for name, weight in first.items()
    )


@dataclass(frozen=True)
class Provenance:
    """The record that a submission file was written from.

    A blend with a test-only file has no `cv_score`.
    """

    name: str
    key: str
    cv_score: float | None
    greater_is_better: bool
    weights: dict[str, float]

    @classmethod
    def from_record(cls, record: PredictionRecord) -> Self:
        """Return the provenance of a submission of `record`."""
        cv_score = record.score if record.is_scored else None
        greater_is_better = record.cv_score.greater_is_better
        return cls(record.name, record.key, cv_score, greater_is_better, get_member_weights(record))

    @classmethod
    def find(cls, paths: WorkspacePaths, content: bytes | None = None) -> Self | None:
        """Return the provenance of `content` or submission.csv, or None unless oofkit wrote it."""
        with suppress(OSError, TypeError, KeyError):
            content = paths.submission_file.read_bytes() if content is None else content
            stored = read_json(paths.provenance_directory / f"{digest_bytes(content)}.json")
            return cls(*(stored[item.name] for item in fields(cls)))
        return None

    def save(self, paths: WorkspacePaths, content: bytes) -> None:
        """Store this as the provenance of `content`, unless it is already."""
        if self.find(paths, content) != self:
            write_json(paths.provenance_directory / f"{digest_bytes(content)}.json", vars(self))


class SubmissionStatus(StrEnum):
    """The state of a submission on Kaggle."""

    UNCONFIRMED = "unconfirmed"
    PENDING = "pending"
    COMPLETE = "complete"
    ERROR = "error"


@dataclass(frozen=True, kw_only=True)
class Submission:
    """One submission. One made outside this workspace has no `name`, `cv_score` or `weights`.

    Attributes
    ----------
    idempotency_token : str
        Ends the description on Kaggle, so that the submission can be found after a lost response.
    date : str
        UTC time, as "YYYY-MM-DD HH:MM:SS".
    content_digest : str
        Identifies what was submitted.
    name : str
        The submitted record.
    cv_score : float or None
        The record's cross-validated score. A blend with a test-only file has none.
    weights : dict of str to float
        The record's members and their weights.
    ref : int
        Kaggle's id of the submission, or 0 until it is confirmed.
    public, private : float or None
        The leaderboard scores. Kaggle reveals the private score after the deadline.
    standing : str or None
        The team's position just after submitting. It is not stored.
    """

    idempotency_token: str
    date: str
    status: SubmissionStatus
    description: str
    content_digest: str = ""
    name: str = ""
    cv_score: float | None = None
    greater_is_better: bool = True
    weights: dict[str, float] = field(default_factory=dict)
    ref: int = 0
    public: float | None = None
    private: float | None = None
    error: str = ""
    standing: str | None = field(default=None, compare=False)

    def to_json(self) -> dict[str, Any]:
        """Return the form that `history --json` prints, whose names are fixed."""
        values = {_JSON_KEYS.get(name, name): value for name, value in self._get_fields().items()}
        return (
            values | {"status": "unsure"} if self.status == SubmissionStatus.UNCONFIRMED else values
        )

    def save(self, paths: WorkspacePaths) -> Self:
        """Store the record and return it."""
        write_json(self.get_path(paths, ".json"), self._get_fields())
        return self

    def delete(self, paths: WorkspacePaths) -> None:
        """Delete the record and the copy of the submitted file."""
        for suffix in (".json", ".csv"):
            self.get_path(paths, suffix).unlink(missing_ok=True)

    def get_path(self, paths: WorkspacePaths, suffix: str) -> Path:
        """Return the path of the record (".json") or of the submitted file's copy (".csv")."""
        return paths.submissions_directory / f"{self.idempotency_token}{suffix}"

    def _get_fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "standing"}


class SubmissionHistory(list[Submission], Table):
    """Submissions, newest first.

    Attributes
    ----------
    standing : str or None
        The team's rank, the team count and the deadline, if Kaggle was contacted.
    suggested_records : sequence of PredictionRecord
        Two records of the leaderboard to submit as finals, whether or not they were submitted.
    """

    standing: str | None = None
    suggested_records: Sequence[PredictionRecord] = ()

    @classmethod
    def read(cls, paths: WorkspacePaths) -> Self:
        """Return the stored submissions, without contacting Kaggle."""
        import pydantic  # Deferred, since `board` imports this module and must start quickly.

        validator = pydantic.TypeAdapter(Submission)
        history = cls()
        for path in paths.submissions_directory.glob("*.json"):
            if _TOKEN_PATTERN.fullmatch(path.stem):
                with suppress(ValueError):
                    item = validator.validate_python(read_json(path))
                    if item.idempotency_token == path.stem:
                        history.append(item)
                        continue
                logger.warning("Skipped %s, which is not a valid submission record.", path)
        history.sort(key=lambda item: (item.date, item.ref), reverse=True)
        return history

    @property
    def finals(self) -> list[Submission]:
        """The best cross-validated submission, and the least similar one in the better half."""
        ranked = sorted(
            (
                item
                for item in self
                if item.status == SubmissionStatus.COMPLETE and item.cv_score is not None
            ),
            key=lambda item: (item.cv_score or 0) * (-1 if item.greater_is_better else 1),
        )
        others = [item for item in ranked[1:] if item.content_digest != ranked[0].content_digest]
        better_half = others[: (len(others) + 1) // 2]
        better_half.sort(key=lambda item: compute_overlap(item.weights, ranked[0].weights))
        return ranked[:1] + better_half[:1]

    @override
    def get_rows(self) -> list[list[str]]:
        final_notes = {
            item.idempotency_token: f"final: {reason}"
            for item, reason in zip(self.finals, FINAL_REASONS, strict=False)
        }
        rows = [["date", "record", "CV score", "public", "private", "members", "note"]]
        for item in self:
            names = sorted(item.weights, key=lambda name: -item.weights[name])
            status = "" if item.status == SubmissionStatus.COMPLETE else item.error or item.status
            rows.append(
                [
                    item.date[:MINUTE_PRECISION_LENGTH],
                    item.name or item.description,
                    format_number(item.cv_score) or ("unscored" if item.name else ""),
                    format_number(item.public),
                    format_number(item.private),
                    format_list(names, MAX_LISTED_MEMBERS),
                    final_notes.get(item.idempotency_token, str(status)),
                ]
            )
        if all(item.private is None for item in self):
            index = rows[0].index("private")
            return [row[:index] + row[index + 1 :] for row in rows]
        return rows

    @override
    def __repr__(self) -> str:
        lines = [Table.__repr__(self) if self else "Nothing has been submitted yet."]
        if len(self.finals) < len(self.suggested_records):
            labels = (
                f"{item.name} ({item.cv_score if item.is_scored else 'unscored'})"
                for item in self.suggested_records
            )
            lines.append(f"Suggested finals to submit: {' and '.join(labels)}.")
        return "\n".join(filter(None, [*lines, self.standing]))
