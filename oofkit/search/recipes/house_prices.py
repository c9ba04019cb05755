"""House Prices: ordinal quality grades, total areas and ages."""

import numpy as np
import pandas as pd

slugs = ["house-prices", "house-prices-advanced-regression-techniques"]
columns = [
    "GrLivArea", "TotalBsmtSF", "OverallQual", "YrSold", "YearBuilt", "YearRemodAdd",
    "FullBath", "HalfBath", "BsmtFullBath", "BsmtHalfBath", "LotArea", "MSSubClass",
]  # fmt: skip
metric = "rmsle"

GRADES = {"NA": 0, "Po": 1, "Fa": 2, "TA": 3, "Gd": 4, "Ex": 5}


def features(table: pd.DataFrame) -> pd.DataFrame:
    """Encode the quality grades as numbers, and add totals and ages."""
    graded_columns = [name for name in table if table[name].dropna().isin(list(GRADES)).all()]
    area = table.GrLivArea + table.TotalBsmtSF.fillna(0)
    full_baths = table.FullBath + table.BsmtFullBath.fillna(0)
    return table.assign(
        **{name: table[name].map(GRADES).fillna(0) for name in graded_columns},
        MSSubClass=table.MSSubClass.astype("category"),
        LotArea=np.log1p(table.LotArea),
        log_area=np.log1p(area),
        graded_area=np.log1p(area) * table.OverallQual,
        baths=full_baths + (table.HalfBath + table.BsmtHalfBath.fillna(0)) / 2,
        age=table.YrSold - table.YearBuilt,
        years_since_remodelling=table.YrSold - table.YearRemodAdd,
    )
