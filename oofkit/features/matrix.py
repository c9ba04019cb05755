"""The numeric input of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy

from oofkit.arrays import Array

type SparseMatrix = scipy.sparse.csr_array
"""An alias is evaluated lazily, so a dense table never waits for `scipy.sparse` to load."""

MAX_FLOAT64_ELEMENTS = 2_000_000  # Beyond this, memory matters more than the last digits.
MIN_CATEGORICAL_LEVELS = 3  # Two levels are one indicator, in any order.


@dataclass(frozen=True)
class FeatureMatrix:
    """Named numeric columns, and an optional sparse block.

    Attributes
    ----------
    values : ndarray of shape (rows, columns)
        Column-major floats. A missing value is NaN.
    names : tuple of str
        The name of each column of `values`.
    level_counts : tuple of int
        For each column, its number of categories if it holds category codes, or else 0. In new
        rows, an unseen category's code is this count, or with two levels the more frequent code.
    sparse : csr_array of shape (rows, sparse_columns), optional
        Further unnamed columns, such as n-grams.
    group_codes : mapping of str to ndarray of shape (rows,)
        For a column of new rows with unseen categories, codes that tell those apart.
    """

    values: Array
    names: tuple[str, ...]
    level_counts: tuple[int, ...]
    sparse: SparseMatrix | None = None
    group_codes: Mapping[str, Array] | None = None

    @classmethod
    def from_columns(
        cls,
        columns: Mapping[str, Array],
        row_count: int,
        level_counts: Mapping[str, int] = {},
        dtype: np.dtype | type | None = None,
    ) -> Self:
        """Build a matrix from named columns.

        Parameters
        ----------
        columns : mapping of str to ndarray of shape (row_count,)
            The columns, in order.
        row_count : int
            Number of rows, which an empty `columns` does not determine.
        level_counts : mapping of str to int, optional
            The number of categories of each column that holds category codes.
        dtype : dtype, optional
            By default float64 for a small matrix and float32 for a large one.

        Returns
        -------
        FeatureMatrix
        """
        if dtype is None:
            dtype = np.float64 if row_count * len(columns) <= MAX_FLOAT64_ELEMENTS else np.float32
        values = np.empty((row_count, len(columns)), dtype, order="F")
        for index, column in enumerate(columns.values()):
            values[:, index] = column
        return cls(values, tuple(columns), tuple(level_counts.get(name, 0) for name in columns))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def categorical_indices(self) -> list[int]:
        """Indices of the columns of unordered codes. A two-level column counts as numeric."""
        counts = enumerate(self.level_counts)
        return [index for index, count in counts if count >= MIN_CATEGORICAL_LEVELS]

    @property
    def size_bytes(self) -> int:
        """Approximate memory use."""
        return self.values.nbytes + (0 if self.sparse is None else 2 * self.sparse.data.nbytes)

    def get_groups(self, index: int) -> Array:
        """Return a column whose values are equal only within one category, seen or not."""
        return (self.group_codes or {}).get(self.names[index], self.values[:, index])

    def take(self, rows: Array | slice) -> Self:
        """Return the rows selected by indices, a boolean mask or a slice."""
        if isinstance(rows, slice):
            values = self.values[rows]
        else:
            rows = np.flatnonzero(rows) if rows.dtype == bool else rows
            values = self.values.T.take(rows, axis=1).T
        sparse = None if self.sparse is None else self.sparse[rows]
        return replace(self, values=values, sparse=sparse, group_codes=None)

    def map_chunks(self, function: Callable[[Self], Array], chunk_rows: int) -> Array:
        """Apply `function` to `chunk_rows` rows at a time, which bounds its memory."""
        starts = range(0, max(len(self), 1), chunk_rows)
        return np.concatenate([function(self.take(slice(i, i + chunk_rows))) for i in starts])

    def take_columns(self, indices: Array) -> Self:
        """Return the dense columns at `indices`, and the whole sparse block."""
        return replace(
            self,
            values=self.values.T[indices].T,
            names=tuple(self.names[index] for index in indices),
            level_counts=tuple(self.level_counts[index] for index in indices),
        )

    def to_dense(self) -> FeatureMatrix:
        """Return the matrix with its sparse block appended to the dense columns."""
        if self.sparse is None:
            return self
        column_count = self.sparse.shape[1]
        names = tuple(f"sparse {index}" for index in range(column_count))
        block = FeatureMatrix(self.sparse.toarray(order="F"), names, (0,) * column_count)
        return replace(self, sparse=None).concatenate_columns([block])

    def concatenate_columns(self, others: Sequence[FeatureMatrix]) -> FeatureMatrix:
        """Append the dense columns of `others`, keeping this matrix's dtype and sparse block."""
        if not others:
            return self
        matrices = [self, *others]
        return FeatureMatrix(
            np.concatenate([matrix.values.T for matrix in matrices], dtype=self.values.dtype).T,
            tuple(name for matrix in matrices for name in matrix.names),
            tuple(count for matrix in matrices for count in matrix.level_counts),
            self.sparse,
        )
