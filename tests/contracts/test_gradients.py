"""Hand-written derivatives agree with finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from model_data import fit_model, make_matrix, make_signal_target
from prediction_data import make_members, make_scoring_target

from oofkit.arrays import to_logits
from oofkit.ensembles.linear_stacking import StackObjective
from oofkit.ensembles.prediction_matrix import PredictionMatrix
from oofkit.evaluation import CVPlan
from oofkit.metrics import find_metric
from oofkit.models.zoo.mlp import Network, _compute_output_gradient


def differentiate(function, point, step):
    offsets = step * np.eye(len(point))
    return np.array([function(point + d) - function(point - d) for d in offsets]) / (2 * step)


def make_stack_objective(metric, task):
    oof, y = make_members(task, 200, 3)
    is_classification = task != "regression"
    values = np.array([to_logits(v, 1e-5) if is_classification else v for v in oof.values()])
    plan = CVPlan((np.arange(200) % 4)[None])
    matrix = PredictionMatrix(values, cv_plan=plan)
    rng = np.random.default_rng(0)
    target = make_scoring_target(find_metric(metric), y, rng.uniform(0.5, 2, 200))
    return StackObjective.create(matrix, target), rng.uniform(0.1, 0.5, 3 + matrix.output_count)


SMOOTH_CASES = [("rmse", "regression"), ("logloss", "binary"), ("logloss", "multiclass")]


@pytest.mark.parametrize(
    ("metric", "task"), [*SMOOTH_CASES, ("mae", "regression"), ("pinball@0.9", "regression")]
)
def test_stack_gradient_matches_finite_differences(metric, task):
    objective, params = make_stack_objective(metric, task)
    gradient = objective.compute_gradients(objective.evaluate_params(params)).sum(axis=0)
    expected = differentiate(lambda p: objective.evaluate_params(p).loss, params, 1e-6)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("metric", "task"), SMOOTH_CASES)
def test_stack_hessian_matches_finite_differences(metric, task):
    objective, params = make_stack_objective(metric, task)

    def compute_gradient(point):
        return objective.compute_gradients(objective.evaluate_params(point)).sum(axis=0)

    hessian = objective.compute_hessians(objective.evaluate_params(params)).sum(axis=0)
    np.testing.assert_allclose(hessian, differentiate(compute_gradient, params, 1e-6), atol=1e-4)


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_network_gradient_matches_finite_differences(class_count):
    X = make_matrix(30)
    target = make_signal_target(X, class_count)
    target = replace(target, sample_weight=np.resize([0.5, 1.5], 30))
    sizes = [3, 5, 4, target.outputs.shape[1]]
    parameters = np.random.default_rng(0).normal(0, 0.5, len(Network(sizes).parameters))
    masks = [np.resize([0.0, 1.5, 1.5], (30, width)) for width in sizes[1:-1]]
    sparsity = 0.01

    def compute_objective(point):
        outputs = Network(sizes, point).forward(X.values, masks)[-1]
        loss = target.compute_loss(target.objective.from_margin(outputs))
        return loss / (1 if class_count else 2) + sparsity * np.abs(point[:3]).sum()

    network = Network(sizes, parameters)
    layers = network.forward(X.values, masks)
    delta = _compute_output_gradient(layers[-1], target.outputs, target, np.arange(30))
    gradient = network.backward(X.values, layers, delta, sparsity)
    expected = differentiate(compute_objective, parameters, 1e-6)
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_gaussian_process_gradient_matches_finite_differences():
    X = make_matrix(60)
    target = make_signal_target(X)
    model = fit_model("gaussian-process", X, target, {"iterations": 1, "knots": 2})
    rng = np.random.default_rng(0)
    arguments = model._basis.transform(X), target.outputs / 2, rng.uniform(0.5, 2, 60)
    sources = model._basis.sources
    vector = rng.normal(0, 0.3, 5 + sources.max() + 1 + len(sources))
    _, gradient = model._compute_objective(vector, *arguments)
    # The kernel has single precision, so the step is large.
    expected = differentiate(lambda v: model._compute_objective(v, *arguments)[0], vector, 0.02)
    np.testing.assert_allclose(gradient, expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    ("metric", "task", "scale"),
    [("mse", "regression", 0.5), ("logloss", "binary", 1), ("brier", "binary", 0.5)],
)
def test_metric_gradient_matches_finite_differences(metric, task, scale):
    oof, y = make_members(task, 20)
    metric = find_metric(metric)
    gradient, _ = metric.derivatives(y, oof["member0"], None)
    expected = differentiate(lambda p: metric.function(y, p, None), oof["member0"], 1e-7)
    np.testing.assert_allclose(gradient, 20 * scale * expected, rtol=1e-4)
