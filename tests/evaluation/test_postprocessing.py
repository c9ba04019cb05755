"""The conversion of stored predictions to submitted values."""

import pickle

import numpy as np
from prediction_data import make_calibrated_predictions, make_evaluator

from oofkit import custom_metric
from oofkit.evaluation import PostProcessor


def test_post_processor_custom_metric_pickles_its_threshold():
    y, probabilities = make_calibrated_predictions(5000)
    metric = custom_metric(
        lambda y_true, y_pred: 9 * (y_true > y_pred).sum() + (y_true < y_pred).sum(),
        greater_is_better=False,
        needs="label",
    )
    post_processor = PostProcessor.fit(make_evaluator(metric, y), probabilities[:, None])
    restored = pickle.loads(pickle.dumps(post_processor))
    assert restored.transform(np.array([[0.02], [0.3]]), 0).tolist() == [0, 1]


def test_post_processor_logarithmic_metric_clips_at_zero():
    post_processor = PostProcessor.fit(make_evaluator("rmsle", np.arange(10)), np.ones((10, 1)))
    assert post_processor.transform(np.array([[-2.0], [30.0]]), 0).tolist() == [0, 30]
