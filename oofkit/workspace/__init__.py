"""The Python API: one facade over the other packages."""

from oofkit.workspace.results import Leaderboard, RecordDetails, Result
from oofkit.workspace.workspace import Workspace

__all__ = ["Leaderboard", "RecordDetails", "Result", "Workspace"]
