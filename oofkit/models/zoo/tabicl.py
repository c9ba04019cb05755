"""TabICL, a pretrained transformer, from its authors' library."""

import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, ClassVar, override

from oofkit.errors import OofkitError
from oofkit.features import FeatureMatrix
from oofkit.models.base import ResourceProfile, register_model
from oofkit.models.zoo.scikit_learn import SklearnModel
from oofkit.tasks import TrainingTarget


@register_model
class TabICL(SklearnModel):
    """TabICL, a pretrained transformer that reads the training rows as its context."""

    name = "tabicl"
    library = "tabicl"
    extra = "pretrained"
    resources = ResourceProfile(memory_multiplier=1000, needs_isolated_process=True, min_gpu_rows=0)
    classifier_path = "tabicl.TabICLClassifier"
    regressor_path = "tabicl.TabICLRegressor"
    max_rows = 100_000
    defaults: ClassVar = {"n_estimators": 4, "batch_size": 1}

    @classmethod
    @override
    def list_weight_files(cls, params: Mapping[str, Any]) -> list[Path]:
        from huggingface_hub import constants

        repository = Path(constants.HF_HUB_CACHE, "models--jingang--TabICL")
        revisions = (path.read_text() for path in repository.glob("refs/main"))
        return [
            path for revision in revisions for path in repository.glob(f"snapshots/{revision}/*")
        ]

    @override
    def build_estimator(self, target: TrainingTarget, params: dict[str, Any]) -> Any:
        options = self.options
        settings = {
            "device": options.device,
            "n_jobs": options.threads,
            "random_state": options.seed,
        }
        return super().build_estimator(target, settings | params)

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

        try:
            with redirect_stdout(io.StringIO()):  # The library announces its download.
                super().fit(X, target)
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            raise OofkitError(
                "TabICL's checkpoint could not be downloaded from huggingface.co/jingang/TabICL. "
                "Check the connection, or pass a local file as the parameter model_path."
            ) from error
        if self.options.device == "cuda":
            # The saved model then uses a GPU only on a machine that has one.
            self._estimator.device = None
