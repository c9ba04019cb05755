"""Requests and file transfers to Kaggle, with timeouts, bounded retries and short errors."""

import base64
import hashlib
import logging
import os
import re
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import IO, Any, override
from urllib.parse import urlsplit

import requests
import tenacity
from requests.adapters import HTTPAdapter
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from oofkit.competition import readers
from oofkit.errors import OofkitError
from oofkit.formatting import sanitize_text
from oofkit.progress import Progress

logger = logging.getLogger("oofkit")

MAX_ATTEMPTS = 4  # With doubling delays, this outlasts a brief outage and still fails in seconds.
INITIAL_DELAY_SECONDS = 0.5
MAX_RETRY_DELAY_SECONDS = 60  # A longer Retry-After is reported, so that the command does not hang.
MAX_POLL_INTERVAL_SECONDS = 30  # Bounds how late a finished run is noticed.
POLL_INTERVAL_GROWTH = 1.5  # As in the official client.
DEFAULT_TIMEOUT_SECONDS = 60  # It applies to each read, and not to a whole transfer.
MAX_REASON_LENGTH = 300  # An error page must not fill the terminal.
TIMEOUT_VARIABLE = "OOFKIT_KAGGLE_TIMEOUT"
# An HTML response raises ValueError in the SDK's JSON reader, and an unknown enum name KeyError.
REQUEST_ERRORS = (requests.RequestException, ValueError, KeyError)

BLOCK_BYTES = 1 << 20


class RequestError(OofkitError):
    """A request to Kaggle failed. `status_code` is None if no readable response arrived."""

    def __init__(
        self, message: str, status_code: int | None = None, retry_after_seconds: float = 0
    ) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.retry_after_seconds = retry_after_seconds


class UnconfirmedRequestError(RequestError):
    """A request failed in such a way that Kaggle may still have processed it."""


class _TimeoutAdapter(HTTPAdapter):
    """The SDK sets no timeout, and requests ignores the default socket timeout."""

    def __init__(self, timeout_seconds: float) -> None:
        super().__init__()
        self._timeout_seconds = timeout_seconds

    @override
    def send(self, request: Any, *args: Any, **options: Any) -> requests.Response:
        options["timeout"] = self._timeout_seconds
        return super().send(request, *args, **options)


def set_timeout(session: requests.Session) -> requests.Session:
    """Apply the configured timeout to every request of `session`, and return it."""
    value = os.environ.get(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT_SECONDS)
    try:
        adapter = _TimeoutAdapter(float(value))
    except ValueError:
        raise OofkitError(f"{TIMEOUT_VARIABLE} must be a number; got {value!r}.") from None
    for scheme in ("http://", "https://"):
        session.mount(scheme, adapter)
    return session


def call_with_retries[T](
    send_request: Callable[[], T],
    action: str,
    *,
    access_hint: str = "",
    secrets: Iterable[str] = (),
    is_idempotent: bool = True,
) -> T:
    """Return the result of `send_request`, retrying transient failures.

    Parameters
    ----------
    send_request : callable
        Sends the request and reads the response.
    action : str
        Completes "Could not ..." in error messages.
    access_hint : str
        The next step after status 403 or 404.
    secrets : iterable of str
        Values to redact from error messages.
    is_idempotent : bool
        If False, retry only after status 429, which proves that the request had no effect.
    """

    def send_once() -> T:
        try:
            return send_request()
        except REQUEST_ERRORS as error:
            # The original exception can quote a signed URL, so it is not chained.
            raise _translate_error(error, action, access_hint, secrets) from None

    def is_retryable(error: BaseException) -> bool:
        if not isinstance(error, RequestError):
            return False
        is_transient = error.status_code == HTTPStatus.TOO_MANY_REQUESTS or (
            is_idempotent and isinstance(error, UnconfirmedRequestError)
        )
        return is_transient and error.retry_after_seconds <= MAX_RETRY_DELAY_SECONDS

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_retryable),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        wait=_compute_retry_delay,
        before_sleep=lambda state: logger.info(
            "A request to Kaggle failed. Retrying in %g s.", state.upcoming_sleep
        ),
        sleep=time.sleep,
        reraise=True,
    )(send_once)


def poll_until_ready[T](fetch_result: Callable[[], T | None], timeout_seconds: float) -> T | None:
    """Call `fetch_result` until it returns a result. Return None after `timeout_seconds`."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda result: result is None),
        stop=lambda state: (
            max(state.seconds_since_start or 0, state.idle_for) + state.upcoming_sleep
            > timeout_seconds
        ),
        wait=tenacity.wait_exponential(
            multiplier=INITIAL_DELAY_SECONDS,
            max=MAX_POLL_INTERVAL_SECONDS,
            exp_base=POLL_INTERVAL_GROWTH,
        ),
        sleep=time.sleep,
        retry_error_callback=lambda _: None,
    )(fetch_result)


def _compute_retry_delay(state: Any) -> float:
    backoff_seconds = tenacity.wait_exponential(multiplier=INITIAL_DELAY_SECONDS)(state)
    return float(state.outcome.exception().retry_after_seconds or backoff_seconds)


def _translate_error(
    error: Exception, action: str, access_hint: str, secrets: Iterable[str]
) -> RequestError:
    status_code, reason = _parse_failure(error)
    for secret in filter(None, secrets):
        reason = reason.replace(secret, "[hidden]")
    message = f"Could not {action}: {sanitize_text(reason)[:MAX_REASON_LENGTH].rstrip('.')}."
    retry_after_seconds = _parse_retry_after(getattr(error, "response", None))
    if status_code is None or status_code >= HTTPStatus.INTERNAL_SERVER_ERROR:
        message += " Check your connection, and try again later."
        return UnconfirmedRequestError(message, status_code, retry_after_seconds)
    if status_code == HTTPStatus.TOO_MANY_REQUESTS:
        message += f" Try again in {max(retry_after_seconds / 60, 1):.0f} min."
    elif status_code in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        message += f" {access_hint}"
    return RequestError(message.strip(), status_code, retry_after_seconds)


def _parse_failure(error: Exception) -> tuple[int | None, str]:
    response = getattr(error, "response", None)
    if response is None:
        if isinstance(error, requests.Timeout):
            return None, "the request timed out"
        if isinstance(error, ValueError | KeyError):
            return None, "Kaggle's response was truncated or unreadable"
        return None, "the connection to Kaggle failed or the response was truncated"
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        body = response.json().get("error", response.json())
        return int(body.get("code", response.status_code)), f"Kaggle says: {body['message']}"
    return response.status_code, f"Kaggle returned status {response.status_code}"


def _parse_retry_after(response: requests.Response | None) -> float:
    with suppress(InvalidHeader):
        if response is not None and "Retry-After" in response.headers:
            return Retry().parse_retry_after(response.headers["Retry-After"])
    return 0


def save_response(response: requests.Response, path: Path) -> Path:
    """Stream a download to `path`. Raise ValueError, which is retried, if it is corrupt."""
    checksum = hashlib.md5(usedforsecurity=False)
    expected_bytes = int(response.headers.get("Content-Length", 0))
    with response, path.open("wb") as file, Progress() as progress:
        response.raise_for_status()
        for block in response.iter_content(BLOCK_BYTES):
            if max(expected_bytes, file.tell()) > readers.MAX_FILE_BYTES:
                raise OofkitError(
                    f"{path.name} exceeds the limit of {readers.MAX_FILE_BYTES >> 30} GiB."
                )
            file.write(block)
            checksum.update(block)
            progress.update(f"downloading {path.name}", file.tell(), expected_bytes or file.tell())
    expected_checksum = re.search(r"md5=([^,\s]+)", response.headers.get("x-goog-hash", ""))
    is_decoded = "Content-Encoding" in response.headers
    if expected_checksum and not is_decoded:
        if base64.b64decode(expected_checksum[1]) != checksum.digest():
            raise ValueError(f"{path.name} has the wrong MD5 checksum")
    elif path.suffix == ".zip" and not zipfile.is_zipfile(path):
        raise ValueError(f"{path.name} is not a complete zip archive")
    return path


def save_archive(response: requests.Response, directory: Path, stem: str) -> Path:
    """Stream an archive into `directory`, with the extension of the URL that served it."""
    suffix = PurePosixPath(urlsplit(response.url).path).suffix
    is_extension = re.fullmatch(r"\.[a-z0-9]{1,8}", suffix)
    return save_response(response, directory / f"{stem}{suffix if is_extension else '.zip'}")


def download_url(url: str, path: Path) -> None:
    """Save the content of a signed `url`, which takes no credentials, as `path`."""
    with set_timeout(requests.Session()) as session:
        call_with_retries(
            lambda: save_response(session.get(url, stream=True), path), f"download {path.name}"
        )


def upload_blob(url: str, file: IO[bytes], action: str) -> None:
    """PUT `file` to a signed `url`. The official upload has no timeout and hides failures.

    After a failure it continues from the bytes that arrived, for as long as their count grows.
    """
    with set_timeout(requests.Session()) as session, Progress() as progress:
        upload = _ResumableUpload(file, progress)
        while True:
            previous_offset = upload.offset
            try:
                call_with_retries(lambda: upload.send(session, url), action)
            except UnconfirmedRequestError:
                if upload.offset <= previous_offset:
                    raise
            else:
                return


class _ResumableUpload:
    """Google Cloud Storage's resumable upload of `file`. It is also the body of its requests."""

    def __init__(self, file: IO[bytes], progress: Progress) -> None:
        self.offset = 0
        self._file = file
        self._size = file.seek(0, os.SEEK_END)
        self._progress = progress
        self._has_started = False

    def __len__(self) -> int:
        return self._size - self.offset

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(self.offset)
        while block := self._file.read(BLOCK_BYTES):
            yield block
            self._progress.update("uploading", self._file.tell(), self._size)

    def send(self, session: requests.Session, url: str) -> None:
        """Send the bytes that the server lacks."""
        if self._has_started:
            response = session.put(url, headers={"Content-Range": f"bytes */{self._size}"})
            if response.status_code != HTTPStatus.PERMANENT_REDIRECT:  # Here: "resume incomplete".
                return _check_upload(response)
            self.offset = int(response.headers.get("Range", "").partition("-")[2] or -1) + 1
        self._has_started = True
        content_range = f"bytes {self.offset}-{self._size - 1}/{self._size}"
        headers = {"Content-Range": content_range} if self.offset else {}
        return _check_upload(session.put(url, data=self, headers=headers))


def _check_upload(response: requests.Response) -> None:
    if response.status_code not in (HTTPStatus.OK, HTTPStatus.CREATED):
        raise requests.HTTPError(response=response)
