"""A pool of gigatoken instances, which are renewed so that their memory stays bounded.

gigatoken 0.10 caches the ids of every word that it meets, never evicts one, and does not tell how
many it holds. Text without repeats adds up to 12 bytes for each byte, and ordinary text a hundredth
of that, so the amount of text says little. The growth of the process is measured instead.

All instances are replaced once the process has grown by about 220 MiB for each. A cache doubles in
one go, and the allocator keeps some of the old one, so the peak is up to 512 MiB a worker.
"""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import pyarrow as pa

_CACHE_BYTES = 192 << 20
"""How large an instance's cache may grow. That is 3 million words. A new instance takes 0.1 s to
make, and 0.6 s more for each million words that it must learn again."""
_INSTANCE_BYTES_PER_JSON_BYTE = 20
_LEAST_TEXT_BYTES = 8 << 20
"""Less text than this cannot have filled an instance's cache, so something else took the memory."""
_CHECK_EVERY_BYTES = 1 << 20

log = logging.getLogger(__name__)


@dataclass
class _Instances:
    """The instances since the last renewal. Its counts are rough, so they need no lock."""

    idle: list[Any] = field(default_factory=list)
    count: int = 0
    text_bytes: int = 0
    checked_at: int = 0
    lowest_memory: float = math.inf


def _from_json(json: str) -> Any:
    import gigatoken

    return gigatoken.Tokenizer.from_json(json)


class GigatokenPool:
    """Lends each thread an instance of its own, since threads that share one do not scale."""

    _by_json: ClassVar[WeakValueDictionary[str, "GigatokenPool"]] = WeakValueDictionary()

    def __init__(self, json: str, load: Callable[[str], Any] = _from_json) -> None:
        self._json, self._load, self._current = json, load, _Instances()

    @classmethod
    def shared(cls, json: str, load: Callable[[str], Any] = _from_json) -> "GigatokenPool":
        """One pool serves all steps with the same tokenizer, as in a mix of many sources."""
        return cls._by_json.setdefault(json, cls(json, load))

    @contextmanager
    def borrow(self, text_bytes: int) -> Iterator[Any]:
        current = self._current
        try:
            instance = current.idle.pop()
        except IndexError:
            current.count += 1
            instance = self._load(self._json)
        try:
            yield instance
        finally:
            current.idle.append(instance)
        current.text_bytes += text_bytes
        if current is self._current and self._is_full(current):
            log.debug("Renewing gigatoken after %d bytes of text.", current.text_bytes)
            self._current = _Instances()
            current.idle.clear()

    def _is_full(self, current: _Instances) -> bool:
        if current.text_bytes < current.checked_at + _CHECK_EVERY_BYTES:
            return False
        current.checked_at = current.text_bytes
        memory = _private_memory()
        current.lowest_memory = min(current.lowest_memory, memory)
        allowed = _CACHE_BYTES + _INSTANCE_BYTES_PER_JSON_BYTE * len(self._json)
        return (
            memory - current.lowest_memory > current.count * allowed
            and current.text_bytes >= current.count * _LEAST_TEXT_BYTES
        )


@cache
def _process(pid: int) -> Any:
    import psutil

    return psutil.Process(pid)


def _private_memory() -> int:
    """The resident bytes of this process, without mapped files where the system tells those.

    Arrow's peak is left out too: windows and downloads fill at the same time as the first caches.
    """
    info = _process(os.getpid()).memory_info()
    return int(info.rss - getattr(info, "shared", 0) - pa.default_memory_pool().max_memory())
