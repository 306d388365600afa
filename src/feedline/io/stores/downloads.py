"""The download cache: the parts of remote files that were read, kept in a folder.

A file is kept as blocks, so that reading one column of it never costs the whole. Whoever lacks a
block takes a lock and fetches a run of them, and other ranks wait for that and then read the disk.
"""

import hashlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import TypeAlias

from feedline.io.stores.shelf import Shelf

Fetch: TypeAlias = Callable[[int, int], Generator[memoryview, None, None]]

BLOCK_BYTES = 1 << 20
_RUN_BLOCKS = 8


class Downloads:
    """Whatever happens to the folder, the bytes that come out are the file's."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def whole(self, key: str, fetch: Callable[[], bytes], found: Callable[[int], object]) -> bytes:
        """An object that no listing has described. `found` is told its size if it was kept."""
        if (data := self._shelf.get(name := _name(key))) is not None:
            found(len(data))
            return bytes(data)
        self._shelf.put(name, fetched := fetch())
        return fetched

    def part(
        self, key: str, size: int, start: int, stop: int, fetch: Fetch, ranges: bool
    ) -> Generator[memoryview, None, None]:
        """The bytes `start:stop` of the file that `key` stands for, in this one version."""
        first, last = start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)
        for block in range(first, last):
            at = block * BLOCK_BYTES
            data = self._shelf.get(_name(key, block))
            if data is None and self._shelf.writable:
                # Runs start short, as the caller may only want a look. Without ranges, the server
                # sends all that stands before a block anyway.
                end = min(last, 2 * block - first + 1, (block // _RUN_BLOCKS + 1) * _RUN_BLOCKS)
                run = range(block, end) if ranges else range(-(-size // BLOCK_BYTES))
                data = self._fill(key, size, block, run, fetch)
            if data is None:
                yield from fetch(max(start, at), stop)
                return
            yield data[max(0, start - at) : stop - at]

    def _fill(self, key: str, size: int, wanted: int, run: range, fetch: Fetch) -> memoryview:
        with self._shelf.claim(_name(key, run.start // _RUN_BLOCKS)):
            if (found := self._shelf.get(_name(key, wanted))) is not None:
                return found
            later = range(wanted + 1, run.stop)
            end = next((b for b in later if self._shelf.has(_name(key, b))), run.stop)
            with closing(fetch(run.start * BLOCK_BYTES, min(size, end * BLOCK_BYTES))) as chunks:
                for block, data in enumerate(_blocks(chunks), run.start):
                    self._shelf.put(_name(key, block), data)
                    if block == wanted:
                        found = memoryview(data)
        assert found is not None
        return found


def _blocks(chunks: Iterator[memoryview]) -> Iterator[bytes]:
    held = bytearray()
    for chunk in chunks:
        held += chunk
        while len(held) >= BLOCK_BYTES:
            yield bytes(memoryview(held)[:BLOCK_BYTES])
            del held[:BLOCK_BYTES]
    if held:
        yield bytes(held)


def _name(key: str, block: int = -1) -> str:
    """A hash, so that no name that a server chose, and no secret, reaches the disk."""
    return hashlib.sha256(f"{block} {key}".encode(errors="surrogatepass")).hexdigest()[:40]
