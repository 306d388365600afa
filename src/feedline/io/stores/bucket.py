"""A bucket of S3 or Google Cloud Storage, or a container of Azure, through obstore."""

import os
import re
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from feedline.errors import (
    ArgumentError,
    FeedlineError,
    NotFoundError,
    StorageError,
)
from feedline.io.stores.client import (
    Body,
    Client,
    ObjectInfo,
    TransientError,
    changed,
    refusal,
    version_of,
)
from feedline.io.stores.credentials import Login, find_login
from feedline.io.stores.urls import scrubbed
from feedline.runtime.metrics import count_read

T = TypeVar("T")

CLOUDS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "azure", "abfs", "abfss"), "az"),
}

_CHUNK_BYTES = 256 << 10
_PAGE = 1000
_STATUS = re.compile(r"non-2xx status code: (\d+)")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_PASSING_CODES = ("ExpiredToken", "RequestTimeout")
_REMEDY = 'Check the credentials. For a public bucket, pass storage_options={"anonymous": True}.'

_connecting = threading.Lock()
_used_by: set[int] = set()
"""The process that started obstore's threads. A fork inherits this, but not the threads."""


def claim_obstore() -> bool:
    """Whether this process can use obstore. Whoever is about to must ask."""
    if not _used_by:
        _used_by.add(os.getpid())
    return os.getpid() in _used_by


class BucketClient(Client):
    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._root, self._cloud = root, CLOUDS[root.partition(":")[0]]
        self._learned: dict[str, Any] = {}
        """Settings that a failed request has taught."""
        self._signed = False
        self._cut: set[str] = set()
        self._store: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_store": None}

    def open(self, path: str, start: int, stop: int | None) -> Body:
        wanted = {"offset": start} if stop is None else (start, stop)
        options = {"range": wanted} if start or stop is not None else {}
        result = self._call(path, lambda store: store.get(self._key(path), options=options))
        meta, first = result.meta, result.range[0]
        # Gathering spares the interpreter's lock, but a cut loses what was gathered.
        gathered = 1 if path in self._cut else _CHUNK_BYTES
        self._cut.discard(path)
        chunks = self._guarded(path, result.stream(gathered))
        return Body(chunks, first, meta["size"], version_of(meta["e_tag"]), chunks.close)

    def stat(self, path: str) -> ObjectInfo:
        if not self._key(path):
            raise NotFoundError(f"read: {path} is a folder.")
        return self._entry(self._call(path, lambda store: store.head(self._key(path))))

    def list(self, folder: str) -> Iterator[ObjectInfo]:
        def begin(after: str | None, store: Any) -> tuple[Any, Iterator[Any]]:
            pages = iter(store.list(self._key(folder) or None, offset=after, chunk_size=_PAGE))
            return next(pages, []), pages

        backoff, last = self.backoff(folder), None
        while True:
            try:
                page, pages = self._call(folder, partial(begin, last))
                while page:
                    backoff.progressed()
                    count_read()
                    yield from map(self._entry, page)
                    last = page[-1]["path"]
                    page = next(self._guarded(folder, pages), [])
                return
            except TransientError as failure:
                backoff.pause(failure)

    def _key(self, path: str) -> str:
        return path[len(self._root) + 1 :]

    def _entry(self, meta: Mapping[str, Any]) -> ObjectInfo:
        return ObjectInfo(f"{self._root}/{meta['path']}", meta["size"], version_of(meta["e_tag"]))

    def _call(self, path: str, action: Callable[[Any], T]) -> T:
        """One attempt, and one more if the first shows the right region, or that nobody signs."""
        store = self._connected()
        try:
            result = action(store)
        except Exception as error:
            failure = self._explain(path, error)
            lesson = self._lesson(str(error))
        else:
            self._signed = True
            return result
        if not lesson:
            raise failure
        store = self._connect(self._learned | lesson)
        try:
            result = action(store)
        except Exception as error:
            failure = self._explain(path, error)
        else:
            self._learned, self._store = self._learned | lesson, store
            return result
        if "region" in lesson:
            self._learned, self._store = self._learned | lesson, store
        elif isinstance(failure, StorageError):  # The machine may have a role, and be slow to say.
            failure = TransientError(
                "no credentials were found, and it is not public", unreachable=True
            )
        raise failure

    def _lesson(self, text: str) -> dict[str, Any]:
        if "redirect without LOCATION" in text and self._cloud == "s3":
            return self._region()
        if _is_about_a_token(text) and not self._signed:
            return {"skip_signature": True}
        return {}

    def _region(self) -> dict[str, str]:
        from feedline.io.stores import http

        name = self._root.partition("://")[2]
        set_up = map(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
        given = self._login().config.get("endpoint") or next(filter(None, set_up), None)
        url = f"{(given or 'https://s3.amazonaws.com').rstrip('/')}/{name}"
        response = http.request("HEAD", url, self._root, timeout=self.timeout, private={})
        http.discard(response)
        region = response.headers.get("x-amz-bucket-region")
        return {"region": region} if region else {}

    def _guarded(self, path: str, items: Iterator[T]) -> Generator[T, None, None]:
        try:
            for item in items:  # noqa: UP028 (Closing this generator must leave `items` open.)
                yield item
        except Exception as error:
            self._cut.add(path)
            raise self._explain(path, error) from None

    def _explain(self, path: str, error: Exception) -> Exception:
        """obstore's own text may quote a signature, or a server's echo of the keys."""
        text = str(error)
        status, code = _STATUS.search(text), _CODE.search(text)
        if _is_about_a_token(text):
            return TransientError("no credentials can be obtained", unreachable=True)
        if status and status[1] == "416":
            return changed(path)
        if code and code[1] in _PASSING_CODES:
            return TransientError(f"the server answered {code[1]}")
        if status:
            return refusal(path, int(status[1]), code=code[1] if code else "", remedy=_REMEDY)
        if isinstance(error, FileNotFoundError):
            return NotFoundError(f"read: {path} does not exist.")
        if "kind: Connect" in text:
            return TransientError("no connection can be made", unreachable=True)
        if "HTTP error" in text:
            silent = "kind: Timeout" in text
            return TransientError("the server fell silent" if silent else "the connection was cut")
        return StorageError(f"read: {path}: {scrubbed(error, self.options)}.")

    def _connected(self) -> Any:
        if not claim_obstore():
            raise StorageError(
                f"read: {self._root} cannot be read in a process that was forked after its parent "
                'had used an object store. Start processes with "spawn" or "forkserver".'
            )
        with _connecting:
            if self._store is None:
                self._store = self._connect(self._learned)
            return self._store

    def _login(self) -> Login:
        return find_login(self._cloud, self._root, self.options)

    def _connect(self, learned: dict[str, Any]) -> Any:
        from obstore.store import from_url

        patience = timedelta(seconds=self.timeout)
        client: dict[str, Any] = {
            "allow_http": True,
            "connect_timeout": min(patience, timedelta(seconds=5)),
            "read_timeout": patience,
            "timeout": timedelta(days=7),  # It covers the body, which is read as it is needed.
        }
        if self._cloud == "s3" and os.path.isfile(bundle := os.environ.get("AWS_CA_BUNDLE", "")):
            client["root_certificate"] = Path(bundle).read_bytes()
        try:
            login = self._login()
            return from_url(  # type: ignore[call-overload]
                re.sub("^gcs:", "gs:", self._root),
                config=login.config | learned,
                client_options=client | self.options.get("client_options", {}),
                retry_config={"max_retries": 0},  # `Backoff` retries.
                credential_provider=login.provider,
            )
        except FeedlineError:
            raise
        except Exception as error:
            reason = scrubbed(error, self.options)
        raise ArgumentError(
            f"read: {self._root} cannot be opened: {reason}. Check storage_options."
        )


def _is_about_a_token(text: str) -> bool:
    """Whether what failed was the request for credentials, and not the one for data."""
    return "TokenRequest" in text or "/latest/api/token" in text or "/latest/meta-data/" in text
