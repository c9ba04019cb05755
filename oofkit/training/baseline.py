"""A fast baseline, which shows what a valid model can reach before any has been trained."""

import numpy as np

from oofkit.arrays import Array, subsample_rows
from oofkit.competition import Competition
from oofkit.features import FeatureMatrix, NumericPreprocessor, Vectorizer, fit_proxy_model
from oofkit.store import LabelRegression
from oofkit.tasks import TrainingTarget

MAX_TRAIN_ROWS = 25_000
MIN_VALIDATION_ROWS = 2000
MAX_VALIDATION_ROWS = 50_000
MAX_SPLITS = 5
BOOSTING_PARAMS = {"rounds": 100, "learning_rate": 0.1}
RIDGE_PENALTY = 3


def estimate_baseline_error(competition: Competition) -> float:
    """Return the least validation `LabelRegression.error` of LightGBM, ridge and their mean."""
    features = competition.train.drop(columns=competition.id_feature_name or [])
    if not len(features.columns):
        return 1.0
    matrix = Vectorizer().fit_transform(features)
    target_indices = range(len(competition.evaluator.targets))
    return float(np.mean([_estimate_error(competition, matrix, i) for i in target_indices]))


def _estimate_error(competition: Competition, matrix: FeatureMatrix, target_index: int) -> float:
    evaluator = competition.evaluator
    schema = evaluator.targets[target_index]
    is_labeled = ~np.isnan(evaluator.y[:, target_index])
    y = evaluator.y[is_labeled, target_index]
    y = evaluator.metric.to_training_scale(schema.cast_labels(y))
    inner_fold_ids = np.zeros(len(y), np.int8)
    target = TrainingTarget(y, None, schema.objective, inner_fold_ids=inner_fold_ids).simplify()
    matrix = matrix.take(is_labeled)
    outputs = target.outputs
    predictions = []
    labels: list[Array] = []
    # Later time splits have the most training rows.
    for split in list(competition.cv_plan.take(is_labeled))[::-1][:MAX_SPLITS]:
        if len(split.train_indices) and sum(map(len, labels)) < MIN_VALIDATION_ROWS:
            rows = split.validation_indices
            rows = rows[subsample_rows(len(rows), MAX_VALIDATION_ROWS)]
            validation_matrix = matrix.take(rows)
            predictions.append(_fit_predict(matrix, target, split.train_indices, validation_matrix))
            labels.append(outputs[rows])
    trees, linear = np.concatenate(predictions, axis=1)
    y_true = np.concatenate(labels)
    return min(
        LabelRegression.fit([(values, y_true)]).error for values in (trees, linear, trees + linear)
    )


def _fit_predict(
    matrix: FeatureMatrix, target: TrainingTarget, rows: Array, validation_matrix: FeatureMatrix
) -> Array:
    """Return `(2, validation rows, outputs)` predictions: LightGBM's, and then ridge's."""
    from sklearn.linear_model import Ridge

    rows = rows[subsample_rows(len(rows), MAX_TRAIN_ROWS)]
    booster = fit_proxy_model(matrix, target, rows, **BOOSTING_PARAMS)  # type: ignore[arg-type]
    train_matrix = matrix.take(rows)
    preprocessor = NumericPreprocessor("standard").fit(train_matrix)
    ridge = Ridge(RIDGE_PENALTY).fit(
        preprocessor.transform(train_matrix, float), target.outputs[rows]
    )
    predictions = (
        booster.predict(validation_matrix.values),
        ridge.predict(preprocessor.transform(validation_matrix, float)),
    )
    return np.stack([values.reshape(len(validation_matrix), -1) for values in predictions])
