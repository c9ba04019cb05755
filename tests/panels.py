"""Small synthetic forecasting competitions."""

import numpy as np
import pandas as pd


def make_panel(frequency="D", step_count=160, seed=0):
    """Return six growing series with a season of seven steps, or of twelve for months."""
    rng = np.random.default_rng(seed)
    dates = pd.date_range("2019-01-01", periods=step_count, freq=frequency)
    keys = {"date": dates, "shop": ["north", "south", "west"], "item": [1, 2]}
    table = pd.MultiIndex.from_product(keys.values(), names=list(keys)).to_frame(index=False)
    steps = table.index // 6
    season = 1 + 0.3 * np.sin(2 * np.pi * steps / (12 if frequency[0] == "M" else 7))
    level = table.shop.map({"north": 100, "south": 300, "west": 900}) * table["item"]
    table["promotion"] = rng.integers(0, 2, len(table))
    noise = rng.normal(1, 0.02, len(table))
    table["y"] = (level * 1.006**steps * season * (1 + 0.1 * table.promotion) * noise).round(2)
    return table.rename_axis("id").reset_index()


def split_panel(table, horizon=14, gap=0):
    """Return train, test and sample, with the last `horizon` dates as test, and test's targets."""
    dates = np.sort(table.date.unique())
    test = table[table.date >= dates[-horizon]]
    train = table[table.date < dates[-horizon - gap]]
    return (train, test.drop(columns="y"), test[["id"]].assign(y=0)), test.y.to_numpy()


def get_panel(competition):
    return getattr(competition.evaluator.targets[0], "panel", None)
