"""What is asked: the Kaggle client, the tables, the target, the submission's form and the folds."""

from oofkit.competition.competition import Competition
from oofkit.competition.form import Form
from oofkit.competition.loading import load_competition
from oofkit.competition.settings import Folds, Settings, read_settings, write_settings
from oofkit.competition.source import Source, bring_in

__all__ = [
    "Competition",
    "Folds",
    "Form",
    "Settings",
    "Source",
    "bring_in",
    "load_competition",
    "read_settings",
    "write_settings",
]
