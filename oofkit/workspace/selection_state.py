"""Which record submission.csv holds: the user's choice while it lasts, or else the rule's."""

from collections.abc import Mapping
from contextlib import suppress

from oofkit import ensembles, submissions
from oofkit import store as predictions
from oofkit.errors import OofkitError
from oofkit.file_io import read_json, write_json
from oofkit.hashing import compute_digest
from oofkit.workspace.context import WorkspaceContext

NO_RECORD_MESSAGE = "The leaderboard has no record. Train a model with `oofkit run`."
LOCKED_FILE_MESSAGE = "submission.csv is open in another program. Close it, and run `oofkit pick`."


class SelectionState:
    """Keeps submission.csv consistent with the leaderboard."""

    def __init__(self, context: WorkspaceContext) -> None:
        self._competition = context.competition
        self._store = context.store
        self._has_postprocessing = context.recipe.postprocessing is not None
        self._paths = context.store.paths
        self._submission_file = submissions.SubmissionFile(self._paths)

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

    def update_submission(self) -> submissions.Selection | None:
        """Write submission.csv from the selection, or withdraw it if the leaderboard is empty."""
        with self._store.get_lock("submission.csv"):
            while selection := self.select_record():
                # A corrupt record leaves the leaderboard, so the next selection differs.
                with suppress(predictions.CorruptRecordError):
                    self._submission_file.write(self._competition, self._store, selection.record)
                    return selection
            self._submission_file.withdraw()
        return None

    def require_submission(self) -> submissions.Selection:
        """Update submission.csv, and raise an error unless it then holds the selection."""
        if (selection := self.update_submission()) is None:
            raise OofkitError(NO_RECORD_MESSAGE)
        provenance = self._submission_file.get_provenance()
        if provenance is None or provenance.key != selection.record.key:
            raise OofkitError(LOCKED_FILE_MESSAGE)
        return selection

    def resolve_record(self, name: str | None) -> predictions.PredictionRecord:
        """Return the record `name`, or without one the selected record."""
        if name:
            return self._store.get_record(name)
        if (selection := self.select_record()) is None:
            raise OofkitError(NO_RECORD_MESSAGE)
        return selection.record

    def prepare_upload(self, name: str | None) -> None:
        """Write the record `name`, or without one refuse a stale or constant submission.csv."""
        provenance = self._submission_file.get_provenance()
        records = self._store.get_current_records()
        if name and (name in records or not provenance or provenance.name != name):
            self.set_manual_name(name)
            if not self._submission_file.write(self._competition, self._store, records[name]):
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

    def select_record(self) -> submissions.Selection | None:
        """Return the selection, or None if the leaderboard is empty. Nothing is written."""
        records = self._store.get_current_records()
        if name := self._get_manual_name(records):
            return submissions.Selection(records[name], "you chose it")
        if not self._has_postprocessing:
            records.pop(ensembles.PostProcessing.name, None)
        plan_name = str(read_json(self._paths.default_selection_file) or "")
        default_names = [ensembles.PostProcessing.name, plan_name, ensembles.DEFAULT_ENSEMBLER.name]
        return submissions.select_record(records, default_names)

    def _get_manual_name(self, records: Mapping[str, predictions.PredictionRecord]) -> str | None:
        """Return the record that the user selected, unless the leaderboard has changed since."""
        match read_json(self._paths.manual_selection_file):
            case {"name": str(name), "leaderboard": digest} if digest == _digest_records(records):
                return name if name in records else None
        return None


def _digest_records(records: Mapping[str, predictions.PredictionRecord]) -> str:
    return compute_digest({name: record.key for name, record in records.items()})
