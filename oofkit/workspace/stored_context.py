"""The cache keys of the last load, stored so that reading a workspace parses and runs nothing."""

import sys
import tomllib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from oofkit.file_io import ignore_read_only, read_json, write_json
from oofkit.hashing import compute_digest, digest_file, digest_source
from oofkit.paths import WorkspacePaths
from oofkit.workspace.recipe_source import digest_definition


@dataclass(frozen=True)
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
        The key of each version of the recipe's features and metric, by `RecipeDigests` value.
    metric_files
        Checksums of the files that the recipe's metric depends on, by path.
    """

    data_signature: str = ""
    data_digest: str = ""
    reader_digest: str = ""
    context: dict[str, str] = field(default_factory=dict)
    recipe_keys: dict[str, str] = field(default_factory=dict)
    metric_keys: dict[str, str] = field(default_factory=dict)
    metric_files: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, paths: WorkspacePaths) -> Self:
        """Return the stored context, or an empty one if the file is missing or corrupt."""
        try:
            return cls(**read_json(paths.keys_file, {}))
        except TypeError:
            return cls()

    def write(self, paths: WorkspacePaths) -> None:
        """Store the context. It is only a cache, so a read-only workspace does without."""
        with ignore_read_only():
            write_json(paths.keys_file, asdict(self))

    def matches_data(self, paths: WorkspacePaths) -> bool:
        """Return whether the input files are those that gave `context`."""
        return self.data_signature == compute_data_signature(paths) or (
            self.data_digest == compute_data_digest(paths)
        )


@dataclass(frozen=True)
class RecipeDigests:
    """Digests of the source of the recipe's `features` and `metric`."""

    features: str
    metric: str
    has_user_features: bool

    @classmethod
    def compute(cls, paths: WorkspacePaths) -> Self:
        """Parse recipe.py. `metric` is empty unless it defines one."""
        features, metric = (
            digest_definition(paths.recipe_file, name) if has_user_recipe(paths) else ""
            for name in ("features", "metric")
        )
        built_in_recipe = None
        with suppress(ValueError):  # A full load reports invalid settings.
            built_in_recipe = tomllib.loads(paths.settings_file.read_text("utf-8-sig")).get(
                "recipe"
            )
        return cls(compute_digest(built_in_recipe, features), metric, bool(features))


def has_user_recipe(paths: WorkspacePaths) -> bool:
    """Return whether there is a recipe.py, other than one that came with the competition's data."""
    return paths.recipe_file.exists() and not paths.untrusted_recipe_marker.exists()


def compute_data_signature(paths: WorkspacePaths) -> str:
    """Return a digest of the input files' metadata, which any write changes."""
    stats = {path.name + path.parent.name: path.stat() for path in _list_input_files(paths)}
    return compute_digest(
        {name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()},
        digest_file(paths.settings_file),
    )


def compute_data_digest(paths: WorkspacePaths) -> str:
    """Return a digest of the input files' content."""
    files = (paths.settings_file, *_list_input_files(paths))
    return compute_digest([(path.name, digest_file(path)) for path in files])


def compute_reader_digest() -> str:
    """Return a digest of the code that turns the input files into a competition."""
    return digest_source("competition")


def compute_code_digest(paths: WorkspacePaths) -> str:
    """Return a digest of recipe.py and the modules that it could import."""
    # Only an imported package is searched in depth, since a directory may hold a million images.
    packages = [path.name for path in paths.root.iterdir() if path.name in sys.modules]
    patterns = ("*.py", "[!.]*/*.py", *(f"{name}/**/*.py" for name in packages))
    files = sorted({path for pattern in patterns for path in paths.root.glob(pattern)})
    return compute_digest(
        [(path.name, digest_file(path)) for path in files], has_user_recipe(paths)
    )


def _list_input_files(paths: WorkspacePaths) -> list[Path]:
    files = [*paths.data_directory.glob("[!.]*"), *paths.folds_directory.glob("*.npy")]
    if paths.source_root_marker.exists():
        source_names = read_json(paths.sources_file, {})
        files += [path for path in paths.root.iterdir() if path.name in source_names]
    return sorted(path for path in files if path.is_file())
