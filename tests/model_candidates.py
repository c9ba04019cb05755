"""A small candidate for every registered model, for the contract tests."""

from oofkit import Candidate, Features
from oofkit.features import AdditiveScores, Arithmetic, Crosses, Imputation, TargetEncoding
from oofkit.forecasting.forecaster import PanelModel
from oofkit.models import MODELS

SMALL_PARAMS = {
    "forest": {"n_estimators": 10},
    "extra-trees": {"n_estimators": 10},
    "adaboost": {"n_estimators": 15},
    "gradient-boosting": {"n_estimators": 15},
    "lightgbm": {"learning_rate": 0.2, "rounds": 20},
    "xgboost": {"learning_rate": 0.2, "rounds": 20},
    "catboost": {"learning_rate": 0.2, "depth": 3, "rounds": 25},
    "mlp": {"width": 32, "members": 1, "epochs": 30},
    "realmlp": {"n_epochs": 8},
    "tabm": {"n_epochs": 30, "d_block": 64},
}
# Panel models refuse these tables. The forecasting tests cover them.
AVAILABLE_MODELS = [
    name
    for name, model in MODELS.items()
    if not (model.get_unavailable_reason() or issubclass(model, PanelModel))
]
LEARNERS = [name for name in AVAILABLE_MODELS if name not in ("constant", "rule")]
ALL_ENCODERS = Features(
    TargetEncoding(numbers=True), Crosses(), Arithmetic(), AdditiveScores(), Imputation()
)
TWO_FOLDS = 'folds = { kind = "plain", count = 2 }\n'


def make_candidates(names=LEARNERS, **options):
    return [Candidate(name, params=SMALL_PARAMS.get(name, {}), **options) for name in names]
