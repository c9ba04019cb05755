"""The Kaggle API calls that concern datasets."""

from http import HTTPStatus
from pathlib import Path

from kagglesdk.blobs.types.blob_api_service import ApiBlobType, ApiStartBlobUploadRequest
from kagglesdk.datasets.types import dataset_api_service as api

from oofkit.errors import OofkitError
from oofkit.formatting import sanitize_text
from oofkit.kaggle.authentication import KaggleSession, make_request
from oofkit.kaggle.retry import poll_until_ready, save_archive, upload_blob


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
            api.ApiGetDatasetStatusRequest, owner_slug=self._owner, dataset_slug=self.slug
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
            api.ApiDownloadDatasetRequest, owner_slug=self._owner, dataset_slug=self.slug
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
            api.ApiCreateDatasetRequest,
            owner_slug=self._owner,
            slug=self.slug,
            title=self.slug,
            license_name="unknown",
            is_private=True,
            files=[make_request(api.ApiDatasetNewFile, token=blob.token)],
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
