"""`Features`: the steps from the raw table to a model's input."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal, Self, get_args

from oofkit.errors import OofkitError
from oofkit.features.base import Encoder, VectorizerOption
from oofkit.features.steps import clone_estimator, is_transformer

type OriginalMode = Literal["rows", "columns", "none"]

ORIGINAL_MODES = get_args(OriginalMode.__value__)


@dataclass(frozen=True, init=False)
class Features:
    """Steps from the raw table to a model's input, in order.

    Parameters
    ----------
    *steps : callable, transformer, Encoder, Features or list of these
        A function receives a DataFrame of the training and test rows together, without the
        target, and returns one with the same rows. A transformer receives `fit(X, y)` inside each
        fold. An encoder or a vectorizer option from `oofkit.features` acts after all other steps.
    original : {"rows", "columns", "none"}, optional
        How to use the original dataset behind a synthetic competition: as training-only rows, as
        columns of target means, or not at all. By default the last value that a nested `Features`
        sets, or else "rows".

    Examples
    --------
    >>> from oofkit.features import TargetEncoding
    >>> def add_family_size(table):
    ...     return table.assign(family_size=table.SibSp + table.Parch)
    >>> len(Features(add_family_size, TargetEncoding()).encoders)
    1
    """

    steps: tuple[Any, ...]
    encoders: tuple[Encoder, ...]
    explicit_options: tuple[VectorizerOption, ...]
    explicit_original: OriginalMode | None

    def __init__(self, *steps: Any, original: OriginalMode | None = None) -> None:
        if original is not None and original not in ORIGINAL_MODES:
            raise OofkitError(f"original must be one of {ORIGINAL_MODES}; got {original!r}.")
        flattened_steps: list[Any] = []
        nested_original = None
        for step in _flatten_lists(steps):
            if isinstance(step, Features):
                flattened_steps += (*step.steps, *step.encoders, *step.explicit_options)
                nested_original = step.explicit_original or nested_original
            elif step is not None:
                _validate_step(step, len(flattened_steps))
                flattened_steps.append(step)
        encoders = tuple(step for step in flattened_steps if isinstance(step, Encoder))
        options = _deduplicate_options(flattened_steps)
        user_steps = tuple(
            step for step in flattened_steps if not isinstance(step, Encoder | VectorizerOption)
        )
        object.__setattr__(self, "steps", user_steps)
        object.__setattr__(self, "encoders", encoders)
        object.__setattr__(self, "explicit_options", options)
        object.__setattr__(self, "explicit_original", original or nested_original)

    @property
    def original(self) -> OriginalMode:
        """How the original dataset is used."""
        return self.explicit_original or "rows"

    @property
    def options(self) -> tuple[VectorizerOption, ...]:
        """The vectorizer options, including those that the encoders require."""
        required = [option for encoder in self.encoders for option in encoder.required_options]
        return _deduplicate_options([*required, *self.explicit_options])

    @property
    def shared_steps(self) -> tuple[Any, ...]:
        """The functions before the first transformer, which run once for all folds."""
        return tuple(takewhile(lambda step: not is_transformer(step), self.steps))

    @property
    def fold_steps(self) -> tuple[Any, ...]:
        """The first transformer and the steps after it, which run in each fold."""
        return self.steps[len(self.shared_steps) :]

    @property
    def dataset_features(self) -> Self:
        """The part of these features that is computed once for all folds."""
        return type(self)(self.shared_steps, self.options, original=self.original)

    @property
    def components(self) -> tuple[Any, ...]:
        """The values that determine the output, without any fitted state of the transformers."""
        steps = [
            clone_estimator(step) if hasattr(step, "get_params") else step for step in self.steps
        ]
        options = [(option, option.digest_inputs()) for option in self.explicit_options]
        return steps, (*self.encoders, *options), self.original

    def drop_shared_steps(self) -> Self:
        """Return the steps that remain to be run in each fold."""
        return type(self)(self.fold_steps, self.encoders, self.explicit_options)


def _flatten_lists(steps: Iterable[Any]) -> Iterator[Any]:
    for step in steps:
        yield from _flatten_lists(step) if isinstance(step, list | tuple) else (step,)


def _deduplicate_options(steps: list[Any]) -> tuple[VectorizerOption, ...]:
    """Keep the last option of each class, in an order that lets equal sets share a dataset."""
    options = {type(step).__name__: step for step in steps if isinstance(step, VectorizerOption)}
    return tuple(options[name] for name in sorted(options))


def _validate_step(step: Any, index: int) -> None:
    if isinstance(step, type):
        raise OofkitError(
            f"Feature step {index + 1} must be an instance; got the class {step.__name__}. "
            f"Pass {step.__name__}()."
        )
    if not (callable(step) or is_transformer(step) or isinstance(step, Encoder | VectorizerOption)):
        raise OofkitError(
            f"Feature step {index + 1} must be a function, an Encoder, or a transformer with fit() "
            f"and transform(); got {step!r:.60}."
        )
