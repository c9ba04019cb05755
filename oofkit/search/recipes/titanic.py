"""Titanic. Deep or long-boosted trees overfit 891 rows, so the default blends shallow models."""

from oofkit.ensembles import Blend, HillClimbing, XGBoostStack
from oofkit.models import Candidate
from oofkit.search.recipe import Plan
from oofkit.search.recipes._titanic_features import (
    WomanChildGroups,
    make_notebook_features,
    rich,
    select_rule_column,
)

slugs = ["titanic"]
columns = ["Pclass", "Name", "Sex", "Age", "SibSp", "Parch", "Ticket", "Fare", "Cabin", "Embarked"]
metric = "accuracy"

features = [rich, WomanChildGroups()]

SHALLOW_PARAMS = {"rounds": 150, "learning_rate": 0.03, "max_depth": 3}
REGULARIZED_CANDIDATES = [
    Candidate("logistic", params={"alpha": 20}),
    Candidate("forest", params={"max_depth": 4, "min_samples_leaf": 8, "max_features": "sqrt"}),
    Candidate("xgboost", params=SHALLOW_PARAMS | {"min_child_weight": 5, "reg_lambda": 10}),
    Candidate("lightgbm", params=SHALLOW_PARAMS | {"min_data_in_leaf": 30, "lambda_l2": 10}),
    Candidate("rule", "woman-child-rule", features=[*features, select_rule_column], reference=True),
]

# The notebook "Introduction to Ensembling/Stacking in Python".
TREE_PARAMS = {"n_estimators": 500, "min_samples_leaf": 2}
LEVEL_1_PARAMS: dict[str, dict[str, object]] = {
    "forest": TREE_PARAMS | {"max_depth": 6, "max_features": "sqrt"},
    "extra-trees": TREE_PARAMS | {"max_depth": 8, "max_features": "sqrt"},
    "adaboost": {"n_estimators": 500, "learning_rate": 0.75},
    "gradient-boosting": TREE_PARAMS | {"max_depth": 5},
    "svm": {"kernel": "linear", "C": 0.025, "scale": "none"},
}
LEVEL_2_PARAMS = {
    "max_depth": 4,
    "min_child_weight": 2,
    "gamma": 0.9,
    "subsample": 0.8,
    "colsample_bytree": 0.8,
    "scale_pos_weight": 1,
}

plans = {
    "default": Plan(
        REGULARIZED_CANDIDATES,
        {"regularised-blend": Blend(), "climb": HillClimbing(), "stack": XGBoostStack()},
        pick="regularised-blend",
    ),
    "notebook-stack": Plan(
        [
            Candidate(name, features=make_notebook_features, params=params | {"labels": True})
            for name, params in LEVEL_1_PARAMS.items()
        ],
        {"stack": XGBoostStack(rounds=2000, params=LEVEL_2_PARAMS)},
        pick="stack",
        folds={"kind": "plain", "count": 5, "shuffle": False},
    ),
}
