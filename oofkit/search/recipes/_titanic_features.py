"""Titanic's features: a notebook's eleven, an extended list, and woman-child group outcomes."""

from typing import Self

import numpy as np
import pandas as pd

TITLE_CODES = {"Mr": 1, "Miss": 2, "Mlle": 2, "Ms": 2, "Mrs": 3, "Mme": 3, "Master": 4}
RARE_TITLE_CODE = 5
AGE_BAND_EDGES = [16, 32, 48, 64]
FARE_BAND_EDGES = [7.91, 14.454, 31]
DECK_CODES = {deck: code for code, deck in enumerate("GFEDCBA", 1)}


def make_notebook_features(table: pd.DataFrame) -> pd.DataFrame:
    """Return the features of the notebook "Introduction to Ensembling/Stacking in Python"."""
    family_size = table.SibSp + table.Parch + 1
    age = table.Age.fillna(table.Age.median()).astype(int)
    fare = table.Fare.fillna(table.Fare.median())
    return pd.DataFrame(
        {
            "class": table.Pclass,
            "is_male": table.Sex.str.lower() == "male",
            "age_band": np.searchsorted(AGE_BAND_EDGES, age),
            "parents_and_children": table.Parch,
            "fare_band": np.searchsorted(FARE_BAND_EDGES, fare),
            "port": table.Embarked.str.upper().map({"S": 0, "C": 1, "Q": 2}).fillna(0),
            "name_length": table.Name.str.len(),
            "has_cabin": table.Cabin.notna(),
            "family_size": family_size,
            "is_alone": family_size == 1,
            "title": _encode_title(table),
        }
    ).astype(int)


def rich(table: pd.DataFrame) -> pd.DataFrame:
    """Return the extended features, with `party` and `is_boy` for `WomanChildGroups`."""
    basic = make_notebook_features(table)
    title = _encode_title(table)
    ticket = table.Ticket.astype("str")
    ticket_counts = ticket.map(ticket.value_counts())
    fare = table.Fare.fillna(table.Fare.groupby(table.Pclass).transform("median"))
    is_boy = title == TITLE_CODES["Master"]
    family_key = table.Name.str.split(",").str[0] + table.Pclass.astype("str") + ticket.str[:-2]
    return basic[["class", "is_male", "port", "has_cabin", "family_size"]].assign(
        port=basic.port.astype("category"),
        title=title.astype("category"),
        is_boy=is_boy,
        age=table.Age.fillna(table.Age.groupby(title).transform("median")),
        deck=table.Cabin.str[0].str.upper().map(DECK_CODES).fillna(0),
        ticket_group=ticket_counts,
        fare_per_head=np.log1p(fare / ticket_counts),
        party=_assign_parties([ticket, family_key], is_boy | (basic.is_male == 0)),
    )


def select_rule_column(table: pd.DataFrame) -> pd.DataFrame:
    """Return the woman-child rule's prediction as the only feature."""
    return table[["woman_child_rule"]]


class WomanChildGroups:
    """A transformer that adds the outcomes of the other women and boys in a passenger's party.

    A training row excludes its own label. Other rows use every training label.
    """

    def fit(self, table: pd.DataFrame, y: pd.Series) -> Self:
        """Count the survivors and members of each party."""
        self.party_outcomes_ = y.groupby(table.party).agg(["sum", "count"])
        return self

    def transform(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add the party outcomes to rows that were not fitted on."""
        return self._add_outcomes(table, 0, 0)

    def fit_transform(self, table: pd.DataFrame, y: pd.Series) -> pd.DataFrame:
        """Fit, and add leave-one-out party outcomes to the training rows."""
        return self.fit(table, y)._add_outcomes(table, y, 1)

    def _add_outcomes(
        self, table: pd.DataFrame, excluded_labels: pd.Series | int, excluded_count: int
    ) -> pd.DataFrame:
        survivor_count = table.party.map(self.party_outcomes_["sum"]) - excluded_labels
        member_count = table.party.map(self.party_outcomes_["count"]) - excluded_count
        all_lived = (member_count > 0) & (survivor_count == member_count)
        all_died = (member_count > 0) & (survivor_count == 0)
        return table.drop(columns="party").assign(
            party_lived=all_lived,
            party_died=all_died,
            woman_child_rule=((table.is_male == 0) & ~all_died) | (table.is_boy & all_lived),
        )


def _encode_title(table: pd.DataFrame) -> pd.Series:
    return table.Name.str.extract(r" ([A-Za-z]+)\.")[0].map(TITLE_CODES).fillna(RARE_TITLE_CODE)


def _assign_parties(link_keys: list[pd.Series], is_member: pd.Series) -> pd.Series:
    """Label the connected components of members that share any key. Other rows get NaN."""
    party = pd.Series(np.arange(len(is_member), dtype=float), is_member.index).where(is_member)
    while True:
        previous = party
        for keys in link_keys:
            party = party.groupby(keys).transform("min").where(is_member)
        if party.equals(previous):
            return party
