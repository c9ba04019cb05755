from .backtests import Backtests as Backtests
