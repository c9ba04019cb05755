"""Arithmetic features: sums, differences, products, ratios, remainders and group means."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import ClassVar, Self, override

import numpy as np

from oofkit.arrays import Array, subsample_rows
from oofkit.features.base import MAX_ENCODED_ELEMENTS, Encoder, FoldData
from oofkit.features.matrix import MIN_CATEGORICAL_LEVELS, FeatureMatrix
from oofkit.features.selection import MAX_PROXY_ROWS, fit_proxy_model

type Columns = dict[str, Array]

MAX_INPUT_COLUMNS = 40  # The proxy model's time grows with its columns.
MAX_PAIRED_COLUMNS = 10  # Their 45 pairs give 180 expressions to rank.
MAX_AGGREGATED_COLUMNS = 5  # Each gives up to nine expressions.
MAX_GROUP_COLUMNS = 3  # Each gives two expressions for each aggregated column.
MAX_NESTED_EXPRESSIONS = 3  # Each gives 40 expressions in the second round.
MIN_DISTINCT_VALUES = 3  # A tree splits on an indicator directly.
MODULI = (1, 10, 100)  # The decimals and the last digits, which reveal rounding.
OPERATIONS = {"+": np.add, "−": np.subtract, "×": np.multiply, "/": np.divide}


@dataclass(frozen=True, eq=False)
class FeatureExpression:
    """A column computed as `operation(*operands)`.

    With `group_name`, the last argument is the first operand's mean within that column's groups.
    """

    name: str
    operation: Callable[..., Array]
    operands: tuple[str, ...]
    group_name: str | None = None
    group_means: Array | None = None

    def fit(self, columns: Columns) -> Self:
        """Return the expression with its group means."""
        if self.group_name is None:
            return self
        means = _compute_group_means(columns[self.operands[0]], columns[self.group_name])
        return replace(self, group_means=np.append(means, np.nan))

    def transform(self, columns: Columns) -> Array:
        """Compute the column, with NaN in place of an infinity."""
        arguments = [columns[name] for name in self.operands]
        if self.group_name is not None and self.group_means is not None:
            groups = columns[self.group_name].astype(np.intp)
            means = self.group_means.take(groups, mode="clip")
            # An unseen group's mean is that of its new rows, as it would have been in test.
            if (is_unseen := groups >= len(self.group_means) - 1).any():
                means[is_unseen] = _compute_group_means(arguments[0], groups)[groups[is_unseen]]
            arguments.append(means)
        with np.errstate(all="ignore"):
            values = self.operation(*arguments).astype(np.float32)
        return np.where(np.isfinite(values), values, np.nan)


@dataclass(frozen=True)
class FittedArithmetic:
    """The `selected` expressions, and the `nested` ones that they may use as operands."""

    nested: list[FeatureExpression]
    selected: list[FeatureExpression]

    def transform(self, matrix: FeatureMatrix) -> FeatureMatrix:
        """Compute the selected expressions."""
        columns = {name: matrix.get_groups(index) for index, name in enumerate(matrix.names)}
        columns |= {expression.name: expression.transform(columns) for expression in self.nested}
        outputs = {expression.name: expression.transform(columns) for expression in self.selected}
        return FeatureMatrix.from_columns(outputs, len(matrix), dtype=np.float32)


@dataclass(frozen=True)
class Arithmetic(Encoder):
    """Adds the arithmetic combinations of columns that have the highest gain in a proxy model.

    A second round combines the best expressions of the first round with the input columns.

    Parameters
    ----------
    most : int, default=12
        Maximum number of added columns.
    """

    version: ClassVar[int] = 2
    most: int = 12

    @override
    def fit_transform(self, fold: FoldData) -> tuple[FittedArithmetic, FeatureMatrix]:
        matrix = fold.matrix
        train_count = len(fold.target.y)
        rows = np.arange(train_count)[subsample_rows(train_count, MAX_PROXY_ROWS // 2)]
        gains = fit_proxy_model(matrix, fold.simplified_target, rows).feature_importance("gain")
        input_indices = _rank_by_gain(gains, MAX_INPUT_COLUMNS)
        columns = {matrix.names[index]: matrix.values[:, index] for index in input_indices}
        sample = {name: values[rows] for name, values in columns.items()}
        level_counts = dict(zip(matrix.names, matrix.level_counts, strict=True))
        numeric_names = [
            name
            for name in columns
            if not level_counts[name] and len(np.unique(sample[name])) >= MIN_DISTINCT_VALUES
        ][:MAX_PAIRED_COLUMNS]
        group_names = [name for name in columns if level_counts[name] >= MIN_CATEGORICAL_LEVELS]
        sampled_fold = FoldData(
            FeatureMatrix.from_columns(sample, len(rows), level_counts),
            fold.target.take(rows).simplify(),
        )
        max_count = min(self.most, MAX_ENCODED_ELEMENTS // len(matrix))

        expressions = [
            *_generate_binary_expressions(combinations(numeric_names, 2)),
            *_generate_unary_expressions(numeric_names, group_names[:MAX_GROUP_COLUMNS]),
        ]
        expressions = _select_expressions(expressions, sample, sampled_fold, max_count)
        nested = [expression.fit(columns) for expression in expressions[:MAX_NESTED_EXPRESSIONS]]
        for expression in nested:
            columns[expression.name] = expression.transform(columns)
            sample[expression.name] = columns[expression.name][rows]
        expressions += _generate_binary_expressions(
            (expression.name, name) for expression in nested for name in numeric_names
        )
        expressions = _select_expressions(expressions, sample, sampled_fold, max_count)
        fitted = FittedArithmetic(nested, [expression.fit(columns) for expression in expressions])
        return fitted, fitted.transform(matrix)


def _compute_group_means(values: Array, groups: Array) -> Array:
    is_present = ~np.isnan(values)
    sums = np.bincount(groups.astype(np.intp), np.where(is_present, values, 0))
    with np.errstate(all="ignore"):
        return sums / np.bincount(groups.astype(np.intp), is_present)


def _rank_by_gain(gains: Array, max_count: int) -> list[int]:
    return [index for index in np.argsort(-gains, kind="stable")[:max_count] if gains[index]]


def _select_expressions(
    expressions: list[FeatureExpression], sample: Columns, sampled_fold: FoldData, max_count: int
) -> list[FeatureExpression]:
    if not expressions:
        return []
    inputs = sampled_fold.matrix
    columns = {
        expression.name: expression.fit(sample).transform(sample) for expression in expressions
    }
    matrix = inputs.concatenate_columns([FeatureMatrix.from_columns(columns, len(inputs))])
    model = fit_proxy_model(
        matrix, sampled_fold.target, np.arange(len(matrix)), feature_fraction=0.3
    )
    gains = model.feature_importance("gain")[len(inputs.names) :]
    return [expressions[index] for index in _rank_by_gain(gains, max_count)]


def _generate_binary_expressions(pairs: Iterable[tuple[str, str]]) -> Iterator[FeatureExpression]:
    for left, right in pairs:
        for symbol, operation in OPERATIONS.items():
            yield FeatureExpression(f"({left} {symbol} {right})", operation, (left, right))


def _generate_unary_expressions(
    numeric_names: list[str], group_names: list[str]
) -> Iterator[FeatureExpression]:
    for name in numeric_names[:MAX_AGGREGATED_COLUMNS]:
        for modulus in MODULI:
            operation = partial(_compute_remainder, modulus)
            yield FeatureExpression(f"{name} mod {modulus}", operation, (name,))
        for group in group_names:
            yield FeatureExpression(f"mean {name} by {group}", _get_group_mean, (name,), group)
            yield FeatureExpression(f"{name} − mean by {group}", np.subtract, (name,), group)


def _compute_remainder(modulus: int, values: Array) -> Array:
    return np.round(values % modulus, 4)


def _get_group_mean(_values: Array, group_means: Array) -> Array:
    return group_means
