"""Inferred and declared fold strategies."""

import numpy as np
import pandas as pd
import pytest
from helpers import create_workspace, make_tables, make_workspace
from panels import get_panel
from sklearn.model_selection import StratifiedKFold

from oofkit import OofkitError, Workspace

ROWS = np.arange(400)
DATES = pd.Series(pd.date_range("2020-01-01", periods=400))


def load_with_column(name, values, settings="", task="binary"):
    train, test, sample = make_tables(task)
    values = np.asarray(values)
    tables = train.assign(**{name: values[:300]}), test.assign(**{name: values[300:]}), sample
    return create_workspace(
        tables, "auc" if task == "binary" else "rmse", settings=settings
    ).competition


def load_with_fold_file(table, settings='folds = { file = "team.csv" }\n'):
    workspace = create_workspace(make_tables(), "auc", settings=settings)
    table.to_csv(workspace.path / "data" / "team.csv", index=False)
    return workspace.competition


def test_folds_by_default_equal_scikit_learns():
    competition = make_workspace().competition
    splitter = StratifiedKFold(5, shuffle=True, random_state=42)
    for fold, (_, indices) in enumerate(splitter.split(competition.y, competition.y)):
        assert (competition.folds[indices] == fold).all()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", ROWS * 77),
        ("x", np.sort(np.random.default_rng(0).random(400))),
        ("day", ROWS),
        ("x", DATES.mask(ROWS == 300, DATES[290])),
        ("x", DATES.mask(ROWS == 7, pd.Timestamp("2150-01-01"))),
        ("x", DATES.mask(ROWS % 100 == 50)),
        ("x", DATES.dt.strftime("%G-W%V")),
        ("era", [f"era{row // 10}" for row in ROWS]),
    ],
)
def test_folds_with_later_test_follow_time(name, values):
    competition = load_with_column(name, values)
    assert competition.settings.folds.column == name
    assert competition.cv_plan.is_time_ordered
    assert competition.folds[299] == 4
    assert get_panel(competition) is None


@pytest.mark.parametrize("test_count", [4, 30])
def test_folds_with_sparse_column_that_is_denser_in_test_are_shuffled(test_count):
    values = np.zeros(400, int)
    values[[5, 90, 170, 260]] = [1, 2, 3, 4]
    values[300 : 300 + test_count] = np.arange(test_count) % 4 + 1
    assert load_with_column("images", values).settings.folds.kind == "stratified"


def test_folds_with_one_period_in_both_files_follow_time():
    assert load_with_column("year", 2015 + ROWS // 70).settings.folds.kind == "time"


def test_folds_with_missing_times_never_train_on_those_rows():
    competition = load_with_column("date", DATES.mask(ROWS == 20))
    for split in competition.cv_plan:
        assert 20 not in {*split.train_indices, *split.validation_indices}


def test_folds_with_repeated_later_values_follow_time_only_under_drift():
    train, test, sample = make_tables("regression")
    train, test = (table.assign(block=table.id // 5) for table in (train, test))
    drifting = train.assign(y=train.y + 9 * np.sin(train.block / 6))
    assert (
        create_workspace((train, test, sample), "rmse").competition.settings.folds.kind == "group"
    )
    folds = create_workspace((drifting, test, sample), "rmse", "drift").competition.settings.folds
    assert folds.kind == "time"


@pytest.mark.parametrize("values", [np.sin(ROWS // 6), [f"u{row // 6 * 7 % 67}" for row in ROWS]])
def test_folds_with_few_shared_groups_are_grouped(values):
    values = np.array(values)
    values[-3:] = values[:3]
    competition = load_with_column("x", values)
    assert competition.settings.folds.kind == "group"
    assert pd.Series(competition.folds).groupby(values[:300]).nunique().max() == 1


@pytest.mark.parametrize("row_count", [300, 13_000])
def test_folds_with_duplicate_rows_keep_copies_together(row_count):
    train, test, sample = make_tables(row_count=row_count)
    train = pd.concat([train, train[::3].assign(id=lambda table: -1 - table.id)])
    workspace = create_workspace((train, test, sample), "auc")
    fold_counts = (
        train.assign(fold=workspace.competition.folds).groupby(["a", "b", "colour"]).fold.nunique()
    )
    assert fold_counts.max() == 1
    assert "has a copy in train" in Workspace(workspace.path).competition.summary[2]


def test_folds_with_chance_duplicates_are_shuffled():
    train, test, sample = make_tables()
    competition = create_workspace((train.round(), test.round(), sample), "auc").competition
    assert not competition.settings.folds.group_duplicates


def test_folds_with_too_few_distinct_rows_to_group_are_shuffled():
    train, test, sample = make_tables()
    train = train[["id", "y"]].assign(level=train.id % 4 * 2)
    test = test[["id"]].assign(level=test.id % 4 * 3)
    competition = create_workspace((train, test, sample), "auc").competition
    assert np.bincount(competition.folds).tolist() == [60] * 5


def test_folds_with_one_validated_class_are_refused():
    train, test, sample = make_tables()
    train = train.assign(date=DATES[:300], y=train.y.where(train.id < 100, 0))
    workspace = create_workspace((train, test.assign(date=DATES[300:].to_numpy()), sample), "auc")
    with pytest.raises(OofkitError, match="auc is undefined"):
        workspace.board()


def test_folds_stratified_by_column_balance_it():
    settings = 'folds = { kind = "stratified", column = "site" }\n'
    competition = load_with_column("site", ROWS % 30, settings)
    counts = pd.crosstab(competition.train.site // 3, competition.folds)
    assert (counts == 6).all(axis=None)


def test_folds_stratified_by_continuous_target_balance_its_quantiles():
    settings = 'folds = { kind = "stratified" }\n'
    competition = create_workspace(make_tables("regression"), "rmse", settings=settings).competition
    counts = pd.crosstab(pd.qcut(competition.y, 10), competition.folds)
    assert np.ptp(counts.to_numpy()) <= 2


def test_folds_with_gap_omit_steps_before_each_fold():
    settings = 'folds = { kind = "time", column = "date", gap = 10 }\n'
    for split in load_with_column("date", DATES, settings).cv_plan:
        assert split.validation_indices.min() - split.train_indices.max() == 11


def test_folds_with_repeats_keep_first_repeat_and_infer_kind():
    competition = create_workspace(
        make_tables(), "auc", "repeated", "folds = { repeats = 3 }\n"
    ).competition
    assert competition.settings.folds.kind == "stratified"
    assert len(np.unique(competition.cv_plan.fold_ids, axis=0)) == 3
    assert (competition.folds == make_workspace().competition.folds).all()


def test_fold_file_is_matched_by_id():
    table = pd.DataFrame({"id": ROWS[:300], "kfold": 1 + ROWS[:300] % 4, "y": 0})[::-1]
    assert (load_with_fold_file(table).folds == ROWS[:300] % 4).all()


def test_fold_file_with_several_columns_gives_repeats():
    table = pd.DataFrame({"fold_a": ROWS[:300] % 3, "fold_b": ROWS[:300] // 100})
    assert load_with_fold_file(table).cv_plan.repeat_count == 2


@pytest.mark.parametrize(
    ("table", "fields", "message"),
    [
        ({"id": ROWS[1:300], "fold": ROWS[1:300] % 4}, "", "lacks 1 ids of train, such as 0"),
        ({"fold": ROWS % 4}, "", "has 400 rows and no column id"),
        ({"id": ROWS, "fold": 0}, "", "must hold 2 to 100 folds; got 1"),
        ({"id": ROWS, "fold": ROWS % 4}, ', kind = "group", column = "colour"', "each colour"),
        ({"id": ROWS, "fold": ROWS % 4}, ', kind = "time", column = "id"', "must follow id"),
    ],
)
def test_fold_file_when_invalid_is_refused(table, fields, message):
    with pytest.raises(OofkitError, match=message):
        load_with_fold_file(pd.DataFrame(table), f'folds = {{ file = "team.csv"{fields} }}\n')


@pytest.mark.parametrize("name", ["candidate_id", "season_ticket_id", "update_no", "holiday"])
def test_folds_with_a_row_number_whose_name_holds_a_time_word_are_shuffled(name):
    train, test, _ = (table.rename(columns={"id": name}) for table in make_tables())
    competition = create_workspace((train, test, None), "auc").competition
    assert competition.settings.folds.kind == "stratified"


@pytest.mark.parametrize("kind", ["group", "time", "stratified"])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_folds_with_example_test_rows_are_inferred_from_train(kind, is_shuffled):
    train, _, _ = make_tables(row_count=600)
    if kind == "group":
        train["patient"] = [f"p{index * 37 % 101}" for index in train.id // 6]
    train = train.sample(frac=1, random_state=0) if is_shuffled else train
    if kind == "time":
        train["date"] = pd.date_range("2024-01-01", periods=200).repeat(3)
    test = train[:3].drop(columns="y").assign(id=[1000, 1001, 1002], b=np.nan)
    competition = create_workspace((train, test, None), "auc").competition
    assert competition.settings.folds.kind == kind
    assert "b" in competition.table
