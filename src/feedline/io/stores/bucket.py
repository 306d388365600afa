"""The client for S3, Google Cloud Storage and Azure, which sends its requests through obstore."""

import os
import re
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

from feedline.errors import (
    ArgumentError,
    FeedlineError,
    NotFoundError,
    StorageError,
)
from feedline.io.stores import http
from feedline.io.stores.aws import amazon_login, bucket_url
from feedline.io.stores.client import (
    Backoff,
    Body,
    Client,
    ObjectInfo,
    TransientError,
    changed,
    refusal,
    version_of,
)
from feedline.io.stores.credentials import (
    Login,
    azure_login,
    current,
    google_login,
    is_on,
    not_renewed,
    settings_of,
)
from feedline.io.stores.urls import scrubbed
from feedline.io.stores.verbatim import VerbatimStore, needs_verbatim
from feedline.runtime.metrics import count_read

T = TypeVar("T")

CLOUDS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "azure", "abfs", "abfss"), "az"),
}

_LOGINS = {"s3": amazon_login, "gs": google_login, "az": azure_login}
_PROVIDED = {
    "s3": {"token": "session_token"},
    "gs": {"token": "bearer_token"},
    "az": {"access_key": "account_key", "sas_token": "sas_key"},
}
"""obstore's setting for each value that a credential provider gives, where the names differ."""

_CHUNK_BYTES = 256 << 10
_PAGE = 1000
_STATUS = re.compile(r"non-2xx status code: (\d+)")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_REGION = re.compile(r"<Region>([\w-]+)</Region>")
_PROVIDER_FAILED = re.compile(r"for path External \w+ credential provider: (.*)")
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_REMEDY = 'Check the credentials. For a public bucket, pass storage_options={"anonymous": True}.'

_connecting = threading.Lock()
_used_by: set[int] = set()
"""The id of the process that started obstore's threads. A fork inherits it, but no thread."""


def claim_obstore() -> bool:
    """Whether this process can use obstore. Call it before each use, so that a fork finds out."""
    if not _used_by:
        _used_by.add(os.getpid())
    return os.getpid() in _used_by


class _RefusedKeyError(StorageError):
    """obstore met a key that it does not accept as a path, such as one with `//`."""


class _Connection:
    """One login, with the obstore store and the fallback for odd keys that use it."""

    def __init__(self, root: str, cloud: str, options: Mapping[str, Any], timeout: float) -> None:
        self._root, self._cloud, self._timeout = root, cloud, timeout
        try:
            self.login: Login = _LOGINS[cloud](root, settings_of(cloud, options))
            self.store = self._obstore(options.get("client_options", {}))
            return
        except (FeedlineError, TransientError, Warning):
            raise
        except Exception as error:
            reason = scrubbed(error, options)
        raise ArgumentError(f"read: {root} cannot be opened: {reason}. Check storage_options.")

    @cached_property
    def verbatim(self) -> VerbatimStore:
        return VerbatimStore(self._root, self._cloud, self.login, self._timeout)

    def _obstore(self, given: Mapping[str, Any]) -> Any:
        from obstore.store import S3Store, from_url

        patience = timedelta(seconds=self._timeout)
        client: dict[str, Any] = {
            "allow_http": True,
            "connect_timeout": min(patience, timedelta(seconds=5)),
            "read_timeout": patience,
            "timeout": timedelta(days=7),  # It covers the body, which is read as it is needed.
        }
        if self._cloud == "s3" and os.path.isfile(bundle := os.environ.get("AWS_CA_BUNDLE", "")):
            client["root_certificate"] = Path(bundle).read_bytes()
        config = dict(self.login.config)
        arguments: dict[str, Any] = {
            "config": config,
            "client_options": client | dict(given),
            "retry_config": {"max_retries": 0},  # `Backoff` retries.
            "credential_provider": self.login.provider,
        }
        if self._cloud != "s3":
            return from_url(re.sub("^gcs:", "gs:", self._root), **arguments)
        if "endpoint" in config:
            # Only this name outranks the variable, and `from_url` refuses it.
            config["aws_endpoint_url_s3"] = config["endpoint"]
        return S3Store(self._root.partition("://")[2], **arguments)


class BucketClient(Client):
    """Lists and reads one bucket. It corrects its region or login if an answer shows how."""

    _connection: _Connection | None = None
    _answered = False
    """Whether any request has succeeded."""
    _signed = False
    """Whether a request with credentials has succeeded, in this process or before pickling."""

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._root, self._cloud = root, CLOUDS[root.partition(":")[0]]
        self._corrections: dict[str, Any] = {}
        """Settings that replace the given ones, because a request with those failed."""
        self._cut: set[str] = set()
        """The paths whose last body was cut short."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_connection": None}

    def open(self, path: str, start: int, stop: int | None) -> Body:
        if self._is_verbatim(key := self._key(path)):
            return self._call(path, lambda to: to.verbatim.open(path, key, start, stop))
        wanted = {"offset": start} if stop is None else (start, stop)
        options = {"range": wanted} if start or stop is not None else {}
        result = self._call(path, lambda to: to.store.get(key, options=options))
        meta, first = result.meta, result.range[0]
        # Large chunks take the GIL less often, but a cut loses the chunk that was being filled.
        chunk_bytes = 1 if path in self._cut else _CHUNK_BYTES
        self._cut.discard(path)
        chunks = self._guarded(path, result.stream(chunk_bytes))
        return Body(chunks, first, meta["size"], version_of(meta["e_tag"]), chunks.close)

    def stat(self, path: str) -> ObjectInfo:
        def head(to: _Connection) -> Any:
            if self._is_verbatim(key):
                return to.verbatim.head(path, key)
            try:
                return to.store.head(key)
            except Exception as error:
                if _status(str(error)) != 400:
                    raise
            return to.store.get(key).meta  # Only a body tells a wrong region from expired keys.

        if not (key := self._key(path)):
            raise NotFoundError(f"read: {path} is a folder.")
        return self._entry(self._call(path, head))

    def list(self, folder: str) -> Iterator[ObjectInfo]:
        def begin(after: str | None, to: _Connection) -> tuple[Any, Iterator[Any]]:
            if verbatim:
                pages = to.verbatim.pages(folder, key, after)
            else:
                pages = iter(to.store.list(key or None, offset=after, chunk_size=_PAGE))
            return next(pages, []), pages

        verbatim = self._is_verbatim(key := self._key(folder))
        backoff, last = self.backoff(folder), None
        while True:
            try:
                page, pages = self._call(folder, partial(begin, last))
                while page:
                    backoff.progressed()
                    count_read()
                    yield from map(self._entry, page)
                    # obstore drops a folder's last slash, so the last entry may not sort last.
                    last = max(last or "", *(meta["path"] for meta in page))
                    page = next(self._guarded(folder, pages), [])
                return
            except TransientError as failure:
                backoff.pause(failure)
            except _RefusedKeyError:
                if verbatim or self._cloud == "az":
                    raise
                verbatim = True

    def object_store_options(self, folder: str) -> dict[str, str]:
        """The current login, as settings for libraries that are built on Rust's `object_store`."""

        def attempt() -> dict[str, Any]:
            login = self._connected().login
            given = current(login.provider, self.options) if login.provider else {}
            names = _PROVIDED[self._cloud]
            return login.config | {
                names.get(k, k): v for k, v in given.items() if k != "expires_at"
            }

        if not self._answered:  # Only a request shows the region, and whether anybody signs.
            next(self.list(folder), None)
        settings = {"allow_http": True} | Backoff(folder, self.retries).run(attempt)
        if self._cloud == "s3":
            settings.setdefault("region", "us-east-1")
            if "AWS_SESSION_TOKEN" in os.environ and settings.get("session_token") is None:
                settings["session_token"] = ""  # Or else they add the one of other keys.
            if "endpoint" in settings:
                settings["aws_endpoint_url_s3"] = settings["endpoint"]
        elif self._cloud == "gs" and "bearer_token" in settings:
            settings["google_storage_token"] = settings["bearer_token"]  # Lance's name for it.
        return {name: _text(value) for name, value in settings.items() if value is not None}

    def _key(self, path: str) -> str:
        return path[len(self._root) + 1 :]

    def _is_verbatim(self, key: str) -> bool:
        return self._cloud != "az" and needs_verbatim(key)

    def _entry(self, meta: Mapping[str, Any]) -> ObjectInfo:
        return ObjectInfo(f"{self._root}/{meta['path']}", meta["size"], version_of(meta["e_tag"]))

    def _call(self, path: str, action: Callable[[_Connection], T]) -> T:
        """Make one attempt, and a second if the failure shows which setting was wrong."""
        connection = self._connected()
        try:
            return self._succeeded(connection, action(connection))
        except Exception as error:
            failure = self._explain(path, error, connection.login)
            correction = self._correction(str(error), connection.login)
        if not correction:
            raise failure
        connection = self._connect(self._corrections | correction)
        try:
            result = self._succeeded(connection, action(connection))
        except Exception as error:
            failure = self._explain(path, error, connection.login)
        else:
            self._corrections, self._connection = self._corrections | correction, connection
            return result
        if "region" in correction or isinstance(failure, _RefusedKeyError):
            self._corrections, self._connection = self._corrections | correction, connection
        elif isinstance(failure, StorageError):  # The machine may have a role, and be slow to say.
            failure = TransientError(
                "no credentials were found, and it is not public", unreachable=True
            )
        raise failure

    def _succeeded(self, connection: _Connection, result: T) -> T:
        self._answered = True
        self._signed = self._signed or not is_on(connection.login.config.get("skip_signature"))
        return result

    def _correction(self, text: str, login: Login) -> dict[str, Any]:
        """The settings that would mend a failure: the right region, or anonymous access."""
        if _is_about_a_token(text):
            return {} if self._signed else {"skip_signature": True}
        if self._cloud != "s3":
            return {}
        if named := _REGION.search(text):
            region: str | None = named[1]
        elif "redirect without LOCATION" in text or (_status(text) == 400 and not self._answered):
            url = bucket_url(self._root, login.config)
            response = http.request("HEAD", url, self._root, timeout=self.timeout, private={})
            http.discard(response)
            region = response.headers.get("x-amz-bucket-region")
        else:
            return {}
        return {"region": region} if region and region != login.config.get("region") else {}

    def _guarded(self, path: str, items: Iterator[T]) -> Generator[T, None, None]:
        """Pass on a stream of obstore's, and raise its errors as feedline's."""
        try:
            for item in items:  # noqa: UP028 (Closing this generator must leave `items` open.)
                yield item
        except Exception as error:
            self._cut.add(path)
            raise self._explain(path, error) from None

    def _explain(self, path: str, error: Exception, login: Login | None = None) -> Exception:
        """Turn an error of obstore's into feedline's own.

        Its text is not passed on as it is, since it may quote a signature or the keys.
        """
        if isinstance(error, FeedlineError | TransientError):
            return error
        text = str(error)
        status, code = _status(text), found[1] if (found := _CODE.search(text)) else ""
        if failed := _PROVIDER_FAILED.search(text):
            return not_renewed(scrubbed(Exception(failed[1]), self.options))
        if _is_about_a_token(text):
            return TransientError("no credentials can be obtained", unreachable=True)
        if status == 416:
            return changed(path)
        if code in _EXPIRED or (
            self._signed and login is not None and _needs_new_login(login, status)
        ):
            self._connection = None  # A new login reads the files and the environment again.
            answer = f"the server answered {code or status}"
            return TransientError(answer, denied=True)
        if code == "RequestTimeout":
            return TransientError(f"the server answered {code}")
        if status:
            return refusal(path, status, code=code, remedy=_REMEDY)
        if isinstance(error, FileNotFoundError):
            return NotFoundError(f"read: {path} does not exist.")
        if "kind: Connect" in text:
            return TransientError("no connection can be made", unreachable=True)
        if "HTTP error" in text:
            silent = "kind: Timeout" in text
            return TransientError("the server fell silent" if silent else "the connection was cut")
        problem = f"read: {path}: {scrubbed(error, self.options)}."
        if text.startswith("Encountered object with invalid path"):
            return _RefusedKeyError(f"{problem} Rename it, or name the other files one by one.")
        return StorageError(problem)

    def _connected(self) -> _Connection:
        if not claim_obstore():
            raise StorageError(
                f"read: {self._root} cannot be read in a process that was forked after its parent "
                'had used an object store. Start processes with "spawn" or "forkserver".'
            )
        with _connecting:
            if (connection := self._connection) is None:
                connection = self._connection = self._connect(self._corrections)
            return connection

    def _connect(self, corrections: dict[str, Any]) -> _Connection:
        options = settings_of(self._cloud, self.options) | corrections
        options["client_options"] = self.options.get("client_options", {})
        return _Connection(self._root, self._cloud, options, self.timeout)


def _status(text: str) -> int:
    return int(found[1]) if (found := _STATUS.search(text)) else 0


def _is_about_a_token(text: str) -> bool:
    """Whether what failed was obstore's request for credentials, and not the one for data."""
    marks = ("TokenRequest", "source: AzureCli", "/latest/api/token", "/latest/meta-data/")
    return any(mark in text for mark in marks)


def _needs_new_login(login: Login, status: int) -> bool:
    """Whether a new login may mend a refusal: a token was revoked, or a role's server was down."""
    return (status == 401 and login.provider is not None) or (status == 403 and login.found_nothing)


def _text(value: object) -> str:
    if isinstance(value, list):  # A SAS token, as pairs.
        return urlencode(value)
    return str(value).lower() if isinstance(value, bool) else str(value)
