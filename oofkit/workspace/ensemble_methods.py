"""The methods of `Workspace` that import and combine prediction sets."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from oofkit import ensembles, kaggle, submissions, training
from oofkit import store as prediction_sets
from oofkit.workspace.arguments import validate_options
from oofkit.workspace.base import WorkspaceBase
from oofkit.workspace.results import Result


class EnsembleMethods(WorkspaceBase):
    """External predictions and ensembles. None of these trains a level-1 model."""

    def add(self, *paths: str | Path, trust: bool = False) -> list[prediction_sets.ImportResult]:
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
            results = prediction_sets.import_predictions(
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
        space: ensembles.Link = "plain",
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
        test = prediction_sets.read_test_predictions(Path(path), self.competition)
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
        ensembler = ensembles.HillClimbing(**validate_options(ensembles.HillClimbing, options))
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
        ensembler = ensembles.XGBoostStack(**validate_options(ensembles.XGBoostStack, options))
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
