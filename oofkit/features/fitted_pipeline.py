"""The fitted state of `Features`: one stage that all folds share, and one stage per fold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.competition import find_unvalidated_terms
from oofkit.evaluation import Evaluator
from oofkit.features.matrix import FeatureMatrix
from oofkit.features.pipeline import Features
from oofkit.features.steps import (
    FunctionStep,
    StepTable,
    TransformerStep,
    append_columns,
    concatenate_rows,
    get_columns,
    insert_rows,
    select_columns,
    take_rows,
)
from oofkit.features.target_encoding import OriginalTargetMeans
from oofkit.features.vectorizer import Vectorizer, VectorizerConfig

type SharedTable = StepTable | FeatureMatrix
"""The output of the shared stage: a matrix, unless a fold step or the model needs the table."""

ORIGINAL_INDICATOR_NAME = "is original"


class SharedFeaturePipeline:
    """The steps that use none of the competition's labels, fitted once on all rows.

    Parameters
    ----------
    features : Features
        Its `dataset_features` are run.
    config : VectorizerConfig
        The roles of the columns.
    keeps_frame : bool
        Return the functions' output as it is, rather than as a `FeatureMatrix`.
    """

    def __init__(self, features: Features, config: VectorizerConfig, *, keeps_frame: bool) -> None:
        self._steps = [FunctionStep(function) for function in features.shared_steps]
        self._original_mode = features.original
        self.config = config
        self._keeps_frame = keeps_frame
        self._vectorizer: Vectorizer | None = None
        self._original_means: OriginalTargetMeans | None = None

    def fit_transform(
        self, table: pd.DataFrame, original_y: Array, evaluator: Evaluator
    ) -> SharedTable:
        """Fit on a competition's table.

        Parameters
        ----------
        table : DataFrame
            The training rows, the test rows, and then any original rows.
        original_y : ndarray of shape (original_rows, targets)
            The original rows' labels on the training scale.
        evaluator : Evaluator
            Its folds decide which calendar terms `config` withholds.

        Returns
        -------
        DataFrame, csr_array or FeatureMatrix
            The same rows. The original rows are present only under `original="rows"`.
        """
        competition_count = len(table) - len(original_y)
        if len(original_y) and self._original_mode == "columns":
            self._original_means = OriginalTargetMeans.fit(table, original_y, evaluator.targets)
        if self._original_mode != "rows":
            table = table[:competition_count]
        self._stored_count = len(table)
        self._has_original_rows = len(table) > competition_count
        output = table
        for step in self._steps:
            output = step.fit_transform(output)
        self._columns = get_columns(output)
        is_original = np.arange(len(table)) >= competition_count
        output = self._append_original_columns(output, table, is_original)
        if isinstance(output, pd.DataFrame):
            terms = find_unvalidated_terms(output[:competition_count], evaluator.cv_plan)
            self.config = replace(self.config, withheld_terms=tuple(terms))
        if self._keeps_frame:
            return output
        self._vectorizer = Vectorizer(self.config)
        return self._vectorizer.fit_transform(output)

    def transform(
        self, table: pd.DataFrame, stored_table: pd.DataFrame, stored_indices: Array
    ) -> SharedTable:
        """Transform new rows.

        Parameters
        ----------
        table : DataFrame
            The new rows, with the columns and dtypes of `stored_table`.
        stored_table : DataFrame
            The table that `fit_transform` received.
        stored_indices : ndarray of int of shape (rows,)
            For each new row, the stored row that it is, or -1.

        Returns
        -------
        DataFrame, csr_array or FeatureMatrix
        """
        output = table = table.reset_index(drop=True)
        if self._steps:
            stored_table = stored_table[: self._stored_count]
            output, positions = insert_rows(stored_table, table, stored_indices)
            for step in self._steps:
                output = step.transform(output, self._stored_count)
            output = take_rows(output, positions)
        output = select_columns(output, self._columns)
        output = self._append_original_columns(output, table, np.zeros(len(table), bool))
        if self._vectorizer is None:
            return output
        return self._vectorizer.transform(output)

    def _append_original_columns(
        self, output: StepTable, table: pd.DataFrame, is_original: Array
    ) -> StepTable:
        if self._original_means is not None:
            return append_columns(output, self._original_means.transform(table))
        if self._has_original_rows:
            return append_columns(output, pd.DataFrame({ORIGINAL_INDICATOR_NAME: is_original}))
        return output


class FoldFeatures(NamedTuple):
    """The output of the fold stage. Each form is None unless it was requested and exists."""

    frame: pd.DataFrame | None
    matrix: FeatureMatrix | None


class FoldFeaturePipeline:
    """The transformers and the later functions of one fold, and then the vectorizer.

    Parameters
    ----------
    steps : sequence of TransformerStep or FunctionStep
        The fold steps, in order.
    config : VectorizerConfig
        The roles of the columns.
    needs_matrix : bool
        Vectorize the steps' output. A sparse output always becomes a matrix.
    """

    def __init__(
        self,
        steps: Sequence[TransformerStep | FunctionStep],
        config: VectorizerConfig,
        *,
        needs_matrix: bool,
    ) -> None:
        self._steps = steps
        self._vectorizer = Vectorizer(config) if needs_matrix else None
        self._function_inputs: dict[int, StepTable] = {}
        self._stored_indices = np.empty(0, np.intp)

    def fit_transform(
        self, table: SharedTable, y: pd.Series | pd.DataFrame, stored_indices: Array
    ) -> FoldFeatures:
        """Fit on the first `len(y)` rows of `table`, and transform all of its rows.

        `stored_indices` holds each row's index in the competition's table.
        """
        if isinstance(table, FeatureMatrix):
            return FoldFeatures(None, table)
        for index, step in enumerate(self._steps):
            if isinstance(step, TransformerStep):
                train_output = step.fit_transform(take_rows(table, slice(len(y))), y)
                other_output = step.transform(take_rows(table, slice(len(y), None)))
                table = concatenate_rows(train_output, other_output)
            else:
                # A function may aggregate across rows, so new rows need this fold's rows too.
                self._function_inputs[index] = table
                self._stored_indices = stored_indices
                table = step.fit_transform(table)
        self._columns = get_columns(table)
        frame = table if isinstance(table, pd.DataFrame) else None
        if frame is None:
            self._vectorizer = Vectorizer()
        if self._vectorizer is None:
            return FoldFeatures(frame, None)
        matrix = self._vectorizer.fit_transform(table)
        return FoldFeatures(frame, matrix)

    def transform(self, table: SharedTable, stored_indices: Array) -> FoldFeatures:
        """Transform new rows, whose index in the competition's table is given, or else -1."""
        if isinstance(table, FeatureMatrix):
            return FoldFeatures(None, table)
        fold_indices = pd.Index(self._stored_indices).get_indexer(stored_indices)
        for index, step in enumerate(self._steps):
            if isinstance(step, TransformerStep):
                table = step.transform(table)
            else:
                stored_table = self._function_inputs[index]
                table = select_columns(table, get_columns(stored_table))
                table, positions = insert_rows(stored_table, table, fold_indices)
                table = take_rows(step.transform(table, stored_table.shape[0]), positions)
        table = select_columns(table, self._columns)
        frame = table if isinstance(table, pd.DataFrame) else None
        if self._vectorizer is None:
            return FoldFeatures(frame, None)
        return FoldFeatures(frame, self._vectorizer.transform(table))
