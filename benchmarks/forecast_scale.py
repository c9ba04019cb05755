"""Write a forecasting competition of daily unit sales, to measure time and memory at scale.

    python benchmarks/forecast_scale.py DIRECTORY [--series 30000] [--days 1826] [--wide]
    oofkit run DIRECTORY --metric rmse --time 10m

Most series are intermittent, and some are launched late. `--wide` writes one column per day. The
test targets are in DIRECTORY-labels.npy, in the order of the sample's cells.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

HORIZON = 28
STORE_COUNT = 10


def make_sales(series_count, dates, rng):
    """Return `(series, days)` counts with a drifting level, a weekly and a yearly season."""
    shape = (series_count, len(dates))
    rates = rng.standard_normal(shape, np.float32).cumsum(axis=1) * np.float32(0.015)
    rates += rng.normal(-0.3, 1.1, (series_count, 1))
    rates += 0.3 * (dates.day_of_week >= 5) + 0.2 * np.sin(dates.day_of_year.to_numpy() / 58.1)
    launches = rng.integers(-len(dates), len(dates) * 3 // 4, (series_count, 1))
    return (rng.poisson(np.exp(rates)) * (np.arange(len(dates)) >= launches)).astype(np.int32)


def write_competition(directory, series_count, day_count, is_wide):
    """Write the files, and return the test RMSE of the mean of the last `HORIZON` days."""
    dates = pd.date_range("2019-01-01", periods=day_count + HORIZON)
    sales = make_sales(series_count, dates, np.random.default_rng(0))
    items, stores = np.divmod(np.arange(series_count), STORE_COUNT)
    keys = pd.DataFrame({"store": stores, "item": items, "department": items % 7})
    keys = keys.apply(lambda column: f"{column.name}_" + column.astype(str)).astype("category")
    history, labels = np.hsplit(sales, [day_count])
    names = dates.strftime("%Y-%m-%d")
    if is_wide:
        tables = {
            "train": keys.join(pd.DataFrame(history, columns=names[:day_count])),
            "sample_submission": keys[["store", "item"]].assign(
                **dict.fromkeys(names[day_count:], 0)
            ),
        }
    else:
        table = pd.DataFrame({"date": names.astype("category")}).merge(keys, how="cross")
        table = table.assign(sales=sales.T.ravel()).rename_axis("id").reset_index()
        test = table[history.size :].drop(columns="sales")
        sample = test[["id"]].assign(sales=0)
        tables = {"train": table[: history.size], "test": test, "sample_submission": sample}
    directory.mkdir(parents=True)
    for name, table in tables.items():
        options = pyarrow.csv.WriteOptions(quoting_style="none")
        pyarrow.csv.write_csv(pa.table(table), directory / f"{name}.csv", options)
    np.save(f"{directory}-labels.npy", labels if is_wide else labels.T.reshape(-1, 1))
    return np.sqrt(np.square(labels - history[:, -HORIZON:].mean(axis=1, keepdims=True)).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--series", type=int, default=30_000)
    parser.add_argument("--days", type=int, default=1826)
    parser.add_argument("--wide", action="store_true")
    arguments = parser.parse_args()
    rmse = write_competition(arguments.directory, arguments.series, arguments.days, arguments.wide)
    print(f"The mean of the last {HORIZON} days has a test RMSE of {rmse:.4f}.")
