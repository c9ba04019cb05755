from .client import KaggleClient as KaggleClient
from .download import download_competition as download_competition
from .download import download_original as download_original
from .download import fetch_metric_name as fetch_metric_name
from .download import fetch_prediction_sources as fetch_prediction_sources
