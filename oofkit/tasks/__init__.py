"""What depends on the kind of a target: its task, its objective and its labels."""

from oofkit.tasks.labels import Labels, TrainingTarget
from oofkit.tasks.learning_tasks import (
    TASKS,
    BinaryTask,
    ErrorScaling,
    LearningTask,
    MulticlassTask,
    OrdinalTask,
    PredictionType,
    RegressionTask,
    SubmissionFormat,
    TargetColumn,
    arrange_outputs,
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

__all__ = [
    "BINARY_CLASS_COUNT",
    "TASKS",
    "AbsoluteError",
    "BinaryTask",
    "ClassObjective",
    "ErrorScaling",
    "Labels",
    "LearningTask",
    "Logistic",
    "MulticlassTask",
    "Objective",
    "OrdinalTask",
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
]
