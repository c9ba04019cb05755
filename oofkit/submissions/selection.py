"""Which record submission.csv holds."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import NormalDist

from oofkit import ensembles
from oofkit.competition import Competition
from oofkit.errors import OofkitError
from oofkit.evaluation.evaluator import SUBSAMPLE_COUNT
from oofkit.file_io import read_json, write_bytes, write_json
from oofkit.hashing import compute_digest, digest_bytes
from oofkit.store import CorruptRecordError, PredictionRecord, PredictionStore, RecordKind
from oofkit.submissions.csv_writer import render_submission, validate_submission
from oofkit.submissions.history import Provenance

logger = logging.getLogger("oofkit")

BACKUP_DIGEST_LENGTH = 8  # Enough to tell the edits of one workspace apart.
NO_RECORD_MESSAGE = "The leaderboard has no record. Train a model with `oofkit run`."
LOCKED_FILE_MESSAGE = "submission.csv is open in another program. Close it, and run `oofkit pick`."
# With one record to compare, this is a margin of two standard errors.
FALSE_SELECTION_RATE = 0.025


@dataclass(frozen=True, repr=False)
class Selection:
    """The record in submission.csv, and the reason for selecting it."""

    record: PredictionRecord
    reason: str

    def __repr__(self) -> str:
        return f"Selected {self.record.name}, with {describe_score(self.record)}: {self.reason}."


def describe_score(record: PredictionRecord) -> str:
    """Return the cross-validated score as a phrase, or say that `record` has none of its own."""
    return f"cross-validated {record.cv_score}" if record.is_scored else "no cross-validated score"


def select_record(
    records: Mapping[str, PredictionRecord], default_names: Sequence[str | None]
) -> Selection | None:
    """Select the default record, unless another exceeds it by `compute_margin`.

    Parameters
    ----------
    records : mapping of str to PredictionRecord
        The current records by name. Excluded ones are candidates only if all are excluded.
    default_names : sequence of str
        The first of these that is a candidate is the default. Without one, the best score wins.

    Returns
    -------
    Selection or None
        None if there is no candidate.
    """
    candidates = [record for record in records.values() if not record.exclusion_reason]
    candidates = candidates or [r for r in records.values() if r.kind == RecordKind.MODEL]
    if not candidates:
        return None
    candidates.sort(key=lambda record: -record.cv_score.signed_score)
    names = {record.name for record in candidates}
    default = next((records[name] for name in default_names if name and name in names), None)
    if default is None:
        return Selection(candidates[0], "it has the best score on the leaderboard")
    other_count = len(candidates) - 1
    for record in candidates:
        difference = record.cv_score.compare(default.cv_score)
        if difference.gain > compute_margin(difference.error, default.cv_score.error, other_count):
            gain = f"{difference.gain:.3g} ± {difference.error:.2g}"
            return Selection(record, f"it is {gain} better than the default, {default.name}")
    return Selection(default, "it is the default ensemble, and no record is significantly better")


def compute_margin(paired_error: float, score_error: float, record_count: int) -> float:
    """Return the gain by which one of `record_count` records must exceed the default.

    A gain qualifies if it is significant after a Bonferroni correction. It also qualifies if it
    exceeds both the default's `score_error` and the expected maximum of `record_count` gains from
    noise, because the selection should not trail a record by more than that.
    """
    compute_quantile = NormalDist().inv_cdf
    comparison_count = max(record_count, 1)
    z_score = compute_quantile(1 - FALSE_SELECTION_RATE / comparison_count)
    # The error is itself an estimate, so this expansion converts the quantile to Student's t.
    t_score = z_score + (z_score**3 + z_score) / (4 * (SUBSAMPLE_COUNT - 1))
    expected_max_gain = paired_error * compute_quantile(comparison_count / (comparison_count + 1))
    return min(t_score * paired_error, max(expected_max_gain, score_error))


class SelectionState:
    """Keeps submission.csv at the user's choice while it lasts, or else at the rule's.

    A version of the file that oofkit did not write is never lost.
    """

    def __init__(
        self, competition: Competition, store: PredictionStore, *, has_postprocessing: bool
    ) -> None:
        self._competition = competition
        self._store = store
        self._has_postprocessing = has_postprocessing
        self._paths = store.paths
        self._is_locked = False

    def set_default_name(self, name: str | None) -> None:
        """Make a plan's ensemble the default selection, or with None the default ensemble."""
        if read_json(self._paths.default_selection_file) != name:
            write_json(self._paths.default_selection_file, name)

    def set_manual_name(self, name: str | None) -> None:
        """Select a record for as long as the leaderboard stays as it is. None ends that."""
        if name is None:
            self._paths.manual_selection_file.unlink(missing_ok=True)
            return
        self._store.get_record(name)
        digest = _digest_records(self._store.get_current_records())
        write_json(self._paths.manual_selection_file, {"name": name, "leaderboard": digest})

    def update_submission(self) -> Selection | None:
        """Write submission.csv from the selection, or withdraw it if the leaderboard is empty."""
        with self._store.get_lock("submission.csv"):
            while selection := self.select_record():
                # A corrupt record leaves the leaderboard, so the next selection differs.
                with suppress(CorruptRecordError):
                    self._replace_file(selection.record)
                    return selection
            self._replace_file(None)
        return None

    def require_submission(self) -> Selection:
        """Update submission.csv, and raise an error unless it then holds the selection."""
        if (selection := self.update_submission()) is None:
            raise OofkitError(NO_RECORD_MESSAGE)
        if self._is_locked:
            raise OofkitError(LOCKED_FILE_MESSAGE)
        return selection

    def resolve_record(self, name: str | None) -> PredictionRecord:
        """Return the record `name`, or without one the selected record."""
        if name:
            return self._store.get_record(name)
        if (selection := self.select_record()) is None:
            raise OofkitError(NO_RECORD_MESSAGE)
        return selection.record

    def prepare_upload(self, name: str | None) -> None:
        """Write the record `name`, or without one refuse a stale or constant submission.csv."""
        provenance = Provenance.find(self._paths)
        records = self._store.get_current_records()
        if name and (name in records or not provenance or provenance.name != name):
            self.set_manual_name(name)
            self._replace_file(records[name])
            if self._is_locked:
                raise OofkitError(LOCKED_FILE_MESSAGE)
        if name or provenance is None:
            return
        record = records.get(provenance.name)
        override = f"send it anyway with `oofkit submit {provenance.name}`"
        if record is None or provenance.key != record.key:
            raise OofkitError(
                f"submission.csv is stale: it holds a version of {provenance.name} that has left "
                "the leaderboard, because its code, data or settings changed. Retrain with "
                f"`oofkit run`, or {override}."
            )
        if record.method == "constant" and self._get_manual_name(records) != record.name:
            raise OofkitError(
                "submission.csv holds a constant prediction, so it was not sent. Train a model or "
                f"give a larger --time, or {override}."
            )

    def select_record(self) -> Selection | None:
        """Return the selection, or None if the leaderboard is empty. Nothing is written."""
        records = self._store.get_current_records()
        if name := self._get_manual_name(records):
            return Selection(records[name], "you chose it")
        if not self._has_postprocessing:
            records.pop(ensembles.PostProcessing.name, None)
        plan_name = str(read_json(self._paths.default_selection_file) or "")
        default_names = [ensembles.PostProcessing.name, plan_name, ensembles.DEFAULT_ENSEMBLER.name]
        return select_record(records, default_names)

    def _replace_file(self, record: PredictionRecord | None) -> None:
        """Write `record`, or delete oofkit's file so that a removed record cannot be submitted."""
        path = self._paths.submission_file
        try:
            if record:
                content = render_submission(self._competition, self._store.load(record))
                Provenance.from_record(record).save(self._paths, content)
                if content != (previous_content := path.read_bytes() if path.exists() else None):
                    validate_submission(self._competition, content)
                    self._back_up_foreign_content(previous_content)
                    write_bytes(path, content)
            elif Provenance.find(self._paths):
                path.unlink()
            self._is_locked = False
        except PermissionError:
            if not self._is_locked:
                logger.warning(
                    "Could not update %s: permission denied. If it is open in another program, "
                    "such as Excel, close it and run `oofkit pick`.",
                    path,
                )
            self._is_locked = True

    def _back_up_foreign_content(self, content: bytes | None) -> None:
        if content is not None and not Provenance.find(self._paths, content):
            filename = f"edited-{digest_bytes(content)[:BACKUP_DIGEST_LENGTH]}.csv"
            backup_path = self._paths.submissions_directory / filename
            write_bytes(backup_path, content)
            logger.warning("oofkit did not write submission.csv, so it is kept as %s.", backup_path)

    def _get_manual_name(self, records: Mapping[str, PredictionRecord]) -> str | None:
        """Return the record that the user selected, unless the leaderboard has changed since."""
        match read_json(self._paths.manual_selection_file):
            case {"name": str(name), "leaderboard": digest} if digest == _digest_records(records):
                return name if name in records else None
        return None


def _digest_records(records: Mapping[str, PredictionRecord]) -> str:
    return compute_digest({name: record.key for name, record in records.items()})
