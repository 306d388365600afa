"""What decides the behaviour of a function, a class or a module.

The user's own code is followed into the globals that it uses. A library's is not: its name, its
version and the text of its module stand for it. Line numbers and comments never count.
"""

import dis
import hashlib
import importlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

_BOOKKEEPING = frozenset(["_abc_impl", "_value2member_map_", "_hashable_values_"])


def of_function(function: FunctionType) -> list[Any]:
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


def of_code(code: CodeType) -> list[Any]:
    arguments = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars)
    return [code.co_code, code.co_consts, code.co_exceptiontable, arguments, names]


def of_class(kind: type) -> list[Any]:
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


def of_module(module: ModuleType) -> list[Any]:
    """For a module of which any part may be used."""
    return _of_library(module.__name__)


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
