"""Judge a candidate on one fold, before the time for the other folds is spent."""

import numpy as np

from oofkit.arrays import Array
from oofkit.competition import Competition
from oofkit.evaluation import CVSplit
from oofkit.store import PredictionRecord, PredictionStore

BLEND_WEIGHTS = (0.1, 0.3, 1.0)


def get_race_split(competition: Competition) -> CVSplit:
    """Return the first repeat's last split, which under time order has the most training rows."""
    cv_plan = competition.cv_plan
    return list(cv_plan)[cv_plan.fold_count - 1]


def improves_incumbent(
    competition: Competition,
    store: PredictionStore,
    incumbent: PredictionRecord,
    split: CVSplit,
    validation_predictions: Array,
) -> bool:
    """Return whether some blend with `validation_predictions` beats `incumbent` on `split`.

    Parameters
    ----------
    incumbent : PredictionRecord
        The best record so far.
    validation_predictions : ndarray of shape (validation rows, outputs)
        The candidate's predictions, on the training scale.
    """
    evaluator = competition.evaluator
    stored_predictions = store.load(incumbent).get_repeat(split.repeat)[split.validation_indices]
    baseline = evaluator.metric.to_training_scale(np.asarray(stored_predictions, np.float64))
    baseline_score = evaluator.score_split(split, baseline)
    blends = (baseline + weight * (validation_predictions - baseline) for weight in BLEND_WEIGHTS)
    # An undefined score is no evidence against the candidate.
    return not all(evaluator.score_split(split, blend) <= baseline_score for blend in blends)
