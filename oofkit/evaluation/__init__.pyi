from .cv_plan import CVPlan as CVPlan
from .cv_plan import CVSplit as CVSplit
from .cv_plan import assign_folds as assign_folds
from .evaluator import Evaluator as Evaluator
from .postprocessing import PostProcessor as PostProcessor
from .score import Score as Score
from .score import ScoreDifference as ScoreDifference
