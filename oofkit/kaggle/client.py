"""The Kaggle API calls for a competition, a dataset and a notebook."""

import io
import itertools
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

from kagglesdk.blobs.types.blob_api_service import ApiBlobType, ApiStartBlobUploadRequest
from kagglesdk.competitions.types import competition_api_service
from kagglesdk.datasets.types import dataset_api_service
from kagglesdk.kernels.types import kernels_api_service

from oofkit.errors import OofkitError, format_list
from oofkit.formatting import sanitize_text
from oofkit.kaggle.authentication import KaggleSession, make_request
from oofkit.kaggle.retry import (
    RequestError,
    UnconfirmedRequestError,
    download_url,
    poll_until_ready,
    save_archive,
    upload_blob,
)

SUBMISSION_FILENAME = "submission.csv"
MAX_RECENT_SUBMISSIONS = 100  # One page. A submission with a lost response is among the newest.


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
            self._service.get_competition,
            competition_api_service.ApiGetCompetitionRequest,
            f"look up {self.slug}",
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
            competition_api_service.ApiListCompetitionPagesRequest,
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
            competition_api_service.ApiDownloadDataFilesRequest,
            f"download {self.slug}",
        )

    def fetch_exhausted_limit(self) -> str | None:
        """Return "daily" or "total" if that submission limit is reached, or else None."""
        try:
            limits = self._send_request(
                self._service.get_submission_limits,
                competition_api_service.ApiGetSubmissionLimitsRequest,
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
            competition_api_service.ApiStartSubmissionUploadRequest,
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
            competition_api_service.ApiCreateSubmissionRequest,
            blob_file_tokens=blob_token,
            submission_description=description,
        )

    def submit_notebook(self, notebook: KaggleNotebook, version: int, description: str) -> int:
        """Submit a completed `version` of `notebook`. Otherwise like `submit_file`."""
        return self._create_submission(
            self._service.create_code_submission,
            competition_api_service.ApiCreateCodeSubmissionRequest,
            kernel_owner=notebook.owner,
            kernel_slug=notebook.slug,
            kernel_version=version,
            file_name=SUBMISSION_FILENAME,
            submission_description=description,
        )

    def iterate_submissions(self) -> Iterator[RemoteSubmission]:
        """Yield the team's submissions, newest first, fetching pages on demand."""
        request = make_request(
            competition_api_service.ApiListSubmissionsRequest, competition_name=self.slug
        )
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
        request = make_request(competition_api_service.ApiGetSubmissionRequest, ref=ref)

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


class KaggleDataset:
    """The dataset `owner/slug`, which need not exist yet."""

    def __init__(self, session: KaggleSession, owner: str, slug: str) -> None:
        self.reference = f"{owner}/{slug}"
        self.slug = slug
        self._owner = owner
        self._session = session
        self._service = session.sdk.datasets.dataset_api_client

    def fetch_status(self) -> str | None:
        """Return Kaggle's processing status, such as "READY", or None if there is no dataset."""
        request = make_request(
            dataset_api_service.ApiGetDatasetStatusRequest,
            owner_slug=self._owner,
            dataset_slug=self.slug,
        )
        response = self._session.find_resource(
            self._service.get_dataset_status,
            request,
            f"look up {self.reference}",
            absent_statuses=(HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND),
        )
        is_absent = response is None or response.status.name == "DELETED"
        return None if is_absent else response.status.name

    def download_archive(self, directory: Path) -> Path:
        """Save the archive of all files in `directory`, verified, and return its path."""
        request = make_request(
            dataset_api_service.ApiDownloadDatasetRequest,
            owner_slug=self._owner,
            dataset_slug=self.slug,
        )
        return self._session.send_request(
            lambda: save_archive(self._service.download_dataset(request), directory, self.slug),
            f"download the dataset {self.reference}",
            "Check its name: it is the last two parts of the dataset's URL.",
        )

    def create_private(self, path: Path) -> None:
        """Create the dataset, private, with the one file `path`."""
        action = f"create the dataset {self.reference}"
        blob_request = make_request(
            ApiStartBlobUploadRequest,
            type=ApiBlobType.DATASET,
            name=path.name,
            content_length=path.stat().st_size,
            last_modified_epoch_seconds=int(path.stat().st_mtime),
        )
        blob_service = self._session.sdk.blobs.blob_api_client
        blob = self._session.send_request(
            lambda: blob_service.start_blob_upload(blob_request), action
        )
        with path.open("rb") as file:
            upload_blob(blob.create_url, file, action)
        request = make_request(
            dataset_api_service.ApiCreateDatasetRequest,
            owner_slug=self._owner,
            slug=self.slug,
            title=self.slug,
            license_name="unknown",
            is_private=True,
            files=[make_request(dataset_api_service.ApiDatasetNewFile, token=blob.token)],
        )
        response = self._session.send_request(
            lambda: self._service.create_dataset(request), action, is_idempotent=False
        )
        if response.error:
            raise OofkitError(f"Could not {action}: {sanitize_text(response.error)}")

    def wait_until_ready(self, timeout_seconds: float) -> bool:
        """Return whether Kaggle finished processing the dataset within `timeout_seconds`."""

        def fetch_final_status() -> str | None:
            status = self.fetch_status()
            return status if status in ("READY", "FAILED") else None

        status = poll_until_ready(fetch_final_status, timeout_seconds)
        if status == "FAILED":
            raise OofkitError(
                f"Kaggle could not process https://www.kaggle.com/datasets/{self.reference}. "
                "Delete it there, and try again."
            )
        return status is not None


# The API calls notebooks kernels.

PENDING_STATUSES = ("NEW_SCRIPT", "QUEUED", "RUNNING")


class NotebookRunError(OofkitError):
    """A version of a notebook failed or was canceled."""


class KaggleNotebook:
    """The notebook `owner/slug`, which need not exist yet."""

    def __init__(self, session: KaggleSession, owner: str, slug: str) -> None:
        self.owner = owner
        self.slug = slug
        self.reference = f"{owner}/{slug}"
        self.url = f"https://www.kaggle.com/code/{self.reference}"
        self.session = session
        self._service = session.sdk.kernels.kernels_api_client

    def push_private(self, source: str, competition_slug: str, datasets: Sequence[str]) -> int:
        """Save and run a Python script, private and offline, and return its version number."""
        request = make_request(
            kernels_api_service.ApiSaveKernelRequest,
            slug=self.reference,
            new_title=self.slug,
            text=source,
            language="python",
            kernel_type="script",
            is_private=True,
            enable_internet=False,
            competition_data_sources=[competition_slug],
            dataset_data_sources=list(datasets),
        )
        action = f"push the notebook {self.reference}"
        response = self.session.send_request(
            lambda: self._service.save_kernel(request), action, is_idempotent=False
        )
        rejected_sources = [
            *(response.invalid_competition_sources or []),
            *(response.invalid_dataset_sources or []),
        ]
        if rejected_sources:
            raise OofkitError(
                f"Kaggle could not attach {sanitize_text(format_list(rejected_sources))} to "
                f"{self.url}. Accept the competition's rules, and try again."
            )
        if response.error or not response.version_number:
            reason = sanitize_text(response.error or "Kaggle returned no version number")
            raise OofkitError(f"Could not {action}: {reason}")
        return int(response.version_number)

    def has_version(self, version: int) -> bool:
        """Return whether `version` exists. It does not once the notebook has been deleted."""
        return self._fetch_status(version) is not None

    def wait_until_complete(self, version: int, timeout_seconds: float) -> bool:
        """Return whether `version` finished within `timeout_seconds`, or raise if it failed."""

        def fetch_final_status() -> Any:
            response = self._fetch_status(version)
            is_pending = response is None or response.status.name in PENDING_STATUSES
            return None if is_pending else response

        response = poll_until_ready(fetch_final_status, timeout_seconds)
        if response is not None and response.status.name != "COMPLETE":
            reason = sanitize_text(response.failure_message or response.status.name.lower())
            raise NotebookRunError(
                f"Version {version} of the notebook failed ({reason}), so nothing was submitted. "
                f"Its log is at {self.url}."
            )
        return response is not None

    def download_outputs(self, directory: Path, suffixes: Collection[str]) -> None:
        """Save the latest version's output files that have one of `suffixes` in `directory`."""
        files = [
            file for file in self._list_outputs() if Path(file.file_name).suffix.lower() in suffixes
        ]
        if not files:
            raise OofkitError(
                f"{self.url} has no output file of the types {', '.join(sorted(suffixes))}."
            )
        for file in files:
            path = (directory / file.file_name).resolve()
            if not path.is_relative_to(directory.resolve()):
                raise OofkitError(f"{self.url} has an invalid file name, {file.file_name!r}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            download_url(file.url, path)

    def _fetch_status(self, version: int) -> Any:
        request = make_request(
            kernels_api_service.ApiGetKernelSessionStatusRequest,
            user_name=self.owner,
            kernel_slug=self.slug,
            version_label=f"v{version}",
        )
        return self.session.find_resource(
            self._service.get_kernel_session_status,
            request,
            f"check {self.url}",
            absent_statuses=(HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND),
        )

    def _list_outputs(self) -> list[Any]:
        request = make_request(
            kernels_api_service.ApiListKernelSessionOutputRequest,
            user_name=self.owner,
            kernel_slug=self.slug,
        )
        pages = self.session.iterate_pages(
            self._service.list_kernel_session_output,
            request,
            f"list the output of the notebook {self.reference}",
            "Check that it is public, or that the path exists if you meant local files.",
        )
        return [file for page in pages for file in page.files or []]
