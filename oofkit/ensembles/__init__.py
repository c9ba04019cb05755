"""Ensemblers that map member predictions to predictions, and their cross-fitting."""

import importlib
import pkgutil

from oofkit.ensembles.base import ENSEMBLERS, Blend, Ensembler, FittedEnsembler, register_ensembler
from oofkit.ensembles.cross_fitting import (
    EnsembleTree,
    FittedEnsemble,
    cross_fit_ensemble,
    fit_ensemble,
)
from oofkit.ensembles.functional import Ensemble, blend, hill_climb, linear_stack, xgboost_stack
from oofkit.ensembles.hill_climbing import HillClimbing
from oofkit.ensembles.linear_stacking import LinearStack
from oofkit.ensembles.model_stacking import EstimatorStack, XGBoostStack
from oofkit.ensembles.postprocessing import PostProcessing
from oofkit.ensembles.prediction_matrix import LinkName, Members, PredictionMatrix

# An ensembler in a new module registers itself when the module is imported.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

DEFAULT_ENSEMBLER = LinearStack()  # On test, hill climbing is 1% worse and a plain mean 4%.

__all__ = [
    "DEFAULT_ENSEMBLER",
    "ENSEMBLERS",
    "Blend",
    "Ensemble",
    "EnsembleTree",
    "Ensembler",
    "EstimatorStack",
    "FittedEnsemble",
    "FittedEnsembler",
    "HillClimbing",
    "LinearStack",
    "LinkName",
    "Members",
    "PostProcessing",
    "PredictionMatrix",
    "XGBoostStack",
    "blend",
    "cross_fit_ensemble",
    "fit_ensemble",
    "hill_climb",
    "linear_stack",
    "register_ensembler",
    "xgboost_stack",
]
