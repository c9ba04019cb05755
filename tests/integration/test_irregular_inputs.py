"""Random combinations of irregularities give the clean table's score, or an error with the cause.

OOFKIT_SEEDS=START:STOP runs other seeds.
"""

import os
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from oofkit import OofkitError, Workspace

SEEDS = range(*map(int, os.environ.get("OOFKIT_SEEDS", "0:20").split(":")))
ROW_COUNT = 800
STRUCTURES = ("independent", "duplicates", "time", "groups", "sorted")
SCORE_FUNCTIONS = {"auc": roc_auc_score, "r2": r2_score}
# Losing one feature costs more than the first tolerance, and a leak adds more than the second.
CLEAN_TOLERANCES = {"auc": 0.025, "r2": 0.08}
CV_TOLERANCES = {"auc": 0.07, "r2": 0.15}
PARAMS = {"rounds": 60, "learning_rate": 0.15}


@dataclass
class Case:
    """A competition's tables, and the edits and settings with which they are written."""

    metric: str
    train: pd.DataFrame
    test: pd.DataFrame
    sample: pd.DataFrame
    side_tables: dict  # by key column
    y_test: np.ndarray
    rng: np.random.Generator
    csv_options: dict = field(default_factory=lambda: {"train": {}, "test": {}, "sample": {}})
    text_edits: list = field(default_factory=list)
    settings: list = field(default_factory=list)
    encoding: str = "utf-8"
    accepted_errors: list = field(default_factory=list)

    def choose_item(self, *items):
        return items[self.rng.integers(len(items))]

    def map_column(self, name, function):
        for table in (self.train, self.test):
            table[name] = table[name].map(function, na_action="ignore")

    def set_cells(self, table, name, value, count=1):
        table[name] = table[name].astype(object)
        table.loc[self.rng.choice(table.index, count, replace=False), name] = value


def generate_case(metric, structure, seed):
    """Return clean tables. Six features hold the signal, and `structure` can inflate a CV score."""
    rng = np.random.default_rng(0)
    total_rows = 2 * ROW_COUNT
    shops = pd.DataFrame({"shop": range(1, 401), "area": rng.normal(size=400).round(2)})
    days = np.arange(total_rows) // 4 if structure == "time" else rng.integers(0, 400, total_rows)
    table = pd.DataFrame(
        {
            "price": rng.normal(50, 10, total_rows).round(2),
            "distance": rng.integers(100, 5000, total_rows),
            "member": rng.random(total_rows) < 0.5,
            "day": pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D"),
            "born": pd.Timestamp("1950")
            + pd.to_timedelta(rng.integers(0, 18_000, total_rows), "D"),
            "shop": rng.choice(shops.shop, total_rows),
            "title": rng.choice(["oak chair", "café table", "red lamp"], total_rows),
        }
    )
    components = table.price, table.distance, table.member, table.day.dt.day_of_week > 3
    components += table.born.dt.year, shops.area[table.shop - 1]
    signal = sum(np.asarray((c - c.mean()) / c.std()) for c in components)
    # Rows that share a noise value must not be split between training and validation.
    has_shared_noise = structure in ("time", "groups")
    noise_ids = np.arange(total_rows) // (16 if has_shared_noise else 1)
    y = signal + 1.5 * rng.choice([-1, 1], total_rows)[noise_ids]
    table["y"] = (y > 0).astype(int) if metric == "auc" else y.round(3)
    if structure == "groups":
        table["customer"] = [f"c{code}" for code in rng.permutation(total_rows)[noise_ids]]
    train = table[:ROW_COUNT]
    if structure == "duplicates":
        train = pd.concat([train] * 3).sample(frac=1, random_state=0)
    elif structure == "sorted":
        train = train.sort_values("y")
    table = pd.concat([train, table[ROW_COUNT:]], ignore_index=True)
    table.insert(0, "id", table.index + 1)
    test = table[len(train) :].reset_index(drop=True)
    return Case(
        metric=metric,
        train=table[: len(train)].copy(),
        test=test.drop(columns="y"),
        sample=test[["id"]].assign(y=0),
        side_tables={"shop": shops},
        y_test=test.y.to_numpy(),
        rng=np.random.default_rng(seed),
    )


def format_dates(case):
    date_format = case.choose_item("%d%b%Y", "%Y%m%d", "%d/%m/%Y", "%b %d, %Y", "%FT00:30+02:00")
    case.map_column("day", lambda day: day.strftime(date_format))


def add_invalid_date(case):
    value = case.choose_item("0000-00-00", "9999-12-31", "2021-02-30", None)
    case.set_cells(case.choose_item(case.train, case.test), "day", value)


def abbreviate_years(case):
    case.map_column("born", lambda day: day.strftime("%d-%m-%y"))


def add_invalid_numbers(case):
    value = case.choose_item("unknown", "<0.01", "#NAME?")
    case.set_cells(case.choose_item(case.train, case.test), "price", value, case.choose_item(1, 5))


def add_units(case):
    case.map_column("distance", case.choose_item("{:,} km", "${:,}", "{}m").format)


def respell_booleans(case):
    table = case.choose_item(case.train, case.test)
    words = case.choose_item(("No", "Yes"), ("n", "y"), (0, 1))
    table["member"] = table.member.map(dict(zip((False, True), words, strict=True)))


def lengthen_keys(case):
    base = case.choose_item(1_700_000_000_000_000_000, 2**63)
    case.map_column("shop", lambda key: str(base + key))
    shops = case.side_tables["shop"]
    shops["shop"] = shops.shop.map(lambda key: str(base + key))
    case.set_cells(case.train, "shop", None)


def add_row_counter(case):
    template = case.choose_item("{}", "row_{}", "R{:05}")
    for table in (case.train, case.test):
        table["entry"] = table["id"].map(template.format)


def add_train_only_column(case):
    case.train["outcome"] = case.train.y
    case.test["outcome"] = None
    case.accepted_errors.append("could be y or outcome")


def add_train_only_side_table(case):
    case.side_tables["id"] = case.train[["id"]].assign(grade=case.train.y)


def add_empty_target_to_test(case):
    case.test["y"] = None


def respell_labels(case):
    if case.metric == "auc":
        negative, positive = case.choose_item(("no", "yes"), ("retained", "churned"), ("0.", "1."))
        case.train["y"] = np.where(case.train.y, positive, negative)
        if positive == "churned":
            case.sample = case.sample.rename(columns={"y": positive})
        elif positive == "yes":
            case.train.loc[case.train.y.eq("yes").idxmax(), "y"] = "Yes"


def remove_labels(case):
    case.set_cells(case.train, "y", case.choose_item(None, "NA"), 8)


def add_third_label(case):
    case.set_cells(case.train, "y", "disputed", 3)
    case.accepted_errors.append("disputed")


def repeat_feature_in_sample(case):
    case.sample.insert(1, "title", case.test.title)


def shuffle_test(case):
    case.test = case.test.sample(frac=1, random_state=case.rng)


def rename_sample_id(case):
    case.sample = case.sample.rename(columns={"id": case.choose_item("RowKey", "")})


def use_decimal_commas(case):
    case.csv_options[case.choose_item("train", "test")] |= {"sep": ";", "decimal": ","}


def add_row_names(case):
    case.csv_options["train"] |= {"index": True, "index_label": case.choose_item(False, None)}


def add_stray_quotes(case):
    count = case.choose_item(1, 2)
    case.text_edits.append(lambda text: text.replace("red lamp", '"red lamp', count))


def add_nul_byte(case):
    case.text_edits.append(lambda text: text.replace("oak chair", "oak\0chair", 1))


def add_title_and_footer(case):
    case.text_edits.append(lambda text: f"Export of 3 May\n\n{text}\nSource: our records\n")


def change_encoding(case):
    case.encoding = "cp1252"
    if case.choose_item(True, True, False):
        case.settings.append('encoding = "cp1252"')
    else:
        case.accepted_errors.append("not UTF-8")


# In the order in which they are applied, with the probability of each.
IRREGULARITIES = {
    **dict.fromkeys((format_dates, add_invalid_date, abbreviate_years, add_invalid_numbers), 0.4),
    **dict.fromkeys((add_units, respell_booleans, lengthen_keys, add_row_counter), 0.4),
    **dict.fromkeys((add_train_only_column, add_train_only_side_table), 0.2),
    **dict.fromkeys((add_empty_target_to_test, respell_labels, remove_labels), 0.3),
    add_third_label: 0.05,
    **dict.fromkeys((repeat_feature_in_sample, shuffle_test, rename_sample_id), 0.25),
    **dict.fromkeys((use_decimal_commas, add_row_names, add_stray_quotes, add_nul_byte), 0.25),
    **dict.fromkeys((add_title_and_footer, change_encoding), 0.15),
}


def run_case(case):
    """Return the cross-validated score and the test score."""
    directory = Path(mkdtemp(dir="."))
    for key, table in case.side_tables.items():
        table.to_csv(directory / f"by_{key}.csv", index=False)
    joins = ", ".join(f'{{ file = "by_{key}.csv", on = "{key}" }}' for key in case.side_tables)
    for name, options in case.csv_options.items():
        text = getattr(case, name).to_csv(**{"index": False} | options)
        for edit_text in case.text_edits if name == "train" else ():
            text = edit_text(text)
        (directory / f"{name}.csv").write_text(text, case.encoding)
    workspace = Workspace.create(directory, f"{directory}-ws", metric=case.metric)
    with (workspace.path / "competition.toml").open("a") as file:
        file.write("\n".join([f"join = [{joins}]", *case.settings]))
    print(*workspace.competition.summary, sep="\n")
    cv_score = workspace.train("lightgbm", params=PARAMS).score
    submission = pd.read_csv(workspace.path / "submission.csv")
    np.testing.assert_array_equal(submission.iloc[:, :-1], case.sample.iloc[:, :-1])
    return cv_score, SCORE_FUNCTIONS[case.metric](case.y_test, submission.iloc[:, -1])


@cache
def compute_clean_score(metric, structure):
    return run_case(generate_case(metric, structure, seed=0))[1]


@pytest.mark.parametrize("seed", SEEDS)
def test_train_with_random_irregularities_matches_clean_score_or_names_the_cause(seed):
    metric = list(SCORE_FUNCTIONS)[seed % len(SCORE_FUNCTIONS)]
    structure = STRUCTURES[seed % len(STRUCTURES)]
    case = generate_case(metric, structure, seed)
    applied = [edit for edit, rate in IRREGULARITIES.items() if case.rng.random() < rate]
    for apply_irregularity in applied:
        apply_irregularity(case)
    print(metric, structure, *(function.__name__ for function in applied))
    try:
        cv_score, test_score = run_case(case)
    except OofkitError as error:
        assert any(re.search(cause, str(error)) for cause in case.accepted_errors), error
        return
    assert test_score >= compute_clean_score(metric, structure) - CLEAN_TOLERANCES[metric]
    assert cv_score == pytest.approx(test_score, abs=CV_TOLERANCES[metric])
