"""A record's predictions as another model's features or base margin."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    QUICK_PARAMS,
    create_workspace,
    get_leaderboard_names,
    make_tables,
    make_workspace,
)

import oofkit
from oofkit import Candidate, OofkitError
from oofkit.ensembles import Blend
from oofkit.evaluation import CVPlan
from oofkit.features import TargetEncoding

BASE = Candidate("ridge", "base", features=TargetEncoding())
DEPENDENTS = [
    Candidate("ridge", "stacked", meta_features="base", refit=0.5),
    Candidate("lightgbm", "boosted", params=QUICK_PARAMS, start_from="base"),
]


def test_train_after_relabeling_a_fold_keeps_its_predictions():
    workspace = make_workspace("regression")
    folds = workspace.competition.folds
    (stored_folds,) = [np.load(path) for path in workspace.path.glob("folds/*.npy")]
    workspace.train_all([*DEPENDENTS, BASE])
    before = {c.name: workspace.predictions(c.name).oof for c in DEPENDENTS}
    train = make_tables("regression")[0]
    train.loc[folds == 1, "y"] = train.y[folds == 1].to_numpy()[::-1]
    train.to_csv(workspace.path / "data" / "train.csv", index=False)
    assert workspace.competition.folds is not folds
    for path in workspace.path.glob("folds/*.npy"):
        np.save(path, stored_folds)
    workspace.train_all([*DEPENDENTS, BASE])
    for name, oof in before.items():
        is_equal = workspace.predictions(name).oof[:, 0] == oof[:, 0]
        assert is_equal[folds == 1].all()
        assert not is_equal[folds != 1].any()


@pytest.mark.parametrize("seed", range(20))
def test_nested_splits_of_any_plan_use_only_the_training_rows(seed):
    rng = np.random.default_rng(seed)
    times = np.sort(rng.integers(0, 40, 200))
    if seed % 2:
        plan = CVPlan(np.maximum(times // 5 - 4, -1)[None], times=times, gap=seed % 3)
    else:
        plan = CVPlan(rng.integers(0, 4, (2, 200)))
    rows_by_label = {}
    for split in (*plan, plan.refit_split):
        has_prediction = plan.oof_mask & (plan.is_time_ordered or split.is_refit)
        for nested in plan.list_nested_splits(split):
            assert np.isin(nested.train_indices, split.train_indices).all()
            assert not np.isin(nested.train_indices, nested.validation_indices).any()
            rows = nested.train_indices.tolist()
            assert rows_by_label.setdefault(nested.label, rows) == rows
            assert nested.label not in {outer.label for outer in plan}
            has_prediction[nested.validation_indices] = True
        assert has_prediction[split.train_indices].all()


@pytest.mark.parametrize(
    ("task", "metric"), [("multiclass", "logloss"), ("several", "logloss"), ("regression", "rmsle")]
)
def test_solution_of_dependent_models_gives_their_test_predictions(task, metric):
    tables = make_tables(task)
    workspace = create_workspace(tables, metric)
    barely_boosted = Candidate(
        "xgboost", "same", params={"rounds": 1, "eta": 1e-6}, start_from="base"
    )
    base, _, same = workspace.train_all([BASE, DEPENDENTS[0], barely_boosted])
    assert same.score == pytest.approx(base.score, rel=1e-3)
    workspace.ensemble(Blend(), ["stacked", "same"], name="both")
    workspace.pick("both")
    workspace.export_solution("solution")
    predictions = oofkit.load_solution("solution").predict(tables[1])
    expected = workspace.predictions("both").test
    np.testing.assert_allclose(np.sort(predictions.iloc[:, 1:]), np.sort(expected), rtol=1e-4)


def test_train_under_time_folds_reads_a_model_of_an_auxiliary_target():
    train, test, sample = make_tables("regression")
    train["clean"] = 2 * train.a - train.b
    train, test = (table.assign(day=table.id // 4) for table in (train, test))
    settings = 'auxiliary = ["clean"]\n[folds]\nkind = "time"\ncolumn = "day"\n'
    workspace = create_workspace((train, test, sample), "rmse", settings=settings)
    workspace.train("ridge", name="base", auxiliary_target="clean")
    result = workspace.train(
        "ridge", features=lambda table: table[["colour"]], meta_features="base"
    )
    assert result.score < 0.9


def test_train_after_retraining_the_base_is_stale_and_then_retrained():
    workspace = make_workspace("regression")
    workspace.train_all([BASE, DEPENDENTS[0]])
    key = workspace.train(DEPENDENTS[0]).record.key
    workspace.train("knn", name="base")
    assert get_leaderboard_names(workspace) == {"base"}
    assert workspace.train(DEPENDENTS[0]).record.key != key


def test_train_with_an_unusable_base_names_the_cause():
    workspace = make_workspace("regression")
    workspace.train_all([BASE, DEPENDENTS[0]])
    for options, message in [
        ({"start_from": "bas"}, "Did you mean 'base'"),
        ({"start_from": "stacked"}, "reads no record itself"),
        ({"start_from": "base", "log_target": True}, "unchanged target"),
        ({"meta_features": "base", "pseudo_labels": True}, "every fold's labels"),
    ]:
        with pytest.raises(OofkitError, match=message):
            workspace.train("lightgbm", **options)


def test_dependent_of_a_time_limited_base_can_be_ablated_refitted_and_exported():
    tables = make_tables("regression")
    workspace = create_workspace(tables, "rmse", settings="[folds]\ncount = 3\nrepeats = 2\n")
    base = workspace.train("lightgbm", name="base", seconds=5, params={"learning_rate": 0.3})
    workspace.train(DEPENDENTS[0])
    (effect,) = workspace.ablate("stacked", ["a"])
    assert effect.score.value < 1.1 * base.score < 2  # The signal in `a` has a deviation of 2.
    workspace._context.store.remove_models(["base", "stacked"])
    predictions = workspace.predict(tables[1], name="stacked")
    np.testing.assert_allclose(predictions.y, workspace.predictions("stacked").test[:, 0], 1e-5)
    workspace.export_reproduction("reproduction", "stacked")
    assert "| base | lightgbm |" in Path("reproduction/README.md").read_text()
