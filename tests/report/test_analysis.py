"""The statistics behind the report's figures."""

import numpy as np
from helpers import create_workspace, make_tables

from oofkit.report import html


def test_compute_drift_finds_shift_and_ignores_periodic_row_order(monkeypatch):
    monkeypatch.setattr(html, "MAX_SAMPLED_ROWS", 2000)
    train, test, sample = make_tables(row_count=3000)
    tables = [table.assign(store=np.resize(["x", "y"], len(table))) for table in (train, test)]
    tables[1]["b"] += 2
    competition = create_workspace([*tables, sample], "auc").competition
    drift = html.compute_drift(competition, competition.table)
    assert drift["b"] > 0.6
    assert drift["store"] < 0.05
