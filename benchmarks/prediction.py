"""The speed of an exported solution from a 20 s search.

    python benchmarks/prediction.py [search] [predict]

`predict` alone reuses the last search's workspace. A large table is timed in CPU seconds, with the
folds in one thread, so that the models' part of the total does not depend on the core count.
"""

import statistics
import time
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pandas as pd
from harness import (
    WORK_DIRECTORY,
    make_competition,
    make_empty_directory,
    measure_seconds,
    print_header,
    print_row,
    run_sections,
)

from oofkit import Workspace, load_solution
from oofkit.models import MODELS
from oofkit.training import predictor

SEARCH_SECONDS = 20
TRAIN_ROW_COUNT = 5000
PREDICTED_ROW_COUNT = 200_000
COLUMN_COUNT = 15
SINGLE_ROW_COUNT = 9


def run_search() -> None:
    source = make_competition(TRAIN_ROW_COUNT, COLUMN_COUNT)
    workspace = Workspace.create(source, make_empty_directory("searched"), metric="auc")
    print(workspace.run(time=SEARCH_SECONDS))


def measure_prediction() -> None:
    directory = make_empty_directory("solution")
    Workspace(WORK_DIRECTORY / "searched").export_solution(directory)
    solution = load_solution(directory)
    rows = pd.read_csv(make_competition(PREDICTED_ROW_COUNT, COLUMN_COUNT) / "train.csv")
    row_seconds = [
        measure_seconds(partial(solution.predict, rows[index : index + 1]))
        for index in range(SINGLE_ROW_COUNT)
    ]
    model_seconds = []

    def time_calls(predict):
        def predict_timed(*arguments, **options):
            start_time = time.process_time()
            output = predict(*arguments, **options)
            model_seconds.append(time.process_time() - start_time)
            return output

        return predict_timed

    records = [model.record for model in solution.predictor.models]
    methods = {MODELS[record.method]: MODELS[record.method].predict for record in records}
    with ExitStack() as stack:
        stack.enter_context(patch.object(predictor, "ELEMENTS_PER_PREDICTED_ROW", 0))
        for model_class, predict in methods.items():
            stack.enter_context(patch.object(model_class, "predict", time_calls(predict)))
        start_time = time.process_time()
        solution.predict(rows)
        total_seconds = time.process_time() - start_time
    print_header("Members", "One row, s", "200,000 rows, s", "In the models, s", "Ratio")
    print_row(
        ", ".join(record.name for record in records),
        f"{statistics.median(row_seconds):.3f}",
        f"{total_seconds:.1f}",
        f"{sum(model_seconds):.1f}",
        f"{total_seconds / sum(model_seconds):.2f}",
    )


if __name__ == "__main__":
    run_sections(search=run_search, predict=measure_prediction)
