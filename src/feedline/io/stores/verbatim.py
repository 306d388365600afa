"""Listing and reading keys that obstore refuses, such as `logs//a.txt`, on S3 and Google.

One such key fails the whole page of obstore's listing. Both clouds answer the same XML requests.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree

from feedline.errors import StorageError, require
from feedline.io.stores import http
from feedline.io.stores.aws import bucket_url
from feedline.io.stores.client import Body, TransientError
from feedline.io.stores.credentials import Login, current, google_provider, is_on

_REFUSED = re.compile(r"//|[\x00-\x1f\x7f]")
_DOTS = re.compile(r"(^|/)\.\.?(/|$)")
_MOST_ERROR_BYTES = 4096


def needs_verbatim(key: str) -> bool:
    """Whether obstore refuses this key, and a plain request can fetch it.

    A key with `..` cannot be fetched: HTTP clients resolve that, and would get another object.
    """
    return _REFUSED.search(key) is not None and _DOTS.search(key) is None


class StatusError(Exception):
    """A failed request. It has obstore's wording, so that one function can explain both."""


class VerbatimStore:
    """Signs and sends the requests for one bucket, with its keys exactly as they are."""

    def __init__(self, root: str, cloud: str, login: Login, timeout: float) -> None:
        self._root, self._config, self._timeout = root, login.config, timeout
        self._provider = login.provider
        self._sign: Callable[[str, str], dict[str, str]] = lambda *_: {}
        anonymous = is_on(login.config.get("skip_signature"))
        if cloud == "gs":
            site = str(login.config.get("base_url", "https://storage.googleapis.com"))
            self._url = f"{site.rstrip('/')}/{root.partition('://')[2]}"
            if not anonymous:
                self._provider, self._sign = google_provider(root, login), self._bearer
            return
        self._url = bucket_url(root, login.config)
        if not anonymous:
            require("botocore", extra="cloud", purpose=f'Reading keys with "//" in {root}')
            self._sign = self._signature

    def open(self, path: str, key: str, start: int, stop: int | None) -> Body:
        return http.body_of(self._request("GET", path, f"/{quote(key)}", start, stop), path)

    def head(self, path: str, key: str) -> dict[str, Any]:
        http.discard(response := self._request("HEAD", path, f"/{quote(key)}"))
        size = int(response.headers["content-length"])
        return {"path": key, "size": size, "e_tag": response.headers.get("etag")}

    def pages(self, path: str, key: str, after: str | None) -> Iterator[list[dict[str, Any]]]:
        """The objects under a key, as obstore describes them. No page is empty."""
        query = {"list-type": "2", "encoding-type": "url", "prefix": key and f"{key}/"}
        further = {"start-after": after} if after else {}
        while True:
            target = f"?{urlencode(query | further, quote_via=quote)}"
            with closing(http.body_of(self._request("GET", path, target), path)) as body:
                try:
                    page = ElementTree.fromstring(b"".join(body.chunks))
                except ElementTree.ParseError:
                    raise TransientError("the listing is not XML") from None
            plain = unquote_plus if page.findtext("{*}EncodingType") == "url" else str
            if entries := page.findall("{*}Contents"):
                yield [
                    {
                        "path": plain(entry.findtext("{*}Key", "")).rstrip("/"),
                        "size": int(entry.findtext("{*}Size", "")),
                        "e_tag": entry.findtext("{*}ETag"),
                    }
                    for entry in entries
                ]
            if not (token := page.findtext("{*}NextContinuationToken")):
                return
            further = {"continuation-token": token}

    def _request(
        self, method: str, path: str, target: str, start: int = 0, stop: int | None = None
    ) -> http.Response:
        url = self._url + target
        private = self._sign(method, url)
        response = http.request(
            method, url, path, timeout=self._timeout, private=private, byte_range=(start, stop)
        )
        if response.status in (200, 206):
            return response
        with closing(http.body_of(response, path)) as body:
            text = next(body.chunks, b"")[:_MOST_ERROR_BYTES].decode(errors="replace")
        if region := response.headers.get("x-amz-bucket-region"):
            text += f"<Region>{region}</Region>"
        raise StatusError(f"non-2xx status code: {response.status}: {text}")

    def _current(self) -> Any:
        if self._provider is None:
            raise StorageError(
                f'read: {self._root} has a key with "//", which cannot be read with the option '
                "metadata_endpoint. Set AWS_EC2_METADATA_SERVICE_ENDPOINT in its place."
            )
        return current(self._provider, self._config)

    def _bearer(self, method: str, url: str) -> dict[str, str]:
        return {"authorization": f"Bearer {self._current()['token']}"}

    def _signature(self, method: str, url: str) -> dict[str, str]:
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        keys, request = self._current(), AWSRequest(method, url)
        if is_on(payer := self._config.get("request_payer")) or str(payer).lower() == "requester":
            request.headers["x-amz-request-payer"] = "requester"
        signer = Credentials(keys["access_key_id"], keys["secret_access_key"], keys.get("token"))
        S3SigV4Auth(signer, "s3", self._config.get("region", "us-east-1")).add_auth(request)
        return dict(request.headers)
