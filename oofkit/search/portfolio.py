"""The candidates that a search considers, in order of prior gain per second."""

import json
import logging
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from oofkit.competition import Competition
from oofkit.features import Features, TextEmbeddings, find_id_columns
from oofkit.forecasting import list_forecast_candidates
from oofkit.models import MODELS, Candidate
from oofkit.search.costs import TableProfile, estimate_relative_cost
from oofkit.search.variants import FEATURE_SETS, create_candidate, replace_features, subsample
from oofkit.tasks.survival import EVENT_COLUMN

logger = logging.getLogger("oofkit")

PORTFOLIO_FILE = Path(__file__).with_suffix(".json")
"""The leading candidates for large tables, as `benchmarks/portfolio.py` has ordered them."""
LARGE_TABLE_ROWS = 10_000  # From here, boosters lead the kernel methods.
MAX_LOCAL_MODEL_ROWS = 40_000  # Beyond this, the small tables' other models are too slow to pay.
MIN_MANY_OUTPUTS = 10  # A booster grows a tree for each, so joint models are much cheaper.
MIN_WIDE_COLUMNS = 500  # Binning alone then takes longer than a linear model.
MAX_WIDE_ROWS_PER_COLUMN = 20  # With more, flexible models lead the penalized linear ones.
SCREENED_COLUMNS = 100  # Few enough for ridge to fit at once.
LEADING_COUNT = 5  # These give most of the measured gain. Unmeasured families then alternate.
SECONDARY_RANK = 10
"""The position of candidates that add diversity, after the strongest of each family."""
MIN_NESTED_FOLDS = 3  # A base record is refitted without each pair of folds.
MAX_KERNEL_ROWS = 6000  # An exact kernel's time is cubic in the rows.
MIN_ID_COLUMN_FRACTION = 0.7  # The signal must then lie in the ids and their pairs.
MIN_CENSORED_FRACTION = 0.05  # With fewer censored rows, a two-part model is nearly the plain one.
CHARACTERS_PER_WORD = 6  # With its space.
TEXTLESS_COUNT = 3  # Where columns outnumber words, these candidates precede the text models.
REFIT_WEIGHT = 0.5
"""A refit alone gains more on tables with little noise, and loses on the others."""

_ENCODED = {"categories": 8}
_RANDOM = _ENCODED | {"extra_trees": True, "min_data_in_leaf": 4, "num_leaves": 32}
_CATBOOST = {"categories": 64}
_STUMPS = {"max_depth": 2, "learning_rate": 0.08, "colsample_bytree": 0.3, "max_bin": 1024}
_DEEP = {"max_depth": 9, "colsample_bytree": 0.8, "colsample_bynode": 0.5, "min_child_weight": 1}
_WIDE = {"num_leaves": 160, "min_data_in_leaf": 30, "learning_rate": 0.05}
_UNPRUNED_FOREST = {"min_samples_leaf": 1, "n_estimators": 100, "max_features": 0.7}
_UNWEIGHTED = {"naive_bayes": 0, "category_scale": 0.5}
_ID_LIGHTGBM = _RANDOM | {
    "num_leaves": 48,
    "learning_rate": 0.06,
    "feature_fraction": 0.4,
    "max_bin": 63,
}
_ID_CATBOOST = {"one_hot_max_size": 2, "rsm": 1, "rounds": 200, "learning_rate": 0.15}
_LOG = {"log_target": True}
_GAUSSIAN = {"iterations": 15}
_LARGE_GAUSSIAN = _GAUSSIAN | {"cell_rows": 1500}
_WIDE_MLP = {"width": 192, "decay": 1.0, "sparsity": 2e-5, "learning_rate": 0.02}
_LARGE_MLP = {"members": 1, "learning_rate": 0.025, "decay": 0.08}
_BOOSTED = _ENCODED | {
    "num_leaves": 32,
    "min_data_in_leaf": 30,
    "feature_fraction": 0.4,
    "bagging_freq": 0,
}
_FROM_NETWORK = {"start_from": "mlp-small"}

_SMALL_TABLE_SPECS = [
    create_candidate("lightgbm-quick", "lightgbm", "plain", 0.25, {"learning_rate": 0.15}),
    create_candidate("lightgbm-random", "lightgbm", "rich", 0.9, _RANDOM | {"learning_rate": 0.06}),
    create_candidate("splines-rich", "splines", "rich", 0.15),
    create_candidate("gaussian-process-log", "gaussian-process", "plain", 1.8, _GAUSSIAN, _LOG),
    create_candidate("catboost-rich", "catboost", "rich", 0.9, _CATBOOST | {"rsm": 0.3}),
    create_candidate("mlp-encoded", "mlp", "encoded", 1.2),
    create_candidate("gaussian-process-plain", "gaussian-process", "plain", 1.8, _GAUSSIAN),
    create_candidate("kernel-rich", "kernel", "rich", 0.5),
    create_candidate("gaussian-process-rich", "gaussian-process", "rich", 2, _GAUSSIAN),
    create_candidate("xgboost-stumps", "xgboost", "numbers", 0.4, _STUMPS),
    create_candidate("xgboost-encoded", "xgboost", "encoded", 0.6),
    create_candidate("mlp-wide", "mlp", "encoded", 2, _WIDE_MLP),
    create_candidate("lightgbm-log", "lightgbm", "rich", 0.6, _ENCODED, _LOG),
    create_candidate("catboost-encoded", "catboost", "encoded", 0.9, _CATBOOST),
    create_candidate("lightgbm-full", "lightgbm", "full", 1, _RANDOM | {"learning_rate": 0.06}),
    create_candidate("mlp-rich", "mlp", "rich", 1.3),
    create_candidate("xgboost-deep", "xgboost", "derived", 0.9, _DEEP | {"reg_lambda": 1}),
    create_candidate(
        "lightgbm-rich", "lightgbm", "rich", 0.6, _ENCODED | {"feature_fraction": 0.4}
    ),
    create_candidate(
        "xgboost-rich", "xgboost", "rich", 1.0, {"colsample_bytree": 0.4, "max_depth": 5}
    ),
    create_candidate("extra-trees-rich", "extra-trees", "rich", 0.7, {"n_estimators": 80}),
    create_candidate("tabicl-plain", "tabicl", "plain", 60),
    create_candidate("realmlp-encoded", "realmlp", "encoded", 60),
    create_candidate("tabm-encoded", "tabm", "encoded", 200),
]
_LARGE_TABLE_SPECS = [
    create_candidate("gaussian-process-log", "gaussian-process", "plain", 1, _LARGE_GAUSSIAN, _LOG),
    create_candidate("mlp-derived", "mlp", "derived", 1.5, _LARGE_MLP | {"width": 128}),
    create_candidate("lightgbm-log", "lightgbm", "rich", 1.8, _ENCODED | _WIDE, _LOG),
    create_candidate("gaussian-process-plain", "gaussian-process", "plain", 1, _LARGE_GAUSSIAN),
    create_candidate("splines-rich", "splines", "rich", 0.5),
    create_candidate("lightgbm-boosted", "lightgbm", "scored", 0.25, _BOOSTED, _FROM_NETWORK),
    create_candidate("realmlp-encoded", "realmlp", "encoded", 60),
    create_candidate("tabm-encoded", "tabm", "encoded", 200),
]
_TWO_PART = {"target_transform": "two-part"}
_COX = {"target_transform": "cox"}
_AFT = {"target_transform": "aft"}
_SHALLOW = {"max_depth": 4, "colsample_bytree": 0.4, "min_child_weight": 10}
_FEW_LEAVES = _ENCODED | {
    "num_leaves": 12,
    "min_data_in_leaf": 30,
    "feature_fraction": 0.3,
    "learning_rate": 0.08,
    "bagging_freq": 0,
}
_SMALL_MLP = _LARGE_MLP | {"width": 64, "depth": 2, "knots": 4}
_TWO_PART_SPECS = [
    create_candidate("lightgbm-two-part", "lightgbm", "plain", 0.6, _FEW_LEAVES, _TWO_PART),
    create_candidate("splines-two-part", "splines", "plain", 0.2, {}, _TWO_PART),
    create_candidate(
        "catboost-two-part", "catboost", "plain", 1.2, _CATBOOST | {"rsm": 0.3}, _TWO_PART
    ),
    create_candidate("mlp-two-part", "mlp", "plain", 0.6, _SMALL_MLP, _TWO_PART),
]
_LIKELIHOOD_SPECS = [
    create_candidate("catboost-aft", "catboost", "plain", 1.2, _CATBOOST | {"rsm": 0.3}, _AFT),
    create_candidate("xgboost-cox", "xgboost", "plain", 0.6, _SHALLOW, _COX),
    create_candidate("xgboost-aft", "xgboost", "plain", 0.7, _SHALLOW, _AFT),
]
_BINNED = {"target_transform": "binned"}
_BINNED_MLP_SPEC = create_candidate("mlp-binned", "mlp", "plain", 0.8, _LARGE_MLP, _BINNED)
_BINNED_BOOSTER_SPEC = create_candidate(
    "lightgbm-binned", "lightgbm", "values", 0.6, _FEW_LEAVES | {"feature_fraction": 0.5}, _BINNED
)
_RIDGE_SPEC = create_candidate("ridge-plain", "ridge", "plain", 0.03)
_KERNEL_SPEC = create_candidate("kernel-plain", "kernel", "plain", 0.4)
_DIVERSITY_SPECS = [
    create_candidate("extra-trees-plain", "extra-trees", "plain", 0.8, _UNPRUNED_FOREST),
    create_candidate("svm-plain", "svm", "plain", 1.5),
]
_MANY_OUTPUT_SPECS = [
    _RIDGE_SPEC,
    _KERNEL_SPEC,
    create_candidate("logistic-plain", "logistic", "plain", 0.08),
    create_candidate("mlp-plain", "mlp", "plain", 0.9),
    create_candidate("splines-plain", "splines", "plain", 0.15),
]
_TEXT_SPECS = [
    create_candidate("sparse-linear-ngrams", "sparse-linear", "ngrams", 0.1),
    create_candidate(
        "sparse-linear-unweighted-ngrams", "sparse-linear", "ngrams", 0.1, _UNWEIGHTED
    ),
]
_EMBEDDING_SPECS = [
    create_candidate("ridge-embedded", "ridge", "embedded", 0.03),
    create_candidate("kernel-embedded", "kernel", "embedded", 0.15),
    create_candidate("mlp-embedded", "mlp", "embedded", 0.3),
]
_ID_CATBOOST_SPEC = create_candidate("catboost-ids", "catboost", "ids", 3, _ID_CATBOOST)
_ID_SPECS = [
    create_candidate("lightgbm-ids-pairs", "lightgbm", "ids-pairs", 1.2, _ID_LIGHTGBM),
    create_candidate("mlp-ids-pairs", "mlp", "ids-pairs", 1.5),
    _ID_CATBOOST_SPEC,
    create_candidate("sparse-linear-ids", "sparse-linear", "ids", 1, {"cross_order": 3}),
]


def list_candidate_specs(competition: Competition, profile: TableProfile) -> list[Candidate]:
    """Return the portfolio for `competition`. The first entry is the cheapest that suits it."""
    portfolios = {
        "tabular": _list_tabular_specs,
        "forecast": _list_forecast_specs,
        "survival": _list_survival_specs,
    }
    specs = portfolios[competition.evaluator.targets[0].portfolio](competition, profile)
    first_specs = {spec.name: spec for spec in reversed(specs)}
    specs = [first_specs[name] for name in dict.fromkeys(spec.name for spec in specs)]
    reasons = {spec.model: MODELS[spec.model].get_unavailable_reason() for spec in specs}
    for model, reason in reasons.items():
        if reason and not MODELS[model].extra:
            logger.info("The search omits %s: %s.", model, reason)
    refit = REFIT_WEIGHT if profile.is_refitted else False
    return [replace(spec, refit=refit) for spec in specs if not reasons[spec.model]]


def _list_forecast_specs(competition: Competition, profile: TableProfile) -> list[Candidate]:
    table_cost = estimate_relative_cost(profile.row_count, profile.column_count)
    candidates = list_forecast_candidates(competition.evaluator.targets[0], table_cost)
    return [
        create_candidate(feature_set="plain", **candidate._asdict()) for candidate in candidates
    ]


def _list_tabular_specs(competition: Competition, profile: TableProfile) -> list[Candidate]:
    specs = list(_SMALL_TABLE_SPECS)
    is_large = len(competition.train_ids) >= LARGE_TABLE_ROWS
    if is_large:
        key = "several outputs" if profile.output_count > 1 else "one output"
        learned = [
            create_candidate(**entry) for entry in json.loads(PORTFOLIO_FILE.read_bytes())[key]
        ]
        others = specs[1:] if profile.row_count < MAX_LOCAL_MODEL_ROWS else []
        specs = [
            *learned[:LEADING_COUNT],
            *_interleave(learned[LEADING_COUNT:], [*_LARGE_TABLE_SPECS, *others]),
        ]
    if not _has_skewed_targets(competition):
        specs = [spec for spec in specs if not spec.log_target]
    if competition.cv_plan.fold_count < MIN_NESTED_FOLDS:
        specs = [spec for spec in specs if not spec.base_names]
    if len(competition.original_y):
        booster = next(spec for spec in specs[1:] if spec.model == "lightgbm")
        specs.insert(
            2, replace(booster, name="lightgbm-original", features=FEATURE_SETS["original"])
        )
    if all("binned" in task.target_transforms for task in competition.evaluator.targets):
        specs.insert(LEADING_COUNT + 1, _BINNED_MLP_SPEC)
        if len(np.unique(competition.evaluator.y)) < MIN_MANY_OUTPUTS:
            specs.insert(LEADING_COUNT - 2, _BINNED_BOOSTER_SPEC)
    if profile.row_count <= MAX_KERNEL_ROWS:
        specs.insert(3, _KERNEL_SPEC)
        specs[SECONDARY_RANK:SECONDARY_RANK] = _DIVERSITY_SPECS
    if profile.column_count < MIN_WIDE_COLUMNS and (id_columns := find_id_columns(competition)):
        if len(id_columns) >= MIN_ID_COLUMN_FRACTION * profile.column_count:
            specs[1:1] = _ID_SPECS
        else:
            specs.insert(SECONDARY_RANK, _ID_CATBOOST_SPEC)
    if profile.output_count >= MIN_MANY_OUTPUTS and is_large:
        specs[LEADING_COUNT:LEADING_COUNT] = _MANY_OUTPUT_SPECS
        specs.insert(0, next(spec for spec in specs if spec.model == "mlp"))
    elif profile.output_count >= MIN_MANY_OUTPUTS:
        specs[:0] = _MANY_OUTPUT_SPECS
    if profile.column_count >= max(MIN_WIDE_COLUMNS, profile.row_count / MAX_WIDE_ROWS_PER_COLUMN):
        # One model for a few informative columns, and one for many weak ones.
        penalty = {"alpha": profile.column_count}
        specs[:0] = [
            subsample(_RIDGE_SPEC, None, SCREENED_COLUMNS),
            create_candidate("logistic-regularized", "logistic", "plain", 0.03, penalty),
        ]
    if profile.character_count:
        embedding_specs = [] if TextEmbeddings.get_unavailable_reason() else _EMBEDDING_SPECS
        # A word is taken to tell as much as a column.
        word_count = profile.character_count / CHARACTERS_PER_WORD / len(competition.table)
        rank = 0 if word_count >= competition.table.shape[1] else TEXTLESS_COUNT
        scored_specs = map(_add_text_scores, specs[rank:])
        specs = [*specs[:rank], *_TEXT_SPECS, *embedding_specs, *scored_specs]
    return specs


def _interleave(*lists: list[Candidate]) -> list[Candidate]:
    return [spec for specs in zip_longest(*lists) for spec in specs if spec]


def _list_survival_specs(competition: Competition, profile: TableProfile) -> list[Candidate]:
    """Alternate the tabular candidates, which fit a risk score, with those of other transforms."""
    first, *specs = _list_tabular_specs(competition, profile)
    censored_fraction = 1 - competition.label_columns[EVENT_COLUMN].mean()
    transformed = _TWO_PART_SPECS if censored_fraction >= MIN_CENSORED_FRACTION else []
    transformed = transformed + _LIKELIHOOD_SPECS
    if profile.character_count:
        transformed = list(map(_add_text_scores, transformed))
    return [first, *_interleave(transformed, specs)]


def _has_skewed_targets(competition: Competition) -> bool:
    evaluator = competition.evaluator
    if evaluator.metric.is_logarithmic or np.nanmin(evaluator.y) < 0:
        return False
    return any(task.is_skewed(y) for task, y in zip(evaluator.targets, evaluator.y.T, strict=True))


def _add_text_scores(spec: Candidate) -> Candidate:
    return replace_features(spec, Features(spec.features, FEATURE_SETS["text"]))
