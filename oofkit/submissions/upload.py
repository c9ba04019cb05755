"""Submit at most once, and reconcile the stored records with Kaggle's list."""

import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from http import HTTPStatus

from filelock import FileLock

from oofkit.competition import Competition
from oofkit.errors import OofkitError
from oofkit.file_io import write_bytes
from oofkit.hashing import digest_bytes
from oofkit.kaggle import KaggleClient, RemoteSubmission, UnconfirmedRequestError, poll_until_ready
from oofkit.kaggle.retry import RequestError
from oofkit.paths import WorkspacePaths
from oofkit.submissions.csv_writer import validate_submission
from oofkit.submissions.history import Standing, Submission, SubmissionHistory, SubmissionStatus
from oofkit.submissions.submission_file import Provenance, SubmissionFile

logger = logging.getLogger("oofkit")

# Kaggle's list lags behind new submissions, so absence from it proves nothing for this long.
MAX_LIST_LAG = timedelta(seconds=120)
CONFIRMATION_TIMEOUT_SECONDS = 3  # The user waits for this, and the next command checks again.
TOKEN_BYTES = 4  # A thousand submissions then have a collision about once in 10,000 workspaces.
DATE_FORMAT = "%Y-%m-%d %H:%M:%S"
_LIMIT_MESSAGES = {
    "daily": "The daily submission limit is reached. Submit again after midnight UTC.",
    "total": "The competition's total submission limit is reached.",
}


def upload_submission(
    competition: Competition,
    submission_file: SubmissionFile,
    message: str,
    *,
    allow_duplicate: bool,
    timeout_seconds: float,
) -> Submission:
    """Validate and submit submission.csv, and wait for its score.

    Parameters
    ----------
    competition : Competition
        Gives the slug and the submission schema.
    submission_file : SubmissionFile
        The file to submit.
    message : str
        The description on Kaggle. If empty, the record's name and cross-validated score.
    allow_duplicate : bool
        Submit the content even if it was submitted before.
    timeout_seconds : float
        How long to wait for the score. After that, the result's status is pending.
    """
    content = submission_file.read()
    validate_submission(competition, content)
    submitter = Submitter(competition.settings.slug, submission_file.paths)
    with submitter.lock:
        submitter.check_submission(digest_bytes(content), allow_duplicate=allow_duplicate)
        blob_token = submitter.client.upload_file(content)
        submission = make_submission(
            digest_bytes(content), submission_file.find_provenance(content), message
        )
        write_bytes(submission.get_path(submission_file.paths, ".csv"), content)
        submission = submitter.submit_once(
            submission, partial(_submit_file, submitter.client, blob_token)
        )
    return submitter.wait_for_score(submission, timeout_seconds)


def fetch_history(slug: str, paths: WorkspacePaths) -> SubmissionHistory:
    """Update the stored submissions from Kaggle's list, and return them."""
    submitter = Submitter(slug, paths)
    with submitter.lock:
        history = submitter.reconcile_history()
    history.standing = submitter.fetch_standing()
    return history


def make_submission(content_digest: str, provenance: Provenance | None, message: str) -> Submission:
    """Return an unconfirmed submission with a new idempotency token."""
    token = secrets.token_hex(TOKEN_BYTES)
    summary = provenance.name if provenance else "submission.csv"
    if provenance and provenance.cv_score is not None:
        summary += f", CV {provenance.cv_score:.5g}"
    submission = Submission(
        idempotency_token=token,
        date=datetime.now(UTC).strftime(DATE_FORMAT),
        status=SubmissionStatus.UNCONFIRMED,
        description=f"{message or summary} {_format_tag(token)}",
        content_digest=content_digest,
    )
    if provenance is None:
        return submission
    return replace(
        submission,
        name=provenance.name,
        cv_score=provenance.cv_score,
        greater_is_better=provenance.greater_is_better,
        weights=provenance.weights,
    )


class Submitter:
    """Creates submissions and keeps their records. Hold `lock` from the check to the submission."""

    def __init__(self, slug: str, paths: WorkspacePaths) -> None:
        self.client = KaggleClient(slug)
        self.lock = FileLock(paths.submissions_directory / ".lock")
        self._paths = paths

    def check_submission(self, content_digest: str, *, allow_duplicate: bool) -> None:
        """Raise `OofkitError` for a duplicate submission or an exhausted submission limit."""
        history = SubmissionHistory.read(self._paths)
        if any(item.status == SubmissionStatus.UNCONFIRMED for item in history):
            history = self.reconcile_history()
        for item in history:
            is_duplicate = item.content_digest == content_digest
            if is_duplicate and item.status != SubmissionStatus.ERROR and not allow_duplicate:
                is_confirmed = item.status != SubmissionStatus.UNCONFIRMED
                outcome = "was sent" if is_confirmed else "may have reached Kaggle"
                score = "" if item.public is None else f" and scored {item.public}"
                raise OofkitError(
                    f"An identical submission {outcome} at {item.date} UTC{score}. See "
                    "`oofkit history`, or add --again to submit it again."
                )
        if limit := self.client.fetch_exhausted_limit():
            raise OofkitError(_LIMIT_MESSAGES[limit])

    def submit_once(self, submission: Submission, send: Callable[[str], int]) -> Submission:
        """Call `send` with the description, which returns Kaggle's ref, and store the outcome."""
        # Stored first, so that the next command can find the submission if this one is killed.
        submission.save(self._paths)
        try:
            ref = send(submission.description)
        except UnconfirmedRequestError as error:
            remote = self._find_remote_submission(submission)
            if remote is None:
                raise OofkitError(
                    f"{error} It may have counted, so it was not sent again. See `oofkit history`."
                ) from None
            ref = remote.ref
        except OofkitError:
            submission.delete(self._paths)
            raise
        return replace(submission, ref=ref, status=SubmissionStatus.PENDING).save(self._paths)

    def wait_for_score(self, submission: Submission, timeout_seconds: float) -> Submission:
        """Return `submission` with its score, or unchanged after `timeout_seconds`."""
        try:
            remote = self.client.wait_for_score(submission.ref, timeout_seconds)
        except OofkitError as error:
            logger.warning("The submission was sent. %s", error)
            return submission
        if remote is not None:
            submission = _merge_remote(submission, remote).save(self._paths)
        if submission.status == SubmissionStatus.ERROR:
            reason = submission.error or "it gave no reason"
            raise OofkitError(f"Kaggle could not score the submission: {reason}.")
        return replace(submission, standing=self.fetch_standing())

    def fetch_standing(self) -> Standing | None:
        """Return the team's standing, or None after a warning if the request fails."""
        try:
            status = self.client.fetch_status()
        except OofkitError as error:
            logger.warning("%s", error)
            return None
        return Standing(status.rank, status.team_count, status.deadline)

    def reconcile_history(self) -> SubmissionHistory:
        """Merge Kaggle's list into the stored records, and drop those that never reached it."""
        unmatched = {item.idempotency_token: item for item in SubmissionHistory.read(self._paths)}
        for remote in self.client.iterate_submissions():
            tokens = (
                token
                for token, item in unmatched.items()
                if item.ref == remote.ref or _format_tag(token) in remote.description
            )
            external_submission = Submission(
                idempotency_token=f"kaggle-{remote.ref}",
                date=remote.date,
                status=SubmissionStatus.UNCONFIRMED,
                description=remote.description,
            )
            submission = unmatched.pop(next(tokens, ""), external_submission)
            if (merged := _merge_remote(submission, remote)) != submission:
                merged.save(self._paths)
        cutoff_date = (datetime.now(UTC) - MAX_LIST_LAG).strftime(DATE_FORMAT)
        for item in unmatched.values():
            if item.status == SubmissionStatus.UNCONFIRMED and item.date < cutoff_date:
                item.delete(self._paths)
        return SubmissionHistory.read(self._paths)

    def _find_remote_submission(self, submission: Submission) -> RemoteSubmission | None:
        tag = _format_tag(submission.idempotency_token)
        with suppress(OofkitError):
            return poll_until_ready(
                lambda: self.client.find_recent_submission(tag), CONFIRMATION_TIMEOUT_SECONDS
            )
        return None


def _submit_file(client: KaggleClient, blob_token: str, description: str) -> int:
    try:
        return client.submit_file(blob_token, description)
    except RequestError as error:
        # A failed look-up must neither hide the refusal nor pass for an unconfirmed submission.
        with suppress(RequestError):
            is_refused = error.status_code == HTTPStatus.BAD_REQUEST
            if is_refused and client.fetch_status().is_notebook_only:
                raise OofkitError(f"{error} Use `oofkit submit --notebook`.") from None
        raise


def _format_tag(idempotency_token: str) -> str:
    return f"[oofkit {idempotency_token}]"


def _merge_remote(submission: Submission, remote: RemoteSubmission) -> Submission:
    return replace(
        submission,
        ref=remote.ref,
        status=SubmissionStatus(remote.status),
        public=remote.public_score,
        private=remote.private_score,
        error=remote.error,
    )
