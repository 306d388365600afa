"""Every error that feedline raises, its one warning, and the checks of arguments that use them."""

import importlib
import inspect
import numbers
import os
import warnings
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from types import ModuleType


class FeedlineError(Exception):
    """The base class of every error that feedline raises.

    If a function of your own failed, its exception is the error's `__cause__`.
    """


class ArgumentError(FeedlineError, ValueError):
    """An argument breaks a rule. This is also a `ValueError`."""


class NotFoundError(FeedlineError, FileNotFoundError):
    """A location holds no data. This is also a `FileNotFoundError`."""


class DataError(FeedlineError):
    """A file or a row cannot be read, a step failed on a row, or ranks disagree on the stream."""


class StorageError(FeedlineError):
    """A store cannot be reached, or keeps failing.

    `on_error` does not cover this error, so an outage never makes a run skip rows.
    """


class DeniedError(StorageError):
    """A store refuses the credentials, or needs some. This is a kind of `StorageError`."""


class StateError(FeedlineError, ValueError):
    """A saved state is damaged, or belongs to another pipeline or to other data.

    This is also a `ValueError`.
    """


class WorkerError(FeedlineError):
    """A worker died, or work could not be sent to it."""


class LengthError(FeedlineError, TypeError):
    """The length of a pipeline or a loader is unknown.

    This is also a `TypeError`, which is what trainers expect from `len` when there is no length.
    """


class MissingExtraError(FeedlineError, ImportError):
    """An optional library is not installed, or not in a version that works.

    This is also an `ImportError`. Its message says what to install.
    """


class BadFile(Exception):
    """A media file is damaged, so trying again would not help. `on_error` covers its row."""


class FeedlineWarning(UserWarning):
    """Something is allowed, but is probably not what was meant. This is a `UserWarning`.

    To make every such warning an error, call `warnings.simplefilter("error", fl.FeedlineWarning)`.
    """


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f'In a checkout of feedline, run: pip install ".[{extra}]"'
        ) from error


def check_int(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be an integer of at least {least}, but it is {value!r}.")
    return int(value)


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} must be True or False, but it is {value!r:.60}.")
    return value


def check_rank(rank: object, world_size: object) -> None:
    if check_int("rank", rank, least=0) >= check_int("world_size", world_size, least=1):
        raise ArgumentError(f"rank must be below world_size={world_size}, but it is {rank}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {listed(choices)}, but it is {value!r}.")


def unknown_format(what: object, found: object, known: int) -> str:
    """The message for a stored file or state whose format this version cannot read."""
    return (
        f"{what} has format {found!r}, but this version of feedline reads format {known}. "
        "Use the version that wrote it, or a later one."
    )


def diverged(one: str, other: str) -> DataError:
    """The error for two ranks whose digests differ."""
    return DataError(
        "The ranks no longer agree on the stream, so rows are being lost or repeated. Their "
        f"digests differ: {one}, and {other}. Every rank needs the same seed, pipeline and files, "
        "and a function that keeps or drops rows must not depend on the rank, the time or unseeded "
        "random numbers. Mend that, and resume from an earlier checkpoint."
    )


def check_columns(step: str, names: Iterable[str], known: Collection[str] | None) -> None:
    """Refuse a name that is not among the `known` columns, if those are known."""
    for name in names:
        if not isinstance(name, str):
            raise ArgumentError(f"{step}: a column name must be a string, but one is {name!r}.")
        if known is not None and name not in known:
            raise ArgumentError(f"{step}: {no_such_column(name, known)}")


def no_such_column(name: str, known: Collection[str]) -> str:
    close = get_close_matches(name, list(known), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"there is no column {name!r}. The columns are {listed(known) or 'none'}.{hint}"


def misspelling_of(name: str, others: Iterable[str]) -> str | None:
    """The one of `others` that is so like `name` that either is probably a typing error."""
    return next(iter(get_close_matches(name, others, n=1, cutoff=0.7)), None)


def warn(message: str) -> None:
    """Warn, pointing at the first caller that is not feedline's own."""
    package = os.path.dirname(__file__) + os.sep
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, FeedlineWarning, stacklevel=level)


def listed(names: Iterable[object], most: int = 30) -> str:
    """The names in quotes and with commas, for a message. Those beyond `most` are only counted."""
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest
