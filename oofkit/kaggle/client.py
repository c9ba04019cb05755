"""The Kaggle API calls for competitions, datasets and notebooks, which the API calls kernels."""

import io
import re
import time
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import kagglesdk
from kagglesdk.blobs.types.blob_api_service import ApiBlobType
from kagglesdk.datasets.types.dataset_api_service import ApiDatasetNewFile

from oofkit.errors import OofkitError, format_list
from oofkit.formatting import sanitize_text
from oofkit.kaggle.session import (
    KaggleSession,
    RequestError,
    UnconfirmedRequestError,
    call_method,
    poll_until_ready,
    save_response,
)

SUBMISSION_FILENAME = "submission.csv"
PAGE_SIZE = 100  # Within the largest page that the official client documents, 200.
MAX_PAGES = 1000  # Ends the listing if the service keeps returning a page token.
MAX_SLUG_LENGTH = 50  # Kaggle's limit.
PENDING_RUN_STATUSES = ("NEW_SCRIPT", "QUEUED", "RUNNING")
# Kaggle answers 403 for a dataset or a notebook that does not exist.
ABSENT_STATUS_CODES = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class KaggleClient(KaggleSession):
    """An authenticated client for the competition `slug`. Metadata comes in the SDK's types."""

    def __init__(self, slug: str = "") -> None:
        super().__init__()
        self.slug = slug
        self.notebook_slug = re.sub(r"[^a-z0-9]+", "-", f"oofkit-{slug}".lower())
        self.notebook_slug = self.notebook_slug[:MAX_SLUG_LENGTH].rstrip("-")
        self._competitions = kagglesdk.KaggleClient.Competitions(self).competition_api_client
        self._datasets = kagglesdk.KaggleClient.Datasets(self).dataset_api_client
        self._kernels = kagglesdk.KaggleClient.Kernels(self).kernels_api_client
        self._rules_hint = (
            f"Check the slug {slug!r}, and accept the rules at "
            f"https://www.kaggle.com/c/{slug}/rules."
        )

    # The competition

    def fetch_competition(self) -> Any:
        """Return the `ApiCompetition`: its metric, restrictions, deadline and the team's rank."""
        return self._call_competition(self._competitions.get_competition, f"look up {self.slug}")

    def fetch_evaluation_page(self) -> str:
        """Return the HTML or Markdown of the Evaluation page."""
        method = self._competitions.list_competition_pages
        response = self._call_competition(
            method, "read the Evaluation page", page_name="evaluation"
        )
        pages = response.pages or []
        return "\n".join(page.content for page in pages if page.name.lower() == "evaluation")

    def download_competition(self, directory: Path) -> Path:
        """Save the archive of all data files in `directory`, verified, and return its path."""
        method = self._competitions.download_data_files
        save = partial(_save_archive, method, directory / self.slug, competition_name=self.slug)
        return self.send_request(save, f"download {self.slug}", self._rules_hint)

    def check_submission_limits(self) -> None:
        """Raise `OofkitError` if the daily or the total submission limit is reached."""
        try:
            limits = self._call_competition(self._competitions.get_submission_limits, "read limits")
        except RequestError:
            return  # The check is advisory: Kaggle enforces its limits on the submission itself.
        # Before the user joins the competition, every count is zero.
        if limits.num_allowed_now or not (limits.num_today or limits.num_total):
            return
        if limits.limited_by_total:
            raise OofkitError("The competition's total submission limit is reached.")
        raise OofkitError("The daily submission limit is reached. Submit again after midnight UTC.")

    def upload_file(self, content: bytes) -> str:
        """Upload a submission file, which uses no quota, and return its blob token."""
        action = "upload the submission"
        blob = self._call_competition(
            self._competitions.start_submission_upload,
            action,
            file_name=SUBMISSION_FILENAME,
            content_length=len(content),
            last_modified_epoch_seconds=int(time.time()),
        )
        self.upload_blob(blob.create_url, io.BytesIO(content), action)
        return str(blob.token)

    def submit_file(self, blob_token: str, description: str) -> int:
        """Submit an uploaded file and return the submission's ref.

        After `UnconfirmedRequestError`, only `iterate_submissions` shows whether it counted.
        """
        method = self._competitions.create_submission
        return self._create_submission(method, description, blob_file_tokens=blob_token)

    def submit_notebook(self, version: int, description: str) -> int:
        """Submit a completed `version` of the notebook. Otherwise like `submit_file`."""
        return self._create_submission(
            self._competitions.create_code_submission,
            description,
            kernel_owner=self.username,
            kernel_slug=self.notebook_slug,
            kernel_version=version,
            file_name=SUBMISSION_FILENAME,
        )

    def iterate_submissions(self) -> Iterator[Any]:
        """Yield the team's `ApiSubmission`s, newest first, fetching pages on demand."""
        method = self._competitions.list_submissions
        action = "list submissions"
        for page in self._iterate_pages(
            method, action, self._rules_hint, competition_name=self.slug
        ):
            yield from page.submissions or []

    def wait_for_score(self, ref: int, timeout_seconds: float) -> Any:
        """Return the `ApiSubmission` once it is scored or failed, or None after the timeout."""

        def fetch_finished_submission() -> Any:
            method = self._competitions.get_submission
            response = self._find_resource(method, "the score", [HTTPStatus.NOT_FOUND], ref=ref)
            return None if response is None or response.status.name == "PENDING" else response

        return poll_until_ready(fetch_finished_submission, timeout_seconds)

    # Datasets

    def download_dataset(self, owner: str, slug: str, directory: Path) -> Path:
        """Save the archive of a dataset in `directory`, verified, and return its path."""
        method = self._datasets.download_dataset
        return self.send_request(
            partial(_save_archive, method, directory / slug, owner_slug=owner, dataset_slug=slug),
            f"download the dataset {owner}/{slug}",
            "Check its name: it is the last two parts of the dataset's URL.",
        )

    def fetch_dataset_status(self, slug: str) -> str | None:
        """Return the status of the user's dataset, such as "READY", or None if there is none."""
        response = self._find_resource(
            self._datasets.get_dataset_status, slug, owner_slug=self.username, dataset_slug=slug
        )
        is_absent = response is None or response.status.name == "DELETED"
        return None if is_absent else response.status.name

    def create_private_dataset(self, slug: str, path: Path) -> None:
        """Create a private dataset of the user's, with the one file `path`."""
        action = f"create the dataset {self.username}/{slug}"
        blob = self._call(
            kagglesdk.KaggleClient.Blobs(self).blob_api_client.start_blob_upload,
            action,
            type=ApiBlobType.DATASET,
            name=path.name,
            content_length=path.stat().st_size,
            last_modified_epoch_seconds=int(path.stat().st_mtime),
        )
        with path.open("rb") as file:
            self.upload_blob(blob.create_url, file, action)
        response = self._call(
            self._datasets.create_dataset,
            action,
            is_idempotent=False,
            owner_slug=self.username,
            slug=slug,
            title=slug,
            license_name="unknown",
            is_private=True,
            files=[ApiDatasetNewFile.from_dict({"token": blob.token})],
        )
        if response.error:
            raise OofkitError(f"Could not {action}: {sanitize_text(response.error)}")

    def wait_for_dataset(self, slug: str, timeout_seconds: float) -> None:
        """Raise `OofkitError` unless Kaggle processes the user's dataset within the timeout."""

        def fetch_final_status() -> str | None:
            status = self.fetch_dataset_status(slug)
            return status if status in ("READY", "FAILED") else None

        url = f"https://www.kaggle.com/datasets/{self.username}/{slug}"
        if (status := poll_until_ready(fetch_final_status, timeout_seconds)) is None:
            raise _make_timeout_error(f"processing {url}")
        if status == "FAILED":
            raise OofkitError(f"Kaggle could not process {url}. Delete it there, and try again.")

    # Notebooks

    @property
    def notebook_url(self) -> str:
        """The page of the user's notebook for this competition, which need not exist yet."""
        return f"https://www.kaggle.com/code/{self.username}/{self.notebook_slug}"

    def push_private_notebook(self, source: str, dataset_slugs: Sequence[str]) -> int:
        """Save and run a Python script, private and offline, and return its version number."""
        action = f"push {self.notebook_url}"
        response = self._call(
            self._kernels.save_kernel,
            action,
            is_idempotent=False,
            slug=f"{self.username}/{self.notebook_slug}",
            new_title=self.notebook_slug,
            text=source,
            language="python",
            kernel_type="script",
            is_private=True,
            enable_internet=False,
            competition_data_sources=[self.slug],
            dataset_data_sources=[f"{self.username}/{slug}" for slug in dataset_slugs],
        )
        if sources := [*response.invalid_competition_sources, *response.invalid_dataset_sources]:
            raise OofkitError(
                f"Kaggle could not attach {sanitize_text(format_list(sources))} to "
                f"{self.notebook_url}. Accept the competition's rules, and try again."
            )
        if response.error or not response.version_number:
            reason = sanitize_text(response.error or "Kaggle returned no version number")
            raise OofkitError(f"Could not {action}: {reason}")
        return int(response.version_number)

    def fetch_run(self, version: int) -> Any:
        """Return the status of a version's run, or None if the notebook has no such version."""
        return self._find_resource(
            self._kernels.get_kernel_session_status,
            self.notebook_url,
            user_name=self.username,
            kernel_slug=self.notebook_slug,
            version_label=f"v{version}",
        )

    def wait_for_run(self, version: int, timeout_seconds: float) -> str:
        """Return why the run of `version` failed, or "". Raise after `timeout_seconds`."""

        def fetch_finished_run() -> Any:
            run = self.fetch_run(version)
            return None if run is None or run.status.name in PENDING_RUN_STATUSES else run

        if (run := poll_until_ready(fetch_finished_run, timeout_seconds)) is None:
            raise _make_timeout_error(f"running version {version} of {self.notebook_url}")
        status = run.status.name.lower()
        return "" if status == "complete" else sanitize_text(run.failure_message or status)

    def download_outputs(
        self, owner: str, slug: str, directory: Path, suffixes: Collection[str]
    ) -> None:
        """Save a notebook's latest output files that have one of `suffixes` in `directory`."""
        notebook = f"notebook {owner}/{slug}"
        pages = self._iterate_pages(
            self._kernels.list_kernel_session_output,
            f"list the output of the {notebook}",
            "Check that it is public, or that the path exists if you meant local files.",
            user_name=owner,
            kernel_slug=slug,
        )
        urls = {file.file_name: file.url for page in pages for file in page.files or []}
        if not (names := [name for name in urls if Path(name).suffix.lower() in suffixes]):
            types = ", ".join(sorted(suffixes))
            raise OofkitError(f"The {notebook} has no output file of the types {types}.")
        for name in names:
            path = (directory / name).resolve()
            if not path.is_relative_to(directory.resolve()):
                raise OofkitError(f"The {notebook} has an invalid file name, {name!r}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            self.download_url(urls[name], path)

    def _call(
        self, method: Any, action: str, hint: str = "", *, is_idempotent: bool = True, **fields: Any
    ) -> Any:
        send = partial(call_method, method, **fields)
        return self.send_request(send, action, hint, is_idempotent=is_idempotent)

    def _call_competition(self, method: Any, action: str, **options: Any) -> Any:
        return self._call(method, action, self._rules_hint, competition_name=self.slug, **options)

    def _create_submission(self, method: Any, description: str, **fields: Any) -> int:
        response = self._call_competition(
            method, "submit", is_idempotent=False, submission_description=description, **fields
        )
        if response.ref <= 0:
            reason = sanitize_text(response.message or "no reason given")
            raise UnconfirmedRequestError(f"Kaggle did not confirm the submission: {reason}.")
        return int(response.ref)

    def _find_resource(
        self,
        method: Any,
        name: str,
        absent_codes: Collection[int] = ABSENT_STATUS_CODES,
        **fields: Any,
    ) -> Any:
        """Return the response, or None if the resource is absent, as a new one is at first."""
        try:
            return self._call(method, f"look up {name}", **fields)
        except RequestError as error:
            if error.status_code in absent_codes:
                return None
            raise

    def _iterate_pages(self, method: Any, action: str, hint: str, **fields: Any) -> Iterator[Any]:
        for _ in range(MAX_PAGES):
            page = self._call(method, action, hint, page_size=PAGE_SIZE, **fields)
            yield page
            if not page.next_page_token:
                return
            fields["page_token"] = page.next_page_token


def _save_archive(method: Any, stem_path: Path, **fields: Any) -> Path:
    """Stream an archive to `stem_path`, with the extension of the URL that served it."""
    response = call_method(method, **fields)
    suffix = PurePosixPath(urlsplit(response.url).path).suffix
    is_extension = re.fullmatch(r"\.[a-z0-9]{1,8}", suffix)
    return save_response(response, Path(f"{stem_path}{suffix if is_extension else '.zip'}"))


def _make_timeout_error(activity: str) -> OofkitError:
    return OofkitError(
        f"Kaggle is still {activity}, so nothing was submitted. Repeat the command to continue, "
        "or give a longer --wait."
    )
