"""`Workspace`, the facade of the Python API.

The other packages load their modules on first use, so reading the leaderboard imports no pandas.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from functools import cache, cached_property, partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

import oofkit.competition
import oofkit.models
import oofkit.report
import oofkit.store
from oofkit import ensembles, execution, kaggle, search, submissions, training
from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.metrics import Metric, find_metric
from oofkit.paths import is_workspace
from oofkit.workspace.context import ContextCache, WorkspaceContext
from oofkit.workspace.creation import locate_source, locate_workspace, update_workspace
from oofkit.workspace.results import Comparison, Leaderboard, RecordDetails, Result, compare_records

if TYPE_CHECKING:
    import pandas

logger = logging.getLogger("oofkit")


class Workspace:
    """An existing workspace. Every method that changes its leaderboard rewrites submission.csv.

    Parameters
    ----------
    path : str or Path, default="."
        The workspace directory.
    metric : Metric, optional
        A `custom_metric` that replaces the metric in competition.toml.
    device : {"cpu", "cuda"}, default="cpu"
        "cuda" runs XGBoost, CatBoost, RealMLP, TabM and TabICL on the GPU.
    cluster : str, optional
        The address of a Dask scheduler on which to fit folds.
    """

    def __init__(
        self,
        path: str | Path = ".",
        *,
        metric: Metric | None = None,
        device: str = "cpu",
        cluster: str | None = None,
    ) -> None:
        self._paths = locate_workspace(path)
        self.path = self._paths.root
        self._cache = ContextCache(self._paths, metric)
        self._metric = metric
        self._device = device
        self._cluster = cluster

    @classmethod
    def create(
        cls,
        source: str | Path | None,
        dir: str | Path | None = None,
        *,
        metric: str | Metric | None = None,
        target: str | Sequence[str] | None = None,
        id: str | None = None,
        device: str = "cpu",
        cluster: str | None = None,
    ) -> Self:
        """Create a workspace, or update its data from the source.

        Parameters
        ----------
        source : str, Path or None
            A competition's slug or URL, or a directory or zip of its files. None opens `dir`.
        dir : str or Path, optional
            The workspace directory; `./<slug>` by default.
        metric : str or Metric, optional
            A metric's name, which is stored in competition.toml, or a `custom_metric`.
        target : str or sequence of str, optional
            The target columns, if they cannot be inferred.
        id : str, optional
            The id column, if it cannot be inferred.
        device, cluster : str, optional
            As in `Workspace`.

        Returns
        -------
        Workspace
            The workspace, with nothing trained.
        """
        metric_name = find_metric(metric).name if isinstance(metric, str) else None
        custom_metric = None if isinstance(metric, str) else metric
        targets = [target] if isinstance(target, str) else target and list(target)
        origin, paths = locate_source(source, dir)
        if is_workspace(paths.root):
            ContextCache(paths, custom_metric)  # This converts an older format before any change.
        update_workspace(origin, paths, {"metric": metric_name, "target": targets, "id": id})
        return cls(paths.root, metric=custom_metric, device=device, cluster=cluster)

    def __repr__(self) -> str:
        return f"Workspace({str(self.path)!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("what code reads from a Workspace cannot be fingerprinted")

    @property
    def competition(self) -> oofkit.competition.Competition:
        """The typed tables (`train`, `test`), targets (`y`), fold ids (`folds`) and `settings`."""
        return self._context.competition

    # Training

    def run(
        self,
        *,
        time: str | float | None = None,
        models: Sequence[Any] | None = None,
        plan: str | None = None,
        started: float | None = None,
    ) -> submissions.Selection:
        """Train, ensemble and write submission.csv.

        Give at most one of `time`, `models` and `plan`. With none, this runs the recipe's default
        plan, or else a search whose length depends on the table's size.

        Parameters
        ----------
        time : str or float, optional
            The workspace's total search time: seconds, or a duration such as "90s", "10m" or "2h".
        models : sequence, optional
            Train only these names, estimators or candidates.
        plan : str, optional
            The name of a fixed plan.
        started : float, optional
            The `time.monotonic()` value from which `time` counts; now by default.

        Returns
        -------
        Selection
            The record in submission.csv, and the reason for selecting it.
        """
        start_time = started or monotonic()
        if sum(choice is not None for choice in (time, models, plan)) > 1:
            raise OofkitError(
                "Give only one of --time, --models and --plan: a fixed plan never reads the clock."
            )
        budget_seconds = None if time is None else search.parse_duration(time)
        fixed_plan = None if plan is None else self._prepare_plan(plan)
        if budget_seconds and not (self._cluster or self._paths.predictions_directory.exists()):
            execution.preload_workers()
        context = self._context
        for line in context.competition.summary:
            logger.info("%s", line)
        with self._create_trainer() as trainer:
            if fixed_plan:
                self._run_plan(trainer, fixed_plan)
            elif models is not None:
                self._run_candidates(trainer, _resolve_candidates(context, models))
            else:
                self._run_default(trainer, budget_seconds, start_time)
        self._apply_postprocessing()
        return self._selection.require_submission()

    def train(self, model: Any, name: str | None = None, **options: Any) -> Result:
        """Train one model on the shared folds, unless its predictions are cached.

        Parameters
        ----------
        model : str, estimator or Candidate
            A built-in model's name, a name in the recipe or on the leaderboard, or your own model.
        name : str, optional
            The record's name; the model's by default.
        **options
            Fields of `Candidate`, such as `features`, `params` and `seeds`.

        Returns
        -------
        Result
            The cross-validated score, and what the default ensemble gains from the model.
        """
        options |= {"name": name} if name else {}
        return self.train_all([_resolve_candidate(self._context, model, options)])[0]

    def train_all(self, models: Sequence[Any]) -> list[Result]:
        """Train several models, which keeps more cores busy than one `train` call each.

        Parameters
        ----------
        models : sequence
            Names, estimators or candidates.

        Returns
        -------
        list of Result
            One per model, in order. A model that fails is reported and omitted.
        """
        candidates = _resolve_candidates(self._context, models)
        with self._create_trainer() as trainer:
            outcomes = trainer.train(candidates)
        records = training.raise_if_all_failed(outcomes)
        builder = self._create_ensemble_builder()
        is_single_member = len(outcomes) == 1 and not records[0].exclusion_reason
        before = builder.build_default(without=records[0].name) if is_single_member else None
        after = builder.build_default()
        self._selection.update_submission()
        gain = after.cv_score.compare(before.cv_score) if before and after else None
        results = (
            Result(outcome.record, outcome.cached, changes=outcome.changes, adds=gain)
            for outcome in outcomes
            if outcome.record
        )
        current_records = trainer.store.get_current_records()
        return [result.add_comparisons(trainer.store, current_records) for result in results]

    def tune(
        self,
        model: Any,
        *,
        trials: int = 30,
        time: str | float | None = None,
        keep: int = 3,
        space: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> search.TuningResult:
        """Tune a model's hyperparameters with Optuna.

        Parameters
        ----------
        model : str, estimator or Candidate
            The model to tune. Hyperparameters in its `params` stay fixed.
        trials : int, default=30
            The total trial count, including trials from earlier calls.
        time : str or float, optional
            A time limit for the trials: seconds, or a duration such as "10m".
        keep : int, default=3
            How many of the best trials to train on all folds and store.
        space : mapping, optional
            The search space, in place of a built-in model's. Each value is a `(low, high)` range, a
            list of choices or an Optuna distribution.
        **options
            Fields of `Candidate`.

        Returns
        -------
        TuningResult
            The best parameters, and the score gains on the tuning and holdout folds.
        """
        if trials < 1 or keep < 1:
            raise OofkitError(f"--trials and --keep must be 1 or more; got {trials} and {keep}.")
        time_limit = math.inf if time is None else search.parse_duration(time)
        candidate = _resolve_candidate(self._context, model, options)
        with self._create_trainer() as trainer:
            result = search.Tuner(trainer, candidate, space).tune(trials, time_limit, keep)
        self._update_default_ensemble()
        return result

    def ablate(
        self, model: Any, names: Sequence[str] | None = None, *, steps: bool = False
    ) -> training.Ablation:
        """Measure the effect of dropping each column or feature step. Nothing is stored.

        Parameters
        ----------
        model : str, estimator or Candidate
            As in `train`.
        names : sequence of str, optional
            The columns or steps to drop, one at a time; all of them by default.
        steps : bool, default=False
            Drop feature steps and encoders rather than columns.

        Returns
        -------
        Ablation
            The paired score difference for each.
        """
        candidate = _resolve_candidate(self._context, model, {})
        with self._create_trainer() as trainer:
            return training.ablate_features(trainer, candidate, names, steps=steps)

    def write_recipe(self) -> Path:
        """Write a starter recipe.py, or accept one that came with the data. Return its path."""
        paths = self._paths
        if not (paths.untrusted_recipe_marker.exists() and paths.recipe_file.exists()):
            search.write_starter_recipe(
                paths.recipe_file,
                oofkit.competition.read_settings(paths).recipe,
                has_records=paths.predictions_directory.exists(),
            )
        paths.untrusted_recipe_marker.unlink(missing_ok=True)
        return paths.recipe_file

    # External predictions and ensembles. None of these trains a level-1 model.

    def add(self, *paths: str | Path, trust: bool = False) -> list[oofkit.store.ImportResult]:
        """Import external out-of-fold and test predictions.

        Parameters
        ----------
        *paths : str or Path
            .npy, CSV or Parquet files, directories of them, or a Kaggle notebook's URL or
            OWNER/NOTEBOOK.
        trust : bool, default=False
            Skip the checks that exclude a suspicious prediction set from ensembles.

        Returns
        -------
        list of ImportResult
            One per prediction set, with the reason if it was refused or excluded.
        """
        context = self._context
        estimate_error = partial(training.estimate_baseline_error, context.competition)
        with kaggle.fetch_prediction_sources(paths) as local_paths:
            results = oofkit.store.import_predictions(
                context.competition,
                context.store,
                local_paths,
                reserved_names=ensembles.ENSEMBLERS,
                trust=trust,
                estimate_baseline_error=estimate_error,
            )
        if any(result.record for result in results):
            self._update_default_ensemble()
        return results

    def blend(
        self,
        members: Sequence[str] | Mapping[str, float] | None = None,
        *,
        space: ensembles.LinkName = "plain",
        name: str = "",
    ) -> Result:
        """Average prediction sets.

        Parameters
        ----------
        members : sequence of str or mapping of str to float, optional
            Record names, with or without weights; every eligible record by default.
        space : {"plain", "logit", "rank"}, default="plain"
            Average the predictions, their logits or their ranks.
        name : str, optional
            The record's name; "blend" by default.

        Returns
        -------
        Result
            The cross-validated score and the weights.
        """
        weights = tuple(members.values()) if isinstance(members, Mapping) else None
        blend = ensembles.Blend(weights=weights, space=space)
        return self.ensemble(blend, list(members or ()), name=name)

    def blend_test_only(
        self, path: str | Path, weight: float, member: str | None = None, *, name: str = "test-only"
    ) -> submissions.Selection:
        """Blend a file that has no OOF predictions into a record, and select the unscored result.

        Parameters
        ----------
        path : str or Path
            Test predictions, such as a public notebook's submission.
        weight : float
            The file's weight, above 0 and at most 1.
        member : str, optional
            The record that gets the remaining weight; the selection by default.
        name : str, default="test-only"
            The new record's name.

        Returns
        -------
        Selection
            The new record, which stays selected until the leaderboard changes.
        """
        record = self._selection.resolve_record(member)
        if record.name == name:  # A repeated call replaces the blend rather than nesting it.
            record = self._selection.resolve_record(next(iter(record.members), None))
        test = oofkit.store.read_test_predictions(Path(path), self.competition)
        self._create_ensemble_builder().blend_test_predictions(record, test, weight, name)
        self._selection.set_manual_name(name)
        return self._selection.require_submission()

    def climb(
        self, members: Sequence[str] | None = None, *, name: str = "", **options: Any
    ) -> Result:
        """Weight prediction sets by hill climbing.

        Parameters
        ----------
        members, name
            As in `ensemble`.
        **options
            `steps`, `negative`, `space` and `stop_early`, as in `hill_climb`.

        Returns
        -------
        Result
            The cross-validated score and the weights.
        """
        ensembler = ensembles.HillClimbing(**_validate_options(ensembles.HillClimbing, options))
        return self.ensemble(ensembler, members, name=name)

    def linear(
        self, members: Sequence[str] | None = None, *, negative: bool = True, name: str = ""
    ) -> Result:
        """Stack prediction sets with ridge regression, or with logistic regression on logits.

        Parameters
        ----------
        members, name
            As in `ensemble`.
        negative : bool, default=True
            Allow negative weights.

        Returns
        -------
        Result
            The cross-validated score and the weights.
        """
        return self.ensemble(ensembles.LinearStack(negative=negative), members, name=name)

    def stack(
        self,
        members: Sequence[str] | None = None,
        *,
        features: bool = False,
        name: str = "",
        **options: Any,
    ) -> Result:
        """Stack prediction sets with XGBoost.

        Parameters
        ----------
        members, features, name
            As in `ensemble`.
        **options
            `rounds` and `params`, as in `xgboost_stack`.

        Returns
        -------
        Result
            The cross-validated score and the weights.
        """
        ensembler = ensembles.XGBoostStack(**_validate_options(ensembles.XGBoostStack, options))
        return self.ensemble(ensembler, members, name=name, features=features)

    def ensemble(
        self,
        ensembler: ensembles.Ensembler,
        members: Sequence[str] | None = None,
        *,
        name: str = "",
        features: bool = False,
    ) -> Result:
        """Combine stored prediction sets with any ensembler.

        Parameters
        ----------
        ensembler : Ensembler
            An instance of a class from `oofkit.ensembles`, or of your own subclass.
        members : sequence of str, optional
            Record names; every eligible record by default.
        name : str, optional
            The record's name; the ensembler's by default.
        features : bool, default=False
            Also give the ensembler the table's columns.

        Returns
        -------
        Result
            The cross-validated score and the weights.
        """
        self._apply_postprocessing()
        builder = self._create_ensemble_builder()
        records = builder.resolve_members(members) if members else None
        record, cached = builder.build(ensembler, records, name, with_features=features)
        self._selection.update_submission()
        return Result(record, cached).add_comparisons(
            builder.store, builder.store.get_current_records()
        )

    # The selection, new rows and Kaggle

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
        solution = self._load_solution(name)
        table = solution.predict_rows(solution.parse_rows(frame))
        if output is not None:
            serializers = {Path(output).name: partial(submissions.serialize_submission, table)}
            oofkit.store.write_exported_files(self._paths, Path(output).parent, serializers)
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
        submitter = submissions.Submitter(self._paths, message, again, wait)
        if not notebook:
            return submitter.submit_file(self.competition)
        record = self._selection.resolve_record(name)
        load_solution = partial(self._load_solution, record.name)
        return submissions.submit_notebook(
            submitter, self.competition, self._context.store, record, load_solution
        )

    def history(self, *, offline: bool = False) -> submissions.SubmissionHistory:
        """List the submissions, with their Kaggle and cross-validated scores.

        Parameters
        ----------
        offline : bool, default=False
            Use the stored records only, and do not contact Kaggle.

        Returns
        -------
        SubmissionHistory
            A list of submissions, newest first. Its `finals` are the two suggested final ones.
        """
        if offline:
            history = submissions.SubmissionHistory.read(self._cache.paths)
        else:
            history = submissions.Submitter(self._cache.paths).fetch_history()
        with suppress(OofkitError):  # The history does not depend on the data being readable.
            leaderboard = self.board()
            records = {record.name: record for record in leaderboard}
            history.suggested_records = submissions.suggest_finals(
                records, leaderboard.selected_name
            )
        return history

    # The leaderboard and its records

    def board(self) -> Leaderboard:
        """Return the leaderboard: a list of records with `name` and `score`, best first."""
        provenance = submissions.Provenance.find(self._cache.paths)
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

    def predictions(self, name: str) -> oofkit.store.Predictions:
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
        return oofkit.report.write_report(
            context.competition,
            context.store,
            context.recipe.features,
            leaderboard,
            notes,
            leaderboard.selected_name,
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
        return oofkit.store.export_predictions(competition, store, records, Path(folder), format)

    def export_solution(self, output_directory: str | Path, name: str | None = None) -> list[Path]:
        """Write a record's fitted solution, which `load_solution` runs without a workspace.

        Parameters
        ----------
        output_directory : str or Path
            Receives the models, the files and pretrained weights in use, and pinned versions.
        name : str, optional
            The record; the selection by default.

        Returns
        -------
        list of Path
            The files written.
        """
        files = submissions.list_solution_files(self._load_solution(name))
        return submissions.write_files(self._paths, Path(output_directory), files)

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
        candidates = self._context.recipe.make_candidates()
        with self._create_trainer() as trainer:
            files = submissions.list_reproduction_files(trainer, record, candidates, self._metric)
        return submissions.write_files(self._paths, Path(output_directory), files)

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

    @property
    def _context(self) -> WorkspaceContext:
        return self._cache.load()

    @cached_property
    def _compute(self) -> execution.ComputeConfig:
        return execution.ComputeConfig(self._device, self._cluster)

    @property
    def _selection(self) -> submissions.SelectionState:
        context = self._context
        return submissions.SelectionState(
            context.competition,
            context.store,
            has_postprocessing=context.recipe.postprocessing is not None,
        )

    def _create_trainer(self) -> training.Trainer:
        context = self._context
        features = context.recipe.features
        submissions.CompetitionSnapshot.from_competition(context.competition).save(context.store)
        return training.Trainer(context.competition, context.store, features, self._compute)

    def _load_solution(self, name: str | None) -> submissions.FittedSolution:
        """Return the solution of the record `name`, or of the selection."""
        store = self._cache.find_store()
        snapshot = store and submissions.CompetitionSnapshot.load(store)
        record = store and snapshot and _find_current_record(store, name)
        if not (store and snapshot and record):
            store = self._context.store
            snapshot = submissions.CompetitionSnapshot.from_competition(self.competition)
            snapshot.save(store)
            record = _find_edited_record(store, name) or self._selection.resolve_record(name)
        with ExitStack() as stack:
            get_trainer = cache(lambda: stack.enter_context(self._create_trainer()))
            return submissions.FittedSolution.from_record(record, store, snapshot, get_trainer)

    def _create_ensemble_builder(self) -> training.EnsembleBuilder:
        context = self._context
        return training.EnsembleBuilder(
            context.competition, context.store, context.recipe.postprocessing
        )

    def _apply_postprocessing(self) -> None:
        if self._context.recipe.postprocessing:
            self._create_ensemble_builder().build_default()

    def _update_default_ensemble(self) -> None:
        self._create_ensemble_builder().build_default()
        self._selection.update_submission()

    def _prepare_plan(self, name: str) -> search.Plan:
        """Return the plan `name`. A workspace without records adopts the plan's folds."""
        plans = self._cache.load_recipe().plans
        if name not in plans:
            raise make_unknown_name_error("plan", name, plans)
        if (folds := plans[name].folds) is None:
            return plans[name]
        if not self._paths.predictions_directory.exists():
            oofkit.competition.write_settings(self._paths, {"folds": dict(folds)})
        elif oofkit.competition.read_settings(self._paths).folds != oofkit.competition.FoldSettings(
            **folds
        ):
            raise OofkitError(
                f"The plan {name} requires other folds than this workspace's. Use another --dir."
            )
        return plans[name]

    def _run_plan(self, trainer: training.Trainer, plan: search.Plan) -> None:
        records = training.raise_if_all_failed(trainer.train(plan.candidates))
        members = [record for record in records if not record.exclusion_reason]
        for name, ensembler in plan.ensembles.items() if len(members) > 1 else ():
            self._create_ensemble_builder().build(ensembler, members, name)
        self._selection.set_default_name(plan.pick)

    def _run_candidates(self, trainer: training.Trainer, candidates: Sequence[Any]) -> None:
        training.raise_if_all_failed(trainer.train(candidates))
        if len(trainer.store.get_eligible_records()) > 1:
            for ensembler_class in ensembles.ENSEMBLERS.values():
                self._create_ensemble_builder().build(ensembler_class())
        self._selection.set_default_name(None)

    def _run_default(
        self, trainer: training.Trainer, budget_seconds: float | None, start_time: float
    ) -> None:
        """Train the recipe's models, and then run its default plan or a timed search."""
        recipe = self._context.recipe
        builder = self._create_ensemble_builder()
        trainer.train(recipe.make_candidates())
        if budget_seconds is None and "default" in recipe.plans:
            self._run_plan(trainer, recipe.plans["default"])
            if recipe.models:
                builder.build_default()
            return
        if budget_seconds is None:
            budget_seconds = search.get_default_budget(trainer.competition)
            logger.info(
                "Searching for %.0f min in all. Change that with --time.", budget_seconds / 60
            )
        selection = self._selection
        selection.set_default_name(None)
        # Two searches would fit the same candidates under different time limits.
        with trainer.store.get_lock("search"):
            update_submission = selection.update_submission
            search.TimedSearch(
                trainer, builder, budget_seconds, start_time, update_submission
            ).run()


def _find_current_record(
    store: oofkit.store.PredictionStore, name: str | None
) -> oofkit.store.PredictionRecord | None:
    """Return the current record `name`, or without a name the one that submission.csv holds."""
    records = store.get_current_records()
    if name:
        return records.get(name)
    provenance = submissions.Provenance.find(store.paths)
    record = records.get(provenance.name) if provenance else None
    return record if record and provenance and record.key == provenance.key else None


def _find_edited_record(
    store: oofkit.store.PredictionStore, name: str | None
) -> oofkit.store.PredictionRecord | None:
    """Return the record that has left the leaderboard only because recipe.py was edited."""
    records = store.get_current_records()
    if not (name or records):
        provenance = submissions.Provenance.find(store.paths)
        name = provenance.name if provenance else None
    if not name or name in records:
        return None
    recipe_keys = dict.fromkeys(record.recipe_key for record in store.iterate_records())
    stores = (oofkit.store.PredictionStore(store.paths, store.context, key) for key in recipe_keys)
    versions = [earlier.get_current_records().get(name) for earlier in stores]
    record = next((version for version in store.list_versions(name) if version in versions), None)
    if record:
        logger.warning("%s predicts with the features that recipe.py had before an edit.", name)
    return record


def _resolve_candidate(
    context: WorkspaceContext, model: Any, options: Mapping[str, Any]
) -> oofkit.models.Candidate:
    """Return the candidate for a name, an estimator or a candidate, with `options` applied.

    A name is looked up in the recipe, then among the built-in models, then among the records.
    """
    _validate_options(oofkit.models.Candidate, options)
    recipe = context.recipe
    store = context.store
    if isinstance(model, oofkit.models.Candidate):
        candidate = replace(model, **options)
    elif isinstance(model, str) and model in recipe.models:
        candidate = replace(recipe.make_candidate(model), **options)
    elif not isinstance(model, str) or model in oofkit.models.MODELS:
        candidate = oofkit.models.Candidate(model, **options)
    elif model in store.list_names() and (versions := store.list_versions(model)):
        record = store.get_current_records().get(model, versions[0])
        candidate = training.rebuild_candidate(record, store.context, options)
    else:
        choices = {*recipe.models, *oofkit.models.MODELS, *store.list_names()}
        raise make_unknown_name_error("model", model, choices - ensembles.ENSEMBLERS.keys())
    if candidate.name in ensembles.ENSEMBLERS:
        raise OofkitError(f"The name {candidate.name} is reserved for an ensemble. Choose another.")
    return candidate


def _resolve_candidates(
    context: WorkspaceContext, requested: Sequence[Any]
) -> list[oofkit.models.Candidate]:
    """Return the candidates for a sequence of models, or for comma-separated names."""
    items = requested.split(",") if isinstance(requested, str) else requested
    return [_resolve_candidate(context, item, {}) for item in items]


def _validate_options(option_class: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `options`, each of which must name a field of the dataclass `option_class`."""
    field_names = [field.name for field in fields(option_class)]
    for name in options:
        if name not in field_names:
            raise make_unknown_name_error("option", name, field_names)
    return options
