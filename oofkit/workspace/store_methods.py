"""The methods of `Workspace` that show, export and delete stored records."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from oofkit import report as reports
from oofkit import store as prediction_sets
from oofkit import submissions
from oofkit.errors import make_unknown_name_error
from oofkit.workspace.base import WorkspaceBase
from oofkit.workspace.comparison import Comparison, compare_records
from oofkit.workspace.reproduction import export_reproduction
from oofkit.workspace.results import Leaderboard, RecordDetails


class StoreMethods(WorkspaceBase):
    """The leaderboard and its records."""

    def board(self) -> Leaderboard:
        """Return the leaderboard: a list of records with `name` and `score`, best first."""
        provenance = submissions.SubmissionFile(self._paths).get_provenance()
        return Leaderboard(self._cache.open_store(), provenance.name if provenance else "")

    def show(self, name: str) -> RecordDetails:
        """Return the scores, parameters, features and disk use of the record `name`."""
        store = self._cache.open_store()
        records = store.get_current_records()
        record = records.get(name) or store.get_record(name)
        return RecordDetails(
            record,
            ensemble_names=[other.name for other in records.values() if name in other.members],
            version_count=len(store.list_versions(name)),
            size_bytes=store.get_size(name),
            model_size_bytes=store.get_artifact_size(name, record.key),
        )

    def compare(self, name: str, other: str | None = None) -> Comparison:
        """Compare two records on the same rows.

        Parameters
        ----------
        name : str
            A name on the leaderboard, or `NAME~N` for its N-th earlier version.
        other : str, optional
            Another such name; the previous version of `name` by default.

        Returns
        -------
        Comparison
            The paired `difference`, the `fold_gains`, and the features and parameters that differ.
        """
        return compare_records(self._cache.open_store(), name, other)

    def predictions(self, name: str) -> prediction_sets.Predictions:
        """Load a record's arrays.

        Parameters
        ----------
        name : str
            A name on the leaderboard.

        Returns
        -------
        Predictions
            `oof` of shape (train rows, outputs), `test` of shape (test rows, outputs), and the mask
            `covered` of the rows that have an OOF prediction, in the row order of `competition`.
        """
        store = self._cache.open_store()
        return store.load(store.get_record(name))

    def report(self) -> Path:
        """Write the self-contained report.html, and return its path. Nothing else changes."""
        context = self._context
        leaderboard = self.board()
        notes = {record.name: leaderboard.format_note(record) for record in leaderboard}
        return reports.write_report(
            context.competition, context.store, leaderboard, notes, leaderboard.selected_name
        )

    def export(
        self,
        folder: str | Path,
        names: Sequence[str] | None = None,
        *,
        format: Literal["npy", "csv"] = "npy",
    ) -> list[Path]:
        """Write folds.csv, and NAME_oof and NAME_test for each record.

        Parameters
        ----------
        folder : str or Path
            The output directory.
        names : sequence of str, optional
            Record names; every eligible record by default.
        format : {"npy", "csv"}, default="npy"
            The file format. CSV files include the ids.

        Returns
        -------
        list of Path
            The files written.
        """
        store = self._cache.open_store()
        records = list(map(store.get_record, names)) if names else store.get_eligible_records()
        competition = self._cache.read_competition()
        return prediction_sets.export_predictions(competition, store, records, Path(folder), format)

    def export_reproduction(
        self, output_directory: str | Path, name: str | None = None
    ) -> list[Path]:
        """Write a directory with one command that retrains a record from the raw data.

        Parameters
        ----------
        output_directory : str or Path
            Receives the settings, the recipe, pinned versions and a README with the command.
        name : str, optional
            The record; the selection by default.

        Returns
        -------
        list of Path
            The files written.
        """
        record = self._selection.resolve_record(name)
        with self._create_trainer() as trainer:
            return export_reproduction(
                self._context, trainer, record, Path(output_directory), self._metric
            )

    def remove(self, *names: str, superseded: bool = False, models: bool = False) -> list[str]:
        """Delete records, and the ensembles that contain them.

        Parameters
        ----------
        *names : str
            The records to delete, with all their versions.
        superseded : bool, default=False
            Also delete every version that is not on the leaderboard.
        models : bool, default=False
            Delete only the saved models of `names`, or of every record, and keep the predictions.

        Returns
        -------
        list of str
            The names of the ensembles that were deleted with them.
        """
        store = self._context.store
        stored_names = store.list_names()
        for name in names:
            if name not in stored_names:
                raise make_unknown_name_error("record", name, stored_names)
        if models:
            store.remove_models(names or stored_names)
            names = ()
        ensemble_names = [
            record.name
            for record in store.get_current_records().values()
            if record.members.keys() & set(names) and record.name not in names
        ]
        store.remove_records(names)
        if superseded:
            store.remove_superseded()
        self._update_default_ensemble()
        return ensemble_names

    def disk_use(self) -> tuple[int, int]:
        """Return the bytes of all stored records, and of those that are not on the leaderboard."""
        return self.board().compute_disk_use()
