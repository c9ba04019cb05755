"""A small neural network in NumPy, so that the default run needs no deep-learning library."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, override

import numpy as np

from oofkit.arrays import Array, squeeze_outputs
from oofkit.features import FeatureMatrix, NumericPreprocessor, PiecewiseLinearEncoder
from oofkit.models.base import Model, ResourceProfile, register_model
from oofkit.models.boosting import LARGE_TABLE_ROWS
from oofkit.models.numerics import OutputScaler
from oofkit.tasks import ClassObjective, Quantile, SquaredError, TrainingTarget
from oofkit.tasks.labels import INNER_FOLD_COUNT, VALIDATED_INNER_FOLD_COUNT

INITIAL_GATE = 0.5  # Halfway, so that an input can be dropped as soon as it can be doubled.
GATE_RATE_MULTIPLIER = 4  # The gates must close before the network fits their inputs' noise.
GELU_SLOPE = 1.7
"""GELU is approximated as `x * sigmoid(GELU_SLOPE * x)`."""
MAX_EXPONENT = 20  # Keeps activations far above the subnormal numbers, which are slow.
MOMENTUM_RATE = 0.1  # Adam's usual first beta of 0.9.
VARIANCE_RATE = 0.02  # A second beta of 0.98, since a fit may have only hundreds of steps.
EPSILON = 1e-8  # Adam's usual guard against division by zero.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # From Muon (Jordan et al., 2024).
NEWTON_SCHULZ_STEPS = 4  # Muon needs only roughly equal singular values.
UPDATE_RMS = 0.2
"""The typical size of Adam's update, which lets both methods share one learning rate."""
WARMUP_STEPS = 30  # Until the variance estimate is usable.

CHUNK_ROWS = 4096  # The inputs and activations of a prediction stay in the processor's cache.
MAX_INPUT_ELEMENTS = 150_000_000  # 600 MB in single precision.
SMALL_TABLE_ROWS = 2500  # A tenth of fewer rows is too noisy to stop on.
BATCHES_PER_EPOCH = 12  # Large batches amortize NumPy's overhead for each call.
MIN_BATCH_ROWS = 32  # A smaller batch takes no less time.
MAX_BATCH_ROWS = 1024  # A larger one is no faster for each row, and gives fewer steps.
DROPOUT = 0.15
LARGE_TABLE_DROPOUT = 0.1
DROPOUT_OFFSET_COUNT = 512  # Enough that a row seldom meets the same mask twice.
MIN_AVERAGING_RATE = 0.002  # The average then spans the last 500 steps.
HUBER_WIDTH = 0.02  # In standard deviations of the target, so it barely moves the quantile.
STOPPING_STEP_RATIO = 1.25  # The loss flattens with time, so the timeout grows with the best step.
STOPPING_EVALUATIONS = 5  # Outlasts the noise of the first few evaluations.
FULL_DATA_STEP_RATIO = 1.2  # More rows take proportionally longer to overfit.


class Network:
    """Dense GELU layers, after a learned gate on each input.

    All parameters are views of the vector `parameters`, so an optimizer step is a few operations.
    """

    def __init__(self, layer_sizes: list[int], parameters: Array | None = None) -> None:
        self.layer_sizes = layer_sizes
        self._shapes: list[tuple[int, ...]] = [(layer_sizes[0], 1)]
        for input_count, output_count in itertools.pairwise(layer_sizes):
            self._shapes += [(input_count, output_count), (output_count,)]
        size = sum(map(math.prod, self._shapes))
        self.parameters = np.zeros(size, np.float32) if parameters is None else parameters
        self._gradient = np.zeros_like(self.parameters)
        self._gate, self._weights, self._biases = self.split_vector(self.parameters)
        self._gradient_views = self.split_vector(self._gradient)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.layer_sizes, self.parameters)

    def initialize(self, rng: np.random.Generator, output_bias: Array | float) -> None:
        """Draw the hidden weights. The output weights start at zero."""
        self._gate[:] = INITIAL_GATE
        self._biases[-1][:] = output_bias
        for weights in self._weights[:-1]:
            weights[:] = rng.normal(size=weights.shape) / math.sqrt(len(weights))

    def forward(self, X: Array, dropout_masks: list[Array] | None = None) -> list[Array]:
        """Return each layer's output. With `dropout_masks`, keep the derivatives for `backward`."""
        outputs = []
        self._derivatives = []
        for layer, (weights, bias) in enumerate(zip(self._weights, self._biases, strict=True)):
            X = X @ (weights if layer else weights * self._gate)
            X += bias
            if layer < len(self._weights) - 1:
                sigmoid = np.exp(np.minimum(-GELU_SLOPE * X, MAX_EXPONENT))
                sigmoid += 1
                np.reciprocal(sigmoid, out=sigmoid)
                X *= sigmoid
                if dropout_masks:
                    derivative = 1 - sigmoid
                    derivative *= X
                    derivative *= GELU_SLOPE
                    derivative += sigmoid
                    derivative *= dropout_masks[layer]
                    self._derivatives.append(derivative)
                    X *= dropout_masks[layer]
            outputs.append(X)
        return outputs

    def backward(self, X: Array, outputs: list[Array], delta: Array, sparsity: float) -> Array:
        """Return the parameters' gradient, given the output's, with an L1 penalty on the gates."""
        gate_gradient, weight_gradients, bias_gradients = self._gradient_views
        for layer in reversed(range(len(outputs))):
            np.matmul((outputs[layer - 1] if layer else X).T, delta, out=weight_gradients[layer])
            delta.sum(axis=0, out=bias_gradients[layer])
            if layer:
                # `dot` uses BLAS even for one output, where `matmul` does not.
                delta = np.dot(delta, self._weights[layer].T)
                delta *= self._derivatives[layer - 1]
        gate_gradient[:, 0] = np.einsum("ij,ij->i", weight_gradients[0], self._weights[0])
        gate_gradient += sparsity * np.sign(self._gate)
        weight_gradients[0] *= self._gate
        return self._gradient

    def split_vector(self, vector: Array) -> tuple[Array, list[Array], list[Array]]:
        """Return views of `vector` as the gates, each layer's weights and each layer's biases."""
        segments = np.split(vector, np.cumsum([math.prod(shape) for shape in self._shapes])[:-1])
        gate, *layers = map(np.reshape, segments, self._shapes, strict=True)
        return gate, layers[::2], layers[1::2]


class Optimizer:
    """Muon for the hidden layers' weights and Adam for the rest, with decoupled weight decay.

    The learning rate is constant after a warmup.
    """

    def __init__(self, network: Network, learning_rate: float, weight_decay: float) -> None:
        self._parameters = network.parameters
        self._learning_rate = learning_rate
        self._weight_decay = weight_decay
        self._momentum, self._variance, self._update = np.zeros((3, len(self._parameters)), "f4")
        self._gate_update, weight_updates, _ = network.split_vector(self._update)
        weight_momenta = network.split_vector(self._momentum)[1]
        self._hidden_layers = list(zip(weight_momenta, weight_updates, strict=True))[:-1]

    def apply_gradient(self, gradient: Array, step: int) -> None:
        """Update the network's parameters in place. `step` counts from 1."""
        self._momentum += MOMENTUM_RATE * (gradient - self._momentum)
        self._variance += VARIANCE_RATE * (np.square(gradient) - self._variance)
        np.divide(self._momentum, np.sqrt(self._variance) + EPSILON, out=self._update)
        self._update *= math.sqrt(1 - (1 - VARIANCE_RATE) ** step)
        self._gate_update *= GATE_RATE_MULTIPLIER
        for momentum, update in self._hidden_layers:
            update[:] = _orthogonalize(momentum) * (UPDATE_RMS * math.sqrt(max(update.shape)))
        rate = self._learning_rate * min(step / WARMUP_STEPS, 1)
        self._parameters -= rate * (self._update + self._weight_decay * self._parameters)


def _orthogonalize(matrix: Array) -> Array:
    """Move the singular values of `matrix` toward 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (np.linalg.norm(matrix) + EPSILON)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = quintic * (gram @ gram) + cubic * gram
        polynomial.flat[:: len(gram) + 1] += linear
        matrix = polynomial @ matrix
    return matrix


@register_model
class MLP(Model):
    """A neural network on scaled numbers and their splines, with a learned gate on each input."""

    name = "mlp"
    library = "numpy"
    resources = ResourceProfile(memory_multiplier=12, min_time_fraction=0.12)
    accepts_multiple_targets = True
    objectives: ClassVar = {SquaredError: False, Quantile: False, ClassObjective: True}
    """Whether the outputs are logits, with dropout by default, rather than standardized values."""
    defaults: ClassVar = {
        "width": 96,
        "depth": 3,
        "knots": 12,
        "learning_rate": 0.012,
        "dropout": None,
        "decay": 0.15,
        "sparsity": 1e-4,
        "epochs": 120,
        "members": 2,
        "member_steps": None,
    }
    search_space: ClassVar = {
        "width": [64, 96, 192],
        "depth": [2, 3],
        "knots": (1, 32),
        "dropout": (0.0, 0.3),
        "decay": (0.03, 1.5),
        "sparsity": (5e-6, 3e-4),
    }
    _scaler: OutputScaler | None = None

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        has_logits = self.select_objective(target)
        if self.params["dropout"] is None:
            # Dropout biases predicted values, and a large table needs little of it.
            rate = (
                LARGE_TABLE_DROPOUT if target.structure_row_count >= LARGE_TABLE_ROWS else DROPOUT
            )
            self.params["dropout"] = rate if has_logits else 0.0
        self._preprocessor = NumericPreprocessor("robust", max_levels=128).fit(X)
        values = self._preprocessor.transform(X, np.float32)
        self._splines = PiecewiseLinearEncoder(self.params["knots"], max_columns=400)
        self._splines.fit(values[:, : self._preprocessor.numeric_count])
        input_count = values.shape[1] + self._splines.output_count
        indices = target.subsample_indices(MAX_INPUT_ELEMENTS // input_count)
        inputs = self._append_splines(values[indices])
        self._input_mean = inputs.mean(axis=0)
        inputs -= self._input_mean
        target = target.take(indices)
        if not has_logits:
            self._scaler = OutputScaler.fit(target)
            target = replace(target, y=squeeze_outputs(self._scaler.transform(target.outputs)))
        self._fit_members(inputs, target)

    @override
    def predict(self, X: FeatureMatrix) -> Array:
        outputs = X.map_chunks(self._predict_chunk, CHUNK_ROWS).astype(np.float64)
        if self._scaler:
            outputs = self._scaler.inverse_transform(outputs)
        return squeeze_outputs(outputs)

    def _predict_chunk(self, X: FeatureMatrix) -> Array:
        inputs = self._append_splines(self._preprocessor.transform(X, np.float32))
        inputs -= self._input_mean
        return np.mean([self._predict_member(n, inputs) for n in self._networks], axis=0)

    def _append_splines(self, values: Array) -> Array:
        return np.ascontiguousarray(np.hstack([values, self._splines.transform(values)]))

    def _predict_member(self, network: Network, inputs: Array) -> Array:
        return self.objective.from_margin(network.forward(inputs)[-1])

    def _fit_members(self, inputs: Array, target: TrainingTarget) -> None:
        """Stop the first network early, and train the others on all rows for about as long.

        If all rows must be used, the first is only a pilot, and one more network replaces it.
        """
        available_seconds = self.options.remaining_seconds
        fit_count = self.params["members"] + target.uses_all_rows
        first_limit, *limits = self.params["member_steps"] or [None] * fit_count
        with self.limit_pilot_time(target):
            network, best_step, step_count = self._fit_first_member(inputs, target, first_limit)
            self.is_truncated = self.options.remaining_seconds < 0
        self._networks = [] if target.uses_all_rows else [network]
        member_steps = [step_count]
        for member, max_steps in enumerate(limits or [None] * target.uses_all_rows, start=1):
            if self._networks and self.options.remaining_seconds < available_seconds / (member + 1):
                break
            steps = self._iterate_steps(inputs, target, np.arange(len(inputs)), member)
            max_steps = max_steps or math.ceil(FULL_DATA_STEP_RATIO * best_step)
            *_, (step_count, network) = itertools.islice(steps, max_steps)
            self._networks.append(network)
            member_steps.append(step_count)
        if math.isfinite(available_seconds):
            self._effective_params = {"member_steps": member_steps}

    def _fit_first_member(
        self, inputs: Array, target: TrainingTarget, max_steps: int | None
    ) -> tuple[Network, int, int]:
        """Return the network with the lowest validation loss, its step, and the last step."""
        holdout_folds = 1 if len(inputs) > SMALL_TABLE_ROWS else VALIDATED_INNER_FOLD_COUNT
        is_validation = target.get_validation_mask(
            holdout_folds, self.options.seed % INNER_FOLD_COUNT
        )
        train_indices = np.flatnonzero(~is_validation)
        validation_inputs = inputs[is_validation]
        validation_target = target.take(is_validation)
        interval = int(np.clip(len(train_indices) // _choose_batch_rows(len(inputs)), 8, 100))
        best_loss = math.inf
        steps = self._iterate_steps(inputs, target, train_indices, 0)
        for step, network in itertools.islice(steps, max_steps):
            is_last = step == max_steps or self.options.remaining_seconds < 0
            if step % interval and step > 1 and not is_last:
                continue
            predictions = squeeze_outputs(self._predict_member(network, validation_inputs))
            loss = validation_target.compute_loss(predictions)
            if step == 1 or loss < best_loss:
                best_loss = loss
                best_step = step
                best = Network(network.layer_sizes, network.parameters.copy())
            if is_last or step > STOPPING_STEP_RATIO * best_step + STOPPING_EVALUATIONS * interval:
                break
        return best, best_step, step

    def _iterate_steps(
        self, inputs: Array, target: TrainingTarget, train_indices: Array, member: int
    ) -> Iterator[tuple[int, Network]]:
        """Train one network until the deadline. Yield each step, and the moving average."""
        params = self.params
        rng = np.random.default_rng([self.options.seed, member])
        outputs = target.outputs.astype(np.float32)
        layer_sizes = [inputs.shape[1], *[params["width"]] * params["depth"], outputs.shape[1]]
        network = Network(layer_sizes)
        network.initialize(rng, 0.0 if self._scaler else _compute_prior_logits(target, outputs))
        average = Network(layer_sizes)
        optimizer = Optimizer(network, params["learning_rate"], params["decay"])
        batches = self._iterate_batches(rng, train_indices, _choose_batch_rows(len(inputs)))
        for step, (indices, dropout_masks) in enumerate(batches, start=1):
            batch = inputs[indices]
            layers = network.forward(batch, dropout_masks)
            delta = _compute_output_gradient(layers[-1], outputs, target, indices)
            optimizer.apply_gradient(
                network.backward(batch, layers, delta, params["sparsity"]), step
            )
            averaging_rate = max(8 / (step + 7), MIN_AVERAGING_RATE)
            average.parameters += averaging_rate * (network.parameters - average.parameters)
            is_late = self.options.remaining_seconds < 0
            yield step, average
            if is_late:
                return

    def _iterate_batches(
        self, rng: np.random.Generator, indices: Array, batch_rows: int
    ) -> Iterator[tuple[Array, list[Array]]]:
        """Yield row indices and dropout masks. Slicing one mask is faster than drawing each."""
        keep_rate = np.float32(1 - self.params["dropout"])
        shape = (2 * batch_rows + DROPOUT_OFFSET_COUNT, self.params["width"])
        masks = (rng.random(shape, np.float32) < keep_rate) / keep_rate
        for _ in range(self.params["epochs"]):
            for batch in np.array_split(
                rng.permutation(indices), max(len(indices) // batch_rows, 1)
            ):
                offsets = rng.integers(0, DROPOUT_OFFSET_COUNT, self.params["depth"])
                yield batch, [masks[offset : offset + len(batch)] for offset in offsets]


def _choose_batch_rows(row_count: int) -> int:
    return int(np.clip(row_count // BATCHES_PER_EPOCH, MIN_BATCH_ROWS, MAX_BATCH_ROWS))


def _compute_prior_logits(target: TrainingTarget, outputs: Array) -> Array:
    frequencies = outputs.mean(axis=0).reshape(-1, *target.objective.output_shape)
    return target.objective.to_margin(frequencies).ravel()


def _compute_output_gradient(
    raw_outputs: Array, outputs: Array, target: TrainingTarget, indices: Array
) -> Array:
    predictions = target.objective.from_margin(raw_outputs)
    gradient = target.objective.compute_gradient(outputs[indices], predictions, HUBER_WIDTH)
    if target.sample_weight is not None:
        gradient *= target.sample_weight[indices, None]
    return np.asarray(gradient / len(indices))
