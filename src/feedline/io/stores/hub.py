"""Files on the Hugging Face Hub: one commit of a data set, or the URL of a file's download.

`huggingface_hub` supplies the endpoint and the token. The requests are sent from here, because its
listing has no time-out, and its file system spends quota on every range.
"""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

import orjson

from feedline.errors import ArgumentError, DeniedError, NotFoundError, StorageError
from feedline.io.stores import http
from feedline.io.stores.client import Body, Client, ObjectInfo, TransientError, version_of
from feedline.io.stores.credentials import not_renewed
from feedline.io.stores.snapshot import SnapshotClient, cached_snapshot
from feedline.io.stores.urls import scrubbed

PREFIX = "hf://datasets/"

_REVISION = r"refs/(?:convert|pr)/[^/]+|[^/]+"
_ADDRESS = re.compile(rf"([\w.-]+/[\w.-]+)(?:@({_REVISION}))?(?:/(.*))?", re.S)
_DOWNLOAD = re.compile(
    rf"/((?:datasets/|spaces/)?[\w.-]+/[\w.-]+)/resolve/({_REVISION})/([^?#]*)(?:\?download=\w+)?"
)
_SITES = ("https://huggingface.co", "https://hf.co")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NEXT_PAGE = re.compile(r'<([^>]+)>\s*;\s*rel="next"')
_LOG_IN = 'Log in with `hf auth login`, set HF_TOKEN, or pass storage_options={"token": ...}.'
_KEPT_LINKS = 4096
_MOST_BYTES = 16 << 30
"""The most that one request asks for. The CDN refuses to send more than 50 GB in an answer."""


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


class DownloadUrl(NamedTuple):
    """The parts of `https://huggingface.co/datasets/owner/name/resolve/main/a.txt`."""

    site: str
    page: str
    """Such as `datasets/owner/name`, or `owner/name` for a model."""
    revision: str
    inside: str
    """The path in the repository. Like `revision`, it is still percent-encoded."""

    @property
    def root(self) -> str:
        return unquote(f"{self.site}/{self.page}/resolve/{self.revision}")

    @property
    def dataset(self) -> str | None:
        kind, _, repo = self.page.partition("/")
        return repo if kind == "datasets" and "/" in repo else None


def download_url(url: str, endpoint: str = "", *, mirrored: bool = True) -> DownloadUrl | None:
    """Parse the URL of a file on the Hub.

    The result is None unless the URL is at `endpoint` or at `HF_ENDPOINT`, and holds no signature.
    With `mirrored`, the Hub's public addresses count too, and stand for `HF_ENDPOINT`.
    """
    from huggingface_hub import constants

    if ".." in unquote(url).split("/"):  # It could lead the token to any page of the Hub.
        return None
    for site in filter(None, (endpoint, constants.ENDPOINT, *_SITES * mirrored)):
        site = site.rstrip("/")
        if url.startswith(site) and (parts := _DOWNLOAD.fullmatch(url, len(site))):
            return DownloadUrl(site, *parts.groups())
    return None


def dataset_client(
    repo: str, revision: str | None, options: Mapping[str, Any]
) -> "HubClient | SnapshotClient":
    """The client for a data set: the Hub's, or with `HF_HUB_OFFLINE` the one for its cache."""
    from huggingface_hub import constants

    if not constants.HF_HUB_OFFLINE:
        return HubClient(repo, revision, options)
    if (folder := cached_snapshot(repo, revision or "main")) is None:
        raise StorageError(
            f"read: HF_HUB_OFFLINE is set, and the cache in {constants.HF_HUB_CACHE} has no "
            f"revision {revision or 'main'!r} of {PREFIX}{repo}. Unset it, or first run "
            f"`hf download {repo} --repo-type dataset` where there is a network."
        )
    return SnapshotClient(f"{PREFIX}{repo}@{folder.name}", repo, folder, options)


def cached_download(url: DownloadUrl, options: Mapping[str, Any]) -> SnapshotClient | None:
    """The client for the file on disk, if `HF_HUB_OFFLINE` is set and the cache has it."""
    from huggingface_hub import constants, try_to_load_from_cache

    if not constants.HF_HUB_OFFLINE or url.dataset is None:
        return None
    name, revision = unquote(url.inside), unquote(url.revision)
    with suppress(ValueError):
        file = try_to_load_from_cache(url.dataset, name, revision=revision, repo_type="dataset")
        if isinstance(file, str):
            folder = Path(file).parents[name.count("/")]
            return SnapshotClient(url.root, url.dataset, folder, options)
    return None


class _RepoClient(Client):
    """Downloads from a repository. The token goes to the endpoint, and to no other host."""

    root: str

    def __init__(self, revision: str, options: Mapping[str, Any]) -> None:
        from huggingface_hub import constants

        super().__init__(options)
        self._endpoint = str(options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        self._revision = revision
        self._commit = revision if _COMMIT.fullmatch(revision) else ""
        self._links: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_links": {}}

    @property
    @abstractmethod
    def _page(self) -> str:
        """The repository's path on the Hub's site."""

    def open(self, path: str, start: int, stop: int | None) -> Body:
        end = start + _MOST_BYTES if stop is None else min(stop, start + _MOST_BYTES)
        response = self._download(path, start, end, whole=not start and stop is None)
        if response.status == 416 and not start:  # No range lies within an empty file.
            http.discard(response)
            return Body(iter(()), 0, 0)
        return http.body_of(self._checked(response, path), path)._replace(stop=end)

    def _address(self, path: str) -> str:
        revision = self._commit or quote(self._revision, safe="")
        return f"{self._endpoint}/{self._page}/resolve/{revision}{quote(path[len(self.root) :])}"

    def _download(self, path: str, start: int, stop: int, *, whole: bool) -> http.Response:
        """Request a range from the link that the Hub gave for the file, or get a new link first."""
        if link := self._links.get(path):
            response = self._request("GET", link, path, byte_range=(start, stop))
            if response.status not in (400, 401, 403, 404, 410):
                return response
            http.discard(response)
            self._links.pop(path, None)
        link, response = self._look_up(path, (start, stop) if whole else None)
        if whole and not response.get_redirect_location():
            return response
        response = self._request("GET", link, path, byte_range=(start, stop))
        if response.status == 403 and not self._is_hub(link):
            # The Hub has just allowed this download, so the refusal is not about the user.
            http.discard(response)
            self._links.pop(path, None)
            reason = self._message(response) or "Forbidden"
            raise TransientError(f"the Hub's CDN answered 403 {reason}", denied=True)
        return response

    def _look_up(
        self, path: str, byte_range: tuple[int, int] | None = None
    ) -> tuple[str, http.Response]:
        """Ask the Hub for the link to a file, and return it with the Hub's answer.

        With `byte_range`, the answer holds those bytes if the Hub serves the file itself.
        """
        link, method = self._address(path), "GET" if byte_range else "HEAD"
        response = self._request(
            method, link, path, leave=False, byte_range=byte_range or (0, None)
        )
        if not self._commit and _COMMIT.fullmatch(response.headers.get("x-repo-commit", "")):
            self._commit = response.headers["x-repo-commit"]
        if moved := response.get_redirect_location():
            http.discard(response)
        elif not byte_range:
            http.discard(self._checked(response, path))
        if len(self._links) >= _KEPT_LINKS:
            self._links.clear()
        link = urljoin(link, moved) if moved else self._address(path)
        if moved or response.status in (200, 206):
            self._links[path] = link
        return link, response

    def _is_hub(self, url: str) -> bool:
        return http.origin(url) == http.origin(self._endpoint)

    def _headers(self) -> dict[str, str]:
        """Look the token up. Each request does so, since it may be renewed at any time."""
        from huggingface_hub.errors import LocalTokenNotFoundError
        from huggingface_hub.utils import build_hf_headers

        try:
            return dict(build_hf_headers(token=self.options.get("token"), library_name="feedline"))
        except LocalTokenNotFoundError:
            raise DeniedError(f"read: {self.root}: no token was found. {_LOG_IN}") from None
        except Exception as error:  # Some logins exchange their token at a server.
            raise not_renewed(scrubbed(error, self.options)) from None

    def _request(self, method: str, url: str, path: str, **how: Any) -> http.Response:
        send = partial(http.request, method, url, path, timeout=self.timeout, **how)
        if not self._is_hub(url):
            return send(private={})
        response = send(private=(headers := self._headers()))
        if response.status == 401 and (renewed := self._headers()) != headers:
            http.discard(response)
            return send(private=renewed)
        return response

    def _checked(self, response: http.Response, path: str) -> http.Response:
        if response.status in (200, 206):
            return response
        code, name = response.headers.get("x-error-code"), f"hf://{self._page}"
        message = self._message(response)
        said = f' (the Hub says: "{message}")' if message else ""
        error: Exception
        if code == "GatedRepo":
            page = f"{http.origin(self._endpoint)}/{self._page}"
            error = DeniedError(
                f"read: {name} is gated{said}. Accept its terms at {page}. {_LOG_IN}"
            )
        elif code == "RevisionNotFound":
            error = NotFoundError(f"read: {name} has no revision {self._revision!r}{said}.")
        elif code == "RepoNotFound" or (response.status == 401 and path == name):
            error = NotFoundError(f"read: {name} does not exist, or is private{said}. {_LOG_IN}")
        else:
            return http.check(response, path, _LOG_IN, message)
        http.discard(response)
        raise error

    def _message(self, response: http.Response) -> str:
        """The Hub's explanation of a failure, without any token that it quotes."""
        if not (message := response.headers.get("x-error-message")):
            return ""
        sent = {name.lower(): value for name, value in self._headers().items()}
        token = sent.get("authorization", "").removeprefix("Bearer ")
        return scrubbed(Exception(message), self.options | {"sent token": token})


class HubClient(_RepoClient):
    """The client for `hf://` paths. It resolves the revision at once, to ignore later pushes."""

    def __init__(self, repo: str, revision: str | None, options: Mapping[str, Any]) -> None:
        super().__init__(revision or "main", options)
        self._repo, self.root = repo, PREFIX + repo
        self._commit = self._commit or self._resolve()
        self.root += f"@{self._commit}"

    def open(self, path: str, start: int, stop: int | None) -> Body:
        # A commit never changes, and the CDN's ETag is not the listing's.
        return super().open(path, start, stop)._replace(version="")

    def stat(self, path: str) -> ObjectInfo:
        if path == self.root:
            raise NotFoundError(f"read: {path} is a folder.")
        headers = self._look_up(path)[1].headers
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

    @property
    def _page(self) -> str:
        return f"datasets/{self._repo}"

    def _resolve(self) -> str:
        url = f"{self._api}/revision/{quote(self._revision, safe='')}?expand=sha"
        return str(self.backoff(self.root).run(partial(self._json, url, self.root))[0]["sha"])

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


class DownloadClient(_RepoClient):
    """The client for `https://` URLs of the Hub. The first answer settles the commit.

    As on any web server, a file's path is its URL and its version is the CDN's ETag. Saved states,
    indexes and caches hold those.
    """

    def __init__(self, url: DownloadUrl, options: Mapping[str, Any]) -> None:
        super().__init__(unquote(url.revision), options)
        self._url, self.root = url._replace(inside=""), url.root

    def stat(self, path: str) -> ObjectInfo:
        with closing(self.open(path, 0, 1)) as body:
            if body.size is None:
                raise StorageError(f"read: {path}: the Hub does not say how large it is.")
            next(body.chunks, None)  # A body that has been read keeps its connection.
            return ObjectInfo(path, body.size, body.version)

    def list(self, folder: str) -> Iterator[ObjectInfo]:
        raise ArgumentError(
            f"read: {folder} cannot be listed. Give a list of URLs, or for a data set, its "
            f"{PREFIX}owner/name."
        )

    @property
    def _page(self) -> str:
        return self._url.page

    def _headers(self) -> dict[str, str]:
        both = [*super()._headers().items(), *self.options.get("headers", {}).items()]
        return {name.lower(): value for name, value in both}
