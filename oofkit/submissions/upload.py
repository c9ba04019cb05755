"""Submit at most once, and reconcile the stored records with Kaggle's list."""

import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from http import HTTPStatus
from itertools import islice
from typing import Any

from filelock import FileLock

from oofkit.competition import Competition, read_settings
from oofkit.errors import OofkitError
from oofkit.file_io import write_bytes
from oofkit.formatting import sanitize_text
from oofkit.hashing import digest_bytes
from oofkit.kaggle.client import PAGE_SIZE, KaggleClient
from oofkit.kaggle.session import RequestError, UnconfirmedRequestError, poll_until_ready
from oofkit.paths import WorkspacePaths
from oofkit.submissions.csv_writer import validate_submission
from oofkit.submissions.history import Provenance, Submission, SubmissionHistory, SubmissionStatus

logger = logging.getLogger("oofkit")

# Kaggle's list lags behind new submissions, so absence from it proves nothing for this long.
MAX_LIST_LAG = timedelta(seconds=120)
CONFIRMATION_TIMEOUT_SECONDS = 3  # The user waits for this, and the next command checks again.
TOKEN_BYTES = 4  # A thousand submissions then have a collision about once in 10,000 workspaces.
DATE_FORMAT = "%Y-%m-%d %H:%M:%S"


@dataclass(frozen=True)
class Submitter:
    """Creates submissions and keeps their records. Hold `lock` from the check to the submission.

    Attributes
    ----------
    message : str
        The description on Kaggle. If empty, the record's name and cross-validated score.
    allow_duplicate : bool
        Submit the content even if it was submitted before.
    timeout_seconds : float
        How long to wait for each of: a dataset, a notebook's run, and the score.
    """

    paths: WorkspacePaths
    message: str = ""
    allow_duplicate: bool = False
    timeout_seconds: float = 0

    @cached_property
    def client(self) -> KaggleClient:
        """The client of the workspace's competition. The first use signs in."""
        return KaggleClient(read_settings(self.paths).slug)

    @property
    def lock(self) -> FileLock:
        """The lock of the stored submissions."""
        return FileLock(self.paths.submissions_directory / ".lock")

    def submit_file(self, competition: Competition) -> Submission:
        """Validate and submit submission.csv, and wait for its score."""
        path = self.paths.submission_file
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            raise OofkitError(f"There is no {path} yet. Make one with `oofkit run`.") from None
        except PermissionError:
            raise OofkitError(f"Could not read {path}. Close it in other programs.") from None
        validate_submission(competition, content)
        with self.lock:
            self.check_submission(digest_bytes(content))
            send = partial(self._send_file, self.client.upload_file(content))
            provenance = Provenance.find(self.paths, content)
            submission = self.make_submission(digest_bytes(content), provenance)
            write_bytes(submission.get_path(self.paths, ".csv"), content)
            submission = self.submit_once(submission, send)
        return self.wait_for_score(submission)

    def fetch_history(self) -> SubmissionHistory:
        """Update the stored submissions from Kaggle's list, and return them."""
        with self.lock:
            history = self._reconcile_history()
        history.standing = self._fetch_standing()
        return history

    def check_submission(self, content_digest: str) -> None:
        """Raise `OofkitError` for a duplicate submission or an exhausted submission limit."""
        history = SubmissionHistory.read(self.paths)
        if any(item.status == SubmissionStatus.UNCONFIRMED for item in history):
            history = self._reconcile_history()
        for item in history:
            is_duplicate = item.content_digest == content_digest
            if is_duplicate and item.status != SubmissionStatus.ERROR and not self.allow_duplicate:
                is_confirmed = item.status != SubmissionStatus.UNCONFIRMED
                outcome = "was sent" if is_confirmed else "may have reached Kaggle"
                score = "" if item.public is None else f" and scored {item.public}"
                raise OofkitError(
                    f"An identical submission {outcome} at {item.date} UTC{score}. See "
                    "`oofkit history`, or add --again to submit it again."
                )
        self.client.check_submission_limits()

    def make_submission(self, content_digest: str, provenance: Provenance | None) -> Submission:
        """Return an unconfirmed submission with a new idempotency token."""
        token = secrets.token_hex(TOKEN_BYTES)
        summary = provenance.name if provenance else "submission.csv"
        if provenance and provenance.cv_score is not None:
            summary += f", CV {provenance.cv_score:.5g}"
        record_fields = vars(provenance) if provenance else {}
        return Submission(
            idempotency_token=token,
            date=datetime.now(UTC).strftime(DATE_FORMAT),
            status=SubmissionStatus.UNCONFIRMED,
            description=f"{self.message or summary} {_format_tag(token)}",
            content_digest=content_digest,
            **{name: value for name, value in record_fields.items() if name != "key"},
        )

    def submit_once(self, submission: Submission, send: Callable[[str], int]) -> Submission:
        """Call `send` with the description, which returns Kaggle's ref, and store the outcome."""
        # Stored first, so that the next command can find the submission if this one is killed.
        submission.save(self.paths)
        try:
            ref = send(submission.description)
        except UnconfirmedRequestError as error:
            if not (ref := self._find_ref(_format_tag(submission.idempotency_token))):
                raise OofkitError(
                    f"{error} It may have counted, so it was not sent again. See `oofkit history`."
                ) from None
        except OofkitError:
            submission.delete(self.paths)
            raise
        return replace(submission, ref=ref, status=SubmissionStatus.PENDING).save(self.paths)

    def wait_for_score(self, submission: Submission) -> Submission:
        """Return `submission` with its score, or still pending after the timeout."""
        try:
            remote = self.client.wait_for_score(submission.ref, self.timeout_seconds)
        except OofkitError as error:
            logger.warning("The submission was sent. %s", error)
            return submission
        if remote is not None:
            submission = _merge_remote(submission, remote).save(self.paths)
        if submission.status == SubmissionStatus.ERROR:
            reason = submission.error or "it gave no reason"
            raise OofkitError(f"Kaggle could not score the submission: {reason}.")
        return replace(submission, standing=self._fetch_standing())

    def _send_file(self, blob_token: str, description: str) -> int:
        try:
            return self.client.submit_file(blob_token, description)
        except RequestError as error:
            # A failed look-up must neither hide the refusal nor pass for an unconfirmed submission.
            with suppress(RequestError):
                is_refused = error.status_code == HTTPStatus.BAD_REQUEST
                if is_refused and self.client.fetch_competition().is_kernels_submissions_only:
                    raise OofkitError(f"{error} Use `oofkit submit --notebook`.") from None
            raise

    def _find_ref(self, tag: str) -> int:
        """Return the ref of the submission whose response was lost, or 0. It is on page one."""

        def fetch_ref() -> int | None:
            recent = islice(self.client.iterate_submissions(), PAGE_SIZE)
            return next((item.ref for item in recent if tag in (item.description or "")), None)

        with suppress(OofkitError):
            return poll_until_ready(fetch_ref, CONFIRMATION_TIMEOUT_SECONDS) or 0
        return 0

    def _fetch_standing(self) -> str | None:
        """Return the rank, the team count and the deadline, or None after a warning."""
        try:
            competition = self.client.fetch_competition()
        except OofkitError as error:
            logger.warning("%s", error)
            return None
        sentences = []
        if competition.team_count:
            rank = competition.user_rank
            position = f"Rank {rank:,} of" if rank else "Not ranked yet among"
            sentences.append(f"{position} {competition.team_count:,} teams.")
        if deadline := competition.deadline:
            # The SDK drops the time zone.
            day_count = (deadline.replace(tzinfo=UTC) - datetime.now(UTC)).days
            remainder = "passed" if day_count < 0 else f"days left: {day_count:,}"
            sentences.append(f"Deadline {deadline:%Y-%m-%d %H:%M} UTC ({remainder}).")
        return " ".join(sentences)

    def _reconcile_history(self) -> SubmissionHistory:
        """Merge Kaggle's list into the stored records, and drop those that never reached it."""
        unmatched = {item.idempotency_token: item for item in SubmissionHistory.read(self.paths)}
        for remote in self.client.iterate_submissions():
            external = Submission(
                idempotency_token=f"kaggle-{remote.ref}",
                date=remote.date.strftime(DATE_FORMAT) if remote.date else "",
                status=SubmissionStatus.UNCONFIRMED,
                description=remote.description or "",
            )
            tokens = (
                token
                for token, item in unmatched.items()
                if item.ref == remote.ref or _format_tag(token) in external.description
            )
            submission = unmatched.pop(next(tokens, ""), external)
            if (merged := _merge_remote(submission, remote)) != submission:
                merged.save(self.paths)
        cutoff_date = (datetime.now(UTC) - MAX_LIST_LAG).strftime(DATE_FORMAT)
        for item in unmatched.values():
            if item.status == SubmissionStatus.UNCONFIRMED and item.date < cutoff_date:
                item.delete(self.paths)
        return SubmissionHistory.read(self.paths)


def _format_tag(idempotency_token: str) -> str:
    return f"[oofkit {idempotency_token}]"


def _merge_remote(submission: Submission, remote: Any) -> Submission:
    """Return `submission` with the outcome in an `ApiSubmission`, whose scores are strings."""
    return replace(
        submission,
        ref=remote.ref,
        status=SubmissionStatus(remote.status.name.lower()),
        public=float(remote.public_score) if remote.public_score else None,
        private=float(remote.private_score) if remote.private_score else None,
        error=sanitize_text(remote.error_description or ""),
    )
