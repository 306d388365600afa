"""`StorageContext`, which holds the options and download cache of a `read`, and picks clients."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from feedline.errors import ArgumentError, check_int
from feedline.io.stores.client import RETRIES, TIMEOUT, Admit, Client, download, download_start
from feedline.io.stores.download_cache import BlobCache, DownloadCache
from feedline.io.stores.file import File
from feedline.io.stores.remote import RemoteStore
from feedline.io.stores.urls import SCHEME_AND_HOST, is_url, is_web, on_hub, public

T = TypeVar("T")

CACHE_BYTES = 64 << 30


class StorageContext:
    """The options and the cache of one `read`. It pickles with its secrets, and prints without.

    If `sites` names any web servers, the option `headers` is sent to those alone, and not to
    whichever hosts the data may go on to name.
    """

    def __init__(
        self,
        storage_options: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        max_cache_bytes: int = CACHE_BYTES,
        *,
        sites: Iterable[str] = (),
    ) -> None:
        self._options = _checked({} if storage_options is None else storage_options)
        check_int("max_cache_bytes", max_cache_bytes, least=1)
        if cache is not None and (not isinstance(cache, str | os.PathLike) or is_url(str(cache))):
            raise ArgumentError(f"cache must be a local folder, but it is {public(repr(cache))}.")
        self.cache = (
            None if cache is None else DownloadCache(BlobCache(cache, int(max_cache_bytes)))
        )
        self._sites = sorted({_site(url) for url in sites if is_web(url)})
        self._clients: dict[str, Client] = {}

    def __repr__(self) -> str:
        return f"StorageContext(options={sorted(self._options)})"

    @property
    def plain(self) -> bool:
        """Whether a request needs nothing but its URL."""
        return not self._options and self.cache is None

    def get(self, url: str, admit: Admit | None = None) -> bytes:
        """A whole object, with one request unless that fails. Safe to call from many threads.

        The cache knows such an object by its URL alone, and so takes it to never change.
        """
        client, path = self.locate(url)

        def fetch() -> bytes:
            return b"".join(download(client, path, admit=admit))

        return self._cached(client, path, fetch, admit)

    def get_start(self, url: str, most: int, admit: Admit) -> bytes | tuple[File, bytes]:
        """Like `get`, but for a longer object, a `File` and only its first `most` bytes."""
        client, path = self.locate(url)

        def fetch() -> bytes | tuple[File, bytes]:
            if (found := download_start(client, path, most, admit)) is None:
                return b"".join(download(client, path, admit=admit))
            entry, data = found
            return (
                data if len(data) == entry.size else (RemoteStore(client, self).file(entry), data)
            )

        return self._cached(client, path, fetch, admit)

    def _cached(
        self, client: Client, path: str, fetch: Callable[[], T], admit: Admit | None
    ) -> bytes | T:
        if self.cache is None:
            return fetch()
        key = f"{client.identity(path)} {path} {self._options.get('endpoint')}"
        return self.cache.whole(key, fetch, admit or (lambda _: None))

    def object_store_options(self, url: str) -> dict[str, str]:
        """The options with which a library built on Rust's `object_store` logs in as feedline does.

        They hold the current keys or token, so ask again for each use, and never show them. They
        are empty unless the URL is a bucket's. The first call may list the URL.
        """
        from feedline.io.stores import bucket

        if not (parts := SCHEME_AND_HOST.match(url)) or parts[1].lower() not in bucket.CLOUDS:
            return {}
        client, path = self.locate(url)
        assert isinstance(client, bucket.BucketClient)
        # Delta's library and Lance's each have a name of their own for the retries.
        limits = {"retries": ["max_retries", "client_max_retries"], "timeout": ["read_timeout"]}
        return client.object_store_options(path) | {
            name: f"{value * 1000:.0f}ms" if option == "timeout" else str(value)
            for option, value in self._options.items()
            for name in limits.get(option, ())
        }

    def locate(self, url: str, revision: str | None = None) -> tuple[Client, str]:
        """The client for a URL, and its path there. On the Hub, that path names the commit."""
        # Imported here, so that reading from disk loads no network library.
        from feedline.io.stores import bucket, filesystem, http, hub, snapshot

        if not (parts := SCHEME_AND_HOST.match(url)):
            raise ArgumentError(f"read: {url!r:.80} is no URL.")
        if is_web(url):
            named = _site(url) in self._sites
            options = self._options if named or not self._sites else self._options | {"headers": {}}
            client = self._hub_download(url, options, named=named) if "/resolve/" in url else None
            return client or http.WebClient(url, options), unquote(public(url))
        if on_hub(url):
            repo, revision, inside = hub.parse(public(url), revision)
            found = self._clients.get(f"{repo}@{revision}")
            if not isinstance(found, hub.HubClient | snapshot.SnapshotClient):
                found = hub.dataset_client(repo, revision, self._options)
                self._clients[f"{repo}@{revision}"] = found
                self._clients.setdefault(found.root.removeprefix(hub.PREFIX), found)
            return found, f"{found.root}/{inside}".rstrip("/")
        if "::" in url and url.count("://") > 1:
            raise ArgumentError(f"read: chained URLs are not supported ({parts[1]}://...::...).")
        scheme = parts[1].lower()
        root = f"{scheme}://{parts[2]}"
        if scheme in bucket.CLOUDS and public(url) != url:
            raise ArgumentError(f"read: give the credentials for {public(url)} in storage_options.")
        if root not in self._clients:
            kind = bucket.BucketClient if scheme in bucket.CLOUDS else filesystem.FsspecClient
            self._clients.setdefault(root, kind(root, self._options))
        return self._clients[root], public(root + url[parts.end() :]).rstrip("/")

    def _hub_download(self, url: str, options: dict[str, Any], *, named: bool) -> Client | None:
        """The Hub's client if this is the URL of a file there, and otherwise None.

        `named` says that `read` was given a URL on that site. Otherwise the URL comes from a row,
        and the options `endpoint` and `token` may be those of the bucket that holds the row.
        Neither server must get the other's secret.
        """
        from feedline.io.stores import hub

        endpoint = str(options.get("endpoint", "")).rstrip("/") if named else ""
        # Headers are meant for the host that the URL names.
        if (parts := hub.download_url(url, endpoint, mirrored=not options.get("headers"))) is None:
            return None
        if (cached := hub.cached_download(parts, options)) is not None:
            return cached
        if parts.root not in self._clients:
            if parts.site != endpoint:
                token = options.get("token")
                own = isinstance(token, bool) or str(token).startswith("hf_")
                options = options | {"endpoint": None, "token": token if own else None}
            self._clients.setdefault(parts.root, hub.DownloadClient(parts, options))
        return self._clients[parts.root]


def _site(url: str) -> str:
    """The scheme, host and port of a URL."""
    try:
        parts = urlsplit(public(url))
        if parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}".lower()
    except ValueError:
        pass
    # An unescaped password is the usual cause, so none of it is shown.
    raise ArgumentError(
        "read: a URL has no valid host and port. Percent-encode any password in it."
    )


def _checked(options: object) -> dict[str, Any]:
    # The values are not shown: they may be secrets.
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        kind = type(options).__name__
        raise ArgumentError(f"storage_options must be a dict by name, but it is a {kind}.")
    check_int('storage_options["retries"]', options.get("retries", RETRIES), least=0)
    timeout = options.get("timeout", TIMEOUT)
    if not isinstance(timeout, numbers.Real) or not 0 < float(timeout) < 1e6:
        raise ArgumentError(
            f'storage_options["timeout"] must be a positive number of seconds, '
            f"but it is {timeout!r}."
        )
    for name in ("headers", "client_options", "client_kwargs"):
        if not isinstance(options.get(name, {}), Mapping):
            kind = type(options[name]).__name__
            raise ArgumentError(f'storage_options["{name}"] must be a dict, but it is a {kind}.')
    return dict(options)
