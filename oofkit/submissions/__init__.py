"""Write, check, upload and record submissions."""

from oofkit.submissions.history import History, Submission
from oofkit.submissions.outbox import Outbox
from oofkit.submissions.sending import fetch_history, send

__all__ = ["History", "Outbox", "Submission", "fetch_history", "send"]
