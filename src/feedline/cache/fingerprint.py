"""A digest of all that decides a pipeline's rows: sources, steps, functions and what they use.

It errs on one side only. A difference that does not matter costs a second cache; one that does
matter must never be missed, so what cannot be looked into is refused. Unlike a pickle, it is the
same in every process: neither the order of a set nor an object's address enters it.

Stored rows are found by their fingerprint, so how a value is hashed is part of formats 1 and 2.
"""

import concurrent.futures
import copyreg
import dis
import hashlib
import importlib
import importlib.util
import io
import logging
import os
import stat
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Collection, ItemsView, Iterable, Iterator, KeysView, ValuesView
from contextlib import suppress
from functools import cache, cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.transform import Identity
from feedline.errors import FeedlineError
from feedline.io.stores.file import File
from feedline.plan.logical import Op
from feedline.plan.passes import WithOrder, order_of
from feedline.sources.objects.base import Content, PythonSource
from feedline.sources.objects.values import is_a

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
_BOOKKEEPING = frozenset(["_abc_impl", "_value2member_map_", "_hashable_values_"])
_LONGEST_PATH = 4096
_DIGITS = 32


class OpaqueError(Exception):
    """A value cannot be looked into. The text says which."""


class Hasher:
    """Hashes any value by its content.

    `keyed` says that the user's key stands for code and for what the code reads, so both are left
    out. With `follows_paths`, a string that names a file brings in that file's size and time.
    """

    def __init__(self, *, keyed: bool, follows_paths: bool = False) -> None:
        self._keyed, self._follows_paths = keyed, follows_paths
        self._done: dict[int, tuple[object, bytes]] = {}
        self._open: dict[int, int] = {}

    def fingerprint(self, *values: object) -> str:
        try:
            return self.digest(values).hex()[:_DIGITS]
        except RecursionError as error:
            raise OpaqueError("a function uses an object that is nested too deeply") from error
        except (OpaqueError, FeedlineError):
            raise
        except Exception as error:  # Looking into an object may run its own code.
            reason = f"{type(error).__name__}: {error}"
            raise OpaqueError(f"looking into what the pipeline uses failed ({reason})") from error

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind in _SCALARS:
            return self._of_scalar(value)
        if kind is File:  # The listing may be older than the file.
            version = value.version if value.store.remote else _file_version(value.path)
            return self._of_scalar(f"{value.path}\0{value.size}\0{version!r}")
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._open:
            return b"above %d" % (len(self._open) - self._open[id(value)])
        self._open[id(value)] = len(self._open)
        try:
            left_out = self._keyed and isinstance(value, type | FunctionType)
            own = not left_out and _is_own(value) and self._of_own(value)
            digest = own or self._combined(kind.__name__, self._parts(value))
        finally:
            del self._open[id(value)]
        self._done[id(value)] = (value, digest)  # Held, so that its id stays its own.
        return digest

    def _combined(self, name: str, parts: Iterable[Any]) -> bytes:
        digest = hashlib.sha256(name.encode())
        for part in parts:
            data = part if type(part) is memoryview else self.digest(part)
            digest.update(b"%d:" % len(data))
            digest.update(data)
        return digest.digest()

    def _of_own(self, value: Any) -> bytes | None:
        """One of feedline's objects, by its public names. None treats it as any other."""
        if isinstance(value, WithOrder):
            return self.digest(value.input)
        if isinstance(value, Op):
            return self._combined("step", [value.identity(), dict(value.inputs)])
        if isinstance(value, Identity):
            return self._combined(value.name, [dict(sorted(value.arguments.items()))])
        if isinstance(value, Content):
            return self._of_content(value.source)
        if isinstance(value, type | FunctionType):
            return self._combined("feedline", [value.__qualname__])
        if hasattr(value, "_identity"):  # An encoder or a model.
            return self.digest(value._identity())
        if is_a(value, "feedline", "Pipeline"):
            with suppress(OpaqueError):  # A function may merely have it in reach.
                return self._combined("pipeline", [value._op, order_of(value._op).version])
        return None

    def _of_content(self, source: PythonSource) -> bytes:
        if source.data_lies != "here" and self._keyed:
            return self.digest(source.signature())
        if source.data_lies == "in an engine":
            raise OpaqueError(f"the data of {source.describe()} is known to its engine alone")
        if source.data_lies == "here" or self._follows_paths:
            return self.digest(source.content())
        return Hasher(keyed=False, follows_paths=True).digest(source.content())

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
        if self._keyed and callable(value):
            return ()
        if (parts := _of_data(value) or _of_code(value)) is not None:
            return parts
        if self._follows_paths and isinstance(value, os.PathLike):
            return [os.fspath(value)]
        return self._reduced(value)

    def _reduced(self, value: Any) -> Iterable[Any]:
        """What pickle would save."""
        kind = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            if self._keyed:  # An expression is no code of the user's, so no key stands for it.
                return [str(value)] if isinstance(value, pc.Expression) else ()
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


def _is_own(value: Any) -> bool:
    if type(value) is FunctionType:  # Not by `__module__`, which `functools.wraps` copies.
        module = None if value.__closure__ else value.__globals__.get("__name__")
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
    return str(module).startswith("feedline.")


def _is_cached_property(kind: type, name: object) -> bool:
    return any(isinstance(vars(each).get(str(name)), cached_property) for each in kind.__mro__)


def _numbers(values: Any) -> list[memoryview] | None:
    """A long list of numbers, such as token ids, in one piece."""
    if len(values) < 16 or not set(map(type, values)) <= {int, float}:
        return None
    return [memoryview(repr(values).encode())]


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
    sink = _HashSink()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.hash.digest()


class _HashSink(io.RawIOBase):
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


def _of_code(value: Any) -> list[Any] | None:
    if isinstance(value, FunctionType):
        return _of_function(value)
    if isinstance(value, CodeType):
        return _of_bytecode(value)
    if isinstance(value, type):
        return _of_class(value)
    if isinstance(value, ModuleType):
        return _of_library(value.__name__)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property | cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, weakref.ref):
        return [value()]
    return [repr(value)] if value is ... or value is NotImplemented else None


def _of_function(function: FunctionType) -> list[Any]:
    """The user's code is followed into the globals that it uses. A library's is not."""
    code = function.__code__
    # A library's decorator holds the user's function in its closure.
    used = dict(zip(code.co_freevars, map(_content, function.__closure__ or ()), strict=True))
    parts = [code, function.__defaults__, function.__kwdefaults__]
    if _is_library(code.co_filename):
        return [*parts, _of_library(function.__globals__.get("__name__", "")), used]
    codes = list(_nested(code))
    names = sorted({name for each in codes for name in each.co_names})
    instructions = [step for each in codes for step in dis.get_instructions(each)]
    for at, step in enumerate(instructions):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
            used[step.argval] = function.__globals__[step.argval]
        elif step.opname == "IMPORT_NAME":
            name = "." * (instructions[at - 2].argval or 0) + step.argval
            used[f"import {name}"] = _imported(name, function.__globals__.get("__package__"))
    return [*parts, vars(function), {name: _used(value, names) for name, value in used.items()}]


def _of_bytecode(code: CodeType) -> list[Any]:
    """Line numbers and comments do not count."""
    arguments = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars)
    return [code.co_code, code.co_consts, code.co_exceptiontable, arguments, names]


def _of_class(kind: type) -> list[Any]:
    module = str(kind.__module__)
    if not _is_users(module):
        return [kind.__qualname__, _of_library(module)]
    members = {
        name: value
        for name, value in sorted(vars(kind).items())
        # Of the special names only methods count: pickling, for one, leaves notes in others.
        if name not in _BOOKKEEPING and (callable(value) or not name.startswith("__"))
    }
    return [kind.__qualname__, kind.__bases__, members]


def _content(cell: Any) -> Any:
    with suppress(ValueError):  # The variable has no value yet.
        return cell.cell_contents


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _used(value: Any, names: Collection[str], above: tuple[ModuleType, ...] = ()) -> Any:
    """The value, or of one of the user's modules the attributes that the code may ask for."""
    if not isinstance(value, ModuleType) or not _is_users(value.__name__) or value in above:
        return value
    members = vars(value)
    return {n: _used(members[n], names, (*above, value)) for n in names if n in members}


def _imported(name: str, package: str | None) -> Any:
    """A module that a function imports as it runs. A library is left unimported: it may be slow."""
    try:
        name = importlib.util.resolve_name(name, package)
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec is None or _is_library(_location(spec)):
            return name
        return importlib.import_module(name)
    except (ImportError, ValueError):
        return name


def _location(spec: Any) -> str:
    return str(spec.origin or next(iter(spec.submodule_search_locations or ()), "built-in"))


def _is_users(module: str) -> bool:
    if module == "__main__" or module not in sys.modules:
        return module.partition(".")[0] not in sys.modules or module == "__main__"
    spec = getattr(sys.modules[module], "__spec__", None)
    return not _is_library(_location(spec) if spec else _file(module) or "built-in")


@cache
def _is_library(path: str) -> bool:
    if path.startswith(("<frozen", "frozen", "built-in")):
        return True
    own = os.path.dirname(os.path.dirname(__file__))
    roots = tuple(root + os.sep for root in (own, sysconfig.get_path("stdlib")))
    return path.startswith(roots) or "site-packages" in path or "dist-packages" in path


def _of_library(module: str) -> list[Any]:
    top = module.partition(".")[0]
    if top == "feedline" or top in sys.stdlib_module_names:  # Their results hold across versions.
        return [module]
    version = getattr(sys.modules.get(top), "__version__", None)
    return [module, str(version), _text_digest(_file(module))]


def _file(module: str) -> str:
    return str(getattr(sys.modules.get(module), "__file__", None) or "")


@cache
def _text_digest(path: str) -> str:
    """The user's own package may be installed as a library, and change with no new version."""
    if not path.endswith(".py") or not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
