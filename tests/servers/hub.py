"""A stand-in for the Hugging Face Hub: as much of it as `huggingface_hub` needs to read data."""

import hashlib
import json
import os
import re
from urllib.parse import quote, unquote

from answers import PAGE, Answer, etag, file, walk

_ROUTE = re.compile(
    r"/(?:api/datasets|datasets|cdn)/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
)


class Hub:
    """Data files redirect to a signed link at another address, as the Hub's do to its CDN."""

    def __init__(self):
        self.url = self.cdn = ""
        self.signature = 0
        self._repos = {}

    def publish(self, repo, folder, revision, token):
        known = self._repos.setdefault(repo, {"commits": {}, "revisions": {}})
        commit = hashlib.sha1(f"{repo} {folder} {len(known['commits'])}".encode()).hexdigest()
        known["commits"][commit] = folder, walk(folder)
        known["revisions"] |= {revision: commit, commit: commit}
        known["token"] = token
        return commit

    def answer(self, raw_path, query, headers, settings):
        """None if the request is not the Hub's."""
        if not (route := _ROUTE.fullmatch(raw_path)):
            return None
        name, action, revision, path = (unquote(part or "") for part in route.groups())
        if (repo := self._repos.get(name)) is None:
            return _refusal(401, "RepoNotFound")
        if (commit := repo["revisions"].get(revision or "main")) is None:
            return _refusal(404, "RevisionNotFound")
        folder, paths = repo["commits"][commit]
        if raw_path.startswith("/cdn/"):
            signed = query.get("Signature") == f"signed-{self.signature}"
            answer = file(f"{folder}/{path}", headers, settings) if signed else Answer(403)
            return Answer(400) if answer.size > (settings["largest"] or answer.size) else answer
        if action == "tree":
            return self._tree(raw_path, folder, paths, path, query)
        if action != "resolve":
            return _json({"id": name, "sha": commit})
        if repo["token"] and headers.get("authorization") != f"Bearer {repo['token']}":
            return _refusal(401, "GatedRepo")
        if not os.path.isfile(f"{folder}/{path}"):
            return _refusal(404, "EntryNotFound")
        if path.endswith(".md"):
            answer = file(f"{folder}/{path}", headers, settings)
        else:
            link = f"{self.cdn}/cdn/{name}/resolve/{commit}/{quote(path)}"
            answer = Answer(302, {"Location": f"{link}?Signature=signed-{self.signature}"})
            answer.headers["X-Linked-Size"] = os.path.getsize(f"{folder}/{path}")
            answer.headers["X-Linked-ETag"] = f'"{_oid(folder, path)}"'
        answer.headers["X-Repo-Commit"] = commit
        return answer

    def _tree(self, raw_path, folder, paths, under, query):
        paths = [path for path in paths if not under or path.startswith(f"{under}/")]
        if not paths:
            return _refusal(404, "EntryNotFound")
        recursive = query.get("recursive", "").lower() == "true"
        if not recursive:
            paths = [path for path in paths if os.path.dirname(path) == under]
        first = int(query.get("cursor", 0))
        entries = []
        for path in paths[first : first + PAGE]:
            size, oid = os.path.getsize(f"{folder}/{path}"), _oid(folder, path)
            entries.append({"type": "file", "path": path, "size": size, "oid": oid})
        if recursive and not first:
            parents = {os.path.dirname(path) for path in paths} - {under}
            entries += [{"type": "directory", "path": path, "oid": "0"} for path in parents]
        answer = _json(entries)
        if first + PAGE < len(paths):
            link = f"{self.url}{raw_path}?recursive={recursive}&cursor={first + PAGE}"
            answer.headers["Link"] = f'<{link}>; rel="next"'
        return answer


def _oid(folder, path):
    return hashlib.sha1(f"{path} {etag(os.stat(f'{folder}/{path}'))}".encode()).hexdigest()


def _json(value):
    return Answer(200, {"Content-Type": "application/json"}, json.dumps(value).encode())


def _refusal(status, code):
    return Answer(status, {"X-Error-Code": code})
