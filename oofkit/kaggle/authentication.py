"""Credential lookup and an authenticated SDK session.

Importing the `kaggle` package authenticates without a timeout, prints, and can close stdin or
delete the user's login, so only `kagglesdk` is used here.
"""

import logging
import os
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import kagglesdk
from kagglesdk.kaggle_creds import KaggleCredentials
from kagglesdk.kaggle_env import get_access_token_from_env
from kagglesdk.security.types.oauth_service import IntrospectTokenRequest

from oofkit.errors import OofkitError
from oofkit.file_io import read_json
from oofkit.kaggle.retry import (
    RequestError,
    UnconfirmedRequestError,
    call_with_retries,
    set_timeout,
)

logger = logging.getLogger("oofkit")

LOGIN_HINT = (
    "Run `kaggle auth login --force`, or set KAGGLE_API_TOKEN to a token from "
    "https://www.kaggle.com/settings."
)
PAGE_SIZE = 100  # Within the largest page that the official client documents, 200.
MAX_PAGES = 1000  # Ends the listing if the service keeps returning a page token.
OAUTH_SOURCE = KaggleCredentials.DEFAULT_CREDENTIALS_FILE


@dataclass(frozen=True)
class _Credential:
    """`activate` sets the session's authorization and returns the username, or None if invalid."""

    source: str
    activate: Callable[[], str | None] = field(repr=False)


def make_request(request_type: type, **fields: object) -> Any:
    """Return an SDK request with `fields` set. The SDK's constructors take no arguments."""
    request = request_type()
    for name, value in fields.items():
        setattr(request, name, value)
    return request


class KaggleSession:
    """Sends requests with the first credential that Kaggle accepts, in the official order.

    Attributes
    ----------
    sdk : kagglesdk.KaggleClient
        The service clients. Send their requests through `send_request`.
    username : str
        The authenticated account.
    """

    def __init__(self) -> None:
        self.sdk = kagglesdk.KaggleClient(user_agent="oofkit")
        self.username = ""
        http_client = self.sdk.http_client()
        # The SDK has no public way to set a timeout, or to stop its own lookup of credentials,
        # which prefers an expired token to a key.
        http_client._signed_in = True
        http_client._init_session()
        self._http_session = set_timeout(http_client._session)
        self._secrets: list[str] = []
        self._rejected_sources: dict[str, None] = {}
        try:
            self._credentials = list(self._find_credentials())
        except (OSError, ValueError, AttributeError) as error:
            # The exception's text can quote a token.
            reason = getattr(error, "strerror", None) or "a file is malformed"
            raise OofkitError(
                f"Could not read your Kaggle credentials: {reason}. {LOGIN_HINT}"
            ) from None
        self._activate_credential()

    def send_request[T](
        self,
        send: Callable[[], T],
        action: str,
        access_hint: str = "",
        *,
        is_idempotent: bool = True,
    ) -> T:
        """Call `send` as `call_with_retries` does. After status 401, try the next credential."""
        while True:
            if not self.username:
                self._activate_credential()
            try:
                return call_with_retries(
                    send,
                    action,
                    access_hint=access_hint,
                    secrets=self._secrets,
                    is_idempotent=is_idempotent,
                )
            except RequestError as error:
                if error.status_code != HTTPStatus.UNAUTHORIZED:
                    raise
            self._reject_credential()

    def find_resource(
        self,
        method: Callable[[Any], Any],
        request: Any,
        action: str,
        absent_statuses: Collection[int] = (HTTPStatus.NOT_FOUND,),
    ) -> Any:
        """Return the response, or None if the resource is absent, as a new one is at first."""
        try:
            return self.send_request(partial(method, request), action)
        except RequestError as error:
            if error.status_code in absent_statuses:
                return None
            raise

    def iterate_pages(
        self, method: Callable[[Any], Any], request: Any, action: str, access_hint: str
    ) -> Iterator[Any]:
        """Yield each page of a list call's response, fetched on demand."""
        request.page_size = PAGE_SIZE
        for _ in range(MAX_PAGES):
            page = self.send_request(partial(method, request), action, access_hint)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _find_credentials(self) -> Iterator[_Credential]:
        token, source = get_access_token_from_env()
        if token:
            source = "~/.kaggle/access_token" if source == "access_token" else source
            yield _Credential(source, partial(self._activate_token, token))
        key_file = _get_config_directory() / "kaggle.json"
        config = read_json(key_file, {})
        username = os.environ.get("KAGGLE_USERNAME") or config.get("username")
        if key := os.environ.get("KAGGLE_KEY"):
            yield _Credential("KAGGLE_KEY", partial(self._activate_key, username, key))
        if key := config.get("key"):
            yield _Credential(str(key_file), partial(self._activate_key, username, key))
        if login := KaggleCredentials.load(self.sdk):
            self._secrets.append(login._refresh_token)
            # The SDK refreshes a token only 30 minutes after it expires, so a 401 forces a refresh.
            for should_refresh in (False, True):
                activate = partial(self._activate_login, login, should_refresh=should_refresh)
                yield _Credential(OAUTH_SOURCE, activate)

    def _activate_credential(self) -> None:
        while self._credentials:
            credential = self._credentials[0]
            self._http_session.auth = None
            try:
                username = call_with_retries(credential.activate, "sign in", secrets=self._secrets)
            except RequestError as error:
                is_throttled = error.status_code == HTTPStatus.TOO_MANY_REQUESTS
                if is_throttled or isinstance(error, UnconfirmedRequestError):
                    raise
                username = None
            if username:
                self.username = username
                if self._rejected_sources and credential.source not in self._rejected_sources:
                    logger.warning("%s Trying %s.", self._format_rejections(), credential.source)
                return
            self._reject_credential()
        reason = "No Kaggle credentials were found."
        raise OofkitError(
            f"{self._format_rejections() if self._rejected_sources else reason} {LOGIN_HINT}"
        )

    def _reject_credential(self) -> None:
        self._rejected_sources[self._credentials.pop(0).source] = None
        self.username = ""

    def _format_rejections(self) -> str:
        return f"Kaggle refused your credentials from {' and '.join(self._rejected_sources)}."

    def _activate_token(self, token: str) -> str | None:
        self._set_bearer_token(token)
        request = make_request(IntrospectTokenRequest, token=token)
        response = self.sdk.security.oauth_client.introspect_token(request)
        return response.username if response.active else None

    def _activate_key(self, username: str | None, key: str) -> str | None:
        self._secrets.append(key)
        self._http_session.auth = (username or "", key)
        return username

    def _activate_login(self, login: Any, *, should_refresh: bool) -> str | None:
        if should_refresh:
            login.refresh_access_token()
        token = login.get_access_token()
        self._set_bearer_token(token)
        return login.get_username() or self._activate_token(token)

    def _set_bearer_token(self, token: str) -> None:
        self._secrets.append(token)
        self._http_session.auth = self.sdk.http_client().BearerAuth(token)


def _get_config_directory() -> Path:
    if directory := os.environ.get("KAGGLE_CONFIG_DIR"):
        return Path(directory)
    if sys.platform != "linux" or (Path.home() / ".kaggle").exists():
        return Path.home() / ".kaggle"
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "kaggle"
