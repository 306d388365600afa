"""One commit of a data set on the Hugging Face Hub.

`huggingface_hub` supplies the endpoint and the token. The requests are sent from here, because its
listing has no time-out, and its file system spends quota on every range.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

import orjson

from feedline.errors import ArgumentError, DeniedError, NotFoundError, StorageError
from feedline.io.stores import http
from feedline.io.stores.client import Body, Client, ObjectInfo, TransientError, version_of

PREFIX = "hf://datasets/"

_ADDRESS = re.compile(r"([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?", re.S)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NEXT_PAGE = re.compile(r'<([^>]+)>\s*;\s*rel="next"')
_LOG_IN = 'Log in with `hf auth login`, set HF_TOKEN, or pass storage_options={"token": ...}.'
_KEPT_LINKS = 4096


class RepoPath(NamedTuple):
    repo: str
    revision: str | None
    inside: str


def parse(url: str, revision: str | None = None) -> RepoPath:
    if not (parts := _ADDRESS.fullmatch(url.removeprefix(PREFIX))):
        raise ArgumentError(f"read: a data set on the Hub is {PREFIX}owner/name, but got {url}.")
    written = parts[2] and unquote(parts[2])
    if written and revision not in (None, written):
        raise ArgumentError(f"read: revision is {revision!r}, but {url} names another. Give one.")
    return RepoPath(parts[1], written or revision, parts[3] or "")


class HubClient(Client):
    """The revision is resolved to a commit at once, so that later pushes change nothing."""

    def __init__(self, repo: str, revision: str | None, options: Mapping[str, Any]) -> None:
        from huggingface_hub import constants

        super().__init__(options)
        self._repo, self._revision = repo, revision or "main"
        self._endpoint = str(options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        self._links: dict[str, str] = {}
        self.root = PREFIX + repo
        if constants.HF_HUB_OFFLINE:
            raise StorageError(
                f"read: {self.root} needs the network, but HF_HUB_OFFLINE is set. "
                "Unset it, or read a local clone."
            )
        self._commit = self._revision if _COMMIT.fullmatch(self._revision) else self._resolve()
        self.root += f"@{self._commit}"

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if k != "_headers"} | {"_links": {}}

    def open(self, path: str, start: int, stop: int | None) -> Body:
        if not start and stop is None:
            response = self._checked(self._request("GET", self._address(path), path), path)
        else:
            response = self._part(path, start, stop)
        # A commit never changes, and the CDN's ETag is not the listing's.
        return http.body_of(response, path)._replace(version="")

    def stat(self, path: str) -> ObjectInfo:
        if path == self.root:
            raise NotFoundError(f"read: {path} is a folder.")
        headers = self._look_up(path)[1]
        if not (size := headers.get("x-linked-size") or headers.get("content-length")):
            raise StorageError(f"read: {path}: the Hub does not say how large it is.")
        version = version_of(headers.get("x-linked-etag") or headers.get("etag"))
        return ObjectInfo(path, int(size), version or self._commit)

    def list(self, folder: str) -> Iterator[ObjectInfo]:
        inside = quote(folder[len(self.root) + 1 :], safe="")
        url = f"{self._api}/tree/{self._commit}/{inside}".rstrip("/")
        page: str | None = f"{url}?recursive=true&expand=false"
        while page is not None:
            entries, page = self.backoff(folder).run(partial(self._json, page, folder))
            for entry in entries:
                if entry["type"] == "file":
                    content = entry.get("lfs") or entry
                    yield ObjectInfo(f"{self.root}/{entry['path']}", entry["size"], content["oid"])

    def identity(self, path: str) -> str:
        # The version is a hash of the content, so what is cached outlasts a commit.
        return PREFIX + self._repo + path[len(self.root) :]

    @property
    def _api(self) -> str:
        return f"{self._endpoint}/api/datasets/{self._repo}"

    @cached_property
    def _headers(self) -> dict[str, str]:
        from huggingface_hub.utils import build_hf_headers

        try:
            return dict(build_hf_headers(token=self.options.get("token"), library_name="feedline"))
        except OSError:
            raise DeniedError(f"read: {self.root}: no token was found. {_LOG_IN}") from None

    def _resolve(self) -> str:
        url = f"{self._api}/revision/{quote(self._revision, safe='')}?expand=sha"
        return str(self.backoff(self.root).run(partial(self._json, url, self.root))[0]["sha"])

    def _address(self, path: str) -> str:
        inside = quote(path[len(self.root) :])
        return f"{self._endpoint}/datasets/{self._repo}/resolve/{self._commit}{inside}"

    def _part(self, path: str, start: int, stop: int | None) -> http.Response:
        """A range, straight from the link that the Hub gave for the file, while that lasts."""
        known = self._links.get(path)
        link = known or self._look_up(path)[0]
        response = self._request("GET", link, path, byte_range=(start, stop))
        if known and response.status in (400, 401, 403, 404, 410):
            http.discard(response)
            self._links.pop(path, None)
            return self._part(path, start, stop)
        return self._checked(response, path)

    def _look_up(self, path: str) -> tuple[str, Mapping[str, str]]:
        link = self._address(path)
        response = self._request("HEAD", link, path, leave=False)
        if moved := response.get_redirect_location():
            link = urljoin(link, moved)
        http.discard(response if moved else self._checked(response, path))
        if len(self._links) >= _KEPT_LINKS:
            self._links.clear()
        self._links[path] = link
        return link, response.headers

    def _json(self, url: str, path: str) -> tuple[Any, str | None]:
        """An answer of the API, and the address of its next page."""
        response = self._request("GET", url, path)
        if response.headers.get("x-error-code") == "EntryNotFound":
            http.discard(response)
            return [], None
        self._checked(response, path)
        following = _NEXT_PAGE.search(response.headers.get("link", ""))
        with closing(http.body_of(response, path)) as body, suppress(orjson.JSONDecodeError):
            return orjson.loads(b"".join(body.chunks)), following[1] if following else None
        raise TransientError("the Hub's answer is not JSON")

    def _request(self, method: str, url: str, path: str, **how: Any) -> http.Response:
        private = self._headers if http.origin(url) == http.origin(self._endpoint) else {}
        return http.request(method, url, path, timeout=self.timeout, private=private, **how)

    def _checked(self, response: http.Response, path: str) -> http.Response:
        code, name = response.headers.get("x-error-code"), PREFIX + self._repo
        error: Exception
        if code == "GatedRepo":
            page = f"{http.origin(self._endpoint)}/datasets/{self._repo}"
            error = DeniedError(f"read: {name} is gated. Accept its terms at {page}. {_LOG_IN}")
        elif code == "RevisionNotFound":
            error = NotFoundError(f"read: {name} has no revision {self._revision!r}.")
        elif code == "RepoNotFound" or (response.status == 401 and "@" not in path):
            error = NotFoundError(f"read: {name} does not exist, or is private. {_LOG_IN}")
        else:
            return http.check(response, path, _LOG_IN)
        http.discard(response)
        raise error
