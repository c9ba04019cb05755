"""What depends on the kind of a target: its task, its objective and its labels."""

from oofkit.tasks.labels import Labels, TrainingTarget
from oofkit.tasks.learning_tasks import (
    BinaryTask,
    ErrorScaling,
    LabelSetTask,
    LearningTask,
    MulticlassTask,
    MultilabelTask,
    OrdinalTask,
    PredictionType,
    RegressionTask,
    SubmissionFormat,
    TargetColumn,
    arrange_outputs,
    get_default_format,
)
from oofkit.tasks.objectives import (
    BINARY_CLASS_COUNT,
    AbsoluteError,
    ClassObjective,
    Logistic,
    Objective,
    Quantile,
    Softmax,
    SquaredError,
    ValueObjective,
    create_class_objective,
)
from oofkit.tasks.survival import AcceleratedFailureTime, Cox, SurvivalTask

TASKS: dict[str, type[LearningTask]] = {
    task.kind: task
    for task in (
        SurvivalTask,
        RegressionTask,
        OrdinalTask,
        MultilabelTask,
        BinaryTask,
        MulticlassTask,
    )
}
"""The kinds of task by name. The first that accepts a target column reads it."""

__all__ = [
    "BINARY_CLASS_COUNT",
    "TASKS",
    "AbsoluteError",
    "AcceleratedFailureTime",
    "ClassObjective",
    "Cox",
    "ErrorScaling",
    "LabelSetTask",
    "Labels",
    "LearningTask",
    "Logistic",
    "MultilabelTask",
    "Objective",
    "PredictionType",
    "Quantile",
    "RegressionTask",
    "Softmax",
    "SquaredError",
    "SubmissionFormat",
    "TargetColumn",
    "TrainingTarget",
    "ValueObjective",
    "arrange_outputs",
    "create_class_objective",
    "get_default_format",
]
