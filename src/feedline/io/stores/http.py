"""HTTP requests for web servers and the Hub, through urllib3 connections that a process shares.

obstore could send these too, but it hides `Retry-After` and where a redirect leads, and it cannot
be used after a fork.
"""

import importlib
import logging
import os
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from contextvars import ContextVar
from email.utils import mktime_tz, parsedate_tz
from functools import lru_cache
from typing import Any, TypeAlias
from urllib.parse import unquote, urljoin, urlsplit

import urllib3
from urllib3 import exceptions

from feedline.errors import ArgumentError, StorageError
from feedline.io.stores.client import (
    Body,
    Client,
    ObjectInfo,
    TransientError,
    changed,
    refusal,
    version_of,
)
from feedline.io.stores.urls import public, scrubbed

Response: TypeAlias = urllib3.BaseHTTPResponse

_CHUNK_BYTES = 1 << 20
_SHORT_BODY = 64 << 10
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_HOSTS, _IDLE_CONNECTIONS = 16, 64
_USUAL_HEADERS = {"accept-encoding": "identity", "user-agent": "feedline"}
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")

_pools: dict[tuple[str | None, bool], urllib3.PoolManager] = {}
_making = threading.Lock()
_sending = ContextVar("sending", default=False)

# These loggers print whole URLs, signatures included. Requests of other code are left alone.
for _name in ("urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_name).addFilter(lambda _: not _sending.get())

_REMEDY = 'Give credentials as storage_options={"headers": {...}}, or sign the URL anew.'
_SIGNING = re.compile(
    r"(x-amz-.*|x-goog-.*|awsaccesskeyid|signature|expires|policy|key-pair-id|sig|se|st)=.*", re.I
)


def request(
    method: str,
    url: str,
    path: str,
    *,
    timeout: float,
    private: Mapping[str, str],
    byte_range: tuple[int, int | None] = (0, None),
    leave: bool = True,
) -> Response:
    """Send a request, follow its redirects, and return the answer with its body unread.

    Errors name `path` in place of the URL. The `private` headers never follow a redirect to another
    host, and without `leave`, such a redirect is itself the answer. Redirects are followed here
    because urllib3 cannot stop at one, and would send every hop through the first host's proxy.
    """
    start, stop = byte_range
    headers = dict(_USUAL_HEADERS)
    if start or stop is not None:
        headers["range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
    private = _basic_auth(url) | {name.lower(): value for name, value in private.items()}
    for _ in range(_MOST_REDIRECTS):
        response = _send(method, url, path, headers | private, timeout)
        if response.status not in _REDIRECTS or "location" not in response.headers:
            return response
        before, url = url, urljoin(url, response.headers["location"])
        if origin(url) != origin(before):
            if not leave:
                return response
            private = {}
        discard(response)
    raise StorageError(f"read: {path}: the server redirects more than {_MOST_REDIRECTS} times.")


def check(response: Response, path: str, remedy: str, message: str = "") -> Response:
    """Return a successful answer, and raise for any other. `message` is the server's reason."""
    if response.status in (200, 206):
        return response
    discard(response)
    if response.status == 416:  # The range lay within the file when it was listed.
        raise changed(path)
    wait = _asked_pause(response.headers)
    raise refusal(path, response.status, message=message, wait=wait, remedy=remedy)


def body_of(response: Response, path: str) -> Body:
    headers = response.headers
    start, size = 0, response.length_remaining
    if response.status == 206:
        if not (part := _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))):
            discard(response)
            raise StorageError(f"read: {path}: the server sent a part, but does not say which.")
        start, size = int(part[1]), None if part[2] == "*" else int(part[2])
    version = version_of(headers.get("etag")) or headers.get("last-modified", "")
    return Body(_chunks(response), start, size, version, response.close)


def discard(response: Response) -> None:
    """Finish with an answer. A short one is read to its end, which keeps the connection."""
    if response.length_remaining is not None and response.length_remaining <= _SHORT_BODY:
        response.drain_conn()
    response.close()


def origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}".lower()


def _send(method: str, url: str, path: str, headers: dict[str, str], timeout: float) -> Response:
    token = _sending.set(True)
    try:
        return _pool(site := origin(url)).urlopen(
            method,
            site + url[url.index("://") + 3 + len(urlsplit(url).netloc) :],
            headers=headers,
            timeout=timeout,
            retries=False,
            redirect=False,
            preload_content=False,
            decode_content=False,
        )
    except (ValueError, TypeError):  # Its text would quote the URL or the header.
        raise ArgumentError(f"read: {path}: the URL or one of its headers is malformed.") from None
    except (exceptions.HTTPError, OSError) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise StorageError(
                f"read: {path}: the server's certificate is not trusted ({scrubbed(error, {})}). "
                "For a private authority, name its certificate in SSL_CERT_FILE."
            ) from None
        raise _transient(error) from None
    finally:
        _sending.reset(token)


def _chunks(response: Response) -> Iterator[bytes]:
    try:
        while chunk := response.read1(_CHUNK_BYTES):
            yield chunk
    except (exceptions.HTTPError, OSError) as error:
        raise _transient(error) from None


def _transient(error: Exception) -> TransientError:
    if isinstance(error, exceptions.NameResolutionError):
        return TransientError("the host's name is unknown", unreachable=True)
    if isinstance(error, exceptions.ConnectTimeoutError | exceptions.ProxyError):
        return TransientError("no connection can be made", unreachable=True)
    if isinstance(error, exceptions.TimeoutError | TimeoutError):
        return TransientError("the server fell silent")
    return TransientError("the connection was cut")


def _asked_pause(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks to wait before the next request.

    urllib3's own parser raises on a fraction or on junk, and does not know `RateLimit`.
    """
    after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    if date := parsedate_tz(after):
        return max(0.0, mktime_tz(date) - time.time())
    spent = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(spent[1]) if spent else 0.0


def _basic_auth(url: str, header: str = "authorization") -> dict[str, str]:
    parts = urlsplit(url)
    if parts.username is None:
        return {}
    pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return {header: urllib3.make_headers(basic_auth=pair)["authorization"]}


@lru_cache(1024)
def _proxy(site: str) -> str | None:
    """The environment's proxy for a site, which urllib3 does not look up itself."""
    scheme, _, host = site.partition("://")
    proxy = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"


def _pool(site: str) -> urllib3.PoolManager:
    proxy, secure = key = _proxy(site), site.startswith("https:")
    with _making:
        if key not in _pools:
            settings: dict[str, Any] = {"maxsize": _IDLE_CONNECTIONS}
            if secure:
                settings["ssl_context"] = _tls_context()
            if proxy is None:
                _pools[key] = urllib3.PoolManager(_HOSTS, **settings)
            else:
                login = _basic_auth(proxy, "proxy-authorization")
                _pools[key] = urllib3.ProxyManager(proxy, _HOSTS, proxy_headers=login, **settings)
        return _pools[key]


def _tls_context() -> ssl.SSLContext:
    """All connections share it, since loading the certificates takes tens of milliseconds."""
    context = urllib3.util.create_urllib3_context()
    context.load_default_certs()
    with suppress(ImportError):  # Python from python.org sees none of macOS's own.
        context.load_verify_locations(importlib.import_module("certifi").where())
    if os.path.isfile(bundle := os.environ.get("REQUESTS_CA_BUNDLE", "")):
        context.load_verify_locations(bundle)
    return context


def _forget_connections() -> None:
    global _making
    _pools.clear()
    _making = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_connections)


class WebClient(Client):
    """The client for one URL. It keeps the query, which may both choose the file and unlock it."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._url = url

    def open(self, path: str, start: int, stop: int | None) -> Body:
        response = check(self._get(path, start, stop), path, _REMEDY)
        if start or stop is not None:
            self.ranges = response.status == 206
        return body_of(response, path)

    def stat(self, path: str) -> ObjectInfo:
        # Not HEAD: a signed URL is good for one method, and only a try shows if ranges work.
        response = self._get(path, 0, 1)
        if response.status == 416:
            discard(response)
            return ObjectInfo(path, 0, "")
        with closing(body_of(check(response, path, _REMEDY), path)) as body:
            self.ranges = response.status == 206 or body.size == 0
            if body.size is not None:
                discard(response)
                return ObjectInfo(path, body.size, body.version)
        with closing(self.open(path, 0, None)) as body:
            return ObjectInfo(path, sum(map(len, body.chunks)), body.version)

    def list(self, folder: str) -> Iterator[ObjectInfo]:
        raise ArgumentError(
            f"read: {folder}: a web server's folders cannot be listed. Give a list of URLs, or a "
            "range such as part-{000..127}.jsonl."
        )

    def beside(self, path: str) -> Client:
        parts = urlsplit(self._url)
        options = self.options | {"timeout": self.timeout, "retries": self.retries}
        return WebClient(parts._replace(path=urlsplit(path).path).geturl(), options)

    def identity(self, path: str) -> str:
        query = urlsplit(self._url).query.split("&")
        return "&".join([public(self._url), *(p for p in query if not _SIGNING.fullmatch(p))])

    def _get(self, path: str, start: int, stop: int | None) -> Response:
        headers = self.options.get("headers", {})
        return request(
            "GET", self._url, path, timeout=self.timeout, private=headers, byte_range=(start, stop)
        )
