"""RealMLP and TabM, from their authors' library. They stop early on an inner split of the fold."""

import io
import logging
import math
import pickle
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, override

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.features import FeatureMatrix, NumericPreprocessor
from oofkit.models.base import Model, ResourceProfile, register_model
from oofkit.models.sklearn_adapter import predict_outputs, resample_rows
from oofkit.tasks import ClassObjective, Quantile, SquaredError, TrainingTarget

TIMING_ROWS = 1000  # Enough batches to time an epoch.
MAX_EPOCHS = 1000  # Early stopping ends a fit long before.
MIN_CONVERGED_EPOCHS = 16  # TabM's own early-stopping timeout.


class PytabkitModel(Model):
    """A pytabkit estimator. It takes no sample weights, so its rows are resampled by weight."""

    library = "pytabkit"
    extra = "nets"
    objectives: ClassVar = {
        SquaredError: ("Regressor", "rmse"),
        Quantile: ("Regressor", "mae"),
        ClassObjective: ("Classifier", "cross_entropy"),
    }
    shifted_objectives = (Quantile,)
    resources = ResourceProfile(memory_multiplier=20, needs_isolated_process=True, min_gpu_rows=0)
    class_prefix: ClassVar[str]

    @classmethod
    @override
    def validate_params(cls, params: Mapping[str, Any]) -> None:
        """Accept all names: the library's constructor validates them."""

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        self._preprocessor = NumericPreprocessor("none", max_levels=0).fit(X)
        indices = resample_rows(target, self.options.seed)
        X = X.take(indices)
        target = target.take(indices)
        masks = [target.get_validation_mask(1)]
        if target.uses_all_rows:
            # TabM cannot be refitted, so each of two fits trains on the other's validation rows.
            masks.append(target.get_validation_mask(1, rotation=1))
        if not math.isinf(self.options.deadline):
            requested_epochs = self.params.get("n_epochs", MAX_EPOCHS)
            affordable_epochs = self._estimate_affordable_epochs(X, target) // len(masks)
            epochs = min(max(affordable_epochs, 1), requested_epochs)
            self._effective_params = {"n_epochs": epochs}
            self.is_truncated = epochs < min(MIN_CONVERGED_EPOCHS, requested_epochs)
        params = self.params | self._effective_params
        self._estimator = [self._fit_estimator(X, target, mask, params) for mask in masks]

    @override
    def predict(self, X: FeatureMatrix) -> Array:
        frame = self._build_frame(X)
        with _import_pytabkit():
            return np.mean([predict_outputs(e, frame, self.objective) for e in self._estimator], 0)

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling the estimator imports pytabkit, which only `_import_pytabkit` can do.
        return vars(self) | {"_estimator": pickle.dumps(vars(self).get("_estimator"))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with _import_pytabkit():
            fitted = _CpuUnpickler(io.BytesIO(state["_estimator"])).load()
            vars(self).update(state, _estimator=fitted if isinstance(fitted, list) else [fitted])

    def _estimate_affordable_epochs(self, X: FeatureMatrix, target: TrainingTarget) -> int:
        """Time short fits on a subsample. Of pytabkit's models, only RealMLP has a time limit."""
        indices = target.subsample_indices(TIMING_ROWS)
        sample = target.take(indices)
        durations = []
        for epochs in (1, 1, 2):  # The first fit also imports the library.
            start_time = time.monotonic()
            mask = sample.get_validation_mask(1)
            self._fit_estimator(X.take(indices), sample, mask, self.params | {"n_epochs": epochs})
            durations.append(time.monotonic() - start_time)
        epoch_seconds = max(durations[2] - durations[1], durations[2] / 3) * len(X) / len(indices)
        return int(self.options.remaining_seconds / epoch_seconds) - 1

    def _fit_estimator(
        self,
        X: FeatureMatrix,
        target: TrainingTarget,
        is_validation: Array,
        params: Mapping[str, Any],
    ) -> Any:
        suffix, metric_name = self.select_objective(target)
        with _import_pytabkit() as pytabkit, tempfile.TemporaryDirectory() as directory:
            estimator = getattr(pytabkit, f"{self.class_prefix}_{suffix}")(
                device=self.options.device,
                random_state=self.options.seed,
                n_threads=self.options.threads,
                val_metric_name=metric_name,
                tmp_folder=directory,
                verbosity=0,
                **params,
            )
            estimator.fit(self._build_frame(X), target.y, val_idxs=np.flatnonzero(is_validation))
        return estimator

    def _build_frame(self, X: FeatureMatrix) -> pd.DataFrame:
        frame = pd.DataFrame(self._preprocessor.transform(X, np.float32))
        return frame.astype(dict.fromkeys(X.categorical_indices, "category")).rename(columns=str)


@register_model
class RealMLP(PytabkitModel):
    """RealMLP, a neural network with tuned defaults."""

    name = "realmlp"
    class_prefix = "RealMLP_TD"
    defaults: ClassVar = {"n_epochs": 96}
    search_space: ClassVar = {"lr": (0.02, 0.3), "p_drop": (0.0, 0.3)}

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for estimator in self._estimator:
            estimator.to("cpu")  # It also stores the name of its device.


@register_model
class TabM(PytabkitModel):
    """TabM, an ensemble of neural networks that share their weights."""

    name = "tabm"
    class_prefix = "TabM_D"
    defaults: ClassVar = {"num_emb_type": "pwl", "tabm_k": 16, "d_block": 256}
    search_space: ClassVar = {"lr": (3e-4, 5e-3), "dropout": (0.0, 0.3)}


class _CpuUnpickler(pickle.Unpickler):
    """Maps tensors and devices to the CPU, so that a model from a GPU loads on any machine."""

    @override
    def find_class(self, module: str, name: str) -> Any:
        import torch

        value = super().find_class(module, name)
        if value is torch.storage._load_from_bytes:
            return lambda content: torch.load(io.BytesIO(content), "cpu", weights_only=False)
        return (lambda *_: torch.device("cpu")) if value is torch.device else value


@contextmanager
def _import_pytabkit() -> Iterator[Any]:
    """Yield the library, with Lightning's log messages and warnings suppressed."""
    import torch

    # pytabkit still decorates functions with this compiler, which PyTorch has removed.
    vars(torch.jit).setdefault("script", lambda function: function)
    import pytabkit

    disabled_level = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning")
            yield pytabkit
    finally:
        logging.disable(disabled_level)
