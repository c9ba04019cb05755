"""The cache keys of the last load, and digests of the input files that gave them.

With these, reading a workspace parses no table and runs no code. They also show when an upgrade of
oofkit or Python has changed the key of an unchanged input, so that its records can be adopted.
"""

import ast
import logging
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from oofkit.errors import OofkitError, wrap_user_errors
from oofkit.file_io import get_signature, ignore_read_only, read_json, write_json
from oofkit.hashing import compute_digest, digest_file, digest_source
from oofkit.paths import WorkspacePaths
from oofkit.store.file_tracking import compute_checksum, list_changed_files, select_input_files
from oofkit.store.records import PredictionRecord
from oofkit.store.store import PredictionStore

if TYPE_CHECKING:
    from oofkit.evaluation import Evaluator

logger = logging.getLogger("oofkit")

# Two metrics that agree on every fold of this many prediction sets are taken for the same.
MAX_RESCORED_RECORDS = 5
SCORE_TOLERANCE = 1e-9  # Allows for another order of summation.
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass
class StoredContext:
    """The keys that the workspace's input files gave when they were last loaded.

    Attributes
    ----------
    data_signature, data_digest
        The input files' metadata, and their content. A copy of the workspace changes the first.
    reader_digest
        The version of the code that read them.
    context
        The digests of the rows, data, folds and metric.
    recipe_keys, metric_keys
        The key of each version of the recipe's features and metric, by the digest of its source.
    metric_files
        Checksums of the files that the recipe's metric depends on, by path.
    replaced_keys
        The new key of each one that manifests may still hold, while `adopt_records` rewrites them.
    """

    paths: WorkspacePaths
    data_signature: str = ""
    data_digest: str = ""
    reader_digest: str = ""
    context: dict[str, str] = field(default_factory=dict)
    recipe_keys: dict[str, str] = field(default_factory=dict)
    metric_keys: dict[str, str] = field(default_factory=dict)
    metric_files: dict[str, str] = field(default_factory=dict)
    replaced_keys: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, paths: WorkspacePaths) -> Self:
        """Return the stored context, or an empty one if the file is missing or corrupt."""
        try:
            return cls(paths, **read_json(paths.keys_file, {}))
        except TypeError:
            return cls(paths)

    def write(self) -> None:
        """Replace the stored context, unless it is unchanged."""
        values = {item.name: getattr(self, item.name) for item in fields(self)[1:]}
        if values != read_json(self.paths.keys_file):
            write_json(self.paths.keys_file, values)

    @cached_property
    def features_digest(self) -> str:
        """A digest of the source of the present recipe's `features`."""
        built_in_name = read_raw_settings(self.paths).get("recipe")
        return compute_digest(built_in_name, _digest_definition(self.paths, "features"))

    @cached_property
    def metric_digest(self) -> str:
        """A digest of the source of the present recipe's `metric`, or "" if it defines none."""
        return _digest_definition(self.paths, "metric")

    def matches_data(self) -> bool:
        """Return whether the input files are those that gave `context`. Refresh the signature."""
        if (signature := compute_data_signature(self.paths)) != self.data_signature:
            if self.data_digest != compute_data_digest(self.paths):
                return False
            self.data_signature = signature
            with ignore_read_only():
                self.write()
        return True

    def get_metric_key(self) -> str | None:
        """Return the key of the recipe's or the settings' metric, unless it was edited since."""
        is_edited = list_changed_files(self.metric_files, self.paths.root)
        return None if is_edited else self.metric_keys.get(self.metric_digest)

    def open_store(self) -> PredictionStore | None:
        """Return the store, or None unless the keys of all present inputs are known."""
        metric_key = self.get_metric_key()
        if not (metric_key and self.features_digest in self.recipe_keys and self.matches_data()):
            return None
        context = self.context | {"metric": metric_key}
        store = PredictionStore(self.paths, context, self.recipe_keys[self.features_digest])
        store.replaced_keys = self.replaced_keys
        return store

    def set_context(self, context: dict[str, str], metric_files: dict[str, str]) -> None:
        """Note that the present input files give `context`, with a metric that reads these."""
        if (signature := compute_data_signature(self.paths)) != self.data_signature:
            self.data_signature = signature
            self.data_digest = compute_data_digest(self.paths)
        self.reader_digest = compute_reader_digest()
        self.context = context
        # The settings name the metric of a recipe that defines none, and they may have changed.
        self.metric_keys.pop("", None)
        self.metric_keys[self.metric_digest] = context["metric"]
        self.metric_files = select_input_files(metric_files, self.paths)

    def adopt_records(self, store: PredictionStore, evaluator: Evaluator | None) -> None:
        """Give the keys of `store` to the records of the same data files, features and metric.

        Parameters
        ----------
        store : PredictionStore
            It has the keys that the present oofkit and Python compute.
        evaluator : Evaluator or None
            None if the metric cannot be called, because recipe.py has not run.
        """
        store.replaced_keys = replaced_keys = self.replaced_keys
        data_key = self.context.get("data", store.context["data"])
        if (
            data_key != store.context["data"]
            and self.reader_digest != compute_reader_digest()
            and self.context["rows"] == store.context["rows"]
            and self.matches_data()
        ):
            with ignore_read_only():
                store.invalidate_fits(data_key)
                replaced_keys[data_key] = store.context["data"]
                logger.info(
                    "This release reads some columns differently. Stored records keep their "
                    "scores; train them again to apply the change."
                )
        prefix, _, code_digest = store.recipe_key.rpartition(" ")
        for source_digest, recipe_key in self.recipe_keys.items():
            old_prefix, _, old_code_digest = recipe_key.rpartition(" ")
            is_same_code = source_digest == self.features_digest or old_code_digest == code_digest
            # Under one prefix, equal source with another key means that a value or a file changed.
            if is_same_code and old_prefix != prefix:
                replaced_keys[recipe_key] = store.recipe_key
        if evaluator and (metric_key := _find_equal_metric_key(store, evaluator)):
            replaced_keys[metric_key] = store.context["metric"]
        if replaced_keys:
            for keys in (self.context, self.recipe_keys, self.metric_keys):
                keys.update(store.resolve_keys(keys))
            # Until every manifest is rewritten, and in a read-only workspace, keys are replaced on
            # reading.
            with ignore_read_only():
                self.write()
                store.rewrite_replaced_keys()
                self.replaced_keys = {}
                self.write()


def _find_equal_metric_key(store: PredictionStore, evaluator: Evaluator) -> str | None:
    """Return another key under which stored predictions have the custom metric's fold scores."""
    metric = evaluator.metric
    if store.context["metric"] == metric.name:
        return None
    records_by_key: dict[str, list[PredictionRecord]] = {}
    for record in store.iterate_records():
        key = record.context["metric"]
        if record.context == store.context:
            return None
        if (
            record.context == store.context | {"metric": key}
            and record.cv_score.metric == metric.name != key
            and record.cv_score.greater_is_better == metric.greater_is_better
        ):
            records_by_key.setdefault(key, []).append(record)

    def has_equal_scores(record: PredictionRecord) -> bool:
        scores = evaluator.score(store.load(record).scored_oof).folds
        is_close = np.allclose(scores, record.cv_score.folds, SCORE_TOLERANCE, 0, equal_nan=True)
        return is_close and bool(np.isfinite(scores).any())

    for key, records in records_by_key.items():
        with suppress(OofkitError):
            if all(map(has_equal_scores, records[:MAX_RESCORED_RECORDS])):
                return key
    return None


# The data files and the settings


def read_raw_settings(paths: WorkspacePaths) -> dict[str, Any]:
    """Return the values in the settings file. A full load reports a file that does not parse."""
    try:
        return tomllib.loads(paths.settings_file.read_text("utf-8-sig"))
    except ValueError:
        return {}


def read_declared_settings(paths: WorkspacePaths) -> dict[str, Any]:
    """Return the settings that are inputs: neither inferred, nor the format version."""
    inferred = read_json(paths.inferred_settings_file, {})
    return {
        name: value
        for name, value in read_raw_settings(paths).items()
        if name != "workspace_format" and inferred.get(name) != value
    }


def compute_data_signature(paths: WorkspacePaths) -> str:
    """Return a digest of the input files' metadata, which any write changes."""
    signatures = {
        path.name + path.parent.name: get_signature(path) for path in list_data_files(paths)
    }
    return compute_digest(signatures, digest_file(paths.settings_file))


def compute_data_digest(paths: WorkspacePaths, **new_settings: Any) -> str:
    """Return a digest of the input files' content, as it is once `new_settings` are declared."""
    checksums = [(path.name, compute_checksum(path)) for path in list_data_files(paths)]
    return compute_digest(checksums, read_declared_settings(paths) | new_settings)


def compute_reader_digest() -> str:
    """Return a digest of the code that turns the input files into a competition."""
    return digest_source("competition")


def list_data_files(paths: WorkspacePaths) -> list[Path]:
    """Return the tables and the stored folds."""
    files = [*paths.data_directory.glob("[!.]*"), *paths.folds_directory.glob("*.npy")]
    if paths.source_root_marker.exists():
        source_names = read_json(paths.sources_file, {})
        files += [path for path in paths.root.iterdir() if path.name in source_names]
    return sorted(path for path in files if path.is_file())


# The source of the recipe


def has_user_recipe(paths: WorkspacePaths) -> bool:
    """Return whether there is a recipe.py, other than one that came with the competition's data."""
    return paths.recipe_file.exists() and not paths.untrusted_recipe_marker.exists()


def _digest_definition(paths: WorkspacePaths, name: str) -> str:
    """Return a digest of the code that defines `name`, or "" if no statement does.

    It covers the top-level statements that `name` depends on, and the sibling modules that those
    import. Comments, docstrings, formatting and unrelated statements do not change it.
    """
    recipe_file = paths.recipe_file
    remaining = _parse_module(recipe_file).body if has_user_recipe(paths) else []
    required_names = {name, "*"}
    statements: list[ast.stmt] = []
    while found := [s for s in remaining if required_names.intersection(_find_assigned_names(s))]:
        statements += found
        remaining = [statement for statement in remaining if statement not in found]
        nodes = (node for statement in found for node in ast.walk(statement))
        required_names |= {node.id for node in nodes if isinstance(node, ast.Name)}
    if not statements:
        return ""
    trees = {recipe_file: ast.Module(sorted(statements, key=lambda s: s.lineno), [])}
    pending = [recipe_file]
    while pending:
        for path in _find_imported_siblings(trees[pending.pop()], recipe_file.parent):
            if path not in trees:
                trees[path] = _parse_module(path)
                pending.append(path)
    return compute_digest([ast.dump(tree) for tree in trees.values()])


def _parse_module(path: Path) -> ast.Module:
    with wrap_user_errors(path.name):
        module = ast.parse(path.read_bytes(), path.name)
    for node in ast.walk(module):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return module


def _find_assigned_names(node: ast.AST) -> Iterator[str]:
    """Yield the global names that `node` binds, or mutates as in `steps.append(step)`."""
    match node:
        case _ if isinstance(node, _DEFINITIONS):
            yield node.name
            return
        case ast.alias():
            yield node.asname or node.name.partition(".")[0]
        case ast.Name(ctx=ast.Store()):
            yield node.id
        case (
            ast.Attribute(value=owner, ctx=ast.Store())
            | ast.Subscript(value=owner, ctx=ast.Store())
            | ast.Expr(value=ast.Call(func=ast.Attribute(value=owner)))
        ):
            while isinstance(owner, ast.Attribute | ast.Subscript):
                owner = owner.value
            if isinstance(owner, ast.Name):
                yield owner.id
    for child in ast.iter_child_nodes(node):
        yield from _find_assigned_names(child)


def _find_imported_siblings(tree: ast.Module, directory: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            module_names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            module_names = [node.module]
        else:
            continue
        for package in (module_name.partition(".")[0] for module_name in module_names):
            yield from directory.glob(f"{package}.py")
            yield from sorted(directory.glob(f"{package}/**/*.py"))
