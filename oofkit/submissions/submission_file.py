"""submission.csv, and the provenance of each version of it."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import oofkit.competition
import oofkit.store
from oofkit import evaluation, submissions
from oofkit.errors import OofkitError
from oofkit.file_io import read_json, write_bytes, write_json
from oofkit.hashing import digest_bytes
from oofkit.paths import WorkspacePaths
from oofkit.submissions.history import get_member_weights

logger = logging.getLogger("oofkit")

BACKUP_DIGEST_LENGTH = 8  # Enough to tell the edits of one workspace apart.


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
    def from_record(cls, record: oofkit.store.PredictionRecord) -> Self:
        """Return the provenance of a submission of `record`."""
        return cls(
            name=record.name,
            key=record.key,
            cv_score=record.score if record.is_scored else None,
            greater_is_better=record.cv_score.greater_is_better,
            weights=get_member_weights(record),
        )

    @classmethod
    def from_json(cls, stored: Any) -> Self | None:
        """Return the provenance in `stored`, or None if it is malformed."""
        match stored:
            case {
                "name": str(name),
                "key": str(key),
                "cv_score": float() | int() | None as cv_score,
                "greater_is_better": bool(greater_is_better),
                "weights": dict(weights),
            }:
                return cls(name, key, cv_score, greater_is_better, weights)
        return None


class SubmissionFile:
    """A workspace's submission.csv. A version that oofkit did not write is never lost."""

    def __init__(self, paths: WorkspacePaths) -> None:
        self.paths = paths
        self.path = paths.submission_file
        self._is_locked = False

    def write(
        self,
        competition: oofkit.competition.Competition,
        store: oofkit.store.PredictionStore,
        record: oofkit.store.PredictionRecord,
    ) -> bool:
        """Replace the file atomically with `record`'s test predictions.

        Returns
        -------
        bool
            False, after a warning, if another program has locked the file. It is then unchanged.
        """
        content = render_submission(competition, store.load(record))
        try:
            previous_content = self.path.read_bytes() if self.path.exists() else None
            if previous_content != content:
                submissions.validate_submission(competition, content)
            provenance = Provenance.from_record(record)
            if self.find_provenance(content) != provenance:
                write_json(self._get_provenance_path(content), vars(provenance))
            if previous_content != content:
                self._back_up_foreign_content(previous_content)
                write_bytes(self.path, content)
        except PermissionError:
            self._report_lock()
            return False
        self._is_locked = False
        return True

    def withdraw(self) -> None:
        """Delete the file if oofkit wrote it, so that a removed record cannot be submitted."""
        try:
            if self.get_provenance():
                self.path.unlink()
        except PermissionError:
            self._report_lock()

    def read(self) -> bytes:
        """Return the file's content."""
        try:
            return self.path.read_bytes()
        except FileNotFoundError:
            raise OofkitError(f"There is no {self.path} yet. Make one with `oofkit run`.") from None
        except PermissionError:
            raise OofkitError(
                f"Could not read {self.path}. Close it in other programs, and try again."
            ) from None

    def get_provenance(self) -> Provenance | None:
        """Return the file's provenance, or None if it is absent, unreadable or not oofkit's."""
        try:
            return self.find_provenance(self.read())
        except OofkitError:
            return None

    def find_provenance(self, content: bytes) -> Provenance | None:
        """Return the provenance of `content`, or None if oofkit did not write it."""
        return Provenance.from_json(read_json(self._get_provenance_path(content)))

    def _get_provenance_path(self, content: bytes) -> Path:
        return self.paths.provenance_directory / f"{digest_bytes(content)}.json"

    def _back_up_foreign_content(self, content: bytes | None) -> None:
        if content is None or self.find_provenance(content):
            return
        filename = f"edited-{digest_bytes(content)[:BACKUP_DIGEST_LENGTH]}.csv"
        backup_path = self.paths.submissions_directory / filename
        write_bytes(backup_path, content)
        logger.warning("oofkit did not write submission.csv, so it is kept as %s.", backup_path)

    def _report_lock(self) -> None:
        if not self._is_locked:
            logger.warning(
                "Could not update %s: permission denied. If it is open in another program, such "
                "as Excel, close it and run `oofkit pick`.",
                self.path,
            )
        self._is_locked = True


def render_submission(
    competition: oofkit.competition.Competition, record_predictions: oofkit.store.Predictions
) -> bytes:
    """Return the CSV bytes of one record's test predictions."""
    if len(record_predictions.test) != len(competition.test_ids):
        raise OofkitError(
            f"The test file has {len(competition.test_ids):,} rows; got predictions for "
            f"{len(record_predictions.test):,}. Retrain the record."
        )
    evaluator = competition.evaluator
    table = submissions.build_submission_table(
        competition.submission_schema,
        evaluator.targets,
        evaluator.metric,
        evaluation.PostProcessor.fit(evaluator, record_predictions.oof),
        record_predictions.test,
    )
    return submissions.serialize_submission(table)
