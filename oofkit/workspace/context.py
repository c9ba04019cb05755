"""Load a workspace's competition, recipe and store, and reload them when their files change."""

# A dataclass evaluates its annotations, which would import pandas for `oofkit board`.
from __future__ import annotations

import logging
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import oofkit.competition
import oofkit.store
from oofkit import forecasting, kaggle, models, search
from oofkit.arrays import squeeze_outputs
from oofkit.errors import OofkitError
from oofkit.file_io import ignore_read_only
from oofkit.hashing import compute_digest, digest_file
from oofkit.metrics import METRICS, Metric
from oofkit.paths import WORKSPACE_FORMAT, WorkspacePaths
from oofkit.store.stored_context import (
    RecipeDigests,
    StoredContext,
    adopt_records,
    compute_data_digest,
    compute_data_signature,
    compute_reader_digest,
    has_user_recipe,
    read_raw_settings,
)
from oofkit.workspace.options import confirm_options, revert_refused_options

if TYPE_CHECKING:
    from oofkit.evaluation import Evaluator

logger = logging.getLogger("oofkit")

UNKNOWN_KEY = "edited"
"""The key of a definition in recipe.py that has not run yet. No record has it."""


@dataclass(frozen=True)
class WorkspaceContext:
    """A workspace's loaded state."""

    competition: oofkit.competition.Competition
    recipe: search.Recipe
    store: oofkit.store.PredictionStore


class ContextCache:
    """Loads the `WorkspaceContext`. `metric` overrides the recipe's and the settings' metric."""

    def __init__(self, paths: WorkspacePaths, metric: Metric | None) -> None:
        self._paths = paths
        self._metric = metric
        self._context: WorkspaceContext | None = None
        self._data_signature = ""
        self._code_digest = ""
        self._input_files: dict[str, str] = {}

    def load(self, *, is_read_only: bool = False) -> WorkspaceContext:
        """Return the current context. This runs recipe.py.

        Unless `is_read_only`, it also fetches a Kaggle `original`, and stores the inferred settings
        and the folds.
        """
        paths = self._paths
        previous = self._context if self._data_signature == compute_data_signature(paths) else None
        code_digest = _compute_code_digest(paths)
        is_same_code = self._code_digest == code_digest
        if (
            previous
            and is_same_code
            and not oofkit.store.list_changed_files(self._input_files, paths.root)
        ):
            return previous
        recipe = self.load_recipe()
        if previous and (self._metric or recipe.metric is previous.recipe.metric):
            competition = previous.competition
        else:
            if not is_read_only and oofkit.competition.read_settings(paths).original:
                kaggle.download_original(paths)
            competition = self._load_competition(
                self._metric or recipe.metric, is_read_only=is_read_only
            )
        if recipe.postprocessing:
            recipe.postprocessing.validate_targets(competition.evaluator.targets)
        metric_key, metric_files = self._compute_metric_key(competition)
        context = competition.keys | {"metric": metric_key}
        recipe_key = models.fingerprint_features(recipe.features, paths.root).code_key
        store = oofkit.store.PredictionStore(paths, context, recipe_key)
        store.recipe_files = recipe.input_files
        digests = RecipeDigests.compute(paths)
        _adopt_records(store, digests, competition.evaluator)
        oofkit.store.rescore_external_predictions(competition, store)
        loaded = WorkspaceContext(competition, recipe, store)
        self._context = None if is_read_only else loaded
        self._input_files = recipe.input_files | metric_files
        self._data_signature = compute_data_signature(paths)
        self._code_digest = code_digest
        self._store_keys(store, digests, self._input_files if recipe.metric else {})
        return loaded

    def load_recipe(self) -> search.Recipe:
        """Return the recipe. This runs recipe.py, unless that came with the data."""
        paths = self._paths
        if paths.recipe_file.exists() and not has_user_recipe(paths):
            logger.warning(
                "%s came with the data, so it is not run. Read it, and then accept it with "
                "`oofkit recipe`.",
                paths.recipe_file,
            )
        settings = oofkit.competition.read_settings(paths)
        return search.Recipe.load(paths, settings, run_user_code=has_user_recipe(paths))

    def open_store(self) -> oofkit.store.PredictionStore:
        """Return the current store without running any code from the workspace.

        A definition in recipe.py that has not run yet counts as a change to the records' inputs.
        """
        paths = self._paths
        stored = StoredContext.read(paths)
        digests = RecipeDigests.compute(paths)
        if self._metric is None and (store := stored.open_store(paths, digests)):
            return store
        if not has_user_recipe(paths):
            return self.load(is_read_only=True).store
        if stored == StoredContext():  # A copy may omit hidden directories.
            store = oofkit.store.PredictionStore(paths, {})
            store.context, store.recipe_key = store.find_latest_keys(store.iterate_records())
            if store.context:
                return store
        return self.read_store()

    def find_store(self) -> oofkit.store.PredictionStore | None:
        """Return the current store if its keys are stored, without parsing data or running code."""
        paths = self._paths
        if self._metric or self._context:
            return self.load().store
        stored = StoredContext.read(paths)
        if stored.reader_digest != compute_reader_digest():  # Saved models may need a refit.
            return None
        return stored.open_store(paths, RecipeDigests.compute(paths))

    def read_store(self) -> oofkit.store.PredictionStore:
        """Return the store of the data as it reads now, without running recipe.py."""
        paths = self._paths
        stored = StoredContext.read(paths)
        digests = RecipeDigests.compute(paths)
        competition = self.read_competition()
        if digests.metric and self._metric is None:
            evaluator = None
            metric_key = stored.get_metric_key(paths, digests) or UNKNOWN_KEY
        else:
            evaluator = competition.evaluator
            metric_key, _ = self._compute_metric_key(competition)
        recipe_key = stored.recipe_keys.get(digests.features, UNKNOWN_KEY)
        context = competition.keys | {"metric": metric_key}
        store = oofkit.store.PredictionStore(paths, context, recipe_key)
        _adopt_records(store, digests, evaluator)
        return store

    def read_competition(self) -> oofkit.competition.Competition:
        """Return the competition without running any code from the workspace.

        If recipe.py defines the metric, the result cannot score.
        """
        if self._context and self._data_signature == compute_data_signature(self._paths):
            return self._context.competition
        if self._metric or not RecipeDigests.compute(self._paths).metric:
            return self._load_competition(self._metric, is_read_only=True)
        loader = oofkit.competition.CompetitionLoader(self._paths, forecasting.Backtests())
        return loader.load_without_metric()

    def _load_competition(
        self, metric: Metric | None, *, is_read_only: bool
    ) -> oofkit.competition.Competition:
        paths = self._paths
        if paths.source_root_marker.exists():
            with ignore_read_only():
                oofkit.competition.ingest_files(paths.root, paths)
        loader = oofkit.competition.CompetitionLoader(paths, forecasting.Backtests())
        if is_read_only:
            return loader.load(metric)
        try:
            competition = loader.load(metric)
        except OofkitError:
            with ignore_read_only():
                if not revert_refused_options(paths, metric):
                    loader.save()  # The user corrects the settings that were inferred so far.
            raise
        with ignore_read_only():
            loader.save()
            confirm_options(paths)
        return competition

    def _compute_metric_key(
        self, competition: oofkit.competition.Competition
    ) -> tuple[str, dict[str, str]]:
        """Return a key of the metric's code, columns and files, and the checksums of its files."""
        evaluator = competition.evaluator
        metric = evaluator.metric
        fingerprint = oofkit.store.Fingerprint(self._paths.root)
        fingerprint.add("metric", metric)
        if METRICS.get(metric.name) is metric and not fingerprint.modules:
            digests = [
                oofkit.competition.digest_values(evaluator.columns[name]) for name in metric.columns
            ]
            return metric.name + (compute_digest(digests) if digests else ""), {}
        # Only a call shows which files the function reads. Scoring reports a call that fails.
        target = evaluator.scoring_targets[0]
        is_probability = metric.prediction_type == "probability"
        decisions = (
            squeeze_outputs(target.outputs).astype(float) if is_probability else target.y.copy()
        )
        with oofkit.store.track_file_reads() as files, suppress(Exception):
            target.score(decisions)
        if checksums := oofkit.store.select_input_files(files, self._paths):
            fingerprint.add("metric files", sorted(checksums.values()))
        if evaluator.columns:
            fingerprint.add("metric columns", evaluator.columns)
            train_path = self._paths.data_directory / str(competition.settings.train)
            files[str(train_path)] = oofkit.store.compute_checksum(train_path)
        return fingerprint.code_digest, files

    def _store_keys(
        self,
        store: oofkit.store.PredictionStore,
        digests: RecipeDigests,
        metric_files: dict[str, str],
    ) -> None:
        stored = StoredContext.read(self._paths)
        updated = replace(
            stored, recipe_keys=stored.recipe_keys | {digests.features: store.recipe_key}
        )
        # A metric argument applies to this process only, and the context depends on the metric.
        if self._metric is None:
            is_same_data = stored.data_signature == self._data_signature
            # The settings name the metric of a recipe that defines none, and they may have changed.
            metric_keys = {digest: key for digest, key in stored.metric_keys.items() if digest}
            updated = replace(
                updated,
                data_signature=self._data_signature,
                data_digest=stored.data_digest
                if is_same_data
                else compute_data_digest(self._paths),
                reader_digest=compute_reader_digest(),
                context=store.context,
                metric_keys=metric_keys | {digests.metric: store.context["metric"]},
                metric_files=oofkit.store.select_input_files(metric_files, self._paths),
            )
        if updated != stored:
            with ignore_read_only():
                updated.write(self._paths)


def upgrade_workspace(paths: WorkspacePaths, metric: Metric | None = None) -> None:
    """Convert a workspace of an older format. Call it before anything else reads or writes it."""
    if not _needs_conversion(paths):
        return
    from oofkit.migration.converter import convert_workspace

    with ignore_read_only(), oofkit.store.PredictionStore(paths, {}).get_lock("conversion"):
        if _needs_conversion(paths):  # Another command may have held the lock.
            convert_workspace(paths, ContextCache(paths, metric).read_store)
        return
    raise OofkitError(
        f"{paths.root} was written by an older oofkit, and cannot be converted because it is "
        "read-only. Copy it to a writable directory, and use the copy."
    )


def _needs_conversion(paths: WorkspacePaths) -> bool:
    version = read_raw_settings(paths).get("workspace_format")
    if isinstance(version, int):
        if version > WORKSPACE_FORMAT:
            raise OofkitError(
                f"{paths.root} has workspace_format = {version}, and this oofkit reads up to "
                f"{WORKSPACE_FORMAT}. Upgrade oofkit; nothing was changed."
            )
        return version < WORKSPACE_FORMAT
    if paths.keys_file.exists() and not paths.pending_scores_file.exists():
        return False
    # The user has deleted the line, or replaced the settings file.
    from oofkit.migration.converter import has_unconverted_records

    return has_unconverted_records(paths)


def _adopt_records(
    store: oofkit.store.PredictionStore, digests: RecipeDigests, evaluator: Evaluator | None
) -> None:
    adopt_records(store, digests, evaluator)
    if evaluator and store.paths.pending_scores_file.exists():
        from oofkit.migration.converter import rescore_records

        rescore_records(store, evaluator)


def _compute_code_digest(paths: WorkspacePaths) -> str:
    """Return a digest of recipe.py and the modules that it could import."""
    # Only an imported package is searched in depth, since a directory may hold a million images.
    packages = [path.name for path in paths.root.iterdir() if path.name in sys.modules]
    patterns = ("*.py", "[!.]*/*.py", *(f"{name}/**/*.py" for name in packages))
    files = sorted({path for pattern in patterns for path in paths.root.glob(pattern)})
    return compute_digest(
        [(path.name, digest_file(path)) for path in files], has_user_recipe(paths)
    )
