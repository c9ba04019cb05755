"""Synthetic predictions, for the tests of metrics, evaluation and ensembles."""

import numpy as np
from scipy.special import expit, softmax

from oofkit.evaluation import CVPlan, Evaluator
from oofkit.metrics import ScoringTarget, find_metric
from oofkit.tasks import arrange_outputs


def make_calibrated_predictions(row_count, seed=0, offset=0.0):
    """Return binary labels, and the probabilities from which they were drawn."""
    rng = np.random.default_rng(seed)
    probabilities = expit(1.5 * rng.normal(size=row_count) - offset)
    return (rng.random(row_count) < probabilities).astype(np.intp), probabilities


def make_members(task, row_count=300, member_count=4, seed=0):
    """Return members that observe one signal with increasing noise, and the labels."""
    rng = np.random.default_rng(seed)
    shape = (row_count, 4 if task == "multiclass" else 2 if task.startswith("several") else 1)
    signal = 1.5 * rng.normal(size=shape).squeeze()
    noise_scales = np.linspace(0.8, 1.6, member_count)
    observed = [signal + rng.normal(0, scale, signal.shape) for scale in noise_scales]
    if task == "multiclass":
        y = (signal + rng.gumbel(size=shape)).argmax(axis=1)
        oof = softmax(observed, axis=2)
    elif task in ("binary", "several labels"):
        y = (rng.random(signal.shape) < expit(signal)).astype(int)
        oof = expit(observed)
    else:
        y = 20 + signal + rng.normal(0, 0.5, signal.shape)
        y = y.round().clip(18, 22) if task in ("ordinal", "several levels") else y
        oof = 20 + np.array(observed)
    return {f"member{index}": values for index, values in enumerate(oof)}, y


def make_time_plan(row_count, fold_count=4, **options):
    """Return equal time folds, after one block of the same size that is never validated."""
    times = np.arange(row_count)
    return CVPlan((times * (fold_count + 1) // row_count - 1)[None], times=times, **options)


def make_evaluator(metric, y, cv_plan=None, **options):
    """Return an evaluator of binary, ordinal or regression targets, as `metric` requires."""
    metric = find_metric(metric)
    y = np.asarray(y, float).reshape(len(y), -1)
    targets = arrange_outputs(metric.create_task(f"y{i}", ("no", "yes")) for i in range(y.shape[1]))
    cv_plan = cv_plan or CVPlan(np.arange(len(y))[None] % 5)
    return Evaluator(metric, tuple(targets), y, cv_plan, **options)


def make_scoring_target(metric, y, sample_weight=None, **fields):
    objective = metric.create_task("y", [*map(str, range(int(y.max()) + 1))]).objective
    return ScoringTarget(y, sample_weight, objective, metric=metric, **fields)
