"""Row subsampling."""

import numpy as np
import pytest

from oofkit.arrays import subsample_rows


@pytest.mark.parametrize("series_count", [2, 6, 7, 10, 11, 30])
def test_subsample_rows_sorted_panel_balances_the_series(series_count):
    for row_count in range(2000, 30_000, 500):
        series = (np.arange(row_count) % series_count)[subsample_rows(row_count, 1000)]
        assert np.bincount(series, minlength=series_count).min() > 0.3 * len(series) / series_count


@pytest.mark.parametrize(("row_count", "expected_count"), [(0, 0), (10, 10), (11, 10), (100, 10)])
def test_subsample_rows_any_size_gives_distinct_rows_within_limit(row_count, expected_count):
    assert len(set(np.arange(row_count)[subsample_rows(row_count, 10)])) == expected_count
