"""Store a command's options as settings, and revert those that the data refuses."""

from typing import Any

from oofkit import competition, forecasting
from oofkit.errors import OofkitError
from oofkit.file_io import read_json, write_bytes, write_json
from oofkit.metrics import Metric, find_metric
from oofkit.paths import WorkspacePaths

UNCONFIRMED_OPTIONS_FILENAME = "unconfirmed-options.json"
PROBE_METRICS = ("rmse", "accuracy")  # Between them, they accept any values and any classes.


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


def store_options(paths: WorkspacePaths, options: dict[str, Any]) -> None:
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
