"""A digest of all that decides a pipeline's rows: sources, steps, functions and what they use.

It errs on one side only. A difference that does not matter costs a second cache; one that does
matter must never be missed, so what cannot be looked into is refused. Unlike a pickle, it is the
same in every process: neither the order of a set nor an object's address enters it.
"""

import concurrent.futures
import copyreg
import hashlib
import io
import logging
import os
import stat
import sys
import threading
import types
import weakref
from collections.abc import ItemsView, Iterable, KeysView, ValuesView
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.cache import code
from feedline.data.transform import Identity
from feedline.errors import FeedlineError
from feedline.io.stores.file import File
from feedline.plan.logical import Op
from feedline.plan.passes import WithOrder, order_of
from feedline.sources.python import Content, PythonSource, is_a

_SCALARS = frozenset([type(None), bool, int, float, complex, str, bytes])
_NO_STATE = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    threading.Event,
    threading.Semaphore,
    threading.local,
    concurrent.futures.Executor,
    logging.Logger,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
"""They steer or report a run, and do not decide its rows."""
_INCIDENTAL = {"datasets.iterable_dataset": ("_state_dict", "_IterableDataset__hffs_cache")}
"""Attributes that tell how far an iterator has come, or what a process has connected to."""
_LONGEST_PATH = 4096


class OpaqueError(Exception):
    """Its text says what cannot be looked into."""


def fingerprint(op: Op, key: str | None, *settings: object) -> str:
    """With a `key`, the user vouches for code and for what it reads, and those are left out."""
    try:
        return (
            Walk(vouched=key is not None)
            .digest((op, order_of(op).version, key, settings))
            .hex()[:24]
        )
    except RecursionError as error:
        raise OpaqueError("a function uses an object that is nested too deeply") from error
    except (OpaqueError, FeedlineError):
        raise
    except Exception as error:  # Looking into an object may run its own code.
        reason = f"{type(error).__name__}: {error}"
        raise OpaqueError(f"looking into what the pipeline uses failed ({reason})") from error


class Walk:
    def __init__(self, *, vouched: bool, follows_paths: bool = False) -> None:
        self._vouched, self._follows_paths = vouched, follows_paths
        self._done: dict[int, tuple[object, bytes]] = {}
        self._open: dict[int, int] = {}

    def digest(self, value: Any) -> bytes:
        if str(type(value).__module__).partition(".")[0] == "feedline":
            value = self._in_public_terms(value)
        kind = type(value)
        if kind in _SCALARS:
            return self._of_scalar(value)
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._open:
            return b"above %d" % (len(self._open) - self._open[id(value)])
        self._open[id(value)] = len(self._open)
        digest = hashlib.sha256(kind.__name__.encode())
        for part in self._parts(value):
            data = part if type(part) is memoryview else self.digest(part)
            digest.update(b"%d:" % len(data))
            digest.update(data)
        del self._open[id(value)]
        self._done[id(value)] = (value, digest.digest())  # Held, so that its id stays its own.
        return digest.digest()

    def _of_scalar(self, value: Any) -> bytes:
        if type(value) is str:
            text = b"s" + value.encode(errors="surrogatepass")
            return text + _file_version(value) if self._follows_paths else text
        if type(value) is int:
            return b"i%x" % value
        return b"b" + value if type(value) is bytes else b"r" + repr(value).encode()

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is list or kind is tuple:
            return _numbers(value) or value
        if kind is dict or kind is types.MappingProxyType:
            return [*value.keys(), *value.values()]
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        if isinstance(value, _NO_STATE):
            return ()
        if self._vouched and callable(value):
            return ()
        if (parts := _of_data(value) or _of_code(value)) is not None:
            return parts
        if self._follows_paths and isinstance(value, os.PathLike):
            return [os.fspath(value)]
        return self._reduced(value)

    def _in_public_terms(self, value: Any) -> Any:
        """One of feedline's objects as plain values, so that no internal name enters the digest."""
        value = getattr(value, "_op", value)  # A pipeline that a function uses.
        if isinstance(value, WithOrder):
            return self._in_public_terms(value.input)
        if isinstance(value, Op):
            return value.identity(), dict(value.branches)
        if hasattr(value, "_as_transform"):  # An encoder or a model that a function uses.
            value = value._as_transform().identity()
        if isinstance(value, Identity):
            return value.name, dict(sorted(value.arguments.items()))
        if isinstance(value, File):  # The listing may be older than the file.
            version = value.version if value.store.remote else _file_version(value.path)
            return f"{value.path}\0{value.size}\0{version!r}"
        return self._of_content(value.source) if isinstance(value, Content) else value

    def _of_content(self, source: PythonSource) -> Any:
        if source.data_lies == "here":
            return [source.content()]
        if self._vouched:
            return source.signature()
        if source.data_lies == "in an engine":
            raise OpaqueError(f"the data of {source.describe()} is known to its engine alone")
        return Walk(vouched=False, follows_paths=True).digest(source.content())

    def _reduced(self, value: Any) -> Iterable[Any]:
        """What pickle would save."""
        kind = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            if self._vouched:
                return ()
            name = f"{kind.__module__}.{kind.__qualname__}"
            raise OpaqueError(f"the pipeline uses a {name}, which cannot be looked into") from error
        if isinstance(reduced, str):  # A global, such as a function under `functools.cache`.
            return kind, reduced, getattr(value, "__wrapped__", None)
        build, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if type(state) is dict:  # What is worked out on demand may or may not be there yet.
            lazy = [name for name in state if _is_cached_property(kind, name)]
            lazy += _INCIDENTAL.get(str(kind.__module__), ())
            state = {name: item for name, item in state.items() if name not in lazy}
        return kind, build, arguments, state, list(items or ()), list(pairs or ())


def _is_cached_property(kind: type, name: object) -> bool:
    return any(isinstance(vars(each).get(str(name)), cached_property) for each in kind.__mro__)


def _numbers(values: Any) -> list[memoryview] | None:
    """A long list of numbers, such as token ids, in one piece."""
    if len(values) < 16 or not set(map(type, values)) <= {int, float}:
        return None
    return [memoryview(repr(values).encode())]


def _of_code(value: Any) -> list[Any] | None:
    if isinstance(value, types.FunctionType):
        return code.of_function(value)
    if isinstance(value, types.CodeType):
        return code.of_code(value)
    if isinstance(value, type):
        return code.of_class(value)
    if isinstance(value, types.ModuleType):
        return code.of_module(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property | cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, weakref.ref):
        return [value()]
    return [repr(value)] if value is ... or value is NotImplemented else None


def _of_data(value: Any) -> list[Any] | None:
    """Arrays by their content, which their pickles mingle with how they lie in memory."""
    if isinstance(value, np.ndarray) and type(value) in (np.ndarray, np.memmap):
        if value.dtype.hasobject:
            return [value.shape, value.tolist()]
        flat = np.ascontiguousarray(value).reshape(-1)
        return [str(value.dtype), value.shape, flat.view(np.uint8).data]
    if is_a(value, "torch", "Tensor"):
        tensor = value.detach().cpu().to_dense().contiguous()
        flat = tensor.reshape(-1).view(sys.modules["torch"].uint8).numpy()
        return [str(tensor.dtype), tuple(tensor.shape), flat.data]
    if isinstance(value, pa.Array | pa.ChunkedArray | pa.RecordBatch | pa.Table):
        return [_of_arrow(value)]
    if isinstance(value, KeysView | ValuesView | ItemsView):
        return [list(value)]
    if isinstance(value, io.IOBase) and hasattr(value, "name"):
        readable = not value.closed and value.readable()
        return [_file_version(str(value.name)) if readable else None]
    return None


def _of_arrow(value: Any) -> bytes:
    table = pa.table(value if isinstance(value, pa.RecordBatch | pa.Table) else {"": value})
    sink = _Hashing()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.hash.digest()


class _Hashing(io.RawIOBase):
    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.hash.update(data)
        return len(data)


def _file_version(path: str) -> bytes:
    """The size and the time of the file that the text names, if it names one."""
    if len(path) > _LONGEST_PATH:
        return b""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return b""
    return (
        b"\0%d %d" % (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else b""
    )
