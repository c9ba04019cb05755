"""Locate, create or update a workspace, and store a command's options as its settings."""

import logging
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from oofkit import competition, forecasting, kaggle, search
from oofkit.errors import OofkitError
from oofkit.file_io import read_json, write_bytes, write_json
from oofkit.formatting import format_command
from oofkit.metrics import Metric, find_metric
from oofkit.paths import SETTINGS_FILENAME, WorkspacePaths, is_workspace

logger = logging.getLogger("oofkit")

MIN_SHARED_COLUMN_FRACTION = 0.5  # A corrected table keeps most columns; another has few of them.
UNCONFIRMED_OPTIONS_FILENAME = "unconfirmed-options.json"
PROBE_METRICS = ("rmse", "accuracy")  # Between them, they accept any values and any classes.


def locate_workspace(directory: str | Path) -> WorkspacePaths:
    """Return the paths of the existing workspace `directory`."""
    root = Path(directory).expanduser().resolve()
    if is_workspace(root):
        return WorkspacePaths(root)
    next_step = "Create one with `oofkit run SOURCE`"
    for path in Path(directory).glob(f"*/{SETTINGS_FILENAME}"):
        next_step = f"Name one, as in {format_command('--dir', path.parent)}"
    raise OofkitError(f"{root} is not a workspace. {next_step}.")


def locate_source(
    source: str | Path | None, directory: str | Path | None
) -> tuple[competition.Source | None, WorkspacePaths]:
    """Return the parsed `source` and its workspace. Without a source the workspace must exist."""
    if source is None:
        return None, locate_workspace(directory or ".")
    origin = _parse_source(source)
    default = origin.path if origin.path and is_workspace(origin.path) else origin.slug
    return origin, WorkspacePaths(Path(directory or default).expanduser().resolve())


def update_workspace(
    origin: competition.Source | None, paths: WorkspacePaths, options: dict[str, Any]
) -> None:
    """Create the workspace or update its data, and store the `options` that are not None."""
    if origin and is_workspace(paths.root):
        _update_data(origin, paths)
    elif origin:
        is_new = not paths.root.exists()
        try:
            _initialize_workspace(origin, paths)
        except Exception:
            if is_new and not any(paths.data_directory.glob("*")):
                shutil.rmtree(paths.root, ignore_errors=True)
            raise
    settings = competition.read_settings(paths)
    _store_options(paths, {name: value for name, value in options.items() if value is not None})
    has_metric = options["metric"] or settings.metric or paths.recipe_file.exists()
    if not has_metric and paths.download_marker.exists():
        metric_name = kaggle.fetch_metric_name(settings.slug, paths)
        competition.write_settings(paths, {"metric": metric_name})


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


# Options


def revert_refused_options(paths: WorkspacePaths, metric: Metric | None) -> bool:
    """Restore the settings if the competition loads without the last options, and return that."""
    options = read_json(paths.get_state_file(UNCONFIRMED_OPTIONS_FILENAME))
    if not options or options["after"] != _read_settings_files(paths):
        return False
    restored = options["after"]
    try:
        if _can_load(paths, options["before"], metric):
            restored = options["before"]
        elif options["without_metric"] and not metric:
            probes = map(find_metric, PROBE_METRICS)
            if any(_can_load(paths, options["after"], probe) for probe in probes):
                restored = options["without_metric"]
    finally:
        _write_settings_files(paths, restored)
    confirm_options(paths)
    return bool(restored != options["after"])


def confirm_options(paths: WorkspacePaths) -> None:
    """Keep the last options in the settings, whatever a later load finds."""
    paths.get_state_file(UNCONFIRMED_OPTIONS_FILENAME).unlink(missing_ok=True)


def _store_options(paths: WorkspacePaths, options: dict[str, Any]) -> None:
    """Write `options`, and what they replace. Only a load shows whether the data suits them."""
    without_metric = None
    if "metric" in options and not competition.read_settings(paths).metric:
        # No load succeeds without a metric, so it stays if another option is refused.
        without_metric = _read_settings_files(paths)
        competition.write_settings(paths, {"metric": options["metric"]})
    if options.keys() & {"target", "id"}:
        _validate_columns(paths, options)
    before = _read_settings_files(paths)
    competition.write_settings(paths, options)
    if (after := _read_settings_files(paths)) != before or without_metric:
        states = {"without_metric": without_metric, "before": before, "after": after}
        write_json(paths.get_state_file(UNCONFIRMED_OPTIONS_FILENAME), states)


def _can_load(paths: WorkspacePaths, contents: list[Any], metric: Metric | None) -> bool:
    """Write `contents` to the settings files, and return whether the competition then loads."""
    _write_settings_files(paths, contents)
    try:
        competition.CompetitionLoader(paths, forecasting.Backtests()).load(metric)
    except OofkitError:
        return False
    return True


def _validate_columns(paths: WorkspacePaths, options: dict[str, Any]) -> None:
    try:
        files = competition.find_competition_files(paths, competition.read_settings(paths))
    except OofkitError:  # It is no fault of the options, and the load reports it.
        return
    for name in options.get("target", ()):
        competition.get_file_column(files.train, name)
    if options.get("id"):
        competition.get_file_column(files.test.with_unnamed_column(), options["id"])


def _read_settings_files(paths: WorkspacePaths) -> list[Any]:
    return [paths.settings_file.read_bytes().decode(), read_json(paths.inferred_settings_file, {})]


def _write_settings_files(paths: WorkspacePaths, contents: list[Any]) -> None:
    write_json(paths.inferred_settings_file, contents[1])
    write_bytes(paths.settings_file, contents[0].encode())
