"""The statistics behind the report's figures."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from oofkit.arrays import Array, squeeze_outputs, subsample_rows
from oofkit.competition import Competition
from oofkit.evaluation import Evaluator
from oofkit.store import PredictionRecord, PredictionStore

MAX_SAMPLED_ROWS = 20_000  # Estimates a fraction or a correlation to under one percent.
MAX_LISTED_COLUMNS = 20  # As many bars as one figure holds.
DRIFT_BIN_COUNT = 10  # More bins would show sampling noise as drift.


def compute_error_correlation(
    records: Sequence[PredictionRecord], store: PredictionStore, evaluator: Evaluator
) -> Array:
    """Return the `(records, records)` correlation of the verified records' OOF residuals.

    Residuals are used because all accurate predictions correlate with the target.
    """
    residuals = [
        _compute_residuals(store.load(record, is_verified=True).oof, evaluator)
        for record in records
    ]
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.corrcoef(residuals), nan=1)


def compute_mean_importance(records: Sequence[PredictionRecord]) -> dict[str, float]:
    """Return the top features' mean fraction of gain, over the records that report one."""
    gains = Counter[str]()
    for record in records:
        gains.update(record.importance)
    total_gain = gains.total() or 1
    return {name: gain / total_gain for name, gain in gains.most_common(MAX_LISTED_COLUMNS)}


def compute_drift(competition: Competition) -> dict[str, float]:
    """Return the largest total variation distances between train and test, by column."""
    train = competition.train.iloc[subsample_rows(len(competition.train), MAX_SAMPLED_ROWS)]
    test = competition.test.iloc[subsample_rows(len(competition.test), MAX_SAMPLED_ROWS)]
    distances = {}
    for name in train.columns.drop(competition.settings.id, errors="ignore"):
        values = pd.concat([train[name], test[name]], ignore_index=True)
        codes = assign_bins(values, DRIFT_BIN_COUNT)
        train_frequencies, test_frequencies = (
            np.bincount(part, minlength=codes.max() + 1) / len(part)
            for part in np.split(codes, [len(train)])
        )
        distances[name] = float(np.abs(train_frequencies - test_frequencies).sum() / 2)
    return dict(sorted(distances.items(), key=lambda item: -item[1])[:MAX_LISTED_COLUMNS])


def _compute_residuals(oof: Array, evaluator: Evaluator) -> Array:
    residuals = []
    for target_index, target in enumerate(evaluator.targets):
        y_true = evaluator.scoring_targets[target_index].y_true
        rows = subsample_rows(len(y_true), MAX_SAMPLED_ROWS)
        predictions = evaluator.select_oof(oof, target_index)[rows]
        expected = squeeze_outputs(target.objective.encode_outputs(y_true[rows]))
        residuals.append(np.ravel(predictions - expected))
    return np.concatenate(residuals)


def assign_bins(values: pd.Series, bin_count: int) -> Array:
    """Return consecutive codes of quantile bins or frequent categories, and of missing values."""
    if values.nunique() > bin_count:
        if values.dtype.kind in "iufM":
            values = (values.rank(method="min") - 1) * bin_count // values.count()
        else:
            frequent_values = values.value_counts().index[:bin_count]
            values = pd.Series(frequent_values.get_indexer(values)).where(values.notna().to_numpy())
    return pd.factorize(values, use_na_sentinel=False)[0]
