"""Chronos, a pretrained forecaster, from its authors' library."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar, override

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.errors import OofkitError, wrap_user_errors
from oofkit.features.embeddings import fetch_model_file
from oofkit.forecasting.forecaster import UnivariateModel
from oofkit.forecasting.history import compute_observed_mean
from oofkit.hashing import digest_file
from oofkit.models.base import ResourceProfile, register_model
from oofkit.tasks import Quantile, TrainingTarget

MODEL_FILENAMES = ("config.json", "model.safetensors")
BATCH_SERIES = 64  # Fills the matrix products, and keeps the activations under a gigabyte.
DECILES = [index / 10 for index in range(1, 10)]  # Every Chronos model predicts these quantiles.


@register_model
class Chronos(UnivariateModel):
    """Chronos, a pretrained transformer that forecasts each series from its own history.

    The parameter `model` is a repository on Hugging Face or a directory. `context` is the number
    of latest steps that it reads.
    """

    name = "chronos"
    library = "chronos-forecasting"
    extra = "forecast"
    defaults: ClassVar = {"model": "amazon/chronos-2", "context": 2048}
    resources = ResourceProfile(memory_multiplier=10, needs_isolated_process=True)

    @classmethod
    @override
    def list_weight_files(cls, params: Mapping[str, Any]) -> list[Path]:
        model = params["model"]
        with wrap_user_errors(f"Loading the parameter model={model!r} of chronos"):
            return [fetch_model_file(model, name) for name in MODEL_FILENAMES]

    @override
    def fit_history(self, X: pd.DataFrame, target: TrainingTarget) -> None:
        paths = self.list_weight_files(self.params)
        self._digests = {path.name: digest_file(path) for path in paths}
        self._effective_params = {"model": self.params["model"]}

    @override
    def forecast(self, series: Array, leads: Array) -> Array:
        paths = self.list_weight_files(self.params)
        if self._digests != {path.name: digest_file(path) for path in paths}:
            raise OofkitError(
                f"The files of {self.params['model']!r} have changed since training. Restore them, "
                "or train again."
            )
        import torch

        pipeline = _load_pipeline(paths[0].parent, *self._digests.values())
        torch.set_num_threads(self.options.threads)
        values = self.history.mask_unlaunched_steps()[:, -self.params["context"] :]
        # Single precision would lose the variation around a large mean.
        means = compute_observed_mean(values)
        starts = np.isnan(values).argmin(axis=1)
        lead_count = self.history.panel.gap + self.history.panel.horizon
        levels = [self.objective.quantile] if isinstance(self.objective, Quantile) else DECILES
        forecasts = np.full((len(values), lead_count), np.nan)
        indices = np.intersect1d(series, np.flatnonzero(~np.isnan(means)))
        # A batch is padded to its longest series, so similar lengths share one.
        for batch in batched(indices[starts[indices].argsort()], BATCH_SERIES, strict=False):
            contexts = [torch.tensor(values[i, starts[i] :] - means[i]).float() for i in batch]
            quantiles, _ = pipeline.predict_quantiles(
                contexts, prediction_length=lead_count, quantile_levels=levels
            )
            forecasts[list(batch)] = [item.mean(dim=-1).numpy().ravel() for item in quantiles]
        return self.look_up_forecasts(forecasts + means, series, leads)


@lru_cache(maxsize=1)
def _load_pipeline(directory: Path, *_digests: str) -> Any:
    """Return the model in `directory`, which the folds share until its files' digests change."""
    from chronos import BaseChronosPipeline
    from transformers.utils import logging

    logging.disable_progress_bar()
    return BaseChronosPipeline.from_pretrained(directory)
