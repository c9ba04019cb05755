"""Recipes: plain modules that define one competition's features, models, plans and metric."""

import importlib
import logging
import pkgutil
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from oofkit.competition import Settings, find_competition_files
from oofkit.ensembles import Blend, Ensembler, HillClimbing, PostProcessing
from oofkit.errors import OofkitError, wrap_user_errors
from oofkit.features import Features
from oofkit.metrics import Metric, find_metric
from oofkit.models import Candidate
from oofkit.paths import RECIPE_FILENAME, WorkspacePaths
from oofkit.search.recipe_files import find_recipe_module, list_built_in_recipes
from oofkit.store import disable_bytecode_cache, get_module_path, track_file_reads

logger = logging.getLogger("oofkit")

# A feature function may import a sibling module at any time, so the directory stays in sys.path.
# Each has the top-level names that it ever held, since a module outlives its deleted file.
_recipe_directories: dict[Path, set[str]] = {}


@dataclass(frozen=True)
class Plan:
    """Candidates to train, and ensembles of those alone. It never reads the clock.

    Attributes
    ----------
    candidates : sequence of Candidate
        The level-1 models.
    ensembles : mapping of str to Ensembler
        The ensembles, by record name.
    pick : str
        The ensemble to submit, unless another record is significantly better.
    folds : mapping, optional
        The `folds` setting, if the plan requires its own.
    """

    candidates: Sequence[Candidate]
    ensembles: Mapping[str, Ensembler]
    pick: str
    folds: Mapping[str, Any] | None = None


PLANS = {
    "blend-climb": Plan(
        [Candidate(name) for name in ("logistic", "forest", "xgboost", "lightgbm")],
        {"blend": Blend(), "climb": HillClimbing(stop_early=True)},
        pick="climb",
    )
}


@dataclass(frozen=True)
class Recipe:
    """The names of a workspace's recipe.py, which override those of a built-in recipe."""

    metric: Metric | None
    features: Features
    models: Mapping[str, Any]
    plans: Mapping[str, Plan]
    postprocessing: PostProcessing | None
    input_files: dict[str, str]
    """Checksums of the files that recipe.py read while it ran, by path."""

    @classmethod
    def load(cls, paths: WorkspacePaths, settings: Settings, *, run_user_code: bool) -> Self:
        """Load the built-in recipe of `settings` and, if `run_user_code`, recipe.py."""
        built_in = vars(_import_built_in_recipe(settings.recipe)) if settings.recipe else {}
        user_names, input_files = _run_recipe_file(paths) if run_user_code else ({}, {})
        names = built_in | user_names
        steps = names.get("postprocessing")
        with wrap_user_errors(RECIPE_FILENAME):
            return cls(
                find_metric(user_names["metric"]) if user_names.get("metric") else None,
                Features(names.get("features")),
                dict(names.get("models", {})),
                PLANS | built_in.get("plans", {}) | user_names.get("plans", {}),
                PostProcessing.from_recipe(steps) if steps else None,
                input_files,
            )

    def make_candidate(self, name: str) -> Candidate:
        """Return `models[name]` as a candidate of that name."""
        model = self.models[name]
        return replace(model, name=name) if isinstance(model, Candidate) else Candidate(model, name)

    def make_candidates(self) -> list[Candidate]:
        """Return every model as a candidate. An invalid one is reported and skipped."""
        candidates = []
        for name in self.models:
            try:
                candidates.append(self.make_candidate(name))
            except OofkitError as error:
                logger.warning("%s in %s failed: %s", name, RECIPE_FILENAME, error)
        return candidates


def match_built_in_recipe(paths: WorkspacePaths, settings: Settings) -> tuple[str, str] | None:
    """Return the name and metric of the built-in recipe whose slug and columns both match."""
    for name in list_built_in_recipes():
        module = _import_built_in_recipe(name)
        if settings.slug.lower() in module.slugs:
            files = find_competition_files(paths, settings)
            if set(module.columns) <= set(files.train.columns) & set(files.test.columns):
                return name, module.metric
    return None


def _import_built_in_recipe(name: str) -> types.ModuleType:
    return importlib.import_module(find_recipe_module(name))


def _run_recipe_file(paths: WorkspacePaths) -> tuple[dict[str, Any], dict[str, str]]:
    """Execute recipe.py and its sibling modules afresh. Return its namespace and input files."""
    _recipe_directories.setdefault(paths.root, set())
    for name in list(_iterate_sibling_modules()):
        del sys.modules[name]
    other_entries = [entry for entry in sys.path if Path(entry) not in _recipe_directories]
    sys.path[:] = [str(paths.root), *other_entries]
    importlib.invalidate_caches()
    module = sys.modules["recipe"] = types.ModuleType("recipe")
    module.__file__ = str(paths.recipe_file)
    with wrap_user_errors(RECIPE_FILENAME), disable_bytecode_cache():
        code = compile(paths.recipe_file.read_bytes(), module.__file__, "exec")
        with track_file_reads() as input_files:
            exec(code, vars(module))
    return vars(module), input_files


def _iterate_sibling_modules() -> Iterator[str]:
    for directory, local_names in _recipe_directories.items():
        local_names |= {module.name for module in pkgutil.iter_modules([str(directory)])}
        # A package needs no __init__.py, and then has no `__file__` either.
        local_names |= {path.name for path in directory.glob("*/")}
        for name, module in list(sys.modules.items()):
            is_local = name.partition(".")[0] in local_names and name != "__main__"
            if is_local and Path(get_module_path(module) or "").is_relative_to(directory):
                yield name
