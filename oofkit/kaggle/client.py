"""The Kaggle API calls that concern one competition."""

import io
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kagglesdk.competitions.types import competition_api_service as api

from oofkit.formatting import sanitize_text
from oofkit.kaggle.authentication import KaggleSession, make_request
from oofkit.kaggle.notebooks import KaggleNotebook
from oofkit.kaggle.retry import (
    RequestError,
    UnconfirmedRequestError,
    poll_until_ready,
    save_archive,
    upload_blob,
)

SUBMISSION_FILENAME = "submission.csv"
MAX_RECENT_SUBMISSIONS = 100


@dataclass(frozen=True)
class CompetitionStatus:
    """A competition's metadata. `rank` is None until the user's team is on the leaderboard."""

    metric_name: str
    is_notebook_only: bool
    are_submissions_disabled: bool
    rank: int | None
    team_count: int
    deadline: datetime | None


@dataclass(frozen=True)
class RemoteSubmission:
    """A submission as Kaggle reports it. `status` is "pending", "complete" or "error"."""

    ref: int
    status: str
    description: str
    date: str
    public_score: float | None
    private_score: float | None
    error: str


class KaggleClient:
    """An authenticated client for the competition `slug`."""

    def __init__(self, slug: str) -> None:
        self.slug = slug
        self.session = KaggleSession()
        self._service = self.session.sdk.competitions.competition_api_client
        self._access_hint = (
            f"Check the slug {slug!r}, and accept the rules at "
            f"https://www.kaggle.com/c/{slug}/rules."
        )

    def fetch_status(self) -> CompetitionStatus:
        """Return the competition's metadata."""
        response = self._send_request(
            self._service.get_competition, api.ApiGetCompetitionRequest, f"look up {self.slug}"
        )
        return CompetitionStatus(
            metric_name=response.evaluation_metric or "",
            is_notebook_only=response.is_kernels_submissions_only,
            are_submissions_disabled=response.submissions_disabled,
            rank=response.user_rank or None,
            team_count=response.team_count,
            # The SDK drops the time zone.
            deadline=response.deadline and response.deadline.replace(tzinfo=UTC),
        )

    def fetch_evaluation_page(self) -> str:
        """Return the HTML or Markdown of the Evaluation page."""
        response = self._send_request(
            self._service.list_competition_pages,
            api.ApiListCompetitionPagesRequest,
            "read the Evaluation page",
            page_name="evaluation",
        )
        pages = response.pages or []
        return "\n".join(page.content for page in pages if page.name.lower() == "evaluation")

    def download_archive(self, directory: Path) -> Path:
        """Save the archive of all data files in `directory`, verified, and return its path."""
        return self._send_request(
            lambda request: save_archive(
                self._service.download_data_files(request), directory, self.slug
            ),
            api.ApiDownloadDataFilesRequest,
            f"download {self.slug}",
        )

    def fetch_exhausted_limit(self) -> str | None:
        """Return "daily" or "total" if that submission limit is reached, or else None."""
        try:
            limits = self._send_request(
                self._service.get_submission_limits,
                api.ApiGetSubmissionLimitsRequest,
                "check the submission limits",
            )
        except RequestError:
            # The check is advisory: Kaggle enforces its limits on the submission itself.
            return None
        # Before the user joins the competition, every count is zero.
        if limits.num_allowed_now or not (limits.num_today or limits.num_total):
            return None
        return "total" if limits.limited_by_total else "daily"

    def upload_file(self, content: bytes) -> str:
        """Upload a submission file, which uses no quota, and return its blob token."""
        action = "upload the submission"
        response = self._send_request(
            self._service.start_submission_upload,
            api.ApiStartSubmissionUploadRequest,
            action,
            file_name=SUBMISSION_FILENAME,
            content_length=len(content),
            last_modified_epoch_seconds=int(time.time()),
        )
        upload_blob(response.create_url, io.BytesIO(content), action)
        return str(response.token)

    def submit_file(self, blob_token: str, description: str) -> int:
        """Submit an uploaded file and return the submission's ref.

        After `UnconfirmedRequestError`, only `iterate_submissions` shows whether it counted.
        """
        return self._create_submission(
            self._service.create_submission,
            api.ApiCreateSubmissionRequest,
            blob_file_tokens=blob_token,
            submission_description=description,
        )

    def submit_notebook(self, notebook: KaggleNotebook, version: int, description: str) -> int:
        """Submit a completed `version` of `notebook`. Otherwise like `submit_file`."""
        return self._create_submission(
            self._service.create_code_submission,
            api.ApiCreateCodeSubmissionRequest,
            kernel_owner=notebook.owner,
            kernel_slug=notebook.slug,
            kernel_version=version,
            file_name=SUBMISSION_FILENAME,
            submission_description=description,
        )

    def iterate_submissions(self) -> Iterator[RemoteSubmission]:
        """Yield the team's submissions, newest first, fetching pages on demand."""
        request = make_request(api.ApiListSubmissionsRequest, competition_name=self.slug)
        for page in self.session.iterate_pages(
            self._service.list_submissions, request, "list submissions", self._access_hint
        ):
            yield from map(_parse_submission, page.submissions or [])

    def find_recent_submission(self, text: str) -> RemoteSubmission | None:
        """Return the recent submission whose description contains `text`, if there is one."""
        recent_submissions = itertools.islice(self.iterate_submissions(), MAX_RECENT_SUBMISSIONS)
        return next((item for item in recent_submissions if text in item.description), None)

    def wait_for_score(self, ref: int, timeout_seconds: float) -> RemoteSubmission | None:
        """Return the submission once it is scored or failed, or None after `timeout_seconds`."""
        request = make_request(api.ApiGetSubmissionRequest, ref=ref)

        def fetch_finished_submission() -> RemoteSubmission | None:
            method = self._service.get_submission
            response = self.session.find_resource(method, request, "fetch the score")
            is_pending = response is None or response.status.name == "PENDING"
            return None if is_pending else _parse_submission(response)

        return poll_until_ready(fetch_finished_submission, timeout_seconds)

    def _create_submission(self, method: Any, request_type: type, **fields: object) -> int:
        response = self._send_request(method, request_type, "submit", is_idempotent=False, **fields)
        if response.ref <= 0:
            reason = sanitize_text(response.message or "no reason given")
            raise UnconfirmedRequestError(f"Kaggle did not confirm the submission: {reason}.")
        return int(response.ref)

    def _send_request(
        self,
        method: Any,
        request_type: type,
        action: str,
        *,
        is_idempotent: bool = True,
        **fields: object,
    ) -> Any:
        request = make_request(request_type, competition_name=self.slug, **fields)
        return self.session.send_request(
            lambda: method(request), action, self._access_hint, is_idempotent=is_idempotent
        )


def _parse_submission(submission: Any) -> RemoteSubmission:
    return RemoteSubmission(
        ref=submission.ref,
        status=submission.status.name.lower(),
        description=submission.description or "",
        date=_format_date(submission.date),
        public_score=float(submission.public_score) if submission.public_score else None,
        private_score=float(submission.private_score) if submission.private_score else None,
        error=sanitize_text(submission.error_description or ""),
    )


def _format_date(date: datetime | None) -> str:
    return date.isoformat(" ", "seconds") if date else ""
