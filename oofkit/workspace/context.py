"""Load a workspace's competition, recipe and store, and reload them when their files change."""

# A dataclass evaluates its annotations, which would import pandas for `oofkit board`.
from __future__ import annotations

import logging
import sys
from contextlib import suppress
from dataclasses import dataclass

import oofkit.competition
import oofkit.evaluation
import oofkit.store
from oofkit import forecasting, kaggle, models, search
from oofkit.errors import OofkitError
from oofkit.file_io import ignore_read_only
from oofkit.hashing import compute_digest, digest_file
from oofkit.metrics import METRICS, Metric
from oofkit.paths import WORKSPACE_FORMAT, WorkspacePaths
from oofkit.store import (
    PredictionStore,
    compute_checksum,
    list_changed_files,
    select_input_files,
    track_file_reads,
)
from oofkit.store.stored_context import (
    StoredContext,
    compute_data_signature,
    compute_reader_digest,
    has_user_recipe,
    read_raw_settings,
)
from oofkit.workspace.creation import confirm_options, revert_refused_options

logger = logging.getLogger("oofkit")

UNKNOWN_KEY = "edited"
"""The key of a definition in recipe.py that has not run yet. No record has it."""


@dataclass(frozen=True)
class WorkspaceContext:
    """A workspace's loaded state."""

    competition: oofkit.competition.Competition
    recipe: search.Recipe
    store: PredictionStore


class ContextCache:
    """Loads the `WorkspaceContext`. `metric` overrides the recipe's and the settings' metric.

    It first converts a workspace of an older format. If that is read-only, `paths` are those of a
    converted temporary copy, which can only be read.
    """

    def __init__(self, paths: WorkspacePaths, metric: Metric | None) -> None:
        self.paths = paths
        self._metric = metric
        self._context: WorkspaceContext | None = None
        self._data_signature = ""
        self._code_digest = ""
        self._input_files: dict[str, str] = {}
        self._root = paths.root
        if _needs_conversion(paths):
            from oofkit.migration.converter import convert_workspace, link_temporary_copy

            with ignore_read_only(), PredictionStore(paths, {}).get_lock("conversion"):
                if _needs_conversion(paths):  # Another command may have held the lock.
                    convert_workspace(paths, self._read_store)
                return
            self.paths = link_temporary_copy(paths)
            convert_workspace(self.paths, self._read_store, converts_models=False)

    def load(self, *, is_read_only: bool = False) -> WorkspaceContext:
        """Return the current context. This runs recipe.py.

        Unless `is_read_only`, it also fetches a Kaggle `original`, and stores the inferred settings
        and the folds.
        """
        paths = self.paths
        if paths.root != self._root and not is_read_only:
            raise OofkitError(
                f"{self._root} was written by an older oofkit, and this command cannot convert it "
                "because it is read-only. Copy it to a writable directory, and use the copy."
            )
        previous = self._context if self._data_signature == compute_data_signature(paths) else None
        code_digest = _compute_code_digest(paths)
        is_same_code = self._code_digest == code_digest
        if previous and is_same_code and not list_changed_files(self._input_files, paths.root):
            return previous
        recipe = self.load_recipe()
        if previous and (self._metric or recipe.metric is previous.recipe.metric):
            competition = previous.competition
        else:
            metric = self._metric or recipe.metric
            competition = self._load_competition(metric, is_read_only=is_read_only)
        if recipe.postprocessing:
            recipe.postprocessing.validate_targets(competition.evaluator.targets)
        metric_key, metric_files = self._compute_metric_key(competition)
        recipe_key = models.fingerprint_features(recipe.features, paths.root).code_key
        store = PredictionStore(paths, competition.keys | {"metric": metric_key}, recipe_key)
        store.recipe_files = recipe.input_files
        stored = StoredContext.read(paths)
        _adopt_records(store, stored, competition.evaluator)
        oofkit.store.rescore_external_predictions(competition, store)
        loaded = WorkspaceContext(competition, recipe, store)
        self._context = None if is_read_only else loaded
        self._input_files = recipe.input_files | metric_files
        self._data_signature = compute_data_signature(paths)
        self._code_digest = code_digest
        stored.recipe_keys[stored.features_digest] = recipe_key
        # A metric argument applies to this process only, and the context depends on the metric.
        if self._metric is None:
            stored.set_context(store.context, self._input_files if recipe.metric else {})
        with ignore_read_only():
            stored.write()
        return loaded

    def load_recipe(self) -> search.Recipe:
        """Return the recipe. This runs recipe.py, unless that came with the data."""
        paths = self.paths
        if paths.recipe_file.exists() and not has_user_recipe(paths):
            logger.warning(
                "%s came with the data, so it is not run. Read it, and then accept it with "
                "`oofkit recipe`.",
                paths.recipe_file,
            )
        settings = oofkit.competition.read_settings(paths)
        return search.Recipe.load(paths, settings, run_user_code=has_user_recipe(paths))

    def open_store(self) -> PredictionStore:
        """Return the current store without running any code from the workspace.

        A definition in recipe.py that has not run yet counts as a change to the records' inputs.
        """
        stored = StoredContext.read(self.paths)
        if self._metric is None and (store := stored.open_store()):
            return store
        if not has_user_recipe(self.paths):
            return self.load(is_read_only=True).store
        if stored == StoredContext(self.paths):  # A copy may omit hidden directories.
            store = PredictionStore(self.paths, {})
            store.context, store.recipe_key = store.find_latest_keys(store.iterate_records())
            if store.context:
                return store
        return self._read_store()

    def find_store(self) -> PredictionStore | None:
        """Return the current store if its keys are stored, without parsing data or running code."""
        if self._metric or self._context or self.paths.root != self._root:
            return self.load().store
        stored = StoredContext.read(self.paths)
        # After a change of the reader, saved models may need a refit.
        return stored.open_store() if stored.reader_digest == compute_reader_digest() else None

    def _read_store(self) -> PredictionStore:
        """Return the store of the data as it reads now, without running recipe.py."""
        stored = StoredContext.read(self.paths)
        competition = self.read_competition()
        if stored.metric_digest and self._metric is None:
            evaluator = None
            metric_key = stored.get_metric_key() or UNKNOWN_KEY
        else:
            evaluator = competition.evaluator
            metric_key, _ = self._compute_metric_key(competition)
        recipe_key = stored.recipe_keys.get(stored.features_digest, UNKNOWN_KEY)
        store = PredictionStore(self.paths, competition.keys | {"metric": metric_key}, recipe_key)
        _adopt_records(store, stored, evaluator)
        return store

    def read_competition(self) -> oofkit.competition.Competition:
        """Return the competition without running any code from the workspace.

        If recipe.py defines the metric, the result cannot score.
        """
        if self._context and self._data_signature == compute_data_signature(self.paths):
            return self._context.competition
        if self._metric or not StoredContext(self.paths).metric_digest:
            return self._load_competition(self._metric, is_read_only=True)
        loader = oofkit.competition.CompetitionLoader(self.paths, forecasting.Backtests())
        return loader.load_without_metric()

    def _load_competition(
        self, metric: Metric | None, *, is_read_only: bool
    ) -> oofkit.competition.Competition:
        paths = self.paths
        if not is_read_only and oofkit.competition.read_settings(paths).original:
            kaggle.download_original(paths)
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
        fingerprint = oofkit.store.Fingerprint(self.paths.root)
        fingerprint.add("metric", metric)
        if METRICS.get(metric.name) is metric and not fingerprint.modules:
            digests = [
                oofkit.competition.digest_values(evaluator.columns[name]) for name in metric.columns
            ]
            return metric.name + (compute_digest(digests) if digests else ""), {}
        # Only a call shows which files the function reads. Scoring reports a call that fails.
        target = evaluator.scoring_targets[0]
        decisions = target.copy_perfect_decisions()
        with track_file_reads() as files, suppress(Exception):
            target.score(decisions)
        if checksums := select_input_files(files, self.paths):
            fingerprint.add("metric files", sorted(checksums.values()))
        if evaluator.columns:
            fingerprint.add("metric columns", evaluator.columns)
            train_path = self.paths.data_directory / str(competition.settings.train)
            files[str(train_path)] = compute_checksum(train_path)
        return fingerprint.code_digest, files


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
    store: PredictionStore, stored: StoredContext, evaluator: oofkit.evaluation.Evaluator | None
) -> None:
    stored.adopt_records(store, evaluator)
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
