"""Create, update or locate a workspace."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from oofkit import competition, kaggle, search
from oofkit.errors import OofkitError
from oofkit.file_io import read_json, write_bytes, write_json
from oofkit.formatting import format_command
from oofkit.metrics import find_metric
from oofkit.paths import SETTINGS_FILENAME, WorkspacePaths, is_workspace
from oofkit.workspace.context import upgrade_workspace
from oofkit.workspace.options import store_options

logger = logging.getLogger("oofkit")

MIN_SHARED_COLUMN_FRACTION = 0.5  # A corrected table keeps most columns; another has few of them.


def locate_workspace(directory: str | Path) -> WorkspacePaths:
    """Return the paths of the existing workspace `directory`."""
    root = Path(directory).expanduser().resolve()
    if is_workspace(root):
        return WorkspacePaths(root)
    next_step = "Create one with `oofkit run SOURCE`"
    for path in Path(directory).glob(f"*/{SETTINGS_FILENAME}"):
        next_step = f"Name one, as in {format_command('--dir', path.parent)}"
    raise OofkitError(f"{root} is not a workspace. {next_step}.")


def create_workspace(
    source: str | Path | None, directory: str | Path | None, settings: dict[str, Any]
) -> Path:
    """Create or update a workspace, and return its root.

    Parameters
    ----------
    source : str, Path or None
        A slug, URL, directory or zip. With None the workspace must exist.
    directory : str, Path or None
        The workspace; `./<slug>` by default.
    settings : dict
        Values for competition.toml. Those that are None are skipped.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    if "metric" in settings:
        settings["metric"] = find_metric(settings["metric"]).name
    if source is None:
        paths = locate_workspace(directory or ".")
        upgrade_workspace(paths)
    else:
        origin = _parse_source(source)
        default = origin.path if origin.path and is_workspace(origin.path) else origin.slug
        paths = WorkspacePaths(Path(directory or default).expanduser().resolve())
        if is_workspace(paths.root):
            upgrade_workspace(paths)
            _update_data(origin, paths)
        else:
            with _remove_if_no_data(paths):
                _initialize_workspace(origin, paths)
    stored_settings = competition.read_settings(paths)
    store_options(paths, settings)
    has_metric = "metric" in settings or stored_settings.metric or paths.recipe_file.exists()
    if not has_metric and paths.download_marker.exists():
        metric_name = kaggle.fetch_metric_name(stored_settings.slug, paths)
        competition.write_settings(paths, {"metric": metric_name})
    return paths.root


def _parse_source(source: str | Path) -> competition.Source:
    """Parse `source`. The remains of an interrupted download are not taken for a data directory."""
    slug = str(source)
    root = Path(slug)
    if root.is_dir() and read_json(WorkspacePaths(root).download_marker) == slug:
        bundled = competition.BUNDLED_DIRECTORY / slug
        return competition.Source(slug, bundled if bundled.is_dir() else None)
    return competition.Source.parse(source)


def _is_slug(origin: competition.Source) -> bool:
    return origin.path is None or origin.path.parent == competition.BUNDLED_DIRECTORY


@contextmanager
def _remove_if_no_data(paths: WorkspacePaths) -> Iterator[None]:
    """After a failure that left no data, remove the workspace directory if it is new."""
    is_new = not paths.root.exists()
    try:
        yield
    except Exception:
        if is_new and not any(paths.data_directory.glob("*")):
            shutil.rmtree(paths.root, ignore_errors=True)
        raise


def _initialize_workspace(origin: competition.Source, paths: WorkspacePaths) -> None:
    """Ingest the data, then commit by writing competition.toml. Earlier steps are repeatable."""
    settings = competition.read_settings(paths)
    settings = settings.model_copy(update={"slug": settings.slug or origin.slug})
    if _is_slug(origin):
        write_json(paths.download_marker, origin.slug)
    if origin.path == paths.root:
        write_bytes(paths.source_root_marker, b"")
        if paths.recipe_file.exists():
            write_bytes(paths.untrusted_recipe_marker, b"")
    if origin.path is None:
        kaggle.download_competition(origin.slug, paths)
    else:
        competition.ingest_files(origin.path, paths)
    if origin.path and origin.path != paths.root and is_workspace(origin.path):
        write_bytes(paths.settings_file, WorkspacePaths(origin.path).settings_file.read_bytes())
        return
    values = {"slug": settings.slug}
    if match := search.match_built_in_recipe(paths, settings):
        logger.info("Using the built-in recipe for %s, whose metric is %s.", *match)
        values |= {"recipe": match[0], "metric": settings.metric or match[1]}
    competition.write_settings(paths, values)


def _update_data(origin: competition.Source, paths: WorkspacePaths) -> None:
    settings = competition.read_settings(paths, include_inferred=True)
    if _is_slug(origin) and settings.slug != origin.slug:
        raise OofkitError(
            f"{paths.root} holds {settings.slug}, not {origin.slug}. Choose another --dir."
        )
    if origin.path:
        validate = partial(_validate_same_competition, paths, settings)
        is_itself = origin.path == paths.root
        competition.ingest_files(origin.path, paths, validate_files=None if is_itself else validate)


def _validate_same_competition(
    paths: WorkspacePaths, settings: competition.Settings, new_files: list[Path]
) -> None:
    """Accept a new training table only if it has the target and most of the present columns."""
    if not (settings.train and (paths.data_directory / settings.train).is_file()):
        return
    for path in new_files:
        if path.name != settings.train and not path.name.lower().startswith("train."):
            continue
        present, new = (
            competition.open_table(file, settings).columns
            for file in (paths.data_directory / settings.train, path)
        )
        shared = {name for name in present if competition.readers.resolve_column_name(name, new)}
        lacks_target = any(name in present and name not in shared for name in settings.target)
        if lacks_target or len(shared) < MIN_SHARED_COLUMN_FRACTION * len(present):
            raise OofkitError(
                f"{paths.root} holds another competition, {settings.slug}. Choose another --dir."
            )
