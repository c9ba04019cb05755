"""Spaceship Titanic: spending totals, and imputation from a passenger's travel group."""

import pandas as pd

SPENDING_COLUMNS = ["RoomService", "FoodCourt", "ShoppingMall", "Spa", "VRDeck"]

slugs = ["spaceship-titanic"]
columns = ["PassengerId", "HomePlanet", "CryoSleep", "Cabin", *SPENDING_COLUMNS]
metric = "accuracy"


def features(table: pd.DataFrame) -> pd.DataFrame:
    """Impute missing values, and add spending totals."""
    group = table.PassengerId.astype("str").str.split("_").str[0]
    # Passengers in cryosleep spend nothing, so each of the two imputes the other.
    spending = table[SPENDING_COLUMNS].mask(table.CryoSleep == 1, 0)
    spent = spending.sum(axis=1)
    return table.assign(
        **spending,
        CryoSleep=table.CryoSleep.mask(spent > 0, 0),
        HomePlanet=table.HomePlanet.fillna(table.HomePlanet.groupby(group).transform("first")),
        Cabin=table.Cabin.fillna(table.Cabin.groupby(group).transform("first")),
        spent=spent,
        spent_on_luxury=spending[["RoomService", "Spa", "VRDeck"]].sum(axis=1),
        spent_by_group=spent.groupby(group).transform("mean"),
    )
