"""One file on a web server."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from feedline.errors import ArgumentError
from feedline.io.stores import http
from feedline.io.stores.secrets import public
from feedline.io.stores.service import Body, Entry, Service

_REMEDY = 'Give credentials as storage_options={"headers": {...}}, or sign the URL anew.'
_SIGNING = re.compile(
    r"(x-amz-.*|x-goog-.*|awsaccesskeyid|signature|expires|policy|key-pair-id|sig|se|st)=.*", re.I
)


class Web(Service):
    """It keeps the URL as it was given, since a query may both choose the file and unlock it."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._url = url

    def open(self, path: str, start: int, stop: int | None) -> Body:
        response = self._get(path, start, stop)
        return http.body_of(http.check(response, path, _REMEDY), path)

    def stat(self, path: str) -> Entry:
        # Not HEAD: a signed URL is good for one method, and only a try shows if ranges work.
        response = self._get(path, 0, 1)
        if response.status == 416:
            http.discard(response)
            return Entry(path, 0, "")
        with closing(http.body_of(http.check(response, path, _REMEDY), path)) as body:
            self.ranges = response.status == 206 or body.size == 0
            if body.size is not None:
                http.discard(response)
                return Entry(path, body.size, body.version)
        with closing(self.open(path, 0, None)) as body:
            return Entry(path, sum(map(len, body.chunks)), body.version)

    def list(self, folder: str) -> Iterator[Entry]:
        raise ArgumentError(
            f"read: {folder}: a web server's folders cannot be listed. Give a list of URLs, or a "
            "range such as part-{000..127}.jsonl."
        )

    def beside(self, suffix: str) -> Service:
        parts = urlsplit(self._url)
        options = self.options | {"timeout": self.timeout, "retries": self.retries}
        return Web(parts._replace(path=parts.path + suffix).geturl(), options)

    def identity(self, path: str) -> str:
        query = urlsplit(self._url).query.split("&")
        return "&".join([public(self._url), *(p for p in query if not _SIGNING.fullmatch(p))])

    def _get(self, path: str, start: int, stop: int | None) -> http.Response:
        headers = self.options.get("headers", {})
        return http.request(
            "GET", self._url, path, timeout=self.timeout, private=headers, byte_range=(start, stop)
        )
