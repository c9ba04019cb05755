"""Order the candidates for large tables by their measured gain per second.

    python benchmarks/portfolio.py WORKSPACE [WORKSPACE ...]

Every candidate of the pool is fitted on the first fold of every workspace. Its predictions and
times are kept there, in portfolio.joblib. The order is chosen greedily, separately for tables with
one output and with several, and is written to oofkit/search/portfolio.json. The printed regrets
are those of each table under the order that the other tables give, and under random orders.
"""

import json
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import joblib
import numpy as np

import oofkit
from oofkit.search.costs import TableProfile
from oofkit.search.portfolio import PORTFOLIO_FILE
from oofkit.search.variants import create_candidate, get_feature_set
from oofkit.training.dataset import build_dataset
from oofkit.training.tasks import configure_libraries, encode_fold, fit_fold

FOLD_SECONDS = 3
BLEND_WEIGHTS = (0, 0.15, 0.3, 0.5, 0.75, 1)
INITIAL_REGRET = 3  # Without a model. The median candidate has 1, and the blend of all has 0.
BUDGETS = (2, 4, 8)  # In multiples of the median candidate's time.
OVERHEAD_COST = 0.3  # In the same unit: predicting test, and storing and ensembling a record.
MAX_CANDIDATES = 18  # A search that has exhausted these goes on to mutate the best.
FIRST_MODEL = "lightgbm"  # It loses the least under a short time limit.

FAST = {"categories": 8, "bagging_freq": 0, "bin_construct_sample_cnt": 20_000}
SHALLOW = FAST | {"num_leaves": 12, "min_data_in_leaf": 30, "learning_rate": 0.06}
MEDIUM = FAST | {"num_leaves": 32, "min_data_in_leaf": 30, "feature_fraction": 0.4}
PENALIZED = MEDIUM | {"lambda_l2": 15}
RANDOM = FAST | {"extra_trees": True, "num_leaves": 96, "min_data_in_leaf": 10}
DEPTHWISE = {"max_depth": 5, "subsample": 1, "colsample_bytree": 0.5, "learning_rate": 0.06}
DEEP = {"max_depth": 9, "colsample_bytree": 0.8, "colsample_bynode": 0.5, "min_child_weight": 1}
CATBOOST = {"categories": 64, "rsm": 0.3}
NETWORK = {"members": 1, "learning_rate": 0.025, "decay": 0.08}
SMALL_NETWORK = NETWORK | {"width": 64, "depth": 2, "knots": 4}
POOL = {
    name: create_candidate(name, name.partition("-")[0], feature_set, 1, params)
    for name, feature_set, params in (
        ("lightgbm-plain", "plain", MEDIUM | {"categories": 64, "feature_fraction": 0.5}),
        ("lightgbm-values", "values", PENALIZED | {"feature_fraction": 0.5}),
        ("lightgbm-additive", "additive", PENALIZED),
        ("lightgbm-deep", "values", PENALIZED | {"num_leaves": 128, "feature_fraction": 0.7}),
        ("xgboost-additive", "additive", DEPTHWISE | {"max_depth": 4, "reg_lambda": 10}),
        ("catboost-additive", "additive", CATBOOST),
        ("mlp-values", "values", SMALL_NETWORK | {"width": 96, "knots": 12}),
        ("ridge-values", "values", {}),
        ("lightgbm-shallow", "encoded", SHALLOW),
        ("lightgbm-crossed", "crossed", MEDIUM),
        ("lightgbm-digits", "digits", MEDIUM),
        ("lightgbm-random", "rich", RANDOM),
        (
            "lightgbm-random-encoded",
            "encoded",
            RANDOM | {"num_leaves": 48, "feature_fraction": 0.7},
        ),
        ("lightgbm-scored", "scored", MEDIUM),
        ("lightgbm-full", "full", RANDOM),
        ("xgboost-scored", "scored", DEPTHWISE | {"max_depth": 6, "min_child_weight": 10}),
        ("xgboost-paired", "paired", DEPTHWISE | {"colsample_bytree": 0.25}),
        ("catboost-full", "full", CATBOOST),
        ("xgboost-encoded", "encoded", DEPTHWISE),
        ("xgboost-digits", "digits", DEPTHWISE),
        ("xgboost-deep", "derived", DEEP),
        ("catboost-rich", "rich", CATBOOST),
        ("catboost-encoded", "encoded", CATBOOST | {"rsm": 0.5}),
        ("mlp-small", "plain", SMALL_NETWORK),
        ("mlp-encoded", "encoded", NETWORK),
        ("mlp-digits", "digits", NETWORK),
        ("ridge-digits", "digits", {}),
    )
}


class Table:
    """The pool's predictions and times on one fold of a workspace."""

    def __init__(self, directory: Path) -> None:
        self.competition = oofkit.Workspace(directory).competition
        self.profile = TableProfile.from_competition(self.competition)
        self.split = next(iter(self.competition.cv_plan))
        path = directory / "portfolio.joblib"
        self.results, self.encoder_seconds = joblib.load(path) if path.exists() else ({}, {})
        if missing_names := [name for name in POOL if name not in self.results]:
            self.fit_candidates(missing_names)
            joblib.dump((self.results, self.encoder_seconds), path)
        self.blend_candidates = cache(self.blend_candidates)
        losses = {name: self.blend_candidates((name,))[0] for name in POOL}
        self.best_loss = self.blend_candidates(tuple(sorted(losses, key=losses.get)))[0]
        self.median_loss = np.median(list(losses.values()))
        self.median_seconds = np.median([self.results[name][1] for name in POOL])

    def fit_candidates(self, names: list[str]) -> None:
        dataset = build_dataset(self.competition, oofkit.Features(), keeps_frame=False)
        encodings = {}
        with configure_libraries():
            for name in names:
                candidate = replace(POOL[name], seconds=FOLD_SECONDS)
                encoders = candidate.feature_steps.encoders
                for encoder in set(encoders) - encodings.keys():
                    start_time = time.monotonic()
                    encodings[encoder] = encode_fold(
                        dataset, self.split, oofkit.Features(), encoder, with_test=False
                    )
                    self.encoder_seconds[repr(encoder)] = time.monotonic() - start_time
                encoded = [encodings[encoder] for encoder in encoders]
                result = fit_fold(dataset, self.split, candidate, encoded, with_test=False)
                self.results[name] = result.validation_predictions, result.seconds

    def blend_candidates(self, names: tuple[str, ...]) -> tuple[float, np.ndarray]:
        """Return the loss and the predictions after mixing in each of `names` in turn."""
        added = self.results[names[-1]][0]
        blends = [added]
        if len(names) > 1:
            current = self.blend_candidates(names[:-1])[1]
            blends = [current + weight * (added - current) for weight in BLEND_WEIGHTS]
        evaluator = self.competition.evaluator
        losses = [-evaluator.score_split(self.split, blend) for blend in blends]
        return min(losses), blends[np.argmin(losses)].astype(np.float32)

    def compute_regret(self, names: tuple[str, ...]) -> float:
        if not names:
            return INITIAL_REGRET
        excess = self.blend_candidates(names)[0] - self.best_loss
        return min(excess / (self.median_loss - self.best_loss), INITIAL_REGRET)

    def compute_cost(self, names: tuple[str, ...]) -> float:
        encoders = {repr(encoder) for name in names for encoder in POOL[name].features.encoders}
        seconds = sum(self.results[name][1] for name in names)
        seconds += sum(map(self.encoder_seconds.get, encoders))
        return seconds / self.median_seconds + OVERHEAD_COST * len(names)

    def evaluate_order(self, order: tuple[str, ...]) -> list[float]:
        """Return the regret in each of `BUDGETS`. Like a search, it skips what does not fit."""
        regrets = []
        for budget in BUDGETS:
            names: tuple[str, ...] = ()
            for name in order:
                if self.compute_cost((*names, name)) <= budget:
                    names = (*names, name)
            regrets.append(self.compute_regret(names))
        return regrets


def choose_order(tables: list[Table], max_count: int = MAX_CANDIDATES) -> tuple[str, ...]:
    """Start with the best booster for a short time, and add what has the most gain per second."""
    boosters = [(name,) for name in POOL if POOL[name].model == FIRST_MODEL]
    order = min(boosters, key=lambda names: sum(t.evaluate_order(names)[0] for t in tables))

    def compute_rate(name: str) -> float:
        extended = (*order, name)
        gain = sum(t.compute_regret(order) - t.compute_regret(extended) for t in tables)
        return gain / sum(t.compute_cost(extended) - t.compute_cost(order) for t in tables)

    while len(order) < max_count:
        order = (*order, max((name for name in POOL if name not in order), key=compute_rate))
    return order


def measure_relative_cost(name: str, tables: list[Table]) -> float:
    ratios = [t.results[name][1] / t.profile.estimate_fold_seconds(POOL[name]) for t in tables]
    # The time limit shortened the fits on the costliest tables, so the upper quartile is typical.
    return float(f"{np.quantile(ratios, 0.75):.2g}")


def main() -> None:
    tables = [Table(Path(argument)) for argument in sys.argv[1:]]
    rng = np.random.default_rng(0)
    portfolios = {}
    for key, has_several_outputs in {"one output": False, "several outputs": True}.items():
        group = [t for t in tables if (t.profile.output_count > 1) == has_several_outputs]
        order = choose_order(group)
        portfolios[key] = [
            {
                "name": name,
                "model": POOL[name].model,
                "feature_set": get_feature_set(POOL[name].features),
                "relative_cost": measure_relative_cost(name, group),
                "params": POOL[name].params,
            }
            for name in order
        ]
        held_out = [
            table.evaluate_order(choose_order([t for t in group if t is not table], max(BUDGETS)))
            for table in group
        ]
        shuffled = [t.evaluate_order(tuple(rng.permutation(list(POOL)))) for t in group * 5]
        print(f"{key}, {len(group)} tables: {', '.join(order)}")
        print(f"  regret at budgets {BUDGETS}, held out: {np.mean(held_out, axis=0).round(2)}")
        print(f"  in random order: {np.mean(shuffled, axis=0).round(2)}")
    lists = (
        f'"{key}": [\n' + ",\n".join(map(json.dumps, entries)) + "\n]"
        for key, entries in portfolios.items()
    )
    PORTFOLIO_FILE.write_text("{" + ",\n".join(lists) + "}\n")


if __name__ == "__main__":
    main()
