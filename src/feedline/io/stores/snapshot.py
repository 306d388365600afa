"""A data set of the Hub as huggingface_hub has cached it on disk, for `HF_HUB_OFFLINE`.

Its files keep their `hf://` paths and their versions, so states, indexes and caches fit both ways.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from feedline.errors import NotFoundError, StorageError, listed, warn
from feedline.io.stores.client import Body, Client, ObjectInfo

_CHUNK_BYTES = 1 << 20
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5}))(-[0-9a-f]{8,})?([^/]*)")


def cached_snapshot(repo: str, revision: str) -> Path | None:
    """The folder of a revision, however few of its files are there. Its name is the commit."""
    from huggingface_hub import snapshot_download

    try:
        # With no file asked for, it does not refuse a snapshot that holds one split of several.
        folder = snapshot_download(
            repo, repo_type="dataset", revision=revision, local_files_only=True, ignore_patterns="*"
        )
    except (OSError, ValueError):
        return None
    return Path(folder)


class SnapshotClient(Client):
    """Reads the cache. It also lists files that the cache lacks, so that no split is cut short."""

    def __init__(self, root: str, repo: str, folder: Path, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self.root, self._repo, self._folder = root, repo, folder
        self._missing: set[str] = set()
        self._unconfirmed = False
        """Whether a folder was listed, and nothing says what else the Hub has in it."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_tree"}

    def open(self, path: str, start: int, stop: int | None) -> Body:
        entry = self.stat(path)
        chunks = self._chunks(path, start, entry.size if stop is None else min(stop, entry.size))
        return Body(chunks, start, entry.size)

    def stat(self, path: str) -> ObjectInfo:
        if (file := self._local(path)).is_file():
            # The cache names a file's content as the Hub's listing does, unless it has no links.
            version = Path(os.readlink(file)).name if file.is_symlink() else self._folder.name
            return ObjectInfo(path, file.stat().st_size, version)
        if self._tree is None:
            raise NotFoundError(f"read: {path} is not in the cache, and HF_HUB_OFFLINE is set.")
        if self._inside(path) in self._tree:
            raise self._lacking([path])
        raise NotFoundError(f"read: {path} does not exist.")

    def list(self, folder: str) -> Iterator[ObjectInfo]:
        prefix = f"{self._inside(folder)}/".lstrip("/")
        if self._tree is not None:
            sizes = {name: size for name, size in self._tree.items() if name.startswith(prefix)}
        else:
            files = (file for file in self._local(folder).rglob("*") if not file.is_dir())
            names = [file.relative_to(self._folder).as_posix() for file in files]
            sizes, self._unconfirmed = dict.fromkeys([*names, *_missing_shards(names)], 1), True
        for name, size in sorted(sizes.items()):
            if self._local(path := f"{self.root}/{name}").is_file():
                yield self.stat(path)
            else:
                self._missing.add(path)
                yield ObjectInfo(path, size, "")

    def check_complete(self, paths: Iterable[str]) -> None:
        if missing := sorted(self._missing.intersection(paths)):
            raise self._lacking(missing)
        if self._unconfirmed:
            self._unconfirmed = False
            warn(
                f"read: HF_HUB_OFFLINE is set, so {self.root} is read from the cache, which does "
                "not record what files the data set has. If only some were downloaded, the rows "
                f"of the others are missing. If it is complete, read {self._folder} instead."
            )

    def identity(self, path: str) -> str:
        return self.root.rpartition("@")[0] + path[len(self.root) :]

    @cached_property
    def _tree(self) -> dict[str, int] | None:
        """The size of each file of the commit. Only newer versions of huggingface_hub keep that."""
        try:
            from huggingface_hub import get_cached_repo_tree
            from huggingface_hub.errors import CachedRepoTreeNotFoundError
        except ImportError:
            return None
        try:
            files = get_cached_repo_tree(
                self._repo,
                repo_type="dataset",
                revision=self._folder.name,
                cache_dir=self._folder.parents[2],
            )
        except CachedRepoTreeNotFoundError:
            return None
        return {file.path: file.size for file in files}

    def _inside(self, path: str) -> str:
        return path[len(self.root) + 1 :]

    def _local(self, path: str) -> Path:
        parts = self._inside(path).split("/")
        if ".." in parts:
            raise NotFoundError(f"read: {path} leads out of the data set.")
        return self._folder.joinpath(*parts)

    def _chunks(self, path: str, start: int, stop: int) -> Iterator[bytes]:
        """No descriptor stays open between chunks, since any number of files may be in progress."""
        for at in range(start, stop, _CHUNK_BYTES):
            try:
                with self._local(path).open("rb") as file:
                    file.seek(at)
                    chunk = file.read(min(_CHUNK_BYTES, stop - at))
            except OSError as error:
                raise StorageError(f"read: {path}: {error.strerror}.") from error
            yield chunk

    def _lacking(self, paths: Iterable[str]) -> StorageError:
        return StorageError(
            f"read: HF_HUB_OFFLINE is set, and the cache of {self.root} lacks "
            f"{listed(list(map(self._inside, paths)), 3)}. Unset it, or fetch the rest with "
            f"`hf download {self._repo} --repo-type dataset --revision {self._folder.name}`. "
            f"For only the files that are there, read {self._folder}."
        )


def _missing_shards(names: Iterable[str]) -> Iterator[str]:
    """The shards that the names of the others call for.

    >>> list(_missing_shards(["a-00000-of-00003.csv", "a-00002-of-00003.csv", "b.csv"]))
    ['a-00001-of-00003.csv']
    """
    families: dict[tuple[str, str, int, str], set[int]] = defaultdict(set)
    for shard in filter(None, map(_SHARD.fullmatch, names)):
        rest = ("-*" if shard[5] else "") + shard[6]
        families[shard[1], shard[3], int(shard[4]), rest].add(int(shard[2]))
    for (stem, middle, total, rest), present in families.items():
        first = int(total in present and 0 not in present)
        for number in sorted(set(range(first, first + total)) - present):
            yield f"{stem}{number:05}{middle}{rest}"
