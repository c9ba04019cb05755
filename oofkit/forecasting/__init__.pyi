from .backtests import Backtests as Backtests
from .portfolio import list_forecast_candidates as list_forecast_candidates
