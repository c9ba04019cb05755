"""Read sample weights from a feature or a target."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.competition.readers import require_column
from oofkit.competition.settings import Settings
from oofkit.competition.targets import normalize_label
from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.paths import SETTINGS_FILENAME
from oofkit.tasks import LearningTask


def read_weights(
    train: pd.DataFrame, targets: Sequence[LearningTask], y: Array, settings: Settings
) -> Array | None:
    """Return the `(rows,)` weights that the settings `weight` and `weight_values` declare."""
    if settings.weight is None:
        return None
    target_names = [target.name for target in targets]
    name = require_column(settings.weight, [*target_names, *train.columns], "weight column")
    if name in target_names:
        index = target_names.index(name)
        column = pd.Series(y[:, index])
        if classes := targets[index].classes:
            if not settings.weight_values:
                raise OofkitError(
                    f"weight = {name!r} is the target, so each class needs a weight. Add "
                    f'weight_values = {{ "{classes[-1]}" = 5 }} or similar to {SETTINGS_FILENAME}.'
                )
            column = column.map(dict(enumerate(classes)))
    else:
        column = train[name]
    if mapping := {normalize_label(key): value for key, value in settings.weight_values.items()}:
        codes, distinct = pd.factorize(column.astype("str"), use_na_sentinel=False)
        keys = [normalize_label(str(value)) for value in distinct]
        if unknown_keys := set(mapping) - set(keys):
            raise make_unknown_name_error(
                f"value of {name} in weight_values", min(unknown_keys), keys
            )
        column = pd.Series([mapping.get(key, 1.0) for key in keys]).take(codes)
    weights = pd.to_numeric(column, errors="coerce").to_numpy(float)
    is_invalid = ~(np.isfinite(weights) & (weights >= 0))
    if is_invalid.any() or not weights.any():
        raise OofkitError(
            f"The weights in {name} must be numbers from 0 up, and not all 0; got "
            f"{column.iloc[is_invalid.argmax()]} in row {is_invalid.argmax() + 1:,}."
        )
    return weights
