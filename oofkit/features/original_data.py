"""Target means from the original dataset behind a synthetic competition."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.features.matrix import MIN_CATEGORICAL_LEVELS
from oofkit.features.target_encoding import MAX_ENCODED_COLUMNS
from oofkit.tasks import LearningTask


@dataclass(frozen=True)
class OriginalTargetMeans:
    """For each column and value, the smoothed mean target of the original rows with that value.

    It uses no label of the competition, so it is fitted once for all folds.
    """

    means_by_column: dict[Hashable, pd.DataFrame]

    @classmethod
    def fit(cls, table: pd.DataFrame, original_y: Array, targets: tuple[LearningTask, ...]) -> Self:
        """Fit on `table`, whose last rows are the original ones.

        Parameters
        ----------
        table : DataFrame
            The competition's rows, followed by the original rows.
        original_y : ndarray of shape (original_rows, targets)
            Class indices, or values on the training scale. NaN marks a missing label.
        targets : tuple of LearningTask
            The schema of each column of `original_y`.

        Returns
        -------
        OriginalTargetMeans
        """
        indicators = (t.encode_indicators(y) for t, y in zip(targets, original_y.T, strict=True))
        outputs = pd.concat(map(pd.DataFrame, indicators), axis=1)
        competition_count = len(table) - len(original_y)
        means_by_column: dict[Hashable, pd.DataFrame] = {}
        for name, series in table.items():
            if len(means_by_column) * outputs.shape[1] >= MAX_ENCODED_COLUMNS:
                break
            codes, values = pd.factorize(series, use_na_sentinel=False)
            original_codes = codes[competition_count:]
            is_shared = np.isin(codes[:competition_count], original_codes).any()
            if len(values) >= MIN_CATEGORICAL_LEVELS and is_shared:
                groups = outputs.groupby(original_codes)
                means = (groups.sum() + outputs.mean()) / (groups.count() + 1)
                means.index = values[means.index]
                means.columns = [f"original {output} by {name}" for output in outputs]
                means_by_column[name] = means
        return cls(means_by_column)

    def transform(self, table: pd.DataFrame) -> pd.DataFrame:
        """Look up each row's means. A value that no original row has gives NaN."""
        frames = [
            means.reindex(table[name]).set_axis(table.index)
            for name, means in self.means_by_column.items()
        ]
        return pd.concat([table[[]], *frames], axis=1)
