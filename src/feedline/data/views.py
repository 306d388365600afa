"""Copying the views in a function's results, where they would keep a far larger array alive."""

from typing import Any

import numpy as np

from feedline.data.column import PLAIN

_DEPTH = 4
_ALL_SEARCHED, _MOST_SKIPPED = 8, 32
_MOST_KEYS = 256
"""A dict with more keys is taken for a lookup table, and is not searched for each row."""


class ViewCopier:
    """Copies the small views in the results of consecutive calls of a function.

    The budget counts a view's bytes, but not those of the array that it keeps alive. If the call
    before used the same array, that is assumed to live anyway, as a data set in memory does.
    """

    def __init__(self) -> None:
        self._bases: dict[int, Any] = {}
        self._before: dict[int, Any] = {}
        self._clean = self._skip = 0

    def copied(self, result: Any) -> Any:
        """The result, without wasteful views. While none turn up, ever fewer are searched."""
        if self._skip:
            self._skip -= 1
            return result
        if self._bases:
            self._before, self._bases = self._bases, {}
        copy = self._copied(result, 1, 0)
        self._clean = self._clean + 1 if copy is result else 0
        self._skip = min(self._clean, _MOST_SKIPPED) if self._clean > _ALL_SEARCHED else 0
        return copy

    def _copied(self, value: Any, alike: int, depth: int) -> Any:
        """Only a list's first item is examined, so `value` stands for `alike` such values."""
        kind = type(value)
        if kind is dict and depth < _DEPTH and (not depth or len(value) <= _MOST_KEYS):
            for key, item in value.items():
                if type(item) in PLAIN:
                    continue
                if (copy := self._copied(item, alike, depth + 1)) is not item:
                    value = value | {key: copy}
        elif (kind is list or kind is tuple) and depth < _DEPTH:
            if value and self._copied(value[0], alike * len(value), depth + 1) is not value[0]:
                return kind(self._copied(item, alike, depth + 1) for item in value)
        elif kind is np.ndarray:
            return value.copy("K") if self._wastes(value, value.base, alike) else value
        elif kind.__module__ == "torch":
            base = getattr(value, "_base", None)
            return value.clone() if self._wastes(value, base, alike) else value
        return value

    def _wastes(self, view: Any, base: Any, alike: int) -> bool:
        size = len(base) if isinstance(base, bytes | bytearray) else getattr(base, "nbytes", 0)
        if not size or size <= 2 * alike * view.nbytes:
            return False
        self._bases[id(base)] = base
        return id(base) not in self._before
