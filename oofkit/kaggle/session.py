"""Requests and file transfers to Kaggle: credentials, timeouts, bounded retries and short errors.

Importing the `kaggle` package authenticates without a timeout, prints, and can close stdin or
delete the user's login, so only `kagglesdk` is used here.
"""

import base64
import hashlib
import logging
import os
import re
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any

import kagglesdk
import requests
from kagglesdk import kaggle_env
from kagglesdk.kaggle_http_client import KaggleHttpClient
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from oofkit.competition import readers
from oofkit.errors import OofkitError
from oofkit.file_io import read_json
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
BLOCK_BYTES = 1 << 20
TIMEOUT_VARIABLE = "OOFKIT_KAGGLE_TIMEOUT"
LOGIN_FILE = kagglesdk.KaggleCredentials.DEFAULT_CREDENTIALS_FILE
LOGIN_HINT = (
    "Run `kaggle auth login --force`, or set KAGGLE_API_TOKEN to a token from "
    "https://www.kaggle.com/settings."
)


class RequestError(OofkitError):
    """A request to Kaggle failed. `status_code` is None if no readable response arrived."""

    def __init__(self, message: str, status_code: int | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code


class UnconfirmedRequestError(RequestError):
    """A request failed in such a way that Kaggle may still have processed it."""


class KaggleSession:
    """Sends requests with the first credential that Kaggle accepts, in the official order.

    It is the transport of the SDK's service clients. The SDK's own has no timeout, and looks up
    credentials itself, preferring an expired token to a key.

    Attributes
    ----------
    username : str
        The authenticated account.
    """

    def __init__(self) -> None:
        timeout = os.environ.get(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT_SECONDS)
        try:
            self._timeout_seconds = float(timeout)
        except ValueError:
            raise OofkitError(f"{TIMEOUT_VARIABLE} must be a number; got {timeout!r}.") from None
        self._http_session = requests.Session()
        self._http_session.headers["User-Agent"] = "oofkit"
        self.users = kagglesdk.KaggleClient.Users(self)  # `KaggleCredentials` refreshes with it.
        self._secrets: list[str] = []
        self._rejected_sources: list[str] = []
        try:
            self._credentials = list(self._find_credentials())
        except (OSError, ValueError, AttributeError) as error:
            # The exception's text can quote a token.
            reason = getattr(error, "strerror", None) or "a file is malformed"
            raise OofkitError(
                f"Could not read your Kaggle credentials: {reason}. {LOGIN_HINT}"
            ) from None
        self._sign_in()

    def call(self, service_name: str, method_name: str, request: Any, response_type: Any) -> Any:
        """Send one request of a service client, as `KaggleHttpClient.call` does."""
        environment = kaggle_env.get_env()
        prefix = "" if environment == kaggle_env.KaggleEnv.PROD else "/api"
        url = f"{kaggle_env.get_endpoint(environment)}{prefix}/v1/{service_name}/{method_name}"
        response = self._send_http("POST", url, json=request.to_dict(), auth=self._auth)
        is_json = "application/json" in response.headers.get("Content-Type", "")
        # Kaggle has also reported an error in the body of a response with status 200.
        if response.ok and is_json and response.json().get("code", 0) >= HTTPStatus.BAD_REQUEST:
            raise requests.HTTPError(response=response)
        response.raise_for_status()
        return response_type.prepare_from(response)

    def send_request[T](
        self, send: Callable[[], T], action: str, hint: str = "", *, is_idempotent: bool = True
    ) -> T:
        """Return the result of `send`, retrying transient failures and then other credentials.

        Parameters
        ----------
        send : callable
            Sends the request and reads the response.
        action : str
            Completes "Could not ..." in error messages.
        hint : str
            The next step after status 403 or 404.
        is_idempotent : bool
            If False, retry only after status 401 or 429, which prove that it had no effect.
        """
        while True:
            if not self.username:
                self._sign_in()
            try:
                return self._retry_request(send, action, hint, is_idempotent=is_idempotent)
            except RequestError as error:
                if error.status_code != HTTPStatus.UNAUTHORIZED:
                    raise
            self._reject_credential()

    def download_url(self, url: str, path: Path) -> None:
        """Save the content of a signed `url`, which takes no credentials, as `path`."""
        self._retry_request(
            lambda: save_response(self._send_http("GET", url), path), f"download {path.name}"
        )

    def upload_blob(self, url: str, file: IO[bytes], action: str) -> None:
        """PUT `file` to a signed `url`. The official upload has no timeout and hides failures.

        After a failure it continues from the bytes that arrived, for as long as their count grows.
        """
        with Progress() as progress:
            upload = _ResumableUpload(partial(self._send_http, "PUT", url), file, progress)
            while True:
                previous_offset = upload.offset
                try:
                    return self._retry_request(upload.send_remainder, action)
                except UnconfirmedRequestError:
                    if upload.offset <= previous_offset:
                        raise

    def _send_http(self, method: str, url: str, **options: Any) -> requests.Response:
        self._http_session.cookies.clear()  # The official client sends none.
        options |= {"stream": method != "PUT", "timeout": self._timeout_seconds}
        return self._http_session.request(method, url, **options)

    def _retry_request[T](
        self, send: Callable[[], T], action: str, hint: str = "", *, is_idempotent: bool = True
    ) -> T:
        for attempt in range(1, MAX_ATTEMPTS + 1):
            try:
                return send()
            # The SDK raises ValueError for an HTML response, and KeyError for an unknown enum name.
            except (requests.RequestException, ValueError, KeyError) as error:
                status_code, reason = _parse_failure(error)
                retry_after_seconds = _parse_retry_after(getattr(error, "response", None))
            is_throttled = status_code == HTTPStatus.TOO_MANY_REQUESTS
            is_unconfirmed = status_code is None or status_code >= HTTPStatus.INTERNAL_SERVER_ERROR
            is_retryable = is_throttled or (is_unconfirmed and is_idempotent)
            delay = retry_after_seconds or INITIAL_DELAY_SECONDS * 2 ** (attempt - 1)
            if not is_retryable or attempt == MAX_ATTEMPTS or delay > MAX_RETRY_DELAY_SECONDS:
                break
            logger.info("A request to Kaggle failed. Retrying in %g s.", delay)
            time.sleep(delay)
        # The original exception can quote a signed URL, so these are raised outside its handler.
        for secret in filter(None, self._secrets):
            reason = reason.replace(secret, "[hidden]")
        message = f"Could not {action}: {sanitize_text(reason)[:MAX_REASON_LENGTH].rstrip('.')}."
        if is_unconfirmed:
            raise UnconfirmedRequestError(f"{message} Check your connection, and try again later.")
        if is_throttled:
            message += f" Try again in {max(retry_after_seconds / 60, 1):.0f} min."
        elif status_code in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            message += f" {hint}"
        raise RequestError(message.strip(), status_code)

    def _find_credentials(self) -> Iterator[tuple[str, Callable[[], str]]]:
        """Yield each source, and a function that activates it and returns the username or ""."""
        token, source = kaggle_env.get_access_token_from_env()
        if token:
            source = "~/.kaggle/access_token" if source == "access_token" else source
            yield source, partial(self._activate_token, token)
        key_file = _get_config_directory() / "kaggle.json"
        config = read_json(key_file, {})
        username = os.environ.get("KAGGLE_USERNAME") or config.get("username") or ""
        if key := os.environ.get("KAGGLE_KEY"):
            yield "KAGGLE_KEY", partial(self._activate_key, username, key)
        if key := config.get("key"):
            yield str(key_file), partial(self._activate_key, username, key)
        if login := kagglesdk.KaggleCredentials.load(self):
            self._secrets.append(read_json(Path(LOGIN_FILE).expanduser())["refresh_token"])
            # The SDK refreshes a token only 30 minutes after it expires, so a 401 forces a refresh.
            for refresh in (login.get_access_token, login.refresh_access_token):
                yield LOGIN_FILE, partial(self._activate_login, login, refresh)

    def _sign_in(self) -> None:
        for source, activate in self._credentials[len(self._rejected_sources) :]:
            self._auth: Any = None
            try:
                self.username = self._retry_request(activate, "sign in")
            except RequestError as error:
                if error.status_code in (None, HTTPStatus.TOO_MANY_REQUESTS):
                    raise
                self.username = ""
            if self.username:
                if self._rejected_sources and source not in self._rejected_sources:
                    logger.warning("%s Trying %s.", self._describe_rejections(), source)
                return
            self._reject_credential()
        raise OofkitError(f"{self._describe_rejections()} {LOGIN_HINT}")

    def _reject_credential(self) -> None:
        self._rejected_sources.append(self._credentials[len(self._rejected_sources)][0])
        self.username = ""

    def _describe_rejections(self) -> str:
        if sources := " and ".join(dict.fromkeys(self._rejected_sources)):
            return f"Kaggle refused your credentials from {sources}."
        return "No Kaggle credentials were found."

    def _activate_token(self, token: str, username: str = "") -> str:
        self._secrets.append(token)
        self._auth = KaggleHttpClient.BearerAuth(token)
        if username:
            return username
        service = kagglesdk.KaggleClient.Security(self).oauth_client
        response = call_method(service.introspect_token, token=token)
        return str(response.username) if response.active else ""

    def _activate_key(self, username: str, key: str) -> str:
        self._secrets.append(key)
        self._auth = (username, key)
        return username

    def _activate_login(self, login: Any, refresh: Callable[[], object]) -> str:
        refresh()
        return self._activate_token(login.get_access_token(), login.get_username())


def call_method(method: Any, /, **fields: object) -> Any:
    """Call a method of a service client with a request that has `fields`."""
    request = method.__annotations__["request"]()  # The SDK's constructors take no arguments.
    for name, value in fields.items():
        setattr(request, name, value)
    return method(request)


def poll_until_ready[T](fetch_result: Callable[[], T | None], timeout_seconds: float) -> T | None:
    """Call `fetch_result` until it returns a result. Return None after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    delay = INITIAL_DELAY_SECONDS
    while (result := fetch_result()) is None and time.monotonic() + delay <= deadline:
        time.sleep(delay)
        delay = min(delay * POLL_INTERVAL_GROWTH, MAX_POLL_INTERVAL_SECONDS)
    return result


def save_response(response: requests.Response, path: Path) -> Path:
    """Stream a download to `path`. Raise ValueError, which is retried, if it is corrupt."""
    checksum = hashlib.md5(usedforsecurity=False)
    expected_bytes = int(response.headers.get("Content-Length", 0))
    response.raise_for_status()
    with response, path.open("wb") as file, Progress() as progress:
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


class _ResumableUpload:
    """Google Cloud Storage's resumable upload of `file`. It is also the body of its requests."""

    def __init__(self, put: Callable[..., Any], file: IO[bytes], progress: Progress) -> None:
        self.offset = 0
        self._put = put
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

    def send_remainder(self) -> None:
        """Send the bytes that the server lacks."""
        if self._has_started:
            response = self._put(headers={"Content-Range": f"bytes */{self._size}"})
            if response.status_code != HTTPStatus.PERMANENT_REDIRECT:  # Here: "resume incomplete".
                return _check_upload(response)
            self.offset = int(response.headers.get("Range", "").partition("-")[2] or -1) + 1
        self._has_started = True
        content_range = f"bytes {self.offset}-{self._size - 1}/{self._size}"
        headers = {"Content-Range": content_range} if self.offset else {}
        return _check_upload(self._put(data=self, headers=headers))


def _check_upload(response: requests.Response) -> None:
    if response.status_code not in (HTTPStatus.OK, HTTPStatus.CREATED):
        raise requests.HTTPError(response=response)


def _parse_failure(error: Exception) -> tuple[int | None, str]:
    response = getattr(error, "response", None)
    if response is None:
        if isinstance(error, requests.Timeout):
            return None, "the request timed out"
        if isinstance(error, ValueError | KeyError):
            return None, "Kaggle's response was truncated or unreadable"
        return None, "the connection to Kaggle failed or the response was truncated"
    with suppress(ValueError, KeyError, TypeError, AttributeError, requests.RequestException):
        body = response.json().get("error", response.json())
        return int(body.get("code", response.status_code)), f"Kaggle says: {body['message']}"
    return response.status_code, f"Kaggle returned status {response.status_code}"


def _parse_retry_after(response: requests.Response | None) -> float:
    with suppress(InvalidHeader):
        if response is not None and "Retry-After" in response.headers:
            return Retry().parse_retry_after(response.headers["Retry-After"])
    return 0


def _get_config_directory() -> Path:
    if directory := os.environ.get("KAGGLE_CONFIG_DIR"):
        return Path(directory)
    if sys.platform != "linux" or (Path.home() / ".kaggle").exists():
        return Path.home() / ".kaggle"
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "kaggle"
