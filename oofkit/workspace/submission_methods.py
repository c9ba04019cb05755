"""The methods of `Workspace` that write, upload and list submissions."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from oofkit import competition as competitions
from oofkit import evaluation, submissions, training
from oofkit import store as prediction_sets
from oofkit.errors import OofkitError
from oofkit.workspace.store_methods import StoreMethods

if TYPE_CHECKING:
    import pandas


class SubmissionMethods(StoreMethods):
    """The selection, predictions for new rows, and Kaggle submissions."""

    def pick(self, name: str | None = None) -> submissions.Selection:
        """Write submission.csv from one record.

        Parameters
        ----------
        name : str, optional
            The record, which stays selected until the leaderboard changes. By default it is the
            default ensemble, unless another record is significantly better.

        Returns
        -------
        Selection
            The record, and the reason for selecting it.
        """
        self._apply_postprocessing()
        self._selection.set_manual_name(name or None)
        return self._selection.require_submission()

    def predict(
        self,
        frame: pandas.DataFrame | str | Path,
        name: str | None = None,
        *,
        output: str | Path | None = None,
    ) -> pandas.DataFrame:
        """Predict new rows with saved models, without training.

        Parameters
        ----------
        frame : DataFrame, str or Path
            Rows with the columns of the test file, or a file that holds them.
        name : str, optional
            The record to predict with; the selection by default.
        output : str or Path, optional
            Also write the result as CSV. An existing file is replaced only if oofkit wrote it.

        Returns
        -------
        DataFrame
            The submission's columns, with one row per input row, in the input's order.
        """
        competition = self.competition
        store = self._context.store
        record = self._selection.resolve_record(name)
        rows = competition.parse_rows(Path(frame) if isinstance(frame, str) else frame)
        with self._create_trainer() as trainer:
            values = training.Predictor(trainer).predict(record, rows)
        evaluator = competition.evaluator
        post_processor = evaluation.PostProcessor.fit(evaluator, store.load(record).oof)
        table = submissions.build_submission_table(
            rows.submission_schema, evaluator.targets, evaluator.metric, post_processor, values
        )
        if output is not None:
            serializers = {Path(output).name: partial(submissions.serialize_submission, table)}
            prediction_sets.write_exported_files(self._paths, Path(output).parent, serializers)
        return submissions.to_submission_frame(table)

    def submit(
        self,
        name: str | None = None,
        *,
        message: str = "",
        again: bool = False,
        wait: float = 600,
        notebook: bool = False,
    ) -> submissions.Submission:
        """Upload submission.csv to Kaggle, and wait for its score.

        Parameters
        ----------
        name : str, optional
            The record to submit. Without it, a stale or constant submission.csv is refused.
        message : str, optional
            The description on Kaggle.
        again : bool, default=False
            Upload a file that was submitted before.
        wait : float, default=600
            Seconds to wait for the score.
        notebook : bool, default=False
            For a notebook-only competition: submit a private notebook that predicts the hidden test
            file with the saved models.

        Returns
        -------
        Submission
            Its status and its `public` score.
        """
        self._selection.prepare_upload(name)
        if notebook:
            record = self._selection.resolve_record(name)
            with self._create_trainer() as trainer:
                return submissions.submit_notebook(
                    trainer, record, message, allow_duplicate=again, timeout_seconds=wait
                )
        return submissions.upload_submission(
            self.competition,
            submissions.SubmissionFile(self._paths),
            message,
            allow_duplicate=again,
            timeout_seconds=wait,
        )

    def history(self, *, offline: bool = False) -> submissions.History:
        """List the submissions, with their Kaggle and cross-validated scores.

        Parameters
        ----------
        offline : bool, default=False
            Use the stored records only, and do not contact Kaggle.

        Returns
        -------
        History
            A list of submissions, newest first. Its `finals` are the two suggested final ones.
        """
        if offline:
            history = submissions.History.read(self._paths)
        else:
            slug = competitions.read_settings(self._paths).slug
            history = submissions.fetch_history(slug, self._paths)
        with suppress(OofkitError):  # The history does not depend on the data being readable.
            leaderboard = self.board()
            records = {record.name: record for record in leaderboard}
            history.suggested_records = submissions.suggest_finals(
                records, leaderboard.selected_name
            )
        return history
