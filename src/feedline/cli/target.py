"""Finding the pipeline or loader that `module:name` stands for."""

import importlib
import os
import re
import sys
from pathlib import Path

from feedline.errors import ArgumentError, listed
from feedline.loader.loader import Loader
from feedline.pipeline import Pipeline

_TARGET = re.compile(r"(.+\.py|[\w.]+):([^\W\d]\w*)")


def is_target(text: str) -> bool:
    return _TARGET.fullmatch(text) is not None and not os.path.exists(text)


def load(target: str) -> Pipeline | Loader:
    """Import `package.module:name` or `path/to/file.py:name`. A function is called."""
    match = _TARGET.fullmatch(target)
    if match is None:
        raise ArgumentError(f"Expected module:name or file.py:name, but got {target!r}.")
    where, name = match.groups()
    folder, module = (
        (Path(where).parent, Path(where).stem) if where.endswith(".py") else (".", where)
    )
    sys.path.insert(0, os.path.abspath(folder))  # Worker processes inherit it.
    try:
        names = vars(importlib.import_module(module))
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # One of the module's own imports, whose traceback is the best help.
        raise ArgumentError(f"There is no module {module!r} in {sys.path[0]}.") from error
    if name not in names:
        known = [each for each, value in names.items() if isinstance(value, Pipeline | Loader)]
        raise ArgumentError(
            f"{where} has no {name!r}. Its pipelines are {listed(known) or 'none'}."
        )
    found = names[name]() if callable(names[name]) else names[name]
    if not isinstance(found, Pipeline | Loader):
        raise ArgumentError(
            f"{target} must be a Pipeline, a Loader or a function that returns one, but it gives "
            f"{type(found).__name__}."
        )
    return found
