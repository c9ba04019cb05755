"""The HTML page."""

from oofkit.report.page import write_report

__all__ = ["write_report"]
