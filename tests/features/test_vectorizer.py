"""The automatic conversion of columns to numbers."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import create_workspace, make_tables

from oofkit.features import Vectorizer


def make_mixed_frame(row_count=300):
    rng = np.random.default_rng(0)
    integers = rng.integers(0, 60, row_count)
    frame = pd.DataFrame(
        {
            "number": np.where(integers == 0, np.inf, rng.normal(size=row_count)),
            "shop": [f"shop{index}" for index in integers],
            "cabin": [f"{'ABC'[index % 3]}/{rng.integers(99)}/P" for index in integers],
            "review": [f"room {index} was" + " very good" * (index % 4) for index in integers],
            "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(integers * 31, "h"),
            "duration": pd.to_timedelta(integers, "m"),
            "grade": pd.cut(integers, 4),
            "flag": pd.Series(integers % 2 == 0, dtype=object),
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.05)


def get_column(matrix, name):
    return matrix.values[:, matrix.names.index(name)]


def test_vectorizer_makes_dates_compound_strings_and_text_learnable():
    train, test, sample = make_tables("regression", row_count=600)
    rng = np.random.default_rng(0)
    for table in (test, train):
        effects = pd.DataFrame(
            rng.integers(0, 2, (len(table), 3)), columns=["hour", "deck", "word"]
        )
        hours = 24 * rng.integers(0, 20, len(table)) + 12 * effects.hour
        table["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")
        table["cabin"] = [f"{'AB'[deck]}/{rng.integers(9999)}/P" for deck in effects.deck]
        table["review"] = [
            f"room {rng.integers(10**6)} was {['awful', 'lovely'][word]}" + " to me" * (index % 3)
            for index, word in enumerate(effects.word)
        ]
    workspace = create_workspace((train.assign(y=effects.sum(axis=1)), test, sample), "r2")
    assert workspace.train("logistic").score > 0.95


@pytest.mark.parametrize("rows", [[7], [250, 3, 3, 41], list(range(299, -1, -1))])
def test_transform_of_any_fitted_rows_equals_fit_transform(rows):
    frame = make_mixed_frame()
    vectorizer = Vectorizer()
    expected = vectorizer.fit_transform(frame)
    matrix = pickle.loads(pickle.dumps(vectorizer)).transform(frame.iloc[rows])
    assert matrix.names == expected.names
    np.testing.assert_array_equal(matrix.values, expected.values[rows])


def test_transform_of_unseen_values_gives_a_new_code_and_a_count_of_one():
    frame = make_mixed_frame()
    vectorizer = Vectorizer()
    vectorizer.fit_transform(frame)
    matrix = vectorizer.transform(frame[:1].assign(shop="kiosk", cabin="A/x/P", review="?"))
    assert get_column(matrix, "shop") == matrix.level_counts[matrix.names.index("shop")]
    assert get_column(matrix, "shop count") == 1
    assert np.isnan(get_column(matrix, "cabin part 2"))


@pytest.mark.parametrize("template", ["({}, {})", "[{},{}]", "POINT ({} {})", "{}; {}"])
def test_fit_transform_of_number_tuples_gives_each_signed_number(template):
    points = np.random.default_rng(0).normal([41, -2], 3, (200, 2)).round(3)
    frame = pd.DataFrame({"location": [template.format(*point) for point in points]})
    matrix = Vectorizer().fit_transform(frame)
    parts = [get_column(matrix, f"location part {number}") for number in (1, 2)]
    np.testing.assert_allclose(np.column_stack(parts), points, rtol=1e-6)


def test_fit_transform_of_twelve_hour_times_gives_the_hour_minute_and_half_day():
    times = pd.date_range("2020-01-01", periods=200, freq="7min")
    matrix = Vectorizer().fit_transform(pd.DataFrame({"time": times.strftime("%I:%M %p")}))
    parts = [get_column(matrix, f"time part {number}") for number in (1, 2, 3)]
    expected = [(times.hour - 1) % 12 + 1, times.minute, times.hour >= 12]
    np.testing.assert_array_equal(parts, expected)


def test_transform_of_integer_categories_ignores_their_conversion_to_float():
    vectorizer = Vectorizer()
    vectorizer.fit_transform(pd.DataFrame({"zone": [10, 20, 30]}, dtype="category"))
    matrix = vectorizer.transform(pd.DataFrame({"zone": pd.Categorical([30.0, np.nan, 0.5])}))
    assert matrix.values[:, 0].tolist() == [2, 3, 3]


def test_calendar_features_of_zoned_times_use_local_time():
    dates = pd.date_range("2024-01-01", periods=400, tz="Europe/Paris")
    matrix = Vectorizer().fit_transform(pd.DataFrame({"date": dates}))
    np.testing.assert_array_equal(get_column(matrix, "date weekday"), dates.day_of_week)
    np.testing.assert_array_equal(get_column(matrix, "date year"), dates.year)
