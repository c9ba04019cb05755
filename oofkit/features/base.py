"""The interface of encoders, which add columns inside each fold."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol

from oofkit.features.columns import VectorizerOption
from oofkit.features.matrix import FeatureMatrix
from oofkit.features.training_target import TrainingTarget, simplify_target

MAX_ENCODED_ELEMENTS = 120_000_000


@dataclass(frozen=True)
class FoldData:
    """The input of an encoder in one fold.

    Attributes
    ----------
    matrix : FeatureMatrix
        The fold's training rows, followed by the rows to predict. Statistics that use no label,
        such as counts, may use all of them.
    target : TrainingTarget
        The labels of the training rows.
    """

    matrix: FeatureMatrix
    target: TrainingTarget

    @property
    def X_train(self) -> FeatureMatrix:
        """The training rows of `matrix`."""
        return self.matrix.take(slice(len(self.target.y)))

    @cached_property
    def simplified_target(self) -> TrainingTarget:
        """The target with rare classes merged or outlying values clipped."""
        return simplify_target(self.target)


class FittedEncoder(Protocol):
    """The picklable state of an encoder that was fitted in one fold."""

    def transform(self, matrix: FeatureMatrix) -> FeatureMatrix:
        """Return the added columns for rows that were not trained on."""


class Encoder:
    """Base class of encoders. A subclass is a frozen dataclass that holds only parameters.

    An encoder is fitted once per fold and target, and every model shares the result.

    Attributes
    ----------
    required_options : tuple of VectorizerOption
        The options that produce the encoder's input. Their sparse block is hidden from the model.
    """

    required_options: ClassVar[tuple[VectorizerOption, ...]] = ()

    def fit_transform(self, fold: FoldData) -> tuple[FittedEncoder, FeatureMatrix]:
        """Fit on one fold and compute the added columns.

        Parameters
        ----------
        fold : FoldData
            The fold's rows and the labels of its training rows.

        Returns
        -------
        fitted_encoder : FittedEncoder
            The state that encodes new rows.
        columns : FeatureMatrix
            The added columns for every row of `fold.matrix`. No training row's value depends on
            its own label, and the other rows' values equal those of `fitted_encoder.transform`.
        """
        raise NotImplementedError
