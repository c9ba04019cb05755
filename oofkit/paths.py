"""The layout of a workspace directory."""

from pathlib import Path

WORKSPACE_FORMAT = 3
"""Increment it when a stored file changes incompatibly, and extend `oofkit.migration`."""
SETTINGS_FILENAME = "competition.toml"
RECIPE_FILENAME = "recipe.py"


class WorkspacePaths:
    """Every path in the workspace at `root`. Nothing is created until it is written."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.settings_file = root / SETTINGS_FILENAME
        self.recipe_file = root / RECIPE_FILENAME
        self.submission_file = root / "submission.csv"
        self.report_file = root / "report.html"
        self.data_directory = root / "data"
        self.folds_directory = root / "folds"
        self.predictions_directory = root / "predictions"
        self.pending_scores_file = self.predictions_directory / "pending-scores.json"
        self.submissions_directory = root / "submissions"
        self.state_directory = root / ".oofkit"
        self.locks_directory = self.state_directory / "locks"
        self.scratch_directory = self.state_directory / "scratch"
        self.provenance_directory = self.state_directory / "provenance"
        self.inferred_settings_file = self.state_directory / "inferred.json"
        self.sources_file = self.state_directory / "sources.json"
        self.default_selection_file = self.state_directory / "default-selection.json"
        self.manual_selection_file = self.state_directory / "selection.json"
        self.keys_file = self.state_directory / "cache-keys.json"
        self.download_marker = self.state_directory / "download.json"
        self.source_root_marker = self.state_directory / "in-place"
        self.evaluation_api_marker = self.state_directory / "evaluation-api"
        self.untrusted_recipe_marker = self.state_directory / "untrusted-recipe"

    def get_state_file(self, name: str) -> Path:
        """Return the path of an internal state file, such as a search state or a tuning journal."""
        return self.state_directory / name


def is_workspace(directory: Path) -> bool:
    """Return whether `directory` has a settings file and a data directory."""
    paths = WorkspacePaths(directory)
    return paths.settings_file.is_file() and paths.data_directory.is_dir()
