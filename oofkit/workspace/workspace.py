"""The facade of the Python API. Each base class has the methods of one module of commands."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, Self

from oofkit.metrics import Metric
from oofkit.workspace.creation import create_workspace
from oofkit.workspace.ensemble_methods import EnsembleMethods
from oofkit.workspace.submission_methods import SubmissionMethods
from oofkit.workspace.train_methods import TrainMethods


class Workspace(TrainMethods, EnsembleMethods, SubmissionMethods):
    """An existing workspace. Every method that changes its leaderboard rewrites submission.csv.

    Parameters
    ----------
    path : str or Path, default="."
        The workspace directory.
    metric : Metric, optional
        A `custom_metric` that replaces the metric in competition.toml.
    device : {"cpu", "cuda"}, default="cpu"
        "cuda" runs XGBoost, CatBoost, RealMLP, TabM and TabICL on the GPU.
    cluster : str, optional
        The address of a Dask scheduler on which to fit folds.
    """

    @classmethod
    def create(
        cls,
        source: str | Path | None,
        dir: str | Path | None = None,
        *,
        metric: str | Metric | None = None,
        target: str | Sequence[str] | None = None,
        id: str | None = None,
        device: str = "cpu",
        cluster: str | None = None,
    ) -> Self:
        """Create a workspace, or update its data from the source.

        Parameters
        ----------
        source : str, Path or None
            A competition's slug or URL, or a directory or zip of its files. None opens `dir`.
        dir : str or Path, optional
            The workspace directory; `./<slug>` by default.
        metric : str or Metric, optional
            A metric's name, which is stored in competition.toml, or a `custom_metric`.
        target : str or sequence of str, optional
            The target columns, if they cannot be inferred.
        id : str, optional
            The id column, if it cannot be inferred.
        device, cluster : str, optional
            As in `Workspace`.

        Returns
        -------
        Workspace
            The workspace, with nothing trained.
        """
        metric_name = metric if isinstance(metric, str) else None
        custom_metric = None if isinstance(metric, str) else metric
        targets = [target] if isinstance(target, str) else target and list(target)
        root = create_workspace(source, dir, {"metric": metric_name, "target": targets, "id": id})
        return cls(root, metric=custom_metric, device=device, cluster=cluster)

    def __repr__(self) -> str:
        return f"Workspace({str(self.path)!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("what code reads from a Workspace cannot be fingerprinted")
