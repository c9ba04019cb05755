"""The Kaggle API calls that concern notebooks, which the API calls kernels."""

from collections.abc import Collection, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from kagglesdk.kernels.types import kernels_api_service as api

from oofkit.errors import OofkitError, format_list
from oofkit.formatting import sanitize_text
from oofkit.kaggle.authentication import KaggleSession, make_request
from oofkit.kaggle.retry import download_url, poll_until_ready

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
            api.ApiSaveKernelRequest,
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
            api.ApiGetKernelSessionStatusRequest,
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
            api.ApiListKernelSessionOutputRequest,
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
